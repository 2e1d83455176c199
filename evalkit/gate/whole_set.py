"""The verdict for a metric that has no per-sample counts, and so no bounds."""

import math
from dataclasses import dataclass

from evalkit.errors import UsageError
from evalkit.gate.accuracy import NOT_FINITE, TOO_WIDE
from evalkit.gate.budget import Budget
from evalkit.gate.verdict import Judgement, Verdict

# A baseline this far from perfect, as a share of a trivial model's distance, has nothing to lose.
_TRIVIAL_SHARE = 0.9
_FLOOR = 1  # of 100


@dataclass(frozen=True)
class Scores:
    baseline: float
    variant: float | None
    # The references' score against themselves. It shows which way is better, and the scale.
    perfect: float
    # The best that ignoring the input scores.
    trivial_score: float | None


def judge_scores(scores: Scores | None, budget: Budget, title: str) -> Judgement:
    if scores is None:
        return Judgement(Verdict.INCONCLUSIVE, "the run stopped before its last sample")
    scale = 100 if math.isclose(scores.perfect, 1, rel_tol=1e-6) else 1
    baseline, perfect = scale * scores.baseline, scale * scores.perfect
    if scores.variant is None:
        return Judgement(Verdict.REJECTED, NOT_FINITE, baseline)
    value = scale * scores.variant
    baseline_gap = abs(baseline - perfect)
    loss = abs(value - perfect) - baseline_gap
    in_percent = math.isclose(perfect, 100, rel_tol=1e-6)
    if budget.unit == "pp" and not in_percent:
        raise UsageError(
            f"{title} does not say whether it is in percent, so budget={budget} is ambiguous: "
            "give a share of the baseline's score, such as 2%"
        )
    trivial_score = 0.0 if scores.trivial_score is None else scale * scores.trivial_score
    if baseline_gap >= _TRIVIAL_SHARE * abs(trivial_score - perfect):
        reason = f"the baseline itself fails this task ({title} {baseline:.3g}): no loss can show"
        return Judgement(Verdict.INCONCLUSIVE, reason, baseline, value)
    if budget.unit == "%":
        if baseline == 0:
            raise UsageError(f"the baseline's {title} is 0, so a share of it allows nothing")
        loss *= 100 / abs(baseline)
    verdict = Verdict.APPROVED if loss <= budget.amount + 1e-9 else Verdict.REJECTED
    allowed = budget.amount * (abs(baseline) / 100 if budget.unit == "%" else 1)
    trivial_score = max(trivial_score, _FLOOR) if in_percent else trivial_score
    if verdict is Verdict.APPROVED and baseline_gap + allowed >= abs(trivial_score - perfect):
        reason = TOO_WIDE.format(budget, f"{title} {trivial_score:.3g}")
        return Judgement(Verdict.INCONCLUSIVE, reason, baseline, value, loss)
    side = "within" if verdict is Verdict.APPROVED else "over"
    reason = f"the loss on this test set is {loss:z.2f}{budget.unit}, {side} {budget}"
    return Judgement(verdict, reason, baseline, value, loss, exact_verdict=verdict)
