"""Folds batch norms into an image model's convolutions, or runs those as matmuls."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from evalkit.swaps.convolutions import is_convolution
from evalkit.swaps.swap import Coverage, is_untouched

# A narrower one, such as the first, is little of the work, and so stays in floats.
_FEWEST_CHANNELS = 32


def find_convolutions(model: nn.Module) -> list[nn.Module]:
    """Return an image model's convolutions that no other swap has taken."""
    if getattr(model, "main_input_name", None) != "pixel_values":
        return []
    layers = (layer for layer in model.modules() if is_convolution(nn.Conv2d, layer))
    return [layer for layer in layers if is_untouched(layer) and type(layer) is nn.Conv2d]


def folded_convolutions(model: nn.Module) -> Coverage:
    layers, coverage = find_convolutions(model), Coverage()
    fold_batch_norms(model, layers)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d) and layer in layers:
            # Its outputs then have this layout too, and so need no reordering for the next.
            _set_parameter(layer, "weight", layer.weight.to(memory_format=torch.channels_last))
            layer.register_forward_hook(coverage.add(name).count)
    return coverage


def fold_batch_norms(model: nn.Module, layers: Collection[nn.Module]) -> None:
    """Fold in each norm that alone reads one of these layers, as a trace of their parent shows."""
    for parent in [m for m in model.modules() if any(c in layers for c in m.children())]:
        if not any(type(child) is nn.BatchNorm2d for child in parent.children()):
            continue
        calls: list[Any] = []
        with contextlib.suppress(Exception):  # its code may branch on a value
            calls = [
                node for node in _ChildTracer().trace(parent).nodes if node.op == "call_module"
            ]
        uses = Counter(node.target for node in calls)
        for node in calls:
            source: Any = next(iter(node.args), None)
            norm: Any = parent.get_submodule(node.target)
            if source not in calls or not len(source.users) == uses[source.target] == 1:
                continue
            layer: Any = parent.get_submodule(source.target)
            is_plain = type(norm) is nn.BatchNorm2d and norm.running_mean is not None
            if layer in layers and is_plain and is_untouched(norm) and uses[node.target] == 1:
                terms = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
                weight, bias = nn.utils.fuse_conv_bn_weights(layer.weight, layer.bias, *terms)
                _set_parameter(layer, "weight", weight)
                _set_parameter(layer, "bias", bias)
                parent.set_submodule(node.target, nn.Identity())


def is_matmul_like(layer: Any) -> bool:
    is_dense = layer.groups == 1 and layer.dilation == (1, 1) and isinstance(layer.padding, tuple)
    return is_dense and layer.in_channels >= _FEWEST_CHANNELS


class OnPatches:
    """Runs a convolution as a matmul, in which each patch of the image is a row."""

    def __init__(self, make: Callable[[Tensor, Tensor | None], Any], layer: Any) -> None:
        self._matmul = make(layer.weight.permute(0, 2, 3, 1).flatten(1), layer.bias)
        self._size, self._stride, self._padding = layer.kernel_size, layer.stride, layer.padding
        self.nbytes = self._matmul.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        (top, left), x = self._padding, x.permute(0, 2, 3, 1)
        x = F.pad(x, (0, 0, left, left, top, top)) if top or left else x
        for side, (size, stride) in enumerate(zip(self._size, self._stride, strict=True), 1):
            x = x.unfold(side, size, stride)
        return self._matmul(x.permute(0, 1, 2, 4, 5, 3).flatten(3)).permute(0, 3, 1, 2)


class _ChildTracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def _set_parameter(layer: nn.Module, name: str, value: Tensor) -> None:
    setattr(layer, name, nn.Parameter(value.detach(), requires_grad=False))
