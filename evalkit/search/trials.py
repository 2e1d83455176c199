"""Asks a worker about candidates. Every answer is kept, so that a search can resume."""

import contextlib
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from evalkit.errors import Blame, EvalkitError, JobError
from evalkit.files import digest
from evalkit.job import Job, Step, Variant, refuse_edited
from evalkit.store.identity import measurement_id
from evalkit.store.journal import Journal
from evalkit.store.results import locked
from evalkit.sweep.progress import Progress
from evalkit.trials.turns import time_in_turns
from evalkit.usercode.dependencies import Dependencies
from evalkit.worker.answers import Survey
from evalkit.worker.client import Worker, scratch_folder
from evalkit.worker.protocol import Arguments, Proxy, encode

if TYPE_CHECKING:
    from evalkit.measure.trial_runner import TrialRunner

_SERVICE = "evalkit.measure.trial_runner:TrialRunner"
T = TypeVar("T")


class Trials:
    """Caches a worker's answers in a journal. Call the worker through `runner`."""

    def __init__(
        self, folder: Path, ask: Callable[[str, Any], Any], clock: Callable[[], float]
    ) -> None:
        self.folder, self._ask, self._clock = folder, ask, clock
        self._journal = Journal(folder / "trials.jsonl")
        is_fresh = functools.cache(lambda text: not Dependencies(**json.loads(text)).changed())
        self._entries = {
            entry["key"]: entry
            for entry in self._journal.entries()
            if is_fresh(json.dumps(entry["answer"].get("dependencies", {})))
        }
        self._charged: set[str] = set()
        self._calibrations: dict[str, Any] = {}
        # What the answers so far took when they were first measured.
        self.seconds = 0.0
        # A candidate's failure is an answer too, with the key `error`.
        self.runner = cast("TrialRunner", Proxy(self._answer))

    @property
    def count(self) -> int:
        return len(self._charged)

    def in_turns(self, sides: Sequence[Variant], ask: Callable[..., T]) -> Iterator[tuple[T, T]]:
        """Yield pair after pair of `ask(pair, steps=..., turn=...)`, measured back to back."""
        labels = [side.label for side in sides]
        return time_in_turns(
            lambda side, pair: ask(pair, steps=sides[side].steps, turn=[*labels, pair]),
            itertools.count(),
        )

    def calibrated(self, step: Step, survey: Survey, seconds: float = math.inf) -> Step:
        """Return the step with a saved calibration, on at most half of the search's samples.

        It takes fewer if the baseline would need more than `seconds` for them.
        """
        if not (step.calibration and (declared := step.traits.calibration)):
            return step
        share = min(0.5, seconds / (survey["batches"] * survey["batch_seconds"]))
        count = max(1, min(step.calibration, int(share * survey["pieces"])))
        name = digest(declared.save, count, declared.reads_options and step.options)[:8]
        path = self.folder.resolve() / f"calibration-{name}.safetensors"
        if name not in self._calibrations:
            self._calibrations[name] = self.runner.calibrate(
                steps=(step,), path=str(path), count=count
            )
        answer = self._calibrations[name]
        if "error" in answer:
            raise EvalkitError(
                f"{step.name} cannot calibrate: {answer['error']} (log: {self.folder / 'log.txt'})"
            )
        return step.with_files(**{declared.file: str(path)})

    def _answer(self, question: str, arguments: Arguments) -> Any:
        """Return the stored answer to this question, or else ask the worker and store one."""
        steps, details = arguments.get("steps", ()), json.loads(encode(arguments))
        key = digest(question, {name: v for name, v in details.items() if name != "deadline"})
        if key not in self._entries:
            refuse_edited(steps)
            start, lasting = self._clock(), True
            try:
                answer = self._ask(question, details)
            except JobError as error:
                if not steps:  # no candidate is to blame
                    raise EvalkitError(f"{error} (log: {self.folder / 'log.txt'})") from None
                # A failure does not say what the user's code read, so it cannot be known to hold.
                is_built_in = not any(step.user_code for step in steps)
                answer = {"error": str(error), "is_misfit": error.blame is Blame.MISFIT}
                lasting = is_built_in and error.blame in (Blame.VARIANT, Blame.MISFIT)
            entry = {"key": key, "question": question, "asked": details}
            self._entries[key] = entry | {"answer": answer, "seconds": self._clock() - start}
            if lasting:
                self._journal.append(self._entries[key])
        if key not in self._charged:
            self._charged.add(key)
            self.seconds += self._entries[key]["seconds"]
        return self._entries[key]["answer"]


@contextlib.contextmanager
def open_trials(job: Job, out: Path, progress: Progress) -> Iterator[Trials]:
    """Yield a job's trials, which are shared by searches that differ only in their criteria."""
    folder = out / f"trials-{measurement_id(job)}"
    with locked([folder], out), scratch_folder() as scratch:
        worker: Worker[TrialRunner] = Worker(_SERVICE, scratch, progress.update, job.model.device)

        def ask(question: str, details: Any) -> Any:
            runner = worker.remote(log := folder / "log.txt", job.timeout)
            try:
                runner.open(job=job)
            except JobError as error:
                raise EvalkitError(f"{error} (log: {log})") from None
            return runner.run_trial(method=question, arguments=details)

        try:
            yield Trials(folder, ask, progress.clock)
        finally:
            worker.stop()
