"""Holds the records that readers produce, and the samples that tasks consume."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

# A decoder fails one window at a time. With the gate's margin, a piece stands for such a failure.
WINDOW_SECONDS, PIECE_SECONDS = 30, 25


@dataclass(frozen=True)
class Record:
    """A record is one row as it was read, before any check."""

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
    # The hash of the row that it was made from, before a task rewrote that.
    row_hash: str = ""
    # For a window or a long recording, the hashes of the stretches of text or sound that it scores.
    spans: tuple[str, ...] = ()
    # The recording that it was cut from.
    whole: "Sample | None" = None

    @property
    def pieces(self) -> int:
        """Return how many pieces a recording may be split into. Any other sample is one piece."""
        return max(1, round(self.length / PIECE_SECONDS)) if "audio" in self.input else 1

    @property
    def lacks_reference(self) -> bool:
        return (self.whole or self).reference is None

    @property
    def group_or_recording(self) -> str | None:
        """Return the group that it shares its luck with. A long recording is one by itself."""
        recording = self.whole or self
        return self.group or (recording.id if recording.pieces > 1 else None)

    @property
    def input_key(self) -> str:
        """Return a key that copies share, which together are a single observation."""
        return self.same_as or self.digest

    @property
    def cache_key(self) -> tuple[str, Any]:
        """Return its digest and its variation or language, which depends on the draw's clips."""
        return self.digest, self.input.get("language", self.variation)

    @property
    def sample_hash(self) -> str:
        """Return a short hash of its input, the same in any file and any draw."""
        return self.digest[:10]

    @property
    def sample_hashes(self) -> set[str]:
        """Return the hashes of which any one shows that a search has used it, or some of it."""
        return {self.sample_hash, self.row_hash or self.sample_hash, *self.spans}


def sample_hashes_of(samples: list[Sample]) -> list[str]:
    return sorted({sample_hash for sample in samples for sample_hash in sample.sample_hashes})


class FileFacts(TypedDict):
    digest: str
    seconds: NotRequired[float]  # only for audio


class BadRowError(Exception):
    """A row cannot be used. The message is the cause, without the place."""


class NoTranscriptError(BadRowError):
    """A recording lacks the transcript that other recordings have."""


class MissingFileError(BadRowError):
    """The row names a file that is not on this machine."""


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Normalize a column's name: any letter case, and spaces or hyphens for underscores."""
    plain = str(name).casefold().replace("\ufeff", "")
    return "_".join(re.sub(r"(?<!\[)-", " ", plain).split())  # [-1] is a list's last item
