"""Float32 attention, one head to a thread. A head's width is a whole number of vectors."""

import math

from numba import float32, int64

from evalkit_kernels.cpu.floats import exponential, largest
from evalkit_kernels.cpu.launching import inlined, kernel, round_up, thread, threads
from evalkit_kernels.cpu.vectors import (
    LANES,
    Bytes,
    Floats,
    full,
    load,
    registers,
    store,
    to_floats,
    total,
)

TILE_ROWS = 6
# Queries that meet each panel of keys in turn.
_BLOCK = 4 * TILE_ROWS
# Memory gives several distant runs faster than one.
_RUNS = 4
# Its data, and the strides of its batch, head and token. The last dimension has none.
_TENSOR = Floats, int64, int64, int64


def room_for(queries: int, keys: int, width: int) -> int:
    """Return the floats of scratch memory that each thread needs."""
    keys = -(-keys // LANES) * LANES
    return keys if queries < TILE_ROWS else _BLOCK * (keys + LANES + width + 2) + 2 * keys * width


@inlined
def _soften(scores, seen, padded):
    """Leave weights that are not yet divided by their sum, and return what to multiply them by."""
    for j in range(seen, padded):
        scores[j] = -math.inf
    top, sums = largest(scores, padded), full(0)
    top = float32(0) if top == -math.inf else top
    for j in range(0, padded, LANES):
        weights = exponential(load(scores + j) - top)
        store(scores + j, weights)
        sums += weights
    # As in torch, a query that sees no key gives zeros.
    return float32(0) if total(sums) == 0 else float32(1) / total(sums)


@inlined
def _read(rows, j, i):
    """Read a vector of row j, from floats, or from codes with a step and a zero for each row."""
    data, step, is_coded, scaling = rows
    own = to_floats(load(data + j * step + i))
    return (own + scaling[2 * j + 1]) * scaling[2 * j] if is_coded else own


@inlined
def _attend_once(q, k, v, mask, seen, width, scale, scores, out):
    """Attend for one query. It never reads a masked key or its value."""
    while mask and seen and mask[seen - 1] == -math.inf:
        seen -= 1
    apart = (seen + _RUNS - 1) // _RUNS
    for first in range(apart):
        for run in range(_RUNS):
            j = min(first + run * apart, seen - 1)
            score = mask[j] if mask else float32(0)
            if score != -math.inf:
                sums = full(0)
                for i in range(0, width, LANES):
                    sums += load(q + i) * _read(k, j, i)
                score += total(sums) * scale
            scores[j] = score
    share = _soften(scores, seen, round_up(seen, LANES))
    for i in range(0, width, 2 * LANES):
        parts, other = registers(full(0), 2), i + LANES if i + LANES < width else i
        for first in range(apart):
            for run in range(_RUNS):
                j = first + run * apart
                if j < seen and scores[j] != 0:
                    parts[0] += scores[j] * _read(v, j, i)
                    parts[1] += scores[j] * _read(v, j, other)
        store(out + i, parts[0] * share)
        store(out + other, parts[1] * share)


@inlined
def _multiply_tile(a, step, panel, depth, out, out_step):
    sums = registers(full(0), TILE_ROWS)
    for k in range(depth):
        own = load(panel + k * LANES)
        for r in range(TILE_ROWS):
            sums[r] += a[r * step + k] * own
    for r in range(TILE_ROWS):
        store(out + r * out_step, sums[r])


@inlined
def _pack(k, k_step, v, v_step, keys, width, packed_k, packed_v):
    """Copy the keys and values into panels of one vector's width. The last key fills the last."""
    padded = round_up(keys, LANES)
    for j in range(padded):
        own, column = min(j, keys - 1), packed_k + j // LANES * LANES * width + j % LANES
        for i in range(width):
            column[i * LANES] = k[own * k_step + i]
        for i in range(0, width, LANES):
            store(packed_v + i * padded + j * LANES, load(v + own * v_step + i))


@inlined
def _attend_in_blocks(q, k, v, mask, out, steps, sizes, scale, scores):
    (q_step, k_step, v_step, mask_step, out_step), (queries, keys, width, causal) = steps, sizes
    all_keys = round_up(keys, LANES)
    step = all_keys + LANES  # rows a power of two apart would share a set of the cache
    packed_k = scores + _BLOCK * step
    packed_v = packed_k + all_keys * width
    block = packed_v + all_keys * width
    shares = block + _BLOCK * width
    _pack(k, k_step, v, v_step, keys, width, packed_k, packed_v)
    for first in range(0, queries, _BLOCK):
        count = min(_BLOCK, queries - first)
        seen = min(first + count, keys) if causal else keys
        rows, padded = round_up(count, TILE_ROWS), round_up(seen, LANES)
        for r in range(rows):
            own = q + (first + min(r, count - 1)) * q_step
            for i in range(0, width, LANES):
                store(block + r * width + i, load(own + i) * scale)
        for j in range(0, padded, LANES):
            for r in range(0, rows, TILE_ROWS):
                panel = packed_k + j * width
                _multiply_tile(block + r * width, width, panel, width, scores + r * step + j, step)
        for r in range(count):
            row, biases = scores + r * step, mask + (first + r) * mask_step
            for j in range(0, seen if mask else 0, LANES):
                store(row + j, load(row + j) + load(biases + j, seen - j))
            shares[r] = _soften(row, min(first + r + 1, seen) if causal else seen, padded)
        for i in range(0, width, LANES):
            for r in range(0, rows, TILE_ROWS):
                panel = packed_v + i * all_keys
                _multiply_tile(scores + r * step, step, panel, seen, block + r * width + i, width)
        for r in range(count):
            for i in range(0, width, LANES):
                store(out + (first + r) * out_step + i, load(block + r * width + i) * shares[r])


@kernel(*_TENSOR * 4, *[int64] * 7, float32, Floats, int64, Floats)
def attention(call):
    """Attend by q, k, v and a mask or null. The output is (batch, queries, heads, width)."""
    qs, ks, vs, masks = call[0][0:4], call[0][4:8], call[0][8:12], call[0][12:16]
    batch, heads, group, queries, keys, width, causal, scale, scratch, room, outs = call[0][16:]
    scores, steps = scratch + thread() * room, (qs[3], ks[3], vs[3], masks[3], heads * width)
    for pair in range(thread(), batch * heads, threads()):
        b, h = pair // heads, pair % heads
        q, mask = qs[0] + b * qs[1] + h * qs[2], masks[0] + b * masks[1] + h * masks[2]
        k, v = ks[0] + b * ks[1] + h // group * ks[2], vs[0] + b * vs[1] + h // group * vs[2]
        out = outs + (b * queries * heads + h) * width
        if queries >= TILE_ROWS:
            sizes = queries, keys, width, causal
            _attend_in_blocks(q, k, v, mask, out, steps, sizes, scale, scores)
            continue
        for i in range(queries):
            seen = min(i + 1, keys) if causal else keys
            _attend_once(
                q + i * qs[3], (k, ks[3], False, k), (v, vs[3], False, v), mask + i * masks[3],
                seen, width, scale, scores, out + i * heads * width,
            )  # fmt: skip


@kernel(Floats, Bytes, Floats, Bytes, Floats, Floats, *[int64] * 4, float32, Floats, int64, Floats)
def attention_to_codes(call):
    """Attend by one query for each row and head. All is contiguous, and a bias has no heads."""
    qs, k, k_scaling, v, v_scaling, bias = call[0][:6]
    batch, heads, keys, width, scale, scratch, room, outs = call[0][6:]
    for pair in range(thread(), batch * heads, threads()):
        first, mask = pair * keys, bias + pair // heads * keys if bias else bias
        own_k = k + first * width, width, True, k_scaling + 2 * first
        own_v = v + first * width, width, True, v_scaling + 2 * first
        _attend_once(
            qs + pair * width, own_k, own_v, mask,
            keys, width, scale, scratch + thread() * room, outs + pair * width,
        )  # fmt: skip
