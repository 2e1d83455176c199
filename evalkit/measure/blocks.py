"""The pass for models that do not fit together: one at a time, in blocks ordered A, B, B, A.

Every block loads its model afresh, so that the luck of one load cannot count for two pairs.
"""

import math
from dataclasses import replace

import torch

from evalkit.measure.batches import Batch
from evalkit.measure.recorder import Recorder
from evalkit.measure.runner import Outcome
from evalkit.measure.side import Side
from evalkit.measure.warming import warm_up
from evalkit.store.entries import BatchEntry, Entry


class BlockPass:
    """Runs each look as one pair of blocks, and times the first batches of each block."""

    def __init__(self, recorder: Recorder, looks: list[list[Batch]]) -> None:
        self._recorder, self._looks = recorder, looks
        self._batches = [batch for look in looks for batch in look]
        timing = recorder.job.timing
        # A loop may show in any batch of a decoder, and a second round would cost more loads.
        decodes = any(side.task.decodes for side in recorder.monitor.sides)
        per_look = None if decodes else math.ceil(timing.pairs / len(looks))
        self._timed = {b.index for look in looks for b in look[:per_look] if timing.enabled}
        self._warm_up_seconds: dict[int, float] = {}
        self._peaks: dict[Side, int | None] = {}
        self._begun = False

    def run(self) -> None:
        recorder = self._recorder
        for number, look in enumerate(self._looks):
            if recorder.is_settled():
                return
            if look[0].index not in recorder.stored.batches:
                self._run_pair(number, look)
        for busy in recorder.retiming_rounds():
            for number, look in enumerate(self._looks):
                if again := [batch for batch in look if batch.index in busy]:
                    self._run_pair(number, again)

    def _run_pair(self, number: int, look: list[Batch]) -> None:
        recorder, baseline_first = self._recorder, number % 2 == 0
        # The first batch's outputs wait on the host, for the KL divergence.
        keep_first = baseline_first and recorder.variant.task.diverge is not None
        outcomes: dict[Side, dict[int, Outcome]] = {}
        for side in recorder.monitor.sides[:: 1 if baseline_first else -1]:
            outcomes[side] = self._run_block(side, look, keep_first, must_build=not self._begun)
        if not self._begun:
            recorder.begin(len(self._batches), len(self._timed), "one")
            self._begun = True
        old, new = outcomes[recorder.baseline], outcomes[recorder.variant]
        entries = [self._record(b, old.get(b.index), new[b.index], number) for b in look]
        del outcomes, old, new
        recorder.commit(
            entries, lambda: [self._peaks[s] for s in recorder.monitor.sides if self._peaks]
        )

    def _run_block(
        self, side: Side, look: list[Batch], keep_first: bool, must_build: bool
    ) -> dict[int, Outcome]:
        """Build a side, run it on the look, and drop it."""
        recorder, monitor = self._recorder, self._recorder.monitor
        is_variant, is_last = side is recorder.variant, look is self._looks[-1]
        wanted = [
            batch
            for batch in look
            if is_variant or batch.index in self._timed or recorder.lacks_baseline(batch, False)
        ]
        if not (wanted or must_build or is_last):
            return {}
        outcomes = {}
        try:
            side.build(None, monitor.watch_classes)
            timed = set() if monitor.interpreted else self._timed
            if timed:
                warm_up(side, [batch for batch in look if batch.index in timed], recorder.report)
            side.take_calls()
            for batch in wanted:
                if batch.index in timed:
                    seconds = recorder.rehearse([side], batch)
                    if is_variant:
                        self._warm_up_seconds[batch.index] = seconds
                run = recorder.run_variant if is_variant else recorder.run_baseline
                outcomes[batch.index] = _move_output_to_cpu_or_drop(
                    run(batch, batch.index in timed),
                    recorder.needs_outputs or (keep_first and batch is look[0]),
                )
            if is_last and not monitor.interpreted:
                self._peaks[side] = side.peak_bytes(self._batches)
        finally:
            monitor.check()
            side.drop()
        return outcomes

    def _record(self, batch: Batch, before: Outcome | None, after: Outcome, number: int) -> Entry:
        recorder = self._recorder
        pairing: BatchEntry = {"block": number, "baseline_first": number % 2 == 0}
        pairing["warm_up_seconds"] = self._warm_up_seconds.get(batch.index, 0.0)
        entry = recorder.describe(
            batch, before if batch.index in self._timed else None, after, pairing
        )
        if batch.index in recorder.stored.batches:
            return recorder.record_retiming(entry)
        compare = all(outcome and outcome.timed.output is not None for outcome in (before, after))
        return recorder.score(batch, before, after, entry, compare)


def _move_output_to_cpu_or_drop(outcome: Outcome, keep: bool) -> Outcome:
    output = outcome.timed.output if keep else None
    if isinstance(output, tuple):
        output = tuple(part.cpu() if isinstance(part, torch.Tensor) else part for part in output)
    return replace(outcome, timed=replace(outcome.timed, output=output))
