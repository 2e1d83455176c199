"""Runs RMSNorm and rotary embedding as one kernel each, and on the CPU also attention and GELU."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers import AttentionInterface

from evalkit.swaps.activations import SwappedActivation, activation_kind
from evalkit.swaps.attention import OTHER_FORMS, uses_interface
from evalkit.swaps.backend import is_on_gpu, load_kernels, note_backend, require_cpu, uses_triton
from evalkit.swaps.choosing import made_up, prefers_native
from evalkit.swaps.functions import FunctionLayer, find_functions, rebind_globals
from evalkit.swaps.norms import SwappedNorm, read_norm
from evalkit.swaps.swap import CallCounter, Context, Coverage, Kernel
from evalkit_kernels import floats_cpu

_ROTARY = "apply_rotary_pos_emb"
_SDPA = AttentionInterface()["sdpa"]
# Queries and keys, as timed: a step of decoding, and a whole sequence.
_ATTENTION_SIZES = ((1, 512), (256, 256))
_FEW_QUERIES = 5


def quick_ops(model: nn.Module, context: Context) -> Coverage:
    """Swap the ops that no other swap has taken. On the CPU, only float32 calls change."""
    on_gpu, coverage = is_on_gpu(model), Coverage()
    if not on_gpu:
        require_cpu(model)
    # These are the same for every layer.
    wanted = functools.cache(
        lambda: [not on_gpu and _is_native_faster(context, *sizes) for sizes in _ATTENTION_SIZES]
    )
    quick_rotary = functools.cache(functools.partial(_quick_rotary, model, context))
    for name, layer in list(model.named_modules()):
        if uses_interface(layer):
            if _quicken_attention(layer, wanted(), quick_rotary, counter := CallCounter()):
                coverage.counters[name] = counter
        elif "forward" in vars(layer):
            continue
        elif (norm := read_norm(layer)) and norm.kind == "rmsnorm":
            if kernel := _quick_norm(model, context, layer.forward, *norm.arguments):
                model.set_submodule(name, SwappedNorm(layer, kernel, coverage.add(name)))
        elif not on_gpu and (kind := find_gelu(layer)):
            title, fast = (
                f"GELU for {type(layer).__name__}",
                functools.partial(floats_cpu.gelu, kind),
            )
            if kernel := _if_faster(context, title, layer.forward, fast, made_up(64, 1024)):
                model.set_submodule(name, SwappedActivation(kernel, coverage.add(name)))
    return note_backend(coverage, model, context.backend) if on_gpu else coverage


def find_gelu(layer: nn.Module) -> str | None:
    """Return the name of our kernel that computes what this layer does, if it is a GELU."""
    if activation_kind(layer) != "gelu" or "forward" in vars(layer):
        return None
    x, kinds = 8 * made_up(1024), {"gelu": "none", "gelu_tanh": "tanh"}
    found = layer.forward(x)
    return next(
        (k for k, form in kinds.items() if _agree(found, F.gelu(x, approximate=form))), None
    )


def _quick_norm(
    model: nn.Module, context: Context, usual: Kernel, weight: Tensor, eps: float
) -> Any:
    kernels = load_kernels("norms", model, context.backend) if weight.is_cuda else floats_cpu
    fast, width = functools.partial(kernels.rmsnorm, weight=weight.detach(), eps=eps), len(weight)
    if weight.is_cuda:  # one launch against eight needs no timing
        return functools.partial(_where_it_fits, usual, fast, weight.dtype, width)
    if weight.dtype is torch.float32:
        return _if_faster(context, f"RMSNorm {width}", usual, fast, made_up(16, width), width)
    return None


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, 1e-5, 1e-5)


def _if_faster(
    context: Context, title: str, usual: Kernel, fast: Kernel, x: Tensor, width: int = 0
) -> Any:
    if prefers_native(context, title, lambda: usual(x), lambda: fast(x)):
        return functools.partial(_where_it_fits, usual, fast, x.dtype, width)
    return None


def _where_it_fits(
    usual: Kernel, fast: Kernel, dtype: torch.dtype, width: int, x: Tensor, *_: Any
) -> Tensor:
    """Call `fast` if x suits it. Some norms have a weight only for show, and take any width."""
    fits = x.dtype is dtype and width in (0, x.shape[-1])
    return fast(x) if fits and not is_compiling() else usual(x)


def _quicken_attention(
    layer: nn.Module, wanted: list[bool], quick_rotary: Kernel, counter: CallCounter
) -> bool:
    values: dict[str, Any] = {}
    if any(wanted):
        # This layer's own table: any other implementation, such as `eager`, stays as it is.
        values["ALL_ATTENTION_FUNCTIONS"] = table = AttentionInterface()
        table["sdpa"] = functools.partial(_attend, wanted, counter)
    usual = find_functions(layer).get(_ROTARY)
    is_taken = any(isinstance(child, FunctionLayer) for child in layer.children())
    if usual and not is_taken and (fast := quick_rotary(usual)):
        values[_ROTARY] = functools.partial(_rotate, usual, fast, counter)
    return rebind_globals(layer, values)


def _is_native_faster(context: Context, queries: int, keys: int) -> bool:
    q, k, v = (made_up(4, 8, size, 64) for size in (queries, keys, keys))
    return prefers_native(
        context,
        f"attention, {queries} queries",
        lambda: _SDPA(None, q, k, v, None, is_causal=False),
        lambda: _attend([True, True], CallCounter(), None, q, k, v, None, is_causal=False),
    )


def _attend(
    wanted: list[bool],
    counter: CallCounter,
    /,
    layer: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    counter.count()
    is_plain = all(options.get(form) is None for form in ("position_bias", *OTHER_FORMS))
    is_plain = is_plain and not options.get("dropout") and not is_compiling()
    if is_plain and wanted[(queries := q.shape[2]) > _FEW_QUERIES]:
        causal, scale = options.get("is_causal"), options.get("scaling")
        causal = getattr(layer, "is_causal", True) if causal is None else causal
        causal = bool(causal and queries > 1 and attention_mask is None)
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        if (output := floats_cpu.attention(q, k, v, attention_mask, causal, scale)) is not None:
            return output, None
    return _SDPA(layer, q, k, v, attention_mask, **options)


def _quick_rotary(model: nn.Module, context: Context, usual: Kernel) -> Kernel | None:
    """Return a faster kernel, if `usual` pairs the channels as it does. Some models do not."""
    (q, k), (cos, sin) = made_up(2, 2, 3, 8, 64).transpose(2, 3), made_up(2, 2, 3, 64)
    try:
        for rotated, x in zip(usual(q, k, cos, sin), (q, k), strict=True):
            turned = torch.cat([-x[..., 32:], x[..., :32]], dim=-1)
            if not _agree(rotated, x * cos[:, None] + turned * sin[:, None]):
                return None
    except (RuntimeError, TypeError, ValueError):
        return None
    if is_on_gpu(model):
        has_kernel = uses_triton(model, context.backend)
        return load_kernels("rotary", model, context.backend).rotate if has_kernel else None
    calls = (functools.partial(kernel, q, k, cos, sin) for kernel in (usual, _rotate_on_cpu))
    return _rotate_on_cpu if prefers_native(context, "rotary", *calls) else None


def _rotate_on_cpu(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return floats_cpu.rotate(q, cos, sin), floats_cpu.rotate(k, cos, sin)


def _rotate(usual: Kernel, fast: Kernel, counter: CallCounter, /, *args: Any, **kwargs: Any) -> Any:
    """Call `fast` if the arguments have the shapes and dtypes that it takes, else `usual`."""
    counter.count()
    if len(args) == 4 and not kwargs and not is_compiling():
        q, k, cos, sin = args
        has_kernel = q.is_cuda or q.dtype is torch.float32
        if has_kernel and q.ndim == k.ndim == 4 and q.dtype is k.dtype is cos.dtype is sin.dtype:
            batch, _, tokens, width = q.shape
            fits = cos.shape == sin.shape in ((1, tokens, width), (batch, tokens, width))
            if fits and (len(k), *k.shape[2:]) == (batch, tokens, width) and not width % 2:
                return fast(q, k, cos, sin)
    return usual(*args, **kwargs)
