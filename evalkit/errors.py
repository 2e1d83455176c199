"""Errors that reach the user as one short message, without a traceback."""

import difflib
from collections.abc import Iterable
from enum import StrEnum


class EvalkitError(Exception):
    """Something evalkit cannot do. The message names the cause and the fix."""

    exit_code = 1


class UsageError(EvalkitError, ValueError):
    """A key, value or argument that makes no sense."""

    exit_code = 2


class Blame(StrEnum):
    """Whose fault a job's failure is."""

    VARIANT = "variant"
    # It hung or ran out of memory, which another try may not.
    RESOURCES = "resources"
    # It was killed, or the disk is full: what it measured still holds.
    OUTSIDE = "outside"


class JobError(Exception):
    """The job failed. The message is the reason on its ERROR row."""

    def __init__(self, reason: str, blame: Blame = Blame.VARIANT) -> None:
        super().__init__(reason)
        self.blame = blame


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(choices)}"


def summarize(error: BaseException) -> str:
    """One line for any exception."""
    if isinstance(error, EvalkitError):
        return str(error)
    first_line = next(iter(str(error).strip().splitlines()), "")[:300]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
