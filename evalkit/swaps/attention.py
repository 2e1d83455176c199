"""Replaces the attention kernel of chosen layers, through transformers' attention interface."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn
from transformers import AttentionInterface

from evalkit.swaps.backend import load_kernels, note_backend
from evalkit.swaps.errors import EvalkitError
from evalkit.swaps.swap import Context, Coverage, Globs, find_modules

_INTERFACE = "evalkit"
OTHER_FORMS = {"softcap": "soft-capped scores", "s_aux": "sinks", "sinks": "sinks"}


def fast_exp(
    model: nn.Module, degree: Literal[1, 2, 3], include: Globs, exclude: Globs, context: Context
) -> Coverage:
    kernel = load_kernels("fast_exp", model, context.backend).attention
    coverage = swap_attention(model, functools.partial(kernel, degree=degree), include, exclude)
    return note_backend(coverage, model, context.backend)


def swap_attention(
    model: nn.Module, kernel: Callable[..., torch.Tensor], include: list[str], exclude: list[str]
) -> Coverage:
    """Make the layers call `kernel(q, k, v, mask, causal, scale)`, as docs/kernels.md describes."""
    AttentionInterface.register(_INTERFACE, _attend)
    kind = "attention layer that uses transformers' attention interface"
    coverage = Coverage()
    for name, layer in find_modules(model, uses_interface, kind, include, exclude).items():
        require_whole_masks(layer.config)
        # A config of its own, so that the model goes on building the masks that it did.
        layer.config = copy.deepcopy(layer.config)
        layer.config._attn_implementation = _INTERFACE
        layer.evalkit_attention = kernel, coverage.add(name)
    return coverage


def has_usual_attention(config: Any) -> bool:
    return config._attn_implementation in ("sdpa", "eager")


def require_whole_masks(config: Any) -> None:
    if config._attn_implementation not in ("sdpa", "eager", _INTERFACE):
        raise EvalkitError("it needs whole attention masks: set attention=sdpa")


def uses_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _attend(
    layer: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Translate a call of transformers' attention interface into one of the layer's kernel."""
    for option, form in OTHER_FORMS.items():
        if options.get(option) is not None:
            raise EvalkitError(f"this model's attention has {form}, which the kernel cannot take")
    kernel, counter = layer.evalkit_attention
    counter.count()
    queries, mask, causal = q.shape[2], attention_mask, options.get("is_causal")
    causal = getattr(layer, "is_causal", True) if causal is None else causal
    causal = bool(causal and queries > 1 and mask is None)
    if causal:  # a fixed-size cache has empty slots past the queries
        k, v = k[:, :, :queries], v[:, :, :queries]
    if (bias := options.get("position_bias")) is not None and causal:
        mask, causal = q.new_ones(1, 1, queries, queries, dtype=torch.bool).tril(), False
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, q.new_zeros(()), torch.finfo(q.dtype).min)
    if bias is not None:
        mask = bias if mask is None else (mask + bias).clamp_min(torch.finfo(q.dtype).min)
    scale = q.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    return kernel(q, k, v, mask, causal, scale).transpose(1, 2).contiguous(), None
