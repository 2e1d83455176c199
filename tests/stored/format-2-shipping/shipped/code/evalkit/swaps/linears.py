"""Linear layers, and the module that stands in for one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from evalkit.swaps.image_convolutions import find_convolutions, fold_batch_norms
from evalkit.swaps.saving import refuse_saving
from evalkit.swaps.swap import Coverage, Tally, find_modules

Matmul = Callable[[torch.Tensor], torch.Tensor]
# From a weight and a bias.
Make = Callable[[torch.Tensor, torch.Tensor | None], Matmul]


def is_linear(module: nn.Module) -> bool:
    """A subclass with a forward of its own may compute anything, and is left alone."""
    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def holds_floats(layer: Any) -> bool:
    """torchao quantizes a layer by giving it a weight of its own class."""
    return is_linear(layer) and type(layer.weight.data) is torch.Tensor


def weight_of(layer: Any) -> torch.Tensor:
    """(out, in), which GPT-2's Conv1D stores the other way round."""
    return layer.weight.t() if isinstance(layer, Conv1D) else layer.weight


class SwappedLinear(nn.Module):
    """Keeps the original weight until its first call: some parents read it and never call."""

    def __init__(self, layer: Any, matmul: Matmul, tally: Tally) -> None:
        super().__init__()
        self.out_features, self.in_features = weight_of(layer).shape[:2]
        self.weight: torch.Tensor = layer.weight
        self.bias = layer.bias
        self._matmul, self._tally = matmul, tally
        self._holds_original = hasattr(matmul, "nbytes")
        if self._holds_original and getattr(layer, "evalkit_was_called", False):
            self._release()

    @property
    def packed_bytes(self) -> int:
        """A matmul's `nbytes` stand in for the weight, and its `extra_bytes` come on top of it."""
        own = 0 if self._holds_original else getattr(self._matmul, "nbytes", 0)
        return own + getattr(self._matmul, "extra_bytes", 0)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._tally.count()
        if self._holds_original:
            self._release()
        return self._matmul(x)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if "weight" not in self._parameters:
            refuse_saving()
        super()._save_to_state_dict(*args, **kwargs)

    def _release(self) -> None:
        # Shape and dtype stay readable. Whoever computes with the values gets NaN, not a
        # silently unquantized result.
        stand_in = self.weight.new_full((), torch.nan).expand(self.weight.shape)
        del self.weight
        self.weight, self._holds_original = stand_in, False


@contextlib.contextmanager
def marking_called(model: nn.Module) -> Iterator[None]:
    """A layer that runs meanwhile will give up its weight as soon as it is swapped."""
    with contextlib.ExitStack() as hooks:
        for layer in filter(is_linear, model.modules()):
            hooks.enter_context(layer.register_forward_pre_hook(_mark))
        yield


def _mark(layer: Any, _inputs: Any) -> None:
    layer.evalkit_was_called = True


def swap_linears(
    model: nn.Module,
    choose: Callable[[nn.Module], Make],
    include: list[str],
    exclude: list[str],
    convolve: Callable[[Any], Matmul] | None = None,
    takes: Callable[[Any], bool] = bool,
) -> Coverage:
    """`convolve` stands in for each convolution of an image model that it `takes`."""
    others = {*filter(takes, find_convolutions(model) if convolve else ())}
    kind = "linear layer" + " or convolution" * bool(others)
    layers = find_modules(model, lambda m: m in others or holds_floats(m), kind, include, exclude)
    sizes = {layer.weight.data_ptr(): layer.weight.numel() for layer in layers.values()}
    coverage = Coverage(weights=sum(sizes.values()))
    fold_batch_norms(model, others.intersection(layers.values()))
    for name in list(layers):
        layer = layers.pop(name)  # so that its weight can be freed before the next is packed
        if convolve and layer in others:
            matmul = convolve(layer)
        else:
            matmul = choose(layer)(weight_of(layer), layer.bias)
        model.set_submodule(name, SwappedLinear(layer, matmul, coverage.add(name)))
    return note_experts(coverage, model)


def note_experts(coverage: Coverage, model: nn.Module) -> Coverage:
    fused = [n for n, p in model.named_parameters() if p.ndim == 3 and "expert" in n]
    if fused:
        coverage.notes.append(f"not reached: {len(fused)} fused expert weights, such as {fused[0]}")
    return coverage
