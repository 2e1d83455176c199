"""`evalkit report`."""

import argparse
import gc
from pathlib import Path
from typing import Any

from rich.text import Text

from evalkit.gate.verdict import Verdict
from evalkit.report import wording
from evalkit.report.exports import EXPORTS
from evalkit.report.searches import render_explanation, render_explanations, render_frontier
from evalkit.report.table import render_table
from evalkit.report.tries import export_tries, render_loop
from evalkit.results.gathering import gather
from evalkit.results.ranking import filter_rows, mark_frontier, sort_rows
from evalkit.results.row import Row
from evalkit.store.reports import choose_format, write_or_print
from evalkit.text import print_error


def main(arguments: argparse.Namespace) -> int:
    gc.disable()  # it would walk every row again and again, and find nothing
    try:
        return _report(arguments)
    finally:
        gc.enable()


def _report(arguments: argparse.Namespace) -> int:
    kind = choose_format(arguments.format, arguments.output)
    if kind not in (*EXPORTS, "html", "table", "", "txt", "log"):
        print_error(
            f"{arguments.output} gets plain text: the other formats are html, {', '.join(EXPORTS)}"
        )
    stored = gather([*map(Path, arguments.folders)], arguments.budget, kind == "html", _try_drawing)
    for problem in stored.problems:
        print_error(problem)
    rows = filter_rows(mark_frontier(stored.rows), arguments.filter)
    if stored.rows and not rows:
        print_error(f"none of the {len(stored.rows):,} results passes --filter")
    # Programs get the stored order unless they ask for another.
    if arguments.sort or kind not in ("json", "csv"):
        rows = sort_rows(rows, arguments.sort or "speedup")
    if kind == "html":
        from evalkit.report.page import render_page

        write_or_print(render_page(rows, stored), arguments.output)
    elif kind in EXPORTS and stored.loops and not stored.rows:
        write_or_print(export_tries(kind, stored.loops), arguments.output)
    elif kind in EXPORTS:
        text = EXPORTS[kind](rows, arguments.details)
        if kind == "md" and stored.loops:  # the other formats hold rows of one shape
            text += f"\n\n{export_tries(kind, stored.loops)}"
        write_or_print(text, arguments.output)
    elif stored.loops:
        parts = [render_loop(*climb) for climb in stored.loops]
        if rows:
            parts.append(render_table(rows, arguments.details))
        write_or_print(Text("\n\n").join(parts), arguments.output)
    elif rows or not stored.explanations:
        write_or_print(render_table(rows, arguments.details), arguments.output)
    else:
        write_or_print(render_explanations(stored.explanations), arguments.output)
    failed = sum(row.verdict is Verdict.ERROR for row in rows)
    if failed and arguments.output:
        print_error(f"{arguments.output} is written, but with ERROR in {failed:,} of its rows")
    return int(bool(stored.problems or failed))


def _try_drawing(stored: Any) -> None:
    """Draw one stored item, so that whatever a report would trip over costs only that item."""
    if isinstance(stored, Row):
        wording.sections([stored]), wording.facts(stored), wording.figure_lines(stored)
        wording.cells(stored, wording.column_titles([stored]))
    elif isinstance(stored, dict):
        (render_explanation if "blocks" in stored else render_frontier)(stored)  # type: ignore[arg-type]
