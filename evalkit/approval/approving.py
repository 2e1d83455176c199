"""Turns the keys of `approve` into jobs, and their results into a record."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evalkit.approval import pins
from evalkit.approval.checklist import Checklist, choose_checks, exactly_one
from evalkit.approval.combining import combine
from evalkit.approval.evidence import judge_evidence, pack_evidence
from evalkit.approval.outputs import withdraw_approval
from evalkit.approval.project import Project
from evalkit.approval.record import Approval, Asked, Check
from evalkit.approval.result import VerifyResult
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import Sweeps
from evalkit.config.policy import Policy
from evalkit.errors import EvalkitError, UsageError
from evalkit.gate.decision import METHOD_VERSION, decide
from evalkit.gate.sharing import share_of_attempt
from evalkit.gate.verdict import Verdict
from evalkit.job import Holdout, Job, keys_tagged, refuse_edited
from evalkit.masking import find_masks, mask
from evalkit.planning.plan import Plan, check_plan, compose_plan
from evalkit.planning.preflight import refuse_several_calibrations
from evalkit.planning.schedule import schedule_jobs
from evalkit.results.conclusion import read_row
from evalkit.results.findings import gather_notes
from evalkit.results.row import Row
from evalkit.store.calibrations import calibrated_on
from evalkit.store.history import Attempts, find_searched
from evalkit.store.identity import instruction_limits
from evalkit.store.journal import Measurements
from evalkit.store.results import ResultFolder
from evalkit.sweep.progress import Progress
from evalkit.sweep.runner import Sweep
from evalkit.tags import LOCAL, MACHINE
from evalkit.versions import current_versions, parts_used

_NOT_RECORDED = {"out", "hydra", *keys_tagged(LOCAL | MACHINE)}
_MACHINE_FACTS = (
    "device", "device_name", "threads", "cpu", "cpu_flags", "cuda", "versions", "float32_precision",
)  # fmt: skip


@dataclass(frozen=True)
class PendingApproval:
    """Holds all that is hashed before the run, so an edit during it leaves the record stale."""

    plan: Plan
    project: Project
    policy: Policy | None
    checks: list[Check]
    # If it is a search's finalist, how many of them share the attempt's error rate.
    finalists: int = 0

    def run(self, command: str, progress: Progress) -> tuple[VerifyResult, list[Row]]:
        """Measure the jobs, and judge them as one attempt."""
        return self.measure_and_judge(Attempts(self.plan.jobs, self.plan.out), command, progress)

    def next_share(self) -> float:
        """Return the share of the error rate that it will have as the next attempt."""
        attempts = Attempts(self.plan.jobs, self.plan.out)
        return self._share(attempts, attempts.next_number())

    def measure_and_judge(
        self, attempts: Attempts, command: str, progress: Progress, joins: int | None = None
    ) -> tuple[VerifyResult, list[Row]]:
        """Run the jobs and build their record, as a further part of attempt `joins` if given."""
        declared = self.plan.jobs[0].criteria.attempts
        share = self._share(attempts, joins or attempts.next_number())
        schedule = schedule_jobs(self.plan.jobs, self.plan.out)
        sweep = Sweep(schedule, command, share, has_briefing=not self.finalists)
        folders = [ResultFolder.of(job, self.plan.out) for job in sweep.jobs]
        with attempts.reserving(folders, joins):
            sweep.run_with_launcher(self.plan.launcher, progress)
        measured = sweep.measurements()
        failed = any(row.verdict in (Verdict.ERROR, Verdict.REJECTED) for row in sweep.rows())
        could_pass = not failed and all(map(_can_approve, sweep.jobs, measured))
        number = attempts.count(measured, could_pass, joins)
        if declared and number > declared:
            sweep.judge_again(share_of_attempt(number, None))
            raise EvalkitError(
                f"this is attempt {number} since the last approval on this data, and "
                f"attempts={declared}: approve on fresh data, or raise attempts"
            )
        sweep.judge_again(share := self._share(attempts, number))
        # A suite stops at its first failure, and its later checks have no result.
        ids_run, checks, rows = {row.id for row in sweep.rows()}, [], []
        for check, job, folder in zip(self.checks, sweep.jobs, folders, strict=True):
            if (row := read_row(folder)).id in ids_run:
                criteria = replace(check.criteria, suite=job.criteria.suite)
                check = replace(check, criteria=criteria, attempt=number, share=share)
                check = replace(check, rivals=attempts.rivals)
                checks.append(self._with_result(check, job, folder, row))
                rows.append(row)
        if all(row.verdict is Verdict.APPROVED for row in sweep.rows()):
            attempts.reset()
        for check in checks:
            self.project.remember(check.key)
        causes = {
            check.name: self.project.scrub(row.reason)
            for check, row in zip(checks, rows, strict=True)
            if check.evidence is None
        }
        label = self.project.scrub(sweep.jobs[0].variant.label)
        record = Approval(label, *combine(checks, self.policy), self.policy, checks)
        return VerifyResult(record, causes=causes), sweep.rows()

    def _share(self, attempts: Attempts, number: int) -> float:
        """Return the share of the error rate that the attempt of that number may spend."""
        if not self.finalists:
            return attempts.share(number)
        # A search is seldom run twice, so its first keeps nothing back for later ones.
        is_first = number == 1 and not self.plan.jobs[0].criteria.attempts
        return (1 / (1 + attempts.rivals) if is_first else attempts.share(number)) / self.finalists

    def _with_result(self, check: Check, job: Job, folder: ResultFolder, row: Row) -> Check:
        """Return the check with its run's setup and evidence, and the verdict that they give."""
        measured = folder.journal.read()
        machine = measured.setup.get("machine", {})
        facts = {key: value for key, value in machine.items() if key in _MACHINE_FACTS}
        if limits := instruction_limits(machine):
            facts["instruction_limits"] = limits
        guards = ["swap stop_loops"] if measured.stops_loops else []
        check = replace(
            check,
            machine=facts | {"dtype": row.dtype},
            dependencies=pins.pin_dependencies(measured.dependencies, job, self.project),
            signature=measured.setup.get("signature", []),
            model_class=measured.setup.get("model_class"),
            choices=measured.setup.get("choices", [{}])[-1],
            decoding=measured.setup.get("task", {}).get("decoding", {}),
            stop_loops=measured.stops_loops,
            versions=check.versions | current_versions(guards),
        )
        if row.verdict is Verdict.ERROR or not measured.samples:
            # An error's own text may quote the data.
            return replace(check, reason="the job failed: its result folder has the cause")
        evidence = pack_evidence(measured.evidence(), self.project.pack(row.metric))
        verdict, reason, figures = judge_evidence(evidence, check.criteria, check.share)
        decision = decide(measured.evidence(), job.criteria, check.share)
        notes = gather_notes(job, measured, decision, public=True)
        figures |= {
            "runaways": row.details["runaways"],
            "failed_attempts": len(measured.failures),
            "skipped_rows": job.draw.skipped,
            "model_labelled": row.model_labelled,
            "reference_model": self.project.scrub(job.data.reference)
            if row.model_labelled
            else None,
            "warnings": [*map(self.project.scrub, notes)],
        }
        return replace(check, verdict=verdict, reason=reason, figures=figures, evidence=evidence)


