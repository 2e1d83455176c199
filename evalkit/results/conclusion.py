"""Turns a result folder into its row, from stored counts and timings alone."""

import contextlib
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pydantic

from evalkit.data.columns import describe_unused
from evalkit.errors import EvalkitError
from evalkit.files import read_json, write_json
from evalkit.gate.budget import parse_budget
from evalkit.gate.decision import Criteria, decide, is_settled
from evalkit.gate.metrics import HARNESS, find_metric
from evalkit.gate.sharing import share_of_sweep
from evalkit.gate.verdict import Verdict
from evalkit.job import Job
from evalkit.migrations import upgrade_row
from evalkit.results.details import Details
from evalkit.results.findings import gather_details, gather_notes
from evalkit.results.row import COLUMNS, Row
from evalkit.store.results import ResultFolder
from evalkit.tags import FOUND, MEASUREMENT, select_fields

_ROW = pydantic.TypeAdapter(Row)


def is_finished(folder: ResultFolder) -> bool:
    """Tell whether more measuring is needless, as the verdict is settled or cannot be given."""
    job, measured = folder.read_job()[2], folder.journal.read()
    share = folder.read_share().part
    try:
        return bool(measured.samples) and is_settled(measured.evidence(), job.criteria, share)
    except EvalkitError:  # measured, but not to be judged this way: the row says why
        return True


def read_row(folder: ResultFolder, budget: str | None = None) -> Row:
    """Return the row that the run stored, or with `budget`, judge its measurements again."""
    if not folder.result.exists():
        return conclude(folder, budget=budget)
    try:
        upgrade_row(stored := read_json(folder.result))
        row = _ROW.validate_python(stored)
    except (pydantic.ValidationError, KeyError, TypeError, AttributeError):
        raise EvalkitError(f"{folder.result} is damaged: remove it, and report again") from None
    return row if budget is None else conclude(folder, budget, row.details.get("failure"))


def conclude(
    folder: ResultFolder,
    budget: str | None = None,
    error: str | None = None,
    share: float | None = None,
) -> Row:
    """Judge the folder's measurements and return their row, which is an ERROR given `error`."""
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
        row = replace(row, verdict=Verdict.INCONCLUSIVE, accuracy_verdict=Verdict.INCONCLUSIVE)
        return replace(row, reason="the run has not measured it yet", notes=resume)
    evidence = measured.evidence()
    if job.draw.columns_unused:
        evidence = replace(evidence, inconclusive_reason=describe_unused(job.data, job.draw))
    share = share or folder.read_share().part
    try:
        judgement = decide(evidence, criteria, share)
    except EvalkitError as problem:
        return replace(row, reason=str(problem))
    notes, details = gather_notes(job, measured, judgement), gather_details(job, measured)
    if not is_settled(evidence, criteria, share):
        notes = resume + notes
    row = replace(replace(row, **vars(judgement)), notes=notes, details=row.details | details)
    row = replace(row, model_labelled=measured.model_labelled)
    if sizes := measured.setup.get("sizes"):
        bits = row.size and (weights := measured.parameter_count) and 8 * row.size / weights
        row = replace(row, baseline_size=sizes[0], bits_per_weight=bits)
    if row.speedup is None or not (rates := details["throughput"]):
        return row
    row = replace(row, throughput=rates["variant"], baseline_throughput=rates["baseline"])
    return replace(row, throughput_unit=rates["unit"])


def store_row(folder: ResultFolder, error: str | None = None) -> Row:
    """Judge what the folder holds, and write the row to its result.json."""
    row = conclude(folder, error=error)
    with contextlib.suppress(OSError):  # on a full disk, the journal still gives the row
        write_json(folder.result, row.as_dict(), indent=1)
    return row


def share_among(rows: dict[Path, Row], size: int, budget: str | None = None) -> float:
    """Return each row's share of the error rate, in a sweep of `size` rows that includes these."""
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
    source, holdout = job.data.source, job.holdout
    details: Details = {
        "criteria": asdict(criteria),
        "settings": _describe_settings(job),
        "task_options": job.task.options,
        "data_fingerprint": job.draw.fingerprint,
        "model_fingerprint": job.model.fingerprint,
        "skipped_rows": job.draw.skipped,
    }
    name = source if source.startswith("hf:") else Path(source).name
    name = source.removeprefix(HARNESS) if job.data.is_harness else name
    name = "demo (synthetic speech)" if job.data.synthetic else name
    if holdout.part != "all":
        name += " (held out)"
        details["data_fingerprint"] += f"/{holdout.part}/{holdout.search_share}/{job.data.seed}"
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
        samples_planned=job.draw.samples,
        verdict=Verdict.ERROR,
        reason="",
        check=criteria.suite.check if criteria.suite else None,
        details=details,
    )


def _describe_settings(job: Job) -> dict[str, Any]:
    """Return the keys that shape a measurement and have no column of a row, with their values."""
    chosen = select_fields(job, lambda tag: MEASUREMENT in tag and FOUND not in tag)
    timing = {f"timing.{name}": value for name, value in chosen.pop("timing").items()}
    keys = chosen | chosen["model"] | chosen["data"] | timing
    return {key: value for key, value in keys.items() if key not in (*COLUMNS, "draw")}


def _resume_hint(command: str, budget: str | None, purpose: str) -> list[str]:
    if not command:
        return [f"{purpose}, call evalkit.run again{f' with budget={budget}' if budget else ''}"]
    words = shlex.split(command)
    if budget:
        words = [word for word in words if not word.startswith("budget=")] + [f"budget={budget}"]
    return [f"{purpose}: {shlex.join(words)}"]
