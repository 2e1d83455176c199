"""Checks everything that can be checked before a model loads."""

import functools
import re
import uuid
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from evalkit.data.columns import describe_unused
from evalkit.data.harness_scores import choose_scoring
from evalkit.data.harness_tasks import subtasks_of
from evalkit.data.selection import Selection, select_samples
from evalkit.data.sources import fetch_data
from evalkit.errors import EvalkitError, UsageError
from evalkit.files import digest
from evalkit.gate.budget import parse_budget, usual_budget
from evalkit.gate.metrics import find_metric
from evalkit.job import Draw, Job, Model, Variant
from evalkit.planning.checkpoints import resolve_model
from evalkit.runtimes.server_keys import assign_keys
from evalkit.scoring.fitness import describe_misfit, lacks_spaces

_UNSPACED_LANGUAGE = re.compile(r"(zh|yue|ja|th|lo|km|my|bo|chinese|japanese|thai)([-_].*)?", re.I)


def check_jobs(
    jobs: list[Job],
    warn: Callable[[str], None],
    resolve: Callable[[Job], Model] = resolve_model,
) -> list[Job]:
    """Return the same jobs, with their data and models found and hashed."""
    warn_once = functools.cache(warn)
    computed: dict[str, Any] = {}

    def once(key: object, compute: Callable[..., Any], *arguments: Any) -> Any:
        if repr(key) not in computed:
            computed[repr(key)] = compute(*arguments)
        return computed[repr(key)]

    for job in jobs:
        if not job.data.is_harness:
            metric = find_metric("wer" if job.metric == "auto" else job.metric)
            parse_budget(job.criteria.budget, metric)

    def with_data(job: Job) -> Job:
        try:
            job = replace(job, data=once(("fetch", job.data), fetch_data, job.data))
            selection = once(job.data, select_samples, job.data, job.cache_dir)
        except EvalkitError as error:
            if job.criteria.suite:
                error.args = (f"checks.{job.criteria.suite.check}: {error}",)
            raise
        return _with_data(job, selection, warn_once)

    jobs = [*map(with_data, jobs)]

    def with_checkpoint(side: Variant, job: Job) -> Variant:
        if not (other := side.checkpoint):
            return side
        checkpoint = once((other, job.task), resolve_model, replace(job, model=other))
        return replace(side, checkpoint=checkpoint)

    def with_reference_model(job: Job) -> Job:
        if not job.draw.untranscribed:
            return job
        named = Model(job.data.reference, None, "auto", job.model.device, None)
        try:
            found = once((named, job.task), resolve_model, replace(job, model=named))
        except EvalkitError as error:
            raise EvalkitError(f"reference: {error}") from None
        if any(model.fingerprint.endswith(found.fingerprint) for model in job.models):
            raise UsageError(
                f"reference={named.name} is one of the models that it would judge: give a "
                "stronger one, or count mere disagreement by reference=baseline"
            )
        return replace(job, reference_model=found)

    if any(job.servers for job in jobs):
        assign_keys(jobs)
    run_id = uuid.uuid4().hex
    jobs = [replace(job, run_id=run_id) if job.servers else job for job in jobs]
    jobs = [replace(j, model=once((j.model, j.task, j.needs_weights), resolve, j)) for j in jobs]
    jobs = [
        replace(j, baseline=with_checkpoint(j.baseline, j), variant=with_checkpoint(j.variant, j))
        for j in jobs
    ]
    refuse_several_calibrations([job for job in jobs if job.criteria.suite])
    return [*map(with_reference_model, jobs)]


def refuse_several_calibrations(checks: list[Job]) -> None:
    """Raise if the checks of one verdict would each calibrate the variant otherwise."""
    first: dict[tuple[str, str], str] = {}
    for job in checks:
        data, weights = job.data, job.weights_of(job.variant)
        # Only the task cuts a stream into the windows that are drawn.
        drawn = (
            [job.draw.fingerprint, data.seed]
            if data.is_stream
            else job.draw.calibration_fingerprint
        )
        samples = digest(
            drawn, data.calibration, asdict(job.task), weights.dtype, weights.attention
        )
        key = weights.fingerprint, job.variant.content
        if job.variant.calibration and first.setdefault(key, samples) != samples:
            step = next(step for step in job.variant.steps if step.calibration)
            assert step.traits.calibration is not None
            raise UsageError(
                f"{step.name} would calibrate anew for each check, and only one of those could "
                "ship: use `evalkit search`, or approve it on one data set, export it, and give "
                f"that export's file as variant.{step.name}.{step.traits.calibration.file}="
            )


def _with_data(job: Job, selection: Selection, warn: Callable[[str], None]) -> Job:
    """Return the job with its draw of samples, and with its metric and budget settled."""
    samples = selection.samples
    if selection.skipped:
        warn(f"{len(selection.skipped):,} bad rows are left out, such as {selection.skipped[0]}")
    metric = job.metric
    if job.data.is_harness:
        metric, options = choose_scoring(subtasks_of(samples), metric, job.task.options["filter"])
        job = replace(job, task=replace(job.task, options=job.task.options | options))
    counts_errors = metric == "auto" or find_metric(metric).counts_errors
    if counts_errors:
        texts = [str(sample.reference) for sample in samples if sample.reference is not None]
        if texts and not any(text.strip() for text in texts):
            raise EvalkitError(f"every reference in {job.data.source} is empty: check its columns")
        spoken = {job.task.options.get("language"), *(s.input.get("language") for s in samples)}
        if texts:
            unspaced = lacks_spaces(texts)
        else:
            unspaced = any(_UNSPACED_LANGUAGE.fullmatch(str(language)) for language in spoken)
        if metric == "auto":
            metric = "cer" if unspaced else "wer"
        elif misfit := describe_misfit(find_metric(metric), texts):
            warn(misfit)
    if job.data.reference == "baseline" and counts_errors and "%" in job.criteria.budget:
        raise UsageError("the baseline never disagrees with itself, so give the budget in pp")
    untranscribed = sum(sample.reference is None for sample in samples)
    if job.data.has_reference_model and untranscribed == len(samples):
        warn("no transcript was found to check the reference model on: add 10 minutes of them")
    draw = Draw(
        fingerprint=selection.fingerprint,
        samples=len(samples),
        skipped=len(selection.skipped),
        untranscribed=untranscribed if job.data.has_reference_model else 0,
        calibration_fingerprint=selection.reserved_fingerprint,
        columns_found=selection.columns,
        columns_unused=selection.unused_columns,
    )
    if draw.columns_unused:
        raise UsageError(describe_unused(job.data, draw))
    asked, chosen = job.criteria.budget, find_metric(metric)
    budget = str(parse_budget(usual_budget(chosen) if asked == "auto" else asked, chosen))
    return replace(job, draw=draw, metric=metric, criteria=replace(job.criteria, budget=budget))
