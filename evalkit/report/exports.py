"""Writes rows as Markdown, CSV, JSON and JUnit XML."""

import csv
import io
import json
from collections.abc import Iterable
from typing import Any

from evalkit.report import suites, wording
from evalkit.report.across import compare_models
from evalkit.report.junit import Case, render_cases
from evalkit.results.row import COLUMNS, Row
from evalkit.text import markdown, sentence, spreadsheet

# Past this many, each row takes one line: indenting is several times slower.
_INDENTED_ROWS = 100


def render_json(rows: list[Row], details: bool = False) -> str:
    if len(rows) <= _INDENTED_ROWS:
        return json.dumps([row.as_dict() for row in rows], indent=1, allow_nan=False)
    return "[\n" + ",\n".join(json.dumps(row.as_dict(), allow_nan=False) for row in rows) + "\n]"


def render_csv(rows: list[Row], details: bool = False) -> str:
    names = [name for name in COLUMNS if name != "details"]
    return csv_table(names, (vars(row) | {"notes": "; ".join(row.notes)} for row in rows))


def csv_table(names: list[str], rows: Iterable[dict[str, Any]]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(names)
    for values in rows:
        writer.writerow(spreadsheet(v) if isinstance(v := values[n], str) else v for n in names)
    return buffer.getvalue().rstrip("\n")


def render_markdown(rows: list[Row], details: bool = False) -> str:
    lines = []
    rows = rows if details else suites.without_checks(rows)
    for heading, labelled in wording.sections(rows):
        title, settings = heading.rsplit("\n", 1)
        titles = wording.column_titles([row for _, row in labelled])
        header = ["variant", *map(markdown, titles.values()), "reason"]
        unit = next((row.throughput_unit for _, row in labelled if row.throughput_unit), None)
        header += [markdown(unit)] if unit else []
        lines += [f"### {markdown(title)}", "", markdown(settings), ""]
        table = []
        for label, row in labelled:
            cells = wording.cells(row, titles)
            table.append([markdown(label), *cells, markdown(_reason_and_notes(row))])
            if unit:
                rates = map(wording.rate, (row.baseline_throughput, row.throughput))
                table[-1].append(" -> ".join(rates))
        lines += [*_markdown_table(header, table), ""]
        for smallest in wording.smallest_lines(labelled):
            lines += [markdown(smallest), ""]
        if grid := suites.grid(labelled):
            lines += escaped_table([[text for text, _ in cells] for cells in grid])
            for label, row in labelled:
                lines += [f"**{markdown(label)}**", "", *escaped_table(suites.checks_table(row))]
        if details:
            for label, row in labelled:
                lines += [f"#### {markdown(label)}", ""]
                for fact in wording.facts(row):
                    indent = "  " if fact.startswith(" ") else ""
                    lines.append(f"{indent}- {markdown(fact.strip())}")
                lines.append("")
    for comparison in compare_models(rows):
        lines += [f"### {markdown(comparison.title)}", "", *escaped_table(comparison.table)]
        lines += [markdown(comparison.legend), ""]
    return "\n".join([*lines, markdown(wording.legend(rows))] if rows else lines)


def render_junit(rows: list[Row], details: bool = False) -> str:
    cases = []
    for heading, labelled in wording.sections(rows):
        suite = heading.replace("\n", "; ")
        for label, row in labelled:
            name = label.removesuffix(" *")
            cases.append(Case(suite, name, row.verdict, row.reason, _format_figures(row)))
    return render_cases(cases)


def _markdown_table(header: list[str], rows: list[list[str]]) -> list[str]:
    """Return the lines of a table whose cells are Markdown already."""
    return [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)]


def escaped_table(table: list[list[str]]) -> list[str]:
    header, *rows = ([*map(markdown, cells)] for cells in table)
    return [*_markdown_table(header, rows), ""]


def _reason_and_notes(row: Row) -> str:
    parts = [row.reason, *wording.figure_lines(row), *wording.confidence_line(row), *row.notes]
    return " ".join(map(sentence, parts))


def _format_figures(row: Row) -> str:
    titles = wording.column_titles([row])
    del titles["verdict"]
    pairs = zip(titles.values(), wording.cells(row, titles), strict=True)
    return "; ".join(f"{name} {cell}" for name, cell in pairs)


EXPORTS = {"md": render_markdown, "csv": render_csv, "json": render_json, "junit": render_junit}
