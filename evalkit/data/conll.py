"""Reads CoNLL: a word on each line with its tags, and a blank line after each sentence."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalkit.data.column_names import column_numbers
from evalkit.data.parts import MAX_WORDS
from evalkit.data.sample import Record
from evalkit.data.textfile import split_lines
from evalkit.errors import EvalkitError, UsageError

_DOCUMENT = "-DOCSTART-"
_TAG = re.compile(r"O|[BIESLU]-\S+")
_POSITION = re.compile(r"\d[-+.\dE]*")
_QUOTED_ROW = re.compile(r'"[^\t]*"(\t"[^\t]*")+')
# The columns are told apart by this many sentences.
_FIRST_SENTENCES = 500

Sentence = list[tuple[int, list[str]]]


def read_conll(path: Path, text: str, wanted: dict[str, list[str]]) -> Iterator[Record]:
    sentences = _split_sentences(path, text)
    first = list(itertools.islice(sentences, _FIRST_SENTENCES))
    examples = [[cells for _, cells in rows if cells[0] != "#"] for _, rows in first]
    width = next((len(rows[0]) for rows in examples if rows), 1)
    examples = [[cells for cells in rows if len(cells) == width] for rows in examples]
    word_name, tag_name = wanted["words"][0], wanted.get("reference", ["tags"])[0]
    word = _given_column(word_name, width)
    word = _find_words(path, examples, width) if word is None else word
    tag = _given_column(tag_name, width)
    tag = _find_tags(path, examples, word, width) if tag is None else tag
    for document, rows in itertools.chain(first, sentences):
        # CoNLL-U lists a contraction such as 1-2 before its own two words.
        rows = [
            row for row in rows if not (word and re.fullmatch(r"#|\d+(-\d+|\.[1-9])", row[1][0]))
        ]
        if odd := next((row for row in rows if len(row[1]) != width), None):
            problem = f"{len(odd[1])} columns, where the first word has {width}"
            yield Record(f"{path}:{odd[0]}", {}, path.parent, problem)
        elif rows:
            fields: dict[str, Any] = {word_name: [cells[word] for _, cells in rows]}
            fields |= {} if tag is None else {tag_name: [cells[tag] for _, cells in rows]}
            fields |= {"document": f"document {document}"} if document else {}
            yield Record(f"{path}:{rows[0][0]}", fields, path.parent)


def _split_sentences(path: Path, text: str) -> Iterator[tuple[int, Sentence]]:
    """Yield each sentence as the number of its document and its numbered lines."""
    lines = (line for line in enumerate(split_lines(text), 1) if not _is_comment(line[1]))
    documents = 0
    for is_sentence, block in itertools.groupby(lines, lambda line: bool(line[1].strip())):
        if not is_sentence:
            continue
        rows = [(n, _split_cells(line)) for n, line in itertools.islice(block, MAX_WORDS + 1)]
        if len(rows) > MAX_WORDS:
            raise EvalkitError(
                f"{path}:{rows[0][0]}: this sentence is over the limit of {MAX_WORDS:,} words: "
                "put a blank line after each sentence"
            )
        if _DOCUMENT in rows[0][1][:2]:
            documents, rows = documents + 1, rows[1:]
        if rows:
            yield documents, rows


def _split_cells(line: str) -> list[str]:
    if _QUOTED_ROW.fullmatch(line):  # as R and spreadsheets may write it
        return [cell[1:-1].replace('""', '"') for cell in line.split("\t")]
    # Not at every kind of space: a word may hold one that does not break.
    return re.split("[ \t]+", line.strip(" \t"))


def _is_comment(line: str) -> bool:
    """Tell whether the line is a comment. A line of "#" and a tag is a word."""
    return line.startswith("# ") and not _TAG.fullmatch(line.rsplit(maxsplit=1)[-1])


def _given_column(name: str, width: int) -> int | None:
    if not column_numbers([name]):
        return None
    if not 1 <= int(name) <= width:
        raise UsageError(f"there is no column {name}: the file's count from 1 to {width}")
    return int(name) - 1


def _find_words(path: Path, examples: list[list[list[str]]], width: int) -> int:
    """Return the first column that holds neither positions, nor the sentence's id, nor tags."""
    longer = [rows for rows in examples if len(rows) > 1]
    for column in range(width):
        cells = [row[column] for rows in examples for row in rows]
        is_id = bool(longer) and all(len({row[column] for row in rows}) == 1 for rows in longer)
        is_position = sum(bool(_POSITION.fullmatch(cell)) for cell in cells) > 0.8 * len(cells)
        if not (is_id or is_position or all(map(_TAG.fullmatch, cells))):
            return column
    if longer and all(row[0] == str(n) for rows in longer for n, row in enumerate(rows, 1)):
        raise UsageError(
            f"{path} has only positions and tags: add the words, or set columns.words=1"
        )
    return 0


def _find_tags(path: Path, examples: list[list[list[str]]], word: int, width: int) -> int | None:
    """Return the last column of tags. Chunks may come before it, but no second set of entities."""
    others = [column for column in range(width) if column != word]
    cells = {column: {row[column] for rows in examples for row in rows} for column in others}
    tagged = [column for column in others if all(map(_TAG.fullmatch, cells[column]))]
    if not tagged:
        return others[-1] if word < width - 1 else None
    kinds = {column: {tag[2:] for tag in cells[column]} - {""} for column in tagged}
    last = kinds[tagged[-1]]
    if rivals := [c for c in tagged[:-1] if kinds[c] & last or (kinds[c] and not last)]:
        raise UsageError(
            f"{path} has tags in the columns {rivals[0] + 1} and {tagged[-1] + 1}: say which with "
            f"columns.reference={rivals[0] + 1} or {tagged[-1] + 1}"
        )
    return tagged[-1]
