"""CSV and TSV to records. Every cell stays text."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from evalkit.data.sample import Record, column_key
from evalkit.data.textfile import MAX_ROW_CHARACTERS, TOO_LONG, split_lines
from evalkit.errors import EvalkitError

_DELIMITERS = ",;\t|"
_TITLE_LINES = 30
# A number, a sentence's end, or four words: what no column is named.
_VALUE = re.compile(r"-?[\d.]+|.*[?!.]|(\S+ ){3}.+")

Rows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class Header:
    line: int  # from 0
    delimiter: str
    cells: list[str]
    known: int  # how many of its names are looked for

    @property
    def is_a_row(self) -> bool:
        return not self.known and any(_VALUE.fullmatch(cell.strip()) for cell in self.cells)


def find_header(path: Path, text: str, names: set[str]) -> Header:
    """The line, and the delimiter, that give the most known names. A title may stand above."""
    usual = "\t" if path.suffix.lower() in (".tsv", ".tab", ".txt") else ","
    headers = [Header(0, usual, [], 0)]
    for number, line in enumerate(text[:1_000_000].split("\n")[:_TITLE_LINES]):
        for delimiter in dict.fromkeys(usual + _DELIMITERS):
            if line.strip() and len(line) < 100_000:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                known = len(names.intersection(map(column_key, cells)))
                headers.append(Header(number, delimiter, cells, known))
    return max(headers, key=lambda h: (h.known, bool(h.cells), -h.line, len(h.cells)))


def read_delimited(path: Path, text: str, header: Header, names: set[str]) -> Iterator[Record]:
    columns = [cell.strip() for cell in header.cells]
    keys = [column_key(name) for name in columns]
    for key in names.intersection(keys):
        if keys.count(key) > 1:
            raise EvalkitError(f"{path}:{header.line + 1}: two columns are named {key}: rename one")
    body = "".join(text.split("\n", header.line + 1)[header.line + 1 :])
    folder = path.parent
    for line, cells in _split_rows(path, body, header):
        where = f"{path}:{line}"
        if not any(cell.strip() for cell in cells) or cells == header.cells:
            continue
        if any(cell.strip() for cell in cells[len(columns) :]):
            problem = f"{len(cells)} cells for {len(columns)} columns: quote text that holds "
            yield Record(where, {}, folder, problem + repr(header.delimiter))
        else:
            fields = {name: cell for name, cell in zip(columns, cells, strict=False) if name}
            yield Record(where, fields, folder)


def _split_rows(path: Path, body: str, header: Header) -> Rows:
    """In a TSV a quote is usually just a character, but a spreadsheet quotes its cells."""
    first = header.line + 2
    if header.delimiter in ",;" or path.suffix.lower() == ".csv":
        return _split_quoted(path, body, header, first)

    def literal() -> Rows:
        return enumerate((line.split(header.delimiter) for line in split_lines(body)), first)

    cells = (cell for _, row in literal() for cell in row if '"' in cell)
    fits = all(len(row) == len(header.cells) for _, row in literal() if any(row))
    if fits and not all(map(_is_quoted_cell, cells)):
        return literal()
    try:
        # A stray quote swallows whole rows; a cell that really spans lines holds none.
        swallowed = any(
            "\n" in cell and cell.count(header.delimiter) >= len(header.cells) - 1 > 0
            for _, row in _split_quoted(path, body, header, first)
            for cell in row
        )
    except EvalkitError:
        return literal()
    return literal() if swallowed else _split_quoted(path, body, header, first)


def _is_quoted_cell(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")


def _split_quoted(path: Path, body: str, header: Header, first: int) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = (f"{line}\n" for line in split_lines(body))
    reader = csv.reader(lines, delimiter=header.delimiter, strict=True, skipinitialspace=True)
    line = first
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        cause = 'a quoted cell does not end where it should: write "" for a quote inside one'
        raise EvalkitError(
            f"{path}:{line}: {TOO_LONG if 'limit' in str(error) else cause}"
        ) from None
