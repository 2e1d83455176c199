"""Runs and suites under early_stop=both, look by look, for calibrating the gate."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
from populations import SIZE, Population, speech

from evalkit.data.sample import Sample
from evalkit.gate.decision import Criteria, Evidence, Suite, decide, early_looks
from evalkit.gate.excess import Excess
from evalkit.gate.metrics import find_metric
from evalkit.gate.recovery import judge_recovery, measure_recovery
from evalkit.gate.verdict import WORST_FIRST, Verdict
from evalkit.measure.batches import plan_looks

_LOOK_ENDS: dict[int, list[int]] = {}


def look_ends(count: int) -> list[int]:
    if count not in _LOOK_ENDS:
        samples = [Sample(str(number), {}, None, None, 0, "") for number in range(count)]
        sizes = (sum(len(batch.samples) for batch in look) for look in plan_looks(samples, 8, 1))
        _LOOK_ENDS[count] = list(itertools.accumulate(sizes))
    return _LOOK_ENDS[count]


def run_check(
    population: Population, count: int, criteria: Criteria, rng: np.random.Generator
) -> tuple[Verdict, Evidence]:
    """Its verdict on accuracy, and what it had measured when it stopped."""
    rows, groups = population.draw(count, rng)
    old, new, metric = population.baseline[rows], population.variant[rows], population.metric
    names, budget = None if groups is None else groups.tolist(), criteria.budget
    approving, untimed = early_looks(count, metric, criteria), np.empty((0, 2))
    level = Excess(old[:2], new[:2], metric, population.unit).level(float(budget.rstrip("%pnats")))
    errors = _standard_errors(old, new, population, level)
    for previous, end in itertools.pairwise([0, *look_ends(count)]):
        is_look = end == count or any(previous < size <= end for size in approving)
        # No bound is as narrow as one standard error, so most looks need not be worked out.
        if end < count and errors[end - 1] < 1 and not (is_look and errors[end - 1] < -1):
            continue
        seen = old[:end], new[:end], names and names[:end]
        evidence = Evidence(metric, *seen, count, True, untimed, True, runaway=population.runaway)
        if abs(errors[end - 1]) < 1:
            return Verdict.INCONCLUSIVE, evidence
        if is_look:
            verdict = decide(replace(evidence, previous_look=previous), criteria).accuracy_verdict
            if end == count or verdict is not Verdict.INCONCLUSIVE:
                return verdict, evidence
        elif Excess(*seen[:2], metric, population.unit, seen[2]).refutes_early(
            level, criteria.rejection_confidence
        ):
            return Verdict.REJECTED, evidence
    raise AssertionError


def _standard_errors(
    old: np.ndarray, new: np.ndarray, population: Population, level: float
) -> np.ndarray:
    """After each sample, how many of them the loss lies over the budget."""
    metric, counts = population.metric, np.arange(1, len(old) + 1)
    weights = metric.linear(old)[:, int(population.unit != "%" or metric.logarithmic)]
    excess = metric.losses(old, new) - level * weights
    means = excess.cumsum() / counts
    return means / np.sqrt(((excess**2).cumsum() / counts - means**2).clip(1e-18) / counts)


def criteria_at(amount: float, unit: str, suite: Suite | None = None) -> Criteria:
    budget = f"{max(amount, 0):.12f}{unit}"
    return Criteria(budget, 0, "confident", 0.95, "both", suite=suite)


def simulate_early(
    population: Population, count: int, draws: int, room: float = 0.0
) -> tuple[Counter[str], float]:
    """The verdicts at a budget `room` above the true loss, and the mean share of samples used."""
    rng, criteria = (
        np.random.default_rng(count),
        criteria_at(population.true_loss + room, population.unit),
    )
    runs = [run_check(population, count, criteria, rng) for _ in range(draws)]
    return Counter(verdict for verdict, _ in runs), np.mean(
        [len(seen.baseline) for _, seen in runs]
    ) / count


def questions(score: float, flips: float, loss: float) -> Population:
    """A share of the answers `flips` between right and wrong, and the score falls by `loss`."""
    place, lost = np.arange(SIZE) / SIZE, (flips + loss) / 2
    sides = place < score, (lost <= place) & (place < score + flips - lost)
    counts = (np.stack([right, np.ones(SIZE)], axis=1) for right in sides)
    return Population(find_metric("accuracy"), *counts)


# The sets of suite=llm: their sizes, a small model's scores, 4-bit weights' flips, and the budgets.
LLM = {
    "arc": (1172, 0.55, 0.06, 3),
    "hellaswag": (10042, 0.75, 0.03, 2),
    "mmlu": (14042, 0.65, 0.07, 2),
    "gsm8k": (1319, 0.6, 0.12, 4),
    "ifeval": (541, 0.7, 0.10, 6),
}
# For each case: the share of its budget that each check truly loses, and the mean's true recovery.
SUITES = {
    "one check at its budget, the others harmless": ([0, 0, 1, 0, 0], None),
    "the smallest check at its budget": ([0, 0, 0, 0, 1], None),
    "every check at its budget": ([1] * 5, None),
    "the mean at its budget, spread evenly": ([0.25] * 5, "true"),
    "the mean at its budget, all from one check": ([0, 0, 0, 0.3, 0], "true"),
    "every check and the mean at their budgets": ([1] * 5, "true"),
    "a harmless variant, at recovery=98%": ([0] * 5, 98.0),
}


def simulate_suite(name: str, draws: int) -> Counter[str]:
    (shares, least), rng = SUITES[name], np.random.default_rng(0)
    sets = [
        (count, questions(score, flips, share * budget / 100), budget)
        for (count, score, flips, budget), share in zip(LLM.values(), shares, strict=True)
    ]
    if least == "true":
        least = 100 * np.mean(
            [
                population.variant[:, 0].sum() / population.baseline[:, 0].sum()
                for _, population, _ in sets
            ]
        )
    suite, outcomes = Suite("llm", tuple(LLM), "", "", least), Counter[str]()
    for _ in range(draws):
        verdicts, seen = [], []
        for count, population, budget in sets:
            verdict, evidence = run_check(
                population, count, criteria := criteria_at(budget, "pp", suite), rng
            )
            verdicts.append(verdict)
            seen.append((str(count), evidence, criteria))
            if verdict is Verdict.REJECTED:
                break
        else:
            mean = judge_recovery(measure_recovery(seen, criteria), criteria)
            verdicts += [mean[0]] if mean else []
        outcomes[min(verdicts, key=WORST_FIRST.index)] += 1
    return outcomes


HARMLESS = {
    "14,000 questions, 3% flip": (lambda: questions(0.65, 0.03, 0), 14_000, 2),
    "10,000 questions, 3% flip": (lambda: questions(0.65, 0.03, 0), 10_000, 2),
    "10,000 questions, 7% flip": (lambda: questions(0.65, 0.07, 0), 10_000, 2),
    "2,620 clips": (
        lambda: speech(lambda rng, n, _: rng.binomial(n, 0.01) - rng.binomial(n, 0.01)),
        2620,
        2,
    ),
}
