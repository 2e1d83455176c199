"""How often the gate is wrong when the true loss lies exactly at the budget, and its power."""

import argparse
import itertools
from concurrent.futures import ProcessPoolExecutor

import helper_path  # noqa: F401
import numpy as np
import recorded
import sampled
from early_stopping import HARMLESS, SUITES, simulate_early, simulate_suite
from harness import print_table
from many_tries import SAMPLES, TRIES, Tries
from populations import (
    BEYOND_REACH,
    BURSTS,
    LOOPS,
    MANY_SPEAKERS,
    SPEAKERS,
    WITHIN_REACH,
    Population,
)
from populations import pool as pool_of
from simulation import simulate

from evalkit.gate.budget import Budget
from evalkit.gate.excess import Excess
from evalkit.gate.verdict import Verdict

SIZES = (50, 200, 800, 3200)
# A loop is rare, and its true loss small, so only a large sample could approve it at all.
LOOP_SIZES = (200, 800, 3200, 12800)
HOURS = (1.5, 3, 6, 24)
# What `approve` has left after a sweep of 20.
SMALL_RATE, SMALL_RATE_SIZES, _MORE_DRAWS = 0.0015, (900, 3200), 20
SMALL_RATE_CASES = (
    "whisper-merge8", "sst2-int8", "wikitext-int8", "exact match", "WER, 1% wholly wrong",
    "WER, speaker effects", "KL, heavy-tailed", "KL, 1% broken", *BURSTS, *LOOPS,
    "30 skewed speakers", "40 skewed speakers", *MANY_SPEAKERS,
)  # fmt: skip
_DECIDED = (Verdict.APPROVED, Verdict.REJECTED)


def calibrate(name: str, draws: int) -> list[object]:
    population = (WITHIN_REACH | LOOPS | SPEAKERS | BEYOND_REACH)[name]()
    sizes = LOOP_SIZES if name in LOOPS else SIZES
    results = [simulate(population, count, draws, rivals=True) for count in sizes]

    def rates(outcome: str) -> list[str]:
        return [f"{100 * result[outcome] / draws:.1f}" for result in results]

    worst = [max(rates(rival), key=float) for rival in ("point", "bootstrap")]
    ours = [" / ".join(rates(verdict)) for verdict in (Verdict.APPROVED, Verdict.REJECTED)]
    return [name, *ours, *worst]


def calibrate_early(name: str, draws: int) -> list[object]:
    population = (WITHIN_REACH | LOOPS | SPEAKERS)[name]()
    sizes = (LOOP_SIZES if name in LOOPS else SIZES)[1:]
    results = [simulate_early(population, count, draws)[0] for count in sizes]
    rates = (" / ".join(f"{100 * r[verdict] / draws:.1f}" for r in results) for verdict in _DECIDED)
    return [name, *rates]


def calibrate_small_rate(name: str, draws: int) -> list[object]:
    population = (WITHIN_REACH | BURSTS | LOOPS | SPEAKERS | MANY_SPEAKERS)[name]()
    sizes = LOOP_SIZES[2:] if name in LOOPS else SMALL_RATE_SIZES
    rates = [spend_small_rate(population, count, _MORE_DRAWS * draws) for count in sizes]
    return [name, " / ".join(f"{100 * rate:.2f}" for rate in rates)]


def spend_small_rate(population: Population, count: int, draws: int) -> float:
    """Return the share of draws that pass at the budget, at the confidence that a sweep leaves."""
    rng, approved = np.random.default_rng(count), 0
    metric, budget = population.metric, Budget(population.true_loss, population.unit)
    for _ in range(draws):
        rows, groups = population.draw(count, rng)
        old, new = population.baseline[rows], population.variant[rows]
        if population.loss(old, new) >= budget.amount:
            continue
        excess = Excess(old, new, metric, budget.unit, groups, runaway=population.runaway)
        level = excess.level(budget.amount)
        # The bound at this confidence lies over two standard errors up, and takes long to find.
        if excess.observed + 2 * excess.spread(level) / np.sqrt(count) < level:
            high = excess.upper_level(1 - SMALL_RATE)
            approved += high is not None and high <= level
    return approved / draws


def calibrate_suite(name: str, draws: int) -> list[object]:
    outcomes = simulate_suite(name, draws)
    return [name, *(f"{100 * outcomes[verdict] / draws:.1f}" for verdict in _DECIDED)]


def calibrate_saving(name: str, draws: int) -> list[object]:
    make, count, budget = HARMLESS[name]
    outcomes, used = simulate_early(make(), count, draws, budget)
    return [name, f"{100 * outcomes[Verdict.APPROVED] / draws:.1f}", f"{used:.2f}"]


TRIED = ("exact match", "2% wholly wrong", "wikitext-int8")


def calibrate_tries(name: str, case: str, draws: int) -> list[object]:
    tries = Tries((WITHIN_REACH | BURSTS)[case]())
    found = [TRIES[name](tries) for _ in range(draws)]
    rates = (f"{100 * np.mean([draw[key] for draw in found]):.1f}" for key in ("shared", "alone"))
    return [name, case, *rates]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="the cases whose names hold one of these"
    )
    parser.add_argument("--workers", type=int)
    parser.add_argument("--part", choices=PARTS, help="early is early_stop=both")
    arguments = parser.parse_args()
    draws = arguments.draws
    print(f"Percent of {draws} draws, at {SIZES} samples, and for loops at {LOOP_SIZES}.\n")
    for name, print_part in PARTS.items():
        if arguments.part in (None, name):
            print_part(arguments)


