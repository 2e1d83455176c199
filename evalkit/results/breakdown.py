"""Breaks a variant's loss down by group and by length, and lists its timings in order."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from evalkit.job import SIDES
from evalkit.store.journal import Measurements

_MAX_GROUPS, _LENGTH_BINS, _MAX_PAIRS = 12, 5, 200


def break_down(measured: Measurements) -> dict[str, Any]:
    """Return the loss by group, worst first, and by length, with the first timed pairs."""
    samples = measured.samples
    groups = defaultdict(list)
    for number, sample in enumerate(samples):
        if sample["group"] is not None:
            groups[sample["group"]].append(number)
    lengths = np.array([sample["length"] for sample in samples], dtype=float)
    edges = np.unique(np.quantile(lengths, np.linspace(0, 1, _LENGTH_BINS + 1)[1:-1]))
    bins = np.searchsorted(edges, lengths)
    spans = [np.flatnonzero(bins == number) for number in np.unique(bins)]
    by_length = {
        f"{round(lengths[s].min(), 1):g} to {round(lengths[s].max(), 1):g}": s for s in spans
    }
    by_group = sorted(_score_parts(measured, groups), key=lambda part: -part["loss"])
    return {
        "groups": by_group[:_MAX_GROUPS] if len(by_group) > 1 else [],
        "group_count": len(by_group),
        "lengths": _score_parts(measured, by_length),
        "pairs": measured.seconds()[:_MAX_PAIRS].tolist(),
    }


def _score_parts(measured: Measurements, members: dict[str, Any]) -> list[dict[str, Any]]:
    """Score each named set of samples. Its loss is in points, or for perplexity in percent."""
    metric, parts = measured.metric, []
    counts = [measured.counts(side) for side in SIDES]
    for name, rows in members.items():
        before, after = (metric.score(side_counts[rows]) for side_counts in counts)
        loss = 100 * (after / before - 1) if metric.logarithmic else after - before
        if math.isfinite(loss):
            scores = {"baseline": before, "variant": after}
            loss *= -1 if metric.higher_is_better else 1
            parts.append({"name": name, "samples": len(rows), "loss": loss} | scores)
    return parts
