"""Several models on one data set and device, by their scores and their absolute speeds."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from evalkit.gate.metrics import find_metric
from evalkit.report import wording
from evalkit.results.ranking import conditions_of
from evalkit.results.row import Row

BASELINE = "baseline"


@dataclass(frozen=True)
class Comparison:
    title: str
    metric: str
    unit: str
    # The fastest is first.
    points: list[dict[str, Any]]

    @property
    def table(self) -> list[list[str]]:
        header = ["model", "samples", self.metric, self.unit, "verdict", "variant"]
        forms = "{model}", "{samples}", "{score:.2f}", "{rate}", "{verdict}", "{variant}"
        points = (point | {"rate": wording.rate(point["speed"])} for point in self.points)
        return [header, *([form.format(**point) for form in forms] for point in points)]

    @property
    def legend(self) -> str:
        text = "A verdict is against that model's own baseline. Models were not timed in turns."
        return text + " Perplexities compare only under one tokenizer." * (
            self.metric == "perplexity"
        )


def compare_models(rows: list[Row]) -> list[Comparison]:
    """One for each set of rows that differ only in their models and variants."""
    groups = defaultdict(list)
    for row in rows:
        # Scored against the baseline itself, each model has other references.
        if row.throughput and row.value is not None and row.reference == "labels":
            groups[conditions_of(row), row.throughput_unit].append(row)
    several = (own for own in groups.values() if len({row.model for row in own}) > 1)
    return [_compare(own) for own in several]


def _compare(rows: list[Row]) -> Comparison:
    points: list[dict[str, Any]] = []
    for _, labelled in wording.sections(rows):
        fullest = max((row for _, row in labelled), key=lambda row: row.samples)
        # Each variant timed the baseline anew.
        speeds = [r.baseline_throughput or 0 for _, r in labelled if r.samples == fullest.samples]
        own = fullest.baseline_variant, fullest.baseline, statistics.median(speeds), BASELINE
        sides: list[tuple[Row, str, float | None, float | None, str]] = [(fullest, *own)]
        sides += [
            (r, label.removesuffix(" *"), r.value, r.throughput, r.verdict) for label, r in labelled
        ]
        points += [
            {"model": row.model, "variant": label, "samples": row.samples, "score": score}
            | {"speed": speed, "verdict": str(verdict)}
            for row, label, score, speed, verdict in sides
        ]
    first = rows[0]
    title = f"{first.task}: all models on {first.data}, {first.samples_planned:,} samples"
    title += f" ({first.details['machine']['device_name']}, batch_size={first.batch_size})"
    points.sort(key=lambda point: -point["speed"])
    return Comparison(title, find_metric(first.metric).title, first.throughput_unit or "", points)
