"""Draws test sets from a population, and counts the gate's verdicts on them."""

from collections import Counter

import numpy as np
from early_stopping import look_ends
from populations import (
    Population,
)

from evalkit.gate.accuracy import judge_counts
from evalkit.gate.budget import Budget
from evalkit.gate.excess import Excess
from evalkit.gate.verdict import Verdict

CONFIDENCE, RESAMPLES = 0.95, 100


def simulate(
    population: Population, count: int, draws: int, room: float = 0.0, rivals: bool = False
) -> Counter[str]:
    """Runs as evalkit makes them, early stopping included, at a budget `room` above the loss."""
    rng, ends = np.random.default_rng(count), look_ends(count)
    metric, budget = population.metric, Budget(population.true_loss + room, population.unit)
    outcomes: Counter[str] = Counter()
    for _ in range(draws):
        rows, groups = population.draw(count, rng)
        old, new = population.baseline[rows], population.variant[rows]
        names = None if groups is None else groups.tolist()
        looks = (
            Excess(old[:end], new[:end], metric, budget.unit, names and names[:end])
            for end in ends[:-1]
        )
        if any(look.refutes_early(look.level(budget.amount), CONFIDENCE) for look in looks):
            outcomes[Verdict.REJECTED] += 1
        else:
            judgement = judge_counts(
                old, new, metric, budget, names, CONFIDENCE, "confident", runaway=population.runaway
            )
            outcomes[judgement.verdict] += 1
        if rivals:
            outcomes["point"] += population.loss(old, new) <= budget.amount
            outcomes["bootstrap"] += bootstrap_high(population, old, new, rng) <= budget.amount
    return outcomes


def bootstrap_high(
    population: Population, old: np.ndarray, new: np.ndarray, rng: np.random.Generator
) -> float:
    picks = rng.integers(len(old), size=(RESAMPLES, len(old)))
    return float(np.quantile([population.loss(old[rows], new[rows]) for rows in picks], CONFIDENCE))
