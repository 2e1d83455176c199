"""From the keys of `approve` to its jobs, and from their results to a record."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from evalkit.approval import pins
from evalkit.approval.combining import combine
from evalkit.approval.evidence import derive, pack_evidence
from evalkit.approval.policy import Policy, Terms, read_policy
from evalkit.approval.project import Project
from evalkit.approval.record import Approval, Asked, Check
from evalkit.config.library import Library
from evalkit.config.overrides import Sweeps
from evalkit.data.columns import describe_unused
from evalkit.errors import UsageError
from evalkit.gate.accuracy import TOO_WIDE
from evalkit.gate.decision import METHOD_VERSION
from evalkit.gate.verdict import Verdict
from evalkit.job import Job, refuse_edited
from evalkit.report.conclusion import read_row
from evalkit.report.findings import describe_scoring
from evalkit.report.row import Row
from evalkit.store.results import ResultFolder
from evalkit.sweep.planning import Plan, check_plan, compose_plan
from evalkit.versions import current_versions, parts_used

T = TypeVar("T")
_NOT_RECORDED = ("out", "cache_dir", "timeout", "hydra")
_MACHINE_FACTS = (
    "device", "device_name", "threads", "cpu", "cpu_flags", "cuda", "versions", "float32_precision",
)  # fmt: skip


@dataclass(frozen=True)
class Draft:
    """All that is hashed before the run, so that an edit during it leaves the record stale."""

    plan: Plan
    project: Project
    policy: Policy | None
    checks: list[Check]

    def complete(self, jobs: list[Job]) -> tuple[Approval, dict[str, str]]:
        """The record of those jobs, and by each failed check's name, the cause."""
        folders = [ResultFolder.of(job, self.plan.out) for job in jobs]
        rows = [read_row(folder) for folder in folders]
        checks = list(map(self._with_result, self.checks, jobs, folders, rows))
        for check in checks:
            self.project.remember(check.key)
        causes = {
            check.name: self.project.scrub(row.reason)
            for check, row in zip(checks, rows, strict=True)
            if check.evidence is None
        }
        label = self.project.scrub(jobs[0].variant.label)
        return Approval(label, *combine(checks, self.policy), self.policy, checks), causes

    def _with_result(self, check: Check, job: Job, folder: ResultFolder, row: Row) -> Check:
        measured = folder.journal.read()
        machine = measured.setup.get("machine", {})
        facts = {key: machine[key] for key in _MACHINE_FACTS if key in machine}
        check = replace(
            check,
            machine=facts | {"dtype": row.dtype},
            dependencies=pins.pin_dependencies(measured.dependencies, job, self.project),
        )
        if row.verdict is Verdict.ERROR or not measured.samples:
            # An error's own text may quote the data.
            return replace(check, reason="the job failed: its result folder has the cause")
        evidence = pack_evidence(measured.evidence(), self.project.pack(row.metric))
        verdict, reason, figures = derive(evidence, check.criteria)
        figures |= {"runaways": row.details["runaways"], "failed_attempts": len(measured.failures)}
        too_wide = TOO_WIDE.format(job.criteria.budget)  # the row's other notes may quote the data
        doubts = describe_unused(job.data) + [note for note in row.notes if note == too_wide]
        doubts += describe_scoring(measured)
        figures |= {"warnings": doubts} if doubts else {}
        return replace(check, verdict=verdict, reason=reason, figures=figures, evidence=evidence)


def draft_approval(
    library: Library, given: Sweeps, config_name: str | None, warn: Callable[[str], None]
) -> Draft:
    project, policy, keys = Project.here(), None, {"": given}
    terms: dict[str, Terms] = {}
    written = (
        library.config(config_name or "config") if config_name or library.has_own_config else {}
    )
    if "out" not in given and written.get("out"):
        withdraw_approval(Path(str(written["out"])))
    if file := _only("policy", given.pop("policy", [None])) or written.get("policy"):
        policy, terms = read_policy(Path(str(file)).expanduser())
        policy = replace(policy, file=project.relative(policy.file))
        first = next(iter(terms.values()))
        for out in filter(None, first.keys.get("out", [])):
            withdraw_approval(Path(out))
        library = library if library.user_folder else Library(first.config_dir)
        keys = {name: own.with_command_line(given) for name, own in terms.items()}
    plans = [compose_plan(library, dict(sweeps), config_name) for sweeps in keys.values()]
    withdraw_approval(plans[0].out)
    composed = [_only("variant and one value for each key", plan.jobs) for plan in plans]
    if any(job.variant.steps != composed[0].variant.steps for job in composed):
        raise UsageError("the policy's checks have different variants: name one, for all")
    for own, job in zip(terms.values(), composed, strict=False):
        own.refuse_other_test(job)
    plan = check_plan(replace(plans[0], jobs=composed), library, warn)
    for own, job in zip(terms.values(), plan.jobs, strict=False):
        own.refuse_smaller_test(job, job.data.samples)
    config_dir = project.relative(library.user_folder) if library.user_folder else None
    checks = []
    for (name, sweeps), plain, job in zip(keys.items(), composed, plan.jobs, strict=True):
        typed = {k: values[0] for k, values in sweeps.items() if not k.startswith(_NOT_RECORDED)}
        where = project.relative(Path.cwd())
        asked = Asked(where, config_dir, config_name, project.pack(typed, typed=True))
        checks.append(_pin(name, asked, plain, job, project))
    return Draft(plan, project, policy, checks)


def withdraw_approval(out: Path) -> None:
    """If this command fails, a CI server must not find an earlier pass. The record is set aside."""
    out = out.expanduser()
    for name in ("summary.md", "junit.xml"):
        (out / name).unlink(missing_ok=True)
    if (record := out / "approval.json").is_file():
        record.replace(out / "approval.json.previous")


def _pin(name: str, asked: Asked, plain: Job, job: Job, project: Project) -> Check:
    weights = [pins.pin_weights(model, job.cache_dir, project) for model in pins.models_of(job)]
    check = Check(
        name=name or f"{job.task.name}: {weights[0].name}",
        verdict=Verdict.ERROR,
        reason="",
        figures={},
        criteria=plain.criteria,
        method_version=METHOD_VERSION,
        machine={},
        kernel=pins.pin_kernel(job.variant, project),
        other_code=pins.pin_other_code(job, project),
        weights=weights,
        data=pins.pin_data(job, project),
        asked=asked,
        config=(config := pins.pin_config(plain, project)),
        evidence=None,
        versions=current_versions(parts_used(config, job.metric)),
    )
    refuse_edited(job.steps)
    return check


def _only(what: str, values: list[T]) -> T:
    if len(values) != 1:
        raise UsageError(f"approve takes exactly one {what}: compare several by `evalkit run`")
    return values[0]
