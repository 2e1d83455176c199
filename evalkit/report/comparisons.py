"""Draws what `compare` found."""

import json

from rich.text import Text

from evalkit.comparison import Comparison, FilterResult, worst_of
from evalkit.gate.verdict import LOSS_FIGURES
from evalkit.report import wording
from evalkit.terminal import note_lines, verdict_lines
from evalkit.text import printable

_FIELDS = ("verdict", "reason", *LOSS_FIGURES, "exact_verdict", "notes")


def render_comparison(comparison: Comparison, results: list[FilterResult]) -> Text:
    lines, several = [], len(results) > 1
    for name, samples, judgement in results:
        score, loss = wording.score_cells(judgement, comparison.budget.unit)
        line = f"{samples:,} samples   {comparison.metric.title} {score}   loss {loss}"
        if name not in (None, "none"):
            line = f"{name}: {line}   {judgement.verdict}" if several else f"{name}: {line}"
        lines.append(Text(printable(line)))
    name, _, worst = worst_of(results)
    reason = f"under {name}, {worst.reason}" if several else worst.reason
    lines += [Text(), *verdict_lines(worst.verdict, reason), *note_lines(worst.notes, "  ")]
    legend = f"{wording.LEGEND.format(wording.percent(comparison.confidence))} Speed is not judged."
    return Text("\n").join([*lines, Text(), Text(legend, "dim")])


def comparison_json(comparison: Comparison, results: list[FilterResult]) -> str:
    def as_dict(result: FilterResult) -> dict[str, object]:
        return {name: getattr(result.judgement, name) for name in _FIELDS} | {
            "metric": comparison.metric.name,
            "filter": result.filter,
            "samples": result.samples,
            "accuracy_verdict": result.judgement.verdict,
            "loss_unit": comparison.budget.unit,
            "budget": comparison.budget.amount,
        }

    content = as_dict(worst_of(results)) | {"filters": [*map(as_dict, results)]}
    return json.dumps(content, indent=1, allow_nan=False)
