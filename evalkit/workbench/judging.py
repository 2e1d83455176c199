"""Turns a try's figures into its status, its score and advice. Nothing here needs torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evalkit.gate.budget import Budget
from evalkit.gate.decision import Criteria
from evalkit.gate.excess import Excess
from evalkit.gate.metrics import Metric
from evalkit.job import SIDES
from evalkit.search.climb import allowance
from evalkit.search.race import passing_level
from evalkit.store.entries import SampleEntry
from evalkit.store.tries import Status, TryResult


@dataclass(frozen=True)
class Goal:
    """Holds what a submission must prove, and on which samples."""

    metric: Metric
    budget: Budget
    criteria: Criteria
    # The group of each sealed sample.
    sealed: list[str | None]

    def kl_budget_share(self, kl: float) -> float:
        return kl / allowance(self.budget, self.metric)

    def weigh(
        self, kl: float, entries: Sequence[SampleEntry]
    ) -> tuple[dict[str, Any], float | None]:
        """Return a try's figures, and the share of the budget that a verdict's margin would take.

        As in a search, half the estimate comes from the KL, since a few samples are noisy.
        The margin is None if not even an exact kernel could be approved.
        """
        used, margin, least, loss = self.kl_budget_share(kl), 0.0, 0.0, None
        if entries:
            counts = np.array([[e[side]["counts"] for e in entries] for side in SIDES], dtype=float)
            excess = Excess(counts[0], counts[1], self.metric, self.budget.unit)
            level = excess.level(self.budget.amount)
            if math.isfinite(excess.observed):
                loss = excess.budget(excess.observed)
                used = (used + max(excess.observed, 0.0) / max(level, 1e-6)) / 2
            if loss is not None and level:
                least, margin = (self._margin(counts[0], new, level) for new in counts)
        figures = {"kl": kl, "samples": len(entries), "loss": loss, "budget_used": used}
        room = (1 - used - margin) * self.budget.amount
        return figures | {"room_left": room}, margin if least < 1 else None

    def _margin(self, old: np.ndarray, new: np.ndarray, level: float) -> float:
        """Estimate the confidence margin, in budgets, if the sealed samples were like these."""
        rows = np.arange(size := len(self.sealed)) % len(old)
        groups = self.sealed if any(self.sealed) and self.criteria.groups == "sampled" else None
        projected = Excess(old[rows], new[rows], self.metric, self.budget.unit, groups)
        return 1 - passing_level(projected, level, size, self.criteria) / level


def grade_try(
    result: TryResult,
    goal: Goal,
    margin: float | None,
    is_faster: bool,
    worst: list[str],
    others: str,
) -> TryResult:
    """Give a try its status, score and advice.

    `worst` are the layers with most error, and `others` says what else could be replaced.
    """
    used = result.budget_used or 0
    # Where nothing could be approved, the budget itself is what to climb within.
    needed = used + (margin or 0)
    score = (result.speedup or 1.0) / max(needed, 1.0) ** 2
    if needed > 1 and result.divergence and result.divergence.kind == "bug":
        return as_broken(result)
    status: Status = "promising"
    if needed > 1:
        status = "too_lossy"
        advice = f"To be approved, it would need {needed:.0%} of the budget: approximate less"
        if worst:
            advice += f", or leave out its worst layers by exclude=[{','.join(worst)}]"
        advice += "."
    elif not is_faster:
        status, advice = "too_slow", _speed_advice(result, goal.criteria.min_speedup) + others
    elif result.speedup is None:
        advice = "It was interpreted or simulated, so it has no speed: time a real kernel on a GPU."
    elif used < 1 - needed:
        advice = f"Submit it, or go on: there is room to approximate more.{others}"
    else:
        advice = f"Submit it, or go on with little more loss.{others}"
    if margin is None:
        advice += f" {len(goal.sealed):,} sealed samples cannot prove this budget: give more data."
    return replace(result, status=status, score=score, advice=advice)


def as_broken(result: TryResult) -> TryResult:
    if result.divergence and result.divergence.kind == "bug":
        layer, how = result.divergence.layer, result.divergence.how
        advice = f"This is a bug, not a loss of precision. It starts in {layer}, where {how}."
    else:
        advice = "Mend the error, and try again."
    return replace(result, status="broken", score=0.0, advice=advice)


def _speed_advice(result: TryResult, wanted: float) -> str:
    if not result.layers:
        return f"The model is not shown to be {wanted:g}x as fast."
    slowest = min(result.layers, key=lambda layer: layer.share * (1 - 1 / layer.speedup))
    if slowest.speedup < max(wanted, 1.05):
        fix = "fuse steps, or lower the precision"
        if result.divergence:  # it approximates already
            fix = "fuse steps, or try a number format that this device computes faster"
        speed = f"{slowest.speedup:.2f}x of the plain layer's speed"
        return f"{slowest.layer} runs at {speed}: prepare weights once, {fix}."
    share = sum(layer.share for layer in result.layers)
    return f"Its layers are faster, but take only {share:.1%} of the time: add another kernel."
