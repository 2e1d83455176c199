"""Approves a search's finalists in turn, on what it never saw, and saves the first that passes."""

import filecmp
import itertools
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from evalkit.approval.approving import PendingApproval, plan_checks
from evalkit.approval.checking import with_variant
from evalkit.approval.checklist import Checklist
from evalkit.approval.outputs import write_winners_record
from evalkit.approval.record import Approval, Check, read_record
from evalkit.config.overrides import Sweeps
from evalkit.config.variant_files import render_variant_file
from evalkit.errors import EvalkitError
from evalkit.files import replacing, write_text
from evalkit.gate.verdict import Verdict
from evalkit.job import Holdout, Job, Step, Variant
from evalkit.results.row import Row
from evalkit.search.menus import removing_files
from evalkit.search.race import FINALISTS
from evalkit.store.history import Attempts, find_searched
from evalkit.sweep.progress import Progress
from evalkit.worker.answers import Survey

# A winner's file, the path for its record, and the checks that name that file.
_Saved = tuple[Path, Path, list[Check]]


@dataclass(frozen=True)
class Winner:
    # Among the finalists.
    place: int
    file: Path
    record: Path
    approval: Approval
    # The row of the check that the search tuned on.
    timed: Row


@dataclass(frozen=True)
class Confirmation:
    checklist: Checklist
    # What the search tuned on, and what it found of that job's samples.
    job: Job
    survey: Survey
    out: Path
    # Says whether another finalist can be judged in the time that is left.
    has_time: Callable[[], bool]

    def run(
        self, finalists: list[Variant], command: str, progress: Progress
    ) -> tuple[list[Row], Winner | None]:
        """Judge the finalists, as one attempt, until one passes. Return all rows and the winner."""
        all_rows, number = list[Row](), None
        with removing_files(finalists):
            for place, finalist in enumerate(finalists):
                if place and not self.has_time():
                    progress.warn(
                        f"search.minutes is up: the same command goes on with {finalist.label}"
                    )
                    break
                steps = [*map(self._with_copied_calibration, finalist.parts)]
                pending = self._plan(steps, finalist.label)
                attempts = Attempts(pending.plan.jobs, self.out)
                result, rows = pending.measure_and_judge(attempts, command, progress, number)
                all_rows, number = all_rows + rows, result.record.checks[0].attempt
                if all(row.verdict is Verdict.APPROVED for row in rows):
                    timed = [row for row in rows if row.task != "suite"][self._tuned_index]
                    save = self._save_gguf if finalist.runtime else self._save_swaps
                    file, record, checks = save(steps, result.record, timed)
                    for check in checks:
                        self.checklist.project.remember(check.key)
                    write_winners_record(record, approval := replace(result.record, checks=checks))
                    return all_rows, Winner(place, file, record, approval, timed)
        return all_rows, None

    @property
    def _tuned_index(self) -> int:
        return [*self.checklist.keys].index(self.checklist.tuned)

    def _with_copied_calibration(self, step: Step) -> Step:
        """Return the step with a copy of its saved calibration, beside the winner's file."""
        declared = step.traits.calibration
        if not declared or (option := declared.file) not in step.file_hashes:
            return step
        copy = self.out.resolve() / f"{option}-{step.file_hashes[option][:8]}.safetensors"
        if not copy.exists():
            with Path(step.options[option]).open("rb") as source, replacing(copy) as target:
                shutil.copyfileobj(source, target)
        return step.with_files(**{option: str(copy)})

    def _plan_file(self, file: str) -> PendingApproval:
        named: Sweeps = {"variant": [[file]], "out": [str(self.out)]}
        keys = {name: sweeps | named for name, sweeps in self.checklist.keys.items()}
        return plan_checks(replace(self.checklist, keys=keys), lambda warning: None)

    def _plan(self, steps: list[Step], label: str) -> PendingApproval:
        """Plan the approval from a file, so that it judges what the winner's file will give."""
        with tempfile.NamedTemporaryFile(dir=self.out, prefix=".finalist-", suffix=".yaml") as file:
            Path(file.name).write_text(render_variant_file(steps, self.out), encoding="utf-8")
            pending = self._plan_file(file.name)
        jobs = [self._held_out(j, n == self._tuned_index) for n, j in enumerate(pending.plan.jobs)]
        jobs = [replace(job, variant=replace(job.variant, label=label)) for job in jobs]
        return replace(pending, plan=replace(pending.plan, jobs=jobs), finalists=FINALISTS)

    def _held_out(self, job: Job, is_tuned: bool) -> Job:
        """Return the job without the samples that the search has seen."""
        if is_tuned:
            # Tries, and searches with another seed or share, may have used more.
            earlier = sorted(find_searched(job, self.out).difference(self.survey["sample_hashes"]))
            draw = replace(self.job.draw, samples=self.survey["withheld"])
            most = self.survey["withheld"] if self.survey["is_cut"] else None
            holdout = Holdout(searched=earlier, most=most)
            job = replace(job, data=self.job.data, draw=draw, holdout=holdout)
        # Other windows of the same text may have other hashes.
        if is_tuned or (job.data.is_stream and job.data.source == self.job.data.source):
            share = self.job.holdout.search_share
            job = replace(job, holdout=replace(job.holdout, part="confirm", search_share=share))
        return job

    def _choose_names(
        self, suffix: str, is_same: Callable[[Path, Path], bool]
    ) -> tuple[Path, Path]:
        """Return the winner's file and record, numbered so as to replace no other winner's."""
        for number in itertools.count(1):
            ending = f"-{number}" if number > 1 else ""
            file, record = self.out / f"winner{ending}{suffix}", self.out / f"approval{ending}.json"
            if is_same(file, record) if file.exists() else not record.exists():
                break
        return file, record

    def _save_swaps(self, steps: list[Step], approval: Approval, row: Row) -> _Saved:
        policy, searched = approval.policy, self.survey["sample_hashes"]
        within = f"the checks of {policy.file!a}" if policy else self.job.criteria.budget
        comment = f"# Approved within {within}: {row.dtype} on {row.device}, "
        comment += f"batch_size={row.batch_size}, backend={self.job.backend}, result {row.id}.\n"

        def text(record: Path) -> str:
            return comment + render_variant_file(steps, self.out, record.name, searched)

        file, record = self._choose_names(".yaml", lambda f, r: f.read_bytes() == text(r).encode())
        write_text(file, text(record))
        return (
            file,
            record,
            [with_variant(c, file, self.checklist.project) for c in approval.checks],
        )

    def _save_gguf(self, steps: list[Step], approval: Approval, _row: Row) -> _Saved:
        """Give the judged file its name, and point the checks at it, as `approve` would have."""
        judged = Path(steps[0].options["path"])

        def is_same(file: Path, record: Path) -> bool:
            then = read_record(record)[0] if record.exists() else approval
            criteria = ([check.criteria for check in side.checks] for side in (then, approval))
            return next(criteria) == next(criteria) and filecmp.cmp(file, judged, shallow=False)

        file, record = self._choose_names(".gguf", is_same)
        if not file.exists():
            judged.replace(file)
        checks = []
        for check, named in zip(approval.checks, self._plan_file(str(file)).checks, strict=True):
            if sorted(check.kernel.values()) != sorted(named.kernel.values()):
                raise EvalkitError(f"{file} changed after it was judged: remove it, and run again")
            checks.append(
                replace(check, kernel=named.kernel, config=named.config, asked=named.asked)
            )
        return file, record, checks
