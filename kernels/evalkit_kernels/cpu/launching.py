"""Compiles kernels, and runs them on torch's own threads. A second pool would fight with them."""

import ctypes
import functools
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import binding
from numba import types

from evalkit_kernels.cpu.vectors import call_slot
from evalkit_kernels.quantize import TOKEN_LEVELS

# Below this many values, waking a second thread costs more than it saves.
_SHARED_WORK = 32768
# The lookup reaches the OpenMP runtime that torch was linked with.
_OPENMP = ctypes.CDLL(torch._C.__file__)
_OPENMP.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
# The bytes of one launch: a kernel's address, and its arguments.
_SLOT = 256
# Numba's cache follows only a kernel's own file, so each is named after all that it may inline.
_SOURCES = zlib.crc32(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))), TOKEN_LEVELS
)
_OPTIONS = {"error_model": "numpy", "_nrt": False}

# A kernel's helper. Being inlined, it is compiled for its constant arguments.
inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def _from_openmp(name: str, result: Any) -> Any:
    address = ctypes.cast(getattr(_OPENMP, name), ctypes.c_void_p).value
    binding.add_symbol(f"evalkit_{name}", address)
    return types.ExternalFunction(f"evalkit_{name}", result())


thread = _from_openmp("omp_get_thread_num", types.int32)
threads = _from_openmp("omp_get_num_threads", types.int32)
barrier = _from_openmp("GOMP_barrier", types.void)


@inlined
def my_share(count: int) -> Any:
    """Return this thread's part of `range(count)`."""
    return range(count * thread() // threads(), count * (thread() + 1) // threads())


@inlined
def round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


class Kernel:
    """Runs a function on each thread. Its arguments are one tuple, which it reads as `call[0]`."""

    def __init__(self, kinds: tuple[Any, ...], function: Any) -> None:
        self._function, self._signature = function, types.void(types.CPointer(types.Tuple(kinds)))
        function.__qualname__ += f"_{_SOURCES:08x}"
        letters = {types.int64: "q", types.float32: "f"}
        layout = "".join(letters.get(kind, "P") for kind in kinds)
        self._pack = struct.Struct(layout).pack
        self._pack_slot = struct.Struct(f"P{layout}{_SLOT - 8 - struct.calcsize(layout)}x").pack

    @functools.cached_property
    def address(self) -> int:
        try:
            compile_ = numba.cfunc(self._signature, cache=True, **_OPTIONS)
            self._compiled = compile_(self._function)
        except (RuntimeError, OSError):  # no folder can hold the cache
            self._compiled = numba.cfunc(self._signature, **_OPTIONS)(self._function)
        return self._compiled.address

    def __call__(self, work: int, *arguments: float) -> None:
        """Run it on all threads if `work`, in values, is enough. A pointer is an address, or 0."""
        count = torch.get_num_threads() if work > _SHARED_WORK else 1
        _OPENMP.GOMP_parallel(self.address, self._pack(*arguments), count, 0)

    def launch(self, *arguments: float) -> bytes:
        """Describe a call for `run_in_order`. The caller keeps what it points to alive."""
        return self._pack_slot(self.address, *arguments)


def kernel(*kinds: Any) -> Callable[[Any], Kernel]:
    return functools.partial(Kernel, kinds)


@kernel(types.int64)
def _in_order(slots: Any) -> None:
    offset = 0
    while call_slot(slots, offset):
        barrier()
        offset += _SLOT


def run_in_order(launches: bytes) -> None:
    """Run launches one after another on all threads, with no Python between them."""
    _OPENMP.GOMP_parallel(_in_order.address, launches + bytes(8), torch.get_num_threads(), 0)
