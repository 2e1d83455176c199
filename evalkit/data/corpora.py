"""Reads speech corpora by their folder layouts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalkit.data.audio import AUDIO_SUFFIXES
from evalkit.data.parts import CHANNEL, find_file
from evalkit.data.sample import BadRowError, Record
from evalkit.data.textfile import numbered_lines, read_text
from evalkit.errors import EvalkitError

KALDI_FILES = ("wav.scp", "text", "utt2spk", "segments")
_CHANNELS = {"A": 0, "B": 1} | {str(number): number for number in range(64)}


def find_files(folder: Path) -> list[Path]:
    """List the files under a folder, following links and skipping hidden ones such as `._name`."""
    files, seen, pending = [], set(), [folder]
    while pending:
        current = pending.pop()
        if (real := current.resolve()) in seen:
            continue
        seen.add(real)
        for path in current.iterdir():
            if path.name.startswith("."):
                continue
            if path.is_dir():
                pending.append(path)
            else:
                files.append(path)
    return sorted(files)


def read_librispeech(path: Path, encoding: str) -> Iterator[Record]:
    audio = {f.stem: f.name for f in path.parent.iterdir() if f.suffix in AUDIO_SUFFIXES}
    for where, line in numbered_lines(path, read_text(path, encoding)):
        name, *text = line.split(maxsplit=1)
        fields = {
            "id": name,
            "audio": audio.get(name, f"{name}.flac"),
            "text": "".join(text).strip(),
            "speaker": name.split("-")[0],
        }
        yield Record(where, fields, path.parent)


def read_kaldi(folder: Path, encoding: str) -> Iterator[Record]:
    recordings, texts, speakers, segments = (
        _read_keyed(folder / name, encoding) for name in KALDI_FILES
    )
    for name in {**(segments or recordings), **texts}:
        where = (texts.get(name) or segments.get(name) or recordings[name])[0]
        fields: dict[str, Any] = {"id": name}
        for key, table in (("text", texts), ("speaker", speakers)):
            if name in table:
                fields[key] = table[name][1]
        problem: str | BadRowError | None
        recording, problem = name, None
        if segments:
            where, line = segments.get(name, (where, ""))
            if len(words := line.split()) >= 3:
                recording = words[0]
                fields |= {"start_time": words[1], "end_time": "" if words[2] == "-1" else words[2]}
                if (channel := "".join(words[3:]).upper()) not in ("", "-1"):
                    fields[CHANNEL] = _CHANNELS.get(channel)
                    problem = None if channel in _CHANNELS else "its channel must be 0, 1, A or B"
            else:
                problem = "segments needs a line with its recording, start and end"
        if not problem and recording not in recordings:
            problem = f"wav.scp has no {recording}"
        elif not problem:
            place, fields["audio"] = recordings[recording]
            try:
                if fields["audio"].endswith("|"):
                    raise BadRowError("it is a shell command, which is never run: convert the file")
                fields["audio"] = find_file(fields["audio"], folder)
            except BadRowError as error:
                where, problem = place, error
        yield Record(where, fields, folder, problem)


def read_ljspeech(path: Path, encoding: str) -> Iterator[Record]:
    """Read lines of `id|text|text with numbers spelled out`, which have no header."""
    for where, line in numbered_lines(path, read_text(path, encoding)):
        name, *texts = line.split("|")
        text = next((text for text in reversed(texts) if text.strip()), "" if texts else None)
        yield Record(where, {"id": name, "audio": f"{name.strip()}.wav", "text": text}, path.parent)


def is_ljspeech(path: Path, encoding: str) -> bool:
    if path.name.lower() != "metadata.csv":
        return False
    names = [line.partition("|")[0].strip() for line in read_text(path, encoding).split("\n")[:20]]
    return any(
        name and len(name) < 200 and (path.parent / "wavs" / f"{name}.wav").is_file()
        for name in names
    )


def _read_keyed(path: Path, encoding: str) -> dict[str, tuple[str, str]]:
    """Map each line's first word to its place and the rest of the line."""
    if not path.is_file():
        return {}
    entries: dict[str, tuple[str, str]] = {}
    for where, line in numbered_lines(path, read_text(path, encoding)):
        key, *rest = line.split(maxsplit=1)
        if key in entries:
            raise EvalkitError(f"{where}: {key} is there twice: keep one")
        entries[key] = where, "".join(rest).strip()
    return entries
