"""A file to records, by what it holds more than by its name."""

from collections.abc import Iterator
from pathlib import Path

from evalkit.data.columns import joined_names, suggest_header
from evalkit.data.conll import read_conll
from evalkit.data.delimited import Header, find_header, read_delimited
from evalkit.data.json_files import read_json
from evalkit.data.sample import Record, column_key
from evalkit.data.textfile import numbered_lines, read_text
from evalkit.errors import EvalkitError
from evalkit.job import Data

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
ARROW_SUFFIXES = (".parquet", ".arrow")
TABLE_SUFFIXES = (*JSON_SUFFIXES, *DELIMITED_SUFFIXES, *ARROW_SUFFIXES)
_UNREAD = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet: save it as CSV"),
    **dict.fromkeys((".gz", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst"), "packed: unpack it"),
}


def read_table(path: Path, data: Data, cache_dir: str) -> Iterator[Record]:
    """Plain text gives a record for each line, or for a stream just one."""
    wanted = data.columns
    names = {column_key(name) for own in wanted.values() for name in own}
    names |= {name for column in names for name in joined_names(column)}
    suffix = path.suffix.lower()
    if suffix in _UNREAD:
        raise EvalkitError(f"{path} is {_UNREAD[suffix]}")
    if suffix in ARROW_SUFFIXES:
        from evalkit.data.arrow import read_arrow_files

        return read_arrow_files([path], cache_dir)
    text = read_text(path, data.encoding)
    start = text.lstrip()[:200].replace(" ", "").replace("\n", "").replace("\t", "")
    if suffix in JSON_SUFFIXES or start.startswith(('{"', '[{"')):
        return read_json(path, text, names)
    header = find_header(path, text, names)
    if data.answer == "tags" and suffix != ".csv" and (header.line or header.known < 2):
        return read_conll(path, text)
    if suffix in DELIMITED_SUFFIXES or (
        header.known and len(header.cells) > 1 and _is_table(header)
    ):
        if header.is_a_row:
            raise EvalkitError(
                f"{path} has no header, as its first line is a row: add a line that names its "
                f"{len(header.cells)} columns in their order, such as {suggest_header(wanted)}"
            )
        return read_delimited(path, text, header, names)
    if data.is_stream:
        return iter([Record(str(path), {"text": text}, path.parent)])
    lines = numbered_lines(path, text)
    return (Record(where, {"text": line.rstrip()}, path.parent) for where, line in lines)


def _is_table(header: Header) -> bool:
    """Prose may have the word "text" between two commas."""
    return header.delimiter == "\t" or 2 * header.known > len(header.cells)
