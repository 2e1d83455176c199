"""Lays text out for a terminal, within 100 columns."""

import textwrap
from collections.abc import Iterable

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.table import Table
from rich.text import Text

from evalkit.text import printable, sentence

WIDTH = 100
COLOURS = {"APPROVED": "green", "REJECTED": "red", "INCONCLUSIVE": "yellow", "ERROR": "magenta"}


def show(text: Text) -> None:
    if (console := Console(highlight=False)).is_terminal:
        console.print(text, soft_wrap=True, end="")
    else:  # far quicker
        print(text.plain, end="")
    print(flush=True)


def wrap(text: str, indent: str, style: str) -> list[Text]:
    if text.isascii() and text.isprintable() and 0 < len(text) <= WIDTH - len(indent):
        return [Text(indent + text, style)]
    options = {"break_on_hyphens": False, "subsequent_indent": f"{indent}  " if style else indent}
    lines = textwrap.wrap(printable(text), WIDTH, initial_indent=indent, **options)  # type: ignore[arg-type]
    return [
        Text(piece, style)
        for line in lines
        for piece in ([line] if line.isascii() else chop_cells(line, WIDTH))
    ]


def columns(table: list[list[str]]) -> list[Text]:
    """Lay out a plain table whose first row is its header. The last column wraps."""
    grid = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="bold")
    for title in table[0]:
        grid.add_column(Text(title), no_wrap=title != table[0][-1], overflow="fold")
    for cells in table[1:]:
        grid.add_row(*(Text(printable(cell)) for cell in cells))
    widest = sum(max(map(cell_len, column)) + 2 for column in [*zip(*table, strict=True)][:-1])
    lines = Console(width=max(WIDTH, widest + 20)).render_lines(grid, pad=False)
    return [
        Text("".join(s.text for s in line).rstrip(), "" if n else "bold")
        for n, line in enumerate(lines)
    ]


def note_lines(notes: Iterable[str], indent: str = "") -> list[Text]:
    return [line for note in notes for line in wrap(f"! {note}", indent, "yellow")]


def verdict_lines(verdict: str, reason: str) -> list[Text]:
    return [Text(verdict, f"bold {COLOURS.get(verdict, 'red')}"), *wrap(sentence(reason), "  ", "")]
