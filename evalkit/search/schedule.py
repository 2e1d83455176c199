"""Shares `search.minutes` between tuning and confirming."""

import math
from dataclasses import dataclass

from evalkit.gate.budget import parse_budget
from evalkit.gate.excess import samples_to_prove
from evalkit.gate.metrics import find_metric
from evalkit.gate.speed import CLEAR_PAIRS, CLEAR_SECONDS
from evalkit.job import Job
from evalkit.search.race import confirmation_criteria
from evalkit.worker.answers import Survey

# A search may take this many times `search.minutes`.
OVERRUN = 1.2
# Planning, starting a worker and probing shapes.
_START_SECONDS = 40
# Confirming gets at most this share of the time, if fewer samples can make that so.
_CONFIRMING_SHARE = 2 / 3
# The holdout is never cut under these many pieces: for a mean over tokens, and for any other.
_FEWEST_TEXTS, _FEWEST_PIECES = 256, 2000
# Nor under this many times what a variant that changes nothing would need.
_ROOM_TO_PROVE = 3
_USUAL_SPEEDUP = 2


@dataclass(frozen=True)
class Schedule:
    job: Job
    survey: Survey
    seconds: float

    def confirming(self, speedup: float = _USUAL_SPEEDUP, is_first: bool = True) -> float:
        """Estimate a confirmation's seconds. Only KL needs the baseline again in a later one."""
        runs_baseline = is_first or find_metric(*self.survey["metric"]).drift
        batches, batch = self.survey["withheld_batches"], self.survey["batch_seconds"]
        enough = max(2 * CLEAR_PAIRS, CLEAR_SECONDS / batch)
        timed = min(batches, self.job.timing.pairs, enough) if self.job.timing.enabled else 0
        untimed = (batches - timed) * self.survey["untimed_seconds"] if runs_baseline else 0
        return _START_SECONDS + timed * batch + untimed + batches * batch / speedup

    def tuning(self, speedup: float = _USUAL_SPEEDUP) -> float:
        return max(self.seconds - _START_SECONDS - self.confirming(speedup), self.seconds / 4)

    @property
    def is_possible(self) -> bool:
        return self.tuning() + self.confirming() <= OVERRUN * self.seconds

    @property
    def minutes_needed(self) -> int:
        return math.ceil(self.confirming() / _CONFIRMING_SHARE / 60)

    def with_affordable_holdout(self) -> "Schedule":
        """Return it with a smaller holdout, if the whole is slow and more than a proof needs."""
        survey, metric = self.survey, find_metric(*self.survey["metric"])
        fewest: float = _FEWEST_TEXTS
        if not (metric.logarithmic or metric.drift):
            criteria = confirmation_criteria(self.job.criteria)
            to_prove = samples_to_prove(
                parse_budget(criteria.budget, metric).rate, criteria.confidence
            )
            fewest = max(_FEWEST_PIECES, _ROOM_TO_PROVE * to_prove)
        affordable = _CONFIRMING_SHARE * self.seconds / self.confirming()
        if (share := max(affordable, fewest / survey["withheld_pieces"])) >= 1:
            return self
        smaller = survey | {
            "withheld": math.ceil(share * survey["withheld"]),
            "withheld_pieces": math.ceil(share * survey["withheld_pieces"]),
            "withheld_batches": share * survey["withheld_batches"],
            "is_cut": True,
        }
        return Schedule(self.job, smaller, self.seconds)
