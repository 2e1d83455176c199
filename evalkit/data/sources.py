"""Picks the reader for a `data` value."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from evalkit.data import corpora, hub, retrieval
from evalkit.data.audio import AUDIO_SUFFIXES
from evalkit.data.headerless import MEDIA_FILE, MEDIA_SUFFIXES
from evalkit.data.images import IMAGE_SUFFIXES
from evalkit.data.sample import BadRowError, Record
from evalkit.data.tables import ARROW_SUFFIXES, TABLE_SUFFIXES, read_table
from evalkit.data.textfile import read_text
from evalkit.data.transcripts import TRANSCRIPT_SUFFIXES, read_transcript
from evalkit.errors import EvalkitError, MissingDataError
from evalkit.files import digest
from evalkit.job import Data
from evalkit.usercode.dependencies import hash_file

DEMO = "demo"
# A folder's manifest, the likeliest first. The last two are Common Voice's.
_MANIFESTS = ("manifest", "metadata", "test", "validated")


def fetch_data(data: Data) -> Data:
    """Return `data` with the files of its `hf:` set, which are fetched unless already here."""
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
            return corpora.read_librispeech(path, data.encoding)
        if corpora.is_ljspeech(path, data.encoding):
            return corpora.read_ljspeech(path, data.encoding)
        if path.suffix.lower() in AUDIO_SUFFIXES:
            return _read_clips([path], [*path.parent.iterdir()], path.parent, data)
        return read_table(path, data, cache_dir)

    if data.source.startswith(hub.PREFIX) and data.answer == "documents":
        raise EvalkitError("a retrieval set is several tables: download it, and give its folder")
    if data.source.startswith(hub.PREFIX):
        return read_files([Path(file) for file in fetch_data(data).files])
    path = Path(__file__).with_name("demo") if data.source == DEMO else Path(data.source)
    if not path.exists():
        raise MissingDataError(f"data={data.source} does not exist: give a file or a folder")
    if data.answer == "documents":
        return retrieval.read_queries(data, cache_dir)
    if not path.is_dir():
        return read_file(path)
    if files := find_layout(path):
        return read_files(files)
    if "image" in data.file_parts:
        return _read_class_folders(path)
    return _read_loose_files(path, data)


def find_layout(folder: Path) -> list[Path]:
    """Return the files that list a folder's rows."""
    if (folder / "state.json").is_file():
        return hub.saved_files(folder)
    if (folder / "wav.scp").is_file():
        return [folder / "wav.scp"]
    tables = [
        p
        for p in sorted(folder.iterdir())
        if p.suffix.lower() in TABLE_SUFFIXES and p.name[0] != "."
    ]
    for stem in _MANIFESTS:
        if named := [path for path in tables if path.stem.lower() == stem]:
            return _at_most_one(folder, named)
    files = corpora.find_files(folder)
    if transcripts := [path for path in files if path.name.endswith(".trans.txt")]:
        return transcripts
    stems = ("state", "metadata", "wav")
    inner = [p.parent for p in files if p.stem in stems and p.suffix in (*TABLE_SUFFIXES, ".scp")]
    if inner:
        return find_layout(_at_most_one(folder, sorted(set(inner)))[0])
    tables = tables or [path for path in files if path.suffix.lower() in ARROW_SUFFIXES]
    tables = tables or _find_file_lists(folder, files)
    splits = {(path.parent, path.stem.rstrip("0123456789").partition("-0")[0]) for path in tables}
    return tables if len(splits) == 1 else _at_most_one(folder, tables)


def _find_file_lists(folder: Path, files: list[Path]) -> list[Path]:
    """Return the text files that label a flat folder's clips or images, as val_map.txt does."""
    if len({p.parent for p in files if p.suffix.lower() in MEDIA_SUFFIXES}) != 1:
        return []
    texts = [path for path in files if path.parent == folder and path.suffix.lower() == ".txt"]
    return [path for path in texts if _starts_with_a_labelled_file(path)]


