"""Decides which of the data's columns give each part of a sample, and which go unread."""

import glob
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

from evalkit.data.column_names import column_numbers, joined_names
from evalkit.data.parts import is_choice_column, read_text_part
from evalkit.data.sample import BadRowError, column_key
from evalkit.errors import EvalkitError
from evalkit.job import Data, Draw
from evalkit.scoring.normalizers import is_unspaced

Cells = dict[str, Any]
OPTIONAL = {"id", "group", "pair", "target", "language", "tools", "system"}
BY_MODEL = "let a stronger model transcribe them, as in reference=openai/whisper-small"
NOT_INPUTS = {"id", "group", "reference"}
# Columns whose names begin so are no input. The second kind may be, where the answer is a label.
_ANSWERS = ("reference", "label", "rationale", "explanation", "rejected")
_FREE_ANSWERS = ("answer", "solution")
# Fewer words than this in a row are a tag, unless the column's name says otherwise.
_PROSE_WORDS = 3
_INPUT_NAME = re.compile(r"(context|passage|evidence|premise|instruction|input|question)s?")
# A long name of a publisher, a place or a day is still no input.
_FACT_NAME = re.compile(
    r"(.*[._])?(id|date|time|timestamp|at|source|origin|author|url|file|path|licen[cs]e|domain|"
    r"subject|category|split|type)(_name)?"
)
_FACT_WORDS = 8


def find_columns(
    rows: list[Cells],
    wanted: dict[str, list[str]],
    source: str,
    flag: str | None = None,
    optional: Collection[str] = OPTIONAL,
) -> dict[str, str]:
    """Return, for each part of a sample, the first of its usual names that the data has.

    `flag` is how a command that takes no keys names a part's column.
    """
    present = dict.fromkeys(name for row in rows for name in row)
    columns: dict[str, str] = {}
    # A column that the user named is not up for another part's guess.
    for part, names in sorted(wanted.items(), key=lambda entry: len(entry[1]) > 1):
        taken = _names_used_by(columns.values())
        free = [key for key in map(column_key, names) if key not in taken]
        if matches := [k for k in free if k in present or set(joined_names(k)) <= present.keys()]:
            columns[part] = matches[0]
        elif present and (part not in optional or len(names) == 1):
            remedy = (
                f"name it with {flag.format(part)}" if flag else _remedy(part, "audio" in wanted)
            )
            raise EvalkitError(
                f"{source} has no column for the {part} (looked for {', '.join(names[:12])}; "
                f"it has {', '.join(name[:30] for name in list(present)[:20])}): {remedy}"
            )
    return columns


def required_parts(data: Data) -> list[str]:
    optional = {"group", "input"} if "prediction" in data.columns else OPTIONAL
    if data.answer == "documents":
        optional = {"title"}
    if data.reference != "labels":
        optional = optional | {"reference"}
    return [part for part in data.columns if part not in optional]


def refuse_misnumbered(rows: list[Cells], columns: dict[str, str], source: str) -> None:
    """Refuse a column of numbers as a text. Whoever counts from 0 names the id before it."""
    for part, column in columns.items():
        cells = [str(row.get(column)) for row in rows]
        is_numeric = all(re.fullmatch(r"-?[\d.]+", cell) for cell in cells)
        if part not in NOT_INPUTS and column_numbers([column]) and is_numeric:
            raise EvalkitError(
                f"column {column} of {source} holds only numbers, so it is not the {part}: "
                "columns count from 1. If it is, name it in a header"
            )


def read_cell(row: Cells, column: str, as_list: bool = False) -> Any:
    """Return a cell. `first+second` joins columns' texts, or lists of them, with blank lines."""
    if column in row or "+" not in column:
        return row.get(column)
    for name in (names := joined_names(column)):
        if row.get(name) is None:
            raise BadRowError(f"no {name}")
    cells = [(name, row[name] if isinstance(row[name], list) else [row[name]]) for name in names]
    texts = [read_text_part(item, name) for name, items in cells for item in items]
    return texts if as_list else "\n\n".join(text for text in texts if text.strip())


