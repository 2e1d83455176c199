"""Approves a search's finalists in turn, on what it never saw, and saves the first that passes."""

import itertools
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from evalkit.approval.approving import PendingApproval, plan_checks
from evalkit.approval.checking import with_variant
from evalkit.approval.checklist import Checklist
from evalkit.approval.outputs import write_winners_record
from evalkit.approval.record import Approval
from evalkit.config.overrides import Sweeps
from evalkit.config.variant_files import render_variant_file
from evalkit.files import write_text
from evalkit.gate.verdict import Verdict
from evalkit.job import Holdout, Job, Step, Variant
from evalkit.results.row import Row
from evalkit.search.race import FINALISTS
from evalkit.store.history import Attempts, find_searched
from evalkit.sweep.progress import Progress
from evalkit.worker.answers import Survey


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

    def run(
        self, finalists: list[Variant], command: str, progress: Progress
    ) -> tuple[list[Row], Winner | None]:
        """Judge the finalists, as one attempt, until one passes. Return all rows and the winner."""
        all_rows, number = list[Row](), None
        for place, finalist in enumerate(finalists):
            steps = [*map(self._with_copied_calibration, finalist.steps)]
            pending = self._plan(steps, finalist.label)
            attempts = Attempts(pending.plan.jobs, self.out)
            result, rows = pending.measure_and_judge(attempts, command, progress, number)
            all_rows, number = all_rows + rows, result.record.checks[0].attempt
            if all(row.verdict is Verdict.APPROVED for row in rows):
                timed = [row for row in rows if row.task != "suite"][self._tuned_index]
                return all_rows, self._save_winner(place, steps, result.record, timed)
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
            shutil.copyfile(step.options[option], copy)
        return step.with_files(**{option: str(copy)})

    def _plan(self, steps: list[Step], label: str) -> PendingApproval:
        """Plan the approval from a file, so that it judges what the winner's file will give."""
        with tempfile.NamedTemporaryFile(dir=self.out, prefix=".finalist-", suffix=".yaml") as file:
            Path(file.name).write_text(render_variant_file(steps, self.out), encoding="utf-8")
            named: Sweeps = {"variant": [[file.name]], "out": [str(self.out)]}
            keys = {name: sweeps | named for name, sweeps in self.checklist.keys.items()}
            pending = plan_checks(replace(self.checklist, keys=keys), lambda warning: None)
        jobs = [self._held_out(j, n == self._tuned_index) for n, j in enumerate(pending.plan.jobs)]
        jobs = [replace(job, variant=replace(job.variant, label=label)) for job in jobs]
        return replace(pending, plan=replace(pending.plan, jobs=jobs), finalists=FINALISTS)

    def _held_out(self, job: Job, is_tuned: bool) -> Job:
        """Return the job without the samples that the search has seen."""
        if is_tuned:
            # Tries, and searches with another seed or share, may have used more.
            earlier = sorted(find_searched(job, self.out).difference(self.survey["sample_hashes"]))
            draw = replace(self.job.draw, samples=self.survey["withheld"])
            job = replace(job, data=self.job.data, draw=draw, holdout=Holdout(searched=earlier))
        # Other windows of the same text may have other hashes.
        if is_tuned or (job.data.is_stream and job.data.source == self.job.data.source):
            share = self.job.holdout.search_share
            job = replace(job, holdout=replace(job.holdout, part="confirm", search_share=share))
        return job

    def _save_winner(self, place: int, steps: list[Step], approval: Approval, row: Row) -> Winner:
        """Write the winner's file and record, numbered so as to replace no other winner's."""
        policy, project = approval.policy, self.checklist.project
        within = f"the checks of {policy.file!a}" if policy else self.job.criteria.budget
        comment = f"# Approved within {within}: {row.dtype} on {row.device}, "
        comment += f"batch_size={row.batch_size}, backend={self.job.backend}, result {row.id}.\n"
        for number in itertools.count(1):
            ending = f"-{number}" if number > 1 else ""
            file, record = self.out / f"winner{ending}.yaml", self.out / f"approval{ending}.json"
            searched = self.survey["sample_hashes"]
            text = comment + render_variant_file(steps, self.out, record.name, searched)
            may_write = file.read_bytes() == text.encode() if file.exists() else not record.exists()
            if may_write:
                break
        write_text(file, text)
        checks = [with_variant(check, file, project) for check in approval.checks]
        approval = replace(approval, checks=checks)
        for check in checks:
            project.remember(check.key)
        write_winners_record(record, approval)
        return Winner(place, file, record, approval, row)
