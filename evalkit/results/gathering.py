"""Reads everything that some folders hold. What is damaged is named, and the rest is kept."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evalkit.errors import EvalkitError, UsageError
from evalkit.files import read_json
from evalkit.gate.verdict import Verdict
from evalkit.results.conclusion import conclude, read_row, share_among
from evalkit.results.row import Row
from evalkit.results.suites import with_decisions
from evalkit.store.results import ResultFolder
from evalkit.store.searches import Explanation, SearchSummary
from evalkit.store.tries import TRY_FILE, TryResult, read_try

_SHAPE_ERRORS = (KeyError, TypeError, ValueError, AttributeError, IndexError)


@dataclass
class Gathered:
    rows: list[Row] = field(default_factory=list)
    searches: list[SearchSummary] = field(default_factory=list)
    explanations: list[Explanation] = field(default_factory=list)
    # Each loop's title and tries.
    loops: list[tuple[str, list[TryResult]]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def gather(
    folders: list[Path],
    budget: str | None,
    with_breakdown: bool,
    try_drawing: Callable[[Any], object],
) -> Gathered:
    """Read what the folders hold. An item on which `try_drawing` raises counts as damaged."""
    gathered, seen = Gathered(), set()

    def add(path: Path, target: list[Any], read: Callable[[Path], Any]) -> None:
        if (real := os.path.realpath(path)) in seen:
            return
        seen.add(real)
        try:
            try_drawing(content := read(path))
            target.append(content)
        except UsageError as error:  # such as a budget in pp for a perplexity
            refusals.append(error)
            gathered.problems.append(f"{path}: {error}")
        except (EvalkitError, OSError) as error:
            gathered.problems.append(str(error))
        except _SHAPE_ERRORS:
            gathered.problems.append(f"{path} is damaged: restore it, or remove it")

    refusals: list[UsageError] = []
    stored: dict[Path, list[Row]] = defaultdict(list)
    loops: dict[Path, list[tuple[str, TryResult]]] = defaultdict(list)
    for folder in folders:
        files = sorted(folder.rglob("*.json")) if folder.is_dir() else []
        results = dict.fromkeys(f.parent for f in files if f.name in ("job.json", "result.json"))
        for path in results:
            add(path, stored[path], lambda path: _read_result(path, budget, with_breakdown))
        searches = [file for file in files if file.name.startswith("search-")]
        for path in searches:
            add(path, gathered.searches, read_json)
        explanations = [file for file in files if file.name.startswith("explain-")]
        for path in explanations:
            add(path, gathered.explanations, read_json)
        tries = [file for file in files if file.name == TRY_FILE]
        for path in tries:
            add(path, loops[path.parents[1].resolve()], read_try)
        if not (results or searches or explanations or tries):
            cause = "holds no results" if folder.is_dir() else "is not a folder"
            gathered.problems.append(f"{folder} {cause}: give the `out` of a run")
    for loop in filter(None, loops.values()):
        in_order = sorted((result for _, result in loop), key=lambda result: result.number)
        gathered.loops.append((loop[0][0], in_order))
    rows = {path: row for path, read in stored.items() for row in read}
    rows = _share_again(rows, budget) if budget else rows
    gathered.rows = with_decisions({path: _flag_if_stale(path, row) for path, row in rows.items()})
    stale = {row.id for row in gathered.rows if "stale" in row.details}
    for search in gathered.searches:
        if stale & set(search.get("confirmed", [])):
            search["winner"] = None
    if refusals and not gathered.rows:
        raise refusals[0]
    if not seen:
        raise EvalkitError("\n  ".join(gathered.problems))
    return gathered


def _read_result(path: Path, budget: str | None, with_breakdown: bool) -> Row:
    row = read_row(folder := ResultFolder(path), budget)
    if with_breakdown and "changed" in row.details and "breakdown" not in row.details:
        breakdown = conclude(folder).details.get("breakdown")  # an older row does not hold it
        row = replace(row, details=row.details | {"breakdown": breakdown})
    return row


def _share_again(rows: dict[Path, Row], budget: str) -> dict[Path, Row]:
    """Share each sweep's error rate anew, as other rows of it pass under another budget."""
    sweeps: dict[tuple[Path, str, int], dict[Path, Row]] = defaultdict(dict)
    for path, row in rows.items():
        if (share := ResultFolder(path).read_share()).sweep:
            sweeps[path.parent, share.sweep, share.rows][path] = row
    for (_, _, size), sweep_rows in sweeps.items():
        part = share_among(sweep_rows, size, budget)
        for path, row in sweep_rows.items():
            if row.verdict is not Verdict.ERROR:
                rows[path] = conclude(ResultFolder(path), budget, share=part)
    return rows


def _flag_if_stale(path: Path, row: Row) -> Row:
    """Withdraw an approval whose code has been edited. Code that is not here cannot be checked."""
    if row.accuracy_verdict is not Verdict.APPROVED:
        return row
    try:
        edited = [Path(file).name for file in ResultFolder(path).find_edits()]
    except (EvalkitError, OSError):  # result.json alone, which is still worth showing
        return row
    if not edited:
        return row
    unsettled = Verdict.INCONCLUSIVE
    return replace(
        row,
        verdict=unsettled if row.verdict is Verdict.APPROVED else row.verdict,
        accuracy_verdict=unsettled,
        reason=f"stale: it was {row.verdict}, but {edited[0]} has changed since; run it again",
        details=row.details | {"stale": edited},
    )
