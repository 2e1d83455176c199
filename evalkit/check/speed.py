"""The kernel and its reference, timed in turns on fresh values."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import nn

from evalkit.gate.speed import estimate_speed, find_busy
from evalkit.guards.calls import Call, is_float
from evalkit.measure.clock import Clock
from evalkit.measure.plan import baseline_goes_first
from evalkit.swaps.swap import Kernel
from evalkit_kernels.graphs import record

PAIRS, CONFIDENCE = 24, 0.95
_WARM_UPS, _MORE_ROUNDS = 3, 2


class Turns:
    """The reference and the kernel, each with a copy of a call whose values keep changing."""

    def __init__(
        self,
        functions: tuple[Kernel, Kernel],
        call: Call,
        clock: Clock,
        activations: int | None = None,
        graphs: bool = False,
    ) -> None:
        """The first `activations` arguments change, or by default all but parameters."""
        self._call, self._clock = call, clock
        self._varying = [
            place
            for place, own in enumerate(call.arguments[:activations])
            if is_float(own) and not isinstance(own, nn.Parameter)
        ]
        launch = _Graph if graphs else _Eager
        self._sides = [launch(function, call, self._varying) for function in functions]

    def time_pair(
        self, pair: int, see: Callable[[Call, Any], None] = lambda call, output: None
    ) -> tuple[list[float], float]:
        """Each side's seconds, and how long they queued. `see` gets the kernel's call at once."""
        seconds, queued = [0.0, 0.0], 0.0
        for side in (0, 1) if baseline_goes_first(pair) else (1, 0):
            # Each side has values of its own, so there is no answer lying about to pick up.
            old = {place: self._call.arguments[place] for place in self._varying}
            values = {n: t * (1 - 0.1 * torch.rand_like(t)) for n, t in old.items()}
            timed = self._clock.time(self._sides[side].prepare(values))
            if side:
                see(self._call.replacing(values), timed.output)
            seconds[side], queued = timed.seconds, queued + timed.queued
            del timed  # so that both sides meet the same allocator
        return seconds, queued


def time_kernel(
    turns: Turns, settle: Kernel, verify: Callable[[Call, Any], None]
) -> dict[str, Any]:
    """`verify` is given every timed output of the kernel, as `settle` copied it."""
    seconds, queued = np.zeros((PAIRS, 2)), np.zeros(PAIRS)

    def time_pair(pair: int) -> None:
        seen: list[Any] = []
        seconds[pair], queued[pair] = turns.time_pair(
            pair, lambda call, output: seen.extend((call, settle(output)))
        )
        verify(*seen)

    for pair in (*range(_WARM_UPS), *range(PAIRS)):
        time_pair(pair)
    for _ in range(_MORE_ROUNDS):
        for busy in find_busy(seconds, queued):
            time_pair(busy)
    return {
        "reference_seconds": float(seconds[:, 0].mean()),
        "kernel_seconds": float(seconds[:, 1].mean()),
        **asdict(estimate_speed(seconds, CONFIDENCE)),
        "pairs": seconds.tolist(),
        "busy": len(find_busy(seconds, queued)),
    }


class _Eager:
    def __init__(self, function: Kernel, call: Call, varying: list[int]) -> None:
        copies = call.copy().arguments
        self._function, self._own = function, call.replacing({n: copies[n] for n in varying})

    def prepare(self, values: dict[int, torch.Tensor]) -> Callable[[], Any]:
        for place, fresh in values.items():
            self._own.arguments[place].copy_(fresh)
        args, kwargs = self._own.copy(tensors=False).nested()
        return lambda: self._function(*args, **kwargs)


class _Graph(_Eager):
    def __init__(self, function: Kernel, call: Call, varying: list[int]) -> None:
        super().__init__(function, call, varying)
        self._replay = record(super().prepare({}))[1]

    def prepare(self, values: dict[int, torch.Tensor]) -> Callable[[], Any]:
        super().prepare(values)
        return self._replay
