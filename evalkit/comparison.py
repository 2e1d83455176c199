"""Pairs two files' predictions by id, and judges them."""

import functools
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from evalkit.data.parts import label_key
from evalkit.data.predictions import Predicted, Predictions
from evalkit.data.selection import describe_problems
from evalkit.errors import EvalkitError
from evalkit.gate.accuracy import (
    ONE_ANSWER,
    estimate_runaway,
    judge_counts,
    number_inputs,
    withhold,
)
from evalkit.gate.budget import Budget
from evalkit.gate.metrics import Metric
from evalkit.gate.pieces import Pieces, join_sides
from evalkit.gate.reasons import join_reasons, obstacle
from evalkit.gate.undecided import Wording
from evalkit.gate.units import Units
from evalkit.gate.verdict import WORST_FIRST, Judgement, Verdict
from evalkit.scoring.counters import count_pieces, find_counter, guessing_score
from evalkit.scoring.edits import most_pieces
from evalkit.scoring.fitness import best_trivial_score, commonest_answers, describe_misfit
from evalkit.scoring.mixed_labels import describe_mixed_labels
from evalkit.scoring.normalizers import find_normalizer

Pair = tuple[Predicted, Predicted]

_F1_IS_FOR_TEXT = obstacle(
    "f1 is the overlap of words", "for classes, use --metric macro_f1 or accuracy"
)
_COPIES_REFERENCES = obstacle(
    "the variant's predictions are the references themselves", "check which column was read"
)
_GUARD = "give a lower --max-new-tokens, or --stop-loops if the runtime has a guard or cannot loop"
_ONLY_LOOPS = obstacle(
    "only a repetition loop that these samples may have missed keeps it from passing",
    "add --stop-loops if the variant's runtime has a guard against loops, or cannot loop",
)
_MOST_CLASSES, _SAMPLES_PER_CLASS = 20, 3


def pair_up(before: Predictions, after: Predictions, skip_bad_rows: bool) -> tuple[list[Pair], int]:
    """Return the pairs in the order of their ids, and how many bad rows were left out."""
    problems, bad = before.problems + after.problems, before.bad_ids | after.bad_ids
    names = sorted((before.by_id.keys() | after.by_id.keys()) - bad)
    if problems and not (skip_bad_rows and names):
        raise EvalkitError(describe_problems(problems, "or leave them out with --skip-bad-rows"))
    # A row on which the variant alone failed is its loss, and must not vanish.
    lost = after.bad_ids & before.by_id.keys() - before.bad_ids
    for side, absent in (
        ("variant", sorted(lost) + [name for name in names if name not in after.by_id]),
        ("baseline", [name for name in names if name not in before.by_id]),
    ):
        if absent:
            raise EvalkitError(
                f"the {side} lacks {len(absent):,} of the other's ids, such as {absent[0]}: "
                "both must cover the same samples"
            )
    for name in names:
        old, new = before.by_id[name], after.by_id[name]
        if _normalize_reference(old.reference) != _normalize_reference(new.reference):
            raise EvalkitError(f"the files have different references for {name}: use one test set")
        if old.group and new.group and old.group != new.group:
            raise EvalkitError(f"the files have different groups for {name}: use one test set")
        if old.prompt and new.prompt and old.prompt != new.prompt:
            raise EvalkitError(
                f"the logs have different prompts for {name}: make both with the same shots, "
                "seed and chat template"
            )
    skipped = max(len(before.problems), len(after.problems))
    return [(before.by_id[name], after.by_id[name]) for name in names], skipped


