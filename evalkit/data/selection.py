"""Draws the checked samples of a job from its records, in seeded random order."""

import contextlib
import heapq
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from evalkit.data import parts
from evalkit.data.column_names import deep_paths
from evalkit.data.columns import (
    BY_MODEL,
    OPTIONAL,
    Cells,
    find_columns,
    find_unused,
    refuse_misnumbered,
)
from evalkit.data.conversations import find_chat_columns
from evalkit.data.harness_tasks import read_documents
from evalkit.data.rows import files_of, measure_sample, read_row
from evalkit.data.sample import BadRowError, MissingFileError, NoTranscriptError, Record, Sample
from evalkit.data.sources import read_records
from evalkit.errors import EvalkitError, MissingDataError
from evalkit.files import FileMemo, digest
from evalkit.job import Data
from evalkit.text import count_of

_LISTED_PROBLEMS = 200
# The columns are guessed from this many rows, and about this many are searched for unread prose.
_FIRST_ROWS, _EXAMPLE_ROWS = 1000, 200


@dataclass(frozen=True)
class Selection:
    samples: list[Sample]
    skipped: list[str]
    # For calibration, and never for the verdict.
    reserved: list[Sample]
    columns: dict[str, str]
    unused_columns: list[str]

    @property
    def fingerprint(self) -> str:
        variations = [s.variation for s in self.samples if s.variation]
        return digest([(s.id, s.digest, s.reference, s.group) for s in self.samples] + variations)

    @property
    def reserved_fingerprint(self) -> str:
        return digest([sample.digest for sample in self.reserved])


@dataclass(frozen=True)
class _Row:
    number: int
    where: str
    sample: Sample


class _Scan:
    """A scan checks every row in one pass, and holds the `keep` that come first in the draw."""

    def __init__(
        self, data: Data, cache_dir: str, keep: int | None, columns: dict[str, str] | None = None
    ) -> None:
        self._data = data
        self._wanted = dict(data.columns)
        if data.reference in ("baseline", "none"):
            self._wanted.pop("reference", None)
        if data.answer == "documents":
            self._wanted.pop("document", None)  # a column of the corpus
        self._paths = deep_paths(self._wanted)
        self.problems: dict[int, tuple[str, BadRowError]] = {}
        self.examples: list[Cells] = []
        self._present: Cells = {}
        self._has_label_zero = False
        records = read_records(data, cache_dir)
        if not (first := list(itertools.islice(records, _FIRST_ROWS))):
            raise EvalkitError(f"data={data.source} has no rows")
        self.columns, cells = columns, [*map(self._spread, first)]
        with contextlib.suppress(EvalkitError):  # a later row may have the missing column
            self.columns = columns or self._find_columns(cells)
        column = (self.columns or {}).get("reference", "") if data.answer == "choice" else ""
        labels = [row.get(column) for row in cells if column]
        self._by_text = 2 * sum(map(parts.is_written_out, labels)) > len(labels)
        rows = self._read(itertools.chain(first, records))
        if data.is_stream:
            self.rows = list(rows)
        else:
            self.rows = heapq.nsmallest(
                keep or 1 << 60, rows, lambda r: _draw_key(r.sample, data.seed)
            )
        self.columns_of_all = self._find_columns([self._present])

    def refuse_labels_from_one(self) -> None:
        """Raise if labels count from 1: skipping bad rows would leave the others off by one."""
        if self.has_problem(parts.PastLastChoiceError) and not self._has_label_zero:
            raise EvalkitError(
                f"the labels in {self._data.source} seem to count from 1: say so with first_label=1"
            )

    def refuse_untranscribed(self) -> None:
        """Raise if the only problem is that some recordings have no transcript."""
        places, errors = zip(*self.problems.values(), strict=True)
        if all(isinstance(error, NoTranscriptError) for error in errors):
            raise EvalkitError(
                f"there is no transcript for {count_of(len(places), 'recording')}, such as "
                f"{places[0]}: {BY_MODEL}, or leave them out with skip_bad_rows=true"
            )

    def has_problem(self, kind: type[BadRowError]) -> bool:
        return any(isinstance(error, kind) for _, error in self.problems.values())

    def _find_columns(self, rows: list[Cells]) -> dict[str, str]:
        if self._data.has_conversations:
            return find_chat_columns([*self.examples, *rows], self._wanted, self._data)
        optional = OPTIONAL | {"reference"} if self._data.has_reference_model else OPTIONAL
        return find_columns(rows, self._wanted, self._data.source, optional=optional)

    def _spread(self, record: Record) -> Cells:
        return parts.spread_fields(record.fields, "choices" in self._data.columns, self._paths)

    def _read(self, records: Iterator[Record]) -> Iterator[_Row]:
        uses: Counter[str] = Counter()
        stride = 1
        for number, record in enumerate(records):
            cells = self._spread(record)
            self._present |= cells
            if number % stride == 0:
                self.examples.append(cells)
                if len(self.examples) > _EXAMPLE_ROWS:
                    self.examples, stride = self.examples[::2], 2 * stride
            if self.columns is None:
                continue
            try:
                sample = read_row(record, cells, self.columns, self._data, number, self._by_text)
            except BadRowError as error:
                self.problems[number] = record.where, error.with_traceback(None)
                continue
            label = cells.get(self.columns.get("reference", ""))
            self._has_label_zero |= (
                isinstance(sample.reference, int) and parts.label_key(label) == "0"
            )
            name = sample.id
            uses[name] += 1
            while uses[name] > 1:
                name = f"{name} #{uses[name]}"
                uses[name] += 1
            yield _Row(
                number, record.where, sample if name == sample.id else replace(sample, id=name)
            )


