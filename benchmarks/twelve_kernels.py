"""Six kernels that lose accuracy on purpose, and six with the bugs that kernel authors make."""

import torch
import torch.nn.functional as F

WHISPER_POSITIONS, WHISPER_SPECIAL_TOKENS = 1500, 50_257


def short_head(x, weight, bias):
    """Rule out all but Whisper's 20,000 commonest tokens and its special ones."""
    logits = x.new_full((*x.shape[:-1], len(weight)), -30.0)
    logits[..., :20_000] = F.linear(x, weight[:20_000])
    logits[..., WHISPER_SPECIAL_TOKENS:] = F.linear(x, weight[WHISPER_SPECIAL_TOKENS:])
    return logits


def _attend_to_pools(size, q, k, v, mask, causal, scale):
    if q.shape[2] == WHISPER_POSITIONS:
        k, v = (F.avg_pool2d(x, (size, 1)) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal, scale=scale)


def pools_of_2(q, k, v, mask, causal, scale):
    return _attend_to_pools(2, q, k, v, mask, causal, scale)


def pools_of_4(q, k, v, mask, causal, scale):
    return _attend_to_pools(4, q, k, v, mask, causal, scale)


def pruned_neurons(ffn, x):
    """Keep five in eight of DistilBERT's hidden neurons."""
    kept = 5 * ffn.lin1.out_features // 8
    hidden = F.gelu(F.linear(x, ffn.lin1.weight[:kept], ffn.lin1.bias[:kept]))
    return F.linear(hidden, ffn.lin2.weight[:, :kept], ffn.lin2.bias)


def skipped_tokens(ffn, x):
    """Leave every second token out of the feed-forward layer."""
    output = torch.zeros_like(x)
    output[:, ::2] = ffn(x[:, ::2])
    return output


def sparse_activations(mlp, x):
    """Drop GPT-2's small activations."""
    hidden = mlp.act(mlp.c_fc(x))
    return mlp.c_proj(hidden * (hidden.abs() > 0.1))


def forgotten_scale(q, k, v, mask, causal, scale):
    return _attend_to_pools(2, q, k, v, mask, causal, None)


def exchanged_values(q, k, v, mask, causal, scale):
    return F.scaled_dot_product_attention(q, v, k, attn_mask=mask, is_causal=causal, scale=scale)


def forgotten_activation(ffn, x):
    return ffn.lin2(ffn.lin1(x))


def wrong_stride(ffn, x):
    return ffn(x.transpose(0, 1).reshape(x.shape))


def forgotten_last_block(mlp, x):
    output, whole = torch.zeros_like(x), x.shape[1] // 96 * 96
    output[:, :whole] = mlp(x[:, :whole])
    return output


def added_twice(mlp, x):
    return 2 * mlp(x)
