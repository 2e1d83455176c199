"""An operation's inputs as a real model passes them, strides and outliers included."""

from typing import Any

import torch

from evalkit.check.cases import Case, copy_layout
from evalkit.errors import EvalkitError
from evalkit.job import Job
from evalkit.measure.events import Report
from evalkit.measure.plan import Batch
from evalkit.measure.session import Session
from evalkit.swaps.ops import OPS, Arguments

_SAMPLES, _MOST_CASES = 3, 8
_SCORE_ROWS = 256


def capture_cases(job: Job, op: str, report: Report) -> list[Case]:
    """Of the calls that look alike, the one with the largest value is kept."""
    source = (session := Session(report)).open(job)
    kind = "attention" if op == "softmax" else op
    kept: dict[Any, tuple[float, Arguments]] = {}

    def record(*arguments: Any) -> torch.Tensor:
        own = _scores(*arguments) if op == "softmax" else arguments
        x = own[0]
        weights = [a.shape for a in own[1:] if isinstance(a, torch.Tensor) and a.ndim <= 2]
        key = x.shape[-1] * (op != "softmax"), x.shape[-2] == 1, x.is_contiguous(), *weights
        if (peak := float(x.abs().max())) > kept.get(key, (-1.0,))[0]:
            kept[key] = peak, tuple(map(copy_layout, own))
        return OPS[kind].reference(*arguments)

    try:
        OPS[kind].install(session.model(), record, [], [])  # type: ignore[misc]
    except EvalkitError as error:
        raise EvalkitError(f"--model {job.model.name} gives no inputs for {op}: {error}") from None
    session.build(side := session.baseline(checked=False))
    for sample in source.samples[:_SAMPLES]:
        side.runner.call(side.prepared(Batch(-1, [sample])))
    if not kept:
        raise EvalkitError(f"--model {job.model.name} never called its {op} layers")
    found = sorted(kept.values(), key=lambda entry: -entry[0])[:_MOST_CASES]
    return [
        Case(
            f"model {'x'.join(map(str, own[0].shape))}, peak {peak:.3g}",
            "model",
            tuple(map(copy_layout, own)),
        )
        for peak, own in found
    ]


def _scores(q: torch.Tensor, k: torch.Tensor, *others: Any) -> Arguments:
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    return (q[:, :, :_SCORE_ROWS] @ k.mT * others[-1],)
