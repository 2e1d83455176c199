"""Takes one result folder from its job to its row, in the workers that it needs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from evalkit.errors import Blame, JobError, UsageError
from evalkit.job import Job, Step
from evalkit.results.conclusion import store_row
from evalkit.results.row import Row
from evalkit.store.results import ResultFolder
from evalkit.sweep.progress import Progress
from evalkit.worker.client import Worker, scratch_folder
from evalkit.worker.forecast import Forecast

if TYPE_CHECKING:
    from evalkit.measure.job_runner import JobRunner

_SERVICE = "evalkit.measure.job_runner:JobRunner"
Action = Callable[[Job, ResultFolder], None]


class Executor(Protocol):
    def forecast(self, job: Job, log: Path, is_thorough: bool, steps: list[Step]) -> Forecast: ...
    def try_variant(self, job: Job, folder: ResultFolder) -> None: ...
    def measure(self, job: Job, folder: ResultFolder) -> None: ...


class Workers:
    """Runs built-in variants in one worker, to save its start, and a user's code in a fresh one."""

    def __init__(
        self, scratch: Path, progress: Progress, environment: dict[str, str], shares_baseline: bool
    ) -> None:
        self._start: Callable[..., Any] = functools.partial(
            Worker, _SERVICE, scratch, progress.update, environment=environment
        )
        self._shares_baseline = shares_baseline
        self._shared: Worker[JobRunner] = self._start()
        # A fresh worker that has made a forecast, and run nothing else, by its device.
        self._standby: dict[str, Worker[JobRunner]] = {}

    def forecast(self, job: Job, log: Path, is_thorough: bool, steps: list[Step]) -> Forecast:
        worker = self._take_fresh(job) if job.needs_fresh_process else self._take_shared()
        try:
            if wrong := worker.remote(log, job.timeout).find_wrong_option(steps=steps):
                raise UsageError(wrong)
            runner = worker.remote(log, job.timeout, Forecast)
            return runner.forecast(job=job, is_thorough=is_thorough)
        finally:
            if not job.baseline_runs_clean:
                worker.stop()
            elif job.needs_fresh_process:  # the job itself may take it, and save a start
                self._standby[job.model.device] = worker

    def try_variant(self, job: Job, folder: ResultFolder) -> None:
        """Catch a variant's setup errors without measuring, unless it needs a fresh process."""
        if not job.needs_fresh_process:
            self._take_shared().remote(folder.log, job.timeout).try_variant(
                path=folder.path.absolute()
            )

    def measure(self, job: Job, folder: ResultFolder) -> None:
        path, needs_cache = folder.path.absolute(), self._shares_baseline
        if job.needs_fresh_process:
            needs_cache = (job.has_user_code or needs_cache) and job.baseline_runs_clean
        with self._runner(job, folder, job.needs_fresh_process) as runner:
            batching = runner.measure(path=path, needs_cache=needs_cache)
        if batching:
            self._take_shared().remote(folder.log, job.timeout).fill_cache(path=path, **batching)
            with self._runner(job, folder, job.needs_fresh_process) as runner:
                runner.measure(path=path)

    def stop(self) -> None:
        self._take_shared().stop()

    def _take_shared(self) -> "Worker[JobRunner]":
        while self._standby:  # each worker holds a copy of the model
            self._standby.popitem()[1].stop()
        return self._shared

    def _take_fresh(self, job: Job) -> "Worker[JobRunner]":
        standby = self._standby.pop(job.model.device, None) if job.baseline_runs_clean else None
        self.stop()
        return standby or self._start(triton_device=job.model.device)

    @contextlib.contextmanager
    def _runner(self, job: Job, folder: ResultFolder, is_fresh: bool) -> Iterator["JobRunner"]:
        if not is_fresh:
            yield self._take_shared().remote(folder.log, job.timeout)
            return
        fresh = self._take_fresh(job)
        try:
            yield fresh.remote(folder.log, job.timeout)
        finally:
            fresh.stop()


@contextlib.contextmanager
def start_workers(
    progress: Progress, environment: dict[str, str] | None = None, shares_baseline: bool = False
) -> Iterator[Workers]:
    """Yield workers. With `shares_baseline`, others run beside them, and all fill one cache."""
    with scratch_folder() as scratch:
        workers = Workers(scratch, progress, environment or {}, shares_baseline)
        try:
            yield workers
        finally:
            workers.stop()


def run_action(action: Action, job: Job, folder: ResultFolder, last: bool) -> Row | None:
    """Run the action, and return the job's row if it has failed or was the job's last."""
    before = folder.journal.read().batches
    try:
        action(job, folder)
    except JobError as error:
        row = store_row(folder, str(error))
        # A kernel that fails after many calls must not get through in several short runs.
        # A run that measured nothing, such as one that could not load, voids nothing.
        restart = error.blame is not Blame.OUTSIDE and folder.journal.read().batches != before
        with contextlib.suppress(OSError):
            folder.journal.append({"failure": str(error), "blame": error.blame, "restart": restart})
        return row
    return store_row(folder) if last else None
