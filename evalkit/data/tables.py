"""Reads a file into records, by what it holds more than by its name."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from evalkit.data.column_names import column_numbers, rename_numbered, wanted_names
from evalkit.data.columns import required_parts
from evalkit.data.conll import read_conll
from evalkit.data.delimited import Header, find_header, read_delimited
from evalkit.data.headerless import MEDIA_FILE
from evalkit.data.json_files import read_json
from evalkit.data.sample import Record
from evalkit.data.textfile import numbered_lines, read_text
from evalkit.errors import EvalkitError
from evalkit.job import Data

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
ARROW_SUFFIXES = (".parquet", ".arrow")
TABLE_SUFFIXES = (*JSON_SUFFIXES, *DELIMITED_SUFFIXES, *ARROW_SUFFIXES)
_UNSUPPORTED = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet: save it as CSV"),
    **dict.fromkeys((".gz", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst"), "packed: unpack it"),
}


def read_table(path: Path, data: Data, cache_dir: str) -> Iterator[Record]:
    """Return a file's records. Plain text gives one for each line, or for a stream just one."""
    names = wanted_names(data.columns)
    numbers = column_numbers(names)
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED:
        raise EvalkitError(f"{path} is {_UNSUPPORTED[suffix]}")
    if suffix in ARROW_SUFFIXES:
        from evalkit.data.arrow import read_arrow_file

        return _renamed(read_arrow_file(path, cache_dir), numbers)
    text = read_text(path, data.encoding)
    start = text.lstrip()[:200].replace(" ", "").replace("\n", "").replace("\t", "")
    if suffix in JSON_SUFFIXES or start.startswith(('{"', '[{"')):
        return _renamed(read_json(path, text, names), numbers)
    header = find_header(path, text, names - numbers)
    if data.answer == "tags" and suffix != ".csv" and (header.line or header.matches < 2):
        return read_conll(path, text, data.columns)
    has_media = not {"audio", "image"}.isdisjoint(data.file_parts)
    if has_media and suffix not in DELIMITED_SUFFIXES and not numbers and _lists_files(text):
        return _read_file_list(path, text, data)
    needs_columns = bool(numbers) or ("\t" in text[:1000] and len(required_parts(data)) > 1)
    if suffix in DELIMITED_SUFFIXES or needs_columns or _is_table(header):
        return read_delimited(path, text, header, data)
    if data.is_stream:
        return iter([Record(str(path), {"text": text}, path.parent)])
    lines = numbered_lines(path, text)
    return (Record(where, {"text": line.rstrip()}, path.parent) for where, line in lines)


def _lists_files(text: str) -> bool:
    """Say whether its first line is the name of a clip or an image, with at most a label."""
    line = text.lstrip()[:100_000].partition("\n")[0].strip()
    return bool(re.fullmatch(rf"{MEDIA_FILE}(\s+[^\t]+)?", line))


def _read_file_list(path: Path, text: str, data: Data) -> Iterator[Record]:
    """Read lines of a file's name, a space and its label. The files of val.txt may be in val/."""
    file_column = data.columns[data.file_parts[0]][0]
    for where, line in numbered_lines(path, text):
        if not (match := re.fullmatch(rf"({MEDIA_FILE})(?:\s+(.*))?", line.strip())):
            yield Record(where, {}, path.parent, "write a file's name, a space and its label")
            continue
        label = {data.columns.get("reference", ["label"])[0]: match[2]} if match[2] else {}
        is_inside = os.path.isfile(path.with_suffix("") / match[1])  # noqa: PTH113 (never raises)
        name = f"{path.stem}/{match[1]}" if is_inside else match[1]
        yield Record(where, {file_column: name} | label, path.parent)


def _renamed(records: Iterator[Record], numbers: set[str]) -> Iterator[Record]:
    """Name columns by their numbers in the first row, as objects may list them in any order."""
    names: dict[str, str] = {}
    for record in records:
        if numbers and not names:
            columns = [*record.fields]
            names = dict(zip(columns, rename_numbered(columns, numbers), strict=True))
        if names:
            record = replace(record, fields={names.get(k, k): v for k, v in record.fields.items()})
        yield record


def _is_table(header: Header) -> bool:
    """Tell a header from prose, which may have the word "text" between two commas."""
    if not header.matches or len(header.cells) < 2:
        return False
    return header.delimiter == "\t" or 2 * header.matches > len(header.cells)
