"""Reads a row's cells as the parts of a sample, and checks each for what it must be."""

import ast
import contextlib
import json
import math
import re
import string
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evalkit.data.column_names import follow_path
from evalkit.data.sample import BadRowError, MissingFileError, column_key
from evalkit.data.textfile import MAX_ROW_CHARACTERS, TOO_LONG

_CHOICE_COLUMN = re.compile(r"(?:(?:sol|choice|option|ending|answer)_?(\d+|[a-z])|([a-j]))")
# Where the reader of Kaldi's segments puts a channel's number.
CHANNEL = "segment_channel"
MAX_WORDS = 20_000
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ARRAY = re.compile(rf"\s*\[\s*(?:(?:{_QUOTED})\s*)+\]\s*")
_NUMBERS = re.compile(r"\[[\d\s,]+\]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def spread_fields(
    fields: dict[str, Any], gather_choices: bool, paths: Iterable[str] = ()
) -> dict[str, Any]:
    """Return the cells by column key, with nested ones, `paths`, and `sol1, sol2` as `choices`."""
    spread = {column_key(name): value for name, value in fields.items()}
    for name, value in list(spread.items()):
        if isinstance(value, dict):
            spread |= {f"{name}.{column_key(key)}": item for key, item in value.items()}
    for path in paths:
        if path not in spread and (value := follow_path(spread, path)) is not None:
            spread[path] = value
    if gather_choices and "choices" not in spread:
        names = [name for name in spread if is_choice_column(name)]
        choices = [spread[name] for name in sorted(names, key=lambda name: (len(name), name))]
        while choices and choices[-1] in (None, ""):
            choices.pop()
        spread |= {"choices": choices} if len(names) > 1 else {}
    return spread


def is_choice_column(name: str) -> bool:
    return bool(_CHOICE_COLUMN.fullmatch(name)) and name != "answers"


def read_text_part(value: Any, column: str) -> str:
    if not isinstance(value, str | int | float) or value != value:
        raise BadRowError(f"{column} is not text")
    if len(text := str(value)) > MAX_ROW_CHARACTERS:
        raise BadRowError(TOO_LONG)
    if _SURROGATE.search(text):
        raise BadRowError(f"{column} holds half a Unicode character")
    return text


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_turn, value))


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def read_texts(value: Any, column: str) -> list[str]:
    """Read one text, a list, or SQuAD's forms of one; in a table, any of these written out."""
    value = parse_written(value)
    value = value.get("text") if isinstance(value, dict) else value
    items = value if isinstance(value, list) else [value]
    return [read_text_part(i.get("text") if isinstance(i, dict) else i, column) for i in items]


def read_choices(value: Any, column: str) -> list[str]:
    choices = read_texts(value, column)
    if len(choices) < 2 or not all(choice.strip() for choice in choices):
        raise BadRowError(f'{column} must list two or more texts, as in ["yes", "no"]')
    return choices


def read_label(value: Any, column: str) -> str:
    if not (label := read_text_part(value, column).strip()):
        raise BadRowError(f"{column} is empty")
    return label


def read_number(value: Any, column: str) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := _number(value)):
            return number
    raise BadRowError(f"{column} {str(value)[:40]!r} is not a number")


def read_words(value: Any, column: str) -> list[str]:
    """Read words or tags: a list, also one written out, or a text with spaces between them."""
    if isinstance(value := parse_written(value), str):
        value = re.findall(r"[^\s,\[\]]+", value) if _NUMBERS.fullmatch(value) else value.split()
    if not isinstance(value, list) or not value:
        raise BadRowError(f"{column} must be a list that is not empty")
    if len(value) > MAX_WORDS:
        raise BadRowError(f"{column} is over the limit of {MAX_WORDS:,} words: split it")
    return [read_text_part(item, column) for item in value]


def read_name(value: Any) -> str | None:
    """Read an id or a group. A spreadsheet's 7.0 is 7."""
    return None if value is None else re.sub(r"^(\d+)\.0$", r"\1", str(value).strip()) or None


def label_key(label: Any) -> str:
    """Normalize a label: any letter case, and a spreadsheet's 1.0 is 1. But 5,000 is not 5."""
    return re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", str(label).strip().casefold())


class PastLastChoiceError(BadRowError):
    """The label is one too large, as it is where labels count from 1."""


def read_choice_names(value: Any) -> list[Any] | None:
    """Return the labels that the choices themselves carry, as in ARC."""
    value = parse_written(value)
    if isinstance(value, list) and all(isinstance(i, dict) and "label" in i for i in value):
        return [item["label"] for item in value]
    names = value.get("label") if isinstance(value, dict) else None
    return names if isinstance(names, list) else None


