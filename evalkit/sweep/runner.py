"""Runs a sweep's jobs, in turn or by a launcher. Each leaves a row, whatever happens to it."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from evalkit.files import digest
from evalkit.gate.verdict import Verdict
from evalkit.job import Job
from evalkit.report.conclusion import conclude, is_finished, read_row, share_among
from evalkit.report.row import Row
from evalkit.store.identity import baseline_id
from evalkit.store.journal import Measurements
from evalkit.store.results import ResultFolder, Share, choose_edition, locked
from evalkit.sweep.launching import Launcher
from evalkit.sweep.progress import Progress
from evalkit.sweep.workers import Action, Executor, attempt, start_workers, store_row


class Sweep:
    """Rows on one data set share the error rate, unless `share` says what each one gets."""

    def __init__(
        self, jobs: list[Job], out: Path, command: str, share: float | None = None
    ) -> None:
        self.out, self._command = out, command
        self.jobs = [choose_edition(job, out) for job in jobs]
        self._jobs = {ResultFolder.of(job, out).path: job for job in self.jobs}
        self._rows: dict[Path, Row] = {}
        rivals = defaultdict(list)
        for path, job in self._jobs.items():
            rivals[job.data.source, job.criteria].append(path)
        self._rivals = [paths for paths in rivals.values() if len(paths) > 1 and share is None]
        self._shares = dict.fromkeys(self._jobs, Share(share or 1.0))
        for paths in self._rivals:  # until all are in, each row gets the least that it could
            name = digest(sorted(path.name for path in paths))[:10]
            self._shares |= dict.fromkeys(paths, Share(1 / len(paths), name, len(paths)))

    def judge_again(self, share: float, paths: Iterable[Path] | None = None) -> None:
        """With that share of the error rate."""
        for path in paths or self._jobs:
            if share != self._shares[path].part and self._rows[path].verdict is not Verdict.ERROR:
                self._shares[path] = replace(self._shares[path], part=share)
                (folder := ResultFolder(path)).start(
                    self._jobs[path], self._command, self._shares[path]
                )
                self._rows[path] = store_row(folder)

    def run_by(self, launcher: Launcher | None, progress: Progress) -> None:
        if launcher is None:
            with start_workers(progress) as workers:
                return self.run(workers, progress)

        def ended(path: Path, error: str | None) -> None:
            folder = ResultFolder(path)
            self._rows[path] = store_row(folder, error) if error else read_row(folder)
            self._begin(path, progress)
            progress.finish(self._rows[path])

        with self._started(progress):
            while pending := self._pending():
                # Jobs that differ only in their criteria wait for the first one's measurements.
                firsts = {ResultFolder(path).stem: path for path in reversed(pending)}.values()
                jobs = {path: self._jobs[path] for path in pending if path in firsts}
                progress.say(f"Launching {len(jobs)}. Each has its log.txt under {self.out}.")
                launcher.launch(jobs, self.out, ended)

    def run(self, executor: Executor, progress: Progress) -> None:
        with self._started(progress):
            pending = self._pending()
            for _, group in itertools.groupby(pending, lambda path: baseline_id(self._jobs[path])):
                paths = list(group)
                # The first is about to be tried anyway.
                for path in paths[1:]:
                    self._attempt(executor.try_variant, path, progress, last=False)
                for path in paths:
                    if path not in self._rows:
                        ResultFolder(path).adopt_journal()  # of a budget earlier in this sweep
                        self._attempt(executor.measure, path, progress, last=True)

    def measurements(self) -> list[Measurements]:
        return [ResultFolder.of(job, self.out).journal.read() for job in self.jobs]

    def rows(self) -> list[Row]:
        """One for each job that has begun, an interrupted one included."""
        return [
            self._rows.get(path) or conclude(ResultFolder(path))
            for path in self._jobs
            if path in self._rows or ResultFolder(path).journal.path.exists()
        ]

    @contextlib.contextmanager
    def _started(self, progress: Progress) -> Iterator[None]:
        with locked(self._jobs, self.out):
            for path, job in self._jobs.items():
                (folder := ResultFolder(path)).start(job, self._command, self._shares[path])
                if folder.is_being_measured():
                    progress.say(f"An earlier command's worker still has {path}: waiting for it.")
            yield
            for paths in self._rivals:
                rows = {path: self._rows[path] for path in paths}
                self.judge_again(share_among(rows, len(paths)), paths)

    def _pending(self) -> list[Path]:
        """The jobs that have no row yet, and cannot get one from stored measurements."""
        for folder in (ResultFolder(path) for path in self._jobs if path not in self._rows):
            if not is_finished(folder):
                folder.adopt_journal()
            if is_finished(folder):
                self._rows[folder.path] = store_row(folder)
        return [path for path in self._jobs if path not in self._rows]

    def _begin(self, path: Path, progress: Progress) -> None:
        job, place = self._jobs[path], f"[{list(self._jobs).index(path) + 1}/{len(self._jobs)}]"
        progress.begin(f"{place} {job.variant.label}", job.data.samples)

    def _attempt(self, action: Action, path: Path, progress: Progress, last: bool) -> None:
        self._begin(path, progress)
        with (folder := ResultFolder(path)).working():
            if row := attempt(action, self._jobs[path], folder, last):
                self._rows[path] = row
                progress.finish(row)
