"""Takes one result folder from its job to its row, in the workers that it needs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from evalkit.errors import Blame, JobError
from evalkit.files import write_json
from evalkit.job import Job
from evalkit.measure.answers import Forecast
from evalkit.report.conclusion import conclude
from evalkit.report.row import Row
from evalkit.store.results import ResultFolder
from evalkit.sweep.progress import Progress
from evalkit.sweep.supervisor import Worker, scratch_folder

_SERVICE = "evalkit.measure.jobs:JobRunner"
Action = Callable[[Job, ResultFolder], None]


class Executor(Protocol):
    def forecast(self, job: Job, folder: ResultFolder) -> Forecast: ...
    def try_variant(self, job: Job, folder: ResultFolder) -> None: ...
    def measure(self, job: Job, folder: ResultFolder) -> None: ...


class Workers:
    """Built-in variants share a worker, to save its start. A user's code gets a fresh one."""

    def __init__(
        self, scratch: Path, progress: Progress, environment: dict[str, str], shares_baseline: bool
    ) -> None:
        self._start = functools.partial(
            Worker, _SERVICE, scratch, progress.update, environment=environment
        )
        self._shares_baseline = shares_baseline
        self._shared = self._start()

    def forecast(self, job: Job, folder: ResultFolder) -> Forecast:
        if job.baseline_runs_clean:
            return _ask(self._shared, "forecast", job, folder)
        return self._ask_apart("forecast", job, folder)

    def try_variant(self, job: Job, folder: ResultFolder) -> None:
        if not job.needs_own_process:
            _ask(self._shared, "try_variant", job, folder)

    def measure(self, job: Job, folder: ResultFolder) -> None:
        ask: Callable[..., Any] = functools.partial(_ask, self._shared)
        needs_cache = self._shares_baseline
        if job.needs_own_process:
            ask = self._ask_apart
            needs_cache = (job.has_user_code or needs_cache) and job.baseline_runs_clean
        if batching := ask("measure", job, folder, needs_cache=needs_cache):
            _ask(self._shared, "fill_cache", job, folder, **batching)
            ask("measure", job, folder, needs_cache=False)

    def stop(self) -> None:
        self._shared.stop()

    def _ask_apart(self, action: str, job: Job, folder: ResultFolder, **options: Any) -> Any:
        self._shared.stop()  # it holds a copy of the model
        fresh = self._start(triton_device=job.model.device)
        try:
            return _ask(fresh, action, job, folder, **options)
        finally:
            fresh.stop()


def _ask(worker: Worker, action: str, job: Job, folder: ResultFolder, **options: Any) -> Any:
    return worker.ask(action, folder.log, job.timeout, path=str(folder.path.absolute()), **options)


@contextlib.contextmanager
def start_workers(
    progress: Progress, environment: dict[str, str] | None = None, shares_baseline: bool = False
) -> Iterator[Workers]:
    """With `shares_baseline`, other workers run beside these, and all fill its cache together."""
    with scratch_folder() as scratch:
        workers = Workers(scratch, progress, environment or {}, shares_baseline)
        try:
            yield workers
        finally:
            workers.stop()


def attempt(action: Action, job: Job, folder: ResultFolder, last: bool) -> Row | None:
    """The job's row, if this action ends it: by failing, or by being the last."""
    before = folder.journal.read().batches
    try:
        action(job, folder)
    except JobError as error:
        row = store_row(folder, str(error))
        # A kernel that fails after many calls must not get through in several short runs.
        # An attempt that measured nothing, such as one that could not load, voids nothing.
        restart = error.blame is not Blame.OUTSIDE and folder.journal.read().batches != before
        with contextlib.suppress(OSError):
            folder.journal.append({"failure": str(error), "blame": error.blame, "restart": restart})
        return row
    return store_row(folder) if last else None


def store_row(folder: ResultFolder, error: str | None = None) -> Row:
    row = conclude(folder, error=error)
    with contextlib.suppress(OSError):  # on a full disk, the journal still gives the row
        write_json(folder.result, asdict(row), indent=1)
    return row