def read_choice_label(
    value: Any,
    column: str,
    choices: list[str],
    letters: list[Any] | None,
    first: int,
    by_text: bool,
) -> int:
    """Return the index named by a number from `first`, a letter, or text, which wins `by_text`."""
    key = label_key(label := read_label(value, column))
    texts, written = [*map(label_key, choices)], [choice.strip() for choice in choices]
    if letters is not None:
        readings = [[label_key(letter) for letter in letters[: len(choices)]]]
    else:
        readings = [
            [str(first + n) for n in range(len(choices))],
            list(string.ascii_lowercase[: len(choices)]),
        ]
    indices = [reading.index(key) for reading in readings if key in reading]
    is_written_number = isinstance(value, str) and key.isdigit() and letters is None
    if indices and is_written_number and key in texts and texts.index(key) != indices[0]:
        raise BadRowError(f"{column} {key} is both a number and a choice's text: use letters")
    if key in texts and (not indices or (by_text and letters is None)):
        return written.index(label) if label in written else texts.index(key)
    if not indices:
        is_next = letters is None and not first and key == str(len(choices))
        raise (PastLastChoiceError if is_next else BadRowError)(
            f"{column} {str(value)[:40]} is none of the {len(choices)} choices: "
            f"give a number from {first}, a letter or the choice's text"
        )
    return indices[0]


def is_written_out(label: Any) -> bool:
    """Tell whether a choice's label is neither a number nor a letter."""
    return isinstance(label, str) and not re.fullmatch(r"[a-z]?|\d+", label_key(label))


def name_file(cell: Any) -> str | None:
    """Return an id for a file that has none, which is the same on every machine."""
    name = cell.get("name") if isinstance(cell, dict) else cell
    return read_name(name.replace("\\", "/")) if isinstance(name, str) else None


def find_file(name: Any, folder: Path) -> str:
    name = name.get("path") if isinstance(name, dict) else name
    if not isinstance(name, str) or not name.strip():
        raise BadRowError("the file's path is empty or is not text")
    tidy = name.strip().replace("\\", "/")
    spellings = [name, tidy, *(unicodedata.normalize(form, tidy) for form in ("NFC", "NFD"))]
    # Common Voice keeps its files in clips/, and LJSpeech in wavs/. Kaldi and NeMo start from here.
    for place in (folder, folder / "clips", folder / "wavs", folder / "images", Path()):
        for spelling in dict.fromkeys(spellings):
            try:
                if (path := place / Path(spelling).expanduser()).is_file():
                    return str(path.absolute())
            except (OSError, ValueError, RuntimeError):
                break
    is_here = Path(tidy).is_absolute() or folder.absolute() == Path.cwd()
    elsewhere = "" if is_here else ", nor from the working folder"
    raise MissingFileError(f"{folder / name[:300]} does not exist{elsewhere}")


def find_span(fields: dict[str, Any]) -> dict[str, float]:
    """Return the clip's part of its file, from NeMo's offset and duration or Kaldi's segments."""
    first = fields.get("offset", fields.get("start_time"))
    try:
        if first in (None, ""):
            # Other manifests have a duration too, but only as a fact, and in any unit.
            length = _number(fields.get("duration") or 0) if "audio_filepath" in fields else 0
            return {"at_most": length} if length > 0 else {}
        start = _number(first)
        if "offset" in fields:
            end = start + _number(fields.get("duration") or math.inf)
        else:
            end = _number(fields.get("end_time") or math.inf)
    except (TypeError, ValueError):
        raise BadRowError("the clip's start and length must be seconds") from None
    if not 0 <= start < end:
        raise BadRowError(f"the part from {start:g} s to {end:g} s is empty")
    span = {"start": start} | ({"end": end} if math.isfinite(end) else {})
    return span | ({"channel": fields[CHANNEL]} if CHANNEL in fields else {})


def _number(value: Any) -> float:
    return float(value.replace(",", ".") if isinstance(value, str) else value)


def parse_written(value: Any) -> Any:
    """Parse a list or an object that is written out as text, and return anything else as it is."""
    if not isinstance(value, str) or not re.match(r"""\s*(\[\s*['"{\]]|\{\s*['"]text)""", value):
        return value
    if _ARRAY.fullmatch(value):  # NumPy writes no commas, and Python would join the texts
        value = f"[{','.join(re.findall(_QUOTED, value))}]"
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            continue
    return value
