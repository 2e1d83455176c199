"""Populations of paired counts whose true loss is known, for calibrating the gate."""

import csv
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from evalkit.gate.metrics import Metric, find_metric
from evalkit.scoring.counters import find_counter

SIZE = 20_000
_WHISPER_LIMIT, _TOKENS_PER_WORD = 444, 1.2


@dataclass(frozen=True)
class Population:
    metric: Metric
    baseline: np.ndarray
    variant: np.ndarray
    # With groups, a draw takes whole groups, as a test set takes speakers.
    groups: np.ndarray | None = None
    unit: str = "pp"
    # How many times the usual length an output could reach.
    runaway: float = 1.0
    # Each drawn group's share of the samples, if that is not set by its size.
    group_shares: tuple[float, ...] | None = None

    @property
    def true_loss(self) -> float:
        return self.loss(self.baseline, self.variant)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.groups, prepend=-1))

    def loss(self, baseline: np.ndarray, variant: np.ndarray) -> float:
        old, new = self.metric.score(baseline), self.metric.score(variant)
        change = old - new if self.metric.higher_is_better else new - old
        return change if self.unit != "%" else 100 * change / max(old, 1e-12)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        """Rows in random order, and their groups."""
        if self.groups is None:
            return rng.integers(len(self.baseline), size=count), None
        starts = self._starts
        sizes = np.diff(starts, append=len(self.groups))
        chosen = rng.integers(len(starts), size=len(self.group_shares or range(40)))
        shares = np.array(self.group_shares or sizes[chosen])
        groups = rng.choice(len(chosen), count, p=shares / shares.sum())
        return starts[chosen][groups] + rng.integers(sizes[chosen][groups]), groups


def pool(name: str, metric: str, unit: str = "pp", grouped: bool = False) -> Population:
    with (Path(__file__).with_name("pools") / f"{name}.csv").open() as file:
        rows = list(csv.DictReader(file))
    sides = [[(row[side], row["size"]) for row in rows] for side in ("baseline", "variant")]
    runaway = 1.0
    if "longest" in rows[0]:
        runaway = sum(int(row["longest"]) for row in rows) / sum(int(row["tokens"]) for row in rows)
    counts = np.array(sides, dtype=float)
    groups = np.unique([row["group"] for row in rows], return_inverse=True)[1] if grouped else None
    return Population(find_metric(metric), *counts, groups, unit, max(runaway, 1.0))


def unguarded(name: str) -> Population:
    """As under stop_loops=false, where a row may run to Whisper's limit."""
    population = pool(name, "wer")
    tokens = _TOKENS_PER_WORD * population.baseline[:, 1].mean()
    return replace(population, runaway=_WHISPER_LIMIT / tokens)


def skewed_speakers(shares: list[float]) -> Population:
    """Each speaker's own loss is drawn from gamma(0.5): most lose little, and a few lose much."""
    rng, speakers, each = np.random.default_rng(0), 2000, 2000
    rates = rng.gamma(0.5, 0.02, speakers).repeat(each)
    old = np.ones((speakers * each, 2))
    new = old - (rng.random(len(old)) < rates)[:, None] * [1, 0]
    groups = np.arange(speakers).repeat(each)
    return Population(find_metric("accuracy"), old, new, groups, group_shares=tuple(shares))


def speech(
    harm: Callable[[np.random.Generator, np.ndarray, np.ndarray], np.ndarray],
    group_sizes: np.ndarray | None = None,
    metric: str = "wer",
    long: float = 0.0,
) -> Population:
    """`harm` gives each sample's extra errors. A share `long` is 20 times the usual length."""
    rng = np.random.default_rng(0)
    groups = None if group_sizes is None else np.repeat(np.arange(len(group_sizes)), group_sizes)
    count = SIZE if groups is None else len(groups)
    words = rng.gamma(2.5, 8 if metric == "wer" else 45, count).astype(int) + 1
    words[: int(long * count)] *= 20
    errors = rng.binomial(words, 0.07)
    after = np.maximum(errors + harm(rng, words, groups), 0)
    counts = [np.stack([side, words], axis=1).astype(float) for side in (errors, after)]
    return Population(find_metric(metric), counts[0], counts[1], groups)


def wholly_wrong(rng: np.random.Generator, words: np.ndarray, _: np.ndarray) -> np.ndarray:
    return np.round(0.93 * words) * (rng.random(len(words)) < 0.01)


def speaker_effects(rng: np.random.Generator, words: np.ndarray, groups: np.ndarray) -> np.ndarray:
    rates = rng.gamma(4, 0.005, groups.max() + 1)
    return rng.binomial(words, rates[groups]) - rng.binomial(words, 0.01)


