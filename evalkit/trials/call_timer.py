"""Times a kernel and its reference on one call, whose values keep changing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from evalkit.guards.calls import Call, is_float
from evalkit.swaps.swap import Kernel
from evalkit.trials.clock import Clock, Timed
from evalkit_kernels.graphs import record


class CallTimer:
    """Times the reference and the kernel, each on its own copy of one call."""

    def __init__(
        self,
        functions: tuple[Kernel, Kernel],
        call: Call,
        clock: Clock,
        activations: int | None = None,
        graphs: bool = False,
    ) -> None:
        self._call, self._clock = call, clock
        # The first `activations` arguments change, or by default all but parameters.
        self._varying = [
            place
            for place, value in enumerate(call.arguments[:activations])
            if is_float(value) and not isinstance(value, nn.Parameter)
        ]
        # It gets each call of the kernel, and its output, at once.
        self.on_output: Callable[[Call, Any], None] = lambda call, output: None
        launch = _GraphLauncher if graphs else _EagerLauncher
        self._sides = [launch(function, call, self._varying) for function in functions]

    def run(self, side: int, _pair: int) -> Timed:
        """Time the reference (0) or the kernel (1) once, on values that no other call has had."""
        old = {place: self._call.arguments[place] for place in self._varying}
        values = {n: t * (1 - 0.1 * torch.rand_like(t)) for n, t in old.items()}
        timed = self._clock.time(self._sides[side].prepare(values))
        if side:
            self.on_output(self._call.replacing(values), timed.output)
        return replace(timed, output=None)  # so that both sides meet the same allocator


class _EagerLauncher:
    def __init__(self, function: Kernel, call: Call, varying: list[int]) -> None:
        copies = call.copy().arguments
        self._function = function
        self._working_copy = call.replacing({n: copies[n] for n in varying})

    def prepare(self, values: dict[int, torch.Tensor]) -> Callable[[], Any]:
        for place, fresh in values.items():
            self._working_copy.arguments[place].copy_(fresh)
        args, kwargs = self._working_copy.copy(tensors=False).nested()
        return lambda: self._function(*args, **kwargs)


class _GraphLauncher(_EagerLauncher):
    def __init__(self, function: Kernel, call: Call, varying: list[int]) -> None:
        super().__init__(function, call, varying)
        self._replay = record(super().prepare({}))[1]

    def prepare(self, values: dict[int, torch.Tensor]) -> Callable[[], Any]:
        super().prepare(values)
        return self._replay
