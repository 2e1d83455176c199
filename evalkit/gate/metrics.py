"""Metrics as functions of summed per-sample counts."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, Literal

import numpy as np

from evalkit.errors import UsageError, suggest
from evalkit.gate import formulas
from evalkit.gate.expressions import Formula

# An error rate this high cannot get much worse, so a small loss would prove nothing.
ERROR_RATE_FLOOR = 0.9
EVALUATE, HARNESS = "evaluate:", "lm_eval:"
NATS, RECOVERY = "nats", "recovery"
Change = Literal["dropped", "wrong", "replaced"]


@dataclass(frozen=True)
class Length:
    """It says which of a sample's counts is its reference's length, and in what unit."""

    column: int
    unit: Literal["word", "letter"]


@dataclass(frozen=True)
class Metric:
    """A sample's counts are (amount, size), and the rate is the ratio of their sums."""

    name: str
    title: str
    higher_is_better: bool = False
    # The rate is a mean log loss, and the score is its exponential.
    logarithmic: bool = False
    # It has no counts, only a score for the whole set.
    whole_set: bool = False
    # How many counts a sample has; None if that depends on the classes.
    width: int | None = 2
    # What a model that ignores its input can score.
    floor: float = 0.0
    # For advice on a run's size: about how many wrong answers one ruined sample is worth.
    leverage: float = 1.0
    # It is a distance from the baseline, whose own amounts are therefore zero.
    drift: bool = False
    # The unit of a difference between two scores.
    unit: str = "pp"
    # A user's formula over several counts.
    written: str = ""
    # Its amount is the edits that turn a reference into the prediction, as in WER.
    counts_errors: bool = False
    # It is set if one looping output can cost more than its whole sample.
    length: Length | None = None
    # It compares the names of classes, and not free text.
    has_classes: bool = False
    # It can fall to -100, as a correlation does.
    signed: bool = False
    # It hardly sees what happens to a reference of fewer words.
    fewest_words: int = 0
    # It reads no reference, and any one well-formed text would pass it.
    judges_form: bool = False
    # What `compare` normalizes texts by, unless it is told.
    normalizer: str = "none"

    @property
    def stored(self) -> tuple[Any, ...]:
        """Return the arguments from which `find_metric` gives it again."""
        return self.name, self.higher_is_better, *filter(None, [self.written])

    def rate(self, counts: np.ndarray) -> float:
        sums = counts.sum(axis=0, dtype=np.float64)
        return float(sums[0] / sums[1]) if len(sums) and sums[1] else math.nan

    def score(self, counts: np.ndarray) -> float:
        return self.score_of(self.rate(counts))

    def score_of(self, rate: float) -> float:
        """Return the figure that people quote: a percentage, a perplexity or nats."""
        return math.exp(min(rate, 700.0)) if self.logarithmic else scale_of(self.unit) * rate

    def is_floor(self, rate: float, chance: float) -> bool:
        """Tell whether the rate is no better than ignoring the input."""
        if self.logarithmic:
            return chance > 0 and rate >= -ERROR_RATE_FLOOR * math.log(chance)
        if not self.higher_is_better:
            return rate >= ERROR_RATE_FLOOR
        return rate <= max(chance, self.floor)

    def linear(self, counts: np.ndarray) -> np.ndarray:
        """Return an (amount, size) for each sample, whose sums have the metric's rate."""
        return np.zeros((len(counts), 2)) if self.whole_set else counts

    def losses(self, baseline: np.ndarray, variant: np.ndarray) -> np.ndarray:
        """Return how much worse each sample got, in the unit of its amount."""
        change = self.linear(variant)[:, 0] - self.linear(baseline)[:, 0]
        return -change if self.higher_is_better else change

    def isolated_losses(self, baseline: np.ndarray, variant: np.ndarray) -> np.ndarray:
        """Return each sample's loss, were that sample alone to change."""
        return self.losses(baseline, variant)