def find_unused(rows: list[Cells], columns: dict[str, str], data: Data) -> list[str]:
    """Return the columns of prose that nothing reads. They may hold half of the model's input."""
    inputs = [column for part, column in columns.items() if part not in NOT_INPUTS]
    is_media = not {"audio", "image"}.isdisjoint(data.file_parts)
    if is_media or not inputs:  # a task that names no inputs gets every column
        return []
    references = data.columns.get("reference", [])
    taken = _names_used_by(columns.values())
    ignored = [*map(glob.escape, taken), *map(column_key, references + data.ignore_columns)]
    answers = _ANSWERS + (_FREE_ANSWERS if data.answer != "label" else ())
    ignored += [f"{name}.*" for name in ignored] + [f"{start}*" for start in answers]
    read = _names_used_by(inputs)
    texts: dict[str, list[str]] = {}
    for row in rows:
        given = " ".join(_prose(row.get(name)) for name in read)
        for name, cell in row.items():
            # An object's own values are columns too.
            if not isinstance(cell, dict) and (text := _prose(cell)[:200].strip()) not in given:
                texts.setdefault(name, []).append(text)
    gathered = columns.get("choices") == "choices"
    return [
        name
        for name, unread in texts.items()
        if not any(fnmatchcase(name, pattern) for pattern in ignored)
        and not any(path.startswith((f"{name}[", f"{name}.")) for path in taken)
        and not (gathered and is_choice_column(name))
        and _looks_like_input(name, unread)
    ]


def describe_unused(data: Data, draw: Draw) -> str:
    columns, unused = draw.columns_found, draw.columns_unused
    inputs = [part for part in columns if part not in NOT_INPUTS]
    part = next((part for part in inputs if part not in OPTIONAL), inputs[0])
    advice = f"set columns.{part}={unused[0]}+{columns[part]}"
    if "pair" in data.columns and "pair" not in columns:
        advice += f" (or columns.pair={unused[0]}, for a model of two texts)"
    elif columns[part] == "messages":
        advice = "make it one of the messages"
    seen, others = (", ".join(names[:5]) for names in ([columns[p] for p in inputs], unused))
    ignored = ",".join([*data.ignore_columns, *unused])
    ignored = f"'ignore_columns=[{ignored}]'" if "," in ignored else f"ignore_columns={ignored}"
    return (
        f"the model would be given {seen}, and not the column {others}: if that is input, "
        f"{advice}; if not, set {ignored}"
    )


def _names_used_by(columns: Iterable[str]) -> set[str]:
    return {name for column in columns for name in (column, *joined_names(column))}


def _prose(cell: Any) -> str:
    if isinstance(cell, list | dict):
        return " ".join(map(_prose, cell.values() if isinstance(cell, dict) else cell))
    return cell if isinstance(cell, str) else ""


def _looks_like_input(name: str, texts: list[str]) -> bool:
    word = r"[^\W\d_]{2}" if is_unspaced(texts) else r"(?<!\S)[^\W\d_]"
    least = _FACT_WORDS if _FACT_NAME.fullmatch(name) else _PROSE_WORDS
    least = 1 if _INPUT_NAME.fullmatch(name) else least
    return len(re.findall(word, " ".join(texts))) >= least * len(texts)


def _remedy(part: str, is_speech: bool) -> str:
    remedy = f"name it with columns.{part}=NAME"
    if part == "audio":
        return f"{remedy}; if it is not speech, set task= (the default is asr)"
    if part != "reference":
        return remedy
    if is_speech:
        return f"{remedy}, put a .txt, .srt or .vtt beside each recording, or {BY_MODEL}"
    return f"{remedy}, or do without labels by reference=baseline"
