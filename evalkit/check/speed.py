"""The kernel and its reference, timed in turns on fresh values."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from evalkit.gate.speed import estimate_speed, find_busy
from evalkit.guards.calls import Call
from evalkit.swaps.swap import Kernel
from evalkit.trials.call_timer import CallTimer
from evalkit.trials.turns import time_in_turns

PAIRS, CONFIDENCE = 24, 0.95
_WARM_UPS, _MORE_ROUNDS = 3, 2


def time_kernel(
    timer: CallTimer, settle: Kernel, verify: Callable[[Call, Any], None]
) -> dict[str, Any]:
    """Time both in turns, and give `verify` each timed output of the kernel, copied by `settle`."""
    seconds, queued = np.zeros((PAIRS, 2)), np.zeros(PAIRS)
    seen: list[Any] = []
    timer.on_output = lambda call, output: seen.extend((call, settle(output)))

    def time_pairs(numbers: list[int]) -> None:
        for number, pair in zip(numbers, time_in_turns(timer.run, numbers), strict=True):
            seconds[number] = [side.seconds for side in pair]
            queued[number] = sum(side.queued for side in pair)
            verify(*seen)
            seen.clear()

    time_pairs([*range(_WARM_UPS), *range(PAIRS)])
    for _ in range(_MORE_ROUNDS):
        time_pairs(find_busy(seconds, queued).tolist())
    return {
        "reference_seconds": float(seconds[:, 0].mean()),
        "kernel_seconds": float(seconds[:, 1].mean()),
        **asdict(estimate_speed(seconds, CONFIDENCE)),
        "pairs": seconds.tolist(),
        "busy": len(find_busy(seconds, queued)),
    }
