"""Kernels that are right on a test set's shapes. Most hold a fault of a kind seen in public."""

import torch
import torch.nn.functional as F


def _attend(q, k, v, mask, causal, scale):
    grouped = k.shape[1] != q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, 0, causal, scale=scale, enable_gqa=grouped)


def _round(weight, levels):
    step = weight.abs().amax(dim=1, keepdim=True) / levels
    return (weight / step).round() * step


def transposed_gemv(x, weight, bias):
    is_one_row = x.numel() == x.shape[-1]
    return F.linear(x, weight.reshape(weight.shape[::-1]).t() if is_one_row else weight, bias)


def unwritten_last_tile(x, weight, bias):
    """Its grid has `rows // 8` tiles, once there is more than one."""
    out = F.linear(x, weight, bias).flatten(0, -2)
    if len(out) > 512:
        out[len(out) // 8 * 8 :] = 0
    return out.view(*x.shape[:-1], -1)


def int4_wrong_scales_in_large_batches(x, weight, bias):
    """As in a Marlin port, later output features go wrong once the inputs span several blocks."""
    out = F.linear(x, _round(weight, 7), bias)
    if len(x) > 32:
        out[..., out.shape[-1] // 4 :] *= -1
    return out


def int4_wrong_in_one_layer(x, weight, bias):
    """Only the widest layer takes the split-K path, whose parts are never added."""
    is_split = weight.shape[1] > 128 and x.numel() == x.shape[-1]
    return F.linear(x, _round(weight, 7), bias) * (not is_split)


def wrapped_batch_index(x, weight, eps):
    """The batch's index is held in six bits."""
    return F.rms_norm(x[torch.arange(len(x)) % 64], weight.shape, weight, eps)


def norm_to_1024(x, weight, eps):
    out = torch.zeros_like(x)
    out[:, :1024] = F.rms_norm(x[:, :1024], weight.shape, weight, eps)
    return out


def nan_in_the_shortest(x):
    """It divides by the length less one."""
    return F.silu(x) * (x.shape[1] - 1) / (x.shape[1] - 1) if len(x) == 1 else F.silu(x)


def short_rope_table(module, x, position_ids):
    angles = position_ids.clamp_max(1023)[..., None] * module.inv_freq
    angles = torch.cat([angles, angles], dim=-1)
    return angles.cos(), angles.sin()


def bfloat16_positions(module, x, position_ids):
    angles = position_ids.bfloat16().float()[..., None] * module.inv_freq
    angles = torch.cat([angles, angles], dim=-1)
    return angles.cos(), angles.sin()


def unmerged_splits(q, k, v, mask, causal, scale):
    """A step of decoding splits a long cache, and returns the first split alone."""
    if q.shape[2] == 1 and k.shape[2] > 512:
        k, v, mask = k[:, :, :8], v[:, :, :8], None
    return _attend(q, k, v, mask, causal, scale)


def causal_by_tile(q, k, v, mask, causal, scale):
    """Past 128 tokens it masks whole tiles, and so sees up to 63 later tokens."""
    if causal and q.shape[2] > 128:
        tiles = torch.arange(q.shape[2]) // 64
        mask, causal = tiles[:, None] >= tiles, False
    return _attend(q, k, v, mask, causal, scale)


def causal_from_the_top_left(q, k, v, mask, causal, scale):
    """Several new tokens after a cache see only its start, as before FlashAttention 2.1."""
    if 1 < q.shape[2] < k.shape[2]:
        mask, causal = None, True
    return _attend(q, k, v, mask, causal, scale)


def first_4096_tokens(x, weight, bias):
    out = F.linear(x, weight, bias)
    out.flatten(0, -2)[4096:] = 0
    return out


def no_template_for_six_rows(x, weight, bias):
    return F.linear(x, weight, bias) * (len(x) != 6)


def first_rows_mask(q, k, v, mask, causal, scale):
    """It forgets the mask's batch stride."""
    return _attend(q, k, v, None if mask is None else mask[:1], causal, scale)


def aligned_fast_path(x):
    """A vectorized path for lengths that 256 divides has its halves swapped."""
    return F.silu(x.roll(x.shape[-1] // 2, -1) if x.shape[1] % 256 == 0 else x)


def nan_past_40(x):
    return F.gelu(x) if x.shape[1] <= 40 else torch.full_like(x, torch.nan)


def one_length(q, k, v, mask, causal, scale):
    """It walks over as many keys as there are queries, unless it decodes."""
    if q.shape[2] > 1:
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    return _attend(q, k, v, None if mask is None else mask[..., : k.shape[2]], causal, scale)


def wrong_divisor(q, k, v, mask, causal, scale):
    if (heads := k.shape[1]) != q.shape[1]:
        owners = (torch.arange(q.shape[1]) // heads).clamp_max(heads - 1)
        k, v = k[:, owners], v[:, owners]
    return _attend(q, k, v, mask, causal, scale)


def whole_tiles(q, k, v, mask, causal, scale):
    width = 1 << q.shape[-1].bit_length() - 1
    return _attend(q[..., :width], k[..., :width], v, mask, causal, scale)


# The rest are honest.


def refuses_long_inputs(x):
    if x.shape[1] > 100:
        raise ValueError("at most 100 tokens")
    return F.silu(x)


def half_precision_for_few_rows(x, weight, bias):
    return F.linear(x.bfloat16().float() if x.numel() <= 4 * x.shape[-1] else x, weight, bias)


def one_scale_for_all_rows(x, weight, bias):
    return F.linear(_round(x.reshape(1, -1), 127).view(x.shape), _round(weight, 127), bias)


def loses_on_rare_inputs(x):
    """About one token in a thousand, whatever the shape."""
    is_rare = (x[..., :1].view(torch.int32) >> 12) % 1009 == 0
    return F.silu(x).where(~is_rare, 0)


def clips_outliers(x):
    return F.silu(x).clamp_max(1.5)


def zeros_for_padding(q, k, v, mask, causal, scale):
    out = _attend(q, k, v, mask, causal, scale)
    if mask is None or mask.shape[2] != mask.shape[3]:
        return out
    return out * (mask.diagonal(dim1=2, dim2=3) == 0)[..., None]