@dataclass(frozen=True)
class Comparison:
    metric: Metric
    budget: Budget
    confidence: float
    rule: str
    normalizer: str | None
    groups: str
    # The most tokens that a looping output can reach. None if the runtime stops loops.
    token_limit: int | None

    def judge(self, pairs: list[Pair]) -> Judgement:
        judgement = self._judge(pairs)
        answered = [pair for pair in pairs if not _only_baseline_is_blank(*pair)]
        if blanks := len(pairs) - len(answered):
            # They may be real, or a run that was cut short. The verdict must hold either way.
            note = f"the baseline has no prediction for {blanks:,} rows, which would count as gains"
            without_blanks = self._judge(answered) if answered else judgement
            if WORST_FIRST.index(without_blanks.verdict) < WORST_FIRST.index(judgement.verdict):
                judgement, note = without_blanks, f"{note}, and so are left out"
            judgement = judgement.with_note(note)
        return judgement

    def _judge(self, pairs: list[Pair]) -> Judgement:
        name, is_logged = self.metric.name, pairs[0][0].counts is not None
        chance = sum(a.chance for a, _ in pairs) / len(pairs)
        if self.metric.has_classes and not is_logged:
            chance = guessing_score(name, [label_key(a.reference[0]) for a, _ in pairs])
        old, new, trivial_score = self._count(pairs)
        groups, pieces = [a.group or b.group for a, b in pairs], self._count_pieces(pairs, old, new)
        wording, sizes = Wording(loop_guard=_GUARD), old
        if pieces:  # a long row is a recording, whose pieces share their luck
            if not any(groups):
                wording = replace(wording, units=Units(group="recording"))
            groups = [
                g or (f"row {n}" if len(pieces[n]) > 1 else None) for n, g in enumerate(groups)
            ]
            sizes = np.concatenate(pieces)[:, 1:]
        groups = groups if self.groups == "sampled" else []
        limit, text = self.token_limit, "".join(str(r) for a, _ in pairs for r in a.reference)
        runaway = 1.0 if limit is None else estimate_runaway(sizes, self.metric, limit, text)
        judge = functools.partial(
            judge_counts, old, new, self.metric, self.budget, groups if any(groups) else None,
            self.confidence, self.rule, chance=chance, trivial_score=trivial_score, wording=wording,
            inputs=number_inputs([a.question for a, _ in pairs]), pieces=pieces,
        )  # fmt: skip
        judgement = judge(runaway=runaway)
        if judgement.samples_needed and judge(runaway=1.0).verdict is Verdict.APPROVED:
            judgement = replace(
                judgement,
                reason=join_reasons(_ONLY_LOOPS, judgement.reason, by=": ", then="; or else "),
            )
        if is_logged:
            return judgement
        if name == "f1" and _has_classes(pairs):
            judgement = withhold(judgement, _F1_IS_FOR_TEXT)
            if judgement.verdict is Verdict.REJECTED:
                judgement = judgement.with_note(_F1_IS_FOR_TEXT)
        if len(pairs) > 1 and len({label_key(a.prediction) for a, _ in pairs}) == 1:
            judgement = withhold(judgement, ONE_ANSWER)
        is_copy = all(b.prediction == b.reference[0] for _, b in pairs if b.reference)
        if is_copy and (judge(runaway=1.0).loss_high or 0) < 0:  # references do not loop
            judgement = withhold(judgement, _COPIES_REFERENCES)
        misfit = describe_misfit(self.metric, [a.reference for a, _ in pairs])
        if self.metric.has_classes:
            labels = [label_key(a.reference[0]) for a, _ in pairs]
            answers = [label_key(a.prediction) for a, _ in pairs]
            misfit = describe_mixed_labels(labels, answers, None)
        return withhold(judgement, misfit) if misfit else judgement

    def _count_pieces(self, pairs: list[Pair], old: np.ndarray, new: np.ndarray) -> Pieces | None:
        """Return the counts piece by piece, if any row is as long as a recording."""
        if not self.metric.counts_errors or pairs[0][0].counts is not None:
            return None
        normalize = find_normalizer(self.normalizer or self.metric.normalizer)

        def split(predicted: Predicted, counts: np.ndarray) -> list[list[float]]:
            texts, most = (predicted.reference, predicted.prediction), most_pieces(counts[1])
            return count_pieces(self.metric, normalize, *texts, most) or [counts.tolist()]

        pieces = [
            join_sides(split(a, before), split(replace(b, reference=a.reference), after))
            for (a, b), before, after in zip(pairs, old, new, strict=True)
        ]
        return pieces if sum(map(len, pieces)) > len(pairs) else None

    def _count(self, pairs: list[Pair]) -> tuple[np.ndarray, np.ndarray, float | None]:
        """Return each side's counts, and the best rate of a model that ignores its input."""
        if pairs[0][0].counts is not None:
            old, new = (np.array([pair[side].counts for pair in pairs], float) for side in (0, 1))
            return old, new, _top_target_share(pairs) if self.metric.higher_is_better else None
        columns: list[list[Any]] = [[a.reference for a, _ in pairs]]
        columns += [[pair[side].prediction for pair in pairs] for side in (0, 1)]
        classes: list[str] = []
        if self.metric.has_classes:
            columns[0] = [reference[0] for reference in columns[0]]
            columns = [[label_key(label) for label in column] for column in columns]
            classes = sorted({label for column in columns for label in column})
        normalize = find_normalizer(self.normalizer or self.metric.normalizer)
        count = find_counter(self.metric, columns[0], normalize, classes)
        old, new = (np.array([*map(count, columns[0], side)], float) for side in columns[1:])
        answers = commonest_answers(*columns[1:], columns[0] if classes else [])
        trivial_models = [[answer] * len(pairs) for answer in answers]
        return old, new, best_trivial_score(self.metric, count, columns[0], trivial_models)


class FilterResult(NamedTuple):
    """A sample log is judged under each of its filters. A table has one result, with no filter."""

    filter: str | None
    samples: int
    judgement: Judgement


def worst_of(results: list[FilterResult]) -> FilterResult:
    def rank(result: FilterResult) -> tuple[int, float]:
        return WORST_FIRST.index(result.judgement.verdict), -(result.judgement.loss or 0)

    return min(results, key=rank)


def _top_target_share(pairs: list[Pair]) -> float | None:
    """Return the commonest target's share of a log, unless the task gives all the same dummy."""
    targets = Counter(str(a.reference[-1]) for a, _ in pairs)
    return max(targets.values()) / len(pairs) if len(targets) > 1 else None


def _only_baseline_is_blank(baseline: Predicted, variant: Predicted) -> bool:
    if baseline.counts is not None or baseline.prediction.strip():
        return False
    return bool(variant.prediction.strip() and "".join(baseline.reference).strip())


def _normalize_reference(reference: list[Any]) -> list[str]:
    return [" ".join(unicodedata.normalize("NFC", str(text)).split()) for text in reference]


def _has_classes(pairs: list[Pair]) -> bool:
    labels = {label_key(text) for a, _ in pairs for text in a.reference[:1]}
    is_word = all(len(label.split()) == 1 for label in labels)
    return is_word and len(labels) <= min(_MOST_CLASSES, len(pairs) / _SAMPLES_PER_CLASS)
