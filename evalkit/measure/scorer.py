"""A job's metric, applied to its task's predictions."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError
from evalkit.gate.accuracy import judge_counts
from evalkit.gate.budget import Budget
from evalkit.gate.gains import describe_implausible_gain
from evalkit.gate.metrics import HARNESS, find_metric, is_users_metric
from evalkit.gate.whole_set import Scores, judge_scores
from evalkit.job import SIDES, Job
from evalkit.measure.references import References
from evalkit.measure.runner import Outcome
from evalkit.scoring.counters import count_pieces, find_counter, guessing_score
from evalkit.scoring.fitness import (
    best_trivial_score,
    describe_weak_form_metric,
    judges_form,
    junk_rate,
)
from evalkit.scoring.times import time_shifts
from evalkit.scoring.users import EvaluateMetric, FunctionMetric
from evalkit.store.entries import BatchEntry, Entry, SampleEntry, Scored, pair_pieces, pieces_of
from evalkit.tasks.task import Prediction, Task

_TRIAL_SAMPLES = 8


class Scorer:
    def __init__(self, job: Job, task: Task, samples: list[Sample]) -> None:
        self._task, self.metric = task, find_metric(job.metric, task.higher_is_better)
        # Drift is measured token by token where a task has both sides' logits, or else by answers.
        self.needs_outputs = self.metric.drift and task.diverge is not None
        self._unlabelled = job.data.reference == "baseline" or (
            self.metric.drift and not self.needs_outputs
        )
        self._samples = {sample.id: sample for sample in samples}
        # By id, what the variant's weights say without its swaps, if the baseline does not show it.
        self.unswapped: dict[str, Prediction] = {}
        self.references = References()
        self._whole: EvaluateMetric | None = None
        self._count: Any = task.score
        self.chance = task.chance
        if job.task.user_code_hash and self.metric.has_classes and not task.chance:
            self.chance = guessing_score(job.metric, [str(sample.reference) for sample in samples])
        if self._unlabelled or self.metric.drift:
            self.chance = 0.0
        if job.metric == "macro_f1" and not task.classes:
            raise EvalkitError("metric=macro_f1 needs class names: set self.classes in the task")
        trial_references = [(s.whole or s).reference for s in samples[:_TRIAL_SAMPLES]]
        if self.metric.whole_set:
            self._whole, self._count = EvaluateMetric(job.metric), lambda *_: []
            if not self._unlabelled:  # a metric that does not fit shows now, and not at the end
                self._perfect_score(trial_references)
        elif self.metric.drift:
            if job.metric == "kl" and not self.needs_outputs:
                raise EvalkitError("metric=kl needs a text's logits: use task=chat or perplexity")
            self._count = lambda reference, value: [float(reference != value), 1]
        elif is_users_metric(job.metric):
            self._count = FunctionMetric(job.metric)
            self.metric = find_metric(job.metric, self._count.higher_is_better, self._count.formula)
            if job.data.answer == "texts" and not self._unlabelled:
                self._count.fit(trial_references)
        elif self._count is None and not job.metric.startswith(HARNESS):
            references = [sample.reference for sample in samples]
            self._count = find_counter(self.metric, references, task.normalize, task.classes)

    def entries(
        self, samples: list[Sample], before: list[Prediction], after: Outcome, extract: Any
    ) -> tuple[list[SampleEntry], BatchEntry]:
        """Return each sample's entry, and the batch's divergence from the baseline's `extract`."""
        entries, total = list(map(self.entry, samples, before, after.predictions)), Counter[str]()
        if not (self._task.diverge and after.finite):
            return entries, {}
        divergence = extract and self._task.diverge(samples, extract, after.timed.output)
        if not divergence:
            if self.needs_outputs:
                raise EvalkitError(
                    f"metric={self.metric.name} needs logits, which a server hides: "
                    "for a GGUF file, give its path as the variant"
                )
            return entries, {}
        for entry, sums in zip(entries, divergence.sums, strict=True):
            total.update(sums)
            if self.needs_outputs:
                size = sums["tokens"]
                amount = sums["kl"] if self.metric.name == "kl" else size - sums["agreeing"]
                entry["baseline"]["counts"], entry["variant"]["counts"] = [0, size], [amount, size]
        return entries, {"divergence": dict(total), "spread": divergence.spread}

    def entry(self, sample: Sample, before: Prediction, after: Prediction) -> SampleEntry:
        transcript = self.references.transcript_of(sample)
        heard = self.references.heard.get(sample.id)
        reference = heard if transcript is None else transcript
        if self._unlabelled:
            reference = before.value
        entry: SampleEntry = {
            "id": sample.id,
            "group": sample.group_or_recording,
            "length": sample.length,
            "input": sample.shown,
            "input_hash": sample.input_key[:16],
            "reference": reference,
            "baseline": self._score_one(reference, before, sample.pieces),
            "variant": self._score_one(reference, after, sample.pieces),
        }
        if "audio" in sample.input:
            entry["audio"] = sample.input["audio"], sample.input.get("start", 0)
        if heard is not None and transcript is None:
            entry["model_labelled"] = True
        elif heard is not None:
            errors, disagreements = self._count(transcript, heard), self._count(heard, before.value)
            entry["reference_check"] = errors[0], disagreements[0]
        if before.times is not None and after.times is not None:
            entry["time_shifts"] = time_shifts(before.times, after.times)
        return entry

    def finish(self, entries: list[SampleEntry]) -> Entry:
        """Score what can be scored only once all the samples are in."""
        reason = self._describe_implausible_gain(entries)
        if self.metric.whole_set:
            return {"scores": self._score_whole_set(entries), "inconclusive_reason": reason}
        may_judge_form = self.metric.judges_form or is_users_metric(self.metric.name)
        if may_judge_form and self._task.decodes and entries:
            references = [entry["reference"] for entry in entries]
            before, after = ([entry[side]["value"] for entry in entries] for side in SIDES)
            if self.metric.judges_form or judges_form(self.metric, self._count, references, before):
                trivial_score = junk_rate(self.metric, self._count, references)
                reason = reason or describe_weak_form_metric(
                    self.metric, trivial_score, before, after
                )
                return {"trivial_score": trivial_score, "inconclusive_reason": reason}
        return {"trivial_score": self._trivial_score(entries), "inconclusive_reason": reason}

    def _describe_implausible_gain(self, entries: list[SampleEntry]) -> str | None:
        entries = [
            entry
            | {
                "baseline": self._score_one(
                    entry["reference"], plain, len(pieces_of(entry["variant"]))
                )
            }
            for entry in entries
            if (plain := self.unswapped.get(entry["id"]))
        ]
        if not entries:
            return None
        metric = self.metric
        budget = Budget(1, "%" if metric.logarithmic or metric.whole_set else "pp")
        if metric.whole_set:
            judgement = judge_scores(Scores(**self._score_whole_set(entries)), budget, metric.title)
        else:
            old, new = (np.array([e[side]["counts"] for e in entries], float) for side in SIDES)
            pieces = pair_pieces(entries)
            judgement = judge_counts(
                old, new, metric, budget, None, 0.95, "confident", pieces=pieces
            )
        return describe_implausible_gain(
            judgement, metric, budget.unit, "its own weights without the swaps"
        )

    def _trivial_score(self, entries: list[SampleEntry]) -> float | None:
        """Return the best score of a model that ignores its input."""
        if self.needs_outputs:
            return None
        if self.metric.logarithmic:
            return self._task.trivial_loss
        answers = self._trivial_answers(entries)
        if (grade := self._task.grade) is None:
            references = [entry["reference"] for entry in entries]
            return best_trivial_score(self.metric, self._count, references, answers)
        # A grader picks the answer out of a text, so it gets a text that gave that answer.
        scored = (entry[side] for entry in entries for side in SIDES)
        texts = {side["value"]: side.get("text", side["value"]) for side in scored}
        return best_trivial_score(
            self.metric,
            lambda name, answer: grade(self._samples[name], texts[answer]),
            [entry["id"] for entry in entries],
            answers,
        )

    def _trivial_answers(self, entries: list[SampleEntry]) -> list[list[Any]]:
        samples = [self._samples[entry["id"]] for entry in entries]
        said = [[entry[side]["value"] for entry in entries] for side in SIDES]
        answers, half = self._task.trivial_answers(samples, *said), len(entries) // 2
        if is_users_metric(self.metric.name) and half:
            # It may give credit for any fluent answer, such as one to another sample.
            answers.append(said[0][half:] + said[0][:half])
        return answers

    def _score_whole_set(self, entries: list[SampleEntry]) -> dict[str, Any]:
        assert self._whole is not None
        references = [entry["reference"] for entry in entries]
        wanted = [self._task.plain(reference) for reference in references]
        said = {
            side: [self._task.plain(entry[side]["value"]) for entry in entries] for side in SIDES
        }
        scores = {str(side): self._whole(wanted, values) for side, values in said.items()}
        scores["perfect"] = perfect = self._perfect_score(references)
        if scores["baseline"] is None or perfect is None:
            raise EvalkitError(f"{self.metric.title} has no finite value for the baseline")
        if "second_value" in entries[0]["variant"] and scores["variant"] is not None:
            values = [self._task.plain(entry["variant"]["second_value"]) for entry in entries]
            second = self._whole(wanted, values)
            if second is None or abs(second - perfect) > abs(scores["variant"] - perfect):
                scores["variant"] = second
        answers = [[*map(self._task.plain, values)] for values in self._trivial_answers(entries)]
        trivial = (s for values in answers if (s := self._whole(wanted, values)) is not None)
        nearest = min(trivial, key=lambda score: abs(score - perfect), default=None)
        return scores | {"trivial_score": nearest}

    def _perfect_score(self, references: list[Any]) -> float | None:
        assert self._whole is not None
        wanted = [self._task.plain(reference) for reference in references]
        return self._whole(wanted, [r[0] if isinstance(r, list) and r else r for r in wanted])

    def _score_one(self, reference: Any, prediction: Prediction, most_pieces: int = 1) -> Scored:
        counts = prediction.counts or self._count(reference, prediction.value)
        entry: Any = {k: v for k, v in asdict(prediction).items() if v is not None or k == "value"}
        if not entry.pop("finite"):
            entry["value"] = None
        if prediction.second_value is not None:
            entry["second_counts"] = _nan_to_none(self._count(reference, prediction.second_value))
        if not (prediction.counts or self._task.score):
            texts = reference, prediction.value
            if pieces := count_pieces(self.metric, self._task.normalize, *texts, most_pieces):
                entry["pieces"] = pieces
        return entry | {"counts": _nan_to_none(counts)}


def _nan_to_none(counts: list[float]) -> list[float | None]:
    return [float(count) if math.isfinite(count) else None for count in counts]
