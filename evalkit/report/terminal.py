"""The table for a terminal, within 100 columns."""

import textwrap

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.table import Table
from rich.text import Text

from evalkit.report import suites, wording
from evalkit.report.across import compare_models
from evalkit.report.row import Row
from evalkit.report.text import printable, split_items

WIDTH = 100
COLOURS = {"APPROVED": "green", "REJECTED": "red", "INCONCLUSIVE": "yellow", "ERROR": "magenta"}


def show(text: Text) -> None:
    if (console := Console(highlight=False)).is_terminal:
        console.print(text, soft_wrap=True, end="")
    else:  # far quicker
        print(text.plain, end="")
    print(flush=True)


def render_table(rows: list[Row], details: bool = False) -> Text:
    lines: list[Text] = []
    rows = rows if details else suites.without_checks(rows)
    for heading, labelled in wording.sections(rows):
        title, settings = heading.rsplit("\n", 1)
        lines += [*wrap(title, "", "bold"), *wrap(settings, "", "dim"), Text()]
        if len(labelled) > 1 and (grid := suites.grid(labelled)):
            lines += [*columns([[text for text, _ in cells] for cells in grid]), Text()]
        table = [wording.header(labelled[0][1])]
        table += [[printable(label), *wording.cells(row)] for label, row in labelled]
        widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
        widths[0] = max(0, min(widths[0], WIDTH - sum(width + 2 for width in widths[1:])))
        lines += _line(table[0], widths, "bold")
        lines.append(Text("-" * min(WIDTH, sum(widths) + 2 * len(widths) - 2), "dim"))
        for cells, (_, row) in zip(table[1:], labelled, strict=True):
            lines += _line(cells, widths, "")
            lines += wrap_reason(row.reason)
            if checks := suites.checks_table(row):
                lines += [Text("  ") + line for line in columns(checks)]
            for note in row.notes:
                lines += wrap(f"! {note}", "  ", "yellow")
            for fact in wording.facts(row, details):
                lines += wrap(fact, "  ", "dim")
            lines.append(Text())
    for own in compare_models(rows):
        lines += [*wrap(own.title, "", "bold"), Text(), *columns(own.table)]
        lines += [*wrap(own.legend, "", "dim"), Text()]
    lines += wrap(wording.legend(rows), "", "dim") if rows else []
    return Text("\n").join(lines)


def wrap_reason(reason: str) -> list[Text]:
    """An error that lists its causes, such as bad rows, gives each a line."""
    head, *items = split_items(reason)
    listed = (line for item in items for line in wrap(item, "    ", ""))
    return [*wrap(wording.sentence(head), "  ", ""), *listed]


def wrap(text: str, indent: str, style: str) -> list[Text]:
    if text.isascii() and text.isprintable() and 0 < len(text) <= WIDTH - len(indent):
        return [Text(indent + text, style)]
    options = {"break_on_hyphens": False, "subsequent_indent": indent + "  " * (style != "")}
    lines = textwrap.wrap(printable(text), WIDTH, initial_indent=indent, **options)  # type: ignore[arg-type]
    return [
        Text(piece, style)
        for line in lines
        for piece in ([line] if line.isascii() else chop_cells(line, WIDTH))
    ]


def columns(table: list[list[str]]) -> list[Text]:
    """A plain table under its header. The last column wraps."""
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


def _line(cells: list[str], widths: list[int], style: str) -> list[Text]:
    """A label too long for its column gets a line of its own."""
    above = []
    if cell_len(cells[0]) > widths[0]:
        above, cells = wrap(cells[0], "", "bold"), ["", *cells[1:]]
    line = Text(style=style)
    for index, (cell, width) in enumerate(zip(cells[:-1], widths, strict=False)):
        line.append(cell + " " * (width + 2 - cell_len(cell)), "" if index else "bold")
    line.append(cells[-1], f"bold {COLOURS.get(cells[-1], '')}")
    return [*above, line]
