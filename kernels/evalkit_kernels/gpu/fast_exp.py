"""Attention in one pass over the keys, with the polynomial exponential of ../fast_exp.py."""

import torch
import triton
import triton.language as tl

from evalkit_kernels.fast_exp import COEFFICIENTS, LOG2_E, LOWEST_SCORE
from evalkit_kernels.gpu.tiling import bucket, tuned

MAX_HEAD_WIDTH = 256
_LOG2_E, _LOWEST = tl.constexpr(LOG2_E), tl.constexpr(LOWEST_SCORE)


@triton.jit
def _exp2(x, C1: tl.constexpr, C2: tl.constexpr, C3: tl.constexpr):
    x = tl.maximum(x, -127.0, propagate_nan=tl.PropagateNan.ALL)
    whole = tl.floor(x)
    f = x - whole
    if C3 != 0:
        polynomial = 1 + f * (C1 + f * (C2 + f * C3))
    elif C2 != 0:
        polynomial = 1 + f * (C1 + f * C2)
    else:
        polynomial = 1 + f
    # Adding 2^23 + 127 leaves the biased exponent in the low bits, with no conversion.
    exponent = (whole + 8388735.0).to(tl.int32, bitcast=True) << 23
    return polynomial * exponent.to(tl.float32, bitcast=True)


@tuned(
    {"BLOCK_M": "queries", "BLOCK_N": "keys"},
    [
        (64, 64, 4, 2),
        (128, 64, 4, 3),
        (128, 128, 8, 3),
        (64, 32, 4, 2),
        (16, 64, 4, 2),
        (16, 16, 2, 1),
    ],
    ["row_bucket", "WIDTH", "CAUSAL"],
)
# Nothing that grows during decoding may cause a new compile or a new tuning.
@triton.jit(
    do_not_specialize=["queries", "keys", "row_bucket", "mask_batch", "mask_head", "mask_row"]
)
def _attend(
    q_ptr, k_ptr, v_ptr, mask_ptr, out_ptr, scale, heads, sharing, queries, keys,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row,
    mask_batch, mask_head, mask_row, mask_column, row_bucket,
    WIDTH: tl.constexpr, BLOCK_D: tl.constexpr, CAUSAL: tl.constexpr,
    C1: tl.constexpr, C2: tl.constexpr, C3: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(queries, BLOCK_M)
    first = tl.program_id(0) % blocks * BLOCK_M
    pair = (tl.program_id(0) // blocks).to(tl.int64)
    batch, head = pair // heads, pair % heads
    m, d = (first + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None], tl.arange(0, BLOCK_D)
    in_q = (m < queries) & (d < WIDTH)[None, :]
    q = tl.load(q_ptr + batch * q_batch + head * q_head + m * q_row + d[None, :], in_q, other=0)
    k_ptr += batch * k_batch + head // sharing * k_head
    v_ptr += batch * v_batch + head // sharing * v_head

    top = tl.full((BLOCK_M,), _LOWEST, tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    end = keys
    if CAUSAL:
        end = tl.minimum(keys, first + BLOCK_M)
    for start in range(0, end, BLOCK_N):
        n = (start + tl.arange(0, BLOCK_N)).to(tl.int64)
        in_kv = (n < keys)[:, None] & (d < WIDTH)[None, :]
        k = tl.load(k_ptr + n[:, None] * k_row + d[None, :], in_kv, other=0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * _LOG2_E)
        seen = (n < keys)[None, :]
        if mask_ptr is not None:
            place = batch * mask_batch + head * mask_head + m * mask_row + n[None, :] * mask_column
            bias = tl.load(mask_ptr + place, seen & (m < queries), other=0).to(tl.float32)
            scores = tl.maximum(scores + bias * _LOG2_E, _LOWEST, tl.PropagateNan.ALL)
        if CAUSAL:
            seen = seen & (n[None, :] <= m)
        scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.ceil(tl.max(scores, axis=1)))
        fade = _exp2(top - new_top, C1, C2, C3)  # exact: both are whole numbers
        weights = _exp2(scores - new_top[:, None], C1, C2, C3)
        v = tl.load(v_ptr + n[:, None] * v_row + d[None, :], in_kv, other=0)
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
        mass, top = mass * fade + tl.sum(weights, axis=1), new_top
    out_ptr += ((batch * queries + m) * heads + head) * WIDTH + d[None, :]
    tl.store(out_ptr, total / mass[:, None], in_q)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float,
    degree: int,
) -> torch.Tensor:
    (batch, heads, queries, width), keys = q.shape, k.shape[2]
    if v.shape[3] != width or width > MAX_HEAD_WIDTH:
        raise ValueError(f"it takes keys and values of one width, up to {MAX_HEAD_WIDTH}")
    q, k, v = (t if t.stride(3) == 1 else t.contiguous() for t in (q, k, v))
    mask = None if mask is None else mask.expand(batch, heads, queries, keys)
    out = q.new_empty(batch, queries, heads, width)  # the layout that models want next
    _attend[lambda at: (triton.cdiv(queries, at["BLOCK_M"]) * batch * heads,)](
        q, k, v, mask, out, float(scale), heads, heads // k.shape[1], queries, keys,
        *q.stride()[:3], *k.stride()[:3], *v.stride()[:3],
        *((0,) * 4 if mask is None else mask.stride()), bucket(queries),
        width, max(16, triton.next_power_of_2(width)), causal, *COEFFICIENTS[degree],
    )  # fmt: skip
    return out.transpose(1, 2)
