"""Text in the encodings that people save it in."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from evalkit.errors import EvalkitError

MAX_FILE_BYTES = 2 << 30
MAX_ROW_CHARACTERS = 10_000_000
TOO_LONG = f"over the limit of {MAX_ROW_CHARACTERS:,} characters in a row: split it"

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


def read_text(path: Path) -> str:
    """The file's text, with every line ending as a newline."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise EvalkitError(f"{path} is over the limit of 2 GiB for a text file: split it")
    raw = path.read_bytes()
    encoding = _find_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise EvalkitError(
            f"{path}:{line}: the encoding is unclear or mixed: save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise EvalkitError(f"{path} is not a text file, or is damaged: it holds NUL characters")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _find_encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    head = raw[:4096]
    if head.count(0) > len(head) // 8:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        raw.decode()
    except UnicodeDecodeError:
        # Western text has lone accented letters. Runs of them mean UTF-8 with damage, or
        # another script's code page, and guessing would garble the references.
        runs = len(re.findall(rb"[\x80-\xff]{4}", raw))
        accents = len(re.findall(rb"[\x80-\xff]", raw))
        if runs * 40 < accents and len(_UTF8_SEQUENCE.findall(raw)) * 10 < accents:
            return "cp1252"
    return "utf-8"


def split_lines(text: str) -> Iterator[str]:
    """One at a time, as a list of them would take several times the file's size."""
    return (match[0] for match in re.finditer(r"^.*", text, re.MULTILINE))


def numbered_lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """The lines that are not blank, each with its place."""
    for number, line in enumerate(split_lines(text), 1):
        if line.strip():
            yield f"{path}:{number}", line
