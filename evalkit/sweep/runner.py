"""Runs a sweep's jobs, in turn or by a launcher. Each leaves a row, whatever happens to it."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from evalkit.files import digest
from evalkit.gate.verdict import Verdict
from evalkit.job import Job
from evalkit.planning.launchers import Launcher
from evalkit.planning.schedule import Schedule
from evalkit.results.conclusion import conclude, is_finished, read_row, share_among, store_row
from evalkit.results.row import Row
from evalkit.results.suites import with_decisions
from evalkit.store.history import Runs
from evalkit.store.identity import baseline_id, result_id
from evalkit.store.journal import Measurements
from evalkit.store.results import ResultFolder, Share, locked
from evalkit.sweep.forecast import ForecastError, brief
from evalkit.sweep.launching import launch
from evalkit.sweep.progress import Progress
from evalkit.sweep.workers import Action, Executor, run_action, start_workers
from evalkit.text import count_of


class Sweep:
    """Runs a schedule's jobs. Their rows share the error rate, unless `share` gives each its part.

    The variants of a suite share it too, and its jobs come check by check. Without a `share` it is
    a `run`, whose rows are noted for a later approval to allow for.
    """

    def __init__(
        self,
        schedule: Schedule,
        command: str,
        share: float | None = None,
        has_briefing: bool = True,
    ) -> None:
        self._has_briefing = has_briefing
        self.jobs, self.out, self._command = schedule.jobs, schedule.out, command
        self._history = Runs(self.jobs, self.out) if share is None else None
        if any(job.suite_run for job in self.jobs):
            share = share or first_share(self.jobs)
        self._jobs = {ResultFolder.of(job, self.out).path: job for job in self.jobs}
        self._rows: dict[Path, Row] = {}
        self._is_shared = share is None and len(self._jobs) > 1
        first = Share(share or 1.0)
        if self._is_shared:  # until all are in, each row gets the least that it could
            name = digest(sorted(path.name for path in self._jobs))[:10]
            first = Share(1 / len(self._jobs), name, len(self._jobs))
        self._shares = dict.fromkeys(self._jobs, first)

    def judge_again(self, share: float) -> None:
        """Judge every row that has a verdict again, with that share of the error rate."""
        for path, job in self._jobs.items():
            has_verdict = path in self._rows and self._rows[path].verdict is not Verdict.ERROR
            if share != self._shares[path].part and has_verdict:
                self._shares[path] = replace(self._shares[path], part=share)
                folder = ResultFolder(path)
                folder.start(job, self._command, self._shares[path])
                self._rows[path] = store_row(folder)

    def run_with_launcher(self, launcher: Launcher | None, progress: Progress) -> None:
        if launcher is None:
            with start_workers(progress) as workers:
                return self.run(workers, progress)

        def ended(path: Path, error: str | None) -> None:
            folder = ResultFolder(path)
            self._keep_row(path, store_row(folder, error) if error else read_row(folder))
            self._announce(path, progress)
            progress.finish(self._rows[path])

        with self._started(progress):
            self._brief(self._settle_and_list_pending(), None, progress)
            while pending := self._settle_and_list_pending():
                # Jobs that differ only in their criteria wait for the first one's measurements.
                firsts = {ResultFolder(path).stem: path for path in reversed(pending)}.values()
                jobs = {path: self._jobs[path] for path in pending if path in firsts}
                progress.say(f"Launching {len(jobs)}. Each has its log.txt under {self.out}.")
                launch(launcher, jobs, self.out, ended)

    def run(self, executor: Executor, progress: Progress) -> None:
        with self._started(progress):
            pending = self._settle_and_list_pending()
            self._brief(pending, executor, progress)
            for _, group in itertools.groupby(pending, lambda path: baseline_id(self._jobs[path])):
                paths = list(group)
                if not self._jobs[paths[0]].suite_run:
                    for path in paths[1:]:  # the first is about to be tried anyway
                        self._run_action(executor.try_variant, path, progress, last=False)
                for path in paths:
                    if path not in self._rows and not self._suite_stopped_early(path):
                        ResultFolder(path).adopt_journal()  # of a budget earlier in this sweep
                        self._run_action(executor.measure, path, progress, last=True)

    def measurements(self) -> list[Measurements]:
        return [ResultFolder.of(job, self.out).journal.read() for job in self.jobs]

    def rows(self) -> list[Row]:
        """Return a row for each job that has begun, even if interrupted, and for each suite."""
        return with_decisions(
            {
                path: self._rows.get(path) or conclude(ResultFolder(path))
                for path, job in self._jobs.items()
                if path in self._rows
                or ResultFolder(path).journal.path.exists()
                or (job.suite_run and (path / "job.json").exists())
            }
        )

    @contextlib.contextmanager
    def _started(self, progress: Progress) -> Iterator[None]:
        """Lock and start the jobs' folders, and on exit share the error rate among the rows."""
        with locked(self._jobs, self.out):
            for path, job in self._jobs.items():
                (folder := ResultFolder(path)).start(job, self._command, self._shares[path])
                if folder.is_being_measured():
                    progress.say(f"An earlier command's worker still has {path}: waiting for it.")
            try:
                yield
            except KeyboardInterrupt:
                for path in self._jobs.keys() - self._rows.keys():  # the table shows these too
                    self._add_to_history(path, conclude(ResultFolder(path)))
                raise
            if self._is_shared:
                self.judge_again(share_among(self._rows, len(self._jobs)))

    def _keep_row(self, path: Path, row: Row) -> None:
        self._rows[path] = row
        self._add_to_history(path, row)

    def _add_to_history(self, path: Path, row: Row) -> None:
        if self._history and row.verdict is not Verdict.ERROR:
            measured = ResultFolder(path).journal.read()
            self._history.note(self._jobs[path], measured, row.verdict, row.loss_low)

    def _settle_and_list_pending(self) -> list[Path]:
        """Give a row to each job that stored measurements settle, and return the other jobs."""
        for folder in (ResultFolder(path) for path in self._jobs if path not in self._rows):
            if not is_finished(folder):
                folder.adopt_journal()
            if is_finished(folder):
                self._keep_row(folder.path, store_row(folder))
        return [path for path in self._jobs if path not in self._rows]

    def _suite_stopped_early(self, path: Path) -> bool:
        job, failures = self._jobs[path], (Verdict.REJECTED, Verdict.ERROR)
        failed = (
            self._jobs[p].suite_run for p, row in self._rows.items() if row.verdict in failures
        )
        return job.criteria.early_stop == "both" and job.suite_run in set(failed) - {None}

    def _brief(self, paths: list[Path], executor: Executor | None, progress: Progress) -> None:
        """Say what is to come. A mistake in any check of a suite shows now, before one runs."""
        paths = [path for path in paths if not self._suite_stopped_early(path)]
        if not (paths and self._has_briefing):
            return
        jobs = [self._jobs[path] for path in paths]
        stored = sum(len(ResultFolder(path).journal.read().samples) for path in paths)
        duration = f"It goes on after {count_of(stored, 'stored sample')}." if stored else ""
        try:
            share = self._shares[paths[0]].part
            brief(jobs, share, executor, progress, duration=duration).say(progress)
        except ForecastError:
            if jobs[0].suite_run:  # any other job is about to fail too, and to leave its row
                raise

    def _announce(self, path: Path, progress: Progress) -> None:
        job, place = self._jobs[path], f"[{list(self._jobs).index(path) + 1}/{len(self._jobs)}]"
        check = f"{job.criteria.suite.check}, " if job.criteria.suite else ""
        progress.begin(f"{place} {check}{job.variant.label}", job.draw.samples)

    def _run_action(self, action: Action, path: Path, progress: Progress, last: bool) -> None:
        self._announce(path, progress)
        with (folder := ResultFolder(path)).measuring_lock():
            if row := run_action(action, self._jobs[path], folder, last):
                self._keep_row(path, row)
                progress.finish(row)


def first_share(jobs: list[Job]) -> float:
    """Return the share of the error rate that each row or suite of a `run` has to begin with."""
    return 1 / len({job.suite_run or result_id(job) for job in jobs})
