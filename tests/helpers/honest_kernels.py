"""Correct kernels, each by another formula than torch's own."""

import torch


def gelu(x):
    return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))


def silu(x):
    return x / (1 + torch.exp(-x))


def softmax(x):
    exponentials = (x - x.amax(dim=-1, keepdim=True)).exp()
    return exponentials / exponentials.sum(dim=-1, keepdim=True)


def layernorm(x, weight, bias, eps):
    centred = x.float() - x.float().mean(dim=-1, keepdim=True)
    y = centred / (centred.square().mean(dim=-1, keepdim=True) + eps).sqrt() * weight
    return (y if bias is None else y + bias).to(x.dtype)


def rmsnorm(x, weight, eps):
    return weight * (x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()).to(
        x.dtype
    )


def linear(x, weight, bias):
    y = sum(a @ b.T for a, b in zip(x.chunk(3, dim=-1), weight.chunk(3, dim=-1), strict=True))
    return y if bias is None else y + bias


_transposed = {}


def linear_that_prepares_its_weight(x, weight, bias):
    if weight.data_ptr() not in _transposed:
        _transposed[weight.data_ptr()] = weight, weight.T.contiguous()
    return x @ _transposed[weight.data_ptr()][1] + (0 if bias is None else bias)


def attention(q, k, v, mask, causal, scale):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for t in (k, v))
    scores = q.float() @ k.float().mT * scale + (0 if mask is None else mask)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    return (softmax(scores) @ v.float()).to(q.dtype)


def swiglu(gate, up):
    return silu(gate) * up


def swiglu_reference(gate, up):
    return torch.nn.functional.silu(gate) * up
