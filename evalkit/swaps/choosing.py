"""Picks the fastest of several kernels that differ only in rounding, by timing them on the CPU."""

import time
from collections.abc import Callable
from typing import Any

import torch

from evalkit.swaps.errors import EvalkitError
from evalkit.swaps.swap import Context

# Each makes a call on made-up inputs. The first is what the model would do anyway.
KernelFactories = dict[str, Callable[[], Callable[[], Any]]]

# A later way must take at most this share of the best time so far.
_CLEARLY_FASTER = 0.93
_ROUNDS, _FEWEST_ROUNDS, _SECONDS = 15, 1, 0.15
# By choice and number of threads. A search builds many mixes, which must all choose alike.
_timed: dict[tuple[str, int], str] = {}


def choose(context: Context, name: str, ways: KernelFactories) -> str:
    """Return the way that `context.choices` records, or time the ways and record the fastest."""
    if name not in context.choices:
        if (key := (name, torch.get_num_threads())) not in _timed or _timed[key] not in ways:
            _timed[key] = _fastest(ways)
        context.choices[name] = _timed[key]
    if (chosen := context.choices[name]) not in ways:
        raise EvalkitError(
            f"{chosen} was chosen for {name}, and cannot run here: judge the variant again on this "
            "machine"
        )
    return chosen


def prefers_native(context: Context, name: str, usual: Any, native: Any) -> bool:
    """Say whether the call `native`, of our own kernel, is chosen over `usual`."""
    return choose(context, name, {"torch": lambda: usual, "native": lambda: native}) == "native"


def made_up(*shape: int) -> torch.Tensor:
    """Return fixed random values, and leave the caller's random state alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


@torch.inference_mode()
def _fastest(ways: KernelFactories) -> str:
    calls = {name: make() for name, make in ways.items()}
    best = next(iter(calls))
    if len(calls) == 1:
        return best
    for call in calls.values():
        call()  # a kernel may be compiled at its first call
    best_seconds, start = dict.fromkeys(calls, float("inf")), time.perf_counter()
    for turn in range(_ROUNDS):
        if turn >= _FEWEST_ROUNDS and time.perf_counter() - start > _SECONDS:
            break
        for name, call in calls.items():
            begun = time.perf_counter()
            call()
            best_seconds[name] = min(best_seconds[name], time.perf_counter() - begun)
    for name in calls:
        best = name if best_seconds[name] < _CLEARLY_FASTER * best_seconds[best] else best
    return best
