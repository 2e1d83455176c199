"""Reads a retrieval set: a corpus, its queries, and judgements in BEIR's form or TREC's."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from evalkit.data import parts
from evalkit.data.column_names import deep_paths
from evalkit.data.columns import Cells, find_columns, find_unused, read_cell
from evalkit.data.sample import BadRowError, Record, column_key
from evalkit.data.tables import ARROW_SUFFIXES, TABLE_SUFFIXES, read_table
from evalkit.data.textfile import numbered_lines, read_text
from evalkit.errors import EvalkitError, MissingDataError, UsageError
from evalkit.job import Data

_DOCUMENT = {
    "id": ["_id", "id", "doc_id", "docid", "docno", "pid"],
    "text": ["text", "contents", "content", "passage", "body"],
    "title": ["title", "heading"],
}
_JUDGEMENT = {
    "query": ["query_id", "qid", "q_id", "query", "topic"],
    "document": ["corpus_id", "doc_id", "docid", "docno", "document_id", "pid"],
    "grade": ["score", "relevance", "rel", "grade", "label"],
}
# About this many documents are searched for prose that nothing reads.
_EXAMPLES = 200
_NO_TEXT = "a document needs an id and a text: name the text with columns.document=NAME"
_NAMES = {
    "corpus": ("corpus", "collection", "documents", "docs"),
    "queries": ("queries", "topics"),
}


def find_set(source: Path) -> list[Path]:
    """Return the corpus, the queries and any qrels. `source` is the folder, or the qrels file."""
    folder = source
    if source.is_file():
        folder = source.parents[1] if source.parent.name.lower() == "qrels" else source.parent
    files = sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")
    judgements = [*folder.glob("qrels/test.*")] or sorted(folder.glob("qrels/[!.]*"))
    judgements = judgements or [path for path in files if "qrel" in path.name.lower()]
    if source.is_file():
        judgements = [source]
    elif len(judgements) > 1:
        listed = ", ".join(path.name for path in judgements[:8])
        raise EvalkitError(f"{folder} has several qrels ({listed}): give one as data=")
    split = _words(judgements[0]) - {"qrel", "qrels"} if judgements else None
    tables = [path for path in files if path.suffix.lower() in TABLE_SUFFIXES]
    tables = [path for path in tables if "qrel" not in path.stem.lower()]
    chosen: list[Path] = []
    for part, names in _NAMES.items():
        named = [path for path in tables if _words(path) & {*names}]
        # MS MARCO pairs queries.dev.small.tsv with qrels.dev.small.tsv.
        paired = [path for path in named if _words(path) - {*names} == split]
        named = [path for path in named if path.stem.lower() in names] or paired or named
        if len(named) != 1:
            raise MissingDataError(
                f"{folder} has {len(named)} files of the {part}: give it one, such as {part}.jsonl"
            )
        chosen += named
    return chosen + [path for path in judgements if path not in chosen]


def _words(path: Path) -> set[str]:
    return set(re.split(r"[\W_]+", path.stem.lower()))


def read_queries(data: Data, cache_dir: str) -> Iterator[Record]:
    """Yield the queries, with labels only those that have a relevant document."""
    corpus, queries, *qrels = find_set(Path(data.source))
    asked = replace(data, columns={part: data.columns[part] for part in ("id", "query")})
    records = [
        replace(record, fields=record.fields | {"corpus": corpus.name})
        for record in read_table(queries, asked, cache_dir)
    ]
    documents = read_corpus(corpus, data, cache_dir)
    if data.reference == "baseline":
        yield from records
        return
    if not qrels:
        raise MissingDataError(f"{corpus.parent} has no qrels: add them, or set reference=baseline")
    relevant = _read_qrels(qrels[0], data.encoding, cache_dir)
    paths = deep_paths(asked.columns)
    rows = [parts.spread_fields(record.fields, False, paths) for record in records]
    column = find_columns(rows, {"id": data.columns["id"]}, str(queries), optional=()).get("id", "")
    names = [parts.read_name(row.get(column)) for row in rows]
    for record, name in zip(records, names, strict=True):
        if record.problem or name in relevant:  # a file of queries holds every split's
            grades = {"relevant": relevant.get(name or "")}
            yield replace(record, fields=record.fields | grades)
    unread = sum(bool(record.problem) for record in records)
    _refuse_unknown(qrels[0], "queries", {*relevant}, {*names}, queries, unread)
    # Some public sets judge a few documents that they do not hold.
    judged = {name for grades in relevant.values() for name in grades}
    _refuse_unknown(qrels[0], "documents", judged, {*documents}, corpus, len(judged) // 20)


def read_corpus(path: Path, data: Data, cache_dir: str) -> dict[str, str]:
    """Return each document's title and text, or the columns that the user named, by its id."""
    given = data.columns.get("document")
    wanted = {"id": _DOCUMENT["id"], "text": given} if given else _DOCUMENT
    # BEIR keeps facts about a document, such as its authors, under metadata.
    table = replace(data, columns=wanted, ignore_columns=[*data.ignore_columns, "metadata"])
    documents: dict[str, str] = {}
    paths, columns, examples = deep_paths(wanted), dict[str, str](), list[Cells]()
    for record in read_table(path, table, cache_dir):
        row = parts.spread_fields(record.fields, False, paths)
        row_columns = {part: name for part in wanted for name in wanted[part][::-1] if name in row}
        if given:
            row_columns["text"] = column_key(given[0])
        columns |= row_columns
        try:
            cells = {part: read_cell(row, column) for part, column in row_columns.items()}
            name = parts.read_name(cells.get("id"))
            if record.problem or name is None or cells.get("text") is None:
                raise BadRowError(record.problem or _NO_TEXT)
            if name in documents:
                raise BadRowError(f"the id {name[:40]} comes twice")
            title = parts.read_text_part(cells.get("title") or "", "title")
            documents[name] = f"{title} {parts.read_text_part(cells['text'], 'text')}".strip()
        except BadRowError as error:
            raise EvalkitError(f"{record.where}: {error}") from None
        if len(documents) <= _EXAMPLES or len(documents) % _EXAMPLES == 0:
            examples.append(row)
    if not documents:
        raise EvalkitError(f"{path} has no documents")
    if unused := find_unused(examples, columns, table):
        read = "+".join(columns[part] for part in ("title", "text") if part in columns)
        raise UsageError(
            f"{path}: a document would be its {read}, and not the column {unused[0]}: if that is "
            f"part of it, set columns.document={read}+{unused[0]}; if not, set "
            f"'ignore_columns=[{','.join([*data.ignore_columns, *unused])}]'"
        )
    return documents


