"""What a check is asked, and what it finds. Nothing here needs torch."""

from dataclasses import dataclass, field
from typing import Any, Self

from typing_extensions import TypedDict  # pydantic checks no other before Python 3.12

from evalkit.gate.verdict import Judgement, Verdict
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


class CaseResult(TypedDict, total=False):
    name: str
    kind: str
    passed: bool
    # It is set when the output is wrong in kind, and not by degree.
    problem: str | None
    tolerance: float
    # The shares of the rows that are within the tolerance, and of the values that are equal.
    within: float
    bitwise: float
    relative_l2: dict[str, float]
    ulps: dict[str, float]


@dataclass(frozen=True)
class KernelCheck(Judgement):
    # It is near the reference, so a task may well accept it.
    approximate: bool = False
    interpreted: bool = False
    deterministic: bool | None = None
    device: str | None = None
    cases: list[CaseResult] = field(default_factory=list)
    timings: list[dict[str, Any]] = field(default_factory=list)
    next_command: str | None = None
    # After an error: the user's own traceback or the compiler's lines, and the log's path.
    details: list[str] = field(default_factory=list)

    @classmethod
    def failed(cls, verdict: Verdict, reason: str) -> Self:
        return cls(verdict, reason, accuracy_verdict=verdict)
