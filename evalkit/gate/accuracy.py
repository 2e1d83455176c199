"""Judges paired per-sample counts against a budget: the accuracy verdict."""

import math
import unicodedata
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from evalkit.errors import UsageError
from evalkit.gate.budget import Budget, parse_budget
from evalkit.gate.excess import Excess
from evalkit.gate.metrics import CorpusMetric, Metric, find_metric
from evalkit.gate.pieces import Pieces
from evalkit.gate.reasons import join_reasons, obstacle
from evalkit.gate.undecided import Wording, explain_undecided
from evalkit.gate.verdict import Judgement, Verdict

NOT_FINITE = "the variant gave an output that is not finite"
TOO_WIDE = obstacle(
    "budget={} would also pass a model that ignores its input ({})",
    "tighten budget, or use data and a metric on which such a model does worse",
)
BASELINE_FAILS = obstacle(
    "the baseline itself fails this task ({}), so no loss can show",
    "check the model, the metric, and the data's columns and labels",
)
ONE_ANSWER = obstacle(
    "the baseline gives every sample the same answer, so no loss can show",
    "check the model, and what it is given",
)
# A share of the way from guessing to perfect. A baseline shown to fall short of it is at chance.
_CLEAR_LEAD = 0.15
_TOO_SHORT_FOR_BLEU = obstacle(
    "BLEU counts runs of four words, and {:.0%} of the references are shorter",
    "set metric=exact_match, or f1",
)
# BLEU hardly sees what happens to short answers, so no more of the samples may be such.
_MAX_SHORT_SHARE = 0.2
MUCH_LONGER = 3
# The token limit of a decoder that evalkit cannot see, unless it is told. This is Whisper's.
USUAL_TOKEN_LIMIT = 448
# A token holds fewer of the wide characters of Chinese, Japanese and Korean.
_LETTERS_PER_TOKEN, _WIDE_PER_TOKEN = 4.5, 1.5
_WORDS_PER_TOKEN = 1 / 1.2
_IN_RUN = Wording()
_IN_PYTHON = Wording(
    loop_guard="give a lower max_new_tokens, or stop_loops=True if the runtime cannot loop so far",
    fixed_groups="groups=None",
)


def judge(
    baseline: ArrayLike,
    variant: ArrayLike,
    *,
    metric: str = "wer",
    budget: str = "1pp",
    groups: Sequence[Hashable] | None = None,
    confidence: float = 0.95,
    rule: str = "confident",
    stop_loops: bool = False,
    max_new_tokens: int = USUAL_TOKEN_LIMIT,
) -> Judgement:
    """Judge paired per-sample counts (n x k, such as errors and words) against a budget.

    For WER, CER, BLEU and chrF it allows for an output that loops up to `max_new_tokens`, unless
    `stop_loops` says that the variant's runtime has a guard against that, or cannot loop.
    """
    definition = find_metric(metric)
    if rule not in ("confident", "exact"):
        raise UsageError(f"rule={rule} is unknown: choose confident or exact")
    if ":" in metric:
        raise UsageError(f"metric={metric} is not built in: pass its counts as wer or accuracy")
    check_confidence(confidence)
    before = _as_counts(baseline, "baseline", definition)
    after = _as_counts(variant, "variant", definition)
    if before.shape != after.shape:
        raise UsageError(
            f"baseline is {before.shape} and variant is {after.shape}: "
            "give both the same samples, in the same order"
        )
    if groups is not None and len(groups) != len(before):
        raise UsageError(f"{len(groups)} groups for {len(before)} samples: give one per sample")
    return judge_counts(
        before, after, definition, parse_budget(budget, definition), groups, confidence, rule,
        runaway=1.0 if stop_loops else estimate_runaway(before, definition, max_new_tokens),
        wording=_IN_PYTHON,
    )  # fmt: skip


