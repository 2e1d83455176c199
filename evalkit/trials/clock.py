"""Times one call. The clock is bound at import, before any user's code can replace it."""

import contextlib
import gc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

import torch
from torch.cuda import synchronize

_LONGEST_SPIN_SECONDS = 0.5


@dataclass(frozen=True)
class Timed:
    output: Any
    seconds: float
    # How long this process's threads queued for a core meanwhile, in all.
    queued: float


class Clock:
    def __init__(self, device: torch.device, cold: bool) -> None:
        self._device = device
        self._filler = torch.zeros(_llc_bytes(device) // 2, device=device) if cold else None

    def time(self, call: Callable[[], Any], has_own_threads: bool = False) -> Timed:
        if self._filler is not None:
            self._filler.add_(1)  # twice the last-level cache, in 4-byte floats
        if has_own_threads:
            _wait_for_other_threads()
        collecting = gc.isenabled()
        gc.disable()
        try:
            self._wait_for_device()
            queued = _queued_seconds()
            self._start = perf_counter()
            output = call()
            seconds = self.elapsed()
        finally:
            if collecting:
                gc.enable()
        queued = max(0.0, _queued_seconds() - queued)
        if has_own_threads:
            _wait_for_other_threads()
        return Timed(output, seconds, queued)

    def elapsed(self) -> float:
        """Return the seconds since the timed call began, once the device has caught up."""
        self._wait_for_device()
        return perf_counter() - self._start

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            synchronize(self._device)  # every stream, so none can hide work


def _wait_for_other_threads() -> None:
    """Wait for idle OpenMP threads, which spin for some 10 ms on the other runtime's cores."""
    deadline = perf_counter() + _LONGEST_SPIN_SECONDS
    with contextlib.suppress(OSError):
        while perf_counter() < deadline:
            stats = [path.read_bytes() for path in Path("/proc/self/task").glob("*/stat")]
            if sum(stat.rpartition(b") ")[2].startswith(b"R") for stat in stats) <= 1:
                return
            sleep(0.001)


def _queued_seconds() -> float:
    """Return the total seconds that this process's threads have waited for a CPU core."""
    nanoseconds = 0
    with contextlib.suppress(OSError):
        for thread in Path("/proc/self/task").iterdir():
            nanoseconds += int((thread / "schedstat").read_bytes().split()[1])
    return nanoseconds / 1e9


def _llc_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return 1024 * max((int(path.read_text().strip("K\n")) for path in sizes), default=64 * 1024)
