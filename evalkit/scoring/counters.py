"""For each built-in metric, the function from a reference and a prediction to counts."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from evalkit.gate.metrics import Metric, depth_of
from evalkit.scoring.edits import ALIGNERS, count_errors, split_errors
from evalkit.scoring.json_answers import json_counter
from evalkit.scoring.normalizers import (
    is_unspaced,
    match_turkish_case,
    normalize_answer,
    normalize_general,
    normalize_squad,
    split_words,
)
from evalkit.scoring.tool_calls import find_calls, spell_calls

Count = Callable[[Any, Any], list[float]]


def find_counter(
    metric: Metric, references: Sequence[Any], normalize: Callable[[str], str], classes: list[str]
) -> Count:
    """Return the metric's counter. A reference may be a list of texts, any of which is right."""
    if (name := metric.name) == "macro_f1":
        numbers = {label: number for number, label in enumerate(classes)}
        return lambda reference, prediction: [numbers[reference], numbers[prediction]]
    if count_whole := _BY_VALUE.get(name.partition("@")[0]):
        return functools.partial(count_whole, depth_of(name))
    if name == "valid_json":
        return json_counter(None)
    if name == "tool_calls":
        return _count_tool_calls
    if name in ("bleu", "chrf"):
        return _ngram_counter(name, [str(text) for text in references[:200] if text is not None])
    count = _BY_TEXT[name]
    if name == "f1" and normalize is normalize_squad:  # SQuAD's own rule knows only spaces
        count = functools.partial(_count_squad_f1, split=str.split)

    def count_best(reference: Any, prediction: Any) -> list[float]:
        said, *wanted = _normalize_all(normalize, prediction, reference)
        counts = [count(text, said) for text in wanted]
        # Over the first reference's length, so that two sides' counts can be compared.
        return [min(counts)[0], counts[0][1]] if metric.counts_errors else max(counts)

    return count_best


def count_pieces(
    metric: Metric, normalize: Callable[[str], str], reference: Any, prediction: Any, most: int
) -> list[list[float]] | None:
    """Return the counts of a long recording in at most so many pieces, or None if it has one."""
    if most < 2 or metric.name not in ALIGNERS or len(_alternatives(reference)) > 1:
        return None
    said, wanted = _normalize_all(normalize, prediction, reference)
    pieces = split_errors(ALIGNERS[metric.name](wanted, said), most)
    return pieces if len(pieces) > 1 else None


def _normalize_all(normalize: Callable[[str], str], prediction: Any, reference: Any) -> list[str]:
    texts = [str(prediction), *_alternatives(reference)]
    if normalize in (normalize_general, normalize_answer):
        texts = match_turkish_case(*texts)
    return [*map(normalize, texts)]


def reads_texts(metric: str) -> bool:
    return metric.partition("@")[0] not in _BY_VALUE


def guessing_score(metric: str, labels: Sequence[str]) -> float:
    """Return what a classifier scores that never looks at its input."""
    counts = Counter(labels)
    if not counts:
        return 0.0
    commonest = sum(uses for _, uses in counts.most_common(depth_of(metric) or 1))
    return 1 / len(counts) if metric == "macro_f1" else commonest / len(labels)


def _alternatives(reference: Any) -> list[str]:
    texts = reference if isinstance(reference, list) else [reference]
    return [str(text) for text in texts] or [""]


def _count_match(reference: str, prediction: str) -> list[float]:
    return [float(reference == prediction), 1]


def _count_tool_calls(reference: Any, prediction: Any) -> list[float]:
    made = spell_calls(find_calls(str(prediction)))
    return [float(made in (spell_calls(find_calls(t)) for t in _alternatives(reference))), 1]


def _count_squad_f1(
    reference: str, prediction: str, split: Callable[[str], list[str]] = split_words
) -> list[float]:
    wanted, given = split(reference), split(prediction)
    if not wanted or not given:
        return [float(wanted == given), 1]
    shared = (Counter(wanted) & Counter(given)).total()
    return [2 * shared / (len(wanted) + len(given)), 1]


def _count_top(depth: int, reference: Any, ranked: list[str]) -> list[float]:
    """Count a top-k hit. With no labels, the reference is the first of the baseline's ranking."""
    return [float(_alternatives(reference)[0] in ranked[:depth]), 1]


def _count_recall(depth: int, relevant: Any, ranked: list[str]) -> list[float]:
    return [len({*relevant} & {*ranked[:depth]}) / len(relevant), 1]


def _count_ndcg(depth: int, relevant: Any, ranked: list[str]) -> list[float]:
    """Return nDCG as trec_eval computes it: a document's gain is its grade."""

    def discounted(gains: list[int]) -> float:
        return sum(gain / math.log2(place) for place, gain in enumerate(gains[:depth], 2))

    grades = relevant if isinstance(relevant, dict) else dict.fromkeys(relevant, 1)
    best = discounted(sorted(grades.values(), reverse=True))
    return [discounted([grades.get(name, 0) for name in ranked]) / best, 1]


def _ngram_counter(metric: str, references: list[str]) -> Count:
    import sacrebleu

    bleu, chrf = functools.cache(sacrebleu.BLEU), sacrebleu.CHRF()
    shared_tokenizer = references and _choose_tokenizer(references)

    def count(reference: Any, prediction: Any) -> list[float]:
        corpus = [str(prediction)], [[text] for text in _alternatives(reference)]
        if metric == "bleu":
            # With no labels, the baseline's outputs are known only one by one.
            tokenizer = shared_tokenizer or _choose_tokenizer([str(reference)])
            score = bleu(tokenize=tokenizer, force=True).corpus_score(*corpus)
            return [*score.counts, *score.totals, score.sys_len, score.ref_len]
        counts = chrf._extract_corpus_statistics(*corpus)[0]  # its score does not carry them
        return [*counts[2::3], *counts[0::3], *counts[1::3]]

    return count


def _choose_tokenizer(texts: list[str]) -> str:
    """Name sacrebleu's tokenizer for the texts. Its zh splits Chinese characters, but not kana."""
    if not is_unspaced(texts):
        return "13a"
    return "zh" if is_unspaced(texts, ("CJK",)) and not _has_kana(texts) else "char"


def _has_kana(texts: list[str]) -> bool:
    """Tell whether the texts hold more kana than the odd Japanese name in Chinese would."""
    return 10 * len(re.findall("[\u3040-\u30ff]", joined := "".join(texts))) > len(joined)


_BY_VALUE: dict[str, Callable[[int, Any, Any], list[float]]] = {
    "top5": _count_top,
    "ndcg": _count_ndcg,
    "recall": _count_recall,
    "overlap": _count_recall,
    "spearman": lambda _, wanted, given: [wanted, given],
    "entity_f1": lambda _, wanted, given: [len({*wanted} & {*given}), len(given), len(wanted)],
}
_BY_TEXT: dict[str, Count] = {
    **{name: functools.partial(count_errors, align) for name, align in ALIGNERS.items()},
    "accuracy": _count_match,
    "exact_match": _count_match,
    "f1": _count_squad_f1,
}
