"""Asks a worker about candidates. Every answer is kept, so that a search can resume."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from evalkit.errors import Blame, EvalkitError, JobError
from evalkit.files import digest
from evalkit.job import Job, Step, Variant, refuse_edited
from evalkit.measure.events import WAITING_SECONDS
from evalkit.store.identity import measurement_id
from evalkit.store.journal import Journal
from evalkit.store.results import locked
from evalkit.sweep.progress import Progress
from evalkit.sweep.supervisor import Worker, scratch_folder
from evalkit.usercode.dependencies import Dependencies

_SERVICE = "evalkit.measure.trials:TrialRunner"


class Trials:
    def __init__(
        self, folder: Path, ask: Callable[[str, Any], Any], clock: Callable[[], float]
    ) -> None:
        self.folder, self._ask, self._clock = folder, ask, clock
        self._journal = Journal(folder / "trials.jsonl")
        holds = functools.cache(lambda text: not Dependencies(**json.loads(text)).changed())
        self._known = {
            entry["key"]: entry
            for entry in self._journal.entries()
            if holds(json.dumps(entry["answer"].get("dependencies", {})))
        }
        self._charged: set[str] = set()
        # What the answers so far took when they were first measured.
        self.seconds = 0.0

    @property
    def count(self) -> int:
        return len(self._charged)

    def ask(self, question: str, steps: Sequence[Step] | None = None, **details: Any) -> Any:
        """Returns one of measure/answers.py. A failure is an answer too, with the key `error`."""
        details |= {} if steps is None else {"steps": [asdict(step) for step in steps]}
        key = digest(question, {name: v for name, v in details.items() if name != "deadline"})
        if key not in self._known:
            refuse_edited(steps or ())
            start, lasting = self._clock(), True
            try:
                answer = self._ask(question, details)
            except JobError as error:
                if not steps:  # no candidate is to blame
                    raise EvalkitError(f"{error} (log: {self.folder / 'log.txt'})") from None
                # A failure does not say what the user's code read, so it cannot be known to hold.
                is_ours = not any(step.user_code for step in steps)
                answer = {"error": str(error), "is_misfit": error.blame is Blame.MISFIT}
                lasting = is_ours and error.blame in (Blame.VARIANT, Blame.MISFIT)
            entry = {"key": key, "question": question, "asked": details}
            self._known[key] = entry | {"answer": answer, "seconds": self._clock() - start}
            if lasting:
                self._journal.append(self._known[key])
        if key not in self._charged:
            self._charged.add(key)
            self.seconds += self._known[key]["seconds"]
        return self._known[key]["answer"]

    def in_turn(self, question: str, sides: Sequence[Variant], number: int, **details: Any) -> Any:
        """Each side's answer, measured back to back. `number` says which of them goes first."""
        turn, order = [*(side.label for side in sides), number], -1 if number % 2 else 1
        return [self.ask(question, s.steps, turn=turn, **details) for s in sides[::order]][::order]


@contextlib.contextmanager
def open_trials(job: Job, out: Path, progress: Progress) -> Iterator[Trials]:
    """Searches that differ only in their criteria share their trials."""
    folder = out / f"trials-{measurement_id(job)}"
    with locked([folder], out), scratch_folder() as scratch:
        waited = 0.0

        def report(**event: Any) -> None:
            nonlocal waited  # for another run's device, which is not the search's time
            waited += WAITING_SECONDS * ("waiting_for" in event)
            progress.update(**event)

        worker = Worker(_SERVICE, scratch, report, triton_device=job.model.device)

        def ask(question: str, details: Any) -> Any:
            log = folder / "log.txt"
            try:
                worker.ask("open", log, job.timeout, job=asdict(job))
            except JobError as error:
                raise EvalkitError(f"{error} (log: {log})") from None
            return worker.ask("ask", log, job.timeout, question=question, details=details)

        try:
            yield Trials(folder, ask, lambda: time.monotonic() - waited)
        finally:
            worker.stop()
