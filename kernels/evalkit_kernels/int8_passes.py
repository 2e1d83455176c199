"""Quantizes tokens before the int8 matmul, and scales its product afterwards.

torch takes a dozen passes over memory for this. Where there is a C compiler, two fused ones do it.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch

from evalkit_kernels.quantize import TOKEN_LEVELS

_FLAGS = "-O3 -march=native -fno-math-errno -fno-trapping-math -fopenmp -shared -fPIC"


class TorchPasses:
    """All tensors are contiguous, on the CPU, and float32."""

    def quantize(self, rows: torch.Tensor, as_bytes: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Levels from 0 to 255, and each row's step and zero."""
        # Two reductions are ten times faster than aminmax.
        low = rows.amin(dim=1, keepdim=True).clamp_max_(0)
        step = rows.amax(dim=1, keepdim=True).clamp_min_(1e-30).sub_(low).div_(TOKEN_LEVELS)
        zero = low.div_(step).floor_()
        levels = (rows / step).sub_(zero)
        if as_bytes:
            # Only the cast to int8 is vectorized, hence the detour; the xor adds 128 back.
            levels = levels.round_().sub_(128).to(torch.int8).view(torch.uint8).bitwise_xor_(128)
        return levels, torch.cat([step, zero], dim=1)

    def finish(
        self,
        product: torch.Tensor,
        scaling: torch.Tensor,
        sums: torch.Tensor,
        bias: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        torch.addcmul(bias, product.addcmul_(scaling[:, 1:], sums), scaling[:, :1], out=out)


class FusedPasses(TorchPasses):
    def __init__(self, library: ctypes.CDLL) -> None:
        pointer, size = ctypes.c_void_p, ctypes.c_long
        self._quantize, self._finish = library.quantize, library.finish
        self._quantize.argtypes = [pointer, size, size, ctypes.c_float, *[pointer] * 3]
        self._finish.argtypes = [pointer, size, size, *[pointer] * 4]

    def quantize(self, rows: torch.Tensor, as_bytes: bool) -> tuple[torch.Tensor, torch.Tensor]:
        count, width = rows.shape
        levels = torch.empty_like(rows, dtype=torch.uint8 if as_bytes else None)
        scaling = rows.new_empty((count, 2))
        places = (levels.data_ptr(), None) if as_bytes else (None, levels.data_ptr())
        self._quantize(rows.data_ptr(), count, width, TOKEN_LEVELS, *places, scaling.data_ptr())
        return levels, scaling

    def finish(
        self,
        product: torch.Tensor,
        scaling: torch.Tensor,
        sums: torch.Tensor,
        bias: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        self._finish(
            product.data_ptr(), *product.shape,
            scaling.data_ptr(), sums.data_ptr(), bias.data_ptr(), out.data_ptr(),
        )  # fmt: skip


@functools.cache
def best_passes() -> TorchPasses:
    """Compiled anew in each process, for this very CPU: it takes under a second."""
    source = Path(__file__).with_suffix(".c")
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, "passes.so")
            command = [os.environ.get("CC", "cc"), *_FLAGS.split(), str(source), "-o", str(built)]
            subprocess.run([*command, "-lm"], check=True, capture_output=True, timeout=60)
            return FusedPasses(ctypes.CDLL(str(built)))
    except (OSError, subprocess.SubprocessError):
        return TorchPasses()
