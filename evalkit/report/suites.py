"""Draws a suite's checks as a table, and several variants' suites as a grid."""

from evalkit.gate.metrics import find_metric
from evalkit.report import wording
from evalkit.results.row import Row, SuiteRow

_HEADER = ["check", "samples", "score", "loss", "budget", "accuracy"]
_SHORT_VERDICTS = {"APPROVED": "ok", "REJECTED": "no", "INCONCLUSIVE": "?", "ERROR": "error"}
_TOTALS = ("recovery", "speedup", "verdict")
_WIDEST_TITLE = 12


def without_checks(rows: list[Row]) -> list[Row]:
    """Drop the rows of a suite's checks wherever the suite's summary row is present."""
    shown = {check["id"] for row in rows for check in row.details.get("checks", [])}
    return [row for row in rows if row.id not in shown]


def checks_table(row: Row) -> list[list[str]]:
    """Return a header and a line for each check, or nothing for a row that is no suite's."""
    if not isinstance(row, SuiteRow):
        return []
    return [_HEADER, *([name, *_check_cells(check)] for name, check in row.checks.items())]


def grid(labelled: list[tuple[str, Row]]) -> list[list[tuple[str, str]]]:
    """Return variants against checks, under a header. Each cell is a text and its verdict."""
    if not (rows := [(label, row) for label, row in labelled if isinstance(row, SuiteRow)]):
        return []
    table = [[(name, "") for name in ("variant", *rows[0][1].checks, *_TOTALS)]]
    for label, row in rows:
        cells = [*map(_grid_cell, row.checks.values())]
        recovery = "-" if row.value is None else f"{row.value:.1f}%"
        speedup = "-" if row.speedup is None else f"{row.speedup:.2f}x"
        table.append([(label, ""), *cells, (recovery, ""), (speedup, ""), (row.verdict,) * 2])
    return table


def _check_cells(row: Row | None) -> list[str]:
    if row is None:
        return ["-", "-", "-", "-", "not run"]
    score, loss = wording.score_cells(row, row.loss_unit)
    score = f"{find_metric(row.metric).title[:_WIDEST_TITLE]} {score}"
    budget = f"{row.budget:g}{row.loss_unit}"
    return [f"{row.samples:,}", score, loss, budget, str(row.accuracy_verdict)]


def _grid_cell(row: Row | None) -> tuple[str, str]:
    if row is None:
        return "-", ""
    loss = wording.score_cells(row, row.loss_unit)[1].partition(" ")[0].removesuffix("nats")
    return f"{loss} {_SHORT_VERDICTS[row.accuracy_verdict]}".removeprefix("- "), str(
        row.accuracy_verdict
    )
