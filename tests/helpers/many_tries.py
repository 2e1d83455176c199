"""False approvals when many variants, each with a true loss right at the budget, are tried."""

import numpy as np
from populations import Population

from evalkit.gate.decision import Criteria, Evidence, decide
from evalkit.gate.sharing import share_of_attempt, share_of_sweep
from evalkit.gate.verdict import Verdict

SAMPLES = 872
# A mean within this many standard errors of the budget settles nothing, so the gate is not asked.
_UNSETTLED = 1.5


class Tries:
    def __init__(self, population: Population) -> None:
        self._population, self._rng = population, np.random.default_rng(0)
        budget = f"{population.true_loss:.9f}{population.unit}"
        self._criteria = Criteria(budget, 0, "confident", 0.95, True)
        metric, old, new = population.metric, population.baseline, population.variant
        losses, sizes = metric.losses(old, new), metric.linear(old)[:, 1]
        self._excess = losses - losses.sum() / sizes.sum() * sizes

    def sweep(self, borderline: int, harmless: int = 0) -> dict[str, bool]:
        """Is any borderline row approved: each judged alone, and with the rate shared?"""
        rows = [row for _ in range(borderline) if (row := self._draw())]
        others = [self._evidence(self._rows(), harmless=True) for _ in range(harmless)]
        share = self._share(rows + others, borderline + harmless)
        return {
            name: any(self._verdict(row, allowed) is Verdict.APPROVED for row in rows)
            for name, allowed in (("alone", 1.0), ("shared", share))
        }

    def pick(self, count: int, in_one_sweep: bool) -> dict[str, bool]:
        """`run` shows that many variants, and `approve` is given the one that looks best.

        Those that `run` has not rejected are its rivals. `alone` allows for none of them.
        """
        draws = sorted((self._rows() for _ in range(count)), key=lambda r: self._excess[r].sum())
        rows = [row for draw in draws if (row := self._settled(draw))]
        share = self._share(rows, count) if in_one_sweep else 1.0
        rejected = sum(self._verdict(row, share) is Verdict.REJECTED for row in rows)
        best = self._evidence(draws[0])
        return {
            name: self._verdict(best, share_of_attempt(1, None, rivals)) is Verdict.APPROVED
            for name, rivals in (("alone", 0), ("shared", max(0, count - 1 - rejected)))
        }

    def attempts(self, count: int) -> dict[str, bool]:
        """As `approve` counts them: a rejection uses none up."""
        number, found = 1, {"alone": False, "shared": False}
        for _ in range(count):
            row = self._draw()
            verdict = self._verdict(row, 1.0) if row else Verdict.INCONCLUSIVE
            if verdict is Verdict.APPROVED:
                found["alone"] = True
                if self._verdict(row, share_of_attempt(number, None)) is Verdict.APPROVED:
                    return found | {"shared": True}
            number += verdict is not Verdict.REJECTED
        return found

    def loop(self, count: int, uses_verdicts: bool = False) -> dict[str, bool]:
        """A kernel loop that keeps each edit which looks better, and submits each new best.

        An edit changes the outcome of a tenth of the samples. `alone` climbs and judges on all of
        them. With `uses_verdicts`, it also takes back an edit whose submission looked worse.
        """
        practice = SAMPLES // 4
        parts = {"alone": (slice(None),) * 2, "shared": (slice(practice), slice(practice, None))}
        found = dict.fromkeys(parts, False)
        for name, (seen, judged) in parts.items():
            best, number = self._rows(), 1
            for _ in range(count):
                rows = np.where(self._rng.random(SAMPLES) < 0.1, self._rows(), best)
                old, new = self._excess[best], self._excess[rows]
                if new[seen].sum() >= old[seen].sum():
                    continue
                if not uses_verdicts or new[judged].sum() <= old[judged].sum():
                    best = rows
                share = share_of_attempt(number, None) if name == "shared" else 1.0
                row = self._settled(rows[judged])
                verdict = self._verdict(row, share) if row else Verdict.INCONCLUSIVE
                number += verdict is not Verdict.REJECTED
                if verdict is Verdict.APPROVED:
                    found[name] = True
                    break
        return found

    def _share(self, rows: list[Evidence], size: int) -> float:
        return share_of_sweep([(row, self._criteria) for row in rows], size)

    def _verdict(self, row: Evidence, share: float) -> Verdict:
        return decide(row, self._criteria, share).verdict

    def _rows(self) -> np.ndarray:
        return self._rng.integers(len(self._excess), size=SAMPLES)

    def _draw(self) -> Evidence | None:
        return self._settled(self._rows())

    def _settled(self, rows: np.ndarray) -> Evidence | None:
        excess = self._excess[rows]
        is_settled = abs(excess.mean()) > _UNSETTLED * excess.std() / np.sqrt(len(rows))
        return self._evidence(rows) if is_settled else None

    def _evidence(self, rows: np.ndarray, harmless: bool = False) -> Evidence:
        old = self._population.baseline[rows]
        new = old if harmless else self._population.variant[rows]
        metric, untimed = self._population.metric, np.empty((0, 2))
        return Evidence(metric, old, new, None, len(rows), True, untimed, True)


TRIES = {
    "a sweep of 10": lambda tries: tries.sweep(10),
    "a sweep of 50": lambda tries: tries.sweep(50),
    "a sweep of 5, beside 5 harmless": lambda tries: tries.sweep(5, 5),
    "a sweep of 25, beside 25 harmless": lambda tries: tries.sweep(25, 25),
    "a sweep of 20, then approve": lambda tries: tries.pick(20, in_one_sweep=True),
    "a sweep of 50, then approve": lambda tries: tries.pick(50, in_one_sweep=True),
    "50 single runs, then approve": lambda tries: tries.pick(50, in_one_sweep=False),
    "50 attempts": lambda tries: tries.attempts(50),
    "1,000 attempts": lambda tries: tries.attempts(1000),
    "a climb of 1,000 tries": lambda tries: tries.loop(1000),
    "a climb on the verdicts too": lambda tries: tries.loop(1000, uses_verdicts=True),
}
