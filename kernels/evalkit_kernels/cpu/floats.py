"""Float32 kernels that each do in one call what torch does in several, or more slowly."""

import math

from numba import float32, int64

from evalkit_kernels.cpu.launching import inlined, kernel, my_share
from evalkit_kernels.cpu.vectors import (
    LANES,
    ROUNDING_SHIFT,
    Floats,
    full,
    highest,
    load,
    load_bfloat16,
    power_of_two,
    registers,
    store,
    total,
    where_less,
)

_TILE_ROWS, _TILE_OUTPUTS = (4, 3) if LANES == 32 else (2, 3)
_TILE = _TILE_ROWS * _TILE_OUTPUTS


@inlined
def dot(a, b, width):
    sums = full(0)
    for i in range(0, width, LANES):
        sums += load(a + i, width - i) * load(b + i, width - i)
    return total(sums)


@inlined
def largest(values, count):
    """Return the largest value, and pass over NaN."""
    tops, whole = full(-math.inf), count // LANES * LANES
    for i in range(0, whole, LANES):
        tops = where_less((tops, load(values + i)), load(values + i), tops)
    top = highest(tops)
    for i in range(whole, count):
        top = values[i] if values[i] > top else top
    return top


@inlined
def exponential(x):
    """Return exp(x) for x <= 0. Below -60 it is 0, as subnormal products are very slow."""
    shifted = x * 1.44269504 + ROUNDING_SHIFT
    n = shifted - ROUNDING_SHIFT
    r = x - n * 0.693359375 + n * 2.12194440e-4
    series = ((r * (1 / 720) + 1 / 120) * r + 1 / 24) * r + 1 / 6
    series = ((series * r + 0.5) * r + 1) * r + 1
    return where_less((x, -60.0), 0, series * power_of_two(shifted))


@inlined
def _multiply_tile(halved, rows, x, width, weight, bias, n, apart, outputs, out):
    """Compute outputs that lie `apart`: memory gives several distant runs faster than one."""
    sums, whole = registers(full(0), _TILE), width // LANES * LANES
    for k in range(0, whole, LANES):
        for c in range(_TILE_OUTPUTS):
            at = min(n + c * apart, outputs - 1) * width
            own = load_bfloat16(weight + (at >> 1) + (k >> 1)) if halved else load(weight + at + k)
            for r in range(_TILE_ROWS):  # only a loop of constant length is unrolled
                if r < rows:
                    sums[r * _TILE_OUTPUTS + c] += load(x + r * width + k) * own
    found = registers(float32(0), _TILE)
    for number in range(_TILE):
        if number < rows * _TILE_OUTPUTS:
            found[number] = total(sums[number])
    for c in range(_TILE_OUTPUTS):
        output = min(n + c * apart, outputs - 1)
        for r in range(rows):
            rest = (
                dot(x + r * width + whole, weight + output * width + whole, width - whole)
                if whole < width
                else float32(0)
            )
            rest += bias[output] if bias else float32(0)
            out[r * outputs + output] = found[r * _TILE_OUTPUTS + c] + rest


@inlined
def _multiply(halved, x, rows, width, weight, bias, outputs, out):
    apart = (outputs + _TILE_OUTPUTS - 1) // _TILE_OUTPUTS
    for n in my_share(apart):
        r = 0
        while r < rows:
            tile = x + r * width, width, weight, bias, n, apart, outputs, out + r * outputs
            if rows - r >= _TILE_ROWS:
                _multiply_tile(halved, _TILE_ROWS, *tile)
                r += _TILE_ROWS
            else:
                _multiply_tile(halved, 1, *tile)
                r += 1


@kernel(Floats, int64, int64, Floats, Floats, int64, Floats)
def linear(call):
    """Multiply few rows, for which it reads the weight once."""
    _multiply(False, *call[0])


@kernel(Floats, int64, int64, Floats, Floats, int64, Floats)
def halved_linear(call):
    """Do the same with a weight in bfloat16, whose width is a whole number of vectors."""
    _multiply(True, *call[0])


