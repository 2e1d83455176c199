"""Picks out of a worker's log what a kernel's author needs to mend it."""

import linecache
import re

from evalkit.errors import COMPILER_ERROR, JobError
from evalkit.masking import scrub
from evalkit.usercode.dependencies import is_library

# In a traceback or a syntax error, and in what Python writes when it crashes or hangs.
_FRAME = re.compile(r'^ +File "(/[^"\n]+)", line (\d+)(?:(,?) in (\S+))?$', re.MULTILINE)
_MOST_FRAMES, _MOST_ERRORS, _WIDEST = 5, 3, 300


def with_details(error: JobError, printed: str) -> JobError:
    """Return the same failure, with what the worker printed about it."""
    text = scrub(printed)
    compiled = _compiler_lines(text)
    # With verbose=True, torch prints the compiler's output and leaves it out of its error.
    if compiled and "error" not in str(error).partition("Error")[2]:
        error = JobError(f"{error}: {re.sub(r'^/[^ :]*/', '', compiled[0])}", error.blame)
    error.details = [line[:_WIDEST] for line in (*_user_frames(text), *compiled)]
    return error


def _user_frames(text: str) -> list[str]:
    frames = [frame for frame in _FRAME.findall(text) if not is_library(frame[0])]
    if frames and frames[-1][3] and not frames[-1][2]:  # a crash lists the latest call first
        frames.reverse()
    lines = []
    for file, number, _, function in [*dict.fromkeys(frames)][-_MOST_FRAMES:]:
        linecache.checkcache(file)
        code = linecache.getline(file, int(number)).strip()
        where = f", in {function}" if function else ""
        lines.append(f"{file}:{number}{where}: {scrub(code)}")
    return lines


def _compiler_lines(text: str) -> list[str]:
    """Return each compiler error, with the lines under it that point at its place."""
    errors = {}
    for match in COMPILER_ERROR.finditer(text):
        after = text[match.end() : match.end() + 2 * _WIDEST].splitlines()[1:3]
        errors[match[0]] = [match[0], *(line for line in after if line.startswith(" "))]
    return [line for lines in [*errors.values()][:_MOST_ERRORS] for line in lines]
