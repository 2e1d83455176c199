"""Turns a try's figures into its status, its score and advice. Nothing here needs torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evalkit.data.size import DataSize
from evalkit.gate.budget import Budget
from evalkit.gate.decision import Criteria
from evalkit.gate.excess import Excess
from evalkit.gate.metrics import NATS, Metric
from evalkit.job import SIDES
from evalkit.search.climb import allowance
from evalkit.search.race import passing_level
from evalkit.store.entries import SampleEntry, pieces_of
from evalkit.store.tries import DISTANCES, Status, TryResult
from evalkit.text import sentence

# About what a model gets that has lost its input, even with two classes.
RUINOUS_KL = 0.65
# A ruined model has lost this share of the baseline's lead over one that ignores its input.
_RUINOUS_SHARE = 0.8
# In budgets: a loss past which more samples are not worth running.
_HOPELESS = 3
# The harm that the logits suggest is off by about this share of itself.
_DOUBT = 0.7
_USELESS_LOG_LOSS, _USELESS_KL = 7.0, 3.0


@dataclass(frozen=True)
class Harm:
    # The fields of a try's answer.
    figures: dict[str, Any]
    # The share of the budget that a verdict's margin would take.
    margin: float = 0.0
    is_hopeless: bool = False
    # It says how the score fell, if the model no longer does its task.
    ruin: str | None = None


@dataclass(frozen=True)
class Goal:
    """Holds what a submission must prove, and on which samples."""

    metric: Metric
    budget: Budget
    criteria: Criteria
    sealed: DataSize
    # The rate of a model that ignores its input.
    trivial_rate: float
    # Why those samples cannot prove the budget even of an exact kernel, if that is so.
    shortage: str = ""

    def weigh(self, kl: float, bounded_kl: float, entries: Sequence[SampleEntry]) -> Harm:
        """Estimate the harm from the task's loss and, as few samples are noisy, from the logits."""
        metric = self.metric
        is_in_nats = metric.logarithmic or metric.unit == NATS
        hint = (kl if is_in_nats else bounded_kl) / allowance(self.budget, metric)
        harm = Harm({"kl": kl, "samples": len(entries), "budget_used": hint})
        if entries:
            harm = self._with_task_loss(harm, entries)
        if is_in_nats and entries and hint > 2 * _HOPELESS:
            harm = replace(harm, is_hopeless=True)
        room = (1 - harm.figures["budget_used"] - harm.margin) * self.budget.amount
        return replace(harm, figures=harm.figures | {"room_left": None if self.shortage else room})

    def _with_task_loss(self, harm: Harm, entries: Sequence[SampleEntry]) -> Harm:
        old, new = (
            np.concatenate([pieces_of(e[side]) for e in entries], dtype=float) for side in SIDES
        )
        excess = Excess(old, new, self.metric, self.budget.unit)
        if not math.isfinite(excess.observed):
            return harm
        level, hint = max(excess.level(self.budget.amount), 1e-6), harm.figures["budget_used"]
        seen, error = excess.observed / level, excess.standard_error / level
        # Each counts by its precision. The logits never overrule a loss that is plain to see.
        doubt = (_DOUBT * max(hint, seen)) ** 2
        trust = doubt / (doubt + error**2) if error else 1.0
        used = trust * max(seen, 0.0) + (1 - trust) * hint
        used = min(used, max(seen, 0.0) + 2 * error)
        return Harm(
            harm.figures | {"loss": excess.budget(excess.observed), "budget_used": used},
            margin=0.0 if self.shortage else self._margin(old, new, level),
            is_hopeless=len(old) > 1 and seen - 2 * error > _HOPELESS,
            ruin=self._describe_ruin(old, new) if harm.figures["kl"] > RUINOUS_KL else None,
        )

    def _describe_ruin(self, old: np.ndarray, new: np.ndarray) -> str | None:
        metric = self.metric
        lead = self.trivial_rate - metric.rate(old)
        if not lead or (metric.rate(new) - metric.rate(old)) / lead < _RUINOUS_SHARE:
            return None
        return f"{metric.title} {metric.score(old):.3g} -> {metric.score(new):.3g}"

    def _margin(self, old: np.ndarray, new: np.ndarray, level: float) -> float:
        """Estimate the confidence margin, in budgets, if the sealed samples were like these."""
        sealed = self.sealed
        owners = np.repeat(np.arange(len(sealed.pieces)), sealed.pieces)
        rows, groups = np.arange(len(owners)) % len(old), None
        if any(sealed.groups) and self.criteria.groups == "sampled":
            groups = [sealed.groups[owner] for owner in owners.tolist()]
        projected = Excess(old[rows], new[rows], self.metric, self.budget.unit, groups)
        passing = passing_level(projected, level, len(rows), self.criteria)
        return 1 - sealed.mean_visible * passing / level


def trivial_rate(metric: Metric, chance: float, log_loss: float | None) -> float:
    """Return about what a model scores that ignores its input."""
    if metric.logarithmic:
        return log_loss or _USELESS_LOG_LOSS
    if metric.unit == NATS:
        return _USELESS_KL
    return max(chance, metric.floor) if metric.higher_is_better else 1.0


def grade_try(
    result: TryResult,
    goal: Goal,
    margin: float,
    is_faster: bool,
    worst: list[str],
    others: str,
) -> TryResult:
    """Give a try its status, score and advice.

    `worst` are the layers with most error, and `others` says what else could be replaced.
    """
    used = result.budget_used or 0
    needed = used + margin
    score = (result.speedup or 1.0) / max(needed, 1.0) ** 2
    if used > 1 and result.divergence and result.divergence.kind == "bug":
        return as_broken(result)
    status: Status = "promising"
    if needed > 1:
        status = "too_lossy"
        advice = f"To be approved, it would need {needed:.0%} of the budget: approximate less"
        if worst:
            advice += f", or leave out its worst layers by exclude=[{','.join(worst)}]"
        advice += "."
        if (first := result.divergence) and first.how != DISTANCES[0]:
            advice += f" In {first.layer}, {first.how}."
    elif not is_faster:
        status, advice = "too_slow", _speed_advice(result, goal.criteria.min_speedup) + others
    elif result.speedup is None:
        advice = "It was interpreted or simulated, so it has no speed: time a real kernel on a GPU."
    elif result.room_left is None:
        advice = f"It seems to be within the budget.{others}"
    else:
        room = goal.budget.format_loss(result.room_left)
        advice = f"Submit it, or go on: it may lose {room} more, and still be approved.{others}"
    if goal.shortage:
        advice += f" {sentence(goal.shortage)}"
    return replace(result, status=status, score=score, advice=advice)


def as_ruined(result: TryResult, ruin: str) -> TryResult:
    """Mark a try whose model no longer does its task, as a bug or a heavy loss may both cause."""
    if (first := result.divergence) and first.kind == "bug":
        return as_broken(result)
    advice = f"The model no longer does its task ({ruin})."
    if first:
        advice += f" It starts in {first.layer}, where {first.how}."
    advice += " If it should be near exact, check the formula, and which weight is which."
    return replace(
        result, status="broken", score=0.0, advice=f"{advice} If not, approximate far less."
    )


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
