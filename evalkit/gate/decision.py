"""The verdict on a whole measurement: accuracy and speed together."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from evalkit.gate.accuracy import MUCH_LONGER, NOT_FINITE, judge_counts, withhold
from evalkit.gate.budget import Budget, parse_budget, unit_of
from evalkit.gate.excess import Excess, samples_to_prove
from evalkit.gate.gains import describe_implausible_gain
from evalkit.gate.lengths import judge_length, with_length_change
from evalkit.gate.metrics import Metric
from evalkit.gate.pieces import Pieces
from evalkit.gate.reasons import join_reasons, obstacle
from evalkit.gate.shapes import ShapeReport, describe_cliff
from evalkit.gate.sizes import judge_size
from evalkit.gate.speed import estimate_speed, is_clear, judge_timings
from evalkit.gate.stand_ins import StandIn
from evalkit.gate.undecided import Wording
from evalkit.gate.units import Units
from evalkit.gate.verdict import Judgement, Verdict
from evalkit.gate.whole_set import Scores, judge_scores

# Raise it with any change that could give stored counts and timings another verdict.
METHOD_VERSION = 8
# A run may approve after these shares of its plan, each for this much of the error rate.
_EARLY_LOOKS, _LOOK_SHARE = (1 / 16, 1 / 8, 1 / 4, 1 / 2), 0.075
_FEWEST_WINDOWS = 32
# A suite's mean takes this many times the samples that could prove its budget of an exact variant.
_MEAN_ROOM = 10
_PASSES_ALONE = "alone it would pass, but each variant tried makes the test stricter"


@dataclass(frozen=True)
class Suite:
    """It describes the suite that a job is one check of."""

    name: str
    checks: tuple[str, ...]
    check: str
    # The check that is timed.
    speed: str
    # The least mean recovery, in percent.
    recovery: float | None = None
    # The same for all the checks of one variant.
    run: str = ""

    @property
    def mean_samples(self) -> int | None:
        """Return how many of a check's first samples the mean takes. No verdict may pick that."""
        if self.recovery is None:
            return None
        return _MEAN_ROOM * int(samples_to_prove(1 - self.recovery / 100, 0.95))


@dataclass(frozen=True)
class Criteria:
    budget: str
    min_speedup: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    rule: Literal["confident", "exact"]
    confidence: Annotated[float, Field(gt=0.5, lt=1)]
    # It may stop early to reject. With "both", it may also stop early to approve.
    early_stop: Literal["both"] | bool
    max_memory: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    # Do the data's speakers or documents stand for others, or are they all that matter?
    groups: Literal["sampled", "fixed"] = "sampled"
    # How many attempts of `approve` share the error rate evenly.
    attempts: Annotated[int, Field(gt=0)] | None = None
    suite: Suite | None = None
    # Such as `100MB`, for the weights as they would ship.
    max_size: str | None = None
    # How much more or less than the baseline the variant may write.
    max_length_change: str | None = "10%"

    @property
    def rejection_confidence(self) -> float:
        """Return a rejection's confidence. Any check rejects its suite, so they share a rate."""
        verdicts = len(self.suite.checks) + (self.suite.recovery is not None) if self.suite else 1
        return self.with_error_share(1 / verdicts).confidence

    def with_budget(self, budget: str | None) -> "Criteria":
        """Return a copy with this budget, which in a suite reaches only checks of its unit."""
        if not budget or (self.suite and unit_of(budget) != unit_of(self.budget)):
            return self
        return replace(self, budget=budget)

    def with_error_share(self, share: float) -> "Criteria":
        """Return a copy that may spend only that share of the error rate."""
        if share == 1:
            return self
        return replace(self, confidence=round(1 - (1 - self.confidence) * share, 14))


