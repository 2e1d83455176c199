"""Runs jobs in the caller's process, for a model or a function that only it holds."""

import copy
import traceback
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from evalkit.errors import JobError, UsageError
from evalkit.guards.snapshots import CheatError
from evalkit.job import Job, Model, Step
from evalkit.masking import scrub
from evalkit.measure.job_runner import JobRunner
from evalkit.planning.checkpoints import resolve_model
from evalkit.store.model_files import fingerprint
from evalkit.store.results import ResultFolder
from evalkit.sweep.progress import Progress
from evalkit.worker.forecast import Forecast
from evalkit.worker.server import as_job_error


class InProcess:
    def __init__(self, model: Any, progress: Progress) -> None:
        self._model = None if model is None else copy.deepcopy(model)
        self._runner = JobRunner(progress.update, None, self._model)
        self._spoiled = ""

    def resolve(self, job: Job) -> Model:
        if self._model is None:
            return resolve_model(job)
        # Hooks and patches cannot be hashed, so its results are never taken for another run's.
        # Its scores still count in the history of the checkpoint that it came from.
        model = resolve_model(job, with_weights=False)
        return replace(model, fingerprint=f"{uuid.uuid4().hex}+{fingerprint(model, job.cache_dir)}")

    def try_variant(self, job: Job, folder: ResultFolder) -> None:
        """Do nothing, as trying it first would call the caller's function twice."""

    def forecast(self, job: Job, log: Path, is_thorough: bool, steps: list[Step]) -> Forecast:
        if wrong := self._runner.find_wrong_option(steps=steps):
            raise UsageError(wrong)
        return self._call_runner(self._runner.forecast, log, job=job, is_thorough=is_thorough)

    def measure(self, job: Job, folder: ResultFolder) -> None:
        self._call_runner(self._runner.measure, folder.log, path=folder.path)

    def _call_runner(self, action: Callable[..., Any], log: Path, **arguments: Any) -> Any:
        if self._spoiled:
            raise JobError(f"an earlier variant spoiled this process: {self._spoiled}")
        threads = torch.get_num_threads()
        try:
            return action(**arguments)
        except Exception as error:
            with log.open("a") as file:
                file.write(scrub(traceback.format_exc()))
            self._spoiled = str(error) if isinstance(error, CheatError) else ""
            raise as_job_error(error) from error
        finally:
            torch.set_num_threads(threads)


def checkpoint_of(model: Any) -> str:
    """Return the Hub id or folder from which a model object was loaded."""
    name = getattr(model, "name_or_path", "")
    if not name:
        raise UsageError(
            "model must be a Hub id, a folder, or a model from from_pretrained: "
            "its tokenizer is read from where it was loaded"
        )
    return str(name)