@kernel(Floats, int64, int64, Floats, Floats, int64, Floats, float32)
def rescore(call):
    """Compute again, from the float weight, each logit within `margin` of its row's largest."""
    x, rows, width, weight, bias, outputs, logits, margin = call[0]
    for r in my_share(rows):
        own = logits + r * outputs
        least = largest(own, outputs) - margin
        for first in range(0, outputs, LANES):
            if outputs - first < LANES or not highest(load(own + first)) < least:
                for n in range(first, min(first + LANES, outputs)):
                    if own[n] >= least:
                        exact = dot(x + r * width, weight + n * width, width)
                        own[n] = exact + (bias[n] if bias else float32(0))


@kernel(Floats, int64, int64, Floats, float32, Floats)
def rmsnorm(call):
    x, rows, width, weight, eps, out = call[0]
    for r in my_share(rows):
        row = x + r * width
        scale = 1 / math.sqrt(dot(row, row, width) / width + eps)
        for i in range(0, width, LANES):
            left = width - i
            store(out + r * width + i, load(row + i, left) * scale * load(weight + i, left), left)


@kernel(Floats, Floats, int64, int64, Floats, Floats, float32, Floats)
def layernorm(call):
    """Add `update`, unless it is null, to x in place, and normalize that."""
    x, update, rows, width, weight, bias, eps, out = call[0]
    for r in my_share(rows):
        row, own, sums = x + r * width, out + r * width, full(0)
        for i in range(0, width, LANES):
            values = load(row + i, width - i)
            if update:
                values += load(update + r * width + i, width - i)
                store(row + i, values, width - i)
            sums += values
        for i in range(0, width, LANES):
            store(own + i, load(row + i, width - i) - total(sums) / width, width - i)
        scale = 1 / math.sqrt(dot(own, own, width) / width + eps)
        for i in range(0, width, LANES):
            scaled = load(own + i, width - i) * scale * load(weight + i, width - i)
            store(own + i, scaled + load(bias + i, width - i), width - i)


@kernel(Floats, int64, Floats)
def gelu(call):
    """Use Abramowitz and Stegun's formula 7.1.26 for erf, which is within 1.5e-7 of it."""
    x, count, out = call[0]
    for number in my_share((count + LANES - 1) // LANES):
        i = number * LANES
        own = load(x + i, count - i)
        t = 1 / (1 + 0.3275911 * 0.5**0.5 * where_less((own, 0.0), 0 - own, own))
        series = ((1.061405429 * t - 1.453152027) * t + 1.421413741) * t - 0.284496736
        tail = 0.5 * (series * t + 0.254829592) * t * exponential(-0.5 * own * own)
        store(out + i, own * where_less((own, 0.0), tail, 1 - tail), count - i)


@kernel(Floats, int64, Floats)
def gelu_tanh(call):
    x, count, out = call[0]
    for number in my_share((count + LANES - 1) // LANES):
        i = number * LANES
        own = load(x + i, count - i)
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        twice = 1.59576912 * (own + 0.044715 * own * own * own)
        small = exponential(where_less((0.0, twice), 0 - twice, twice))
        store(out + i, own * where_less((0.0, twice), 1, small) / (1 + small), count - i)


@kernel(Floats, int64, int64, int64, Floats, Floats, int64, Floats)
def rotate(call):
    """Rotate (tokens, heads, width), by tables that have `places` rows and then repeat."""
    x, tokens, heads, width, cosines, sines, places, out = call[0]
    half = width // 2
    for row in my_share(tokens * heads):
        for i in range(0, half, LANES):
            at, place, left = row * width + i, row // heads % places * width + i, half - i
            a, b = load(x + at, left), load(x + at + half, left)
            cos, sin = cosines + place, sines + place
            store(out + at, a * load(cos, left) - b * load(sin, left), left)
            store(out + at + half, b * load(cos + half, left) + a * load(sin + half, left), left)