@dataclass(frozen=True)
class Evidence:
    metric: Metric
    baseline: np.ndarray
    variant: np.ndarray
    groups: Sequence[Hashable] | None
    planned: int
    finite: bool
    pairs: np.ndarray
    # All the batches that were to be timed have been.
    timing_complete: bool
    # Why there is no speed figure, if there is none by design.
    untimed_because: str | None = None
    # Interpreted or simulated code says nothing of the real kernel's speed.
    interpreted: bool = False
    chance: float = 0.0
    scores: Scores | None = None
    peak_bytes: Sequence[int | None] | None = None
    # The samples' inputs by number, if any repeat.
    inputs: Sequence[int] | None = None
    # The baseline scores what the variant's weights do, so the variant has nothing new to know.
    same_weights: bool = False
    # Why the counts cannot carry an approval, if the outputs behind them show that.
    inconclusive_reason: str | None = None
    # The best rate of a model that ignores its input.
    trivial_score: float | None = None
    # How many times the usual length an output could reach.
    runaway: float = 1.0
    # How many timed batches other work got in the way of, if they are enough to matter.
    busy: int = 0
    # The number of samples before its last look, if that look was made ready to approve.
    previous_look: int | None = None
    simulated: bool = False
    # It has no speed only because a checkpoint was unpacked to floats.
    only_unpacked: bool = False
    # In retrieval: the variant's counts in a second index, where it must pass as well.
    second_index: Sequence[Sequence[float | None]] | None = None
    # What the shape probe found, and whether it has yet to run. Format 2 has neither.
    shapes: ShapeReport | None = None
    awaits_probe: bool = False
    # The counts piece by piece, if any sample is a long recording.
    pieces: Pieces | None = None
    # It is set if a model wrote any of the references.
    stand_in: StandIn | None = None
    units: Units = field(default_factory=Units)
    # The variant's bytes as it would ship, if they are known.
    size: int | None = None
    # For each sample, the characters that the baseline and the variant wrote.
    lengths: Sequence[Sequence[int]] | None = None
    # How many times each prompt was sampled.
    repeats: int = 1
    # No batch in which an output ran away is still waiting to be timed.
    runaways_timed: bool = False
    # The variant's mean seconds on all of its batches, over those on the timed ones.
    slowdown: float = 1.0

    def is_timed(self, criteria: Criteria) -> bool:
        """Say whether the one speed test may be made."""
        may_end = self.runaways_timed and not self.busy
        if self.timing_complete or not may_end:
            return self.timing_complete
        return is_clear(self.pairs, criteria.min_speedup, self.slowdown)

    def visible_shares(self, unit: str) -> np.ndarray | None:
        """Return the share of each sample's loss that its counts show, if not all of it."""
        return self.stand_in.visible_shares(len(self.baseline), unit) if self.stand_in else None


def decide(evidence: Evidence, criteria: Criteria, share: float = 1.0) -> Judgement:
    """Judge accuracy, speed and memory. An approval may spend `share` of the error rate."""
    accuracy = _judge_shapes(_judge_with_lengths(evidence, criteria), evidence)
    speed = estimate_speed(evidence.pairs, criteria.confidence)
    costs = [_judge_speed(evidence, criteria)]
    if criteria.max_memory is not None:
        costs.append(_judge_memory(evidence.peak_bytes, criteria.max_memory))
    if criteria.max_size is not None:
        costs.append(judge_size(evidence.size, criteria.max_size))
    verdict, reason = _combine_verdicts(accuracy, costs)
    if share < 1 and verdict is not Verdict.REJECTED:
        shared = decide(evidence, criteria.with_error_share(share))
        if verdict is shared.verdict:
            return shared
        return replace(shared, notes=[_PASSES_ALONE, *shared.notes])
    peaks = evidence.peak_bytes
    memory = peaks[1] / peaks[0] if peaks and peaks[0] and peaks[1] else None
    judgement = replace(accuracy, **speed.figures(), memory=memory, confidence=criteria.confidence)
    judgement = replace(judgement, size=evidence.size, accuracy_verdict=accuracy.verdict)
    return replace(judgement, verdict=verdict, reason=reason)


def _judge_with_lengths(evidence: Evidence, criteria: Criteria) -> Judgement:
    accuracy = _judge_accuracy(evidence, criteria)
    if not (evidence.lengths and evidence.finite):
        return accuracy
    confidence, limit = criteria.rejection_confidence, criteria.max_length_change
    measured = with_length_change(accuracy, evidence.lengths, evidence.inputs, confidence)
    # Like an approval, it is tested once, when the samples are in.
    is_due = len(evidence.baseline) >= evidence.planned or accuracy.verdict is Verdict.APPROVED
    return judge_length(measured, limit, criteria.rule) if limit and is_due else measured


def _judge_shapes(accuracy: Judgement, evidence: Evidence) -> Judgement:
    if accuracy.verdict is Verdict.APPROVED and evidence.awaits_probe:
        return withhold(accuracy, "the run stopped before its shapes were probed")
    if not (evidence.shapes and "cliff" in evidence.shapes):
        return accuracy
    cliff = describe_cliff(evidence.shapes["cliff"])
    if accuracy.verdict is Verdict.REJECTED:
        return replace(accuracy, reason=f"{accuracy.reason}, and {cliff}")
    return replace(accuracy, verdict=Verdict.REJECTED, reason=cliff, samples_needed=None)


