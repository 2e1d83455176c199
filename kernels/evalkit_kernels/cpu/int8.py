"""The int8 matmul of int8_cpu.py: whole on x86, and the passes around oneDNN's anywhere."""

import numpy as np
from numba import float32, int64

from evalkit_kernels.cpu.launching import barrier, inlined, kernel, my_share, round_up
from evalkit_kernels.cpu.vectors import (
    LANES,
    Bytes,
    Floats,
    Ints,
    add_products,
    as_ints,
    full,
    full_ints,
    highest,
    load,
    prefetch,
    registers,
    store,
    to_floats,
    total,
    where_less,
)
from evalkit_kernels.quantize import TOKEN_LEVELS

_TILE_ROWS = 8 if LANES == 32 else 4
# The codes that each panel meets in turn, few enough to stay in the second-level cache.
_CHUNK_BYTES = 192 << 10
# Each chunk reads the whole weight, which takes as long as multiplying by a few dozen rows.
_FEWEST_ROWS = 64


@inlined
def _read(row, factors, i, left):
    return load(row + i, left) * load(factors + i, left) if factors else load(row + i, left)


@inlined
def _quantize(x, factors, rows, width, codes, depth, scaling):
    """Write each row's codes, `depth` apart, and its step and zero. `factors` may be null."""
    for r in my_share(rows):
        # `flaws` stay 0 unless a value is NaN or infinite, and then carry that to the output.
        row, lows, highs, flaws = x + r * width, full(0), full(1e-30), full(0)
        for i in range(0, width, LANES):
            own = _read(row, factors, i, width - i)
            lows, highs = where_less((own, lows), own, lows), where_less((highs, own), own, highs)
            flaws += own * 0
        low = -highest(0 - lows)
        step = (highest(highs) - low) / float32(TOKEN_LEVELS)
        zero = np.floor(low / step)
        scaling[2 * r], scaling[2 * r + 1] = step + total(flaws), zero
        for i in range(0, width, LANES):
            own = _read(row, factors, i, width - i)
            store(codes + r * depth + i, own / step - zero, width - i)


@kernel(Floats, Floats, int64, int64, Bytes, Floats)
def quantize(call):
    x, factors, rows, width, codes, scaling = call[0]
    _quantize(x, factors, rows, width, codes, width, scaling)


@kernel(Floats, int64, int64, Floats, Floats, Floats, Floats)
def finish(call):
    """Scale oneDNN's product, which `out` may be."""
    product, rows, width, scaling, sums, bias, out = call[0]
    for r in my_share(rows):
        step, zero = scaling[2 * r], scaling[2 * r + 1]
        for i in range(0, width, LANES):
            at, left = r * width + i, width - i
            own = load(product + at, left) + zero * load(sums + i, left)
            store(out + at, own * step + load(bias + i, left), left)


@inlined
def _multiply_tile(rows, codes, scaling, fours, panel, terms, out, outputs, columns):
    """Multiply by one panel, whose `terms` are its scales, sums and bias."""
    sums = registers(full_ints(0), _TILE_ROWS)
    for k in range(fours):
        own = load(panel + k * LANES)
        prefetch(panel + (k + 32) * LANES)
        for r in range(_TILE_ROWS):  # only a loop of constant length is unrolled
            if r < rows:
                sums[r] = add_products(sums[r], full_ints(codes[r * fours + k]), own)
    for r in range(_TILE_ROWS):
        if r < rows:
            product = to_floats(sums[r]) * load(terms) + scaling[2 * r + 1] * load(terms + LANES)
            store(out + r * outputs, product * scaling[2 * r] + load(terms + 2 * LANES), columns)


@kernel(Floats, Floats, int64, int64, Ints, Floats, int64, Floats, Bytes, Floats)
def linear(call):
    """Multiply by `packed` (panels, depth / 4, LANES, 4), with `terms` (panels, 3, LANES)."""
    x, factors, rows, width, packed, terms, outputs, scaling, codes, out = call[0]
    fours = (width + 3) // 4  # codes past the width meet zero weights
    _quantize(x, factors, rows, width, codes, 4 * fours, scaling)
    barrier()
    chunk = round_up(max(_CHUNK_BYTES // (4 * fours), _FEWEST_ROWS), _TILE_ROWS)
    for first in range(0, rows, chunk):
        for panel in my_share((outputs + LANES - 1) // LANES):
            n, r = panel * LANES, first
            while r < min(rows, first + chunk):
                tile = (
                    as_ints(codes) + r * fours, scaling + 2 * r, fours, packed + n * fours,
                    terms + 3 * n, out + r * outputs + n, outputs, outputs - n,
                )  # fmt: skip
                if rows - r >= _TILE_ROWS:
                    _multiply_tile(_TILE_ROWS, *tile)
                    r += _TILE_ROWS
                elif rows - r >= 4:
                    _multiply_tile(4, *tile)
                    r += 4
                elif rows - r >= 2:
                    _multiply_tile(2, *tile)
                    r += 2
                else:
                    _multiply_tile(1, *tile)
                    r += 1
