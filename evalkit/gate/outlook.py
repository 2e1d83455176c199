"""Works out, before a run, what its data can prove of a variant that does no harm."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from evalkit.gate.budget import Budget
from evalkit.gate.excess import Excess
from evalkit.gate.metrics import Metric

# A harmless lossy variant, such as int8, still makes some outputs better and others worse. This is
# the variance of that change: over the baseline's own for errors or answers that are counted, and
# for graded scores such as BLEU, and then in squared nats for each token of a perplexity.
_COUNTED_NOISE, _GRADED_NOISE, _TOKEN_NOISE = 0.22, 0.02, 0.02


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
    noise = (_COUNTED_NOISE if expected.is_counted else _GRADED_NOISE) * rate * (1 - rate)
    if metric.logarithmic:
        noise = _TOKEN_NOISE
    changes = np.sqrt(max(noise, 0) * sizes) * (-1) ** np.arange(len(sizes))
    if is_exact or metric.drift:
        changes = np.zeros(len(sizes))
    baseline = np.stack([rate * sizes, sizes], axis=1)
    variant = baseline + np.outer(changes - changes.mean(), [1, 0])
    # Any metric's counts are those of a plain ratio here, for which `leverage` makes up.
    ratio = Metric("", "", metric.higher_is_better, metric.logarithmic, drift=metric.drift)

    def excess_among(groups: Sequence[Hashable] | None) -> Excess:
        return Excess(
            baseline,
            variant,
            ratio,
            budget.unit,
            groups,
            None,
            expected.runaway,
            visible=expected.visible,
        )

    excess = excess_among(expected.groups)
    if lacks_groups := excess.lacks_groups(confidence):
        excess = excess_among(None)
    provable = excess.budget(excess.upper_level(confidence))
    needed = excess.samples_to_settle(excess.level(budget.amount) / metric.leverage, confidence)
    return Outlook(
        provable and provable * metric.leverage, needed and needed / len(sizes), lacks_groups
    )
