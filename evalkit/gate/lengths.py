"""How much more or less a variant writes than the baseline, which a score may not show."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from evalkit.errors import UsageError
from evalkit.gate.reasons import obstacle
from evalkit.gate.speed import estimate_speed
from evalkit.gate.verdict import LENGTH_FIGURES, Judgement, Verdict

# Added to each text's length, so that the ratio has bounds where a side writes nothing.
_TRACE = 1e-3


def parse_length_change(text: str) -> float:
    if not (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*%\s*", text)):
        raise UsageError(f"max_length_change={text} is no percentage: write 25%, or null for any")
    return float(match[1])


def with_length_change(
    judgement: Judgement,
    lengths: Sequence[Sequence[int]],
    inputs: Sequence[int] | None,
    confidence: float,
) -> Judgement:
    """Add the change of the summed lengths. The repeats of an input are one observation."""
    before, after = np.array(lengths, dtype=np.float64).T + _TRACE
    if before.sum() < 1:
        return judgement
    if inputs is not None:
        before, after = (np.bincount(inputs, weights=side) for side in (before, after))
    # It is a ratio of paired sums, as a speedup is.
    ratios = estimate_speed(np.stack([after, before], axis=1), confidence).figures().values()
    changes: Any = (None if ratio is None else 100 * (ratio - 1) for ratio in ratios)
    return replace(judgement, **dict(zip(LENGTH_FIGURES, changes, strict=True)))


def judge_length(judgement: Judgement, limit: str, rule: str) -> Judgement:
    """Reject a variant whose change in length is shown to be over the limit."""
    change, most = judgement.length_change, parse_length_change(limit)
    if change is None or abs(change) <= most or judgement.verdict is Verdict.REJECTED:
        return judgement
    way = "more" if change > 0 else "less"
    nearest = judgement.length_change_low if change > 0 else judgement.length_change_high
    if rule == "exact":
        amount = f"{abs(change):.1f}%"
    elif nearest is not None and math.copysign(1, change) * nearest > most:
        amount = f"at least {abs(nearest):.1f}%"
    else:
        note = f"it wrote {abs(change):.0f}% {way} than the baseline, which may be chance"
        return judgement.with_note(note)
    reason = obstacle(
        f"it writes {amount} {way} than the baseline, over {limit}",
        "read some of its answers with --details, and if they will do, raise max_length_change",
    )
    return replace(judgement, verdict=Verdict.REJECTED, reason=reason, samples_needed=None)
