"""Casts the whole model, or chosen linear layers and convolutions, to half precision."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from evalkit.swaps.backend import AMPERE, refuse_old_gpu
from evalkit.swaps.errors import EvalkitError
from evalkit.swaps.linears import swap_linears
from evalkit.swaps.swap import Coverage, Globs, matches


def float16(model: nn.Module, include: Globs, exclude: Globs) -> Coverage:
    return _halve(model, "float16", include, exclude)


def bfloat16(model: nn.Module, include: Globs, exclude: Globs) -> Coverage:
    return _halve(model, "bfloat16", include, exclude)


def _halve(model: Any, dtype: str, include: list[str], exclude: list[str]) -> Coverage:
    target = getattr(torch, dtype)
    if model.dtype == target:
        raise EvalkitError(f"the model is in {dtype} already: set dtype=float32 for the baseline")
    if target == torch.bfloat16:
        refuse_old_gpu(model.device, AMPERE, dtype, "use variant=fp16")
    if include or exclude:
        make = functools.partial(_Half, target)
        convolve = functools.partial(_halve_convolution, target)
        return swap_linears(model, lambda _: make, include, exclude, convolve)

    # As from_pretrained does it: rotary frequencies and the listed modules keep their precision.
    kept = [*(model._keep_in_fp32_modules_strict or [])]
    if target == torch.float16:
        kept += model._keep_in_fp32_modules or []
    coverage, weights = Coverage(), 0
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not any(matches(name, glob) for glob in kept):
            weight.data = weight.data.to(target)  # this model's own wrapper, and a new tensor
            weights += weight.numel()
    for part in model.modules():
        for name, buffer in part.named_buffers(recurse=False):
            if buffer.is_floating_point() and "freq" not in name:
                setattr(part, name, _to(buffer, target))
        if isinstance(part, PreTrainedModel):  # generate calls an encoder by itself
            part.register_forward_pre_hook(functools.partial(_cast, target), with_kwargs=True)
    model.register_forward_hook(coverage.add("the whole model").count)
    coverage.weights = weights
    if kept:
        coverage.notes.append(f"kept in float32: {', '.join(kept)}")
    return coverage


def _cast(dtype: torch.dtype, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Cast a call's float arguments, as a forward pre-hook."""
    return tuple(_to(a, dtype) for a in args), {k: _to(a, dtype) for k, a in kwargs.items()}


def _to(value: Any, dtype: torch.dtype) -> Any:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.dtype == dtype:
        return value
    return value.clamp_min(torch.finfo(dtype).min).to(dtype)  # a mask must stay finite


def _halve_convolution(dtype: torch.dtype, layer: Any) -> "_Half":
    settings = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
    return _Half(dtype, layer.weight, layer.bias, functools.partial(F.conv2d, **settings))


class _Half:
    def __init__(
        self,
        dtype: torch.dtype,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        apply: Any = F.linear,
    ) -> None:
        self._apply = apply
        self._weight = weight.to(dtype).contiguous()
        self._bias = None if bias is None else bias.to(dtype)
        self.nbytes = self._weight.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._apply(x.to(self._weight.dtype), self._weight, self._bias).to(x.dtype)