class CorpusMetric(Metric, ABC):
    """Its score is no ratio of sums. A sample's share of it is its jackknife pseudo-value."""

    @abstractmethod
    def rates_after(
        self, counts: np.ndarray, change: Change, others: np.ndarray | None = None
    ) -> np.ndarray:
        """Return, for each sample, the rate were it alone dropped, wrong, or as in `others`."""

    def linear(self, counts: np.ndarray) -> np.ndarray:
        without = self.rates_after(counts, "dropped")
        amounts = self.rate(counts) + (len(counts) - 1) * (without.mean() - without)
        return np.stack([amounts, np.ones(len(counts))], axis=1)

    def worst_miss(self, counts: np.ndarray) -> float:
        """Return the most that one wrong sample takes from the amounts: much, in a rare class."""
        return len(counts) * (self.rate(counts) - float(self.rates_after(counts, "wrong").min()))

    def isolated_losses(self, baseline: np.ndarray, variant: np.ndarray) -> np.ndarray:
        # A pseudo-value would move with the other samples.
        with_each = self.rates_after(baseline, "replaced", variant)
        return (len(baseline) * (self.rate(baseline) - with_each)).round(9)


@dataclass(frozen=True, kw_only=True)
class SummedMetric(CorpusMetric):
    """Its score is a formula over the sums of several counts."""

    formula: Callable[[np.ndarray], np.ndarray]
    # How many of its counts, from the left, are matches.
    matches: int

    def rate(self, counts: np.ndarray) -> float:
        return float(self.formula(counts.sum(axis=0, dtype=np.float64)))

    def rates_after(
        self, counts: np.ndarray, change: Change, others: np.ndarray | None = None
    ) -> np.ndarray:
        lost = self._lost_if_wrong(counts) if change == "wrong" else counts
        return self.formula(counts.sum(axis=0) - lost + (0 if others is None else others))

    def _lost_if_wrong(self, counts: np.ndarray) -> np.ndarray:
        if not self.written:
            return counts * (np.arange(counts.shape[1]) < self.matches)
        # Which counts are matches is not known, so all that help are taken to move to each other.
        sums = counts.sum(axis=0)
        helps = self.formula(sums + 1e-3 * np.eye(len(sums))) > self.formula(sums)
        return np.where(helps, counts, -counts[:, helps].sum(axis=1, keepdims=True))


class Spearman(CorpusMetric):
    """A sample's counts are its two scores. One sample's effect is taken to the first order."""

    def rate(self, counts: np.ndarray) -> float:
        if not np.isfinite(counts).all():
            return math.nan
        return float(formulas.standard_ranks(counts).prod(axis=1).mean())

    def rates_after(
        self, counts: np.ndarray, change: Change, others: np.ndarray | None = None
    ) -> np.ndarray:
        rate, count = self.rate(counts), len(counts)
        if not math.isfinite(rate) or (others is not None and not np.isfinite(others).all()):
            return np.full(count, math.nan)
        if change == "dropped":
            return rate - formulas.rank_influences(counts) / max(count - 1, 1)
        if others is not None:
            shifts = formulas.rank_influences(others) - formulas.rank_influences(counts)
            return rate + shifts / count
        wanted, given = formulas.standard_ranks(counts).T  # it moves to the wrong end
        return rate - (wanted * given + np.abs(wanted) * np.abs(given).max()) / count


class MacroF1(CorpusMetric):
    def rate(self, counts: np.ndarray) -> float:
        if not np.isfinite(counts).all():
            return math.nan
        tables = formulas.class_counts(counts, int(counts.max(initial=0)) + 1)
        return formulas.macro_f1(*(table.sum(axis=0) for table in tables))

    def rates_after(
        self, counts: np.ndarray, change: Change, others: np.ndarray | None = None
    ) -> np.ndarray:
        classes = int(max(counts.max(), 0 if others is None else others.max())) + 1
        hits, seen = formulas.class_counts(counts, classes)
        more_hits, more_seen = -hits, seen * (0 if change == "wrong" else -1)
        if others is not None:
            new_hits, new_seen = formulas.class_counts(others, classes)
            more_hits, more_seen = more_hits + new_hits, more_seen + new_seen
        return formulas.macro_f1_after(hits.sum(axis=0), seen.sum(axis=0), more_hits, more_seen)


METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in [
        Metric("wer", "WER", counts_errors=True, length=Length(1, "word"), normalizer="general"),
        Metric("cer", "CER", counts_errors=True, length=Length(1, "letter"), normalizer="general"),
        Metric("accuracy", "accuracy", True, floor=0.01, has_classes=True),
        Metric("exact_match", "exact match", True, floor=0.01),
        Metric("f1", "F1", True, floor=0.1, normalizer="answer"),
        Metric("valid_json", "valid JSON", True, floor=0.01, judges_form=True),
        Metric("tool_calls", "tool calls", True, floor=0.01),
        Metric("perplexity", "perplexity", logarithmic=True),
        Metric("kl", "KL", drift=True, unit=NATS),
        Metric("flips", "flips", drift=True),
        MacroF1("macro_f1", "macro F1", True, width=None, has_classes=True),
        SummedMetric(
            "bleu", "BLEU", True, width=10, floor=0.03, formula=formulas.bleu, matches=4,
            length=Length(9, "word"), fewest_words=4,
        ),
        SummedMetric(
            "chrf", "chrF", True, width=18, floor=0.2, formula=formulas.chrf, matches=6,
            length=Length(12, "letter"),
        ),
        SummedMetric(
            "entity_f1", "entity F1", True, width=3, floor=0.03, formula=formulas.f1, matches=1
        ),
        Spearman("spearman", "Spearman", True, floor=0.1, leverage=5, signed=True),
        Metric("top5", "top-5", True, floor=0.01),
        Metric("ndcg@10", "nDCG@10", True, floor=0.01),
        Metric("recall@10", "recall@10", True, floor=0.01),
        Metric("overlap@10", "overlap@10", True, floor=0.01),
    ]
}  # fmt: skip


def scale_of(unit: str) -> int:
    """Return the factor that turns a rate into a figure in that unit."""
    return 1 if unit == NATS else 100


def is_users_metric(name: str) -> bool:
    return ":" in name and not name.startswith(HARNESS)


def depth_of(name: str) -> int:
    """Return how many ranked answers the metric reads, or 0 if it reads a single one."""
    match = re.fullmatch(r"top(5)|[a-z]+@([1-9]\d{0,4})", name)
    return int(match[1] or match[2]) if match else 0


def listed_name(name: str) -> str:
    """Return the metric's name in METRICS, where the depth of 10 stands for any."""
    return re.sub(r"@\d+$", "@10", name) if depth_of(name) else name


def find_metric(name: str, higher_is_better: bool = False, written: str = "") -> Metric:
    """Return the named metric. A user's or the harness's is told which way is better."""
    if name.startswith(HARNESS):
        title, floor = name.removeprefix(HARNESS), METRICS["accuracy"].floor
        return Metric(name, title, higher_is_better, title.endswith("perplexity"), floor=floor)
    if is_users_metric(name):
        title = PurePath(name.rpartition(":")[2]).stem
        if written:
            formula = Formula(written)
            summed = SummedMetric(name, title, True, formula=formula, matches=0)
            return replace(summed, width=len(formula.names), written=written, signed=True)
        return Metric(name, title, higher_is_better, whole_set=name.startswith(EVALUATE))
    if name == RECOVERY:  # of a suite
        return Metric(name, name, higher_is_better=True)
    if (listed := METRICS.get(listed_name(name))) is None:
        raise UsageError(f"metric={name} is unknown: {suggest(name, METRICS)}")
    return replace(listed, name=name, title=listed.title.replace("@10", f"@{depth_of(name)}"))
