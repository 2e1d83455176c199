"""Works out, before a run, what its data can prove of a variant that does no harm."""

import bisect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from evalkit.gate.budget import Budget
from evalkit.gate.excess import Excess
from evalkit.gate.metrics import Metric

# A harmless lossy variant, such as int8, still makes some outputs better and others worse. This is
# the variance of that change over the baseline's own: for errors, which come in bursts, for answers
# that are right or wrong, and for graded scores such as BLEU.
_ERROR_NOISE, _ANSWER_NOISE, _GRADED_NOISE = 0.3, 0.15, 0.02
# For a perplexity, it is in squared nats for each token.
_TOKEN_NOISE = 0.02


@dataclass(frozen=True)
class Outlook:
    # The least budget that the data can prove, in the budget's unit. None if it can prove none.
    provable: float | None
    # How many times the data the budget takes. None if no amount would do.
    growth: float | None
    # Are its groups too few to speak for others? The figures are then for these groups alone.
    lacks_groups: bool


@dataclass(frozen=True)
class Expected:
    """Describes the observations that a run will make."""

    metric: Metric
    # The baseline's rate, and whether its amounts are whole numbers.
    rate: float
    is_counted: bool
    # The words or tokens of each observation, its group, and the share of its loss that shows.
    sizes: np.ndarray
    groups: Sequence[Hashable] | None
    visible: np.ndarray
    runaway: float


def look_ahead(expected: Expected, budget: Budget, confidence: float, is_exact: bool) -> Outlook:
    """Put made-up counts through the gate. With `is_exact`, the variant changes no output."""
    metric, rate, sizes = expected.metric, expected.rate, expected.sizes
    counted_noise = _ERROR_NOISE if metric.counts_errors else _ANSWER_NOISE
    noise = (counted_noise if expected.is_counted else _GRADED_NOISE) * rate * (1 - rate)
    if metric.logarithmic:
        noise = _TOKEN_NOISE
    changes = np.sqrt(max(noise, 0) * sizes) * (-1) ** np.arange(len(sizes))
    if is_exact or metric.drift:
        changes = np.zeros(len(sizes))
    baseline = np.stack([rate * sizes, sizes], axis=1)
    variant = baseline + np.outer(changes - changes.mean(), [1, 0])
    # Any metric's counts are those of a plain ratio here, for which `leverage` makes up.
    ratio = Metric("", "", metric.higher_is_better, metric.logarithmic, drift=metric.drift)

    def excess_among(groups: Sequence[Hashable] | None, count: int | None = None) -> Excess:
        return Excess(
            baseline[:count],
            variant[:count],
            ratio,
            budget.unit,
            groups and groups[:count],
            runaway=expected.runaway,
            visible=expected.visible[:count],
        )

    def are_enough(count: int) -> bool:
        high = excess_among(expected.groups, count).upper_level(confidence)
        return high is not None and high <= level

    excess = excess_among(expected.groups)
    if lacks_groups := excess.lacks_groups(confidence):
        excess = excess_among(None)
    provable = excess.budget(excess.upper_level(confidence))
    level = excess.level(budget.amount) / metric.leverage
    needed = excess.samples_to_settle(level, confidence)
    if expected.groups and not lacks_groups and needed and needed < len(sizes):
        # A part of the data holds more than its share of the groups.
        needed = bisect.bisect_left(range(needed), True, lo=2, key=are_enough)
    return Outlook(
        provable and provable * metric.leverage, needed and needed / len(sizes), lacks_groups
    )
