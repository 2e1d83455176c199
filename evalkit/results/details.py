"""What a row holds under `details`."""

from typing import Any, TypedDict

from evalkit.gate.shapes import ShapeReport
from evalkit.store.identity import Machine

# Each side's value, under `baseline` and `variant`.
BySide = dict[str, Any]


class SwapCoverage(TypedDict):
    swap: str
    matched: int
    calls: int
    example: str
    never_ran: list[str]
    weight_share: float | None
    notes: list[str]


class CheckOutcome(TypedDict):
    name: str
    id: str | None
    verdict: str


class Details(TypedDict, total=False):
    # Every row has these. `settings` are the keys that shaped it and have no column.
    criteria: dict[str, Any]
    settings: dict[str, Any]
    task_options: dict[str, Any]
    data_fingerprint: str
    model_fingerprint: str
    skipped_rows: int
    command: str
    # It has the rest once it has been measured.
    machine: Machine
    changed: float
    better: int | None
    worse: int | None
    divergence: dict[str, Any] | None
    time_shift: dict[str, float] | None
    worst_samples: list[dict[str, Any]]
    examples: list[dict[str, Any]]
    worst_group: dict[str, Any] | None
    tokens: BySide | None
    runaways: BySide | None
    weight_bytes: BySide
    # Its weights come from files of its own: a checkpoint's, or a runtime's.
    ships_files: bool
    uses_torch: bool
    peak_bytes: BySide | None
    resident: str
    latency: BySide | None
    timed_batches: int
    throughput: BySide | None
    first_call_seconds: BySide | None
    warm_up_seconds: float
    coverage: list[SwapCoverage]
    through_cache: BySide
    shapes: ShapeReport | None
    stop_loops: bool
    tf32: bool | None
    choices: BySide
    task: dict[str, Any]
    columns: dict[str, str]
    breakdown: dict[str, Any] | None
    # Only some rows have these: an error's reason, edited files, a suite's checks, a record's path.
    failure: str
    stale: list[str]
    checks: list[CheckOutcome]
    record: str
