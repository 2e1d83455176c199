"""The pass for models that do not fit together: one at a time, in blocks ordered A, B, B, A.

Every block loads its model afresh, so that the luck of one load cannot count for two pairs.
"""

from dataclasses import replace
from typing import Any

import torch

from evalkit.measure.contender import Contender
from evalkit.measure.ledger import Ledger
from evalkit.measure.plan import Batch
from evalkit.measure.side import Outcome


class BlockPass:
    """Each look is one pair of blocks, whose first batches are timed."""

    def __init__(self, ledger: Ledger, looks: list[list[Batch]]) -> None:
        self._ledger, self._looks = ledger, looks
        self._batches = [batch for look in looks for batch in look]
        timing = ledger.job.timing
        # A loop may show in any batch of a decoder, and a second round would cost more loads.
        decodes = any(side.task.decodes for side in ledger.watch.sides)
        each = None if decodes else -(-timing.pairs // len(looks))
        self._timed = {b.index for look in looks for b in look[:each] if timing.enabled}
        self._warm_up_seconds: dict[int, float] = {}
        self._peaks: dict[Contender, int] = {}
        self._begun = False

    def run(self) -> None:
        ledger = self._ledger
        for number, look in enumerate(self._looks):
            if ledger.is_settled():
                return
            if look[0].index not in ledger.stored.batches:
                self._run_pair(number, look)
        for busy in ledger.busy_rounds():
            for number, look in enumerate(self._looks):
                if again := [batch for batch in look if batch.index in busy]:
                    self._run_pair(number, again)

    def _run_pair(self, number: int, look: list[Batch]) -> None:
        ledger, first = self._ledger, number % 2 == 0
        kept = first and ledger.variant.task.diverge is not None
        outcomes: dict[Contender, dict[int, Outcome]] = {}
        for side in ledger.watch.sides[:: 1 if first else -1]:
            outcomes[side] = self._run_block(side, look, kept, needed=not self._begun)
        if not self._begun:
            ledger.begin(len(self._batches), len(self._timed), "one")
            self._begun = True
        old, new = outcomes[ledger.baseline], outcomes[ledger.variant]
        entries = [self._record(b, old.get(b.index), new[b.index], number) for b in look]
        del outcomes, old, new
        ledger.commit(entries, lambda: [self._peaks[side] for side in ledger.watch.sides])

    def _run_block(
        self, side: Contender, look: list[Batch], kept: bool, needed: bool
    ) -> dict[int, Outcome]:
        """With `kept`, the first batch's outputs wait on the host, for the KL divergence."""
        ledger, watch = self._ledger, self._ledger.watch
        is_variant, is_last = side is ledger.variant, look is self._looks[-1]
        wanted = [
            batch
            for batch in look
            if is_variant or batch.index in self._timed or ledger.cache.get(batch.samples) is None
        ]
        if not (wanted or needed or is_last):
            return {}
        outcomes = {}
        try:
            side.build(None, watch.meet)
            timed = set() if watch.interpreted else self._timed
            if timed:
                side.warm_up([batch for batch in look if batch.index in timed])
            side.take_calls()
            for batch in wanted:
                if batch.index in timed:
                    seconds = ledger.rehearse([side], batch)
                    self._warm_up_seconds |= {batch.index: seconds} if is_variant else {}
                run = ledger.run_variant if is_variant else ledger.run_baseline
                outcomes[batch.index] = _stored(
                    run(batch, batch.index in timed), kept and batch is look[0]
                )
            if is_last and not watch.interpreted:
                self._peaks[side] = side.peak_bytes(self._batches)
        finally:
            watch.check()
            side.drop()
        return outcomes

    def _record(self, batch: Batch, before: Outcome | None, after: Outcome, number: int) -> Any:
        ledger, diverge = self._ledger, self._ledger.variant.task.diverge
        entry = ledger.describe(
            batch,
            before if batch.index in self._timed else None,
            after,
            block=number,
            baseline_first=number % 2 == 0,
            warm_up_seconds=self._warm_up_seconds.get(batch.index, 0.0),
        )
        if earlier := ledger.stored.batches.get(batch.index):  # it is only timed again
            return ledger.show({"batches": [earlier | entry]})
        if diverge and before and before.timed.output is not None and after.finite:
            entry["divergence"] = diverge(before.timed.output, after.timed.output)
        return ledger.show({"samples": ledger.score(batch, before, after), "batches": [entry]})


def _stored(outcome: Outcome, keep: bool) -> Outcome:
    output = outcome.timed.output if keep else None
    if isinstance(output, tuple):
        output = tuple(part.cpu() if isinstance(part, torch.Tensor) else part for part in output)
    return replace(outcome, timed=replace(outcome.timed, output=output))
