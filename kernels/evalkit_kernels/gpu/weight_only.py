"""Matmuls that read int8 weights, and widen them in registers.

Float32 activations are multiplied in full precision, never as tf32.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from evalkit_kernels.gpu.int4 import Int4Weights
from evalkit_kernels.gpu.tiling import (
    VECTOR_ROWS,
    as_rows,
    bucket,
    cdiv,
    matmul_grid,
    matmul_tile,
    row_tiles,
    store_with_bias,
    tuned,
)
from evalkit_kernels.quantize import Int8Weight, quantize_int8

__all__ = ["Int4Weights", "Int8Weights"]


@tuned(
    {"BLOCK_M": "rows", "BLOCK_N": "outputs", "BLOCK_K": "width"},
    [
        (128, 128, 32, 4, 4),
        (128, 128, 64, 8, 3),
        (256, 128, 64, 8, 3),
        (64, 64, 64, 4, 4),
        (16, 64, 128, 4, 4),
        (16, 32, 256, 4, 4),
    ],
    ["row_bucket", "outputs", "width"],
)
@triton.jit(do_not_specialize=["rows", "row_bucket"])
def _int8_matmul(
    x_ptr, weight_ptr, scales_ptr, bias_ptr, out_ptr, rows, outputs, width, row_stride, row_bucket,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    m, n = matmul_tile(rows, outputs, BLOCK_M, BLOCK_N)
    channel, k = n % outputs, tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + (m % rows)[:, None] * row_stride + k[None, :]
    w_ptrs = weight_ptr + channel[None, :] * width + k[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, width, BLOCK_K):
        x = tl.load(x_ptrs + start, mask=k[None, :] < width - start, other=0)
        w = tl.load(w_ptrs + start, mask=k[:, None] < width - start, other=0)
        total = tl.dot(x, w.to(x.dtype), total, input_precision="ieee")
    result = total * tl.load(scales_ptr + channel)[None, :]
    store_with_bias(out_ptr, result, bias_ptr, m, n, rows, outputs)


@tuned(
    {"BLOCK_N": "band", "RUNS": "step"},
    [(4, 128, 4, 1), (8, 128, 4, 1), (4, 64, 2, 1), (2, 64, 2, 1)],
    ["outputs", "width"],
)
@triton.jit
def _int8_vector(
    x_ptr, weight_ptr, scales_ptr, bias_ptr, out_ptr, outputs, width, row_stride, band, step,
    BLOCK_N: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """Multiply one row of x. A thread reads a run of 16 codes from each of its outputs."""
    n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    x_ptr += tl.program_id(1).to(tl.int64) * row_stride
    channel = tl.minimum(n, outputs - 1)
    total = tl.zeros((RUNS, BLOCK_N), tl.float32)
    for start in range(0, width, 16 * RUNS):
        k = start + 16 * tl.arange(0, RUNS)[:, None, None] + tl.arange(0, 16)[None, None, :]
        codes = tl.load(weight_ptr + channel[None, :, None] * width + k, mask=k < width, other=0)
        x = tl.load(x_ptr + k, mask=k < width, other=0).to(tl.float32)
        # Adding a code to the bits of 1.5 * 2^23 avoids the slow integer conversion.
        w = (codes.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
        total += tl.sum(w * x, axis=2)
    result = tl.sum(total, axis=0) * tl.load(scales_ptr + channel)
    if bias_ptr is not None:
        result += tl.load(bias_ptr + channel)
    tl.store(out_ptr + tl.program_id(1) * outputs + n, result, mask=n < outputs)


@triton.jit
def _widen_int8(
    codes_ptr, scales_ptr, out_ptr, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * width + column, (row < rows) & (column < width)
    weight = tl.load(codes_ptr + at, mask=inside) * tl.load(scales_ptr + row, mask=row < rows)
    tl.store(out_ptr + at, weight, mask=inside)


class Int8Weights:
    def __init__(self, weight: torch.Tensor | Int8Weight, bias: torch.Tensor | None) -> None:
        rounded = quantize_int8(weight)
        self._codes, self._scales = rounded.codes, rounded.scales
        self._bias = None if bias is None else bias.contiguous()
        self.nbytes = self._codes.nbytes + self._scales.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        tokens, outputs = as_rows(x), len(self._codes)
        rows, width = tokens.shape
        out = x.new_empty(*x.shape[:-1], outputs)
        tensors = tokens, self._codes, self._scales, self._bias, out
        sizes = outputs, width, tokens.stride(0)
        if rows > VECTOR_ROWS:
            _int8_matmul[matmul_grid(rows, outputs)](*tensors, rows, *sizes, bucket(rows))
        elif rows:
            # band and step only size the interpreter's blocks, which have three dimensions here.
            band, step = min(outputs, 512), min(width // 16, 128)
            _int8_vector[lambda at: (cdiv(outputs, at["BLOCK_N"]), rows)](
                *tensors, *sizes, band, step
            )
        return out

    def by_torch(self, x: torch.Tensor) -> torch.Tensor:
        """Widen the whole weight and let torch multiply, which pays with many rows."""
        weight = x.new_empty(self._codes.shape)
        grid, settings = row_tiles(*weight.shape)
        _widen_int8[grid](self._codes, self._scales, weight, *weight.shape, **settings)
        return F.linear(x, weight, self._bias)
