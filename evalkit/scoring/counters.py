"""For each built-in metric, the function from a reference and a prediction to counts."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from evalkit.scoring.edits import count_character_errors, count_word_errors
from evalkit.scoring.normalizers import (
    is_unspaced,
    match_turkish_case,
    normalize_answer,
    normalize_general,
    normalize_squad,
    split_words,
)

Count = Callable[[Any, Any], list[float]]


def find_counter(
    metric: str, references: Sequence[Any], normalize: Callable[[str], str], classes: list[str]
) -> Count:
    """A reference may be a list of texts, any of which is right."""
    if metric == "macro_f1":
        return functools.partial(_count_classes, {name: i for i, name in enumerate(classes)})
    if metric in ("bleu", "chrf"):
        return _count_ngrams(metric, [str(reference) for reference in references[:200]])
    count = _BY_TEXT[metric]
    if metric == "f1" and normalize is normalize_squad:  # SQuAD's own rule knows only spaces
        count = functools.partial(_count_overlap, split=str.split)
    best = min if metric in ("wer", "cer") else max

    def count_best(reference: Any, prediction: Any) -> list[float]:
        texts = [str(prediction), *_alternatives(reference)]
        if normalize in (normalize_general, normalize_answer):
            texts = match_turkish_case(*texts)
        said, *wanted = map(normalize, texts)
        return best(count(text, said) for text in wanted)

    return count_best


def guessing_score(metric: str, labels: Sequence[str]) -> float:
    """What a classifier scores that never looks at its input."""
    counts = Counter(labels)
    if not counts:
        return 0.0
    return 1 / len(counts) if metric == "macro_f1" else max(counts.values()) / len(labels)


def _alternatives(reference: Any) -> list[str]:
    return [str(text) for text in (reference if isinstance(reference, list) else [reference])] or [
        ""
    ]


def _count_match(reference: str, prediction: str) -> list[float]:
    return [float(reference == prediction), 1]


def _count_overlap(
    reference: str, prediction: str, split: Callable[[str], list[str]] = split_words
) -> list[float]:
    """SQuAD's F1 over words."""
    wanted, given = split(reference), split(prediction)
    if not wanted or not given:
        return [float(wanted == given), 1]
    shared = (Counter(wanted) & Counter(given)).total()
    return [2 * shared / (len(wanted) + len(given)), 1]


def _count_classes(numbers: dict[str, int], reference: str, prediction: str) -> list[float]:
    return [numbers[reference], numbers[prediction]]


def _count_ngrams(metric: str, references: list[str]) -> Count:
    import sacrebleu

    tokenizer = "13a"
    if is_unspaced(references):  # sacrebleu's zh splits Chinese characters alone, and not kana
        is_chinese = is_unspaced(references, ("CJK",))
        tokenizer = "zh" if is_chinese and not _has_kana(references) else "char"
    bleu, chrf = sacrebleu.BLEU(tokenize=tokenizer, force=True), sacrebleu.CHRF()

    def count(reference: Any, prediction: Any) -> list[float]:
        corpus = [str(prediction)], [[text] for text in _alternatives(reference)]
        if metric == "bleu":
            score = bleu.corpus_score(*corpus)
            return [*score.counts, *score.totals, score.sys_len, score.ref_len]
        counts = chrf._extract_corpus_statistics(*corpus)[0]  # its score does not carry them
        return [*counts[2::3], *counts[0::3], *counts[1::3]]

    return count


def _has_kana(texts: list[str]) -> bool:
    """More than the odd Japanese name in a Chinese text."""
    return 10 * len(re.findall("[\u3040-\u30ff]", joined := "".join(texts))) > len(joined)


_BY_TEXT: dict[str, Count] = {
    "wer": count_word_errors,
    "cer": count_character_errors,
    "accuracy": _count_match,
    "exact_match": _count_match,
    "f1": _count_overlap,
}
