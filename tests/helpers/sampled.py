"""Simulates answers that are sampled several times for each prompt, and the gate's verdicts."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from evalkit.gate.accuracy import judge_counts
from evalkit.gate.budget import Budget
from evalkit.gate.metrics import find_metric

LOSS = 0.02


@dataclass(frozen=True)
class Case:
    """Each prompt has its own chance of a right answer. The variant loses 2pp on the whole."""

    # The share of the prompts on which all of that loss falls.
    harmed: float
    # The share of the draws in which both sides have the same noise, as they do until they part.
    shared: float


CASES = {
    "every prompt a little, shared noise": Case(1.0, 0.9),
    "every prompt a little, independent draws": Case(1.0, 0.0),
    "a few prompts wholly, shared noise": Case(2 * LOSS, 0.9),
    "a few prompts wholly, equal noise": Case(2 * LOSS, 1.0),
    "a few prompts wholly, independent draws": Case(2 * LOSS, 0.0),
}


def simulate_sampling(case, prompts, repeats, draws, are_independent=False):
    """Count the verdicts at a budget of the true loss. Repeats may be taken for independent."""
    rng, verdicts = np.random.default_rng(prompts + repeats), Counter()
    inputs = None if are_independent else np.arange(prompts).repeat(repeats).tolist()
    for _ in range(draws):
        chances = rng.beta(0.5, 0.5, (prompts, 1))  # their mean is a half
        is_harmed = rng.random((prompts, 1)) < case.harmed
        lowered = chances * (1 - is_harmed * 2 * LOSS / case.harmed)
        noise, other, coin = rng.random((3, prompts, repeats))
        rights = noise < chances, np.where(coin < case.shared, noise, other) < lowered
        old, new = (np.stack([right.ravel(), np.ones(right.size)], axis=1) for right in rights)
        terms = find_metric("exact_match"), Budget(100 * LOSS, "pp"), None, 0.95, "confident"
        verdicts[judge_counts(old, new, *terms, inputs=inputs, repeats=repeats).verdict] += 1
    return verdicts
