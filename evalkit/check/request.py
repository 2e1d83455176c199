"""What a check is asked, and what it finds. Nothing here needs torch."""

from dataclasses import dataclass, field
from typing import Any

from evalkit.gate.verdict import Verdict
from evalkit.job import Job


@dataclass(frozen=True)
class Request:
    kernel: str
    op: str | None
    reference: str | None
    device: str
    dtype: str | None
    tolerance: float | None
    share: float
    backward: bool
    min_speedup: float | None
    seed: int
    # Its model and data give real inputs.
    capture: Job | None
    # A function that makes the inputs, and other values for a KernelBench problem's sizes.
    inputs: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    reason: str
    accuracy_verdict: Verdict
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    # It is near the reference, so a task may well accept it.
    approximate: bool = False
    interpreted: bool = False
    deterministic: bool | None = None
    device: str | None = None
    cases: list[dict[str, Any]] = field(default_factory=list)
    timings: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    next_command: str | None = None
    # After an error: the user's own traceback or the compiler's lines, and the log's path.
    details: list[str] = field(default_factory=list)
