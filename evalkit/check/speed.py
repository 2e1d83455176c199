"""The kernel and its reference, timed in turns on fresh values."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from evalkit.check.cases import copy_layout
from evalkit.gate.speed import estimate_speed, find_busy
from evalkit.guards.probes import Guarded, Kernel
from evalkit.measure.clock import Clock
from evalkit.measure.plan import baseline_goes_first
from evalkit.swaps.ops import Arguments, Op
from evalkit_kernels.graphs import record

PAIRS, CONFIDENCE = 24, 0.95
_WARM_UPS, _MORE_ROUNDS = 3, 2


def time_kernel(
    guarded: Guarded,
    op: Op,
    arguments: Arguments,
    cache: str,
    graphs: bool,
    verify: Callable[[Arguments, torch.Tensor], None],
) -> dict[str, Any]:
    """`verify` is given every timed output of the kernel, with its inputs."""
    x, varying, rest = arguments[0], arguments[: op.activations], arguments[op.activations :]
    clock = Clock(x.device, cache == "cold")
    launch = _Graph if graphs else _Eager
    sides = [launch(function, varying, rest) for function in (op.reference, guarded.kernel)]
    seconds, queued = np.zeros((PAIRS, 2)), np.zeros(PAIRS)

    def time_pair(pair: int) -> None:
        outputs, queued[pair] = {}, 0
        # Each side has values of its own, so there is no answer lying about to pick up.
        values = [[t * (1 + 0.05 * torch.randn_like(t)) for t in varying] for _ in sides]
        for side in (0, 1) if baseline_goes_first(pair) else (1, 0):
            timed = clock.time(sides[side].prepare(values[side]))
            outputs[side] = guarded.settle(timed.output)
            seconds[pair, side] = timed.seconds
            queued[pair] += timed.queued
            del timed  # so that both sides meet the same allocator
        verify((*values[1], *rest), outputs[1])

    for pair in (*range(_WARM_UPS), *range(PAIRS)):
        time_pair(pair)
    for _ in range(_MORE_ROUNDS):
        for busy in find_busy(seconds, queued):
            time_pair(busy)
    return {
        "cache": cache,
        "graphs": graphs,
        "shape": list(x.shape),
        "reference_seconds": float(seconds[:, 0].mean()),
        "kernel_seconds": float(seconds[:, 1].mean()),
        **asdict(estimate_speed(seconds, CONFIDENCE)),
        "pairs": seconds.tolist(),
        "busy": len(find_busy(seconds, queued)),
    }


class _Eager:
    def __init__(self, function: Kernel, varying: Arguments, rest: Arguments) -> None:
        self._function, self._rest = function, rest
        self._varying: list[Any] = [copy_layout(tensor) for tensor in varying]

    def prepare(self, values: list[torch.Tensor]) -> Callable[[], torch.Tensor]:
        for own, fresh in zip(self._varying, values, strict=True):
            own.copy_(fresh)
        return self._call

    def _call(self) -> torch.Tensor:
        return self._function(*self._varying, *self._rest)


class _Graph(_Eager):
    def __init__(self, function: Kernel, varying: Arguments, rest: Arguments) -> None:
        super().__init__(function, varying, rest)
        self._replay = record(super()._call)[1]

    def _call(self) -> torch.Tensor:
        return self._replay()
