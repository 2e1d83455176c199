"""What goes through a worker's pipe: calls of its service's methods, and events meanwhile."""

import functools
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol, TypedDict, Unpack

import pydantic

Arguments = dict[str, Any]
_validating: Any = functools.cache(pydantic.validate_call)


class Event(TypedDict, total=False):
    """Tells the parent of a worker's progress. Each one restarts the timeout."""

    stage: str
    done: int
    total: int
    # The next event may take long, as when a model loads.
    patient: bool
    waiting_for: str
    # Time that has just gone on something else than the job, which a search does not count.
    seconds_aside: float
    # The figures so far.
    loss: float | None
    unit: str
    speedup: float | None
    # Of a try: what it has found so far, and the files that its code has read.
    found: dict[str, Any]
    files: list[str]


class Report(Protocol):
    def __call__(self, **event: Unpack[Event]) -> None: ...


class Proxy:
    """Stands for a service in another process. Each call of a method goes to `send`."""

    def __init__(self, send: Callable[[str, Arguments], Any], returns: Any = Any) -> None:
        self._send, self._read_answer = send, pydantic.TypeAdapter(returns).validate_python

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda **arguments: self._read_answer(self._send(method, arguments))


def call_method(service: object, method: str, arguments: Arguments) -> Any:
    """Call the method, with its JSON arguments turned into the types that it declares."""
    return _validating(getattr(type(service), method))(service, **arguments)


def encode(message: Any) -> bytes:
    """Return the message as JSON. A pickle would not be safe, since users' code runs there."""
    return json.dumps(
        message, default=lambda v: str(v) if isinstance(v, Path) else asdict(v)
    ).encode()
