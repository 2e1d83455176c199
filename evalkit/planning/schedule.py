"""Settles the result folder of each job, as the last step of planning."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from evalkit.files import digest
from evalkit.job import Job
from evalkit.store.journal import Journal
from evalkit.store.results import ResultFolder


@dataclass(frozen=True)
class Schedule:
    """Holds the final jobs, and a sweep takes nothing else. Only `schedule_jobs` makes one."""

    jobs: list[Job]
    out: Path


def schedule_jobs(jobs: list[Job], out: Path) -> Schedule:
    """Set each job's dependency revision and suite run id, which fix its result folder."""
    jobs = [_choose_dependency_revision(job, out) for job in jobs]
    # A suite's run is named by all that its checks measure and ask, so a report can find them.
    contents = defaultdict(list)
    for job in jobs:
        contents[job.suite_run].append(ResultFolder.of(_with_suite_run_id(job, ""), out).path.name)
    return Schedule(
        [_with_suite_run_id(job, digest(contents[job.suite_run])[:10]) for job in jobs], out
    )


def _with_suite_run_id(job: Job, run: str) -> Job:
    suite = job.criteria.suite and replace(job.criteria.suite, run=run)
    return replace(job, criteria=replace(job.criteria, suite=suite))


def _choose_dependency_revision(job: Job, out: Path) -> Job:
    """Raise the job's revision past all stored results whose code's dependencies have changed."""
    while job.has_user_code:
        journals = out.glob(f"{ResultFolder.of(job, out).stem}-*/journal.jsonl")
        if not any(Journal(path).read().dependencies.changed() for path in journals):
            break
        job = replace(job, dependency_revision=job.dependency_revision + 1)
    return job
