"""How far a variant's timestamps lie from the baseline's."""

import difflib
from typing import Any


def time_shifts(baseline: list[Any], variant: list[Any]) -> list[float | None]:
    """Return, for each of the baseline's times, the seconds to the variant's at the same word.

    A side is a list of (text, start, end). The shift is None where the variant lacks that word, or
    gives no time there.
    """
    (old_words, old), (new_words, new) = _words(baseline), _words(variant)
    blocks = difflib.SequenceMatcher(None, old_words, new_words, False).get_matching_blocks()
    partners = {a + n: b + n for a, b, size in blocks for n in range(size)}
    pairs = [(time, new.get((partners.get(word, -1), end))) for (word, end), time in old.items()]
    return [None if other is None else round(abs(other - time), 3) for time, other in pairs]


def _words(pieces: list[Any]) -> tuple[list[str], dict[tuple[int, bool], float]]:
    """Return the words, and the times keyed by a word's index and whether they are its end."""
    words: list[str] = []
    times: dict[tuple[int, bool], Any] = {}
    for text, start, end in pieces:
        if added := ["".join(filter(str.isalnum, word)).casefold() for word in text.split()]:
            times |= {(len(words), False): start, (len(words) + len(added) - 1, True): end}
            words += added
    return words, {place: time for place, time in times.items() if time is not None}
