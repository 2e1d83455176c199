"""Filters and sorts rows, and marks those that no other row beats."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from evalkit.errors import UsageError, suggest
from evalkit.gate.verdict import Verdict
from evalkit.results.row import Row

_FILTERS = (
    "variant", "model", "task", "data", "metric", "device", "dtype", "threads", "batch_size",
    "verdict", "accuracy_verdict", "baseline_variant", "workload", "frontier", "id", "check",
    "smallest",
)  # fmt: skip
# Any other setting keeps two rows from being ranked against each other.
_FREE_AMONG_RIVALS = (
    "backend", "seed", "shapes", "stop_loops", "timing.enabled", "timing.pairs", "timing.resident",
)  # fmt: skip
_ORDERS: dict[str, Callable[[Row], Any]] = {
    "speedup": lambda row: (list(Verdict).index(row.verdict) > 0, -(row.speedup or 0)),
    "loss": lambda row: (row.loss_unit, math.inf if row.loss is None else row.loss),
    "memory": lambda row: row.memory or math.inf,
    "size": lambda row: row.size or math.inf,
    "variant": lambda row: row.variant,
    "verdict": lambda row: list(Verdict).index(row.verdict),
}


def rivals_key(row: Row) -> tuple[Any, ...]:
    """Return what rows must share to be ranked together: all but their variant and criteria."""
    return (*section_key(row), row.loss_unit, conditions_of(row))


def conditions_of(row: Row) -> tuple[Any, ...]:
    """Return the task, data, device and settings that a row was measured under, but no model."""
    details = row.details
    keys = (key for key in sorted(details["settings"]) if key not in _FREE_AMONG_RIVALS)
    settings = details["task_options"], {key: details["settings"][key] for key in keys}
    run = row.batch_size, row.dtype, row.threads, row.workload
    # A suite that stopped early has not counted its later checks' samples.
    planned = None if "checks" in details else row.samples_planned
    data = row.task, row.metric, details["data_fingerprint"], planned
    return (*data, section_key(row)[-1], *run, repr(settings))


def group_rivals(rows: list[Row]) -> list[list[Row]]:
    """Group rows by `rivals_key`. A job that met no device joins those of its model and data."""
    ran = [row for row in reversed(rows) if row.dtype]
    homes = {section_key(row)[:-1]: row for row in ran} if len(ran) < len(rows) else {}
    groups = defaultdict(list)
    for row in rows:
        home = row if row.dtype else homes.get(section_key(row)[:-1], row)
        groups[rivals_key(home)].append(row)
    return list(groups.values())


def mark_frontier(rows: list[Row]) -> list[Row]:
    """Mark each row that is faster than the baseline, and that no rival beats in speed and loss.

    It also marks the smallest approved row among rivals.
    """
    rivals = defaultdict(list)
    for number, row in enumerate(rows):
        is_complete = row.samples == row.samples_planned and row.verdict is not Verdict.ERROR
        is_complete |= row.accuracy_verdict is Verdict.APPROVED
        if (
            is_complete
            and "stale" not in row.details
            and row.loss is not None
            and (row.speedup or 0) > 1
        ):
            rivals[rivals_key(row)].append((-(row.speedup or 0), row.loss, number))
    marked = set()
    for points in rivals.values():
        best = (0.0, math.inf)
        for slowness, loss, number in sorted(points):
            if loss < best[1] or (slowness, loss) == best:
                best = (slowness, loss)
                marked.add(number)
    smallest = {id(find_smallest(group)) for group in group_rivals(rows)}
    return [
        replace(row, frontier=number in marked, smallest=id(row) in smallest)
        for number, row in enumerate(rows)
    ]


def find_smallest(rows: list[Row]) -> Row | None:
    """Return the smallest approved row, if it is smaller than its baseline."""
    approved = (r for r in rows if r.verdict is Verdict.APPROVED and "stale" not in r.details)
    smaller = [row for row in approved if row.size and row.size < (row.baseline_size or math.inf)]
    return min(smaller, key=lambda row: (row.size, row.loss or 0), default=None)


def sort_rows(rows: list[Row], order: str) -> list[Row]:
    """Sort the rows within each set of rivals. By speedup, the approved ones come first."""
    keys = [rivals_key(row) for row in rows]
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    pairs = sorted(
        zip(keys, rows, strict=True),
        key=lambda p: (bool(p[1].check), p[1].model, p[1].task, places[p[0]], _ORDERS[order](p[1])),
    )
    return [row for _, row in pairs]


def filter_rows(rows: list[Row], filters: list[str]) -> list[Row]:
    for text in filters:
        key, _, patterns = text.partition("=")
        if key not in _FILTERS or not patterns:
            advice = "write KEY=PATTERN" if key in _FILTERS else suggest(key, _FILTERS)
            raise UsageError(f"--filter {text} is not understood: {advice}")
        wanted = [patterns.lower(), *patterns.lower().split(",")]
        rows = [row for row in rows if _matches(row, key, wanted)]
    return rows


def _matches(row: Row, key: str, patterns: list[str]) -> bool:
    values = [getattr(row, key)]
    if key == "device":
        values.append(row.details.get("machine", {}).get("device_name"))
    texts = [str(value).lower() for value in values]
    return any(
        text == pattern or fnmatchcase(text, pattern) for text in texts for pattern in patterns
    )


def section_key(row: Row) -> tuple[Any, ...]:
    """Return what a report's section shares. The device is last, and None if the job never ran."""
    details, machine = row.details, row.details.get("machine")
    hashes = details["model_fingerprint"], details["data_fingerprint"]
    device = machine and (machine["device"], machine["device_name"], *machine["cpu_flags"])
    return row.task, row.model, row.baseline_variant, row.metric, row.reference, *hashes, device
