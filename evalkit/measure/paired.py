"""The paired pass: both models in memory, taking each batch in turns, one look at a time."""

from evalkit.gate.speed import is_clear
from evalkit.measure.batches import Batch
from evalkit.measure.recorder import Recorder
from evalkit.measure.runner import Outcome
from evalkit.measure.warming import warm_up
from evalkit.store.entries import BatchEntry, Entry
from evalkit.trials.turns import baseline_goes_first, take_turns

_BATCHES_PER_ENTRY = 8
# A judgement reads every sample, so a long run is judged again only once it has grown this much.
_GROWTH = 9 / 8


class PairedPass:
    """Runs two sides, which must both be built, on each batch in turns."""

    def __init__(self, recorder: Recorder, looks: list[list[Batch]]) -> None:
        self._recorder, self._looks, self._timing = recorder, looks, recorder.job.timing
        self._batches = [batch for look in looks for batch in look]

    def run(self) -> None:
        recorder, batches = self._recorder, self._batches
        timed = self._timing.enabled and not recorder.monitor.interpreted
        for side in recorder.monitor.sides:
            if timed:
                warm_up(side, self._looks[0], recorder.report)
            side.take_calls()
        recorder.monitor.check()
        recorder.begin(len(batches), min(self._timing.pairs, len(batches)) if timed else 0, "both")
        judged = 0
        for look in self._looks:
            stored = recorder.stored
            may_end = stored.previous_look is not None or not stored.finite
            if may_end or len(stored.samples) >= _GROWTH * judged:
                if recorder.is_settled() or (may_end and recorder.has_enough()):
                    break
                judged = len(stored.samples)
            if look[0].index not in recorder.stored.batches:
                recorder.commit([self._measure(batch) for batch in look], self._peaks)
        if recorder.is_settled():
            return
        while not (evidence := recorder.stored.evidence()).is_timed(recorder.job.criteria):
            stored = recorder.stored
            wanted = (
                stored.untimed_runaways()
                if not evidence.runaways_timed
                else stored.untimed_first_batches()
            )
            self._retime_batches([batches[index] for index in wanted[:_BATCHES_PER_ENTRY]])
        for busy in recorder.retiming_rounds():
            self._retime_batches([batch for batch in batches if batch.index in busy])

    def _retime_batches(self, batches: list[Batch]) -> None:
        for start in range(0, len(batches), _BATCHES_PER_ENTRY):
            again = batches[start : start + _BATCHES_PER_ENTRY]
            self._recorder.commit([self._retime_batch(batch) for batch in again], self._peaks)

    def _measure(self, batch: Batch) -> Entry:
        recorder = self._recorder
        seen = recorder.seen
        timed = batch.index < seen.setup["timed_batches"]
        if timed and is_clear(seen.fair_seconds(), recorder.job.criteria.min_speedup):
            timed = bool(seen.busy)
        compare = bool(recorder.variant.task.diverge) and batch.index < self._timing.pairs
        needs_baseline = timed or recorder.lacks_baseline(batch, compare)
        return recorder.score(batch, *self._run_sides(batch, needs_baseline, timed), compare)

    def _retime_batch(self, batch: Batch) -> Entry:
        """Time a batch that was only scored, or that was timed on a busy machine."""
        baseline_first = self._recorder.stored.batches[batch.index].get("baseline_first")
        return self._recorder.record_retiming(self._run_sides(batch, True, True, baseline_first)[2])

    def _run_sides(
        self, batch: Batch, needs_baseline: bool, timed: bool, baseline_first: bool | None = None
    ) -> tuple[Outcome | None, Outcome, BatchEntry]:
        recorder, seen = self._recorder, self._recorder.seen
        if baseline_first is None:
            baseline_first = needs_baseline and baseline_goes_first(seen.pair_count)
        in_order = recorder.monitor.sides[:: 1 if baseline_first else -1]
        seconds = recorder.rehearse(in_order, batch) if timed else 0.0
        before, after = take_turns(
            baseline_first,
            lambda: recorder.run_baseline(batch, timed) if needs_baseline else None,
            lambda: recorder.run_variant(batch, timed),
        )
        pairing: BatchEntry = {"baseline_first": baseline_first, "warm_up_seconds": seconds}
        return before, after, recorder.describe(batch, before if timed else None, after, pairing)

    def _peaks(self) -> list[int | None]:
        return [side.peak_bytes(self._batches) for side in self._recorder.monitor.sides]
