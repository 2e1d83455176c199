"""Content hashes, and files that are never half written."""

import contextlib
import glob
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from evalkit.errors import EvalkitError

FORMAT_VERSION = 3
_REMEMBERED_BYTES = 1 << 26
_REMEDY = "restore it, or remove its folder"
_LFS_POINTER = re.compile(rb"version https://git-lfs.*?\soid sha256:([0-9a-f]{64})", re.DOTALL)


def default_cache_dir() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return os.environ.get("EVALKIT_CACHE") or str(Path(home, "evalkit"))


def digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


def files_in(path: Path) -> list[Path]:
    """Return a folder's files without the hidden ones, or a file with any other shards of it."""
    if shard := re.fullmatch(r"(.+-)\d{5}(-of-\d{5}\.\w+)", path.name):
        return sorted(path.parent.glob(f"{glob.escape(shard[1])}?????{shard[2]}")) or [path]
    visible = (p for p in path.rglob("*") if "/." not in f"/{p.relative_to(path).as_posix()}")
    return sorted(filter(Path.is_file, visible)) if path.is_dir() else [path]


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def lfs_hash(path: Path) -> str | None:
    """Return the SHA-256 that a Git LFS pointer names, or None if the file is no pointer."""
    match = path.stat().st_size < 1024 and path.is_file() and _LFS_POINTER.match(path.read_bytes())
    return match[1].decode() if match else None


def sha256_file(path: Path) -> str:
    """Hash a file's content, or the content that it stands for as a Git LFS pointer."""
    with path.open("rb") as file:
        return lfs_hash(path) or hashlib.file_digest(file, "sha256").hexdigest()


def digest_files(paths: Iterable[Path]) -> str:
    return digest([(path.name, digest_file(path)) for path in sorted(paths)])


def write_json(path: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=indent, allow_nan=False)
    write_text(path, text + "\n")


def write_text(path: Path, text: str, like: Path | None = None) -> None:
    with replacing(path, like) as file:
        file.write(text.encode())


@contextlib.contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[BinaryIO]:
    """Open a file that appears whole or not at all, with the old file's mode or else `like`'s."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("wb") as file:
            if template := next((old for old in (path, like) if old and old.exists()), None):
                with contextlib.suppress(OSError):  # some file systems have no modes
                    shutil.copymode(template, temporary)
            yield file
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def parse_json(raw: bytes, path: Path, remedy: str = _REMEDY) -> dict[str, Any]:
    """Parse one stored object, and check and remove its format version."""
    try:
        content = json.loads(raw)
        version = content.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise EvalkitError(f"{path} is damaged: {remedy}") from None
    check_version(version, path)
    return content


def check_version(version: object, path: Path) -> None:
    if not isinstance(version, int):
        raise EvalkitError(f"{path} is damaged: its format_version is no number; restore it")
    if version > FORMAT_VERSION:
        raise EvalkitError(
            f"{path} has format version {version}, and this evalkit reads up to "
            f"{FORMAT_VERSION}: upgrade evalkit"
        )


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(path.read_bytes(), path)


class FileMemo:
    """It remembers what was computed from files, for as long as they are untouched."""

    def __init__(self, cache_dir: str, topic: str) -> None:
        self._path = Path(cache_dir, "memo", f"{digest(topic)}.json")
        self._changed = False
        try:
            self._entries = read_json(self._path)["entries"]
        except (OSError, EvalkitError, KeyError):
            self._entries = {}

    def __enter__(self) -> "FileMemo":
        return self

    def __exit__(self, *_: object) -> None:
        if self._changed:
            with contextlib.suppress(OSError):  # it only saves time
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_json(self._path, {"entries": self._entries})

    def get(self, path: Path, compute: Callable[[Path], Any]) -> Any:
        status = path.stat()
        # ctime cannot be set back, so `cp -p` and `touch -r` do not fool it.
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        entry = self._entries.get(str(path))
        if entry is None or entry[0] != stamp:
            entry = self._entries[str(path)] = [stamp, compute(path)]
            self._changed = True
        return entry[1]


def digest_remembered(path: Path) -> str:
    """Hash a file. A large one, which a sweep asks about often, is read only once."""
    if path.stat().st_size < _REMEMBERED_BYTES:
        return digest_file(path)
    with FileMemo(default_cache_dir(), f"file {path.resolve()}") as memo:
        return memo.get(path.resolve(), digest_file)
