"""Summarizes each layer's outputs, so that two models need not be in memory together."""

import functools
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from evalkit.guards.calls import is_float, tensors_in
from evalkit.swaps.linears import SwappedLinear, is_linear
from evalkit.trials.capture import watching

# For each layer, in the order in which they first return, a sketch of each call's output.
Sketches = dict[str, list[Tensor]]
# The model's own output comes last, under this name.
OUTPUT = ""
# A linear layer's input comes before it, under its name with this ending.
INPUT = " input"
# A distance between rows of this many random sums is within about a fifth of the true one.
_SUMS = 16


def sketch(output: Tensor) -> Tensor:
    """Return random sums of each row, of about the size of its values. A NaN spreads to them."""
    output = output.detach().float()
    if output.shape[-1] > _SUMS:
        output = output @ _directions(output.shape[-1], output.device)
    return output.to("cpu", copy=True)


@functools.lru_cache(32)
def _directions(width: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(width, _SUMS, generator=generator) / width**0.5).float().to(device)


def sketching(layers: dict[str, nn.Module], sketches: Sketches) -> AbstractContextManager[None]:
    """Add a sketch of these layers' outputs to `sketches` at each call."""

    def after_call(name: str, args: tuple[object, ...], _kwargs: object, output: object) -> None:
        if torch.compiler.is_compiling():
            return
        if isinstance(layers[name], SwappedLinear) or is_linear(layers[name]):
            add(name + INPUT, args[:1])
        add(name, output)

    def add(name: str, output: object) -> None:
        tensors = [t for t in tensors_in(output) if is_float(t) and t.ndim > 1 and t.numel()]
        # Beside its result, a layer may return a second like it, or weights that nothing needs.
        alike = [t for t in tensors[:2] if t.shape[-2:] == tensors[0].shape[-2:]]
        sketches.setdefault(name, []).extend(map(sketch, alike))

    # A scripted layer takes no hooks, and an expert gets its tokens in any order. One dropout may
    # stand both before the blocks and after them, and would take their blame.
    watched = {
        name: layer
        for name, layer in layers.items()
        if not isinstance(layer, torch.jit.ScriptModule | nn.Dropout) and "experts." not in name
    }
    return watching(watched, after=after_call)
