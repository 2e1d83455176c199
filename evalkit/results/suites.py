"""Gives each suite one row, which stands for the rows of its checks."""

import contextlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from evalkit.errors import EvalkitError
from evalkit.files import digest
from evalkit.gate.decision import Criteria, Suite
from evalkit.gate.metrics import RECOVERY
from evalkit.gate.recovery import Recovery
from evalkit.gate.suites import CheckResult, decide_suite
from evalkit.gate.verdict import Verdict
from evalkit.results.details import CheckOutcome, Details
from evalkit.results.row import Row, SuiteRow
from evalkit.store.results import ResultFolder

_SHARED_DETAILS = ("machine", "coverage", "ships_files", "uses_torch")
_SHARED_FIELDS = (
    "device", "dtype", "threads", "confidence", "size", "baseline_size", "bits_per_weight",
)  # fmt: skip


def with_decisions(rows: dict[Path, Row]) -> list[Row]:
    """Return the rows with a summary row before each suite's checks, less checks that never ran."""
    runs: dict[Any, dict[Path, Row]] = defaultdict(dict)
    for path, row in rows.items():
        suite = row.details["criteria"].get("suite")
        runs[(path.parent, suite["run"]) if suite else path][path] = row
    decided: list[Row] = []
    for run in runs.values():
        is_suite = next(iter(run.values())).check is not None
        decided += [_suite_row(run), *filter(_has_run, run.values())] if is_suite else run.values()
    return decided


def _suite_row(rows: dict[Path, Row]) -> Row:
    by_name = {row.check: row for row in rows.values()}
    stored = (first := next(iter(rows.values()))).details["criteria"]
    suite = Suite(**stored["suite"])
    timed = by_name.get(suite.speed, first)
    in_order = [by_name[name] for name in suite.checks if name in by_name]
    ran = {row.check: row for row in in_order if _has_run(row)}
    decision = decide_suite(suite, *_read_results(rows, suite))
    checks = {name: ran.get(name) for name in suite.checks}
    any_run = next(iter(ran.values()), timed)
    details: Details = {
        "criteria": timed.details["criteria"] | {"budget": None, "groups": "sampled"},
        "settings": timed.details["settings"],
        "task_options": {},
        "data_fingerprint": digest([row.details["data_fingerprint"] for row in in_order]),
        "model_fingerprint": timed.details["model_fingerprint"],
        "skipped_rows": sum(row.details["skipped_rows"] for row in ran.values()),
        "command": timed.details["command"],
        "checks": [_summarize_check(name, row) for name, row in checks.items()],
    }
    shared: Any = {key: value for key, value in any_run.details.items() if key in _SHARED_DETAILS}
    details |= shared
    return replace(
        SuiteRow(**vars(timed), checks=checks, timed_check=str(timed.check)),
        **_recovery_as_loss(decision.recovery),
        **{key: getattr(any_run, key) for key in _SHARED_FIELDS},
        exact_verdict=None,
        id=suite.run,
        task="suite",
        data=suite.name,
        check=None,
        metric=RECOVERY,
        reference="labels",
        loss_unit="%",
        budget=suite.recovery and round(100 - suite.recovery, 9),
        samples=sum(row.samples for row in ran.values()),
        samples_planned=sum(row.samples_planned for row in by_name.values()),
        samples_needed=None,
        workload=None,
        throughput=None,
        baseline_throughput=None,
        throughput_unit=None,
        accuracy_verdict=decision.accuracy,
        verdict=decision.verdict,
        reason=decision.reason,
        notes=[f"{name}: {note}" for name, row in ran.items() for note in row.notes],
        details=details,
    )


def _has_run(row: Row) -> bool:
    return bool(row.samples) or row.verdict is Verdict.ERROR


def _read_results(rows: dict[Path, Row], suite: Suite) -> tuple[dict[str, CheckResult], float]:
    """Return the result of each check that has run, and their share of the error rate."""
    results, share = {}, 1.0
    for path, row in rows.items():
        if not _has_run(row):
            continue
        criteria = replace(Criteria(**row.details["criteria"]), suite=suite)
        result = CheckResult(row.verdict, row.accuracy_verdict, row.reason, criteria)
        if row.verdict is not Verdict.ERROR and "stale" not in row.details:
            with contextlib.suppress(EvalkitError, OSError, KeyError):  # result.json may be alone
                folder = ResultFolder(path)
                source, share = folder.read_job()[2].data.source, folder.read_share().part
                result = replace(result, source=source, evidence=folder.journal.read().evidence())
        results[str(row.check)] = result
    return results, share


def _recovery_as_loss(recovery: Recovery | None) -> dict[str, Any]:
    if recovery is None:
        return dict.fromkeys(("baseline", "value", "loss", "loss_low", "loss_high"))
    shares = {"loss": recovery.value, "loss_low": recovery.high, "loss_high": recovery.low}
    losses = {name: None if share is None else 100 - share for name, share in shares.items()}
    return {"baseline": 100.0, "value": recovery.value} | losses


def _summarize_check(name: str, row: Row | None) -> CheckOutcome:
    if row is None:
        return {"name": name, "id": None, "verdict": ""}
    return {"name": name, "id": row.id, "verdict": row.accuracy_verdict}