def estimate_runaway(counts: np.ndarray, metric: Metric, token_limit: int, text: str = "") -> float:
    """Return how many times the references' mean length an output of that many tokens is.

    `text` is the references, whose script says how many characters a token holds.
    """
    if token_limit < 1:
        raise UsageError(
            f"max_new_tokens={token_limit} must be 1 or more: give the decoder's limit"
        )
    if metric.length is None:
        return 1.0
    column, in_letters = metric.length.column, metric.length.unit == "letter"
    per_token = _LETTERS_PER_TOKEN if in_letters else _WORDS_PER_TOKEN
    if text and in_letters:
        wide = sum(unicodedata.east_asian_width(letter) == "W" for letter in text) / len(text)
        per_token = 1 / (wide / _WIDE_PER_TOKEN + (1 - wide) / per_token)
    lengths = counts[counts[:, column] > 0, column]
    return max(1.0, token_limit * per_token / float(lengths.mean())) if len(lengths) else 1.0


def check_confidence(confidence: float) -> None:
    if not 0.5 < confidence < 1:
        raise UsageError(f"confidence={confidence} must lie between 0.5 and 1, such as 0.95")


def judge_counts(
    baseline: np.ndarray,
    variant: np.ndarray,
    metric: Metric,
    budget: Budget,
    groups: Sequence[Hashable] | None,
    confidence: float,
    rule: str,
    *,
    planned: int | None = None,
    chance: float = 0.0,
    inputs: Sequence[int] | None = None,
    trivial_score: float | None = None,
    runaway: float = 1.0,
    rejection_confidence: float | None = None,
    pieces: Pieces | None = None,
    visible: np.ndarray | None = None,
    wording: Wording = _IN_RUN,
    repeats: int = 1,
) -> Judgement:
    """Judge paired counts. A run with fewer samples than `planned` can only be rejected.

    `inputs` is as `number_inputs` gives it, and `runaway`, `pieces` and `visible` as `Excess` takes
    them. `trivial_score` is the best rate of a model that ignores its input. `rejection_confidence`
    is a rejection's confidence, if it differs. `repeats` of each input were asked for.
    """
    rejection_confidence = rejection_confidence or confidence
    _check_baseline(baseline, metric)
    if not np.isfinite(variant).all():
        return Judgement(Verdict.REJECTED, NOT_FINITE, metric.score(baseline))
    is_ratio = not isinstance(metric, CorpusMetric)
    if is_ratio and not np.array_equal(baseline[:, 1], variant[:, 1]):
        raise UsageError("the two sides differ in sample sizes: score both on the same references")
    is_stopped = planned is not None and len(baseline) < planned
    # The test that stops a run needs random order, which the pieces of one recording lack.
    pieces = None if is_stopped else pieces

    def excess_among(groups: Sequence[Hashable] | None) -> Excess:
        return Excess(
            baseline, variant, metric, budget.unit, groups, inputs, runaway, pieces, visible
        )

    excess = excess_among(groups)
    loss = excess.budget(excess.observed)
    scores = Judgement(
        Verdict.INCONCLUSIVE, "", metric.score(baseline), metric.score(variant), loss
    )
    if is_stopped:
        seen = f"{len(baseline):,} of {planned:,} samples"
        judgement = _judge_stopped_run(scores, excess, budget, rejection_confidence, rule, seen)
        unsettled = judgement.verdict is Verdict.INCONCLUSIVE
        return replace(judgement, samples_needed=planned if unsettled else None)
    if scores.loss is None:
        raise UsageError(
            f"budget={budget} allows nothing, as the baseline's {metric.title} is 0: "
            f"write {budget.amount:g}pp, which allows 0 -> {budget.amount:g}"
        )

    def judge_bounds(excess: Excess) -> Judgement:
        bounded = _judge_full_run(scores, excess, budget, confidence, rejection_confidence, rule)
        return _clip_bounds(bounded, metric, budget)

    judgement = judge_bounds(excess)
    if judgement.verdict is Verdict.INCONCLUSIVE:
        fixed = None if groups is None else judge_bounds(excess_among(None))
        judgement = explain_undecided(judgement, fixed, excess, budget, confidence, wording)
    if pieces is not None and judgement.verdict is Verdict.APPROVED:
        unseen = 1 - (1 - confidence) ** (1 / excess.samples)
        note = f"a fault that ruins under {unseen:.1%} of recordings may be missing from your data"
        judgement = judgement.with_note(note)
    if inputs and (copies := len(inputs) - repeats * len({*inputs})) > 0:
        note = f"{copies:,} of {len(baseline):,} samples repeat another's input, and prove no more"
        judgement = judgement.with_note(note)
    if judgement.samples_needed and runaway > MUCH_LONGER and excess.fears_runaways:
        note = (
            f"the bound allows for one output that repeats itself to {runaway:.0f} times the usual "
            f"length: for a tighter one, {wording.loop_guard}"
        )
        judgement = judgement.with_note(note)
    judgement = _withhold_if_trivial(judgement, baseline, metric, budget, chance, trivial_score)
    judgement = _withhold_if_lucky(judgement, metric, chance, excess.observations)
    short_share = np.mean(baseline[:, -1] < metric.fewest_words) if metric.fewest_words else 0
    if short_share > _MAX_SHORT_SHARE:
        return withhold(judgement, _TOO_SHORT_FOR_BLEU.format(short_share))
    return judgement