def plan_approval(
    loader: ConfigLoader,
    given: Sweeps,
    config_name: str | None,
    warn: Callable[[str], None],
    on_out: Callable[[Path], None] = withdraw_approval,
) -> PendingApproval:
    """Plan what the keys of `approve` ask for, and set aside any earlier approval in its `out`."""
    checklist = choose_checks(loader, given, config_name, on_out)
    demanded, followed = checklist.project.find_policy(), checklist.policy
    if demanded and (not followed or checklist.project.relative(demanded) != followed.file):
        warn(f"this is not the project's {demanded.name}, which verify, export and apply demand")
    return plan_checks(checklist, warn, on_out)


def plan_checks(
    checklist: Checklist,
    warn: Callable[[str], None],
    on_out: Callable[[Path], None] = lambda out: None,
) -> PendingApproval:
    """Compose and pin a job for each check. `on_out` gets the output folder once it is known."""
    loader, config_name, project = checklist.loader, checklist.config_name, checklist.project
    keys, specs, suite = checklist.keys, checklist.specs, checklist.suite
    plans = [compose_plan(loader, dict(sweeps), config_name) for sweeps in keys.values()]
    on_out(plans[0].out)
    composed = [exactly_one("variant and one value for each key", plan.jobs) for plan in plans]
    if any(
        job.variant.parts != composed[0].variant.parts
        or _checkpoint_name_and_revision(job) != _checkpoint_name_and_revision(composed[0])
        for job in composed
    ):
        raise UsageError("the policy's checks have different variants: name one, for all")
    for spec, job in zip(specs.values(), composed, strict=False):
        spec.refuse_changed_job(job)
    if len({job.criteria.attempts for job in composed}) > 1:
        raise UsageError("the policy's checks differ in attempts: set it once, for all")
    joined = list(map(suite.join, composed, keys)) if suite else composed
    plan = check_plan(replace(plans[0], jobs=joined), loader, warn)
    refuse_several_calibrations(plan.jobs)
    plan = replace(plan, jobs=[_hold_out_searched(job, plan.out, bool(specs)) for job in plan.jobs])
    for spec, job in zip(specs.values(), plan.jobs, strict=False):
        spec.refuse_extra_calibration(job, job.draw.samples)
    config_dir = project.relative(loader.user_folder) if loader.user_folder else None
    checks = []
    for (name, sweeps), as_typed, job in zip(keys.items(), composed, plan.jobs, strict=True):
        recorded = [key for key in sweeps if re.split(r"[./]", key)[0] not in _NOT_RECORDED]
        typed = {key: _mask_as_in_job(key, sweeps[key][0], as_typed) for key in recorded}
        where = project.relative(Path.cwd())
        asked = Asked(where, config_dir, config_name, project.pack(typed, typed=True))
        checks.append(_pin_check(name, asked, as_typed, job, project))
    return PendingApproval(plan, project, checklist.policy, checks)


