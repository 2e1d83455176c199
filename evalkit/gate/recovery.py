"""A suite's mean recovery: the variant's score as a share of the baseline's, over its checks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evalkit.gate.decision import Criteria, Evidence
from evalkit.gate.excess import Excess
from evalkit.gate.reasons import obstacle
from evalkit.gate.verdict import Verdict

MEAN = "the mean"


@dataclass(frozen=True)
class Recovery:
    """It holds a mean recovery in percent. A bound is None if some check has none."""

    value: float
    low: float | None
    high: float | None


def has_score(evidence: Evidence) -> bool:
    """Tell whether a check takes part in the mean."""
    return not (evidence.metric.drift or evidence.metric.whole_set)


def measure_recovery(
    checks: Sequence[tuple[str, Evidence, Criteria]], criteria: Criteria, share: float = 1.0
) -> Recovery | None:
    """Return the mean recovery of checks, each with its data's name. KL and flips take no part.

    The checks' own margins add as independent errors do, but in full where they share their data.
    """
    scored = [check for check in checks if has_score(check[1])]
    values, margins = [], defaultdict[str, np.ndarray](lambda: np.zeros(2))
    for data, evidence, check_criteria in scored:
        value, *bounds = _recovery(evidence, replace(criteria, groups=check_criteria.groups), share)
        values.append(value)
        margins[data] += np.abs(np.array(bounds) - value)
    if not scored or not math.isfinite(mean := float(np.mean(values))):
        return None
    below, above = np.linalg.norm([*margins.values()], axis=0) / len(scored)
    low, high = (float(b) if math.isfinite(b) else None for b in (mean - below, mean + above))
    return Recovery(mean, low, high)


def judge_recovery(recovery: Recovery | None, criteria: Criteria) -> tuple[Verdict, str] | None:
    """Return the verdict on the mean and its reason, or None if the suite has no budget for it."""
    if not criteria.suite or (least := criteria.suite.recovery) is None:
        return None
    if recovery is None:
        return Verdict.INCONCLUSIVE, "it takes a score of every check, and a baseline above 0"
    low, high = (recovery.value,) * 2 if criteria.rule == "exact" else (recovery.low, recovery.high)
    if low is not None and low >= least:
        return Verdict.APPROVED, f"the mean recovery is at least {low:.2f}%, over {least:g}%"
    if high is not None and high < least:
        return Verdict.REJECTED, f"the recovery is at most {high:.2f}%, under {least:g}%"
    reach = "of any size" if low is None else f"as low as {low:.2f}%, under {least:g}%"
    problem = f"too little data to decide: the recovery may be {reach}"
    return Verdict.INCONCLUSIVE, obstacle(problem, "give the checks more samples")


def _recovery(evidence: Evidence, criteria: Criteria, share: float) -> list[float]:
    """Return one check's recovery and its bounds, with NaN for what it lacks."""
    metric, suite = evidence.metric, criteria.suite
    count = suite.mean_samples if suite and criteria.rule != "exact" else None
    if not evidence.finite or len(evidence.baseline) < min(count or 1, evidence.planned):
        return [math.nan] * 3
    old, new = evidence.baseline[:count], evidence.variant[:count]
    groups = evidence.groups[:count] if evidence.groups and criteria.groups == "sampled" else None
    inputs = evidence.inputs and evidence.inputs[:count]
    # An error rate's score is what it gets right.
    is_error = not (metric.higher_is_better or metric.logarithmic)
    room = 1 - metric.rate(old) if is_error else 1.0
    unit, pieces = "pp" if is_error else "%", evidence.pieces and evidence.pieces[:count]
    excess = Excess(
        old,
        new,
        metric,
        unit,
        groups,
        inputs,
        evidence.runaway,
        pieces,
        evidence.visible_shares(unit),
    )
    worst = excess.upper_level(criteria.with_error_share(share).confidence)
    levels = np.array(
        [excess.observed, worst, excess.lower_level(criteria.rejection_confidence)], float
    )
    if room <= 0:
        return [math.nan] * 3
    return (100 * (np.exp(-levels) if metric.logarithmic else 1 - levels / room)).tolist()