def number_inputs(inputs: Sequence[Hashable | None]) -> list[int] | None:
    """Give equal inputs one number, or return None if all differ. An input of None is unknown."""
    numbers: dict[Hashable, int] = {}
    numbered = [
        numbers.setdefault(object() if key is None else key, len(numbers)) for key in inputs
    ]
    return numbered if len(numbers) < len(numbered) else None


def withhold(judgement: Judgement, reason: str) -> Judgement:
    """Make the judgement INCONCLUSIVE for this reason too, unless it is a rejection."""
    if judgement.verdict is Verdict.REJECTED:
        return judgement
    if judgement.verdict is Verdict.INCONCLUSIVE:
        reason = join_reasons(reason, judgement.reason)
    unsettled = Verdict.INCONCLUSIVE
    return replace(
        judgement, verdict=unsettled, exact_verdict=unsettled, samples_needed=None, reason=reason
    )


def _clip_bounds(judgement: Judgement, metric: Metric, budget: Budget) -> Judgement:
    """Clip the loss's bounds, as no variant scores under 0, or over 100 where that is perfect."""
    if metric.logarithmic or judgement.baseline is None:
        return judgement
    score = judgement.baseline
    least, most = (score - 100, score) if metric.higher_is_better else (-score, math.inf)
    if metric.signed:
        most += 100
    scale = 100 / score if budget.unit == "%" else 1  # a share of nothing was refused before
    low, high = (
        bound and min(max(bound, scale * least), scale * most) + 0.0
        for bound in (judgement.loss_low, judgement.loss_high)
    )
    return replace(judgement, loss_low=low, loss_high=high)


def _withhold_if_lucky(
    judgement: Judgement, metric: Metric, chance: float, samples: int
) -> Judgement:
    """Withhold an approval if the baseline may be above chance by luck alone."""
    if not metric.higher_is_better or judgement.baseline is None:
        return judgement
    rate, luck = judgement.baseline / 100, 1.645 * math.sqrt(chance * (1 - chance) / samples)
    if rate > chance + luck:
        return judgement
    shown = f"{metric.title} {judgement.baseline:.1f}"
    if rate + luck < chance + _CLEAR_LEAD * (1 - chance):
        return withhold(judgement, BASELINE_FAILS.format(shown))
    return withhold(
        judgement,
        obstacle(
            f"{samples:,} samples are too few to show that the baseline ({shown}) beats guessing "
            f"({100 * chance:.1f})",
            "give more",
        ),
    )


def _withhold_if_trivial(
    judgement: Judgement,
    baseline: np.ndarray,
    metric: Metric,
    budget: Budget,
    chance: float,
    trivial_score: float | None,
) -> Judgement:
    """Withhold an approval that a model which ignores its input would get too."""
    rate, sign = metric.rate(baseline), 1 if metric.higher_is_better else -1

    def trivial_reaches(target: float) -> bool:
        return trivial_score is not None and sign * (target - trivial_score) <= 1e-12

    if metric.is_floor(rate, chance) or trivial_reaches(rate):
        shown = f"{metric.title} {judgement.baseline:.1f}"
        if judgement.verdict is Verdict.INCONCLUSIVE:  # more data would not help
            judgement = replace(judgement, reason="")
        return withhold(judgement, BASELINE_FAILS.format(shown))
    worst = budget.worst_rate(rate, metric)
    if judgement.exact_verdict is not Verdict.APPROVED:
        return judgement
    if trivial_score is not None and trivial_reaches(worst):
        shown = f"{metric.title} {metric.score_of(trivial_score):.1f}"
    elif metric.is_floor(worst, chance):
        shown = f"it allows {metric.title} {metric.score_of(max(worst, 0)):.1f}"
    else:
        return judgement
    return withhold(judgement, TOO_WIDE.format(budget, shown))


