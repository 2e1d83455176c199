"""Runs a task on one runtime, a batch at a time, under the clock."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError
from evalkit.measure.inputs import copy_to_device
from evalkit.measure.memory import working_bytes
from evalkit.runtimes.runtime import Runtime
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.swaps.loops import LoopCriterion, LoopGuard
from evalkit.tasks.causal import CausalTask
from evalkit.tasks.task import Inputs, Prediction, Task, perturb
from evalkit.trials.clock import Clock, Timed
from evalkit_kernels.int8_cpu import keeping_backends

Call = Callable[[Runtime, Inputs], Any]
# How often a timed batch is run, until no request of it needs a second try.
_CLEAN_TRIES = 4


@dataclass(frozen=True)
class Outcome:
    predictions: list[Prediction]
    finite: bool
    # Its output is always the scored call's, even where another was timed in its place.
    timed: Timed
    work: float
    # In decoding: the seconds to the first token, and the number of steps.
    steps: tuple[float, int] | None = None


@dataclass(frozen=True)
class Runner:
    task: Task
    runtime: Runtime
    clock: Clock
    # Tells the parent that a call has ended, which restarts the timeout.
    heartbeat: Callable[[], None]
    is_remote: bool = False
    # Is the score taken one token at a time, through the key-value cache?
    through_cache: bool = False
    # And from a short prompt, since that is where this model loses most?
    short_prompt: bool = False
    guard: LoopGuard | None = None
    # The task's index as this runtime builds it, once that is done.
    indexes: list[Any] = field(default_factory=list)
    # Each gives an index to search. None stands for this runtime's.
    searched: tuple[Callable[[], Any] | None, ...] = (None,)

    def run(self, samples: list[Sample], batch: Inputs, timed: bool = False) -> Outcome:
        """Run the task on a batch. With `timed`, also make the timed call if that is separate."""
        return self._run_cleanly(functools.partial(self._run, samples, batch, timed), timed)

    def run_quickly(self, samples: list[Sample], batch: Inputs) -> Outcome:
        """Run the task on a batch whose time does not count, by any shortcuts of the runtime's."""
        self.runtime.takes_shortcuts = True
        try:
            return self.run(samples, batch)
        finally:
            self.runtime.takes_shortcuts = False

    def time_workload(self, batch: Inputs, predictions: list[Prediction]) -> Outcome:
        """Make only the task's timed call, for a batch whose predictions are known."""

        def run() -> Outcome:
            timing, finite, steps = self._time_with_logits(self._decode, batch, True)
            work = timing.output.shape[:2].numel()
            return Outcome(predictions, finite, replace(timing, output=None), work, steps)

        return self._run_cleanly(run, True)

    def _run_cleanly(self, run: Callable[[], Outcome], timed: bool) -> Outcome:
        for _ in range(_CLEAN_TRIES):
            self.runtime.take_retries()
            outcome = run()
            if not (timed and self.runtime.take_retries()):
                return outcome
        raise EvalkitError(
            f"{self.runtime.name} keeps failing requests, so it cannot be timed: lower batch_size, "
            "or set timing.enabled=false"
        )

    def _run(self, samples: list[Sample], batch: Inputs, timed: bool) -> Outcome:
        workload, separate = self.task.workload, None
        scores_apart = self.through_cache or (self.runtime.scores_apart and not self.task.decodes)
        if timed and (workload or scores_apart):
            call = self._decode if workload else self._ask_for_the_clock
            separate = self._time_with_logits(call, batch, workload is not None)
        with contextlib.ExitStack() as stack:
            calls = stack.enter_context(self.guard.recording()) if self.guard else []
            scored, finite, steps = self._score(batch)
        predictions = _with_loop_stats(self._read(samples, batch, scored.output), calls)
        if self.task.decodes and self.runtime.module is None:  # only the limit ends its loops
            decoding = self.task.describe()["decoding"]
            limit = decoding.get("max_new_tokens") or decoding["max_length"]
            predictions = [
                replace(prediction, longest=limit * sample.pieces)
                for sample, prediction in zip(samples, predictions, strict=True)
            ]
        finite = finite and all(p.finite for p in predictions)
        work = self.task.work(samples, predictions)
        if separate is None:
            return Outcome(predictions, finite, scored, work, steps)
        timing, is_finite, steps = separate
        work = timing.output.shape[:2].numel() if workload else work
        timing = replace(timing, output=scored.output)
        return Outcome(predictions, finite and is_finite, timing, work, steps)

    def _read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        outputs = (self.task.search(index, output) for index in self.searched_indexes())
        predictions, *others = (self.task.read(samples, batch, result) for result in outputs)
        if not others:
            return predictions
        return [
            replace(first, second_value=second.value, finite=first.finite and second.finite)
            for first, second in zip(predictions, others[0], strict=True)
        ]

    def on_model(self, model: Any) -> "Runner":
        """Return a runner like this one, for another torch model and with no loop guard."""
        return replace(self, runtime=TorchRuntime(model), guard=None)

    def searched_indexes(self) -> list[Any]:
        return [(index or self.index)() for index in self.searched]

    def index(self) -> Any:
        """Return this runtime's retrieval index, and build it on first use."""
        if not self.indexes:
            self.indexes.append(self.task.build_index(self.probe))
        return self.indexes[0]

    def warm_up(self, batch: Inputs, tokens: int | None = None) -> float:
        """Warm up on other values and return the seconds. Layers tune for a workload, run last."""
        seconds = self._time(functools.partial(self.task.warm_up, tokens=tokens), batch).seconds
        if self.task.workload:
            seconds += self._time(self._decode, perturb(batch)).seconds
        return seconds

    def working_bytes(self, batch: Inputs) -> int:
        return working_bytes(self.task.setting.device, lambda: self.call(batch))

    def call(self, batch: Inputs) -> Timed:
        """Make and time only the call that speed is measured on, without scoring it."""
        return self._time(self._decode if self.task.workload else self.task.ask, batch)

    def probe(self, call: Call, batch: Inputs) -> Any:
        """Return `call(runtime, batch)`, which is neither timed nor scored."""
        with keeping_backends():
            return self._time(call, batch).output

    def _score(self, batch: Inputs) -> tuple[Timed, bool, tuple[float, int] | None]:
        if not self.through_cache:
            return self._time_with_logits(self.task.ask, batch, self.task.decodes)
        assert isinstance(self.task, CausalTask)
        predict = functools.partial(self.task.ask_through_cache, short=self.short_prompt)
        with keeping_backends():
            return self._time_with_logits(predict, batch, False)

    def _ask_for_the_clock(self, runtime: Runtime, batch: Inputs) -> Any:
        runtime.only_timed = True
        try:
            return self.task.ask(runtime, batch)
        finally:
            runtime.only_timed = False

    def _decode(self, runtime: Runtime, batch: Inputs) -> Any:
        assert self.task.workload is not None
        return runtime.decode(self.task.workload.request(batch["input_ids"]))

    def _time_with_logits(
        self, call: Call, batch: Inputs, decodes: bool
    ) -> tuple[Timed, bool, tuple[float, int] | None]:
        """Time a call, and also return whether its logits were finite, and its decoding steps."""
        peaks: list[torch.Tensor] = []
        first: list[float] = []

        def see(logits: torch.Tensor) -> None:
            peaks.append(logits.amax())
            if decodes and not first:
                first.append(self.clock.elapsed())

        with self.runtime.watching(see):
            timed = self._time(call, batch)
        finite = not peaks or bool(torch.stack(peaks).isfinite().all())
        return timed, finite, (first[0], len(peaks)) if first else None

    def _time(self, call: Call, batch: Inputs) -> Timed:
        inputs = copy_to_device(batch, self.task.setting.device, self.task.setting.dtype)
        with torch.inference_mode():
            timed = self.clock.time(lambda: call(self.runtime, inputs), self.runtime.module is None)
        self.heartbeat()
        # A local server keeps this process from the cores, and that is no disturbance.
        return replace(timed, queued=0.0) if self.is_remote else timed


def _with_loop_stats(predictions: list[Prediction], calls: list[LoopCriterion]) -> list[Prediction]:
    """Add what the loop guard saw. Rows that cannot be told apart by sample count for each."""
    if not calls:
        return predictions
    count, updated = len(predictions), []
    lengths = [call.lengths() for call in calls]
    for number, prediction in enumerate(predictions):
        stopped, longest, tokens = False, 0.0, 0
        for call, sizes in zip(calls, lengths, strict=True):
            each, odd = divmod(len(call.rows), count)
            rows = slice(None) if odd else slice(number * each, (number + 1) * each)
            stopped |= any(row.stopped for row in call.rows[rows])
            longest += max(row.kept for row in call.rows[rows])
            tokens += max(sizes[rows])
        runaway, tokens = prediction.runaway or stopped, prediction.tokens or tokens
        updated.append(
            replace(prediction, tokens=tokens, runaway=runaway, stopped=stopped, longest=longest)
        )
    return updated
