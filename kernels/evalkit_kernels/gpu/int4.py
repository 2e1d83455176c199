"""Matmuls that read int4 weights, and widen them in registers.

Codes are stored four to an int16. With Q a quarter of a group, code j of its element i is input
j * Q + i: one mask then gives the codes for a contiguous run of x.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from evalkit_kernels.gpu.tiling import (
    INTERPRETED,
    VECTOR_ROWS,
    as_rows,
    bucket,
    cdiv,
    direct_launch,
    matmul_grid,
    row_tiles,
    store_with_bias,
    tile_corner,
    tuned,
)
from evalkit_kernels.quantize import Int4Weight, quantize_int4

_HAS_PTX = tl.constexpr(not INTERPRETED)
# code - 8, for two codes at a time: each is set into 1024 in float16, or into 128 in bfloat16.
_PTX = """{{.reg .b32 a, one, offset; mov.b32 one, {}; mov.b32 offset, {}; shr.b32 a, $1, {shift};
lop3.b32 a, a, 0x000f000f, {}, 0xea; fma.rn.{} $0, a, one, offset;}}"""
_FLOAT16_PTX, _BFLOAT16_PTX = (
    tl.constexpr(tuple(_PTX.format(*constants, shift=4 * j) for j in range(4)))
    for constants in (
        ("0x3c003c00", "0xe408e408", "0x64006400", "f16x2"),
        ("0x3f803f80", "0xc308c308", "0x43004300", "bf16x2"),
    )
)
# With few rows, the inputs are split into parts until there are about this many tiles.
_BUSY_TILES, _MOST_PARTS = 512, 8


@triton.jit
def _widened(packed, J: tl.constexpr, scale, middle):
    """Dequantize code J by setting it into a float's mantissa: integer conversion is slow."""
    if _HAS_PTX and scale.dtype != tl.float32:
        ptx: tl.constexpr = (_FLOAT16_PTX if scale.dtype == tl.float16 else _BFLOAT16_PTX)[J]
        centred = tl.inline_asm_elementwise(ptx, "=r,r", [packed], scale.dtype, True, 2)
    else:
        bits = (packed.to(tl.int32) >> 4 * J) & 15 | 0x4B000000
        centred = (bits.to(tl.float32, bitcast=True) - 8388616.0).to(scale.dtype)
    return tl.fma(centred, scale, middle)


@triton.jit
def _for_each_code(values_ptr, place, inside, Q: tl.constexpr):
    values = tl.load(values_ptr + place, mask=inside, other=0)
    wide = tl.broadcast_to(values[:, :, None], (values.shape[0], values.shape[1], Q))
    return tl.reshape(wide, (values.shape[0], values.shape[1] * Q))


