"""Draws the HTML report: one file that holds Plotly too, and asks the network for nothing."""

import difflib
import json
import os
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from evalkit.gate.metrics import find_metric
from evalkit.gate.verdict import SPEED_FIGURES, WORST_FIRST, Verdict
from evalkit.report import searches, suites, wording
from evalkit.report.across import compare_models
from evalkit.report.tries import best_so_far_table
from evalkit.results.gathering import Gathered
from evalkit.results.ranking import group_rivals
from evalkit.results.row import Row
from evalkit.store.searches import Explanation
from evalkit.store.tries import TryResult
from evalkit.text import count_common, printable, sentence

_PLOTTED = ("loss", "loss_low", "loss_high", *SPEED_FIGURES, "size", "frontier", "smallest")


def render_page(rows: list[Row], gathered: Gathered) -> str:
    files = resources.files("evalkit.report") / "page_files"
    environment = jinja2.Environment(
        autoescape=True, finalize=_printable, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["plot"] = lambda value: json.dumps(value, separators=(",", ":"))
    page = environment.from_string((files / "page.html").read_text("utf-8")).render(
        sections=[
            _section_context(rivals, number) for number, rivals in enumerate(group_rivals(rows))
        ],
        comparisons=compare_models(rows),
        searches=[
            {**s, "table": searches.frontier_table(s), "gain": searches.describe_winner(s)}
            for s in gathered.searches
        ],
        explanations=[_explanation_context(e) for e in gathered.explanations],
        loops=[_loop_context(title, tries) for title, tries in gathered.loops],
        problems=gathered.problems,
    )
    # Plotly's Python package takes long to import, and only its JavaScript is used.
    plotly = resources.files("plotly") / "package_data" / "plotly.min.js"
    style = (files / "page.css").read_text("utf-8")
    scripts = (file.read_text("utf-8") for file in (plotly, files / "page.js"))
    tail = "".join(f"<script>{script}</script>\n" for script in scripts)
    page = page.replace("<style></style>", f"<style>{style}</style>", 1)
    page = page.encode("ascii", "xmlcharrefreplace").decode()
    return f"{page}\n{tail}</body>\n</html>"


def word_diff(before: str, after: str) -> list[tuple[str, str]]:
    """Return runs of words, each with the HTML tag that shows it: span, del or ins."""
    old, new = before.split(), after.split()
    # Most words agree at both ends, and difflib is slow.
    start = count_common(old, new)
    end = count_common(old[start:][::-1], new[start:][::-1])
    runs, tail = [("span", old[:start])], old[len(old) - end :]
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    for kind, a, b, c, d in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        runs += [("span", old[a:b])] if kind == "equal" else [("del", old[a:b]), ("ins", new[c:d])]
    return [(tag, " ".join(words)) for tag, words in [*runs, ("span", tail)] if words]


def _section_context(rows: list[Row], number: int) -> dict[str, Any]:
    ((heading, labelled),) = wording.sections(rows)
    title, settings = heading.rsplit("\n", 1)
    titles = wording.column_titles(rows)
    variants = [
        _variant_context(label, row, f"v{number}-{n}", [*titles])
        for n, (label, row) in enumerate(labelled)
    ]
    approved = [v for v in variants if v["row"].verdict is Verdict.APPROVED]
    best = max(approved, key=lambda v: v["row"].speedup or 0, default=None)
    return {
        "anchor": f"s{number}",
        "title": title,
        "settings": settings,
        "header": ["variant", *titles.values()],
        "variants": variants,
        "best": best,
        "smallest": wording.smallest_lines(labelled),
        "nearest": min(variants, key=lambda v: _distance_from_approval(v["row"])),
        "is_check": rows[0].check is not None,
        "grid": suites.grid(labelled),
        "plot": _plot_context(labelled, "speedup"),
        "size_plot": len({row.size for row in rows if row.size} | {rows[0].baseline_size}) > 1
        and _plot_context(labelled, "size"),
        "legend": wording.legend(rows),
    }


def _plot_context(labelled: list[tuple[str, Row]], height: str) -> dict[str, Any] | None:
    """Return what a plot of the rows' losses against their `speedup` or their `size` needs."""
    first = labelled[0][1]
    points = [
        {"label": label, "verdict": row.verdict} | {name: getattr(row, name) for name in _PLOTTED}
        for label, row in labelled
        if row.loss is not None and getattr(row, height) is not None
    ]
    if not points or first.budget is None:
        return None
    return {
        "points": points,
        "budgets": sorted({row.budget or 0 for _, row in labelled}),
        "unit": first.loss_unit,
        "metric": find_metric(first.metric).title,
        "bySize": height == "size",
        "baselineSize": first.baseline_size,
    }


def _variant_context(label: str, row: Row, anchor: str, columns: list[str]) -> dict[str, Any]:
    details, metric = row.details, find_metric(row.metric)
    has_words = not (metric.logarithmic or details.get("divergence"))
    samples = []
    for sample in wording.worst_and_example_samples(row):
        diff = word_diff(sample["baseline"], sample["variant"]) if has_words else []
        shown = {"worse_by": wording.worse_by(row, sample), "diff": diff}
        samples.append(sample | shown | {"audio": _link_clip(sample)})
    return {
        "label": label,
        "anchor": anchor,
        "row": row,
        "cells": wording.cells(row, columns),
        "keys": [getattr(row, "value" if name == "score" else name) for name in columns],
        "reason": sentence(row.reason),
        "figures": wording.figure_lines(row),
        "facts": wording.confidence_line(row) + wording.summary_lines(row) + wording.run_lines(row),
        "drift": details.get("divergence") or {},
        "checks": suites.checks_table(row),
        "coverage": wording.coverage_lines(row),
        "samples": samples,
        "breakdown": details.get("breakdown"),
        "unit": "%" if metric.logarithmic else metric.unit,
        "command": details.get("command"),
    }


def _distance_from_approval(row: Row) -> tuple[int, float]:
    return -WORST_FIRST.index(row.verdict), row.loss or 0


def _link_clip(sample: dict[str, Any]) -> str | None:
    """Return the address of a sample's audio, if its file is here. The page holds none of it."""
    file, start, end = sample.get("clip", ("", 0, 0))
    is_here = Path(file).is_absolute() and os.access(file, os.R_OK)
    return f"{Path(file).as_uri()}#t={start},{end}" if is_here else None


def _explanation_context(explanation: Explanation) -> dict[str, Any]:
    return {
        **explanation,
        "table": searches.explanation_table(explanation),
        "legend": searches.explanation_legend(explanation),
        "notes": searches.explanation_notes(explanation),
    }


def _loop_context(title: str, tries: list[TryResult]) -> dict[str, Any]:
    names = ("number", "variant", "status", "score", "speedup", "budget_used")
    points = [{name: getattr(result, name) for name in names} for result in tries]
    return {"title": title, "points": points, "table": best_so_far_table(tries)}


def _printable(value: Any) -> Any:
    return printable(value) if type(value) is str else value
