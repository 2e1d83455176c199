"""Escapes users' text for a terminal, Markdown or a spreadsheet, and words messages."""

import itertools
import re
import sys
from collections.abc import Sequence
from typing import Any

from evalkit.masking import scrub

# Control codes, line separators, direction overrides and lone surrogates.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
# An underscore inside a word starts no emphasis.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def split_items(message: str) -> list[str]:
    """Split a message into its head and its list items, which start with a newline and 2 spaces."""
    return message.split("\n  ")


def join_items(message: str) -> str:
    """Return a message for a place that holds one line, such as a table's cell."""
    head, *items = split_items(message)
    return f"{head}: {'; '.join(items)}" if items else head


def print_error(message: str) -> None:
    lines = split_items(scrub(message))
    print("evalkit: " + "\n  ".join(map(printable, lines)), file=sys.stderr)


def markdown(text: str) -> str:
    return _MARKDOWN.sub(lambda match: f"\\{match[0]}", printable(text))


def spreadsheet(text: str) -> str:
    text = printable(join_items(text))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def sentence(text: str) -> str:
    text = join_items(text)
    first = text.partition(" ")[0]
    return f"{text[:1].upper() if first.isalpha() else text[:1]}{text[1:]}."


def count_of(number: int, noun: str) -> str:
    """Return the number with its noun, as in "1 sample" or "2,400 samples"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return count_of(max(1, round(seconds)), "second")
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:.1f} hours" if seconds < 20 * 3600 else f"{seconds / 3600:,.0f} hours"


def format_size(size: int) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.2f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e6:.2g} MB"


def count_common(*sequences: Sequence[Any]) -> int:
    """Return the length of the common prefix of some texts, or of their tokens."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))
