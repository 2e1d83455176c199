"""CoNLL's columns: a word on each line with its tag last, and a blank line after each sentence."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalkit.data.sample import Record
from evalkit.data.textfile import split_lines

_DOCUMENT = "-DOCSTART-"
# A line of "#" and a tag is a word.
_COMMENT = re.compile(r"# (?!(\S+\s+)*(O|[BIESLU]-\S+)\s*$)")


def read_conll(path: Path, text: str) -> Iterator[Record]:
    lines = (own for own in enumerate(split_lines(text), 1) if not _COMMENT.match(own[1]))
    documents = width = 0
    for is_sentence, block in itertools.groupby(lines, lambda own: bool(own[1].strip())):
        # Not at every kind of space: a word may hold one that does not break.
        rows = [(number, re.split("[ \t]+", line.strip(" \t"))) for number, line in block]
        if is_sentence and rows[0][1][0] == _DOCUMENT:
            documents, rows = documents + 1, rows[1:]
        if not (is_sentence and rows):
            continue
        width = width or len(rows[0][1])
        fields: dict[str, Any] = {"tokens": [cells[0] for _, cells in rows]}
        fields |= {"tags": [cells[-1] for _, cells in rows]} if width > 1 else {}
        fields |= {"document": f"document {documents}"} if documents else {}
        number, cells = next((row for row in rows if len(row[1]) != width), rows[0])
        problem = f"{len(cells)} columns, where the first word has {width}" * (len(cells) != width)
        yield Record(f"{path}:{number}", fields, path.parent, problem or None)