def _read_qrels(path: Path, encoding: str, cache_dir: str) -> dict[str, dict[str, int]]:
    """Map each query to its relevant documents and their grades."""
    relevant: dict[str, dict[str, int]] = defaultdict(dict)
    for where, cells in _judgements(path, encoding, cache_dir):
        query, document, grade = (parts.read_name(cell) or "" for cell in cells)
        if not (query and document and re.fullmatch(r"-?\d+", grade := parts.label_key(grade))):
            raise EvalkitError(f"{where}: write a query's id, a document's id and a whole grade")
        if int(grade) > 0:
            relevant[query][document] = int(grade)
    if not relevant:
        raise EvalkitError(f"{path} judges no document to be relevant")
    return dict(relevant)


def _judgements(path: Path, encoding: str, cache_dir: str) -> Iterator[tuple[str, list[Any]]]:
    """Yield each place with its query, document and grade, from a table or TREC's bare lines."""
    text = "" if path.suffix.lower() in ARROW_SUFFIXES else read_text(path, encoding)
    if re.match(r'\s*([^\s,;{]+[ \t]+){2,3}"?-?\d+"?[ \t]*(\r|\n|$)', text):
        for where, line in numbered_lines(path, text):
            separator = "\t" if "\t" in line else None
            cells = [cell.strip(' "') for cell in line.strip().split(separator)]
            yield where, [cells[0], *cells[-2:]] if len(cells) in (3, 4) else [None] * 3
        return
    wanted, columns = Data(str(path), _JUDGEMENT, None, 0, False, encoding=encoding), None
    for record in read_table(path, wanted, cache_dir):
        if record.problem:
            raise EvalkitError(f"{record.where}: {record.problem}")
        row = parts.spread_fields(record.fields, False)
        columns = columns or find_columns([row], _JUDGEMENT, str(path), flag="a header")
        yield record.where, [row.get(columns[part]) for part in _JUDGEMENT]


def _refuse_unknown(
    qrels: Path, kind: str, named: set[str], present: set[str | None], file: Path, allowed: int
) -> None:
    if len(unknown := sorted(named - present)) > allowed:
        raise EvalkitError(
            f"{qrels} names {len(unknown):,} {kind} that {file.name} lacks, such as "
            f"{unknown[0][:40]}: give both files the same ids"
        )
