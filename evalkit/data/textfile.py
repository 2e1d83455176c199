"""Reads text files. No encoding is guessed."""

import re
from collections.abc import Iterator
from pathlib import Path

import webencodings

from evalkit.errors import EvalkitError, UsageError
from evalkit.files import lfs_hash

MAX_FILE_BYTES = 2 << 30
MAX_ROW_CHARACTERS = 10_000_000
TOO_LONG = f"over the limit of {MAX_ROW_CHARACTERS:,} characters in a row: split it"


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the file's text, with every line ending as a newline. A byte-order mark wins.

    With no `encoding`, the file is one that has no key for it, and must be Unicode.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise EvalkitError(f"{path} is over the limit of 2 GiB for a text file: split it")
    if lfs_hash(path):
        raise EvalkitError(f"{path} is only a Git LFS pointer: run `git lfs pull`")
    remedy = "save the file as UTF-8" + (", or set encoding={}" if encoding else "")
    try:
        text = webencodings.decode(path.read_bytes(), encoding or "utf-8", errors="strict")[0]
    except LookupError:
        raise UsageError(f"encoding={encoding} is unknown: give a name such as cp1252") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        others = remedy.format("cp1252 (Western; Czech is cp1250, and Turkish cp1254)")
        raise EvalkitError(f"{path}:{line}: this is not {encoding or 'utf-8'}: {others}") from None
    if (place := text.find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        others = remedy.format("utf-16le if it is that")
        raise EvalkitError(f"{path}:{line}: it holds NUL characters, as no text does: {others}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def split_lines(text: str) -> Iterator[str]:
    """Yield the lines one at a time, as a list would take several times the file's size."""
    return (match[0] for match in re.finditer(r"^.*", text, re.MULTILINE))


def numbered_lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of each line that is not blank."""
    for number, line in enumerate(split_lines(text), 1):
        if line.strip():
            yield f"{path}:{number}", line