def select_samples(data: Data, cache_dir: str) -> Selection:
    wanted = keep = data.limit + data.calibration if data.limit and not data.is_stream else None
    if data.is_harness:
        drawn = shuffled(read_documents(data, cache_dir), data.seed)[:wanted]
        used, reserved = reserve(drawn, data.calibration)
        return Selection(used, [], reserved, {}, [])
    scan = _Scan(data, cache_dir, keep)
    if (columns := scan.columns_of_all) != scan.columns:
        scan = _Scan(data, cache_dir, keep, columns)
    scan.refuse_labels_from_one()
    refuse_misnumbered(scan.examples, columns, data.source)
    samples = _measure_rows(scan, wanted, data, cache_dir)
    # Damaged files show only now, and others must take their places.
    while data.skip_bad_rows and wanted and len(samples) < wanted and len(scan.rows) == keep:
        scan = _Scan(data, cache_dir, keep := 4 * len(scan.rows), columns)
        samples = _measure_rows(scan, wanted, data, cache_dir)
    listed = ["{}: {}".format(*scan.problems[number]) for number in sorted(scan.problems)]
    if listed and not (data.skip_bad_rows and samples):
        scan.refuse_untranscribed()
        kind = MissingDataError if scan.has_problem(MissingFileError) else EvalkitError
        raise kind(describe_problems(listed, "or leave them out with skip_bad_rows=true"))
    used, reserved = (samples, []) if data.is_stream else reserve(samples, data.calibration)
    unused = find_unused(scan.examples, columns, data)
    return Selection(
        used if data.is_stream else used[: data.limit], listed, reserved, columns, unused
    )


def list_files(data: Data, cache_dir: str) -> list[Path]:
    """Return the files that the first samples of the draw name. No clip or image is opened."""
    scan = _Scan(data, cache_dir, data.limit and data.limit + data.calibration)
    return [path for row in scan.rows for path in files_of(row.sample, data).values()]


def _measure_rows(scan: _Scan, wanted: int | None, data: Data, cache_dir: str) -> list[Sample]:
    samples: list[Sample] = []
    with FileMemo(cache_dir, f"files {data.file_parts} {data.source}") as memo:
        for row in scan.rows:
            if len(samples) == wanted:
                break
            try:
                samples.append(measure_sample(row.sample, data, memo))
            except BadRowError as error:
                scan.problems[row.number] = row.where, error
    return samples


def reserve(samples: list[Sample], count: int) -> tuple[list[Sample], list[Sample]]:
    """Split into the verdict's samples and the last `count`, less any that repeat the former.

    A long recording counts as its pieces.
    """
    taken = itertools.accumulate((sample.pieces for sample in samples[::-1]), initial=0)
    used = samples[: max(0, len(samples) - sum(pieces < count for pieces in taken))]
    used_digests = {sample.digest for sample in used}
    reserved = [sample for sample in samples[len(used) :] if sample.digest not in used_digests]
    if count and not (used and reserved):
        raise EvalkitError(
            f"of {count_of(len(samples), 'sample')}, none is left to judge on or to calibrate on: "
            f"give more, or change calibration={count}"
        )
    return used, reserved


def shuffled(samples: list[Sample], seed: int) -> list[Sample]:
    return sorted(samples, key=lambda sample: _draw_key(sample, seed))


def _draw_key(sample: Sample, seed: int) -> str:
    """Return a hash to sort by: the draw is the same across versions, a smaller limit a prefix."""
    return digest(seed, sample.id)


def describe_problems(problems: list[str], remedy: str) -> str:
    # A line break in a row's own text must not pass for the start of another row.
    shown = [problem.replace("\n", "\\n") for problem in problems[:_LISTED_PROBLEMS]]
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown):,} more")
    count = count_of(len(problems), "bad row")
    return "\n  ".join([f"{count} in the data; fix them, {remedy}".removesuffix(", "), *shown])