def print_small_rate(arguments: argparse.Namespace) -> None:
    names = [name for name in SMALL_RATE_CASES if any(word in name for word in arguments.only)]
    with ProcessPoolExecutor(arguments.workers) as pool:
        rows = list(pool.map(calibrate_small_rate, names, itertools.repeat(arguments.draws)))
    print_table(
        [f"at a rate of {SMALL_RATE:.2%}, in {_MORE_DRAWS} times the draws", "approved"], rows
    )


def print_tries(arguments: argparse.Namespace) -> None:
    names = [name for name in TRIES if any(word in name for word in arguments.only)]
    asked = [(name, case, arguments.draws) for name in names for case in TRIED]
    with ProcessPoolExecutor(arguments.workers) as pool:
        rows = [job.result() for job in [pool.submit(calibrate_tries, *one) for one in asked]]
    print_table([f"tries, on {SAMPLES} samples", "case", "any approved", "each judged alone"], rows)


def print_early(arguments: argparse.Namespace) -> None:
    tables = [
        (calibrate_saving, HARMLESS, ["harmless, at 2pp", "approved", "share of the samples used"]),
        (calibrate_suite, SUITES, ["suite", "approved", "rejected"]),
        (
            calibrate_early,
            WITHIN_REACH | LOOPS | SPEAKERS,
            ["at the 3 larger sizes", "approved", "rejected"],
        ),
    ]
    with ProcessPoolExecutor(arguments.workers) as pool:
        for measure, cases, header in tables:
            names = [name for name in cases if any(word in name for word in arguments.only)]
            print_table(header, list(pool.map(measure, names, itertools.repeat(arguments.draws))))


def print_plain(arguments: argparse.Namespace) -> None:
    draws = arguments.draws
    header = ["case", "approved", "rejected", "point comparison, worst", "bootstrap, worst"]
    with ProcessPoolExecutor(arguments.workers) as pool:
        for cases in (WITHIN_REACH, LOOPS, SPEAKERS, BEYOND_REACH):
            names = [name for name in cases if any(word in name for word in arguments.only)]
            print_table(header, list(pool.map(calibrate, names, itertools.repeat(draws))))
    merged = [pool_of("whisper-merge8", "wer", grouped=grouped) for grouped in (False, True)]
    power = [
        [
            n,
            *(
                f"{simulate(population, n, draws, 1.0)[Verdict.APPROVED] / draws:.1%}"
                for population in merged
            ),
        ]
        for n in (500, 800)
    ]
    print_table(["samples", "approved with 1 pp of room", "drawn by speaker"], power)


def calibrate_bursts(name: str, groups: str, draws: int) -> list[object]:
    population = (recorded.BURSTS | recorded.BEYOND_REACH)[name]()
    results = [recorded.simulate_hours(population, hours, draws, groups) for hours in HOURS]
    rates = (" / ".join(f"{100 * r[verdict] / draws:.1f}" for r in results) for verdict in _DECIDED)
    return [name, groups, *rates]


def calibrate_reference(audio: str, reference: str, unit: str, draws: int) -> list[object]:
    """Return the false approvals of the worst variant, with the margin and without it."""
    populations = [recorded.real(audio, name, reference, unit) for name in recorded.VARIANTS]
    # A variant that truly gains is within every budget, so no approval of it is false.
    populations = [p for p in populations if not p.budget.startswith("-")]

    def worst(hours: float, has_margin: bool) -> str:
        results = (
            recorded.simulate_hours(p, hours, draws, "fixed", has_margin) for p in populations
        )
        return f"{100 * max(result[Verdict.APPROVED] for result in results) / draws:.1f}"

    approved = " / ".join(worst(hours, True) for hours in HOURS[1:])
    return [audio, reference, unit, approved, worst(HOURS[-1], False)]


def print_recordings(arguments: argparse.Namespace) -> None:
    cases = itertools.product(recorded.BURSTS | recorded.BEYOND_REACH, ("fixed", "sampled"))
    references = itertools.product(recorded.AUDIO, ("truth", *recorded.REFERENCES), ("pp", "%"))
    draws = itertools.repeat(arguments.draws)
    with ProcessPoolExecutor(arguments.workers) as pool:
        rows = list(pool.map(calibrate_bursts, *zip(*cases, strict=True), draws))
        print_table([f"at {HOURS} hours", "groups", "approved", "rejected"], rows)
        rows = list(pool.map(calibrate_reference, *zip(*references, strict=True), draws))
    header = ["audio", "reference", "unit", f"approved, at {HOURS[1:]} hours", "with no margin"]
    print_table(header, rows)


def calibrate_sampling(name: str, repeats: int, draws: int) -> list[object]:
    def rates(verdict: Verdict, are_independent: bool = False) -> list[float]:
        case = sampled.CASES[name]
        counts = (
            sampled.simulate_sampling(case, n, repeats, draws, are_independent) for n in SIZES
        )
        return [100 * count[verdict] / draws for count in counts]

    approved = " / ".join(f"{rate:.1f}" for rate in rates(Verdict.APPROVED))
    return [name, repeats, approved, f"{max(rates(Verdict.APPROVED, True)):.1f}"]


def print_sampling(arguments: argparse.Namespace) -> None:
    cases = zip(*itertools.product(sampled.CASES, (1, 4, 16)), strict=True)
    with ProcessPoolExecutor(arguments.workers) as pool:
        rows = list(pool.map(calibrate_sampling, *cases, itertools.repeat(arguments.draws)))
    print_table(
        ["the loss falls on", "repeats", "approved", "if repeats were samples, worst"], rows
    )


PARTS = {
    "plain": print_plain,
    "tries": print_tries,
    "small": print_small_rate,
    "early": print_early,
    "recordings": print_recordings,
    "sampling": print_sampling,
}

if __name__ == "__main__":
    main()
