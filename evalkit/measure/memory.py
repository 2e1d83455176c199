"""What a model holds, what one call needs on top, and what the device has left."""

import contextlib
import ctypes
import functools
import gc
import itertools
import mmap
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from evalkit.runtimes.swapping import tensors
from evalkit.swaps.tensors import has_storage


class _Mallinfo2(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


@functools.cache
def _glibc() -> Any:
    try:
        libc = ctypes.CDLL("libc.so.6")
        libc.mallinfo2.restype = _Mallinfo2
    except (OSError, AttributeError):
        return None
    return libc


def return_freed_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    if libc := _glibc():
        libc.malloc_trim(0)


def read_into_memory(model: nn.Module) -> None:
    """Copy memory-mapped weights to the heap, so that each can be freed on its own."""
    libc, maps = _glibc(), Path("/proc/self/maps")
    if not libc or not maps.exists():
        return
    lines = (line.split() for line in maps.read_text().splitlines())
    mapped = [[int(end, 16) for end in line[0].split("-")] for line in lines if line[4] != "0"]
    weights = [weight for weight in model.parameters() if type(weight) is nn.Parameter]
    for weight in weights:
        old = weight.data
        start = old.data_ptr()
        if old.is_contiguous() and any(low <= start < high for low, high in mapped):
            weight.data = old.clone()
            first = start + -start % mmap.PAGESIZE
            size = max(0, start + old.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
            libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def free_bytes(device: torch.device) -> int:
    """Return the device's free memory, counting what this process has freed and kept."""
    if device.type == "cuda":
        kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + kept
    return_freed_memory()
    free, used = psutil.virtual_memory().available, psutil.Process().memory_info().rss
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", name).read_text()) - used)
    return free


def working_bytes(device: torch.device, call: Callable[[], Any]) -> int:
    """Return the most that torch allocates during the call, beyond what it had before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    # The process's own size would not do, as it keeps freed memory.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        torch._C._autograd._enable_record_function(False)
        try:
            call()
        finally:
            torch._C._autograd._enable_record_function(True)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


class GraphPools:
    """Tracks the memory of one side's CUDA graphs, which a replay uses without allocating."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._claimed: set[Any] = set()

    @contextlib.contextmanager
    def claiming(self) -> Iterator[None]:
        """Count the pools that grow meanwhile as this side's."""
        before = self._sizes()
        yield
        self._claimed |= {pool for pool, size in self._sizes().items() if size > before[pool]}

    def measure(self) -> int:
        torch.cuda.empty_cache()  # drops the pools of graphs that are gone
        return sum(size for pool, size in self._sizes().items() if pool in self._claimed)

    def _sizes(self) -> Counter[Any]:
        sizes: Counter[Any] = Counter()
        for segment in torch.cuda.memory_snapshot() if self._device.type == "cuda" else ():
            if any(pool := tuple(segment["segment_pool_id"])):
                sizes[pool] += segment["total_size"]
        return sizes


@dataclass
class MemoryUse:
    graphs: GraphPools
    # Of its weights when it was last built, and of all that a user's code holds.
    weight_bytes: int | None = None
    held_bytes: int = 0
    # What one call needs on top of those.
    working_bytes: int | None = None


class Footprint:
    """Measures what a user's code holds, wherever it keeps it. Make it before that code runs."""

    def __init__(self, device: torch.device, shared: nn.Module | None) -> None:
        self._device = device
        held = [] if shared is None else tensors(shared)
        storages = [tensor.untyped_storage() for tensor in held if has_storage(tensor)]
        self._shared = list({storage.data_ptr(): storage for storage in storages}.values())
        self._before = self._in_use()
        self._holders = [_holders(storage) for storage in self._shared]

    def measure(self) -> int:
        """Return the bytes allocated since creation, plus shared weights with a new reference."""
        grown = self._in_use() - self._before
        pairs = zip(self._shared, self._holders, strict=True)
        return grown + sum(storage.nbytes() for storage, then in pairs if _holders(storage) > then)

    def _in_use(self) -> int:
        gc.collect()
        if self._device.type == "cuda":
            return torch.cuda.memory_allocated(self._device)
        if libc := _glibc():
            heap = libc.mallinfo2()
            return heap.uordblks + heap.hblkhd
        return psutil.Process().memory_info().rss


def _holders(storage: Any) -> int:
    return torch._C._storage_Use_Count(storage._cdata)
