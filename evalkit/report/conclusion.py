"""A result folder to its row, from stored counts and timings alone."""

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pydantic

from evalkit.data.columns import describe_unused
from evalkit.errors import EvalkitError
from evalkit.files import read_json
from evalkit.gate.budget import parse_budget
from evalkit.gate.decision import Criteria, decide, is_settled
from evalkit.gate.metrics import HARNESS, find_metric
from evalkit.gate.sharing import share_of_sweep
from evalkit.gate.verdict import Verdict
from evalkit.job import Job
from evalkit.report.findings import gather_details, gather_notes
from evalkit.report.row import Row
from evalkit.store.results import ResultFolder

_ROW = pydantic.TypeAdapter(Row)


def is_finished(folder: ResultFolder) -> bool:
    job, measured = folder.read_job()[2], folder.journal.read()
    share = folder.read_share().part
    try:
        return bool(measured.samples) and is_settled(measured.evidence(), job.criteria, share)
    except EvalkitError:  # measured, but not to be judged this way: the row says why
        return True


def read_row(folder: ResultFolder, budget: str | None = None) -> Row:
    """The row that the run stored, or with `budget`, the same measurements judged again."""
    if not folder.result.exists():
        return conclude(folder, budget=budget)
    try:
        row = _ROW.validate_python(read_json(folder.result))
    except pydantic.ValidationError:
        raise EvalkitError(f"{folder.result} is damaged: remove it, and report again") from None
    if budget is None:
        return _with_throughput(row)
    return conclude(folder, budget=budget, error=row.details.get("failure"))


def conclude(
    folder: ResultFolder,
    budget: str | None = None,
    error: str | None = None,
    share: float | None = None,
) -> Row:
    result_id, command, job = folder.read_job()
    criteria = job.criteria.with_budget(budget)
    row = _blank_row(result_id, job, criteria)
    measured = folder.journal.read()
    row = replace(row, samples=len(measured.samples), details=row.details | {"command": command})
    if measured.setup:
        machine = row.details["machine"] = measured.setup["machine"]
        row = replace(
            row,
            device=machine["device"],
            dtype=measured.setup["dtype"],
            threads=machine["threads"],
            samples_planned=measured.setup["samples"],
            workload=measured.workload,
        )
    if error is not None:
        notes = [f"log: {folder.log}"] if folder.log.exists() else []
        return replace(row, reason=error, notes=notes, details=row.details | {"failure": error})
    resume = _resume_hint(command, budget, "to start again" if job.servers else "to resume")
    if not measured.samples:
        unsettled = {"verdict": Verdict.INCONCLUSIVE, "accuracy_verdict": Verdict.INCONCLUSIVE}
        return replace(row, reason="the run has not measured it yet", notes=resume, **unsettled)  # type: ignore[arg-type]
    evidence = measured.evidence()
    if job.data.columns_unused:
        evidence = replace(evidence, doubt=describe_unused(job.data))
    share = share or folder.read_share().part
    try:
        decision = decide(evidence, criteria, share)
    except EvalkitError as problem:
        return replace(row, reason=str(problem))
    notes = gather_notes(job, measured, decision)
    row = replace(
        row,
        **decision.figures(),
        verdict=decision.verdict,
        reason=decision.reason,
        notes=notes + ([] if is_settled(evidence, criteria, share) else resume),
        details=row.details | gather_details(job, measured),
    )
    return _with_throughput(row)


def _with_throughput(row: Row) -> Row:
    """From its details, which a result of format 1 has too."""
    if row.speedup is None or not (rates := row.details.get("throughput")):
        return row
    figures = {"throughput": rates["variant"], "baseline_throughput": rates["baseline"]}
    return replace(row, **figures, throughput_unit=rates["unit"])


def share_among(rows: dict[Path, Row], size: int, budget: str | None = None) -> float:
    """The share of the error rate for each of a sweep's `size` rows, of which these are known."""
    folders = [ResultFolder(path) for path, row in rows.items() if row.verdict is not Verdict.ERROR]
    size -= len(rows) - len(folders)  # an error was never judged
    results = [
        (measured.evidence(), folder.read_job()[2].criteria.with_budget(budget))
        for folder in folders
        if (measured := folder.journal.read()).samples
    ]
    return share_of_sweep(results, size)


def _blank_row(result_id: str, job: Job, criteria: Criteria) -> Row:
    budget = parse_budget(criteria.budget, find_metric(job.metric))
    source = job.data.source
    details: dict[str, Any] = {
        "criteria": asdict(criteria),
        "timing": asdict(job.timing),
        "seed": job.data.seed,
        "backend": job.backend,
        "task_options": job.task.options,
        "data_fingerprint": job.data.fingerprint,
        "model_fingerprint": job.model.fingerprint,
        "model_args": job.model.model_args,
        "attention": job.model.attention,
        "skipped_rows": job.data.skipped,
    }
    name = source if source.startswith("hf:") else Path(source).name
    name = source.removeprefix(HARNESS) if job.data.is_harness else name
    name = "demo (synthetic speech)" if job.data.synthetic else name
    if job.data.part != "all":
        name += " (held out)"
        details["data_fingerprint"] += f"/{job.data.part}/{job.data.search_share}/{job.data.seed}"
    return Row(
        id=result_id,
        variant=job.variant.label,
        baseline_variant=job.baseline.label,
        model=job.model.name,
        task=job.task.name,
        data=name,
        metric=job.metric,
        reference=job.data.reference,
        device=job.model.device,
        batch_size=job.batch_size,
        loss_unit=budget.unit,
        budget=budget.amount,
        samples_planned=job.data.samples,
        accuracy_verdict=Verdict.ERROR,
        verdict=Verdict.ERROR,
        reason="",
        check=criteria.suite.check if criteria.suite else None,
        details=details,
    )


def _resume_hint(command: str, budget: str | None, aim: str) -> list[str]:
    if not command:
        return [f"{aim}, call evalkit.run again{f' with budget={budget}' if budget else ''}"]
    words = shlex.split(command)
    if budget:
        words = [word for word in words if not word.startswith("budget=")] + [f"budget={budget}"]
    return [f"{aim}: {shlex.join(words)}"]
