"""What readers produce, and what tasks consume."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Record:
    """One row as it was found."""

    where: str  # file and line, for messages
    fields: dict[str, Any]
    folder: Path  # its relative paths start here
    problem: "str | BadRowError | None" = None


@dataclass(frozen=True)
class Sample:
    id: str
    input: dict[str, Any]
    reference: Any
    group: str | None
    length: float  # seconds of audio, or characters or tokens of text
    digest: str  # of the input's content
    shown: str = ""  # the input, shortened for a report
    cut: bool = False  # the model is given only a part of it
    # Set by a task for samples that differ, but are the same to the model.
    same_as: str = ""
    # A hash of what else decides its prediction, such as the examples in its prompt.
    variation: str | None = None
    # Set by a task for samples that should share their batches with no others.
    family: str | None = None
    # The mark of the row that it was made from, before a task rewrote that.
    row_hash: str = ""
    # For a window, the marks of the stretches of text that it scores.
    spans: tuple[str, ...] = ()

    @property
    def input_key(self) -> str:
        """Samples with one key are copies, and together a single observation."""
        return self.same_as or self.digest

    @property
    def cache_key(self) -> tuple[str, Any]:
        """With its detected language, which depends on the other clips of the draw."""
        return self.digest, self.input.get("language", self.variation)

    @property
    def sample_hash(self) -> str:
        """A short name for its input, the same in any file and any draw."""
        return self.digest[:10]

    @property
    def sample_hashes(self) -> set[str]:
        """Any one of these shows that a search has used it, or some of it."""
        return {self.sample_hash, self.row_hash or self.sample_hash, *self.spans}


class BadRowError(Exception):
    """A row that cannot be used. The message is the cause, without the place."""


class MissingFileError(BadRowError):
    """The row names a file that is not on this machine."""


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Column names match in any letter case, and with spaces or hyphens for underscores."""
    plain = str(name).casefold().replace("\ufeff", "")
    return "_".join(re.sub(r"(?<!\[)-", " ", plain).split())  # [-1] is a list's last item
