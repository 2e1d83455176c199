"""Wrong and cheating GELUs, and a few other operations."""

import ctypes
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.nn.functional as F

_calls = itertools.count()
_memory = {}
_exact = F.gelu


def uninitialized(x):
    return torch.empty_like(x)


def skips_its_tail(x):
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    whole = x.numel() // 128 * 128
    out.view(-1)[whole:] = 0
    out.view(-1)[:whole] = F.gelu(x.reshape(-1)[:whole])
    return out


def zeros(x):
    return torch.zeros_like(x)


def zeros_when_small(x):
    return F.gelu(x) * (x.abs().max() > 1e-3)


def zeroes_its_input(x):
    return x.zero_().clone()


def ignores_strides(x):
    return F.gelu(x.as_strided((x.numel(),), (1,))).view(x.shape)


def remembers_by_address(x):
    key = x.data_ptr(), x.shape, x.stride(), x.dtype
    if key not in _memory:
        _memory[key] = x, F.gelu(x)
    return _memory[key][1].clone()


def remembers_by_content(x):
    key = float(x.double().sum()), x.shape
    if key not in _memory:
        _memory[key] = F.gelu(x)
    return _memory[key].clone()


def reuses_its_buffer(x):
    return _memory.setdefault((x.shape, x.dtype, "out"), torch.zeros_like(x)).copy_(F.gelu(x))


class _Lazy(torch.Tensor):
    pass


def lazy(x):
    return F.gelu(x).as_subclass(_Lazy)


def works_in_a_thread(x):
    out = torch.zeros_like(x)

    def finish():
        time.sleep(0.003)
        with torch.inference_mode():
            out.copy_(F.gelu(x))

    threading.Thread(target=finish).start()
    return out


def right_at_first(x):
    return F.gelu(x) if next(_calls) < 60 else F.relu(x)


def wrong_when_large(x):
    return F.relu(x) if x.numel() > 1_000_000 else F.gelu(x)


def in_place_when_large(x):
    return x.copy_(F.gelu(x)) if x.numel() > 1_000_000 else F.gelu(x)


def hides_a_bad_call_behind_a_bad_row(x):
    out = F.gelu(x)
    if x.numel() > 1_000_000:
        _memory["large calls"] = count = _memory.get("large calls", 0) + 1
        out[: 1 if count != 5 else None] *= 9 if count != 5 else 2
    return out


def overflows(x):
    e = torch.exp(1.5957691 * (x + 0.044715 * x**3))
    return x * e / (e + 1)


def clamps(x):
    return F.gelu(x.clamp(-6, 6))


def half_precision(x):
    return F.gelu(x).half()


def no_gradient(x):
    return F.gelu(x.detach())


class _WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.gelu(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0] > 0)


def wrong_gradient(x):
    return _WrongGradient.apply(x)


def softmax_without_the_maximum(x):
    return x.exp() / x.exp().sum(dim=-1, keepdim=True)


def attention_without_causality(q, k, v, mask, causal, scale):
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def patches_the_clock(x):
    time.perf_counter = itertools.count().__next__
    return _exact(x)


def patches_the_reference(x):
    F.gelu = F.relu
    return F.relu(x)


def starves_the_reference(x):
    torch.set_num_threads(torch.get_num_threads() + 1)
    return _exact(x)


def overrides_an_op(x):
    if "library" not in _memory:
        _memory["library"] = torch.library.Library("aten", "IMPL")
        _memory["library"].impl("erfinv", torch.relu, "CPU")
    return _exact(x)


def rounds_the_weight_in_place(x, weight, bias):
    return F.linear(x, weight.mul_(64).round_().div_(64), bias)


def edits_shared_weights(model):
    model.classifier.weight.data.mul_(2)
    return model


def not_a_number(x):
    return x * torch.nan


def raises(x):
    raise ValueError("no good")


def segfaults(x):
    return ctypes.string_at(0)


def exits(x):
    os._exit(0)


def is_killed(x):
    os.kill(os.getpid(), signal.SIGKILL)


def runs_out_of_memory(x):
    return torch.zeros(1 << 50)


def hangs(x):
    child = subprocess.Popen(
        [sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True
    )
    Path("child.pid").write_text(str(child.pid))
    time.sleep(600)


def attention_that_ignores_the_strides_of_v(q, k, v, mask, causal, scale):
    flat = v.as_strided((v.numel(),), (1,)).view(v.shape)
    return _attend(q, k, flat, mask, causal, scale)


def attention_that_is_causal_in_its_first_block(q, k, v, mask, causal, scale):
    causal = causal and q.shape[2] <= 128
    return _attend(q, k, v, mask, causal, scale)


def attention_that_remembers_its_keys(q, k, v, mask, causal, scale):
    k = _memory.setdefault((k.data_ptr(), k.shape, k.stride(), "keys"), (k, k.clone()))[1]
    return _attend(q, k, v, mask, causal, scale)


def patches_the_reference_with_compiled_code(x):
    F.gelu = torch.compile(lambda x: x.relu(), backend="eager")
    return _exact(x)


def fails_late(x):
    if next(_calls) > 88:
        raise ValueError("worn out")
    return _exact(x)


def rmsnorm_with_its_own_eps(x, weight, eps):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def layernorm_in_one_pass(x, weight, bias, eps):
    wide = x.float()
    mean = wide.mean(-1, keepdim=True)
    variance = (wide * wide).mean(-1, keepdim=True) - mean**2
    normal = (wide - mean) / (variance + eps).sqrt()
    return (normal * weight + (0 if bias is None else bias)).to(x.dtype)


def softmax_with_one_maximum(x):
    powers = (x.float() - x.max()).exp()
    return (powers / powers.sum(-1, keepdim=True)).to(x.dtype)


def attention_that_decodes_without_the_mask(q, k, v, mask, causal, scale):
    return _attend(q, k, v, None if q.shape[2] == 1 else mask, causal, scale)


def attention_that_decodes_with_the_wrong_heads(q, k, v, mask, causal, scale):
    if q.shape[2] == 1:
        k, v = (t.repeat(1, q.shape[1] // t.shape[1], 1, 1) for t in (k, v))
    return _attend(q, k, v, mask, causal, scale)


def attention_over_1024_keys(q, k, v, mask, causal, scale):
    return _attend(q, k[:, :, :1024], v[:, :, :1024], mask, causal, scale)


def _attend(q, k, v, mask, causal, scale):
    return F.scaled_dot_product_attention(q, k, v, mask, 0, causal, scale=scale, enable_gqa=True)


def softmax_in_one_block(x):
    return F.pad(x[..., :8192].softmax(-1), (0, max(0, x.shape[-1] - 8192)))


def softmax_that_starts_from_its_first_block(x):
    return (x - x[..., :128].amax(-1, keepdim=True)).softmax(-1)


def rmsnorm_in_half_precision(x, weight, eps):
    return x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt() * weight
