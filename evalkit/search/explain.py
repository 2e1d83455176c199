"""Applies a variant to one block at a time, and follows its error to the task."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from evalkit.errors import EvalkitError, UsageError
from evalkit.files import write_json
from evalkit.gate.budget import parse_budget
from evalkit.gate.excess import Excess
from evalkit.gate.metrics import find_metric
from evalkit.job import SIDES, UNCHANGED, Job, Step
from evalkit.measure.answers import Survey
from evalkit.search.climb import allowance, saving
from evalkit.search.moves import WHOLE, Scopes, aim_step, can_aim
from evalkit.search.trials import Trials, open_trials
from evalkit.store.identity import result_id
from evalkit.sweep.progress import Progress

OUTSIDE, TOGETHER = "outside the blocks", "all together"
# Unless `limit` says otherwise.
_BATCHES = 4


def explain(
    job: Job, tolerance: float, out: Path, command: str, progress: Progress
) -> dict[str, Any]:
    if not job.swaps_one_model or job.baseline.steps or not job.variant.steps:
        raise UsageError("explain takes swaps, against the plain model: try variant=int8")
    with open_trials(replace(job, variant=UNCHANGED), out, progress) as trials:
        progress.begin(job.variant.label, None)
        survey = trials.ask("survey")
        batches = survey["batches"] if job.data.limit else min(_BATCHES, survey["batches"])
        places = _split(job, trials, survey["scopes"])
        places |= {TOGETHER: list(job.variant.steps)} if len(places) > 1 else {}
        rows: list[dict[str, Any]] = []
        for number, (site, steps) in enumerate(places.items()):
            progress.update(number, site, total=len(places))
            rows.append({"block": site} | _examine(job, trials, survey, site, steps, batches))
    for row in rows:
        if "error" not in row:
            entry = row["entry_error"]
            row["passes_tolerance"] = None if entry is None else entry <= tolerance
    metric = find_metric(*survey["metric"])
    budget = parse_budget(job.criteria.budget, metric)
    blocks = [row for row in rows if row["block"] != TOGETHER]
    found = {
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
    write_json(out / f"explain-{result_id(job)}.json", found, indent=1)
    return found


def _split(job: Job, trials: Trials, scopes: Scopes) -> dict[str, list[Step]]:
    """The steps cut down to each site that they touch. Blocks keep their original numbers."""
    sites = [site for scope in scopes.values() for site in scope]
    places: dict[str, list[Step]] = defaultdict(list)
    for step in job.variant.steps:
        matched = trials.ask("match", [step])
        if "error" in matched:
            raise EvalkitError(matched["error"])
        own = defaultdict(list)
        for name in matched["modules"][0]:
            own[next((s for s in sites if f"{name}.".startswith(f"{s}.")), OUTSIDE)].append(name)
        if not can_aim(step):
            places[WHOLE if len(own) > 1 or OUTSIDE in own else next(iter(own))].append(step)
            continue
        for site, names in own.items():
            aimed = replace(step, options=step.options | {"include": names, "exclude": []})
            drops = "layers" in step.options
            places[site] += aim_step(aimed, [site], scopes) if drops else [aimed]
    for site, steps in places.items():  # little is left to swap in a dropped block
        places[site] = [step for step in steps if "layers" in step.options] or steps
    return dict(places)


def _examine(
    job: Job, trials: Trials, survey: Survey, site: str, steps: list[Step], batches: int
) -> dict[str, Any]:
    plain = trials.ask("probe", [], batches=batches)
    probe = trials.ask("probe", steps, batches=batches)
    if "error" in probe:
        return probe
    scored = trials.ask("score", steps, start=0, stop=batches)
    if "error" in scored:
        return scored
    metric = find_metric(*survey["metric"])
    budget = parse_budget(job.criteria.budget, metric)
    before, after = (np.array(scored[side], dtype=float) for side in SIDES)
    excess = Excess(before, after, metric, budget.unit)
    low = excess.lower_level(job.criteria.confidence)
    shown = low is not None and low > excess.level(budget.amount)
    return {
        "entry_error": None if site == TOGETHER else trials.ask("trace", steps).get("entry_error"),
        **{key: probe[key] for key in ("output_error", "kl", "top1")},
        "loss": excess.budget(excess.observed),
        "time_saved": None if probe["interpreted"] else saving(plain, probe, (site,)),
        "harmful": bool(shown or scored["runaways"] or probe["kl"] > allowance(budget, metric)),
    }
