"""Word and character errors, as (errors, reference length)."""

import jiwer

from evalkit.scoring.normalizers import is_unspaced


def count_word_errors(reference: str, prediction: str) -> list[float]:
    return _errors_and_length(jiwer.process_words(reference, prediction))


def count_character_errors(reference: str, prediction: str) -> list[float]:
    if is_unspaced([reference]):
        # There, a space is only what normalizing left of a comma.
        reference, prediction = reference.replace(" ", ""), prediction.replace(" ", "")
    return _errors_and_length(jiwer.process_characters(reference, prediction))


def _errors_and_length(edits: jiwer.WordOutput | jiwer.CharacterOutput) -> list[float]:
    missed = edits.substitutions + edits.deletions
    return [missed + edits.insertions, missed + edits.hits]
