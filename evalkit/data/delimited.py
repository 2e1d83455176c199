"""Reads CSV and TSV into records. Every cell stays text."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from evalkit.data.column_names import column_numbers, rename_numbered, wanted_names
from evalkit.data.headerless import name_columns, starts_with_a_row
from evalkit.data.sample import Record, column_key
from evalkit.data.textfile import MAX_ROW_CHARACTERS, TOO_LONG, split_lines
from evalkit.errors import EvalkitError
from evalkit.job import Data

_DELIMITERS = ",;\t|"
_TITLE_LINES = 30
# The first rows show whether there is a header, and what each column holds.
_FIRST_ROWS = 200

Rows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class Header:
    line: int  # from 0
    delimiter: str
    cells: list[str]
    matches: int  # how many of its names are looked for


def find_header(path: Path, text: str, names: set[str]) -> Header:
    """Find the line and the delimiter that give the most of `names`. A title may stand above."""
    usual = "\t" if path.suffix.lower() in (".tsv", ".tab", ".txt") else ","
    headers, widths = [Header(0, usual, [], 0)], Counter[str]()
    for number, line in enumerate(text[:1_000_000].split("\n")[:_TITLE_LINES]):
        for delimiter in dict.fromkeys(usual + _DELIMITERS):
            if line.strip() and len(line) < 100_000:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                matches = len(names.intersection(map(column_key, cells)))
                # A lone name below a full row is a cell that happens to read "text" or "file".
                if matches == 1 and 1 < len(cells) <= widths[delimiter]:
                    matches = 0
                widths[delimiter] = sum(bool(cell.strip()) for cell in cells)
                headers.append(Header(number, delimiter, cells, matches))

    def rank(header: Header) -> tuple[int, ...]:
        # A row's text may hold more commas than it has cells, but hardly a tab.
        has_tabs = header.delimiter == "\t" and len(header.cells) > 1
        return header.matches, bool(header.cells), -header.line, has_tabs, len(header.cells)

    return max(headers, key=rank)


def read_delimited(path: Path, text: str, header: Header, data: Data) -> Iterator[Record]:
    names = wanted_names(data.columns)
    numbers = column_numbers(names)
    columns, start = [cell.strip() for cell in header.cells], header.line + 1
    if not header.matches:
        rows = (cells for _, cells in _split_rows(path, text, header, header.line) if any(cells))
        first = [[cell.strip() for cell in row] for row in itertools.islice(rows, _FIRST_ROWS)]
        if first and starts_with_a_row(path, first, bool(numbers)):
            columns, start = name_columns(path, first, data)[: len(columns)], header.line
    if header.delimiter == "\t":
        columns += map(str, range(len(columns) + 1, _ragged_width(text, len(columns)) + 1))
    columns = rename_numbered(columns, numbers)
    keys = [column_key(name) for name in columns]
    for key in names.intersection(keys):
        if keys.count(key) > 1:
            raise EvalkitError(f"{path}:{header.line + 1}: two columns are named {key}: rename one")
    folder = path.parent
    for line, cells in _split_rows(path, text, header, start):
        where = f"{path}:{line}"
        is_header_again = start > header.line and cells == header.cells
        if is_header_again or not any(cell.strip() for cell in cells):
            continue
        if any(cell.strip() for cell in cells[len(columns) :]):
            problem = f"{len(cells)} cells for {len(columns)} columns: quote text that holds "
            yield Record(where, {}, folder, problem + repr(header.delimiter))
        else:
            fields = {name: cell for name, cell in zip(columns, cells, strict=False) if name}
            yield Record(where, fields, folder)


def _ragged_width(text: str, width: int) -> int:
    """Return the width of the rows that have further columns, which stray tabs would not share."""
    widths = Counter(line.rstrip().count("\t") + 1 for line in split_lines(text))
    wider = [cells for cells in widths if cells > width]
    is_regular = len(wider) == 1 and wider[0] > width + 1 and widths[wider[0]] > 1
    return wider[0] if is_regular else width


def _split_rows(path: Path, text: str, header: Header, start: int) -> Rows:
    """Yield the numbered rows. A TSV's quote is usually a character, but a spreadsheet quotes."""
    body, first = "".join(text.split("\n", start)[start:]), start + 1
    if header.delimiter in ",;" or (header.delimiter == "|" and path.suffix.lower() == ".csv"):
        return _split_quoted(path, body, header, first)

    def literal() -> Rows:
        return enumerate((line.split(header.delimiter) for line in split_lines(body)), first)

    cells = (cell for _, row in literal() for cell in row if '"' in cell)
    fits = all(len(row) >= len(header.cells) for _, row in literal() if any(row))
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