def _combine_verdicts(accuracy: Judgement, costs: list[tuple[Verdict, str]]) -> tuple[Verdict, str]:
    if accuracy.verdict is Verdict.REJECTED:
        return Verdict.REJECTED, accuracy.reason
    for verdict, reason in costs:
        if verdict is Verdict.REJECTED:
            is_accurate = accuracy.verdict is Verdict.APPROVED
            return verdict, f"accurate enough, but {reason}" if is_accurate else reason
    undecided = [reason for verdict, reason in costs if verdict is Verdict.INCONCLUSIVE]
    if accuracy.verdict is Verdict.INCONCLUSIVE:
        return Verdict.INCONCLUSIVE, join_reasons(accuracy.reason, *undecided)
    if undecided:
        reason = join_reasons(accuracy.reason, join_reasons(*undecided), by=", but ")
        return Verdict.INCONCLUSIVE, reason
    *others, last = accuracy.reason, *(reason for _, reason in costs)
    return Verdict.APPROVED, f"{', '.join(others)}, and {last}"


def early_looks(planned: int, metric: Metric, criteria: Criteria) -> list[int]:
    """Return the sample counts, fixed before a run starts, past which it may approve early."""
    if criteria.early_stop != "both" or criteria.rule == "exact" or metric.whole_set:
        return []
    rate = parse_budget(criteria.budget, metric).rate
    least = _FEWEST_WINDOWS if metric.logarithmic else samples_to_prove(rate, criteria.confidence)
    if criteria.suite and not metric.drift:
        least = max(least, criteria.suite.mean_samples or 0)
    return [size for share in _EARLY_LOOKS if (size := math.ceil(share * planned)) >= least]


def has_enough(evidence: Evidence, criteria: Criteria, share: float = 1.0) -> bool:
    """Tell whether all samples and timings are in, or all that an early approval needs."""
    if not evidence.is_timed(criteria):
        return False
    if len(evidence.baseline) >= evidence.planned:
        return True
    if evidence.previous_look is None or (criteria.max_memory and evidence.peak_bytes is None):
        return False
    return _judge_accuracy(evidence, criteria.with_error_share(share)).verdict is Verdict.APPROVED


def is_settled(evidence: Evidence, criteria: Criteria, share: float = 1.0) -> bool:
    """Tell whether enough is measured, or it is shown to fail. `share` is as in `decide`."""
    if not evidence.finite:
        return True
    if has_enough(evidence, criteria, share):
        if evidence.awaits_probe:
            return False
        if not (evidence.busy and criteria.min_speedup > 0):
            return True
        return decide(evidence, criteria).verdict is Verdict.REJECTED
    if not criteria.early_stop or criteria.rule == "exact":
        return False
    if np.isnan(evidence.metric.rate(evidence.baseline)):  # only empty references so far
        return False
    judgement = decide(evidence, criteria)
    is_scored = len(evidence.baseline) >= evidence.planned
    if is_scored and judgement.accuracy_verdict is not Verdict.APPROVED:
        return True  # only timing is left, and that cannot save it
    return judgement.verdict is Verdict.REJECTED


def running_figures(evidence: Evidence, criteria: Criteria) -> dict[str, Any]:
    """Return point values for a progress bar. They decide nothing."""
    unit = parse_budget(criteria.budget, evidence.metric).unit
    excess = Excess(evidence.baseline, evidence.variant, evidence.metric, unit)
    speed = estimate_speed(evidence.pairs, criteria.confidence)
    return {"loss": excess.budget(excess.observed), "unit": unit, "speedup": speed.speedup}


def _judge_accuracy(evidence: Evidence, criteria: Criteria) -> Judgement:
    first = _judge_variant(evidence, criteria)
    if not evidence.second_index or first.verdict is Verdict.REJECTED:
        return first
    counts = np.array(evidence.second_index, dtype=np.float64)
    second = _judge_variant(replace(evidence, variant=counts), criteria)
    if second.verdict in (Verdict.APPROVED, first.verdict):
        return first
    return replace(second, reason=f"with the other index, {second.reason}")


