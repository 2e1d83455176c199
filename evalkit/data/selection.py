"""Records to the checked samples of a job, in seeded random order."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evalkit.data import parts
from evalkit.data.audio import probe_audio
from evalkit.data.columns import find_columns, find_unused, read_cell
from evalkit.data.sample import BadRowError, Record, Sample
from evalkit.data.sources import read_records
from evalkit.errors import EvalkitError
from evalkit.files import FileMemo, digest
from evalkit.job import Data

_REFERENCES: dict[str, Any] = {
    "text": parts.read_text_part,
    "texts": parts.read_texts,
    "label": parts.read_label,
}
_LISTED_PROBLEMS = 200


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
        return digest([(s.id, s.digest, s.reference, s.group) for s in self.samples])

    @property
    def reserved_fingerprint(self) -> str:
        return digest([sample.digest for sample in self.reserved])


def select_samples(data: Data, cache_dir: str) -> Selection:
    records = list(read_records(data, cache_dir))
    if not records:
        raise EvalkitError(f"data={data.source} has no rows")
    cells = [parts.spread_fields(record.fields, "choices" in data.columns) for record in records]
    unlabelled = data.reference == "baseline"
    wanted = {p: names for p, names in data.columns.items() if p != "reference" or not unlabelled}
    columns = find_columns(cells, wanted, data.source)
    problems: dict[int, str] = {}
    rows = {}
    for number, record in enumerate(records):
        try:
            rows[number] = _read_row(record, cells[number], columns, data, number)
        except BadRowError as error:
            problems[number] = str(error)
    _tell_apart(rows)
    is_stream = data.answer == "stream"
    order = list(rows) if is_stream else sorted(rows, key=lambda n: _place(rows[n], data.seed))
    samples: list[Sample] = []
    with FileMemo(cache_dir, f"audio {data.source}") as memo:
        for number in order:
            if data.limit and len(samples) == data.limit + data.calibration and not is_stream:
                break
            try:
                samples.append(_measure(rows[number], memo))
            except BadRowError as error:
                problems[number] = str(error)
    listed = [f"{records[number].where}: {problems[number]}" for number in sorted(problems)]
    if listed and not (data.skip_bad_rows and samples):
        raise EvalkitError(describe_problems(listed, "or leave them out with skip_bad_rows=true"))
    used, reserved = (samples, []) if is_stream else reserve(samples, data.calibration)
    unused = find_unused(cells, columns, data.columns.get("reference", []))
    return Selection(used, listed, reserved, columns, unused)


def reserve(samples: list[Sample], count: int) -> tuple[list[Sample], list[Sample]]:
    """The verdict's samples, and the last `count`, less any that repeat one of the others."""
    used = samples[: max(0, len(samples) - count)]
    known = {sample.digest for sample in used}
    reserved = [sample for sample in samples[len(used) :] if sample.digest not in known]
    if count and not (used and reserved):
        raise EvalkitError(
            f"{len(samples):,} samples leave none to judge on, or no others to calibrate on: "
            f"give more data, or change calibration={count}"
        )
    return used, reserved


def shuffled(samples: list[Sample], seed: int) -> list[Sample]:
    return sorted(samples, key=lambda sample: _place(sample, seed))


def _place(sample: Sample, seed: int) -> str:
    """Ordering by a hash keeps the draw the same across versions, and a smaller limit a prefix."""
    return digest(seed, sample.id)


def describe_problems(problems: list[str], remedy: str) -> str:
    shown = problems[:_LISTED_PROBLEMS]
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown):,} more")
    count = f"{len(problems):,} bad row{'s' * (len(problems) > 1)}"
    return "\n  ".join([f"{count} in the data; fix them, {remedy}".removesuffix(", "), *shown])


def _read_row(
    record: Record, fields: dict[str, Any], columns: dict[str, str], data: Data, number: int
) -> Sample:
    if record.problem:
        raise BadRowError(record.problem)
    cells = {part: read_cell(fields, column) for part, column in columns.items()}
    for part, value in cells.items():
        if value is None and part not in ("id", "group"):
            raise BadRowError(f"no {columns[part]}")
    name, group = (parts.read_name(cells.pop(part, None)) for part in ("id", "group"))
    reference = cells.pop("reference", None)
    inputs = {p: _read_input(p, cell, columns[p], record, data) for p, cell in cells.items()}
    if not cells:  # a task that names no inputs gets every other column
        inputs = {key: value for key, value in fields.items() if key not in columns.values()}
    if "audio" in cells:
        name = name or parts.read_name(cells["audio"] if isinstance(cells["audio"], str) else None)
        name = name and name.replace("\\", "/")
        inputs |= parts.find_span(fields)
    if reference is not None:
        column = columns["reference"]
        if data.answer == "choice":
            letters = fields.get(f"{columns['choices']}.label")
            reference = parts.read_choice_label(reference, column, inputs["choices"], letters)
        else:
            reference = _REFERENCES[data.answer](reference, column)
    return Sample(name or f"row {number + 1}", inputs, reference, group, 0, "")


def _read_input(part: str, cell: Any, column: str, record: Record, data: Data) -> Any:
    if part == "audio":
        return parts.find_audio(cell, record.folder)
    if part == "choices":
        return parts.read_choices(cell, column)
    if part == "input" and isinstance(cell, list):
        return parts.read_messages(cell, column)
    if data.answer == "stream":
        return cell if isinstance(cell, str) else parts.read_text_part(cell, column)
    text = parts.read_text_part(cell, column)
    if not text.strip() and part != "pair":
        raise BadRowError(f"{column} is empty")
    return text


def _tell_apart(rows: dict[int, Sample]) -> None:
    seen: Counter[str] = Counter()
    for number, sample in rows.items():
        seen[sample.id] += 1
        if seen[sample.id] > 1:
            rows[number] = replace(sample, id=f"{sample.id} #{seen[sample.id]}")


def _measure(sample: Sample, memo: FileMemo) -> Sample:
    if "audio" not in sample.input:
        length = sum(len(str(value)) for value in sample.input.values())
        return replace(sample, length=length, digest=digest(sample.input))
    try:
        facts = memo.get(Path(sample.input["audio"]), probe_audio)
    except OSError as error:
        raise BadRowError(f"{sample.input['audio']} cannot be read: {error.strerror}") from None
    start, end = sample.input.get("start", 0), sample.input.get("end", facts["seconds"])
    if start >= facts["seconds"] or end > facts["seconds"] + 0.5:
        raise BadRowError(f"the part ends after the file's {facts['seconds']:.2f} s")
    return replace(sample, length=end - start, digest=digest(facts["digest"], start, end))
