"""How several tries share one error rate, so that the luckiest of them is not approved."""

from collections.abc import Sequence

from evalkit.gate.decision import Criteria, Evidence, decide
from evalkit.gate.verdict import Verdict

# Over k^2, these sum to just under 1.
_FIRST_SHARE = 0.6
# Any less, and the confidence would round to 1.
_LEAST_SHARE = 1e-12


def share_of_sweep(results: Sequence[Evidence], criteria: Criteria, size: int) -> float:
    """Benjamini-Hochberg: k / size, for the largest k at which k of a sweep's results pass."""
    count = len(results)
    while count > 1:
        results = [
            r for r in results if decide(r, criteria, count / size).verdict is Verdict.APPROVED
        ]
        if len(results) == count:
            break
        count = len(results)
    return max(count, 1) / size


def share_of_attempt(number: int, declared: int | None) -> float:
    """For tries that come one after another. `declared` is how many there may be, if known.

    Each verdict can steer the next try by about one bit, so in the long run the share halves.
    """
    if declared:
        return 1 / declared
    return max(_FIRST_SHARE * min(1 / number**2, 0.5 ** (number - 1)), _LEAST_SHARE)
