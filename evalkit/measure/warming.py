"""Runs a side off the clock, so that its one-off costs are never timed."""

from evalkit.measure.batches import Batch, fullest
from evalkit.measure.side import Side
from evalkit.tasks.generate import Generate
from evalkit.worker.protocol import Report

_MORE_WARM_UPS, _SHORT_CALL_SECONDS = 6, 0.3
_TIMED_STEPS = 8


def warm_up(side: Side, batches: list[Batch], report: Report) -> None:
    """Warm a side up, on the fullest batch first, so that the allocator grows before any timing."""
    if side.is_warm:
        return
    report(stage="warming up")
    seconds = side.warm_up(side.prepared(fullest(batches)))
    side.first_call_seconds = side.first_call_seconds or seconds + side.trial_seconds
    if seconds < _SHORT_CALL_SECONDS:  # it feels small costs, such as int8 choosing its back end
        for batch in batches[:_MORE_WARM_UPS]:
            side.warm_up(side.prepared(batch))
    side.is_warm = True


def rehearse(side: Side, batch: Batch, tokens: int | None = None) -> float:
    """Let a side compile, tune and plan for a batch's shapes. `tokens` is the longest output.

    On a GPU each step of decoding is a new shape, for which cuDNN may build a plan.
    """
    prepared = side.prepared(batch)
    if not side.on_gpu:
        return side.warm_up(prepared)
    if side.variant.has_user_code or side.variant.is_remote:
        return side.warm_up(prepared, tokens)  # on other values, as it might remember the answer
    with side.memory.graphs.claiming():
        return side.runner.call(prepared).seconds


def estimate_seconds(side: Side, batch: Batch) -> float:
    """Estimate how long scoring the batch takes. Decoding is worked out from a few steps."""
    task, runner, prepared = side.task, side.runner, side.task.prepare(batch.samples)
    one = task.prepare(batch.samples[:1])
    runner.warm_up(prepared if side.on_gpu else one)  # a first call is mostly set-up
    if isinstance(task, Generate):
        first, more = (runner.warm_up(one, tokens) for tokens in (1, 1 + _TIMED_STEPS))
        steps = task.describe()["decoding"]["max_new_tokens"]
        return first * len(batch.samples) + max(0.0, more - first) * steps / _TIMED_STEPS
    if runner.runtime.always_decodes:  # it scores in one pass, whatever is timed
        return runner.run(batch.samples, prepared).timed.seconds
    seconds = runner.call(prepared).seconds
    if workload := task.workload:
        width, steps = prepared["input_ids"].shape[1], workload.request(prepared["input_ids"]).steps
        return seconds * (width - workload.prompt_length(width)) / steps
    return seconds