@tuned(
    {"BLOCK_M": "rows", "BLOCK_N": "outputs", "BLOCK_K": "width"},
    [
        (16, 64, 256, 4, 3),
        (16, 64, 128, 4, 4),
        (16, 128, 128, 4, 3),
        (64, 64, 128, 4, 3),
        (64, 128, 128, 4, 3),
        (128, 128, 128, 8, 3),
    ],
    ["row_bucket", "outputs", "width", "Q"],
)
@triton.jit(do_not_specialize=["rows", "row_bucket"])
def _int4_matmul(
    x_ptr, packed_ptr, scales_ptr, middles_ptr, bias_ptr, out_ptr,
    rows, outputs, width, groups, row_stride, row_bucket,
    Q: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Multiply a tile. The grid's second axis splits the inputs, each part to its own output."""
    top, left = tile_corner(tl.program_id(0), rows, outputs, BLOCK_M, BLOCK_N)
    m, n = top.to(tl.int64) + tl.arange(0, BLOCK_M), left + tl.arange(0, BLOCK_N)
    STEP: tl.constexpr = max(BLOCK_K // (4 * Q), 16 // Q, 1)
    x_ptrs, skipped = x_ptr + m[:, None] * row_stride, left.to(tl.int64) * groups
    first_group = (tl.minimum(n, outputs - 1) - left)[:, None] * groups
    packed_ptr += skipped * Q
    scales_ptr, middles_ptr = scales_ptr + skipped, middles_ptr + skipped
    i = tl.arange(0, STEP * Q)
    # Transposed: the weights then fill a tensor core's wide side, and stay in registers.
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(tl.program_id(1) * STEP, groups, tl.num_programs(1) * STEP):
        group, element = start + tl.arange(0, STEP)[None, :], start * Q + i[None, :]
        packed = tl.load(packed_ptr + first_group * Q + element, mask=element < groups * Q, other=0)
        scale = _for_each_code(scales_ptr, first_group + group, group < groups, Q)
        middle = _for_each_code(middles_ptr, first_group + group, group < groups, Q)
        run = tl.max_contiguous(tl.multiple_of((start + i // Q) * 4 * Q + i % Q, Q), Q)
        for j in tl.static_range(4):
            k = (run + j * Q)[None, :]
            x = tl.load(x_ptrs + k, mask=(m < rows)[:, None] & (k < width), other=0)
            w = _widened(packed, j, scale, middle)
            total = tl.dot(w.to(x.dtype), tl.trans(x), total, input_precision="ieee")
    out_ptr += tl.program_id(1) * rows * outputs
    store_with_bias(out_ptr, tl.trans(total), bias_ptr, m, n, rows, outputs)


@triton.jit(do_not_specialize=["rows"])
def _add_parts(
    parts_ptr, bias_ptr, out_ptr, rows, outputs, PARTS: tl.constexpr, ROWS: tl.constexpr
):
    """Sum the parts in a fixed order, which atomic sums would not have."""
    m, n = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(0) * 512 + tl.arange(0, 512)
    total, inside = tl.zeros((ROWS, 512), tl.float32), (m < rows)[:, None] & (n < outputs)[None, :]
    for part in tl.static_range(PARTS):
        total += tl.load(parts_ptr + (part * rows + m[:, None]) * outputs + n[None, :], mask=inside)
    store_with_bias(out_ptr, total, bias_ptr, m, n, rows, outputs)


@tuned(
    {"BLOCK_N": "band", "RUNS": "step"},
    [(8, 64, 2, 1), (4, 128, 4, 1), (8, 128, 4, 1), (4, 64, 2, 1), (4, 32, 1, 1), (8, 32, 1, 1)],
    ["outputs", "width", "Q"],
)
@triton.jit
def _int4_vector(
    x_ptr, words_ptr, scales_ptr, middles_ptr, bias_ptr, out_ptr,
    outputs, width: tl.constexpr, groups: tl.constexpr, row_stride, band, step,
    Q: tl.constexpr, BLOCK_N: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """Multiply one row. A thread reads a run of 32 codes from each output, as four int32."""
    EACH: tl.constexpr = Q // 8
    left = tl.program_id(0) * BLOCK_N
    n = left + tl.arange(0, BLOCK_N)
    x_ptr += tl.program_id(1).to(tl.int64) * row_stride
    # Only the first output's offset takes 64 bits, which saves registers.
    skipped, first_group = left.to(tl.int64) * groups, (tl.minimum(n, outputs - 1) - left) * groups
    words_ptr, first_group = words_ptr + skipped * 4 * EACH, first_group[None, :]
    scales_ptr, middles_ptr = scales_ptr + skipped, middles_ptr + skipped
    total = tl.zeros((RUNS, BLOCK_N), tl.float32)
    for start in range(0, groups * EACH, RUNS):
        run = start + tl.arange(0, RUNS)[:, None]
        inside, word = run < groups * EACH, 4 * (first_group * EACH + run)[:, :, None]
        low = tl.load(words_ptr + word + tl.arange(0, 4), mask=inside[:, :, None], other=0)
        scale = tl.load(scales_ptr + first_group + run // EACH, mask=inside, other=0)
        middle = tl.load(middles_ptr + first_group + run // EACH, mask=inside, other=0)
        high, k = low >> 16, run // EACH * 4 * Q + run % EACH * 8 + tl.arange(0, 8)[None, :]
        dots, sums = tl.zeros((RUNS, BLOCK_N, 4), tl.float32), tl.zeros((RUNS, 4), tl.float32)
        for j in tl.static_range(4):
            x = tl.load(x_ptr + k + j * Q, mask=k + j * Q < width, other=0).to(tl.float32)
            even, odd = tl.split(tl.reshape(x, (RUNS, 4, 2)))
            sums += even + odd
            # A masked code, read as a float, is code * 16^j * 2^-149: no conversion is needed.
            mask, lift = 15 << 4 * j, 2.0**64 / 16**j
            dots = tl.fma((low & mask).to(tl.float32, bitcast=True), (even * lift)[:, None], dots)
            dots = tl.fma((high & mask).to(tl.float32, bitcast=True), (odd * lift)[:, None], dots)
        inputs = tl.sum(sums, axis=1)[:, None]
        total += (tl.sum(dots, axis=2) * 2.0**85 - 8 * inputs) * scale + inputs * middle
    result = tl.sum(total, axis=0)
    if bias_ptr is not None:
        result += tl.load(bias_ptr + n, mask=n < outputs)
    tl.store(out_ptr + tl.program_id(1) * outputs + n, result, mask=n < outputs)


@triton.jit
def _widen_int4(
    packed_ptr, scales_ptr, middles_ptr, out_ptr, groups, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Dequantize the whole weight, with one group to a row."""
    group = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    Q: tl.constexpr = COLUMNS // 4
    i, inside = tl.arange(0, Q)[None, :], group < groups
    packed = tl.load(packed_ptr + group * Q + i, mask=inside)
    scale, middle = tl.load(scales_ptr + group, inside), tl.load(middles_ptr + group, inside)
    for j in tl.static_range(4):
        weight = _widened(packed, j, scale, middle)
        tl.store(out_ptr + group * COLUMNS + j * Q + i, weight, mask=inside)


class Int4Weights:
    def __init__(
        self, weight: torch.Tensor | Int4Weight, bias: torch.Tensor | None, group: int
    ) -> None:
        quantized = quantize_int4(weight, group, weight.dtype)
        # Each byte holds inputs i and i + group / 2.
        first, second = quantized.packed.chunk(2, dim=2)
        pairs = [first & 15 | second << 4, first >> 4 | second & 0xF0]
        self._packed = torch.stack(pairs, dim=3).flatten(2).view(torch.int16)
        self._scales, self._middles = quantized.scales.contiguous(), quantized.middles.contiguous()
        self._bias = None if bias is None else bias.contiguous()
        self.nbytes = quantized.nbytes
        # By the shape and dtype of a lone row: its launcher, and the arguments around the output.
        self._direct: dict[tuple[torch.Size, torch.dtype], Any] = {}

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        is_aligned = x.is_contiguous() and not x.data_ptr() % 16
        if is_aligned and (direct := self._direct.get((x.shape, x.dtype))):
            launch, shape, weights, sizes = direct
            launch(x, *weights, out := x.new_empty(shape), *sizes)
            return out
        tokens = as_rows(x)
        (rows, width), (outputs, groups, quarter) = tokens.shape, self._packed.shape
        out = x.new_empty(*x.shape[:-1], outputs)
        scaling, sizes = (self._scales, self._middles), (outputs, width, groups, tokens.stride(0))
        if rows > VECTOR_ROWS:
            tiles = cdiv(bucket(rows), 64) * cdiv(outputs, 64)
            parts = max(1, min(_MOST_PARTS, _BUSY_TILES // tiles, width // 512))
            partial = x.new_empty(parts, rows, outputs, dtype=torch.float32) if parts > 1 else out
            _int4_matmul[matmul_grid(rows, outputs, parts)](
                tokens, self._packed, *scaling, None if parts > 1 else self._bias, partial,
                rows, *sizes, bucket(rows), quarter,
            )  # fmt: skip
            if parts > 1:
                height = min(bucket(rows), 1024) if INTERPRETED else 1
                grid = cdiv(outputs, 512), cdiv(rows, height)
                _add_parts[grid](partial, self._bias, out, rows, outputs, parts, height)
        elif rows:
            # band and step only size the interpreter's blocks, which have three dimensions here.
            band, step = min(outputs, 512), min(width // 32, 256)
            weights = self._packed.view(torch.int32), *scaling, self._bias
            rest = *sizes, band, step, quarter

            def bands(at: Any) -> tuple[int, int]:
                return cdiv(outputs, at["BLOCK_N"]), rows

            compiled = _int4_vector[bands](tokens, *weights, out, *rest)
            if is_aligned and (found := direct_launch(_int4_vector, compiled, bands)):
                self._direct[x.shape, x.dtype] = found[0], out.shape, weights, (*rest, *found[1])
        return out

    def by_torch(self, x: torch.Tensor) -> torch.Tensor:
        """Widen the whole weight and let torch multiply, which pays with many rows."""
        outputs, groups, quarter = self._packed.shape
        weight = x.new_empty(outputs, groups * 4 * quarter)
        grid, settings = row_tiles(outputs * groups, 4 * quarter)
        tensors = self._packed, self._scales, self._middles, weight
        _widen_int4[grid](*tensors, outputs * groups, **settings)
        return F.linear(x, weight[:, : x.shape[-1]], self._bias)
