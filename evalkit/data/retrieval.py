"""A retrieval set: a corpus, its queries, and judgements in BEIR's form or TREC's."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from evalkit.data import parts
from evalkit.data.columns import find_columns
from evalkit.data.sample import BadRowError, Record
from evalkit.data.tables import ARROW_SUFFIXES, TABLE_SUFFIXES, read_table
from evalkit.data.textfile import numbered_lines, read_text
from evalkit.errors import EvalkitError, MissingDataError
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
_NAMES = {
    "corpus": ("corpus", "collection", "documents", "docs"),
    "queries": ("queries", "topics"),
}


def find_set(source: Path) -> list[Path]:
    """Its corpus, its queries and any judgements. `source` is the folder, or the judgements."""
    folder = source
    if source.is_file():
        folder = source.parents[source.parent.name.lower() == "qrels"]
    files = sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")
    found = []
    for part, names in _NAMES.items():
        own = [p for p in files if p.stem.lower() in names and p.suffix.lower() in TABLE_SUFFIXES]
        if len(own) != 1:
            raise MissingDataError(
                f"{folder} has {len(own)} files of the {part}: give it one, such as {part}.jsonl"
            )
        found += own
    if source.is_file():
        return found + [source] * (source not in found)
    judgements = [*folder.glob("qrels/test.*")] or sorted(folder.glob("qrels/[!.]*"))
    judgements = judgements or [path for path in files if "qrel" in path.name.lower()]
    if len(judgements) > 1:
        names_found = ", ".join(path.name for path in judgements[:8])
        raise EvalkitError(f"{folder} has several qrels ({names_found}): give one as data=")
    return found + judgements


def read_queries(data: Data, cache_dir: str) -> Iterator[Record]:
    """With labels, those that have a relevant document. A file of queries holds every split's."""
    corpus, queries, *qrels = find_set(Path(data.source))
    records = [
        replace(record, fields=record.fields | {"corpus": corpus.name})
        for record in read_table(queries, data, cache_dir)
    ]
    documents = read_corpus(corpus, data.encoding, cache_dir)
    if data.reference == "baseline":
        yield from records
        return
    if not qrels:
        raise MissingDataError(f"{corpus.parent} has no qrels: add them, or set reference=baseline")
    relevant = _read_qrels(qrels[0], data.encoding, cache_dir)
    rows = [parts.spread_fields(record.fields, False) for record in records]
    column = find_columns(rows, {"id": data.columns["id"]}, str(queries), optional=()).get("id", "")
    names = [parts.read_name(row.get(column)) for row in rows]
    for record, name in zip(records, names, strict=True):
        if record.problem or name in relevant:
            grades = {"relevant": relevant.get(name or "")}
            yield replace(record, fields=record.fields | grades)
    unread = sum(bool(record.problem) for record in records)
    _refuse_unknown(qrels[0], "queries", {*relevant}, {*names}, queries, unread)
    # Some public sets judge a few documents that they do not hold.
    judged = {name for grades in relevant.values() for name in grades}
    _refuse_unknown(qrels[0], "documents", judged, {*documents}, corpus, len(judged) // 20)


def read_corpus(path: Path, encoding: str, cache_dir: str) -> dict[str, str]:
    """Each document's title and text, by its id."""
    wanted = Data(str(path), _DOCUMENT, None, 0, False, encoding=encoding)
    documents: dict[str, str] = {}
    for record in read_table(path, wanted, cache_dir):
        row = parts.spread_fields(record.fields, False)
        name, text, title = (
            next((row[n] for n in own if n in row), None) for own in _DOCUMENT.values()
        )
        try:
            if record.problem or text is None or (name := parts.read_name(name)) is None:
                raise BadRowError(record.problem or "a document needs an id and a text")
            if name in documents:
                raise BadRowError(f"the id {name[:40]} comes twice")
            pieces = parts.read_text_part(title or "", "title"), parts.read_text_part(text, "text")
        except BadRowError as error:
            raise EvalkitError(f"{record.where}: {error}") from None
        documents[name] = " ".join(pieces).strip()
    if not documents:
        raise EvalkitError(f"{path} has no documents")
    return documents


def _read_qrels(path: Path, encoding: str, cache_dir: str) -> dict[str, dict[str, int]]:
    """For each query, its relevant documents and their grades."""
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
    """From a table with a header, or from TREC's lines, which have none."""
    text = "" if path.suffix.lower() in ARROW_SUFFIXES else read_text(path, encoding)
    if re.match(r'\s*([^\s,;{]+[ \t]+){2,3}"?-?\d+"?[ \t]*(\r|\n|$)', text):
        for where, line in numbered_lines(path, text):
            cells = [own.strip(' "') for own in line.strip().split("\t" if "\t" in line else None)]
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
    qrels: Path, kind: str, named: set[str], known: set[str | None], file: Path, allowed: int
) -> None:
    if len(unknown := sorted(named - known)) > allowed:
        raise EvalkitError(
            f"{qrels} names {len(unknown):,} {kind} that {file.name} lacks, such as "
            f"{unknown[0][:40]}: give both files the same ids"
        )
