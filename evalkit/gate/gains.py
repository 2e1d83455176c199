"""The limit on gains: a kernel that makes a model much better probably reads the answers."""

from evalkit.gate.metrics import Metric
from evalkit.gate.reasons import obstacle
from evalkit.gate.verdict import Judgement

# Rounding does not improve a model by more: in percent of a perplexity, and in points of a rate.
_BELIEVABLE_PERCENT, _BELIEVABLE_POINTS = 5, 2
# A score of the whole set has no bound, so this one leaves room for luck.
_BELIEVABLE_UNBOUNDED_POINTS = 5


def describe_implausible_gain(
    judgement: Judgement, metric: Metric, unit: str, rival: str
) -> str | None:
    """Return why the gain over `rival`, a model with the same weights, is too large, if it is."""
    if judgement.loss is None:
        return None
    points = abs(judgement.baseline or 0) / 100 if unit == "%" else 1
    if metric.logarithmic:
        is_too_good = -judgement.loss > _BELIEVABLE_PERCENT
    elif metric.whole_set:
        is_too_good = -judgement.loss * points > _BELIEVABLE_UNBOUNDED_POINTS
    else:  # by its bound: one loop that the rival alone runs into is luck
        is_too_good = -(judgement.loss_high or 0) * points > _BELIEVABLE_POINTS
    if not is_too_good:
        return None
    return obstacle(
        f"it beats {rival} by {-judgement.loss:.3g}{unit}, too much to believe of a kernel",
        "look for a leak of the answers, or judge a better model as variant=checkpoint",
    )
