"""Does a variant decode as it was scored? Decoding runs other kernels than one long pass does."""

import math
from dataclasses import dataclass, replace

from evalkit.gate.accuracy import Judgement
from evalkit.gate.budget import Budget
from evalkit.gate.verdict import Verdict

# Past this multiple of the scored pass's error, and this much more, it is another computation.
_GROSS_RATIO, _GROSS_ERROR = 4, 0.01


@dataclass(frozen=True)
class Decoded:
    """Summed squares of the distance, in nats, from the baseline's scored loss on each token."""

    tokens: int
    # The baseline's own decoding: its rounding.
    baseline: float
    # The variant's.
    decoded: float
    scored: float


def charge_decoding(
    accuracy: Judgement, check: Decoded | None, budget: Budget, rule: str
) -> Judgement:
    """Half of a mean square is about a KL divergence, which adds to the log of the perplexity."""
    if check is None or accuracy.verdict is Verdict.REJECTED:
        return accuracy
    known, decoded = (check.scored + check.baseline) / check.tokens, check.decoded / check.tokens
    extra = max(0.0, decoded - known) / 2
    scored = accuracy.loss if rule == "exact" else accuracy.loss_high
    charged = (1 + (scored or 0) / 100) * math.exp(min(extra, 700.0))
    if accuracy.verdict is Verdict.APPROVED and charged <= 1 + budget.amount / 100 + 1e-12:
        return accuracy
    apart = f"{decoded**0.5:.2g} nats a token from the baseline, against {known**0.5:.2g}"
    if decoded > _GROSS_RATIO * known + _GROSS_ERROR and extra > math.log1p(budget.amount / 100):
        reason = f"it decodes otherwise than it was scored ({apart}): check its one-token path"
        return replace(accuracy, verdict=Verdict.REJECTED, reason=reason, samples_needed=None)
    if accuracy.verdict is not Verdict.APPROVED:
        return accuracy
    reason = (
        f"its scored pass is within {budget}, but it decodes less exactly ({apart}), which may "
        f"take the loss to {100 * (charged - 1):.2f}%; judge it by task=generate"
    )
    return replace(accuracy, verdict=Verdict.INCONCLUSIVE, reason=reason)
