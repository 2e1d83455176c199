"""Says when to collect garbage, when to keep freed memory, and when to give it back."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# The C library, once this process has been told to keep freed memory.
_keeping: list[Any] = []


@contextlib.contextmanager
def importing_quickly() -> Iterator[None]:
    """Spare libraries the collector, now and later: it takes a third of their import's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """Keep freed pages: fresh ones cost up to a fifth of a forward pass, unevenly by side."""
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        _keeping[:] = [libc]


@contextlib.contextmanager
def giving_memory_back() -> Iterator[None]:
    """Give freed blocks back while loading or swapping: the heap seldom reuses a freed weight."""
    libc = _keeping[0] if _keeping else None
    if libc:
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        libc.mallopt(_M_MMAP_MAX, 1 << 16)
    try:
        yield
    finally:
        if libc:
            libc.mallopt(_M_MMAP_MAX, 0)
