"""`evalkit compare`."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text

from evalkit.data.parts import label_key
from evalkit.data.predictions import Predicted, read_predictions
from evalkit.errors import EvalkitError, UsageError
from evalkit.files import default_cache_dir
from evalkit.gate.accuracy import check_confidence, judge_counts
from evalkit.gate.budget import parse_budget
from evalkit.gate.metrics import Metric, find_metric, is_users_metric
from evalkit.gate.verdict import EXIT_CODES
from evalkit.report import wording
from evalkit.report.terminal import COLOURS, show, wrap
from evalkit.scoring.counters import find_counter, guessing_score
from evalkit.scoring.normalizers import find_normalizer, is_unspaced

_NORMALIZERS = {"wer": "general", "cer": "general", "f1": "squad"}
_F1_IS_FOR_TEXT = "f1 is the overlap of words: for classes, use --metric macro_f1 or accuracy"
_MOST_CLASSES, _SAMPLES_PER_CLASS = 20, 3


def main(arguments: argparse.Namespace) -> int:
    name, cache = arguments.metric, default_cache_dir()
    found, before = read_predictions(Path(arguments.baseline), name, cache)
    also, after = read_predictions(Path(arguments.variant), name, cache)
    metric = find_metric(found)
    if found != also or is_users_metric(found):
        raise UsageError("give one built-in --metric that both files can be scored by")
    budget = parse_budget(arguments.budget or ("2%" if metric.logarithmic else "1pp"), metric)
    pairs = _pair(before, after)
    by_words = found == "f1" and pairs[0][0].counts is None
    if by_words and not arguments.normalizer:
        _refuse_lost_signs(pairs)
    old, new = _count(pairs, metric, arguments.normalizer)
    chance = sum(a.chance for a, _ in pairs) / len(pairs)
    if found in ("accuracy", "macro_f1") and pairs[0][0].counts is None:
        chance = guessing_score(found, [label_key(a.reference[0]) for a, _ in pairs if a.reference])
    groups = [a.group or b.group for a, b in pairs]
    check_confidence(arguments.confidence)
    judgement = judge_counts(
        np.array(old, dtype=float), np.array(new, dtype=float), metric, budget,
        groups if any(groups) else None, arguments.confidence, arguments.rule, chance=chance,
    )  # fmt: skip
    result: dict[str, Any] = asdict(judgement) | {"metric": found, "samples": len(pairs)}
    result |= {
        "accuracy_verdict": judgement.verdict,
        "loss_unit": budget.unit,
        "budget": budget.amount,
    }
    if found == "wer" and is_unspaced(str(a.reference) for a, _ in pairs[:200]):
        result["notes"] += ("the references have no spaces between words: use --metric cer",)
    if by_words and _has_classes(pairs):
        result["notes"] += (_F1_IS_FOR_TEXT,)
    if arguments.format == "json":
        print(json.dumps(result, indent=1, allow_nan=False))
    else:
        show(_render(result, metric, arguments.confidence))
    return EXIT_CODES[judgement.verdict]


def _pair(
    before: dict[str, Predicted], after: dict[str, Predicted]
) -> list[tuple[Predicted, Predicted]]:
    for own, others, side in ((before, after, "variant"), (after, before, "baseline")):
        if missing := [name for name in own if name not in others]:
            raise EvalkitError(
                f"the {side} lacks {len(missing):,} of the other's ids, such as {missing[0]}: "
                "both must cover the same samples"
            )
    for name, one in before.items():
        other = after[name]
        if _tidy(one.reference) != _tidy(other.reference) or (one.counts is None) != (
            other.counts is None
        ):
            raise EvalkitError(f"the files have different references for {name}: use one test set")
        if one.group and other.group and one.group != other.group:
            raise EvalkitError(f"the files have different groups for {name}: use one test set")
    return [(before[name], after[name]) for name in sorted(before)]


def _tidy(reference: list[Any]) -> list[str]:
    return [" ".join(str(text).split()) for text in reference]


def _has_classes(pairs: list[tuple[Predicted, Predicted]]) -> bool:
    labels = {label_key(text) for a, _ in pairs for text in a.reference[:1]}
    is_word = all(len(label.split()) == 1 for label in labels)
    return is_word and len(labels) <= min(_MOST_CLASSES, len(pairs) / _SAMPLES_PER_CLASS)


def _refuse_lost_signs(pairs: list[tuple[Predicted, Predicted]]) -> None:
    """SQuAD's normalizer drops a minus, which is all that tells some answers apart."""
    texts = {label_key(text) for a, _ in pairs for text in a.reference}
    if any(character.isalpha() for text in texts for character in text):
        return
    texts |= {label_key(side.prediction) for pair in pairs for side in pair}
    for text in sorted(texts):
        if text.startswith("-") and (twins := {text[1:], f"+{text[1:]}"} & texts - {""}):
            raise UsageError(
                f"--metric f1 would take {text[:40]} for {min(twins)[:40]}: for classes, use "
                "--metric macro_f1 or accuracy; for numbers, add --normalizer none"
            )


def _count(pairs: list[tuple[Predicted, Predicted]], metric: Metric, normalizer: str | None) -> Any:
    if pairs[0][0].counts is not None:
        return [[pair[side].counts for pair in pairs] for side in (0, 1)]
    if metric.logarithmic:
        raise UsageError("perplexity needs log-likelihoods: give two lm-eval sample logs")
    columns: list[list[Any]] = [[a.reference for a, _ in pairs]]
    columns += [[pair[side].prediction for pair in pairs] for side in (0, 1)]
    classes: list[str] = []
    if metric.name in ("accuracy", "macro_f1"):
        columns[0] = [next(iter(reference), "") for reference in columns[0]]
        columns = [[label_key(label) for label in column] for column in columns]
        classes = sorted({label for column in columns for label in column})
    normalize = find_normalizer(normalizer or _NORMALIZERS.get(metric.name, "none"))
    count = find_counter(metric.name, columns[0], normalize, classes)
    return [list(map(count, columns[0], column)) for column in columns[1:]]


def _render(result: dict[str, Any], metric: Metric, confidence: float) -> Text:
    score, loss = wording.score_cells(result)
    lines = [Text(f"{result['samples']:,} samples   {metric.title} {score}   loss {loss}"), Text()]
    lines.append(Text(result["verdict"], f"bold {COLOURS[result['verdict']]}"))
    lines += wrap(wording.sentence(result["reason"]), "  ", "")
    for note in result["notes"]:
        lines += wrap(f"! {note}", "  ", "yellow")
    legend = f"{wording.LEGEND.format(100 * confidence)} Speed is not judged."
    return Text("\n").join([*lines, Text(), Text(legend, "dim")])
