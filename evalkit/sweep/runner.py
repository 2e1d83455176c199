"""Runs a sweep's jobs, in turn or by a launcher. Each leaves a row, whatever happens to it."""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import filelock

from evalkit.errors import EvalkitError
from evalkit.files import write_json
from evalkit.job import Job
from evalkit.measure.worker import DISK_FULL
from evalkit.report.conclusion import conclude, is_finished, read_row
from evalkit.report.row import Row
from evalkit.store.identity import baseline_id
from evalkit.store.results import ResultFolder
from evalkit.sweep.progress import Progress
from evalkit.sweep.supervisor import KILLED, JobError, Worker

_SERVICE = "evalkit.measure.bench:Bench"


class Executor(Protocol):
    def try_variant(self, job: Job, folder: ResultFolder) -> None: ...
    def measure(self, job: Job, folder: ResultFolder) -> None: ...


class Dispatcher(Protocol):
    def launch(
        self, jobs: dict[Path, Job], out: Path, ended: Callable[[Path, str | None], None]
    ) -> None: ...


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

    def try_variant(self, job: Job, folder: ResultFolder) -> None:
        if not job.needs_own_process:
            _ask(self._shared, "try_variant", job, folder)

    def measure(self, job: Job, folder: ResultFolder) -> None:
        if not job.needs_own_process:
            if plan := _ask(
                self._shared, "measure", job, folder, needs_cache=self._shares_baseline
            ):
                _ask(self._shared, "fill_cache", job, folder, **plan)
                _ask(self._shared, "measure", job, folder)
        elif plan := self._measure_apart(
            job, folder, (job.has_user_code or self._shares_baseline) and job.baseline_runs_clean
        ):
            _ask(self._shared, "fill_cache", job, folder, **plan)
            self._measure_apart(job, folder, needs_cache=False)

    def stop(self) -> None:
        self._shared.stop()

    def _measure_apart(self, job: Job, folder: ResultFolder, needs_cache: bool) -> Any:
        self._shared.stop()  # it holds a copy of the model
        fresh = self._start(triton_device=job.model.device)
        try:
            return _ask(fresh, "measure", job, folder, needs_cache=needs_cache)
        finally:
            fresh.stop()


def _ask(worker: Worker, action: str, job: Job, folder: ResultFolder, **options: Any) -> Any:
    return worker.ask(action, folder.log, job.timeout, path=str(folder.path.absolute()), **options)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="evalkit-", ignore_cleanup_errors=True) as scratch:
        yield Path(scratch)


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


class Sweep:
    def __init__(self, jobs: list[Job], out: Path, command: str) -> None:
        self.out, self._command = out, command
        self._jobs = {ResultFolder.of(job, out).path: job for job in jobs}
        self._rows: dict[Path, Row] = {}

    def run_by(self, launcher: Dispatcher | None, progress: Progress) -> None:
        if launcher is None:
            with start_workers(progress) as workers:
                return self.run(workers, progress)

        def ended(path: Path, error: str | None) -> None:
            folder = ResultFolder(path)
            self._rows[path] = store_row(folder, error) if error else read_row(folder)
            self._begin(path, progress)
            progress.finish(self._rows[path])

        with self._pending() as pending:
            if pending:
                progress.say(f"Launching {len(pending)}. Each has its log.txt under {self.out}.")
                launcher.launch({path: self._jobs[path] for path in pending}, self.out, ended)

    def run(self, executor: Executor, progress: Progress) -> None:
        with self._pending() as pending:
            for _, group in itertools.groupby(pending, lambda path: baseline_id(self._jobs[path])):
                paths = list(group)
                # The first is about to be tried anyway.
                for path in paths[1:]:
                    self._attempt(executor.try_variant, path, progress, last=False)
                for path in paths:
                    if path not in self._rows:
                        ResultFolder(path).adopt_journal()  # of a budget earlier in this sweep
                        self._attempt(executor.measure, path, progress, last=True)

    def rows(self) -> list[Row]:
        """One for each job that has begun, an interrupted one included."""
        return [
            self._rows.get(path) or conclude(ResultFolder(path))
            for path in self._jobs
            if path in self._rows or ResultFolder(path).journal.path.exists()
        ]

    @contextlib.contextmanager
    def _pending(self) -> Iterator[list[Path]]:
        with locked(self._jobs, self.out):
            for path, job in self._jobs.items():
                ResultFolder(path).start(job, self._command)
                if is_finished(ResultFolder(path)):
                    self._rows[path] = store_row(ResultFolder(path))
            yield [path for path in self._jobs if path not in self._rows]

    def _begin(self, path: Path, progress: Progress) -> None:
        job, place = self._jobs[path], f"[{list(self._jobs).index(path) + 1}/{len(self._jobs)}]"
        progress.begin(f"{place} {job.variant.label}", job.data.samples)

    def _attempt(self, action: Any, path: Path, progress: Progress, last: bool) -> None:
        self._begin(path, progress)
        with (folder := ResultFolder(path)).working():
            if row := attempt(action, self._jobs[path], folder, last):
                self._rows[path] = row
                progress.finish(row)


def attempt(action: Any, job: Job, folder: ResultFolder, last: bool) -> Row | None:
    """The job's row, if this action ends it: by failing, or by being the last."""
    try:
        action(job, folder)
    except JobError as error:
        row = store_row(folder, reason := str(error))
        if row.samples and reason != DISK_FULL:
            # A kernel that fails after many calls must not get through in several short runs.
            with contextlib.suppress(OSError):
                folder.journal.append({"failure": reason, "restart": reason != KILLED})
        return row
    return store_row(folder) if last else None


def store_row(folder: ResultFolder, error: str | None = None) -> Row:
    row = conclude(folder, error=error)
    with contextlib.suppress(OSError):  # on a full disk, the journal still gives the row
        write_json(folder.result, asdict(row), indent=1)
    return row


@contextlib.contextmanager
def locked(folders: Iterable[Path], out: Path) -> Iterator[None]:
    """Makes these folders, and keeps other commands out of them."""
    with contextlib.ExitStack() as stack:
        for path in folders:
            try:
                path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(path / ".lock", timeout=0))
            except filelock.Timeout:
                raise EvalkitError(
                    f"another command is working on {path}: wait for it, or choose another out"
                ) from None
            except OSError as error:
                raise EvalkitError(
                    f"out={out} cannot be written ({error.strerror}): choose another"
                ) from None
        yield