def _judge_variant(evidence: Evidence, criteria: Criteria) -> Judgement:
    budget = parse_budget(criteria.budget, evidence.metric)
    if evidence.metric.whole_set:
        if not evidence.finite:
            return Judgement(Verdict.REJECTED, NOT_FINITE)
        judgement = judge_scores(evidence.scores, budget, evidence.metric.title)
        return _withhold_if_suspect(judgement, evidence, budget) if evidence.scores else judgement
    judge = functools.partial(
        judge_counts,
        evidence.baseline,
        evidence.variant,
        evidence.metric,
        budget,
        evidence.groups if criteria.groups == "sampled" else None,
        rule=criteria.rule,
        chance=evidence.chance,
        inputs=evidence.inputs,
        trivial_score=evidence.trivial_score,
        runaway=evidence.runaway,
        rejection_confidence=criteria.rejection_confidence,
        pieces=evidence.pieces,
        visible=evidence.visible_shares(budget.unit),
        wording=Wording(evidence.units),
        repeats=evidence.repeats,
    )
    seen, looks = len(evidence.baseline), early_looks(evidence.planned, evidence.metric, criteria)
    final_confidence = criteria.with_error_share(1 - _LOOK_SHARE * len(looks)).confidence
    judgement = judge(confidence=final_confidence, planned=evidence.planned)
    if not evidence.finite:
        return Judgement(Verdict.REJECTED, NOT_FINITE, baseline=judgement.baseline)
    if seen >= evidence.planned:
        return _withhold_if_suspect(judgement, evidence, budget)
    if judgement.loss is None or not _may_approve_early(evidence, looks):
        return judgement
    early = judge(confidence=criteria.with_error_share(_LOOK_SHARE).confidence)
    if _withhold_if_suspect(early, evidence, budget).verdict is not Verdict.APPROVED:
        return judgement
    stop = f"stopped early, after {seen:,} of {evidence.planned:,} samples"
    return replace(early, reason=f"{early.reason} ({stop})")


def _may_approve_early(evidence: Evidence, looks: list[int]) -> bool:
    """Tell whether a look is due, and no unseen loop could cost far more than its own sample."""
    previous, seen = evidence.previous_look, len(evidence.baseline)
    if previous is None or not any(previous < size <= seen for size in looks):
        return False
    counts = evidence.baseline, evidence.variant, evidence.metric
    is_costly = Excess(*counts, "pp", runaway=evidence.runaway).fears_runaways
    return not (is_costly and evidence.runaway > MUCH_LONGER)


def _withhold_if_suspect(judgement: Judgement, evidence: Evidence, budget: Budget) -> Judgement:
    gain = describe_implausible_gain(judgement, evidence.metric, budget.unit, "the baseline")
    reason = join_reasons(
        evidence.inconclusive_reason,
        gain if evidence.same_weights else None,
        evidence.stand_in.describe_distrust(evidence.baseline) if evidence.stand_in else None,
    )
    return withhold(judgement, reason) if reason else judgement


def _judge_speed(evidence: Evidence, criteria: Criteria) -> tuple[Verdict, str]:
    if evidence.only_unpacked:
        reason = "the checkpoint was unpacked to floats, so it has no speed"
        if criteria.min_speedup > 0:
            return Verdict.INCONCLUSIVE, obstacle(
                reason, "set min_speedup=0, or use variant=server"
            )
        return Verdict.APPROVED, reason
    if evidence.simulated:
        return Verdict.INCONCLUSIVE, "the format was simulated in floats, so it has no speed"
    if evidence.interpreted:
        return Verdict.INCONCLUSIVE, obstacle(
            "the kernel was interpreted, so it has no speed", "use a GPU"
        )
    if criteria.min_speedup > 0:
        if evidence.untimed_because:
            return Verdict.INCONCLUSIVE, evidence.untimed_because
        if not evidence.is_timed(criteria):
            return Verdict.INCONCLUSIVE, "not all of its batches have been timed"
    return judge_timings(evidence.pairs, evidence.busy, criteria.min_speedup, criteria.confidence)


def _judge_memory(peaks: Sequence[int | None] | None, limit: float) -> tuple[Verdict, str]:
    if peaks is None:
        return Verdict.INCONCLUSIVE, "its memory has not been measured yet"
    if peaks[0] is None or peaks[1] is None:
        reason = obstacle("evalkit cannot see that runtime's memory", "leave out max_memory")
        return Verdict.INCONCLUSIVE, reason
    share = peaks[1] / peaks[0]
    verdict, side = (Verdict.APPROVED, "within") if share <= limit else (Verdict.REJECTED, "over")
    return verdict, f"its peak memory is {share:.3g} of the baseline's, {side} {limit:g}"