def _checkpoint_name_and_revision(job: Job) -> Any:
    return (other := job.variant.checkpoint) and (other.name, other.revision)


def _can_approve(job: Job, measured: Measurements) -> bool:
    """Tell whether the data, the metric and the budget could approve any variant at all."""
    exact = decide(measured.evidence(), job.criteria).exact_verdict
    return exact is not Verdict.INCONCLUSIVE or measured.newly_stopped > 0


def _hold_out_searched(job: Job, out: Path, has_policy: bool) -> Job:
    """Hold out the samples that a search used, as they would flatter what it found."""
    cached, claimed = find_searched(job, out, only_cached=True), find_searched(job, out)
    claimed |= calibrated_on(job.variant)
    for provenance in job.variant.provenances:
        claimed |= set(provenance.searched)
    # A file in the project, such as a variant's, must not pick what a policy's test leaves out.
    left_out, refused = (cached, claimed - cached) if has_policy else (cached | claimed, set())
    return replace(job, holdout=Holdout(searched=sorted(left_out), refused=sorted(refused)))


def _mask_as_in_job(key: str, value: Any, job: Job) -> Any:
    """Mask a typed value's secrets as they were in the job, so that it composes to that job."""
    job_text = repr(job)
    forms = (mask(value, name) for name in (key, key.rpartition(".")[2], ""))
    return next((form for form in forms if all(m in job_text for m in find_masks(form))), value)


def _pin_check(name: str, asked: Asked, as_typed: Job, job: Job, project: Project) -> Check:
    """Return a check with no result yet, which holds the hashes of all that the job rests on."""
    weights = [pins.pin_weights(model, job.cache_dir, project) for model in job.models]
    check = Check(
        name=name or f"{job.task.name}: {weights[0].name}",
        verdict=Verdict.ERROR,
        reason="",
        figures={},
        criteria=as_typed.criteria,
        method_version=METHOD_VERSION,
        machine={},
        kernel=pins.pin_kernel(job.variant, project),
        other_code=pins.pin_other_code(job, project),
        weights=weights,
        data=pins.pin_data(job, project),
        asked=asked,
        config=(config := pins.pin_config(as_typed, project)),
        evidence=None,
        versions=current_versions(parts_used(config, job.metric)),
    )
    refuse_edited(job.steps)
    return check