def ruined_speakers(rng: np.random.Generator, words: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return rng.binomial(words, 0.5) * (groups % 50 == 0)


def answers(metric: str) -> Population:
    """2% of right answers go wrong, and 3% of wrong ones come right."""
    rng = np.random.default_rng(0)
    partial = rng.random(SIZE) * (rng.random(SIZE) < 0.6) * (metric == "f1")
    right = rng.random(SIZE) < 0.8
    later = right ^ (rng.random(SIZE) < np.where(right, 0.02, 0.03))
    sides = [np.stack([np.maximum(s, partial), np.ones(SIZE)], axis=1) for s in (right, later)]
    return Population(find_metric(metric), sides[0], sides[1])


def failures(share: float) -> Population:
    """The baseline is always right, and the variant is wrong on exactly that share."""
    old = np.ones((SIZE, 2))
    return Population(
        find_metric("exact_match"), old, old - np.outer(np.arange(SIZE) < share * SIZE, [1, 0])
    )


def bursts(share: float, words: int) -> Population:
    """A share of the clips gains that many errors at once, as when a phrase is repeated."""
    return speech(lambda rng, sizes, _: words * (rng.random(len(sizes)) < share))


def classes(shares: list[float], harmed: list[float]) -> Population:
    """`harmed` is, for each class, the chance that the variant's answer turns to the next class."""
    rng = np.random.default_rng(0)
    names = [str(number) for number in range(len(shares))]
    truth = rng.choice(len(shares), SIZE, p=shares)
    old = np.where(rng.random(SIZE) < 0.12, rng.choice(len(shares), SIZE, p=shares), truth)
    new = (old + (rng.random(SIZE) < np.array(harmed)[truth])) % len(shares)
    count = find_counter(find_metric("macro_f1"), [], str, names)
    sides = [
        [count(str(t), str(p)) for t, p in zip(truth, side, strict=True)] for side in (old, new)
    ]
    return Population(find_metric("macro_f1"), *np.array(sides, dtype=float))


def translations(metric: str, garbled: float, dropped: float) -> Population:
    """Made-up sentences. The variant changes a share of the words, and loses whole sentences."""
    rng = np.random.default_rng(0)
    words = np.array(
        ["".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 9))) for _ in range(3000)]
    )

    def garble(sentence: np.ndarray, share: float) -> np.ndarray:
        return np.where(
            rng.random(len(sentence)) < share, rng.choice(words, len(sentence)), sentence
        )

    count, sides = find_counter(find_metric(metric), [], str, []), ([], [])
    for _ in range(4000):
        reference = rng.choice(words, int(rng.gamma(3, 7)) + 2)
        old = garble(reference, rng.beta(4, 7))[: round(len(reference) * rng.uniform(0.85, 1.1))]
        new = garble(old, 1.0 if rng.random() < dropped else garbled)
        for side, sentence in zip(sides, (old, new), strict=True):
            side.append(count(" ".join(reference), " ".join(sentence)))
    return Population(find_metric(metric), *np.array(sides, dtype=float))


def drift(metric: str, spread: float, broken: float = 0.0) -> Population:
    """Chats whose distances from the baseline are log-normal. A share of them is `broken`."""
    rng = np.random.default_rng(0)
    tokens = rng.lognormal(4.5, 0.8, SIZE).astype(int) + 1
    rates = np.where(rng.random(SIZE) < broken, 1.0, 0.03 * rng.lognormal(0, spread, SIZE))
    amounts = rates * tokens if metric == "kl" else rng.binomial(tokens, rates.clip(max=1))
    sides = (np.stack([totals, tokens], axis=1).astype(float) for totals in (0 * amounts, amounts))
    return Population(known := find_metric(metric), *sides, unit=known.unit)


def rankings(metric: str, noise: float, lost: float = 0.0) -> Population:
    """Queries with a few relevant documents among 60. A share `lost` gets random ones."""
    rng, count = np.random.default_rng(0), find_counter(find_metric(metric), [], str, [])
    grades = rng.integers(1, 4, (8000, 60)) * (np.arange(60) < rng.integers(1, 8, (8000, 1)))
    old = grades + rng.normal(0, 1.2, grades.shape)
    new = old + rng.normal(0, 1, old.shape) * np.where(rng.random((8000, 1)) < lost, 100, noise)
    ranked = [np.argsort(-scores)[:, :10].tolist() for scores in (old, new)]
    wanted = [{n: grade for n, grade in enumerate(row) if grade} for row in grades.tolist()]
    wanted = ranked[0] if metric.startswith("overlap") else wanted
    sides = [[*map(count, wanted, orders)] for orders in ranked]
    return Population(find_metric(metric), *np.array(sides, dtype=float))


def similarities(noise: float, turned: float = 0.0) -> Population:
    """Scores from 0 to 5, with ties. For a share `turned`, the variant says the opposite."""
    rng = np.random.default_rng(0)
    wanted = rng.integers(0, 26, SIZE) / 5
    old = wanted - 2.5 + rng.normal(0, 1.05, SIZE)
    new = np.where(rng.random(SIZE) < turned, -3 * old, old + rng.normal(0, noise, SIZE))
    return Population(
        find_metric("spearman"), *(np.stack([wanted, scores], 1) for scores in (old, new))
    )


