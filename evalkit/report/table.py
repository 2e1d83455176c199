"""Draws rows as a table for a terminal."""

from rich.cells import cell_len
from rich.text import Text

from evalkit.report import suites, wording
from evalkit.report.across import compare_models
from evalkit.results.row import Row
from evalkit.terminal import COLOURS, WIDTH, columns, note_lines, wrap
from evalkit.text import printable, sentence, split_items


def render_table(rows: list[Row], details: bool = False) -> Text:
    lines: list[Text] = []
    rows = rows if details else suites.without_checks(rows)
    for heading, labelled in wording.sections(rows):
        title, settings = heading.rsplit("\n", 1)
        lines += [*wrap(title, "", "bold"), *wrap(settings, "", "dim"), Text()]
        if len(labelled) > 1 and (grid := suites.grid(labelled)):
            lines += [*columns([[text for text, _ in cells] for cells in grid]), Text()]
        titles = wording.column_titles([row for _, row in labelled])
        table = [["variant", *titles.values()]]
        table += [[printable(label), *wording.cells(row, titles)] for label, row in labelled]
        widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
        widths[0] = max(0, min(widths[0], WIDTH - sum(width + 2 for width in widths[1:])))
        lines += _row_lines(table[0], widths, "bold")
        lines.append(Text("-" * min(WIDTH, sum(widths) + 2 * len(widths) - 2), "dim"))
        for cells, (_, row) in zip(table[1:], labelled, strict=True):
            lines += _row_lines(cells, widths, "")
            for figures in wording.figure_lines(row):
                lines += wrap(figures, "  ", "dim")
            answer, notes, steps = wording.answer_lines(row, details)
            lines += _wrap_reason(answer)
            if checks := suites.checks_table(row):
                lines += [Text("  ") + line for line in columns(checks)]
            lines += note_lines(notes, "  ")
            lines += [line for step in steps for line in wrap(step, "  ", "")]
            for fact in wording.facts(row) if details else []:
                lines += wrap(fact, "  ", "dim")
            lines.append(Text())
        for smallest in wording.smallest_lines(labelled):
            lines += [*wrap(smallest, "", "bold"), Text()]
    for comparison in compare_models(rows):
        lines += [*wrap(comparison.title, "", "bold"), Text(), *columns(comparison.table)]
        lines += [*wrap(comparison.legend, "", "dim"), Text()]
    lines += wrap(wording.legend(rows), "", "dim") if rows else []
    return Text("\n").join(lines)


def _wrap_reason(reason: str) -> list[Text]:
    """Wrap a row's reason. An error that lists its causes, such as bad rows, gives each a line."""
    head, *items = split_items(reason)
    listed = (line for item in items for line in wrap(item, "    ", ""))
    return [*wrap(sentence(head), "  ", ""), *listed]


def _row_lines(cells: list[str], widths: list[int], style: str) -> list[Text]:
    """Lay out one row's cells. A label too long for its column gets a line of its own."""
    above = []
    if cell_len(cells[0]) > widths[0]:
        above, cells = wrap(cells[0], "", "bold"), ["", *cells[1:]]
    line = Text(style=style)
    for index, (cell, width) in enumerate(zip(cells[:-1], widths, strict=False)):
        padding, is_label = " " * (width + 2 - cell_len(cell)), index == 0
        line.append(cell + padding, "bold" if is_label else "")
    line.append(cells[-1], f"bold {COLOURS.get(cells[-1], '')}")
    return [*above, line]
