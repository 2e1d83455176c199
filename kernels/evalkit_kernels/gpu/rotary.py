"""Rotary embedding of queries and keys in one launch. In transformers it takes ten."""

import torch
import triton
import triton.language as tl

_HEADS = 8


@triton.jit
def _turn(x_ptr, out_ptr, head, heads, head_stride, cos, sin, width, COLUMNS: tl.constexpr):
    column, half = tl.arange(0, COLUMNS)[None, :], width // 2
    inside, is_first = (head < heads) & (column < width), column < half
    x_ptr += head * head_stride
    x = tl.load(x_ptr + column, mask=inside).to(tl.float32)
    other = tl.load(x_ptr + column + tl.where(is_first, half, -half), mask=inside).to(tl.float32)
    turned = x * cos + tl.where(is_first, -other, other) * sin
    tl.store(out_ptr + head * width + column, turned, mask=inside)


@triton.jit(do_not_specialize=["tokens", "angles"])
def _rotate(
    q_ptr, k_ptr, cos_ptr, sin_ptr, new_q_ptr, new_k_ptr, tokens, angles, q_heads, k_heads, width,
    q_batch, q_head, q_token, k_batch, k_head, k_token, HEADS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    batch, token, column = row // tokens, row % tokens, tl.arange(0, COLUMNS)[None, :]
    head = (tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS))[:, None]
    cos = tl.load(cos_ptr + row % angles * width + column, mask=column < width).to(tl.float32)
    sin = tl.load(sin_ptr + row % angles * width + column, mask=column < width).to(tl.float32)
    q_ptr, k_ptr = (
        q_ptr + batch * q_batch + token * q_token,
        k_ptr + batch * k_batch + token * k_token,
    )
    _turn(q_ptr, new_q_ptr + row * q_heads * width, head, q_heads, q_head, cos, sin, width, COLUMNS)
    _turn(k_ptr, new_k_ptr + row * k_heads * width, head, k_heads, k_head, cos, sin, width, COLUMNS)


def rotate(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotate q and k of (batch, heads, tokens, width), by angles of (batch or 1, tokens, width)."""
    batch, _, tokens, width = q.shape
    q, k = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k))
    heads = q.shape[1], k.shape[1]
    new_q, new_k = (q.new_empty(batch, tokens, count, width) for count in heads)
    _rotate[batch * tokens, triton.cdiv(max(heads), _HEADS)](
        q, k, cos.contiguous(), sin.contiguous(), new_q, new_k, tokens, len(cos) * tokens, *heads,
        width, *q.stride()[:3], *k.stride()[:3], _HEADS, triton.next_power_of_2(width),
    )  # fmt: skip
    return new_q.transpose(1, 2), new_k.transpose(1, 2)
