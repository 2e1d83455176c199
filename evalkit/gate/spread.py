"""Keeps how the KL of single tokens is spread, in a form that adds up over batches."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

# A quantile is read off a histogram, to within 2%.
_BINS_PER_OCTAVE, _LEAST_KL = 16, 2.0**-30
# The positions in a text are grouped by powers of two, after this many first ones.
_FIRST_POSITIONS = 32
WORST_TOKENS = 5


class WorstToken(TypedDict):
    kl: float
    sample: str
    position: int
    # The text before it, and the token that each side finds likeliest there, with its probability.
    context: str
    baseline: tuple[str, float]
    variant: tuple[str, float]


class Spread(TypedDict):
    # Pairs of a bin's number and its count.
    histogram: list[list[int]]
    # For each group of positions: its first, its summed KL and its count.
    positions: list[list[float]]
    worst: list[WorstToken]


class Stretch(TypedDict):
    first: int
    last: int
    kl: float
    tokens: int


class SpreadSummary(TypedDict):
    median: float
    p99: float
    max: float
    by_position: list[Stretch]
    worst_tokens: list[WorstToken]


def count_spread(
    kl: np.ndarray, steady_kl: np.ndarray, positions: np.ndarray, worst: list[WorstToken]
) -> Spread:
    bins = np.floor(_BINS_PER_OCTAVE * np.log2(steady_kl.clip(_LEAST_KL))).astype(int)
    firsts = 2 ** np.log2(positions.clip(1)).astype(int) * (positions >= _FIRST_POSITIONS)
    groups = ((first, kl[firsts == first]) for first in np.unique(firsts).tolist())
    return {
        "histogram": np.transpose(np.unique(bins, return_counts=True)).tolist(),
        "positions": [[first, float(values.sum()), len(values)] for first, values in groups],
        "worst": worst,
    }


def summarize_spreads(spreads: Sequence[Spread]) -> SpreadSummary:
    histogram, sums, counts = Counter[int](), dict[int, float](), Counter[int]()
    for spread in spreads:
        for number, count in spread["histogram"]:
            histogram[number] += count
        for first, kl, tokens in spread["positions"]:
            sums[int(first)] = sums.get(int(first), 0.0) + kl
            counts[int(first)] += int(tokens)
    worst = sorted((t for spread in spreads for t in spread["worst"]), key=lambda t: -t["kl"])
    most = worst[0]["kl"] if worst else 0.0
    return {
        "median": min(most, _quantile(histogram, 0.5)),
        "p99": min(most, _quantile(histogram, 0.99)),
        "max": most,
        "by_position": [
            {
                "first": first,
                "last": max(2 * first, _FIRST_POSITIONS) - 1,
                "kl": max(0.0, sums[first] / counts[first]),
                "tokens": counts[first],
            }
            for first in sorted(sums)
        ],
        "worst_tokens": worst[:WORST_TOKENS],
    }


def _quantile(histogram: Counter[int], share: float) -> float:
    bins = sorted(histogram)
    below = np.cumsum([histogram[number] for number in bins])
    number = bins[int(np.searchsorted(below, share * below[-1]))]
    is_least = number <= _BINS_PER_OCTAVE * math.log2(_LEAST_KL)
    return 0.0 if is_least else 2 ** ((number + 0.5) / _BINS_PER_OCTAVE)
