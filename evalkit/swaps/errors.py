"""The base of evalkit's errors. It is here because the swaps import nothing else of evalkit."""

import difflib
import re
from collections.abc import Iterable

# As gcc, clang, nvcc and the linker write them.
COMPILER_ERROR = re.compile(
    r"^\S+[:)] ?(fatal )?error\b.*|^.*undefined reference to .*", re.MULTILINE
)


class EvalkitError(Exception):
    """Reports something that evalkit cannot do. The message names the cause and the fix."""

    exit_code = 1


class MisfitError(EvalkitError):
    """A variant has nothing to offer this model or device. A search passes over it in silence."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown word: the nearest known one, or all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(choices)}"


def summarize(error: BaseException) -> str:
    """Describe any exception in one line."""
    if isinstance(error, EvalkitError):
        return str(error)
    match = COMPILER_ERROR.search(text := str(error).strip())
    first_line = re.sub(r"^/\S*/", "", match[0]) if match else next(iter(text.splitlines()), "")
    if len(first_line) > 300:
        first_line = first_line[:300] + "..."
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
