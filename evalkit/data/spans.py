"""Hashes stretches of one long text, so that the same text is recognized however it is cut."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from evalkit.files import digest

_LINE = re.compile(r"\S(?:[^\n]*\S)?")
_SPAN_HASH = re.compile(r"(\w+):(\d+)-(\d+)")


class Spans:
    """A span's hash is `LINE:FROM-TO`: the hash of a line, and a range of its characters.

    It thus holds in any file, beside any other lines, and under any separator.
    """

    def __init__(self, rows: Sequence[str], separator: str) -> None:
        # Each line's start and end in the joined text, and its hash.
        self._lines: list[tuple[int, int, str]] = []
        offset = 0
        for row in rows:
            for line in _LINE.finditer(row):
                line_hash = digest(line[0])[:10]
                self._lines.append((offset + line.start(), offset + line.end(), line_hash))
            offset += len(row) + len(separator)
        self._size = offset

    def hashes_of(self, start: int, end: int) -> tuple[str, ...]:
        """Return the span hashes of these characters of the joined text."""
        first = bisect.bisect_right(self._lines, start, key=lambda line: line[1])
        last = bisect.bisect_left(self._lines, end, key=lambda line: line[0])
        return tuple(
            f"{line_hash}:{max(start, opens) - opens}-{min(end, closes) - opens}"
            for opens, closes, line_hash in self._lines[first:last]
        )

    def find(self, sample_hashes: Iterable[str]) -> np.ndarray:
        """Return which characters the hashes cover. A line's end takes the gap after it along."""
        ranges = defaultdict(list)
        for match in filter(None, map(_SPAN_HASH.fullmatch, sample_hashes)):
            ranges[match[1]].append((int(match[2]), int(match[3])))
        is_covered = np.zeros(self._size + 1, dtype=bool)
        following = [*(line[0] for line in self._lines[1:]), self._size]
        for (opens, closes, line_hash), gap_end in zip(self._lines, following, strict=False):
            for start, end in ranges.get(line_hash, ()):
                is_covered[opens + start : opens + end if opens + end < closes else gap_end] = True
        return is_covered
