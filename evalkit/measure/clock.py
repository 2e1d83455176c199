"""Times one call. The clock is bound at import, before any user's code can replace it."""

import contextlib
import gc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.cuda import synchronize


@dataclass(frozen=True)
class Timed:
    output: Any
    seconds: float
    # How long this process's threads queued for a core meanwhile, in all.
    queued: float


class Clock:
    def __init__(self, device: torch.device, cold: bool) -> None:
        self._device = device
        self._filler = torch.zeros(_cache_bytes(device) // 2, device=device) if cold else None

    def time(self, call: Callable[[], Any]) -> Timed:
        if self._filler is not None:
            self._filler.add_(1)  # twice the last-level cache, in 4-byte floats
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
        return Timed(output, seconds, max(0.0, _queued_seconds() - queued))

    def elapsed(self) -> float:
        """Within a timed call, once the device has caught up."""
        self._wait_for_device()
        return perf_counter() - self._start

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            synchronize(self._device)  # every stream, so none can hide work


def _queued_seconds() -> float:
    nanoseconds = 0
    with contextlib.suppress(OSError):
        for thread in Path("/proc/self/task").iterdir():
            nanoseconds += int((thread / "schedstat").read_bytes().split()[1])
    return nanoseconds / 1e9


def _cache_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return 1024 * max((int(path.read_text().strip("K\n")) for path in sizes), default=64 * 1024)
