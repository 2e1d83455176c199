"""The plan's samples and time, beside what a harmless variant really needed and took."""

import bisect
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import print_machine, print_table, run_evalkit

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.gate.budget import parse_budget
from evalkit.gate.decision import Evidence
from evalkit.gate.excess import Excess
from evalkit.planning.plan import plan_jobs
from evalkit.store.journal import Journal
from evalkit.sweep.forecast import estimate_seconds
from evalkit.sweep.progress import Progress
from evalkit.sweep.workers import start_workers

# The keys, and the budgets.
CASES = {
    "speech": ("model=openai/whisper-tiny data={}/librispeech limit=400 groups=fixed", "1pp 5%"),
    "classification": ("task=sst2 data={}/text/sst2-dev.jsonl", "1pp 1%"),
    "perplexity": (
        "task=perplexity model=distilbert/distilgpt2 data={}/text/wikitext2-raw-test.txt "
        "window=256 limit=96",
        "1% 0.3%",
    ),
}
VARIANTS = {
    "speech": ("lossless", "int8+lossless"),
    "classification": ("lossless", "int8"),
    "perplexity": ("lossless", "int8_weights variant.int8_weights.exclude=lm_head"),
}
_DRAWS = 41


def really_needed(evidence: Evidence, budget: str, has_groups: bool) -> int | None:
    """Return the fewest samples, drawn from the run's own, of which half of the draws pass."""
    rng, limit = np.random.default_rng(0), parse_budget(budget, evidence.metric)
    have, groups = len(evidence.baseline), evidence.groups if has_groups else None

    def passes(count: int) -> bool:
        rows = rng.choice(have, size=count, replace=count > have)
        counts = evidence.baseline[rows], evidence.variant[rows]
        drawn = groups and [groups[row] for row in rows]
        excess = Excess(*counts, evidence.metric, limit.unit, drawn, runaway=evidence.runaway)
        high = excess.upper_level(0.95)
        return high is not None and high <= excess.level(limit.amount)

    def is_enough(count: int) -> bool:
        return 2 * sum(passes(count) for _ in range(_DRAWS)) > _DRAWS

    sizes = np.unique(np.geomspace(2, 20_000, 120).astype(int)).tolist()
    if groups:  # drawing past the data would bring no new groups
        sizes = [size for size in sizes if size <= have]
    first = bisect.bisect_left(sizes, True, key=is_enough)
    return sizes[first] if first < len(sizes) else None


def measure(keys: list[str], budgets: list[str], out: Path) -> list[list[object]]:
    keys = [*keys, f"cache_dir={out / 'cache'}", "early_stop=false", f"budget={budgets[0]}"]
    (job,) = plan_jobs(ConfigLoader(), parse_overrides(keys)).jobs
    out.mkdir(parents=True, exist_ok=True)
    with start_workers(Progress(quiet=True)) as workers:
        forecast = workers.forecast(job, out / "log.txt", True)
    (row,), finished = run_evalkit(out / "run", *keys)
    evidence = Journal(next(out.glob("run/*/journal.jsonl"))).read().evidence()
    rows: list[list[object]] = []
    for budget in budgets:
        outlook = forecast.look_ahead(replace(job.criteria, budget=budget), job.variant.is_exact)
        planned = round((outlook.growth or 0) * len(forecast.size.lengths))
        seconds = f"{estimate_seconds([job], forecast):.0f}", f"{finished.seconds:.0f}"
        loss = f"{row['loss']:+.2f}{row['loss_unit']}"
        needed = really_needed(evidence, budget, job.criteria.groups == "sampled")
        rows.append([row["variant"], loss, budget, planned, needed, *seconds])
    return rows


def main(data: str, out: str) -> None:
    print_machine()
    rows = []
    for name, (keys, budgets) in CASES.items():
        for variant in VARIANTS[name]:
            words = f"{keys.format(Path(data).resolve())} variant={variant}".split()
            measured = measure(words, budgets.split(), Path(out, str(len(rows))).resolve())
            rows += [[name, *cells] for cells in measured]
    header = ["task", "variant", "loss", "budget", "samples planned", "needed", "seconds planned"]
    print_table([*header, "taken"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
