"""Tells whether a table's first line is a row, and then what each column must be."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from evalkit.data.audio import AUDIO_SUFFIXES
from evalkit.data.column_names import column_numbers, wanted_names
from evalkit.data.columns import required_parts
from evalkit.data.images import IMAGE_SUFFIXES
from evalkit.errors import EvalkitError
from evalkit.job import Data
from evalkit.scoring.normalizers import split_words

MEDIA_SUFFIXES = AUDIO_SUFFIXES | IMAGE_SUFFIXES
MEDIA_FILE = rf"[^\t\n]+?(?i:{'|'.join(map(re.escape, sorted(MEDIA_SUFFIXES)))})"
# No column is named by a number, a sentence's end, four words or a file.
_VALUE = re.compile(rf"-?[\d.]+|.*[?!.。？！]|(\S+ ){{3}}.+|{MEDIA_FILE}")
_MOST = 0.9
_WORDS_OF_A_TEXT = 1.5


def starts_with_a_row(path: Path, rows: list[list[str]], is_numbered: bool) -> bool:
    """Say whether the first of these lines is a row, though it holds no name that is looked for.

    With columns that are named by number, a wrong answer would not show, so it must be clear.
    """
    first, body = rows[0], [row for row in rows[1:] if row != rows[0]]
    if [cell for cell in first if cell] == [str(n) for n in range(sum(map(bool, first)))]:
        return False  # pandas numbers the columns that have no names
    uses = Counter(cell for row in (first, *body) for cell in enumerate(row) if cell[1])

    def is_row(row: list[str]) -> bool:
        return any(_VALUE.fullmatch(cell) or uses[n, cell] > 1 for n, cell in enumerate(row))

    if is_row(first):
        return True
    if is_numbered and sum(map(is_row, body)) < _MOST * len(body):
        raise EvalkitError(
            f"{path}: its first line ({', '.join(first)[:80]}) may be a header or a row: name the "
            "columns as it does, or put a header above it"
        )
    return False


def name_columns(path: Path, rows: list[list[str]], data: Data) -> list[str]:
    """Name each column by its number, or by the only part of a sample that its cells can be."""
    columns = list(zip(*rows, strict=False))
    names = [str(number) for number in range(1, max(map(len, rows)) + 1)]
    numbers = column_numbers(wanted_names(data.columns))
    kinds = {n: _column_kind(cells) for n, cells in enumerate(columns) if names[n] not in numbers}
    parts = required_parts(data)
    parts = [p for p in parts if not column_numbers(wanted_names({p: data.columns[p]}))]
    for part in parts:
        kind = _part_kind(part, data)
        alike = [other for other in parts if _part_kind(other, data) == kind]
        fitting = [n for n in kinds if kinds[n] == kind]
        if kind in ("fraction", "serial") and not fitting:
            fitting = [n for n in kinds if kinds[n] == "word"]
        # The two texts of a similarity may come in either order.
        if len(fitting) != len(alike) or (len(alike) > 1 and data.answer != "number"):
            raise EvalkitError(_describe_missing_header(path, rows[0], parts, data))
        names[fitting[alike.index(part)]] = data.columns[part][0]
    return names


def _column_kind(cells: Sequence[str]) -> str:
    if not any(cells):
        return "blank"
    if all(re.fullmatch(MEDIA_FILE, cell) for cell in cells):
        return "file"
    if len(cells) > 2 and all(re.fullmatch("[0-9]{1,18}", cell) for cell in cells):
        return "serial" if all(int(a) < int(b) for a, b in pairwise(cells)) else "word"
    if all(re.fullmatch(r"-?\d*[.,]?\d+", cell) for cell in cells):
        return "word" if all(cell.lstrip("-").isdigit() for cell in cells) else "fraction"
    words = sum(len(split_words(cell[:200])) for cell in cells)
    return "text" if words >= _WORDS_OF_A_TEXT * len(cells) else "word"


def _part_kind(part: str, data: Data) -> str:
    if part in data.file_parts:
        return "file"
    if part == "reference":
        return {"label": "word", "choice": "word", "number": "fraction"}.get(data.answer, "text")
    return "serial" if part == "id" else "text"


def _describe_missing_header(path: Path, row: list[str], parts: list[str], data: Data) -> str:
    cells = ", ".join(f"{n} is {cell[:20]!r}" for n, cell in enumerate(row[:10], 1))
    keys = " ".join(f"columns.{part}=N" for part in parts)
    header = ",".join("A,B,C,D" if p == "choices" else data.columns[p][0] for p in parts)
    return (
        f"{path} has no header, as its first line is a row ({cells}): name its columns by their "
        f"numbers with {keys}, or add a line that names them in their order, such as {header}"
    )
