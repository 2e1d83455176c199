"""Attention whose softmax takes 2^x as 2^floor(x) times a polynomial in the fraction.

The maximum that is subtracted is rounded up to a whole number. That scales every weight by an exact
power of two, so a kernel that goes block by block gets the same weights as this one.
"""

import math

import torch

LOG2_E = math.log2(math.e)
# By degree, the coefficients of f, f^2 and f^3, after the constant 1. Each polynomial meets 2^f at
# 0 and 1, so there is no step. The largest relative errors are 6.1%, 0.27% and 0.011%.
COEFFICIENTS = {1: (1.0, 0.0, 0.0), 2: (0.66023, 0.33977, 0.0), 3: (0.69543, 0.22631, 0.07826)}
# Scores are kept above this, so that a row with every key masked stays finite.
LOWEST_SCORE = -1e30
_CHUNK_SCORES = 1 << 20


def exp2(x: torch.Tensor, degree: int) -> torch.Tensor:
    """Approximate 2^x for float32 at or below 0. Below -127 it gives 0."""
    x = x.clamp_min(-127)
    whole = x.floor()
    fraction = x.sub_(whole)
    *others, highest = COEFFICIENTS[degree][:degree]
    polynomial = fraction * highest
    for coefficient in reversed(others):
        polynomial.add_(coefficient).mul_(fraction)
    power = whole.int().add_(127).bitwise_left_shift_(23).view(torch.float32)
    return polynomial.add_(1).mul_(power)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float,
    degree: int,
) -> torch.Tensor:
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    k, v = (t.float().repeat_interleave(heads // k.shape[1], dim=1) for t in (k, v))
    mask = None if mask is None else mask.expand(-1, -1, queries, -1)
    step, outputs = max(32, _CHUNK_SCORES // (batch * heads * keys)), []
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        scores = (q[:, :, rows].float() * (scale * LOG2_E)) @ k.mT
        if mask is not None:
            scores.add_(mask[:, :, rows], alpha=LOG2_E).clamp_min_(LOWEST_SCORE)
        if causal:
            ahead = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu_(start + 1)
            scores.masked_fill_(ahead, -torch.inf)
        weights = exp2(scores.sub_(scores.amax(dim=-1, keepdim=True).ceil_()), degree)
        outputs.append((weights @ v).div_(weights.sum(dim=-1, keepdim=True)))
    return torch.cat(outputs, dim=2).to(q.dtype)
