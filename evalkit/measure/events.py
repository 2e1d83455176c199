"""What a worker tells its parent while it works. Every event restarts the timeout."""

from typing import Any, Protocol, TypedDict, Unpack

# While another run has its device, a worker reports `waiting_for` this often.
WAITING_SECONDS = 1


class Event(TypedDict, total=False):
    stage: str
    done: int
    total: int
    # The next event may take long, as when a model loads.
    patient: bool
    waiting_for: str
    # The figures so far.
    loss: float | None
    unit: str
    speedup: float | None
    # Of a try: what it has found so far, and the files that its code has read.
    found: dict[str, Any]
    files: list[str]


class Report(Protocol):
    def __call__(self, **event: Unpack[Event]) -> None: ...
