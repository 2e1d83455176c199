"""Which of the data's columns give each part of a sample, and which are passed over."""

import re
from collections.abc import Collection
from typing import Any

from evalkit.data.parts import is_choice_column, read_text_part
from evalkit.data.sample import BadRowError, column_key
from evalkit.errors import EvalkitError
from evalkit.job import Data
from evalkit.scoring.normalizers import is_unspaced

Cells = dict[str, Any]
_OPTIONAL = {"id", "group", "pair", "target"}
_NOT_INPUTS = {"id", "group", "reference"}
# Columns whose names begin so are no input.
_ANSWERS = ("reference", "label", "answer", "solution", "rationale", "explanation")
# Fewer words than this in a row are a tag or a date.
_PROSE_WORDS = 3


def find_columns(
    rows: list[Cells],
    wanted: dict[str, list[str]],
    source: str,
    flag: str | None = None,
    optional: Collection[str] = _OPTIONAL,
) -> dict[str, str]:
    """For each part of a sample, the first of its usual names that the data has.

    `flag` is how a command that takes no keys names a part's column.
    """
    present = dict.fromkeys(name for row in rows for name in row)
    columns: dict[str, str] = {}
    # A column that the user named is not up for another part's guess.
    for part, names in sorted(wanted.items(), key=lambda entry: len(entry[1]) > 1):
        taken = _taken(columns)
        free = [key for key in map(column_key, names) if key not in taken]
        if found := [k for k in free if k in present or set(joined_names(k)) <= present.keys()]:
            columns[part] = found[0]
        elif present and (part not in optional or len(names) == 1):
            remedy = (
                f"name it with {flag.format(part)}" if flag else _remedy(part, "audio" in wanted)
            )
            raise EvalkitError(
                f"{source} has no column for the {part} (looked for {', '.join(names[:12])}; "
                f"it has {', '.join(name[:30] for name in list(present)[:20])}): {remedy}"
            )
    return columns


def suggest_header(wanted: dict[str, list[str]]) -> str:
    optional = {"group", "input"} if "prediction" in wanted else _OPTIONAL
    names = [names[0] for part, names in wanted.items() if part not in optional]
    return ",".join("A,B,C,D" if name == "choices" else name for name in names)


def joined_names(column: str) -> list[str]:
    return [name.strip("_") for name in column.split("+")] if "+" in column else [column]


def read_cell(row: Cells, column: str) -> Any:
    """`first+second` joins the texts of several columns, with a blank line between."""
    if column in row or "+" not in column:
        return row.get(column)
    for name in (names := joined_names(column)):
        if row.get(name) is None:
            raise BadRowError(f"no {name}")
    texts = (read_text_part(row[name], name) for name in names)
    return "\n\n".join(text for text in texts if text.strip())


def find_unused(rows: list[Cells], columns: dict[str, str], references: list[str]) -> list[str]:
    """Columns of prose that nothing reads. They may hold half of what the model should see."""
    inputs = [column for part, column in columns.items() if part not in _NOT_INPUTS]
    if "audio" in columns or not inputs:  # a task that names no inputs gets every column
        return []
    taken = _taken(columns) | set(map(column_key, references))
    texts: dict[str, list[str]] = {}
    for row in rows:
        given = " ".join(str(row.get(name)) for name in inputs)
        for name, cell in row.items():
            if isinstance(cell, str) and name not in taken and not name.startswith(_ANSWERS):
                texts.setdefault(name, []).extend([cell[:200]] * (cell[:200].strip() not in given))
    gathered = columns.get("choices") == "choices"
    return [
        n for n, own in texts.items() if _is_prose(own) and not (gathered and is_choice_column(n))
    ]


def describe_unused(data: Data) -> list[str]:
    columns, unused = data.columns_found, data.columns_unused
    if not unused:
        return []
    inputs = [part for part in columns if part not in _NOT_INPUTS]
    part = next((part for part in inputs if part not in _OPTIONAL), inputs[0])
    advice = f"set columns.{part}={unused[0]}+{columns[part]}"
    if "pair" in data.columns and "pair" not in columns:
        advice = f"set columns.pair={unused[0]}"
    elif columns[part] == "messages":
        advice = "make it one of the messages"
    seen, others = (", ".join(names[:5]) for names in ([columns[p] for p in inputs], unused))
    return [f"the model is given {seen}, and not the column {others}: if that is input, {advice}"]


def _taken(columns: dict[str, str]) -> set[str]:
    return {name for column in columns.values() for name in (column, *joined_names(column))}


def _is_prose(texts: list[str]) -> bool:
    word = r"[^\W\d_]{2}" if is_unspaced(texts) else r"(?<!\S)[^\W\d_]"
    return len(re.findall(word, " ".join(texts))) >= _PROSE_WORDS * max(1, len(texts))


def _remedy(part: str, is_speech: bool) -> str:
    remedy = f"name it with columns.{part}=NAME"
    if part == "audio":
        return f"{remedy}; if it is not speech, set task= (the default is asr)"
    if part != "reference":
        return remedy
    beside = ", put a .txt beside each loose clip" * is_speech
    return f"{remedy}{beside}, or do without labels by reference=baseline"
