"""Every budget as the mean of one paired number per sample, and the bounds on that mean.

A sample's excess is its loss less its share of the budget, so the budget holds exactly when the
mean excess is at most zero. docs/method.md gives the reasoning.
"""

import copy
import functools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from scipy.special import stdtrit

from evalkit.gate.metrics import CorpusMetric, Metric, SummedMetric, is_users_metric, scale_of
from evalkit.gate.pieces import Pieces, split_into_pieces

# The failure that the sample may not have met yet, in mean-sized samples wholly wrong.
UNSEEN_FAILURE = 1.25
# That covers lengths as uneven as read sentences. Each unit of unevenness past theirs adds to it.
_USUAL_UNEVENNESS, _PER_UNEVENNESS = 2.0, 0.75
# The speaker or document that it may not have met loses this many times the budget.
UNSEEN_GROUP = 3.5
# The share of the false-rejection rate that early looks may spend.
EARLY_SHARE = 0.2
_STAKE = 0.9
# Up to this confidence, t squared is at most 4% over the exact bound on misses, and is used as is.
_USUAL_CONFIDENCE = 0.975
_MOST_SAMPLES = 1e12


class Excess:
    """It bounds the loss in paired counts. A `level` is a budget on the excess's linear scale."""

    def __init__(
        self,
        baseline: np.ndarray,
        variant: np.ndarray,
        metric: Metric,
        unit: str,
        groups: Sequence[Hashable] | None = None,
        inputs: Sequence[int] | None = None,
        runaway: float = 1.0,
        pieces: Pieces | None = None,
        visible: np.ndarray | None = None,
    ) -> None:
        """Pair the counts. An observation is a sample, or a piece of one, with all its copies.

        `inputs` numbers the distinct inputs from 0. `runaway` is how many times the usual length a
        decoder's output could reach. `visible` is the share of each sample's loss that shows.
        """
        owners = np.arange(len(baseline))
        if pieces is not None:
            baseline, variant, owners, inputs = split_into_pieces(pieces, inputs)
        base, size = metric.linear(baseline).T
        losses, unseen = metric.losses(baseline, variant), _unseen_failure_size(size, metric)
        if inputs is not None:
            base, size, losses = (np.bincount(inputs, weights=x) for x in (base, size, losses))
            owners = owners[np.unique(inputs, return_index=True)[1]]
        groups = None if groups is None else [groups[owner] for owner in owners.tolist()]
        self.count = len(base)
        # How many different samples the observations come from, blank ones aside.
        self.samples = len(np.unique(owners[size > 0]))
        # A blank reference can show an insertion, but not that the variant still gets words right.
        self.observations = int((size > 0).sum())
        self._logarithmic, self._losses = metric.logarithmic, losses
        self._scale, self._drift = scale_of(unit), metric.drift
        self._weights = base if unit == "%" and not metric.logarithmic else size
        self._mean_sample = float((base if metric.logarithmic else size).sum())
        self._mean_sample /= max(self.observations, 1)
        self._best_gains = np.maximum(size - base, 0) if metric.higher_is_better else base
        self._failure = unseen * self._mean_sample
        if metric.logarithmic:  # one token, in each copy of its window
            self._failure = metric.rate(baseline) * len(baseline) / self.count
        if isinstance(metric, CorpusMetric):
            self._failure *= max(1.0, metric.worst_miss(baseline))
            self._best_gains = np.maximum(self._best_gains, self._failure)
        cost = UNSEEN_FAILURE * self._mean_sample * _runaway_cost(runaway, metric, baseline)
        self._worst_failure = max(self._failure, cost)
        self._groups, self._shares = _index_groups(groups, size)
        recordings = None if pieces is None else owners.tolist()
        self._recordings, self._recording_shares = _index_groups(recordings, size)
        # A loss is weighed against only as much of the budget as would show. A failure that was
        # never met has not been shrunk, so it shrinks with the budget.
        self._visible = np.ones(self.count) if visible is None else visible[owners]
        self._mean_visible = float(self._visible @ size / size.sum()) if size.any() else 1.0

    @property
    def effective_groups(self) -> float:
        """Return how many groups of equal size the data is worth, or infinity if it has none."""
        return math.inf if self._groups is None else _count_effective(self._shares)

    @property
    def group_count(self) -> int:
        return len(self._shares)

    @property
    def hides_losses(self) -> bool:
        return bool((self._visible < 1).any())

    @property
    def fears_runaways(self) -> bool:
        return self._worst_failure > self._failure

    def lacks_groups(self, confidence: float) -> bool:
        return self.effective_groups < groups_to_prove(confidence)

    @property
    def observed(self) -> float:
        """Return the level of the loss that was seen, or NaN for a share of nothing."""
        weight = self._weights.sum()
        return float(self._losses.sum() / weight) if weight > 0 else math.nan

    def is_within(self, level: float) -> bool:
        """Tell whether the loss on these very samples is within the level."""
        return bool(self._visible_excess_at(level).sum() <= 1e-12 * self._weights.sum())

    def level(self, budget: float) -> float:
        return math.log1p(budget / 100) if self._logarithmic else budget / self._scale

    def budget(self, level: float | None) -> float | None:
        if level is None or not math.isfinite(level):
            return None
        return self._scale * (math.expm1(min(level, 700.0)) if self._logarithmic else level)

    def upper_level(self, confidence: float) -> float | None:
        """Return the smallest level that the data proves."""
        if self.lacks_groups(confidence):
            return None
        t = self._quantile(confidence)

        def bound(level: float) -> float:
            excess = self._visible_excess_at(level)
            unseen = self._unseen_loss(excess, level, self._independent, confidence)
            return self._bound(excess, t, unseen)

        high = self._find_crossing(bound, +1)
        if high is None or not self.hides_losses:
            return high
        # The margin magnifies what was seen, which must not make a gain look larger.
        as_seen = copy.copy(self)
        as_seen._visible, as_seen._mean_visible = np.ones(self.count), 1.0
        plain = as_seen.upper_level(confidence)
        return None if plain is None else max(high, plain)

    def lower_level(self, confidence: float) -> float | None:
        """Return the largest level that the data refutes."""
        confidence = 1 - (1 - confidence) * (1 - EARLY_SHARE)
        # An unseen gain is one sample's, so few groups do not make it likelier.
        t, sample_t = self._quantile(confidence), _t_quantile(self.observations, confidence)

        def bound(level: float) -> float:
            gains = -self._excess_at(level)
            return self._bound(gains, t, sample_t**2 * self._unseen_gain(gains, level))

        return self._find_crossing(bound, -1)

    def refutes_early(self, level: float, confidence: float) -> bool:
        """Tell whether a betting test, valid after any number of samples, refutes the level."""
        scale = max(self._mean_sample, float((self._best_gains + level * self._weights).max()))
        if self._drift:  # no sample can gain, so far higher stakes are safe
            scale = 2 * max(level, 1e-9) * float(self._weights.max())
        if scale <= 0:
            return False
        excess = self._excess_at(level)
        excess = excess - self._luck_of_groups(excess, 1 - (1 - confidence) * EARLY_SHARE)
        factors = np.maximum(1 + _STAKE * excess / scale, 1e-300)
        return bool(np.log(factors).sum() >= -math.log((1 - confidence) * EARLY_SHARE))

    def early_lower_level(self, confidence: float) -> float | None:
        """Return the largest level that the betting test refutes, if it refutes zero."""
        if not self.refutes_early(0.0, confidence) or not self.observed > 0:
            return None
        return _bisect(lambda level: self.refutes_early(level, confidence), 0.0, self.observed)

    def samples_to_settle(
        self, level: float, confidence: float, is_harmless: bool = False
    ) -> int | None:
        """Return how many such samples would make a bound just reach the level, if any would.

        The groups are taken to grow in number with the samples. With `is_harmless`, the loss that
        was seen is taken to be chance.
        """
        is_over = self._excess_at(level).mean() > 0 and not is_harmless
        toward = -self._excess_at(level) if is_over else self._visible_excess_at(level)
        if is_harmless:
            toward = toward - self._losses.mean()
        if is_over:
            confidence = 1 - (1 - confidence) * (1 - EARLY_SHARE)
        room, variance = -float(toward.mean()), self._variance(toward)

        def is_enough(log_growth: float) -> bool:
            growth = math.exp(log_growth)
            t = _t_quantile(independent := growth * self._independent, confidence)
            unseen = t**2 * self._unseen_gain(toward, level)
            if not is_over:
                unseen = self._unseen_loss(toward, level, independent, confidence)
            return growth * self.count * room**2 >= t**2 * variance + room * unseen

        most = math.log(_MOST_SAMPLES / self.count)
        if room <= 0 or not is_enough(most):
            return None
        return math.ceil(
            self.samples * math.exp(_bisect(is_enough, most, math.log(2 / self.count)))
        )

    @property
    def standard_error(self) -> float:
        """Return that of the observed level. It is never less than one error makes."""
        spread = math.sqrt(self._variance(self._excess_at(self.observed)) * self.count)
        return max(spread, 1.0) / float(self._weights.sum())

    def spread(self, level: float) -> float:
        """Return one sample's standard deviation, as a level."""
        return math.sqrt(self._variance(self._excess_at(level))) / float(self._weights.mean())

    def margin(self, level: float, count: int, confidence: float) -> float:
        """Return how far above the observed level the bound would lie, on `count` such samples."""
        excess, t = self._excess_at(level), _t_quantile(count, confidence)
        half = self._unseen_loss(excess, level, count, confidence) / (2 * count)
        room = half + math.sqrt(half**2 + t**2 * self._variance(excess) / count)
        return room / float(self._weights.mean())

    def _excess_at(self, level: float) -> np.ndarray:
        return self._losses - level * self._weights

    def _visible_excess_at(self, level: float) -> np.ndarray:
        return self._losses - level * self._weights * (self._visible if level > 0 else 1)

    def _luck_of_groups(self, excess: np.ndarray, confidence: float) -> float:
        """Return how far these groups' mean may lie above others'. Betting cannot see that."""
        if self._groups is None:
            return 0.0
        clipped = excess.clip(-self._mean_sample, self._mean_sample)  # one loop is no group effect
        between = max(0.0, self._variance(clipped) - float(clipped.var(ddof=1)))
        return self._quantile(confidence) * math.sqrt(between / self.count)

    def _quantile(self, confidence: float) -> float:
        return _t_quantile(self._independent, confidence)

    @property
    def _independent(self) -> float:
        """Return the number of independent observations: groups, or else samples."""
        return self.effective_groups if self._has_several_groups else self.observations

    @property
    def _has_several_groups(self) -> bool:
        return 1 + 1e-9 < self.effective_groups < math.inf

    def _variance(self, excess: np.ndarray) -> float:
        if self.count < 2:
            return 0.0
        residuals = excess - excess.mean()
        plain = float(residuals @ residuals) / (self.count - 1)
        clustered = [
            _sum_cluster_squares(residuals, self._groups, self._shares),
            # A burst of errors spans several pieces, whichever groups matter.
            _sum_cluster_squares(residuals, self._recordings, self._recording_shares),
        ]
        return max(plain, max(clustered) / self.count)

    def _unseen_gain(self, gains: np.ndarray, level: float) -> float:
        if self._drift:  # the best that a sample can do is not to drift at all
            return max(level, 0.0) * float(self._weights.max())
        return max(self._failure, float(gains.max()))

    def _unseen_loss(
        self, excess: np.ndarray, level: float, observations: float, confidence: float
    ) -> float:
        """Return the summed loss of the failures that the test set may have missed.

        Each is a failed sample, a change as large as one that was seen, or a harmed group.
        All that one recording lost may be one burst, so it counts as one change.
        """
        allowed = level * float(self._weights @ self._visible)
        group = UNSEEN_GROUP * allowed / self.effective_groups
        change = max(float(np.abs(excess).max()), group)
        if self._recordings is not None:
            change = max(change, float(np.bincount(self._recordings, weights=excess).max()))
        # A failed sample's size holds the margin already.
        return max(
            _count_missed(observations, confidence) * self._worst_failure * self._mean_visible,
            _count_missed(observations, confidence, margin=UNSEEN_FAILURE) * change,
        )

    def _bound(self, excess: np.ndarray, t: float, unseen: float) -> float:
        """Solve (U - mean)^2 = (t^2 variance + (U - mean) unseen) / n for U."""
        half = unseen / (2 * self.count)
        spread = t**2 * self._variance(excess) / self.count
        return float(excess.mean()) + half + math.sqrt(half**2 + spread)

    def _find_crossing(self, bound: Callable[[float], float], direction: int) -> float | None:
        """Return the level nearest the observed one at which `bound` falls to zero."""
        if self.observations < 2 or not math.isfinite(self.observed):
            return None
        inside = self.observed
        for step in 1e-4 * 2.0 ** np.arange(28):
            outside = self.observed + direction * float(step)
            if bound(outside) <= 0:
                return _bisect(lambda level: bound(level) <= 0, outside, inside)
            inside = outside
        return None


