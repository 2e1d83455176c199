"""Records a call's GPU work as a CUDA graph, which launches all of it at the cost of one kernel."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def record(call: Callable[[], T], pool: Any = None) -> tuple[T, Callable[[], T]]:
    """Make the call once, and return its result and a function that replays it.

    A replay reads the same addresses, and overwrites the result of the last one. Graphs that never
    run at the same time may share a `pool`.
    """
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            first = call()  # compiling and tuning cannot be recorded
            with _recording(graph, pool):
                output = call()
    finally:
        torch.cuda.current_stream().wait_stream(stream)
        warm_libraries(stream.device)

    def replay() -> T:
        graph.replay()
        return output

    return first, replay


def new_pool() -> Any:
    return torch.cuda.graph_pool_handle()


def warm_libraries(device: torch.device) -> None:
    """Make cuBLAS take its workspace now: it does so when it is first used, and keeps it."""
    square = torch.ones(16, 16, device=device)
    torch.addmm(square[0], square @ square, square)


@contextlib.contextmanager
def _recording(graph: Any, pool: Any) -> Iterator[None]:
    """Record as `torch.cuda.graph` does, but keep the allocator's cache for the next call."""
    with contextlib.ExitStack() as undo:
        torch.cuda.synchronize()
        if gc.isenabled():  # freeing another graph would spoil this one
            gc.disable()
            undo.callback(gc.enable)
        # The graph gets a workspace in its own pool. A shared one is freed with any other graph.
        undo.callback(clear := torch._C._cuda_clearCublasWorkspaces)
        clear()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        undo.callback(graph.capture_end)
        # Reading a value then raises in torch. In CUDA it would leave the process unusable.
        undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")
        yield


@functools.cache
def _side_stream(index: int) -> Any:
    return torch.cuda.Stream(index)
