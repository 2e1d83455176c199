"""Reads JSON and JSON Lines into records, whichever of the two the file's name says."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalkit.data.parts import is_conversation
from evalkit.data.sample import Record, column_key
from evalkit.data.textfile import MAX_ROW_CHARACTERS, TOO_LONG, numbered_lines
from evalkit.errors import EvalkitError

MAX_NESTING = 64
_TOO_DEEP = f"nested over the limit of {MAX_NESTING} levels"


def read_json(path: Path, text: str, names: set[str]) -> Iterator[Record]:
    """Return a record for each row. `names` are the column names that are looked for."""
    try:
        content = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        first = [line.strip() for _, line in itertools.islice(numbered_lines(path, text), 2)]
        by_line = any(line.startswith("{") and line.endswith("}") for line in first)
        if (by_line and not text.lstrip().startswith("[")) or path.suffix.lower() == ".jsonl":
            folder = path.parent
            return (_parse_line(line, where, folder) for where, line in numbered_lines(path, text))
        place = f"{path}:{error.lineno}" if isinstance(error, json.JSONDecodeError) else path
        raise EvalkitError(f"{place}: {_explain(error)}: fix it there") from None
    rows = enumerate(_find_rows(content, names), 1)
    return (_record(row, f"{path}, item {number}", path.parent) for number, row in rows)


def _find_rows(content: Any, names: set[str]) -> list[Any]:
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    values = list(content.values())
    if names.intersection(map(column_key, content)):
        if any(map(is_conversation, values)):
            return [content]
        if all(isinstance(v, list) and len(v) == len(values[0]) for v in values):  # by column
            return [dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)]
        if all(isinstance(value, dict) for value in values):  # as pandas writes it
            return [{name: content[name].get(key) for name in content} for key in values[0]]
        return [content]
    tables = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(tables) == 1:
        return _read_squad(tables[0]) if "paragraphs" in tables[0][0] else tables[0]
    if len(values) > 1 and all(isinstance(value, dict) for value in values):  # by id
        return [{"id": key} | value for key, value in content.items()]
    return [content]


def _read_squad(articles: list[Any]) -> list[Any]:
    try:
        return [
            question | {"title": article.get("title"), "context": paragraph["context"]}
            for article in articles
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    except (KeyError, TypeError, AttributeError):
        return articles


def _parse_line(line: str, where: str, folder: Path) -> Record:
    if len(line) > MAX_ROW_CHARACTERS:
        return Record(where, {}, folder, TOO_LONG)
    try:
        return _record(json.loads(line.lstrip("\ufeff"), strict=False), where, folder)
    except (ValueError, RecursionError) as error:
        return Record(where, {}, folder, f"{_explain(error)}; write one object per line")


def _record(row: Any, where: str, folder: Path) -> Record:
    if isinstance(row, str):
        row = {"text": row}
    if isinstance(row, list):
        row = {str(number): cell for number, cell in enumerate(row, 1)}
    if not isinstance(row, dict):
        return Record(where, {}, folder, "not a JSON object; write one object per row")
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        inner = (
            v for outer in level for v in (outer.values() if isinstance(outer, dict) else outer)
        )
        if not (level := [value for value in inner if isinstance(value, dict | list)]):
            return Record(where, row, folder)
    return Record(where, {}, folder, _TOO_DEEP)


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    return f"not valid JSON ({getattr(error, 'msg', 'a number is too long')})"
