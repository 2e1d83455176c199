"""Scores the ladder's candidates on the task, and picks the two that go to the held-out data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from evalkit.gate.budget import parse_budget
from evalkit.gate.decision import Criteria
from evalkit.gate.excess import Excess
from evalkit.gate.metrics import Metric
from evalkit.job import SIDES, SideName
from evalkit.worker.answers import Score

FINALISTS = 2
# The chances of passing that make a candidate worth the first confirmation, and the second.
_BOLD, _SAFE = 0.45, 0.85
# Between samples that are all alike, the groups of the confirmation widen its bound.
_GROUP_ROOM = 1.15


def confirmation_criteria(criteria: Criteria) -> Criteria:
    """Share the error rate among the lossy finalists, so that together they keep the confidence."""
    return replace(criteria, confidence=1 - (1 - criteria.confidence) / FINALISTS)


def passing_level(excess: Excess, level: float, samples: int, criteria: Criteria) -> float:
    """Return the largest observed level that would be approved, on that many samples like these."""
    if criteria.rule != "confident":
        return level
    return level - _GROUP_ROOM * excess.margin(level, samples, criteria.confidence)


@dataclass(frozen=True)
class CandidateScore:
    """Holds how one candidate did on the task. Its figures are levels, as in Excess."""

    samples: int = 0
    observed: float = math.inf
    spread: float = 0.0
    # The largest observed level that the confirmation would approve.
    bar: float = 0.0
    loss: float | None = None
    speedup: float | None = None
    dropped: str | None = None

    @property
    def finite_loss(self) -> float | None:
        return self.loss if math.isfinite(self.loss or 0) else None

    @property
    def error(self) -> float:
        """Return the standard error of `observed`."""
        return max(self.spread / math.sqrt(max(self.samples, 1)), 1e-6)


@dataclass
class Race:
    """Bisects the candidates, which are numbered from the slowest and least harmful."""

    kls: Sequence[float]
    # (candidate, first batch, batch past the last) -> counts, runaways and seconds, or an error.
    score: Callable[[int, int, int], Score]
    batches: int
    withheld: int
    metric: Metric
    criteria: Criteria
    # The share of a loss that shows.
    visible: float = 1.0
    has_time: Callable[[], bool] = lambda: True
    scores: dict[int, CandidateScore] = field(default_factory=dict)

    def run(self) -> list[int]:
        """Return the finalists, in the order in which to confirm them."""
        for wanted in (_BOLD, _SAFE):
            low, high = 0, len(self.kls)
            while low < high and (self.has_time() or not self.scores):
                scored = [number for number in self.scores if low <= number < high]
                middle = scored[0] if scored else (low + high) // 2
                if not scored:
                    self.scores[middle] = self._score_in_rounds(middle, (8, 4, 2, 1))
                low, high = (middle + 1, high) if self.chance(middle) >= wanted else (low, middle)
        finalists: list[int] = []
        left = [number for number, placing in self.scores.items() if not placing.dropped]
        for wanted in (_BOLD, _SAFE):
            left = [n for n in left if n < min(finalists, default=len(self.kls))]
            likely = [number for number in left if self.chance(number) >= wanted]
            if left:
                finalists.append(max(likely) if likely else max(left, key=self.chance))
        # Out of time, the gentlest candidate is a better second finalist than none.
        untried = len(finalists) < FINALISTS and self.kls and 0 not in self.scores
        return [*finalists, 0] if untried else finalists

    def chance(self, number: int) -> float:
        """Estimate the chance of passing, half from the KL, as the measured loss is noisy."""
        placing = self.scores[number]
        if placing.dropped:
            return 0.0
        rows = [(self.kls[n], p) for n, p in self.scores.items() if math.isfinite(p.observed)]
        weight = sum((kl / p.error) ** 2 for kl, p in rows)
        slope = sum(kl * p.observed / p.error**2 for kl, p in rows) / weight if weight else 0.0
        estimate = (max(placing.observed, 0.0) + max(slope, 0.0) * self.kls[number]) / 2
        deviation = math.sqrt(placing.error**2 / 2 + placing.spread**2 / self.withheld)
        return float(ndtr((placing.bar - estimate) / deviation))

    def score_fully(self, number: int) -> CandidateScore:
        return self._score_in_rounds(number, (1,))

    def _score_in_rounds(self, number: int, rounds: Sequence[int]) -> CandidateScore:
        """Score a candidate on these fractions of the batches, and stop once it clearly fails."""
        budget = parse_budget(self.criteria.budget, self.metric)
        criteria = confirmation_criteria(self.criteria)
        counts: dict[SideName, list[Any]] = {side: [] for side in SIDES}
        start, seconds = 0, np.zeros(2)
        placing = CandidateScore(dropped="the baseline makes no errors here")
        for stop in sorted({-(-self.batches // parts) for parts in rounds}):
            answer, start = self.score(number, start, stop), stop
            if "error" in answer:
                return CandidateScore(dropped=answer["error"])
            counts = {side: earlier + answer[side] for side, earlier in counts.items()}
            seconds += answer["seconds"]
            before, after = (np.array(side, dtype=float) for side in counts.values())
            excess = Excess(before, after, self.metric, budget.unit)
            if math.isnan(excess.observed):
                continue
            level = excess.level(budget.amount)
            bar = self.visible * passing_level(excess, level, self.withheld, criteria)
            loss, speedup = excess.budget(excess.observed), float(seconds[0] / seconds[1])
            spread = excess.spread(level)
            placing = CandidateScore(excess.count, excess.observed, spread, bar, loss, speedup)
            if answer["runaways"]:
                return replace(placing, observed=math.inf, dropped="it runs away")
            has_enough = excess.count > 3 or stop == self.batches
            if has_enough and placing.observed - 1.5 * placing.error > level:
                return replace(placing, dropped="it is over the budget")
        return placing