def _judge_full_run(
    scores: Judgement,
    excess: Excess,
    budget: Budget,
    confidence: float,
    rejection_confidence: float,
    rule: str,
) -> Judgement:
    level = excess.level(budget.amount)
    low, high = excess.lower_level(rejection_confidence), excess.upper_level(confidence)
    exact = Verdict.APPROVED if excess.is_within(level) else Verdict.REJECTED
    bounded = replace(
        scores, loss_low=excess.budget(low), loss_high=excess.budget(high), exact_verdict=exact
    )
    if rule == "exact":
        side = "within" if exact is Verdict.APPROVED else "over"
        reason = f"the loss on this test set is {budget.format_loss(scores.loss)}, {side} {budget}"
        if exact is Verdict.APPROVED and (high is None or high > level):
            reach = (
                "is unknown" if high is None else f"may be {budget.format_loss(bounded.loss_high)}"
            )
            bounded = bounded.with_note(
                f"rule=exact speaks for no other data, where the loss {reach}"
            )
        return replace(bounded, verdict=exact, reason=reason)
    if high is not None and high <= level:
        reason = f"the loss is at most {budget.format_loss(bounded.loss_high)}, within {budget}"
        return replace(bounded, verdict=Verdict.APPROVED, reason=reason)
    if low is not None and low > level:
        reason = f"the loss is at least {budget.format_loss(bounded.loss_low)}, over {budget}"
        return replace(bounded, verdict=Verdict.REJECTED, reason=reason)
    needed = (
        None if excess.lacks_groups(confidence) else excess.samples_to_settle(level, confidence)
    )
    return replace(bounded, samples_needed=needed and max(needed, excess.samples + 1))


def _judge_stopped_run(
    scores: Judgement, excess: Excess, budget: Budget, confidence: float, rule: str, seen: str
) -> Judgement:
    # The stop depended on the data, so only the betting test's bound still holds.
    low = excess.budget(excess.early_lower_level(confidence))
    if rule == "confident" and excess.refutes_early(excess.level(budget.amount), confidence):
        loss = f"at least {budget.format_loss(low)}, over" if low is not None else "over"
        reason = f"the loss is {loss} {budget} (stopped early, after {seen})"
        return replace(scores, verdict=Verdict.REJECTED, reason=reason, loss_low=low)
    reason = f"the run stopped after {seen}, before it could approve"
    return replace(scores, reason=reason, loss_low=low)


def _check_baseline(baseline: np.ndarray, metric: Metric) -> None:
    if not np.isfinite(baseline).all():
        raise UsageError("the baseline's counts are not finite: fix the baseline first")
    if not math.isfinite(metric.rate(baseline)):
        raise UsageError(f"every reference is empty, so {metric.title} has no value: check them")


def _as_counts(counts: ArrayLike, side: str, metric: Metric) -> np.ndarray:
    try:
        array = np.asarray(counts, dtype=np.float64)
    except (TypeError, ValueError):
        raise UsageError(f"{side} must be an n x k table of numbers") from None
    if array.size == 0:
        raise UsageError(f"{side} has no samples")
    if array.ndim != 2 or (array.shape[1] != metric.width if metric.width else array.shape[1] % 3):
        raise UsageError(
            f"{side} is {array.shape}: {metric.title} takes n x {metric.width or '3 per class'} "
            "counts, which docs/tasks.md lists"
        )
    if not metric.signed and (array[np.isfinite(array)] < 0).any():
        raise UsageError(f"{side} has a negative count")
    return array
