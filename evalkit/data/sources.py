"""Picks the reader for a `data` value."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from evalkit.data import corpora, hub
from evalkit.data.audio import AUDIO_SUFFIXES
from evalkit.data.sample import Record
from evalkit.data.tables import ARROW_SUFFIXES, DELIMITED_SUFFIXES, JSON_SUFFIXES, read_table
from evalkit.data.textfile import read_text
from evalkit.errors import EvalkitError, MissingDataError
from evalkit.files import digest
from evalkit.job import Data
from evalkit.usercode.dependencies import hash_file

DEMO = "demo"
_TABLES = (*JSON_SUFFIXES, *DELIMITED_SUFFIXES, *ARROW_SUFFIXES)
# A folder's manifest, the likeliest first. The last two are Common Voice's.
_MANIFESTS = ("manifest", "metadata", "test", "validated")


def fetch_data(data: Data) -> Data:
    """With the files of an `hf:` set, which is fetched unless they are already here."""
    is_here = data.files and all(Path(file).is_file() for file in data.files)
    if is_here or not data.source.startswith(hub.PREFIX):
        return data
    return replace(data, files=[str(file) for file in hub.fetch_split(data.source, data.revision)])


def read_records(data: Data, cache_dir: str) -> Iterator[Record]:
    def read_files(paths: list[Path]) -> Iterator[Record]:
        return itertools.chain.from_iterable(map(read_file, paths))

    def read_file(path: Path) -> Iterator[Record]:
        if path.name == "wav.scp":
            return corpora.read_kaldi(path.parent, data.encoding)
        if path.name.endswith(".trans.txt"):
            return corpora.read_librispeech([path], data.encoding)
        if corpora.is_ljspeech(path, data.encoding):
            return corpora.read_ljspeech(path, data.encoding)
        if path.suffix.lower() in AUDIO_SUFFIXES:
            return iter([Record(str(path), {"audio": path.name}, path.parent)])
        return read_table(path, data, cache_dir)

    if data.source.startswith(hub.PREFIX):
        return read_files([Path(file) for file in fetch_data(data).files])
    path = Path(__file__).with_name("demo") if data.source == DEMO else Path(data.source)
    if not path.exists():
        raise MissingDataError(f"data={data.source} does not exist: give a file or a folder")
    if not path.is_dir():
        return read_file(path)
    if files := find_layout(path):
        return read_files(files)
    return _read_loose_files(path, data)


def find_layout(folder: Path) -> list[Path]:
    """The files that list a folder's rows."""
    if (folder / "state.json").is_file():
        return hub.saved_files(folder)
    if (folder / "wav.scp").is_file():
        return [folder / "wav.scp"]
    tables = [
        p for p in sorted(folder.iterdir()) if p.suffix.lower() in _TABLES and p.name[0] != "."
    ]
    for stem in _MANIFESTS:
        if named := [path for path in tables if path.stem.lower() == stem]:
            return _only(folder, named)
    files = corpora.find_files(folder, "*")
    if transcripts := [path for path in files if path.name.endswith(".trans.txt")]:
        return transcripts
    marks = ("state", "metadata", "wav")
    inner = [p.parent for p in files if p.stem in marks and p.suffix in (*_TABLES, ".scp")]
    if inner:
        return find_layout(_only(folder, sorted(set(inner)))[0])
    tables = tables or [path for path in files if path.suffix.lower() in ARROW_SUFFIXES]
    splits = {(path.parent, path.stem.rstrip("0123456789").partition("-0")[0]) for path in tables}
    return tables if len(splits) == 1 else _only(folder, tables)


def listing_files(source: Path) -> list[Path]:
    """As `find_layout`, for any path. Empty if no file lists its rows."""
    try:
        return find_layout(source) if source.is_dir() else [source] * source.is_file()
    except EvalkitError:
        return []


def hash_listing(source: Path) -> str | None:
    return digest([*map(hash_file, files)]) if (files := listing_files(source)) else None


def _only(folder: Path, found: list[Path]) -> list[Path]:
    if len(found) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in found[:8])
        raise EvalkitError(f"data={folder} holds several sets ({names}): give the path of one")
    return found


def _read_loose_files(folder: Path, data: Data) -> Iterator[Record]:
    """One sample per file. A clip's transcript is the .txt or .lab file of the same name."""
    audio, labelled = "audio" in data.columns, data.reference == "labels"
    read = functools.partial(read_text, encoding=data.encoding)
    suffixes = AUDIO_SUFFIXES if audio else {".txt", ".md"}
    files = [path for path in corpora.find_files(folder, "*") if path.suffix.lower() in suffixes]
    if not files:
        raise MissingDataError(
            f"data={folder} holds no manifest, table or {'audio' if audio else 'text'} file: "
            "docs/data.md lists the layouts"
        )
    for path in files:
        name = path.relative_to(folder).as_posix()
        fields = {"id": name, "audio": name} if audio else {"id": name, "text": read(path)}
        for transcript in (path.with_suffix(s) for s in (".lab", ".txt") if audio and labelled):
            fields |= {"text": read(transcript).strip()} if transcript.is_file() else {}
        yield Record(str(path), fields, folder)
