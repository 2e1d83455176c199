"""The HTML report: one file that holds its plots' library, and asks the network for nothing."""

import difflib
import json
from importlib import resources
from typing import Any

import jinja2

from evalkit.gate.metrics import find_metric
from evalkit.gate.verdict import Verdict
from evalkit.report import searches, suites, wording
from evalkit.report.across import compare_models
from evalkit.report.tries import climb_table
from evalkit.results.gathering import Gathered
from evalkit.results.ranking import group_rivals
from evalkit.results.row import Row
from evalkit.store.searches import Explanation
from evalkit.store.tries import TryResult
from evalkit.text import printable, sentence

_PLOTTED = ("loss", "loss_low", "loss_high", "speedup", "speedup_low", "speedup_high", "frontier")


def render_page(rows: list[Row], found: Gathered) -> str:
    files = resources.files("evalkit.report") / "page_files"
    environment = jinja2.Environment(
        autoescape=True, finalize=_printable, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["plot"] = lambda value: json.dumps(value, separators=(",", ":"))
    page = environment.from_string((files / "page.html").read_text("utf-8")).render(
        sections=[_section(own, number) for number, own in enumerate(group_rivals(rows))],
        comparisons=compare_models(rows),
        searches=[
            {**s, "table": searches.frontier_table(s), "gain": searches.describe_winner(s)}
            for s in found.searches
        ],
        explanations=[_explanation(e) for e in found.explanations],
        climbs=[_climb(*own) for own in found.climbs],
        problems=found.problems,
    )
    # Plotly's Python package takes long to import, and only its JavaScript is used.
    library = resources.files("plotly") / "package_data" / "plotly.min.js"
    style, *scripts = (
        f.read_text("utf-8") for f in (files / "page.css", library, files / "page.js")
    )
    tail = "".join(f"<script>{script}</script>\n" for script in scripts)
    page = page.replace("<style></style>", f"<style>{style}</style>", 1)
    page = page.encode("ascii", "xmlcharrefreplace").decode()
    return f"{page}\n{tail}</body>\n</html>"


def word_diff(before: str, after: str) -> list[tuple[str, str]]:
    """Runs of words, each with the tag that shows it: span, del or ins."""
    old, new = before.split(), after.split()
    # Most words agree at both ends, and difflib is slow.
    start = _shared_start(old, new)
    end = _shared_start(old[start:][::-1], new[start:][::-1])
    runs, tail = [("span", old[:start])], old[len(old) - end :]
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    for kind, a, b, c, d in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        runs += [("span", old[a:b])] if kind == "equal" else [("del", old[a:b]), ("ins", new[c:d])]
    return [(tag, " ".join(words)) for tag, words in [*runs, ("span", tail)] if words]


def _shared_start(old: list[str], new: list[str]) -> int:
    most = min(len(old), len(new))
    return next((place for place in range(most) if old[place] != new[place]), most)


def _section(rows: list[Row], number: int) -> dict[str, Any]:
    ((heading, labelled),) = wording.sections(rows)
    title, settings = heading.rsplit("\n", 1)
    variants = [_variant(label, row, f"v{number}-{n}") for n, (label, row) in enumerate(labelled)]
    approved = [v for v in variants if v["row"].verdict is Verdict.APPROVED]
    first = rows[0]
    points = [
        {"label": v["label"], "verdict": v["row"].verdict}
        | {name: getattr(v["row"], name) for name in _PLOTTED}
        for v in variants
        if v["row"].loss is not None and v["row"].speedup is not None
    ]
    return {
        "anchor": f"s{number}",
        "title": title,
        "settings": settings,
        "header": wording.header(first),
        "variants": variants,
        "best": max(approved, key=lambda v: v["row"].speedup or 0, default=None),
        "is_check": first.check is not None,
        "grid": suites.grid(labelled),
        "plot": points
        and first.budget is not None
        and {
            "points": points,
            "budgets": sorted({row.budget or 0 for row in rows}),
            "unit": first.loss_unit,
            "metric": find_metric(first.metric).title,
        },
        "legend": wording.legend(rows),
    }


def _variant(label: str, row: Row, anchor: str) -> dict[str, Any]:
    details, metric = row.details, find_metric(row.metric)
    has_words = not (metric.logarithmic or details.get("divergence"))
    return {
        "label": label,
        "anchor": anchor,
        "row": row,
        "cells": wording.cells(row),
        "keys": [row.samples, row.value, row.loss, row.speedup, str(row.verdict)],
        "reason": sentence(row.reason),
        "facts": wording.confidence_line(row) + wording.summary_line(row) + wording.run_lines(row),
        "checks": suites.checks_table(row),
        "coverage": wording.coverage_lines(row),
        "samples": [
            s
            | {
                "worse_by": wording.worse_by(row, s),
                "diff": word_diff(s["baseline"], s["variant"]) if has_words else [],
            }
            for s in wording.shown_samples(row)
        ],
        "breakdown": details.get("breakdown"),
        "unit": "%" if metric.logarithmic else metric.unit,
        "command": details.get("command"),
    }


def _explanation(explanation: Explanation) -> dict[str, Any]:
    return {
        **explanation,
        "table": searches.explanation_table(explanation),
        "legend": searches.explanation_legend(explanation),
        "notes": searches.explanation_notes(explanation),
    }


def _climb(title: str, tries: list[TryResult]) -> dict[str, Any]:
    names = ("number", "variant", "status", "score", "speedup", "budget_used")
    points = [{name: getattr(own, name) for name in names} for own in tries]
    return {"title": title, "points": points, "table": climb_table(tries)}


def _printable(value: Any) -> Any:
    return printable(value) if type(value) is str else value
