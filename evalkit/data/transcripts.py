"""Reads what was said in a recording, from a transcript or subtitles, without their times."""

import html
import io
import itertools
import re
from pathlib import Path

import webvtt

from evalkit.data.sample import BadRowError
from evalkit.data.textfile import read_text
from evalkit.errors import summarize

# The likeliest to be exact comes first.
TRANSCRIPT_SUFFIXES = (".txt", ".lab", ".srt", ".vtt")
_CLOCK = r"\d{1,3}(?::\d\d){1,2}(?:[.,]\d{1,3})?"
_SPACE = r"[^\S\n]"
_SECONDS = r"\d+(?:\.\d+)?"
_TIME = rf"(?:{_CLOCK}|\d+\.\d+s?)"
_SPAN = rf"{_TIME} *-{{1,2}}> *{_TIME}"
# Nobody says these, wherever they stand.
_MARKED_TIME = re.compile(
    rf"[\[(]?(?<!\d){_SPAN}(?: *[\])])?|[\[(<]{_CLOCK}(?: *- *{_CLOCK})?[\])>]"
)
# These may be words, unless they rise from line to line.
_LEADING_TIMES = [
    re.compile(rf"^{_SPACE}*({time})(?:(?: ?- ?|{_SPACE}+)({time}))?(?!\S)", re.MULTILINE)
    for time in (_CLOCK, _SECONDS)
]
_LEAST_SAMPLES = 1000


def read_transcript(path: Path, encoding: str) -> str:
    text = read_text(path, encoding).strip()
    kind = "vtt" if text.startswith("WEBVTT") else path.suffix.lower()[1:]
    if kind != "vtt" and re.match(rf"\d+ *\n{_SPAN}", text):
        kind = "srt"
    if kind not in ("srt", "vtt") or not text:
        return text
    try:
        cues = webvtt.from_buffer(io.StringIO(text), format=kind).captions
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise BadRowError(f"{path} is not {kind.upper()} ({summarize(error)}): mend it") from None
    if len(cues) < len(re.findall(r"-->.*\n\s?.*\S", re.sub(r"-->.*\n\n", "", text))):
        raise BadRowError(f"{path} has a cue whose times cannot be read: mend it")
    lines = [line.strip() for cue in cues for line in cue.text.split("\n") if line.strip()]
    if re.search(rf"<{_CLOCK}>", text):  # live captions roll up, and so show each line again
        lines = [line for line, _ in itertools.groupby(lines)]
    return html.unescape(" ".join(lines))


def drop_times(text: str) -> str:
    """Remove time stamps, and the start and end that lead each line of a TIMIT or HTK file."""
    bare = _MARKED_TIME.sub(" ", text)
    for pattern in _LEADING_TIMES:
        if pattern.match(bare) and _are_times(pattern.findall(bare), bare):
            bare = pattern.sub(" ", bare)
    return text if bare == text else " ".join(bare.split())


def _are_times(spans: list[tuple[str, str]], text: str) -> bool:
    starts = [_as_numbers(start) for start, _ in spans]
    if starts != sorted(starts) or any(b and _as_numbers(b) < _as_numbers(a) for a, b in spans):
        return False
    first, end = spans[0]
    if ":" in first:
        return len(spans) > 1 or not any(starts[0]) or len(first) > len("10:30")
    lines = sum(bool(line.strip()) for line in text.split("\n"))
    if len(spans) < lines or not all(end for _, end in spans):
        return False
    is_offset = not any(starts[0]) and float(end) >= _LEAST_SAMPLES
    return lines > 1 or is_offset or ("." in first and "." in end)


def _as_numbers(time: str) -> list[float]:
    """Return the hours, minutes and seconds."""
    return [0.0, 0.0, *map(float, time.replace(",", ".").split(":"))][-3:]
