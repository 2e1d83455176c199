"""One record to one checked sample."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from evalkit.data import parts
from evalkit.data.audio import count_channels, probe_audio
from evalkit.data.columns import Cells, read_cell
from evalkit.data.sample import BadRowError, Record, Sample
from evalkit.files import FileMemo, digest
from evalkit.job import Data

# How each kind of value is read. A task's YAML names its parts, and the kind of its `answer`.
_REFERENCES: dict[str, Any] = {
    "text": parts.read_text_part,
    "texts": parts.read_texts,
    "label": parts.read_label,
}
_SHOWN_CHARACTERS = 300
# A manifest's duration is rounded, so one this near the file's length means the whole file.
_ROUNDING_SECONDS = 0.1


def read_row(
    record: Record, fields: Cells, columns: dict[str, str], data: Data, number: int
) -> Sample:
    """Without its length and digest, which `measure_sample` adds."""
    if record.problem:
        raise BadRowError(record.problem) if isinstance(record.problem, str) else record.problem
    cells = {part: read_cell(fields, column) for part, column in columns.items()}
    for part, value in cells.items():
        if value is None and part not in ("id", "group", "language"):
            raise BadRowError(f"no {columns[part]}")
    name, group = (parts.read_name(cells.pop(part, None)) for part in ("id", "group"))
    reference = cells.pop("reference", None)
    inputs = {p: _read_input(p, cell, columns[p], record, data) for p, cell in cells.items()}
    if not cells:  # a task that names no inputs gets every other column
        inputs = {key: value for key, value in fields.items() if key not in columns.values()}
    if "audio" in cells:
        name = name.replace("\\", "/") if name else parts.name_audio(cells["audio"])
        inputs |= parts.find_span(fields)
    if reference is not None and data.answer == "choice":
        letters = parts.read_choice_names(cells["choices"])
        reference = parts.read_choice_label(
            reference, columns["reference"], inputs["choices"], letters, data.first_label
        )
    elif reference is not None:
        reference = _REFERENCES[data.answer](reference, columns["reference"])
        if "audio" not in cells:  # a silent clip has a blank transcript
            refuse_blank(reference, columns["reference"], may_abstain="context" in cells)
    return Sample(name or f"row {number + 1}", inputs, reference, group, 0, "")


def refuse_blank(reference: str | list[str], column: str, may_abstain: bool) -> None:
    """Both sides would get an unlabelled row wrong, and so seem to agree."""
    if not "".join(reference).strip() and not (may_abstain and reference == []):
        hint = ": write [] for a question that has no answer" if may_abstain else ""
        raise BadRowError(f"{column} is empty{hint}")


def measure_sample(sample: Sample, memo: FileMemo) -> Sample:
    if "audio" not in sample.input:
        length = sum(len(str(value)) for value in sample.input.values())
        shown = " | ".join(shorten(str(value)) for value in sample.input.values())
        return replace(sample, length=length, digest=digest(sample.input), shown=shown)
    clip = dict(sample.input)
    try:
        facts = memo.get(path := Path(clip["audio"]), probe_audio)
    except OSError as error:
        raise BadRowError(f"{path} cannot be read: {error.strerror}") from None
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
        digest=digest(facts["digest"], start, end, *channel, *filter(None, [clip.get("language")])),
        shown=f"{path}, {start:g} to {end:.1f} s",
    )


def _read_input(part: str, cell: Any, column: str, record: Record, data: Data) -> Any:
    if part == "language":
        return parts.read_name(cell)
    if part == "audio":
        return parts.find_audio(cell, record.folder)
    if part == "choices":
        return parts.read_choices(cell, column)
    if part == "input" and (turns := parts.find_turns(cell)) is not None:
        return parts.read_messages(turns, column)
    if data.is_stream:
        return cell if isinstance(cell, str) else parts.read_text_part(cell, column)
    text = parts.read_text_part(cell, column)
    if not text.strip() and part != "pair":
        raise BadRowError(f"{column} is empty")
    return text


def shorten(text: str) -> str:
    """Both ends are kept: rows often share their start, and differ at their end."""
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