def samples_to_prove(rate: float, confidence: float) -> float:
    """Return the samples that an unchanged variant needs to prove `rate` (0.01 is 1 pp)."""
    if rate <= 0:
        return math.inf
    count = _count_missed(1e9, confidence) * UNSEEN_FAILURE / rate
    return math.ceil(_count_missed(count, confidence) * UNSEEN_FAILURE / rate)


@functools.cache
def groups_to_prove(confidence: float) -> float:
    """Return the fewest groups at which the allowance for an unseen one fits in any budget."""

    def are_enough(count: float) -> bool:
        return count > UNSEEN_GROUP * _count_missed(count, confidence, margin=UNSEEN_FAILURE)

    return _bisect(are_enough, 1e4, 1)


def _count_effective(sizes: np.ndarray) -> float:
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def _unseen_failure_size(sizes: np.ndarray, metric: Metric) -> float:
    """Return a missed failure's size in mean samples, which is more where a few are very long."""
    if sizes.sum() <= 0:
        return UNSEEN_FAILURE
    sizes = sizes / sizes[sizes > 0].mean()
    unevenness = float((sizes**3).sum() / (sizes**2).sum())
    unseen = UNSEEN_FAILURE + _PER_UNEVENNESS * max(0.0, unevenness - _USUAL_UNEVENNESS)
    # Drift builds up along a text, so the longest is the likeliest to break.
    return max(unseen, float(sizes.max()) / 2) if metric.drift else unseen


