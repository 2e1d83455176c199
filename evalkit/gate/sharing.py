"""Shares one error rate among rows or attempts, so that the luckiest is not approved."""

from collections.abc import Sequence

from evalkit.gate.decision import Criteria, Evidence, decide
from evalkit.gate.verdict import Verdict

# Over k^2, these sum to just under 1.
_FIRST_SHARE = 0.6
# Any less, and the confidence would round to 1.
_LEAST_SHARE = 1e-12


def share_of_sweep(results: Sequence[tuple[Evidence, Criteria]], size: int) -> float:
    """Return each row's share by Holm's procedure: 1 / (size - k), once k rows are approved."""
    while True:
        share = 1 / max(size, 1)
        left = [r for r in results if decide(*r, share).verdict is not Verdict.APPROVED]
        if len(left) == len(results):
            return share
        results, size = left, size - (len(results) - len(left))


def share_of_attempt(number: int, declared: int | None, rivals: int = 0) -> float:
    """Return the share of the numbered attempt. `declared` is how many there may be, if known.

    Each verdict can steer the next attempt by about one bit, so in the long run the share halves.
    The variant may have been picked for its luck among `rivals` others, which each get as much.
    """
    share = 1 / declared if declared else _FIRST_SHARE * min(1 / number**2, 0.5 ** (number - 1))
    return max(share / (1 + rivals), _LEAST_SHARE)