def entities(missed: float, lost: float = 0.0, formula: str = "") -> Population:
    """Most sentences have few entities, and lists have many. A share `lost` gets all wrong."""
    rng = np.random.default_rng(0)
    wanted = rng.poisson(np.where(rng.random(SIZE) < 0.01, 14, 1.5))
    hits = rng.binomial(wanted, 0.91)
    given = hits + rng.binomial(wanted - hits, 0.8) + rng.poisson(0.03, SIZE)
    later = rng.binomial(hits, np.where(rng.random(SIZE) < lost, 0, 1 - missed))
    metric = find_metric("mine.py:own", True, formula) if formula else find_metric("entity_f1")
    return Population(
        metric, *(np.stack([h, given, wanted], 1).astype(float) for h in (hits, later))
    )


_EQUAL = np.full(500, 200)
_UNEQUAL = np.random.default_rng(0).lognormal(4.8, 0.9, 500).astype(int) + 5

WITHIN_REACH = {
    "whisper-merge8": lambda: pool("whisper-merge8", "wer"),
    "whisper-merge8, in %": lambda: pool("whisper-merge8", "wer", "%"),
    "sst2-int8": lambda: pool("sst2-int8", "accuracy"),
    "wikitext-int8": lambda: pool("wikitext-int8", "perplexity", "%"),
    "WER, no changes": lambda: speech(lambda rng, words, groups: 0 * words),
    "WER, 1% wholly wrong": lambda: speech(wholly_wrong),
    "WER, the same with 5% long recordings": lambda: speech(wholly_wrong, long=0.05),
    "WER, speaker effects": lambda: speech(speaker_effects, _EQUAL),
    "WER, unequal groups": lambda: speech(speaker_effects, _UNEQUAL),
    "CER, 1% wholly wrong": lambda: speech(wholly_wrong, metric="cer"),
    "exact match": lambda: answers("exact_match"),
    "F1": lambda: answers("f1"),
    "macro F1, even classes": lambda: classes([0.25] * 4, [0.015] * 4),
    "macro F1, a rare class harmed": lambda: classes([0.6, 0.35, 0.05], [0, 0, 0.1]),
    "BLEU, small changes": lambda: translations("bleu", 0.015, 0),
    "BLEU, 2% wholly wrong": lambda: translations("bleu", 0, 0.02),
    "chrF, small changes": lambda: translations("chrf", 0.015, 0),
    "chrF, 2% wholly wrong": lambda: translations("chrf", 0, 0.02),
    "KL, steady": lambda: drift("kl", 0.3),
    "KL, heavy-tailed": lambda: drift("kl", 1.2),
    "KL, 1% broken": lambda: drift("kl", 0.3, 0.01),
    "flips, 1% broken": lambda: drift("flips", 0.5, 0.01),
    "top-5": lambda: answers("top5"),
    "nDCG, small changes": lambda: rankings("ndcg@10", 0.3),
    "nDCG, 2% wholly wrong": lambda: rankings("ndcg@10", 0, 0.02),
    "recall, 2% wholly wrong": lambda: rankings("recall@10", 0, 0.02),
    "overlap, 1% wholly wrong": lambda: rankings("overlap@10", 0.02, 0.01),
    "Spearman, small changes": lambda: similarities(0.35),
    "Spearman, 1% turned round": lambda: similarities(0, 0.01),
    "entity F1, small changes": lambda: entities(0.02),
    "entity F1, 2% wholly wrong": lambda: entities(0, 0.02),
    "a formula, 2% wholly wrong": lambda: entities(0, 0.02, "hits / (said * true) ** 0.5"),
}
BURSTS = {
    "1% wholly wrong": lambda: failures(0.01),
    "2% wholly wrong": lambda: failures(0.02),
    "WER, bursts of 10 words in 3%": lambda: bursts(0.03, 10),
    "WER, bursts of 24 words in 1%": lambda: bursts(0.01, 24),
}
LOOPS = {
    "rare loops, guarded": lambda: pool("whisper-guarded-loops", "wer"),
    "rare loops, stop_loops=false": lambda: unguarded("whisper-rare-runaways"),
    "more loops, stop_loops=false": lambda: unguarded("whisper-runaways"),
}
SPEAKERS = {
    f"{count} skewed speakers": functools.partial(skewed_speakers, [1.0] * count)
    for count in (3, 5, 10, 12, 15, 20, 30, 40)
} | {"40 skewed speakers, one with a fifth": lambda: skewed_speakers([39 / 4] + [1.0] * 39)}
# A small error rate takes more speakers to prove anything.
MANY_SPEAKERS = {
    f"{count} skewed speakers": functools.partial(skewed_speakers, [1.0] * count)
    for count in (60, 100)
}
BEYOND_REACH = {"1 speaker in 50 ruined": lambda: speech(ruined_speakers, _EQUAL)}
