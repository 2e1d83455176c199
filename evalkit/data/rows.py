"""Turns one record into one checked sample."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from evalkit.data import parts
from evalkit.data.audio import count_channels, probe_audio
from evalkit.data.columns import Cells, read_cell
from evalkit.data.conversations import read_chat_cells, read_turns
from evalkit.data.images import probe_image
from evalkit.data.sample import (
    BadRowError,
    FileFacts,
    NoTranscriptError,
    Record,
    Sample,
    column_key,
)
from evalkit.data.transcripts import drop_times
from evalkit.files import FileMemo, digest, digest_file
from evalkit.job import Data

# How each kind of value is read. A task's YAML names its parts, and the kind of its `answer`.
_REFERENCES: dict[str, Any] = {
    "text": parts.read_text_part,
    "texts": parts.read_texts,
    "label": parts.read_label,
    "number": parts.read_number,
    "tags": parts.read_words,
    "documents": lambda grades, _: grades,
}
_SHOWN_CHARACTERS = 300
# A manifest's duration is rounded, so one this near the file's length means the whole file.
_ROUNDING_SECONDS = 0.1


def read_row(
    record: Record, fields: Cells, columns: dict[str, str], data: Data, number: int, by_text: bool
) -> Sample:
    """Return the record as a sample, without the length and digest that `measure_sample` adds."""
    if record.problem:
        raise BadRowError(record.problem) if isinstance(record.problem, str) else record.problem
    if data.has_conversations:
        cells = read_chat_cells(fields, columns, data)
    else:
        cells = {p: read_cell(fields, column, p == "choices") for p, column in columns.items()}
    # A blank may be silence, but as a placeholder it would reward a variant that says nothing.
    if data.has_reference_model and not str(cells.get("reference") or "").strip():
        cells.pop("reference", None)
    if "audio" in cells and cells.get("reference", "") is None:
        raise NoTranscriptError("no transcript")
    for part, value in cells.items():
        if value is None and part not in ("id", "group", "language"):
            raise BadRowError(f"no {columns[part]}")
    name, group = (parts.read_name(cells.pop(part, None)) for part in ("id", "group"))
    reference = cells.pop("reference", None)
    inputs = {p: _read_input(p, cell, columns.get(p, p), record, data) for p, cell in cells.items()}
    if not cells:  # a task that names no inputs gets every other column
        inputs = {key: value for key, value in fields.items() if key not in columns.values()}
        for part in map(column_key, data.file_columns):
            inputs[part] = parts.find_file(inputs.get(part), record.folder)
    for part in {"audio", "image"}.intersection(cells, data.file_parts):
        name = name.replace("\\", "/") if name else parts.name_file(cells[part])
    if "audio" in cells:
        inputs |= parts.find_span(fields)
    if reference is not None and data.answer == "choice":
        letters = parts.read_choice_names(cells["choices"])
        reference = parts.read_choice_label(
            reference, columns["reference"], inputs["choices"], letters, data.first_label, by_text
        )
    elif reference is not None:
        reference = _REFERENCES[data.answer](reference, columns["reference"])
        if "audio" in cells:  # a silent clip has a blank transcript
            reference = drop_times(reference) if data.answer == "text" else reference
        elif data.answer != "number":
            refuse_blank(reference, columns["reference"], may_abstain="context" in cells)
    return Sample(name or f"row {number + 1}", inputs, reference, group, 0, "")


def refuse_blank(reference: str | list[str], column: str, may_abstain: bool) -> None:
    """Refuse an empty reference: both sides would get the row wrong, and so seem to agree."""
    if not "".join(reference).strip() and not (may_abstain and reference == []):
        hint = ": write [] for a question that has no answer" if may_abstain else ""
        raise BadRowError(f"{column} is empty{hint}")


def files_of(sample: Sample, data: Data) -> dict[str, Path]:
    wanted = {*map(column_key, data.file_parts)}
    return {part: Path(path) for part, path in sample.input.items() if column_key(part) in wanted}


def measure_sample(sample: Sample, data: Data, memo: FileMemo) -> Sample:
    """Add a sample's length and digest. A file counts by its content, so it may be moved."""
    files = {part: _probe(part, path, memo) for part, path in files_of(sample, data).items()}
    hashes: dict[str, Any] = {p: facts["digest"] for p, facts in files.items() if p != "audio"}
    if data.answer == "documents":  # the task reads its text later
        hashes["encoding"] = data.encoding
        hashes |= {"document": data.columns["document"]} if "document" in data.columns else {}
    if "audio" not in files:
        length = sum(len(str(value)) for part, value in sample.input.items() if part not in files)
        shown = " | ".join(
            shorten(str(value))
            for part, value in sample.input.items()
            if part != "corpus" or part not in files
        )
        return replace(sample, length=length, digest=digest(sample.input | hashes), shown=shown)
    clip, facts, path = dict(sample.input), files["audio"], Path(sample.input["audio"])
    if (at_most := clip.pop("at_most", facts["seconds"])) < facts["seconds"] - _ROUNDING_SECONDS:
        clip["end"] = at_most
    start, end = clip.get("start", 0), clip.get("end", facts["seconds"])
    if start >= facts["seconds"] or end > facts["seconds"] + 0.5:
        raise BadRowError(f"the part ends after the file's {facts['seconds']:.2f} s")
    channel = [clip["channel"]] if "channel" in clip else []
    if channel and channel[0] >= count_channels(path):
        raise BadRowError(f"{path} has no channel {channel[0]}: they count from 0")
    return replace(
        sample,
        input=clip,
        length=end - start,
        digest=digest(
            facts["digest"], start, end, *channel, *filter(None, [clip.get("language"), hashes])
        ),
        shown=f"{path}, {start:g} to {end:.1f} s",
    )


def _probe(part: str, path: Path, memo: FileMemo) -> FileFacts:
    probe = {"audio": probe_audio, "image": probe_image}.get(part)
    try:
        return memo.get(path, probe or (lambda file: {"digest": digest_file(file)}))
    except OSError as error:
        raise BadRowError(f"{path} cannot be read: {error.strerror}") from None


def _read_input(part: str, cell: Any, column: str, record: Record, data: Data) -> Any:
    if part == "language":
        return parts.read_name(cell)
    if part in data.file_parts:
        return parts.find_file(cell, record.folder)
    if part == "words" and data.answer == "tags":
        return parts.read_words(cell, column)
    if part == "choices":
        return parts.read_choices(cell, column)
    if data.has_conversations and isinstance(cell, list):
        return cell
    if part == "input" and (turns := read_turns(cell, column, data)):
        return turns
    if data.is_stream:
        return cell if isinstance(cell, str) else parts.read_text_part(cell, column)
    text = parts.read_text_part(cell, column)
    if not text.strip() and part != "pair":
        raise BadRowError(f"{column} is empty")
    return text


def shorten(text: str) -> str:
    """Cut out a long text's middle: rows often share their start, and differ at their end."""
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
