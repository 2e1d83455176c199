"""How several tries share one error rate, so that the luckiest of them is not approved."""

from collections.abc import Sequence

from evalkit.gate.decision import Criteria, Evidence, decide
from evalkit.gate.verdict import Verdict

# Over k^2, these sum to just under 1.
_FIRST_SHARE = 0.6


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
    """For tries that come one after another. `declared` is how many there may be, if known."""
    return 1 / declared if declared else _FIRST_SHARE / number**2
