"""Replaces LayerNorm and RMSNorm layers, which it recognizes by what they compute."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from evalkit.swaps.backend import load_kernels, note_backend
from evalkit.swaps.swap import CallCounter, Context, Coverage, Globs, find_modules

TITLES = {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm"}


@dataclass(frozen=True)
class Norm:
    kind: str
    # What a kernel takes after x: (weight, bias, eps), or for RMSNorm (weight, eps).
    arguments: tuple[Any, ...]


@torch.no_grad()
def read_norm(module: nn.Module) -> Norm | None:
    """Find out which norm a module computes, by running it."""
    # Names mislead: T5's LayerNorm is an RMSNorm, and Gemma's scales by 1 + weight.
    weight: Any = getattr(module, "weight", None)
    names = ("eps", "variance_epsilon", "epsilon")
    eps = next((getattr(module, name) for name in names if hasattr(module, name)), None)
    named = type(module).__name__.endswith(tuple(TITLES.values()))
    if not named or not isinstance(weight, torch.Tensor) or weight.ndim != 1 or eps is None:
        return None
    bias = getattr(module, "bias", None)
    x = torch.arange(6 * len(weight), device=weight.device).sin().add(1).view(2, 3, -1).to(weight)
    try:
        expected = module.forward(x).float()
    except (RuntimeError, TypeError, ValueError):
        return None
    # The nearest, not the first that is near: in bfloat16, a large weight is near 1 + weight.
    errors = []
    for shift in (0, 1):
        wide, offset = weight.float() + shift, None if bias is None else bias.float()
        scale = weight + shift if shift else weight
        for norm, output in (
            (
                Norm("layernorm", (scale, bias, eps)),
                F.layer_norm(x.float(), wide.shape, wide, offset, eps),
            ),
            (Norm("rmsnorm", (scale, eps)), F.rms_norm(x.float(), wide.shape, wide, eps)),
        ):
            errors.append((float((output - expected).norm() / expected.norm()), norm))
    error, norm = min(errors, key=lambda entry: entry[0])
    return norm if error <= 8 * torch.finfo(x.dtype).eps else None


class SwappedNorm(nn.Module):
    def __init__(
        self, layer: Any, kernel: Callable[..., torch.Tensor], counter: CallCounter
    ) -> None:
        super().__init__()
        norm = read_norm(layer)
        assert norm is not None
        self.weight, self.bias = layer.weight, getattr(layer, "bias", None)
        self._kernel, self._arguments, self._counter = kernel, norm.arguments, counter

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._counter.count()
        return self._kernel(x, *self._arguments)


def swap_norms(
    model: nn.Module,
    kernels: dict[str, Callable[..., torch.Tensor]],
    include: list[str],
    exclude: list[str],
) -> Coverage:
    """Replace the norms that `kernels` has a kernel for: `layernorm`, `rmsnorm` or both."""
    kinds = {module: norm.kind for module in model.modules() if (norm := read_norm(module))}
    title = " or ".join(TITLES[kind] for kind in kernels)
    layers = find_modules(model, lambda m: kinds.get(m) in kernels, title, include, exclude)
    coverage = Coverage()
    for name, layer in layers.items():
        model.set_submodule(name, SwappedNorm(layer, kernels[kinds[layer]], coverage.add(name)))
    for kind in set(kinds.values()) - kernels.keys():
        coverage.notes.append(f"not reached: its {TITLES[kind]} layers")
    return coverage


def fused_norm(model: nn.Module, include: Globs, exclude: Globs, context: Context) -> Coverage:
    kernels = load_kernels("norms", model, context.backend)
    coverage = swap_norms(
        model, {kind: getattr(kernels, kind) for kind in TITLES}, include, exclude
    )
    return note_backend(coverage, model, context.backend)
