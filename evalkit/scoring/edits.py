"""Word and character errors, for a whole text or for each piece of a long one."""

import itertools
import unicodedata
from collections.abc import Callable

import jiwer
import numpy as np

from evalkit.scoring.normalizers import is_unspaced, normalize_general, split_words

Alignment = jiwer.WordOutput | jiwer.CharacterOutput
Align = Callable[[str, str], Alignment]
# What is said in 25 s. A wide character, as of Chinese, takes as long as about three letters.
_PIECE_WORDS, _PIECE_LETTERS, _LETTERS_PER_WIDE = 70, 375, 3


def align_characters(reference: str, prediction: str) -> Alignment:
    if is_unspaced([reference]):
        # There, a space is only what normalizing left of a comma.
        reference, prediction = reference.replace(" ", ""), prediction.replace(" ", "")
    return jiwer.process_characters(reference, prediction)


ALIGNERS: dict[str, Align] = {"wer": jiwer.process_words, "cer": align_characters}


def count_errors(align: Align, reference: str, prediction: str) -> list[float]:
    """Return the number of edits, and the reference's length."""
    edits = align(reference, prediction)
    missed = edits.substitutions + edits.deletions
    return [missed + edits.insertions, missed + edits.hits]


def split_errors(edits: Alignment, most: int) -> list[list[float]]:
    """Return the edits and the length of each piece of the reference. They sum to the whole."""
    units = edits.references[0]
    errors = np.zeros(max(len(units), 1))
    for chunk in edits.alignments[0]:
        if chunk.type == "insert":
            inserted = chunk.hyp_end_idx - chunk.hyp_start_idx
            errors[min(chunk.ref_start_idx, len(errors) - 1)] += inserted
        elif chunk.type != "equal":
            errors[chunk.ref_start_idx : chunk.ref_end_idx] += 1
    worth = len(units) / _PIECE_WORDS
    if isinstance(edits, jiwer.CharacterOutput):
        wide = sum(unicodedata.east_asian_width(letter) == "W" for letter in units)
        worth = (len(units) + (_LETTERS_PER_WIDE - 1) * wide) / _PIECE_LETTERS
    ends = np.linspace(0, len(units), max(1, min(most, round(worth))) + 1).astype(int)
    return np.stack([np.add.reduceat(errors, ends[:-1]), np.diff(ends)], axis=1).tolist()


def most_pieces(length: float) -> int:
    """Return the most pieces that a reference of so many words or letters can have."""
    return round(length / _PIECE_WORDS)


def divide_transcript(transcript: str, heard: list[str]) -> list[str]:
    """Divide a recording's transcript among its parts, given what a model heard in each."""
    words = split_words(transcript)
    heard_words = [split_words(normalize_general(text)) for text in heard]
    edits = jiwer.process_words(_spell(words), _spell([*itertools.chain(*heard_words)]))
    # For each word that was heard, how many of the transcript's have been passed before it.
    passed = np.full(sum(map(len, heard_words)) + 1, len(words))
    for chunk in edits.alignments[0]:
        steps = np.arange(chunk.hyp_end_idx - chunk.hyp_start_idx)
        places = chunk.ref_start_idx + (0 if chunk.type == "insert" else steps)
        passed[chunk.hyp_start_idx : chunk.hyp_end_idx] = places
    ends = [0]
    for word in words:
        ends.append(transcript.index(word, ends[-1]) + len(word))
    firsts = itertools.accumulate(map(len, heard_words[:-1]))
    cuts = [0, *(ends[passed[first]] for first in firsts), len(transcript)]
    return [transcript[start:end].strip() for start, end in itertools.pairwise(cuts)]


def _spell(words: list[str]) -> str:
    """Return the words normalized one by one, so that each keeps its place."""
    return " ".join(normalize_general(word).replace(" ", "") or "?" for word in words)
