"""Applies a variant to one block at a time, and follows its error to the task."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from evalkit.errors import EvalkitError, UsageError
from evalkit.files import write_json
from evalkit.gate.budget import parse_budget
from evalkit.gate.excess import Excess
from evalkit.gate.metrics import find_metric
from evalkit.job import SIDES, UNCHANGED, Job, Step, Variant
from evalkit.search.climb import allowance, saving
from evalkit.search.moves import WHOLE, Scopes, can_restrict, restrict_step, timed_sites
from evalkit.search.trials import Trials, open_trials
from evalkit.store.identity import result_id
from evalkit.store.searches import BlockEffect, Explanation
from evalkit.sweep.progress import Progress
from evalkit.worker.answers import Answer, Survey

OUTSIDE, TOGETHER = "outside the blocks", "all together"
# Unless `limit` says otherwise.
_BATCHES = 4


def explain(job: Job, tolerance: float, out: Path, command: str, progress: Progress) -> Explanation:
    if not job.swaps_one_model or job.baseline.steps or not job.variant.steps:
        raise UsageError("explain takes swaps, against the plain model: try variant=int8")
    with open_trials(replace(job, variant=UNCHANGED), out, progress) as trials:
        progress.begin(job.variant.label, None)
        survey = trials.runner.survey()
        batches = survey["batches"] if job.data.limit else min(_BATCHES, survey["batches"])
        places = _steps_by_site(job, trials, survey["scopes"])
        if len(places) > 1:
            places[TOGETHER] = list(job.variant.steps)
        rows: list[BlockEffect] = []
        for number, (site, steps) in enumerate(places.items()):
            progress.update(number, site, total=len(places))
            rows.append(_measure_effect(job, trials, survey, site, tuple(steps), batches))
    for row in rows:
        if "error" not in row:
            entry = row["entry_error"]
            row["passes_tolerance"] = None if entry is None else entry <= tolerance
    metric = find_metric(*survey["metric"])
    budget = parse_budget(job.criteria.budget, metric)
    blocks = [row for row in rows if row["block"] != TOGETHER]
    explanation: Explanation = {
        "variant": job.variant.label,
        "model": job.model.name,
        "metric": metric.title,
        "budget": budget.amount,
        "loss_unit": budget.unit,
        "command": command,
        "tolerance": tolerance,
        "harmful_kl": allowance(budget, metric),
        "samples": min(survey["samples"], batches * job.batch_size),
        "blocks": sorted(blocks, key=lambda row: -row.get("kl", np.inf)),
        "together": rows[-1],
    }
    write_json(out / f"explain-{result_id(job)}.json", explanation, indent=1)
    return explanation


def _steps_by_site(job: Job, trials: Trials, scopes: Scopes) -> dict[str, list[Step]]:
    """Cut the steps down to each site that they touch. Blocks keep their original numbers."""
    sites = [site for scope in scopes.values() for site in scope]
    places: dict[str, list[Step]] = defaultdict(list)
    for step in job.variant.steps:
        matched = trials.runner.match(steps=(step,))
        if "error" in matched:
            raise EvalkitError(matched["error"])
        names_by_site = defaultdict(list)
        for name in matched["modules"][0]:
            site = next((s for s in sites if f"{name}.".startswith(f"{s}.")), OUTSIDE)
            names_by_site[site].append(name)
        if not can_restrict(step):
            is_whole = len(names_by_site) > 1 or OUTSIDE in names_by_site
            places[WHOLE if is_whole else next(iter(names_by_site))].append(step)
            continue
        for site, names in names_by_site.items():
            selected = replace(step, options=step.options | {"include": names, "exclude": []})
            drops = "layers" in step.options
            places[site] += restrict_step(selected, [site], scopes) if drops else [selected]
    for site, steps in places.items():  # little is left to swap in a dropped block
        places[site] = [step for step in steps if "layers" in step.options] or steps
    return dict(places)


def _measure_effect(
    job: Job, trials: Trials, survey: Survey, site: str, steps: tuple[Step, ...], batches: int
) -> BlockEffect:
    plain = trials.runner.probe(steps=(), batches=batches)
    probe = trials.runner.probe(steps=steps, batches=batches)
    if "error" in probe:
        return {"block": site, "error": probe["error"]}
    scored = trials.runner.score(steps=steps, start=0, stop=batches)
    if "error" in scored:
        return {"block": site, "error": scored["error"]}
    metric = find_metric(*survey["metric"])
    budget = parse_budget(job.criteria.budget, metric)
    before, after = (np.array(scored[side], dtype=float) for side in SIDES)
    excess = Excess(before, after, metric, budget.unit)
    low = excess.lower_level(job.criteria.confidence)
    over_budget = low is not None and low > excess.level(budget.amount)
    traced = Answer() if site == TOGETHER else trials.runner.trace(steps=steps)
    timed = timed_sites(Variant("", steps), (site,), survey["scopes"])
    return {
        "block": site,
        "entry_error": traced.get("entry_error"),
        "output_error": probe["output_error"],
        "kl": probe["kl"],
        "top1": probe["top1"],
        "loss": excess.budget(excess.observed),
        "time_saved": None if probe["interpreted"] else saving(plain, probe, timed),
        "harmful": bool(
            over_budget or scored["runaways"] or probe["kl"] > allowance(budget, metric)
        ),
    }
