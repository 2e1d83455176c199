"""An int8 matmul on tensor cores, with the arithmetic of int8_cpu.py.

One kernel quantizes each token. A second sums in int32, and applies scales and bias as it stores.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from evalkit_kernels import int8
from evalkit_kernels.gpu.tiling import (
    as_rows,
    bucket,
    matmul_grid,
    matmul_tile,
    row_tiles,
    store_with_bias,
    tile_corner,
    tuned,
)
from evalkit_kernels.quantize import TOKEN_LEVELS

_LEVELS = tl.constexpr(TOKEN_LEVELS)
# With fewer, describing the tensors to the copy engine takes longer than it saves.
_BULK_ROWS = 1024


@triton.jit(do_not_specialize=["rows"])
def _quantize_tokens(
    x_ptr, codes_ptr, steps_ptr, zeros_ptr, rows, width, padded, row_stride,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Quantize each token so that x ~ step * (code + zero)."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row[:, None] < rows) & (column < width)
    x = tl.load(x_ptr + row[:, None] * row_stride + column, mask=inside, other=0).to(tl.float32)
    low = tl.minimum(tl.min(x, axis=1), 0.0)
    step = (tl.maximum(tl.max(x, axis=1), 1e-30) - low) / _LEVELS
    zero = tl.floor(low / step) + 128
    # Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the lowest bits.
    levels = tl.fma(x, (1 / step)[:, None], 12582912.0 - zero[:, None])
    codes = levels.to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(codes_ptr + row[:, None] * padded + column, codes, mask=inside)
    # A GPU's max skips NaN, and the cast would hide it. The sum carries it to the output.
    tl.store(steps_ptr + row, step + tl.sum(x * 0.0, axis=1), mask=row < rows)
    tl.store(zeros_ptr + row, zero, mask=row < rows)


@tuned(
    {"BLOCK_M": "rows", "BLOCK_N": "outputs", "BLOCK_K": "width"},
    [
        (128, 128, 64, 4, 4),
        (128, 256, 64, 8, 3),
        (128, 256, 128, 8, 3),
        (128, 128, 128, 8, 4),
        (64, 128, 128, 4, 3),
        (64, 64, 128, 4, 4),
        (16, 64, 256, 4, 4),
        (16, 32, 256, 2, 5),
    ],
    ["row_bucket", "outputs", "width"],
)
@triton.jit(do_not_specialize=["rows", "row_bucket"])
def _multiply(
    codes_ptr, steps_ptr, zeros_ptr, weight_ptr, scales_ptr, sums_ptr, bias_ptr, out_ptr,
    rows, outputs, width, row_bucket,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    m, n = matmul_tile(rows, outputs, BLOCK_M, BLOCK_N)
    # Edge tiles wrap round, which keeps those masks out of the loop; the store drops the extras.
    token, channel, k = m % rows, n % outputs, tl.arange(0, BLOCK_K)
    x_ptrs = codes_ptr + token[:, None] * width + k[None, :]
    w_ptrs = weight_ptr + channel[None, :] * width + k[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for start in range(0, width, BLOCK_K):
        x = tl.load(x_ptrs + start, mask=k[None, :] < width - start, other=0)
        w = tl.load(w_ptrs + start, mask=k[:, None] < width - start, other=0)
        total = tl.dot(x, w, total, out_dtype=tl.int32)
    offset = tl.load(zeros_ptr + token)[:, None] * tl.load(sums_ptr + channel)[None, :]
    scale = tl.load(steps_ptr + token)[:, None] * tl.load(scales_ptr + channel)[None, :]
    store_with_bias(out_ptr, (total.to(tl.float32) + offset) * scale, bias_ptr, m, n, rows, outputs)


def _size_copies(given: dict[str, Any]) -> None:
    m, n, k = (given[f"BLOCK_{side}"] for side in "MNK")
    given["codes"].block_shape, given["weight"].block_shape = [m, k], [n, k]
    given["out"].block_shape = [m, n // 2]


@tuned(
    {"BLOCK_M": "rows", "BLOCK_N": "outputs", "BLOCK_K": "width"},
    [(128, 256, 128, 8, 3), (128, 256, 128, 8, 4), (128, 128, 128, 8, 4), (128, 128, 64, 4, 4)],
    ["row_bucket", "outputs", "width"],
    _size_copies,
)
@triton.jit(do_not_specialize=["rows", "row_bucket"])
def _multiply_bulk(
    codes, weight, out, steps_ptr, zeros_ptr, scales_ptr, sums_ptr, bias_ptr,
    rows, outputs, width, row_bucket, CORES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Do `_multiply` by the copy engine of Hopper and later, which loads and stores whole tiles."""
    tiles = tl.cdiv(rows, BLOCK_M) * tl.cdiv(outputs, BLOCK_N)
    # One program for each core, whose next tile loads while the last is stored.
    for tile in tl.range(tl.program_id(0), tiles, CORES, flatten=True):
        top, left = tile_corner(tile, rows, outputs, BLOCK_M, BLOCK_N)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
        for k in range(0, width, BLOCK_K):
            total = tl.dot(
                codes.load([top, k]), weight.load([left, k]).T, total, out_dtype=tl.int32
            )
        m = top + tl.arange(0, BLOCK_M)[:, None]
        zero, step = tl.load(zeros_ptr + m, mask=m < rows), tl.load(steps_ptr + m, mask=m < rows)
        # In two halves, which leaves more shared memory for the loads.
        halves = tl.split(tl.permute(tl.reshape(total, (BLOCK_M, 2, BLOCK_N // 2)), (0, 2, 1)))
        for half in tl.static_range(2):
            start = left + half * (BLOCK_N // 2)
            n = start + tl.arange(0, BLOCK_N // 2)[None, :]
            result = halves[half].to(tl.float32) + zero * tl.load(sums_ptr + n, mask=n < outputs)
            result *= step * tl.load(scales_ptr + n, mask=n < outputs)
            if bias_ptr is not None:
                result += tl.load(bias_ptr + n, mask=n < outputs)
            out.store([top, start], result.to(out.dtype))


@functools.cache
def _bulk_cores(device: torch.device) -> int:
    """Return the number of the card's multiprocessors, or 0 if it has no copy engine."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (9, 0):
        return 0
    return torch.cuda.get_device_properties(device).multi_processor_count


class Int8Matmul(int8.Int8Matmul):
    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        tokens, outputs, padded = as_rows(x), self._outputs, self._codes.shape[1]
        rows, width = tokens.shape
        out = x.new_empty(*x.shape[:-1], outputs)
        if rows:
            codes = x.new_empty(rows, padded, dtype=torch.int8)  # its padding meets zeros
            steps, zeros = (x.new_empty(rows, dtype=torch.float32) for _ in range(2))
            grid, settings = row_tiles(rows, width)
            _quantize_tokens[grid](
                tokens, codes, steps, zeros, rows, width, padded, tokens.stride(0), **settings
            )
            sizes = rows, outputs, padded, bucket(rows)
            if rows > _BULK_ROWS and outputs % 8 == 0 and (cores := _bulk_cores(x.device)):
                matrices = codes, self._codes, out.view(rows, outputs)
                copies = (TensorDescriptor.from_tensor(matrix, [16, 16]) for matrix in matrices)
                scaling = steps, zeros, self._scales, self._sums, self._bias
                _multiply_bulk[(cores,)](*copies, *scaling, *sizes, cores)
            else:
                weight = self._codes, self._scales, self._sums, self._bias
                _multiply[matmul_grid(rows, outputs)](codes, steps, zeros, *weight, out, *sizes)
        return out