def _starts_with_a_labelled_file(path: Path) -> bool:
    with path.open(errors="replace") as file:
        return bool(re.match(rf"{MEDIA_FILE}[ \t]+\S", file.readline(1000)))


def listing_files(data: Data) -> list[Path]:
    """Return the files that list the data's rows, for any path, or none if no file does."""
    source = Path(data.source)
    try:
        if data.answer == "documents" and source.exists():
            return retrieval.find_set(source)
        if source.is_dir():
            return find_layout(source)
        return [source] if source.is_file() else []
    except EvalkitError:
        return []


def hash_listing(data: Data) -> str | None:
    return digest([*map(hash_file, files)]) if (files := listing_files(data)) else None


def _at_most_one(folder: Path, paths: list[Path]) -> list[Path]:
    if len(paths) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in paths[:8])
        raise EvalkitError(f"data={folder} holds several sets ({names}): give the path of one")
    return paths


def _read_class_folders(folder: Path) -> Iterator[Record]:
    """Read each image, labelled with the name of the topmost folder that holds it."""
    files = corpora.find_files(folder)
    names = [path.relative_to(folder) for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    if not names:
        raise MissingDataError(
            f"data={folder} holds no table or image: docs/data.md lists the layouts"
        )
    for name in names:
        label = {"label": name.parts[0]} if len(name.parts) > 1 else {}
        yield Record(str(folder / name), {"image": name.as_posix()} | label, folder)


def _read_loose_files(folder: Path, data: Data) -> Iterator[Record]:
    """Read one sample from each file."""
    audio, everything = "audio" in data.columns, corpora.find_files(folder)
    suffixes = AUDIO_SUFFIXES if audio else {".txt", ".md"}
    files = [path for path in everything if path.suffix.lower() in suffixes]
    if not files:
        raise MissingDataError(
            f"data={folder} holds no manifest, table or {'audio' if audio else 'text'} file: "
            "docs/data.md lists the layouts"
        )
    if audio:
        yield from _read_clips(files, everything, folder, data)
        return
    for path in files:
        name = path.relative_to(folder).as_posix()
        yield Record(str(path), {"id": name, "text": read_text(path, data.encoding)}, folder)


def _read_clips(clips: list[Path], files: list[Path], folder: Path, data: Data) -> Iterator[Record]:
    """Give each clip the transcript among `files` that has its name, as talk.en.srt has."""
    exact, longer = defaultdict(list), defaultdict(list)
    if data.reference != "baseline":
        for suffix in TRANSCRIPT_SUFFIXES:
            for path in (path for path in files if path.suffix.lower() == suffix):
                exact[path.with_suffix("")].append(path)
                longer[path.with_suffix("").with_suffix("")].append(path)
    stems = {clip.with_suffix("") for clip in files if clip.suffix.lower() in AUDIO_SUFFIXES}
    speakers = _name_speakers(clips)
    for clip in clips:
        name, stem = clip.relative_to(folder).as_posix(), clip.with_suffix("")
        matches = exact[stem] or exact[clip]
        matches = matches or [path for path in longer[stem] if path.with_suffix("") not in stems]
        fields, problem = {"id": name, "audio": name}, None
        if clip in speakers:
            fields["speaker"] = speakers[clip]
        try:
            if len({path.stem for path in matches}) > 1:
                names = " and ".join(path.name for path in matches)
                raise BadRowError(f"it has the transcripts {names}: keep one")
            fields |= {"text": read_transcript(matches[0], data.encoding)} if matches else {}
        except BadRowError as error:
            fields, problem = fields | {"text": ""}, error
        yield Record(str(clip), fields, folder, problem)


def _name_speakers(clips: list[Path]) -> dict[Path, str]:
    """Take each clip's speaker from the topmost subfolders in which the clips lie apart."""
    top = os.path.commonpath([clip.parent for clip in clips])
    return {clip: below[0] for clip in clips if (below := clip.parent.relative_to(top).parts)}
