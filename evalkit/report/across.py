"""Compares several models on one data set and device, by score and by absolute speed."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import TypedDict

from evalkit.gate.metrics import find_metric
from evalkit.report import wording
from evalkit.results.ranking import conditions_of
from evalkit.results.row import Row

BASELINE = "baseline"


class ScoreAndSpeed(TypedDict):
    model: str
    variant: str
    samples: int
    score: float | None
    speed: float
    verdict: str


@dataclass(frozen=True)
class ModelComparison:
    title: str
    metric: str
    unit: str
    # The fastest is first.
    points: list[ScoreAndSpeed]

    @property
    def table(self) -> list[list[str]]:
        header = ["model", "samples", self.metric, self.unit, "verdict", "variant"]
        forms = "{model}", "{samples}", "{score:.2f}", "{rate}", "{verdict}", "{variant}"
        points = ({**point, "rate": wording.rate(point["speed"])} for point in self.points)
        return [header, *([form.format(**point) for form in forms] for point in points)]

    @property
    def legend(self) -> str:
        text = "A verdict is against that model's own baseline. Models were not timed in turns."
        if self.metric == "perplexity":
            text += " Perplexities compare only under one tokenizer."
        return text


def compare_models(rows: list[Row]) -> list[ModelComparison]:
    """Return a comparison for each set of rows that differ only in their models and variants."""
    groups = defaultdict(list)
    for row in rows:
        # Scored against the baseline itself, each model has other references.
        if row.throughput and row.value is not None and row.reference == "labels":
            groups[conditions_of(row), row.throughput_unit].append(row)
    return [_compare(group) for group in groups.values() if len({row.model for row in group}) > 1]


def _compare(rows: list[Row]) -> ModelComparison:
    points = []
    for _, labelled in wording.sections(rows):
        fullest = max((row for _, row in labelled), key=lambda row: row.samples)
        # Each variant timed the baseline anew.
        speeds = [r.baseline_throughput or 0 for _, r in labelled if r.samples == fullest.samples]
        speed = statistics.median(speeds)
        points.append(_point(fullest, fullest.baseline_variant, fullest.baseline, speed, BASELINE))
        for label, row in labelled:
            variant = label.removesuffix(" *")
            points.append(_point(row, variant, row.value, row.throughput or 0, str(row.verdict)))
    first = rows[0]
    title = f"{first.task}: all models on {first.data}, {first.samples_planned:,} samples"
    title += f" ({first.details['machine']['device_name']}, batch_size={first.batch_size})"
    points.sort(key=lambda point: -point["speed"])
    return ModelComparison(
        title, find_metric(first.metric).title, first.throughput_unit or "", points
    )


def _point(row: Row, name: str, score: float | None, speed: float, verdict: str) -> ScoreAndSpeed:
    return ScoreAndSpeed(
        model=row.model,
        variant=name,
        samples=row.samples,
        score=score,
        speed=speed,
        verdict=verdict,
    )
