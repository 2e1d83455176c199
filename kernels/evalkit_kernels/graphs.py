"""Records a call's GPU work as a CUDA graph, which launches all of it at the cost of one kernel."""

import functools
import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def record(call: Callable[[], T], pool: Any = None) -> tuple[T, Callable[[], T]]:
    """Makes the call once, and returns its result and a function that replays it.

    A replay reads the same addresses, and overwrites the result of the last one. Graphs that never
    run at the same time may share a `pool`.
    """
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    collecting = gc.isenabled()
    gc.disable()  # freeing another graph would spoil this one
    try:
        with torch.cuda.stream(stream):
            first = call()  # compiling and tuning cannot be recorded
            # Not `torch.cuda.graph`: it empties the allocator, which the next call would pay for.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = call()
            finally:
                graph.capture_end()
    finally:
        torch.cuda.current_stream().wait_stream(stream)
        if collecting:
            gc.enable()

    def replay() -> T:
        graph.replay()
        return output

    return first, replay


def new_pool() -> Any:
    return torch.cuda.graph_pool_handle()


def warm_libraries(device: torch.device) -> None:
    """cuBLAS takes a workspace on each stream when it is first used, and keeps it."""
    for stream in (torch.cuda.current_stream(device), _side_stream(device.index)):
        with torch.cuda.stream(stream):
            square = torch.ones(16, 16, device=device)
            torch.addmm(square[0], square @ square, square)


@functools.cache
def _side_stream(index: int) -> Any:
    return torch.cuda.Stream(index)
