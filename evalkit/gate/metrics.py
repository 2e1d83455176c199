"""Metrics as functions of summed per-sample counts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from evalkit.errors import UsageError, suggest
from evalkit.gate import formulas

# An error rate this high cannot get much worse, so a small loss would prove nothing.
ERROR_RATE_FLOOR = 0.9
EVALUATE = "evaluate:"


@dataclass(frozen=True)
class Metric:
    """Unless it has a formula, a sample's counts are (amount, size), and the rate their ratio."""

    name: str
    title: str
    higher_is_better: bool = False
    # The rate is a mean log loss, and the score is its exponential.
    logarithmic: bool = False
    # It has no counts, only a score for the whole set.
    whole_set: bool = False
    formula: Callable[[np.ndarray], np.ndarray] | None = None
    # The share of its counts, from the left, that are hits.
    hit_share: float = 0.0
    # How many counts a sample has; None for three per class.
    width: int | None = 2
    # What a model that ignores its input can score.
    floor: float = 0.0

    def rate(self, counts: np.ndarray) -> float:
        sums = counts.sum(axis=0, dtype=np.float64)
        if self.formula:
            return float(self.formula(sums))
        return float(sums[0] / sums[1]) if len(sums) and sums[1] else math.nan

    def score(self, counts: np.ndarray) -> float:
        """The figure that people quote: a percentage, or a perplexity."""
        rate = self.rate(counts)
        return math.exp(min(rate, 700.0)) if self.logarithmic else 100 * rate

    def is_floor(self, rate: float, chance: float, samples: float = math.inf) -> bool:
        """Is it no better than ignoring the input? With `samples`: not shown to be better."""
        if self.logarithmic:
            return chance > 0 and rate >= -ERROR_RATE_FLOOR * math.log(chance)
        if not self.higher_is_better:
            return rate >= ERROR_RATE_FLOOR
        luck = 1.645 * math.sqrt(chance * (1 - chance) / samples)
        return rate <= max(chance + luck, self.floor)

    def linear(self, counts: np.ndarray) -> np.ndarray:
        """(amount, size) with the same rate. For a formula, the jackknife's pseudo-values."""
        if self.whole_set:
            return np.zeros((len(counts), 2))
        if not self.formula:
            return counts
        without = self.formula(counts.sum(axis=0) - counts)
        amounts = self.rate(counts) + (len(counts) - 1) * (without.mean() - without)
        return np.stack([amounts, np.ones(len(counts))], axis=1)

    def worst_miss(self, counts: np.ndarray) -> float:
        """The most that one sample, wholly wrong, takes from the amounts: much, in a rare class."""
        if not self.formula:
            return 0.0
        hits = counts * (np.arange(counts.shape[1]) < round(self.hit_share * counts.shape[1]))
        lowest = self.formula(counts.sum(axis=0) - hits).min()
        return len(counts) * (self.rate(counts) - float(lowest))

    def losses(self, baseline: np.ndarray, variant: np.ndarray) -> np.ndarray:
        """How much worse each sample got, in the unit of its amount."""
        change = self.linear(variant)[:, 0] - self.linear(baseline)[:, 0]
        return -change if self.higher_is_better else change

    def own_losses(self, baseline: np.ndarray, variant: np.ndarray) -> np.ndarray:
        """As `losses`, were that sample alone to change: a pseudo-value moves with the others."""
        if not self.formula:
            return self.losses(baseline, variant)
        sums = baseline.sum(axis=0)
        with_each = self.formula(sums - baseline + variant)
        return (len(baseline) * (self.formula(sums) - with_each)).round(9)


METRICS = {
    metric.name: metric
    for metric in [
        Metric("wer", "WER"),
        Metric("cer", "CER"),
        Metric("accuracy", "accuracy", True, floor=0.01),
        Metric("exact_match", "exact match", True, floor=0.01),
        Metric("f1", "F1", True, floor=0.1),
        Metric("perplexity", "perplexity", logarithmic=True),
        Metric(
            "macro_f1", "macro F1", True, formula=formulas.macro_f1, hit_share=1 / 3, width=None
        ),
        Metric("bleu", "BLEU", True, formula=formulas.bleu, hit_share=0.4, width=10, floor=0.03),
        Metric("chrf", "chrF", True, formula=formulas.chrf, hit_share=1 / 3, width=18, floor=0.2),
    ]
}


def is_users_metric(name: str) -> bool:
    return ":" in name


def find_metric(name: str, higher_is_better: bool = False) -> Metric:
    """A user's metric says which way is better only once it is loaded."""
    if is_users_metric(name):
        title = PurePath(name.rpartition(":")[2]).stem
        return Metric(name, title, higher_is_better, whole_set=name.startswith(EVALUATE))
    if name not in METRICS:
        raise UsageError(f"metric={name} is unknown: {suggest(name, METRICS)}")
    return METRICS[name]
