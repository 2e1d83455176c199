"""Finds out whether a metric can tell a good model from a useless one on this data."""

import contextlib
import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from evalkit.gate.metrics import Metric
from evalkit.gate.reasons import obstacle
from evalkit.scoring.normalizers import is_unspaced

_EXAMINED_TEXTS, _UNSPACED_SHARE = 300, 0.1
# In a script without spaces, a longer "word" is a whole phrase.
_LONGEST_WORD = 6
_COMMONEST = 2
# A metric of form must fail one of these, or nothing shows that it can fail at all.
_JUNK = ("", "]} and and " * 500)
_CANNOT_FAIL = obstacle(
    "the metric ignores the reference, and passes even a blank or a looping text",
    "make it fail those, or no loss can show",
)
_FEW_ANSWERS = obstacle(
    "the metric ignores the reference, and the variant gives only {:,} different answers where "
    "the baseline gives {:,}",
    "read them with --details, and judge their content too",
)


def describe_misfit(metric: Metric, references: Sequence[Any]) -> str | None:
    """Return why the metric says little about these references, if that is so."""
    counts_words = metric.counts_errors and metric.length and metric.length.unit == "word"
    if counts_words and lacks_spaces(references):
        problem = f"the references have no spaces between words, so {metric.title} says little"
        return obstacle(problem, "set metric=cer")
    return None


def lacks_spaces(references: Sequence[Any]) -> bool:
    """Tell whether enough of these are unbroken Chinese, Japanese or Thai to blunt word counts."""
    spread = references[:: max(1, len(references) // _EXAMINED_TEXTS)]
    texts = [str(ref[0] if isinstance(ref, list) and ref else ref) for ref in spread]
    unspaced = [text.split() for text in texts if not text.isascii() and is_unspaced([text])]
    unbroken = sum(len(w) == 1 or sum(map(len, w)) > _LONGEST_WORD * len(w) for w in unspaced)
    return unbroken > _UNSPACED_SHARE * len(texts)


def is_one_answer(answers: Sequence[Any]) -> bool:
    return len(answers) > 1 and all(answer == answers[0] for answer in answers)


def commonest_answers(*columns: Sequence[Any]) -> list[Any]:
    """Return the likeliest answers of a model that says the same to every sample.

    One sample's own answer is no candidate: to know it takes reading that sample.
    """
    tallies = (Counter(json.dumps(value) for value in column) for column in columns)
    texts = (text for tally in tallies for text, uses in tally.most_common(_COMMONEST) if uses > 1)
    return [json.loads(text) for text in dict.fromkeys(texts)]


def judges_form(
    metric: Metric,
    count: Callable[[Any, Any], list[float]],
    references: list[Any],
    answers: list[Any],
) -> bool:
    """Tell whether a metric scores a text alike against any reference, as "is valid JSON" does."""
    rates = (metric.rate(np.array([counts], float)) for counts in map(count, references, answers))
    if float(metric.higher_is_better) not in rates:  # it may give the rest for content
        return False
    others = references[1:] + references[:1]
    if others == references:
        others = [["?"] if isinstance(other, list) else "?" for other in others]
    try:
        # The references are tried as answers too: a baseline that is never right shows nothing.
        return all(
            count(reference, text) == count(other, text)
            for reference, other, answer in zip(references, others, answers, strict=True)
            for text in (answer, reference[0] if isinstance(reference, list) else reference)
        )
    except Exception:  # it reads the reference, then
        return False


def junk_rate(
    metric: Metric, count: Callable[[Any, Any], list[float]], references: list[Any]
) -> float | None:
    """Return what a model scores that writes nothing of use, for a metric of form."""
    rates = []
    for junk in _JUNK:
        with contextlib.suppress(Exception):  # no real answer has made it raise
            rates.append(metric.rate(np.array([count(references[0], junk)], float)))
    return (min if metric.higher_is_better else max)(filter(math.isfinite, rates), default=None)


def describe_weak_form_metric(
    metric: Metric, junk: float | None, before: list[Any], after: list[Any]
) -> str | None:
    """Return why a metric of form proves nothing: junk passes it, or answers lost their variety."""
    if junk == float(metric.higher_is_better):
        return _CANNOT_FAIL
    # Any one well-formed text would pass, so the answers must stay as varied.
    old, new = len({*map(str, before)}), len({*map(str, after)})
    return _FEW_ANSWERS.format(new, old) if 2 * new < old else None


def best_trivial_score(
    metric: Metric,
    count: Callable[[Any, Any], list[float]],
    references: Sequence[Any],
    answers: list[list[Any]],
) -> float | None:
    """Return the best rate among trivial models, each given as its prediction for every sample."""
    cache: dict[str, list[float]] = {}

    def count_once(reference: Any, answer: Any) -> list[float]:
        if (key := repr((reference, answer))) not in cache:
            cache[key] = count(reference, answer)
        return cache[key]

    rates = (metric.rate(np.array([*map(count_once, references, said)], float)) for said in answers)
    return (max if metric.higher_is_better else min)(filter(math.isfinite, rates), default=None)
