"""The four answers."""

from enum import StrEnum


class Verdict(StrEnum):
    APPROVED = "APPROVED"
    REJECTED = "REJECTED"
    INCONCLUSIVE = "INCONCLUSIVE"
    ERROR = "ERROR"


# Of the commands that are gates.
EXIT_CODES = {Verdict.APPROVED: 0, Verdict.ERROR: 1, Verdict.REJECTED: 3, Verdict.INCONCLUSIVE: 4}
WORST_FIRST = (Verdict.ERROR, Verdict.REJECTED, Verdict.INCONCLUSIVE, Verdict.APPROVED)
