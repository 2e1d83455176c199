"""Takes one result folder from its job to its row, on whichever machine a launcher picks."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalkit.errors import EvalkitError
from evalkit.job import Job
from evalkit.results.conclusion import is_finished, store_row
from evalkit.store.identity import code_hash
from evalkit.store.results import ResultFolder
from evalkit.sweep.progress import Progress
from evalkit.sweep.workers import Workers, run_action, start_workers
from evalkit.worker.device_slots import list_slots, take_slot

# A launcher's process may serve several jobs, and they share its worker, to save the start.
_kept = contextlib.ExitStack()
_workers: dict[str, Workers] = {}


@dataclass(frozen=True)
class LaunchedJob:
    folders: list[str]
    working_folder: str
    # Environment variables, as they were where the sweep began. None for one that was not set.
    variables: dict[str, str | None]
    code: str
    exclusive: bool
    keeps_worker: bool

    def __call__(self, config: Any) -> str | None:
        """Run the job, or return why it could not begin: it may have no folder to write that in."""
        folder = ResultFolder(Path(self.folders[config.folder]))
        try:
            slots = list_slots(job := self._read_runnable_job(folder), self.exclusive)
        except (EvalkitError, OSError) as error:
            print(problem := f"on {socket.gethostname()}: {error}", file=sys.stderr)
            return problem
        with self._in_sweep_environment(), folder.measuring_lock(), take_slot(slots) as device:
            if is_finished(folder):  # by a worker that had been given up for lost
                store_row(folder)
                return None
            try:
                run_action(_get_or_start_workers(device).measure, job, folder, last=True)
            finally:
                if device or not self.keeps_worker:  # the next job may need that GPU's memory
                    release_worker()
        return None

    def _read_runnable_job(self, folder: ResultFolder) -> Job:
        if not (folder.path / "job.json").is_file():
            raise EvalkitError(
                f"the worker cannot see {folder.path.parent}: put out= in a folder that it shares"
            )
        if code_hash() != self.code:
            raise EvalkitError("the worker has another version of evalkit: install the same one")
        job = folder.read_job()[2]
        for path in _needed_files(job):
            if not Path(path).exists():
                raise EvalkitError(
                    f"the worker cannot see {path}: put it in a folder that it shares "
                    "(for a Hub model, set HF_HOME)"
                )
        return job

    @contextlib.contextmanager
    def _in_sweep_environment(self) -> Iterator[None]:
        for name, value in self.variables.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        with contextlib.chdir(self.working_folder if Path(self.working_folder).is_dir() else "."):
            yield


def release_worker() -> None:
    _workers.clear()
    _kept.close()


def _get_or_start_workers(device: dict[str, str]) -> Workers:
    if not _workers:
        starting = start_workers(Progress(quiet=True), device, shares_baseline=True)
        _workers["kept"] = _kept.enter_context(starting)
    return _workers["kept"]


def _needed_files(job: Job) -> list[str]:
    targets = [job.task.source, job.metric, *(step.user_code or "" for step in job.steps)]
    paths = [target.rpartition(":")[0] for target in targets] + [job.data.source]
    paths += [model.folder for model in (*job.models, job.reference_model) if model]
    paths += [str(file) for step in job.steps for file in step.files]
    return [path for path in paths if path.startswith("/")]