@functools.lru_cache(maxsize=256)
def _count_missed(observations: float, confidence: float, margin: float = 1.0) -> float:
    """Return how many rare failures a test set may be due, although it has met none.

    A score bound says t squared. At small error rates that is far above the exact binomial bound,
    ln(1 / rate), which then takes its place, times `margin`.
    """
    exact = -margin * math.log1p(-confidence)
    usual = _t_quantile(observations, _USUAL_CONFIDENCE) ** 2
    return min(_t_quantile(observations, confidence) ** 2, max(exact, usual))


def _t_quantile(observations: float, confidence: float) -> float:
    return float(stdtrit(max(observations - 1, 1), confidence))


def _runaway_cost(length: float, metric: Metric, baseline: np.ndarray) -> float:
    """Return the cost, in samples wholly wrong, of an output `length` times the usual."""
    if isinstance(metric, SummedMetric):  # it dilutes the precision of all the others
        return length * metric.rate(baseline)
    is_share = is_users_metric(metric.name) and (baseline <= 1).all()
    is_bounded = metric.higher_is_better or metric.drift or is_share
    return 0.0 if is_bounded or metric.logarithmic else length


def _bisect(holds: Callable[[float], bool], good: float, bad: float) -> float:
    """Return the point nearest `bad` at which `holds` is still true."""
    for _ in range(32):
        middle = (good + bad) / 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good


def _index_groups(
    groups: Sequence[Hashable] | None, size: np.ndarray
) -> tuple[np.ndarray | None, np.ndarray]:
    """Return each sample's group number and each group's share of the data."""
    if groups is None or size.sum() <= 0:
        return None, np.empty(0)
    numbers: dict[Hashable, int] = {}
    index = np.array(
        [numbers.setdefault(object() if group is None else group, len(numbers)) for group in groups]
    )
    return index, np.bincount(index, weights=size) / size.sum()


def _sum_cluster_squares(
    residuals: np.ndarray, clusters: np.ndarray | None, shares: np.ndarray
) -> float:
    if clusters is None or shares.max() > 1 - 1e-9:
        return 0.0
    return float((np.bincount(clusters, weights=residuals) ** 2 / (1 - shares)).sum())
