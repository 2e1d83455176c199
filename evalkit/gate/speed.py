"""The speed verdict, from paired timings."""

import math
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from evalkit.gate.reasons import obstacle
from evalkit.gate.verdict import SPEED_FIGURES, Verdict

MIN_PAIRS = 6
# Above this share of time spent waiting for a core, other work was in the way.
BUSY_SHARE = 0.05
DRIFT = 0.05
# Timing may end early after these many pairs and seconds, once the bounds are this near.
CLEAR_PAIRS, CLEAR_SECONDS, _CLEAR_MARGIN = 8, 60, 1.05
# It is asked after each pair, so at a confidence that leaves the error rate as good as unspent.
_CLEAR_CONFIDENCE = 0.99999
# Recordings of uneven length give up to about this by chance.
_MOST_SLOWDOWN = 1.5
_MORE_PAIRS = "raise timing.pairs, or lower batch_size if all batches were timed"


@dataclass(frozen=True)
class Speed:
    speedup: float | None = None
    low: float | None = None
    high: float | None = None

    def figures(self) -> dict[str, Any]:
        """Return its values under the names that a `Judgement` gives them."""
        return dict(zip(SPEED_FIGURES, astuple(self), strict=True))


def estimate_speed(pairs: np.ndarray, confidence: float) -> Speed:
    """Estimate the speedup from n x 2 `pairs`: baseline and variant seconds on equal inputs."""
    count = len(pairs)
    if count == 0:
        return Speed()
    totals = pairs.sum(axis=0)
    speedup = float(totals[0] / totals[1])
    if count < MIN_PAIRS:
        return Speed(speedup)
    # A jackknife widens the bounds when one long batch carries the sum.
    others = totals - pairs
    error = math.sqrt((count - 1) * np.log(others[:, 0] / others[:, 1]).var())
    margin = math.exp(float(stdtrit(count - 1, confidence)) * error)
    return Speed(speedup, speedup / margin, speedup * margin)


def is_clear(pairs: np.ndarray, min_speedup: float, slowdown: float = 1.0) -> bool:
    """Say whether more of these slow pairs could change neither the verdict nor the figure much.

    `slowdown` is the variant's mean time on all batches, over that on these. It shows a rare kind
    of batch on which the variant is slow, which a few pairs can miss.
    """
    if len(pairs) < CLEAR_PAIRS or pairs.sum() < CLEAR_SECONDS or find_drift(pairs):
        return False
    usual, sure = estimate_speed(pairs, 0.95), estimate_speed(pairs, _CLEAR_CONFIDENCE)
    assert usual.speedup and usual.high and sure.low and sure.high
    is_far = not sure.low / max(1, slowdown) <= min_speedup <= sure.high / min(1, slowdown)
    return is_far and usual.high <= _CLEAR_MARGIN * usual.speedup and slowdown <= _MOST_SLOWDOWN


def _judge_bounds(speed: Speed, min_speedup: float, advice: str) -> tuple[Verdict, str]:
    if min_speedup == 0:
        return Verdict.APPROVED, "no speedup was asked for"
    if speed.low is None or speed.high is None:
        return Verdict.INCONCLUSIVE, obstacle(
            f"a speed verdict needs {MIN_PAIRS} timed batches",
            "give more data or timing.pairs, lower batch_size, or waive it with min_speedup=0",
        )
    if speed.low >= min_speedup:
        return Verdict.APPROVED, f"the speedup is at least {speed.low:.2f}x"
    if speed.high < min_speedup:
        return Verdict.REJECTED, f"the speedup is at most {speed.high:.3f}x, under {min_speedup:g}x"
    reason = f"the speedup ({speed.low:.2f} to {speed.high:.2f}x) may be under {min_speedup:g}x"
    return Verdict.INCONCLUSIVE, obstacle(reason, advice) if advice else reason


def find_busy(pairs: np.ndarray, queued: np.ndarray) -> np.ndarray:
    """Return the indices of the pairs that other work slowed, if they are enough to matter.

    `queued` is, for each pair, the seconds that its threads waited for a core.
    """
    busy = np.flatnonzero(queued > BUSY_SHARE * pairs.sum(axis=1))
    return busy if len(pairs) >= MIN_PAIRS and len(busy) >= max(2, len(pairs) // 8) else busy[:0]


def describe_busy(count: int) -> str:
    return f"the machine was busy during {count} timed batches"


def find_drift(pairs: np.ndarray) -> tuple[float, float] | None:
    """Return the speedups of the two halves of the run, if they differ by more than noise."""
    if len(pairs) < MIN_PAIRS:
        return None
    early, late = np.array_split(np.log(pairs[:, 0] / pairs[:, 1]), 2)
    error = math.sqrt(early.var(ddof=1) / len(early) + late.var(ddof=1) / len(late))
    if abs(late.mean() - early.mean()) <= max(DRIFT, float(stdtrit(len(late) - 1, 0.995)) * error):
        return None
    first, second = (
        float(half[:, 0].sum() / half[:, 1].sum()) for half in np.array_split(pairs, 2)
    )
    return first, second


def describe_drift(halves: tuple[float, float]) -> str:
    return f"the speedup drifted from {halves[0]:.2f}x to {halves[1]:.2f}x during the run"


def judge_timings(
    pairs: np.ndarray, busy: int, min_speedup: float, confidence: float, advice: str = _MORE_PAIRS
) -> tuple[Verdict, str]:
    """Judge the speedup. A busy machine decides nothing, and after drift both halves must pass."""
    if busy and min_speedup > 0:
        remedy = "stop other work or lower threads, and the same command times them again"
        return Verdict.INCONCLUSIVE, obstacle(describe_busy(busy), remedy)
    verdict, reason = _judge_bounds(estimate_speed(pairs, confidence), min_speedup, advice)
    if verdict is Verdict.APPROVED and (halves := find_drift(pairs)) and min(halves) < min_speedup:
        remedy = "fix the clocks or let the machine cool, and time again with another out"
        return Verdict.INCONCLUSIVE, obstacle(describe_drift(halves), remedy)
    return verdict, reason


def at_equal_lengths(pairs: np.ndarray, first_token: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the pairs as if the baseline decoded as far as the variant, if that lowers speedup.

    Saying less is not speed. `lengths` is n x 2: each side's longest output in each pair.
    `first_token` is the baseline's seconds for its first step, which no length changes.
    """
    share = np.where(lengths[:, 0] > 0, lengths[:, 1] / np.maximum(lengths[:, 0], 1), 1.0)
    equal = first_token + (pairs[:, 0] - first_token) * share
    return np.stack([equal, pairs[:, 1]], axis=1) if equal.sum() < pairs[:, 0].sum() else pairs
