"""Everything that some folders hold. What is damaged is named, and the rest is kept."""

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
    climbs: list[tuple[str, list[TryResult]]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def gather(
    folders: list[Path],
    budget: str | None,
    with_breakdown: bool,
    try_drawing: Callable[[Any], object],
) -> Gathered:
    """Read what the folders hold. What `try_drawing` raises for counts as damaged."""
    found, seen = Gathered(), set()

    def add(path: Path, target: list[Any], read: Callable[[Path], Any]) -> None:
        if (real := os.path.realpath(path)) in seen:
            return
        seen.add(real)
        try:
            try_drawing(content := read(path))
            target.append(content)
        except UsageError as error:  # such as a budget in pp for a perplexity
            refusals.append(error)
            found.problems.append(f"{path}: {error}")
        except (EvalkitError, OSError) as error:
            found.problems.append(str(error))
        except _SHAPE_ERRORS:
            found.problems.append(f"{path} is damaged: restore it, or remove it")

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
            add(path, found.searches, read_json)
        explanations = [file for file in files if file.name.startswith("explain-")]
        for path in explanations:
            add(path, found.explanations, read_json)
        tries = [file for file in files if file.name == TRY_FILE]
        for path in tries:
            add(path, loops[path.parents[1].resolve()], read_try)
        if not (results or searches or explanations or tries):
            cause = "holds no results" if folder.is_dir() else "is not a folder"
            found.problems.append(f"{folder} {cause}: give the `out` of a run")
    for loop in filter(None, loops.values()):
        found.climbs.append((loop[0][0], sorted((own for _, own in loop), key=lambda a: a.number)))
    rows = {path: row for path, read in stored.items() for row in read}
    rows = _share_again(rows, budget) if budget else rows
    found.rows = with_decisions({p: _apply_edits(ResultFolder(p), row) for p, row in rows.items()})
    stale = {row.id for row in found.rows if "stale" in row.details}
    for search in (search for search in found.searches if stale & set(search.get("confirmed", []))):
        search["winner"] = None
    if refusals and not found.rows:
        raise refusals[0]
    if not seen:
        raise EvalkitError("\n  ".join(found.problems))
    return found


def _read_result(path: Path, budget: str | None, with_breakdown: bool) -> Row:
    row = read_row(folder := ResultFolder(path), budget)
    if with_breakdown and "changed" in row.details and "breakdown" not in row.details:
        breakdown = conclude(folder).details.get("breakdown")  # an older row does not hold it
        row = replace(row, details=row.details | {"breakdown": breakdown})
    return row


def _share_again(rows: dict[Path, Row], budget: str) -> dict[Path, Row]:
    """Under another budget, other rows of a sweep pass, and so each gets another share."""
    sweeps: dict[tuple[Path, str, int], dict[Path, Row]] = defaultdict(dict)
    for path, row in rows.items():
        if (share := ResultFolder(path).read_share()).sweep:
            sweeps[path.parent, share.sweep, share.rows][path] = row
    for (_, _, size), own in sweeps.items():
        part = share_among(own, size, budget)
        for path in (path for path, row in own.items() if row.verdict is not Verdict.ERROR):
            rows[path] = conclude(ResultFolder(path), budget, share=part)
    return rows


def _apply_edits(folder: ResultFolder, row: Row) -> Row:
    """What was approved is the code as it was. Code that is not on this machine cannot be told."""
    if row.accuracy_verdict is not Verdict.APPROVED:
        return row
    try:
        edited = [Path(path).name for path in folder.find_edits()]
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
