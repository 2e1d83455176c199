"""A suite's one decision, as a row that stands for the rows of its checks."""

import contextlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from evalkit.errors import EvalkitError
from evalkit.files import digest
from evalkit.gate.decision import Criteria, Suite
from evalkit.gate.metrics import RECOVERY, find_metric
from evalkit.gate.recovery import Recovery
from evalkit.gate.suites import CheckResult, decide_suite
from evalkit.gate.verdict import Verdict
from evalkit.report import wording
from evalkit.report.row import Row
from evalkit.store.results import ResultFolder

NOT_RUN = "not run"
_HEADER = ["check", "samples", "score", "loss", "budget", "accuracy"]
_MARKS = {"APPROVED": "ok", "REJECTED": "no", "INCONCLUSIVE": "?", "ERROR": "error"}
_FROM_ANY_CHECK = ("machine", "coverage")
_FROM_TIMED_CHECK = (
    "criteria",
    "timing",
    "model_fingerprint",
    "model_args",
    "attention",
    "command",
)
_WIDEST_TITLE = 12


def with_decisions(rows: dict[Path, Row]) -> list[Row]:
    """Each suite's own row comes before those of its checks. A check that never ran has none."""
    runs: dict[Any, dict[Path, Row]] = defaultdict(dict)
    for path, row in rows.items():
        suite = row.details["criteria"].get("suite")
        runs[(path.parent, suite["run"]) if suite else path][path] = row
    found: list[Row] = []
    for own in runs.values():
        is_suite = next(iter(own.values())).check is not None
        found += [_decide(own), *filter(_has_run, own.values())] if is_suite else own.values()
    return found


def without_checks(rows: list[Row]) -> list[Row]:
    """Less the rows that a suite's row stands for."""
    shown = {check["id"] for row in rows for check in row.details.get("checks", [])}
    return [row for row in rows if row.id not in shown]


def checks_table(row: Row) -> list[list[str]]:
    """Empty for a row that is no suite's."""
    checks = row.details.get("checks", [])
    return [_HEADER, *(check["cells"] for check in checks)] if checks else []


def grid(labelled: list[tuple[str, Row]]) -> list[list[tuple[str, str]]]:
    """Variants against checks, under a header. Each cell is a text and a verdict, or none."""
    if not (checks := labelled[0][1].details.get("checks")):
        return []
    header = ["variant", *(check["name"] for check in checks), "recovery", "speedup", "verdict"]
    table = [[(name, "") for name in header]]
    for label, row in labelled:
        cells = [(check["brief"], check["verdict"]) for check in row.details["checks"]]
        recovery = "-" if row.value is None else f"{row.value:.1f}%"
        speedup = "-" if row.speedup is None else f"{row.speedup:.2f}x"
        table.append([(label, ""), *cells, (recovery, ""), (speedup, ""), (row.verdict,) * 2])
    return table


def _decide(rows: dict[Path, Row]) -> Row:
    by_name = {row.check: row for row in rows.values()}
    stored = (first := next(iter(rows.values()))).details["criteria"]
    suite = Suite(**stored["suite"])
    timed = by_name.get(suite.speed, first)
    ran = {
        name: by_name[name] for name in suite.checks if name in by_name and _has_run(by_name[name])
    }
    in_order = [by_name[name] for name in suite.checks if name in by_name]
    decision = decide_suite(suite, *_read_results(rows, suite))
    any_run = next(iter(ran.values()), timed)
    details = {key: timed.details[key] for key in _FROM_TIMED_CHECK if key in timed.details}
    details |= {key: any_run.details[key] for key in _FROM_ANY_CHECK if key in any_run.details}
    details |= {
        "criteria": timed.details["criteria"] | {"budget": None, "groups": "sampled"},
        "task_options": {},
        "data_fingerprint": digest([row.details["data_fingerprint"] for row in in_order]),
        "skipped_rows": sum(row.details["skipped_rows"] for row in ran.values()),
        "checks": [_describe(name, ran.get(name)) for name in suite.checks],
        "facts": [f"{n}: {line}" for n, row in ran.items() for line in _facts(row, row is timed)],
    }
    return replace(
        timed,
        **_figures(decision.recovery),
        **{key: getattr(any_run, key) for key in ("device", "dtype", "threads", "confidence")},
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
        criteria = Criteria(**row.details["criteria"] | {"suite": suite})
        result = CheckResult(row.verdict, row.accuracy_verdict, row.reason, criteria)
        if row.verdict is not Verdict.ERROR and "stale" not in row.details:
            with contextlib.suppress(EvalkitError, OSError, KeyError):  # result.json may be alone
                folder = ResultFolder(path)
                source, share = folder.read_job()[2].data.source, folder.read_share().part
                result = replace(result, source=source, evidence=folder.journal.read().evidence())
        results[str(row.check)] = result
    return results, share


def _figures(recovery: Recovery | None) -> dict[str, Any]:
    if recovery is None:
        return dict.fromkeys(("baseline", "value", "loss", "loss_low", "loss_high"))
    shares = {"loss": recovery.value, "loss_low": recovery.high, "loss_high": recovery.low}
    losses = {name: None if share is None else 100 - share for name, share in shares.items()}
    return {"baseline": 100.0, "value": recovery.value} | losses


def _describe(name: str, row: Row | None) -> dict[str, Any]:
    if row is None:
        cells = [name, *"----", NOT_RUN]
        return {"name": name, "id": None, "verdict": "", "cells": cells, "brief": "-"}
    score, loss = wording.score_cells(vars(row))
    title, verdict = find_metric(row.metric).title[:_WIDEST_TITLE], str(row.accuracy_verdict)
    budget = f"{row.budget:g}{row.loss_unit}"
    cells = [name, f"{row.samples:,}", f"{title} {score}", loss, budget, verdict]
    brief = f"{loss.partition(' ')[0].removesuffix('nats')} {_MARKS[verdict]}".removeprefix("- ")
    return {"name": name, "id": row.id, "verdict": verdict, "cells": cells, "brief": brief}


def _facts(row: Row, is_timed: bool) -> list[str]:
    return wording.summary_line(row)[1:] * is_timed + wording.worst_subject_line(row)
