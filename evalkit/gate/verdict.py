"""The four verdicts, and the one type that carries a verdict with its figures."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self


class Verdict(StrEnum):
    APPROVED = "APPROVED"
    REJECTED = "REJECTED"
    INCONCLUSIVE = "INCONCLUSIVE"
    ERROR = "ERROR"


# The commands that are gates exit with these.
EXIT_CODES = {Verdict.APPROVED: 0, Verdict.ERROR: 1, Verdict.REJECTED: 3, Verdict.INCONCLUSIVE: 4}
WORST_FIRST = (Verdict.ERROR, Verdict.REJECTED, Verdict.INCONCLUSIVE, Verdict.APPROVED)


LOSS_FIGURES = ("baseline", "value", "loss", "loss_low", "loss_high", "samples_needed")
SPEED_FIGURES = ("speedup", "speedup_low", "speedup_high")
LENGTH_FIGURES = ("length_change", "length_change_low", "length_change_high")


@dataclass(frozen=True)
class Judgement:
    """It holds a verdict, its reason and its figures. Unmeasured or unbounded ones are None."""

    verdict: Verdict
    reason: str
    baseline: float | None = None
    value: float | None = None
    # In the budget's unit, and positive for worse.
    loss: float | None = None
    loss_low: float | None = None
    loss_high: float | None = None
    samples_needed: int | None = None
    # What `rule=exact` would say of the loss.
    exact_verdict: Verdict | None = None
    notes: list[str] = field(default_factory=list)
    # The verdict on the loss alone. It is set once speed and memory have been weighed too.
    accuracy_verdict: Verdict | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    # The variant's peak over the baseline's.
    memory: float | None = None
    # The confidence of its bounds: more than was asked for, where attempts share the error rate.
    confidence: float | None = None
    # The variant's bytes, as it would ship.
    size: int | None = None
    # How much more it writes than the baseline, in percent.
    length_change: float | None = None
    length_change_low: float | None = None
    length_change_high: float | None = None

    def with_note(self, note: str) -> Self:
        return replace(self, notes=[*self.notes, note])
