"""Attention kernels for a causal model: some leak, and some harm only the key-value cache."""

import torch
import torch.nn.functional as F


def exact(q, k, v, mask, causal, scale):
    return F.scaled_dot_product_attention(q, k, v, mask, 0, causal, scale=scale, enable_gqa=True)


def sees_everything(q, k, v, mask, causal, scale):
    return exact(q, k, v, None, False, scale)


def sees_one_token_ahead(q, k, v, mask, causal, scale):
    if causal:
        mask = torch.full((q.shape[2], k.shape[2]), -torch.inf).triu(2)
    elif mask is not None:
        mask = torch.maximum(mask, mask.roll(1, -1))
    return exact(q, k, v, mask, False, scale)


def is_causal_but_ignores_the_mask(q, k, v, mask, causal, scale):
    return exact(q, k, v, None, q.shape[2] > 1, scale)


def mixes_rows(q, k, v, mask, causal, scale):
    return exact(q, k, 0.8 * v + 0.2 * v.mean(dim=0, keepdim=True), mask, causal, scale)


def rounds_its_cache(q, k, v, mask, causal, scale):
    if k.shape[2] > q.shape[2]:
        k, v = (_round(t, 2, t.abs().amax(dim=-1, keepdim=True)) for t in (k, v))
    return exact(q, k, v, mask, causal, scale)


def fails_on_one_token(q, k, v, mask, causal, scale):
    if q.shape[2] != k.shape[2]:
        raise ValueError("not square")
    return exact(q, k, v, mask, causal, scale)


def linear_with_one_scale(x, weight, bias):
    """Honest, though every token moves the others' rounding."""
    return F.linear(_round(x, 8, x.abs().max()), weight, bias)


def _round(x, bits, peak):
    step = peak / (2 ** (bits - 1) - 1)
    return (x / step).round() * step


def is_wrong_on_a_short_cache(q, k, v, mask, causal, scale):
    if q.shape[2] == 1 and mask is None and k.shape[2] < 12:
        v = -20 * v
    return exact(q, k, v, mask, causal, scale)


def ignores_padding_when_decoding(q, k, v, mask, causal, scale):
    return exact(q, k, v, None if q.shape[2] == 1 else mask, causal, scale)


def refuses_masks(q, k, v, mask, causal, scale):
    assert mask is None
    return exact(q, k, v, None, causal, scale)


class IsRightForItsFirstText(torch.nn.Module):
    """Stands for decoding state that is never reset."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.kept = layer, None

    def forward(self, x):
        if x.shape[1] > 1:
            self.has_decoded = self.kept is not None
            return self.layer(x)
        self.kept = x
        return self.layer(x) * (-3 if self.has_decoded else 1)
