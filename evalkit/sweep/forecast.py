"""Says, before any work, what the budget means, what the data can prove and how long it takes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evalkit.data.selection import select_samples
from evalkit.data.size import measure_size
from evalkit.errors import EvalkitError, JobError
from evalkit.files import digest
from evalkit.gate.metrics import find_metric
from evalkit.job import Job, Step, Variant, is_built_in
from evalkit.planning.plan import Plan
from evalkit.store.identity import baseline_id, measurement_id
from evalkit.sweep.progress import Progress
from evalkit.sweep.prospects import Prospect
from evalkit.sweep.workers import Executor, start_workers
from evalkit.terminal import columns, wrap
from evalkit.text import format_duration, printable
from evalkit.worker.client import scratch_folder
from evalkit.worker.forecast import Forecast

# A variant's time, as a share of the baseline's. It is seldom under half of this, or over twice.
_VARIANT_SHARE = 0.6
# Building, warming and probing a variant take these seconds, and the time of this many batches.
_VARIANT_SECONDS, _EXTRA_BATCHES = 5, 6
_START_SECONDS = 6
_HEADER = ["check", "data", "budget", "takes", "can prove"]


@dataclass(frozen=True)
class Briefing:
    """Holds what a command says before it starts."""

    lines: list[str]
    # What will keep it from a verdict.
    warnings: list[str]

    def say(self, progress: Progress) -> None:
        for line in self.lines:
            progress.say(line)
        for warning in self.warnings:
            progress.warn(warning)


def print_briefing(plan: Plan, share: float, progress: Progress, duration: str = "") -> int:
    """Print the briefing by itself, as `--plan` does, and return the exit code."""
    with progress, start_workers(progress) as workers:
        executor = None if plan.launcher else workers
        briefing = brief(plan.jobs, share, executor, progress, True, duration)
    for line in [*briefing.lines, *(f"warning: {warning}" for warning in briefing.warnings)]:
        print(printable(line))
    return 0


def brief(
    jobs: Sequence[Job],
    share: float,
    executor: Executor | None,
    progress: Progress,
    is_thorough: bool = False,
    duration: str = "",
    others: Sequence[Variant] = (),
) -> Briefing:
    """Forecast the jobs, of which each has `share` of the error rate.

    With no executor, as where the models run on a cluster, it goes by the data alone. The options
    of `others` are checked along with the jobs' own.
    """
    variants = (*others, *(job.variant for job in jobs))
    steps = [step for variant in variants for step in variant.parts if _can_check_early(step)]
    alike = defaultdict(list)
    for job in jobs:
        alike[digest(_check_of(job), baseline_id(job), job.draw.fingerprint, job.metric)].append(
            job
        )
    prospects, seconds = [], 0.0
    for group in alike.values():
        needs_score = is_thorough or any("%" in job.criteria.budget for job in group)
        forecast = _forecast(group[0], executor, progress, needs_score, steps)
        if forecast is None:
            continue
        is_exact = all(job.swaps_one_model and job.variant.is_exact for job in group)
        for job in {(j.criteria.budget, j.criteria.groups): j for j in group}.values():
            prospects.append(
                Prospect(job, job.criteria.with_error_share(share), forecast, is_exact)
            )
        seconds += estimate_seconds(group, forecast)
    lines = [line for prospect in prospects for line in prospect.describe_transcribing()][:1]
    if seconds:
        lines.append(duration or f"The run takes about {format_duration(seconds)}.")
    if len(prospects) == 1:
        title, *more = prospects[0].describe()
        lines = [title, *(piece.plain for line in more + lines for piece in wrap(line, "  ", ""))]
    elif prospects:
        table = [_HEADER, *([_check_of(p.job) or p.job.model.name, *p.cells()] for p in prospects)]
        lines = ["Plan:", *(f"  {line}" for line in [*(r.plain for r in columns(table)), *lines])]
    warnings = [
        f"{check}: {warning}" if (check := _check_of(prospect.job)) else warning
        for prospect in prospects
        for warning in prospect.warnings()
    ]
    return Briefing(lines, [*dict.fromkeys(warnings)])


def _can_check_early(step: Step) -> bool:
    return is_built_in(step.swap) and not step.user_code and step.traits.kind != "checkpoint"


def _check_of(job: Job) -> str:
    return job.criteria.suite.check if job.criteria.suite else ""


def _forecast(
    job: Job, executor: Executor | None, progress: Progress, is_thorough: bool, steps: list[Step]
) -> Forecast | None:
    if executor is None:
        if job.data.is_stream:  # its windows are known only once it is tokenized
            return None
        samples = select_samples(job.data, job.cache_dir).samples
        return Forecast(measure_size(job, samples), find_metric(job.metric).stored)
    progress.begin(f"planning {_check_of(job)}".strip(), None)
    try:
        with scratch_folder() as scratch:
            return executor.forecast(job, Path(scratch, "log.txt"), is_thorough, steps)
    except JobError as error:
        raise ForecastError(job, error) from None


class ForecastError(EvalkitError):
    """A job's baseline cannot run."""

    def __init__(self, job: Job, cause: JobError) -> None:
        super().__init__(f"check {_check_of(job)}: {cause}" if _check_of(job) else str(cause))


def estimate_seconds(jobs: list[Job], forecast: Forecast) -> float:
    """Estimate the time of jobs that share a baseline, if none of them stops early."""
    if forecast.seconds is None:
        return 0.0
    passes, uncached = 0.0, 1 - forecast.cached
    measured = {measurement_id(job): job for job in jobs}.values()
    for job in measured:
        timed = min(1, job.timing.pairs / forecast.batches) if job.timing.enabled else 0
        is_live = forecast.metric.drift and (job.has_user_code or not passes)
        baseline = 1 if is_live else max(timed, uncached)
        passes += baseline + _VARIANT_SHARE + _EXTRA_BATCHES / forecast.batches
        uncached = 0
    return _START_SECONDS + _VARIANT_SECONDS * len(measured) + passes * forecast.seconds
