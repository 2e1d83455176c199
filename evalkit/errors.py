"""Errors that reach the user as one short message, without a traceback."""

from collections.abc import Iterable
from enum import StrEnum

from evalkit.swaps.errors import COMPILER_ERROR, EvalkitError, MisfitError, suggest, summarize

__all__ = ["COMPILER_ERROR", "EvalkitError", "MisfitError", "suggest", "summarize"]


class UsageError(EvalkitError, ValueError):
    """The user gave a key, value or argument that makes no sense."""

    exit_code = 2


class MissingDataError(EvalkitError):
    """The data, or a file that it names, is not on this machine."""


def describe_extra(user: str, extra: str) -> str:
    """Say how to install an extra. pip knows evalkit by this name, wherever it came from."""
    return f"{user} needs an extra: run pip install 'kernel-evalkit[{extra}]'"


class Blame(StrEnum):
    """It says whose fault a job's failure is."""

    VARIANT = "variant"
    # It does not apply to this model, or is hopelessly slow on it.
    MISFIT = "misfit"
    # It hung or ran out of memory, which another try may not.
    RESOURCES = "resources"
    # It was killed, or the disk is full: what it measured still holds.
    OUTSIDE = "outside"


class JobError(Exception):
    """The job failed. The message is the reason on its ERROR row."""

    def __init__(
        self, reason: str, blame: Blame = Blame.VARIANT, details: Iterable[str] = ()
    ) -> None:
        super().__init__(reason)
        self.blame = blame
        # The user's own traceback, or the compiler's lines.
        self.details = [*details]
