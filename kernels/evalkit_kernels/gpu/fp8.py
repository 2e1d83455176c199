"""The matmul of ../fp8.py, with each token quantized in one pass over memory."""

import torch
import triton
import triton.language as tl

from evalkit_kernels import fp8
from evalkit_kernels.gpu.tiling import as_rows, row_tiles
from evalkit_kernels.quantize import FP8, FP8_LARGEST

_LARGEST = tl.constexpr(FP8_LARGEST)


@triton.jit(do_not_specialize=["rows"])
def _narrow_tokens(
    x_ptr, codes_ptr, scales_ptr, rows, width, padded, row_stride,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column, is_row = tl.arange(0, COLUMNS)[None, :], row[:, None] < rows
    x = tl.load(x_ptr + row[:, None] * row_stride + column, mask=is_row & (column < width), other=0)
    x = x.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), axis=1), 1e-30) / _LARGEST
    codes = (x * (1 / scale)[:, None]).to(tl.float8e4nv)  # NaN stays NaN
    tl.store(codes_ptr + row[:, None] * padded + column, codes, mask=is_row & (column < padded))
    tl.store(scales_ptr + row, scale, mask=row < rows)


class Fp8Matmul(fp8.Fp8Matmul):
    def _quantize(self, rows: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        rows = as_rows(rows)
        codes = rows.new_empty(len(rows), width, dtype=FP8)
        scales = rows.new_empty(len(rows), dtype=torch.float32)
        grid, settings = row_tiles(len(rows), width)
        _narrow_tokens[grid](rows, codes, scales, *rows.shape, width, rows.stride(0), **settings)
        return codes, scales
