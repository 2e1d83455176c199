"""Replaces torch's kernel in convolution layers."""

import functools
from typing import Any

import torch
from torch import nn

from evalkit.swaps.swap import Coverage, Kernel, find_modules


def is_convolution(kind: Any, module: nn.Module) -> bool:
    return type(module).forward is kind.forward and module.padding_mode == "zeros"


def swap_convolutions(
    kind: Any, model: nn.Module, kernel: Kernel, include: list[str], exclude: list[str]
) -> Coverage:
    """Make the layers call `kernel`, which takes the arguments of F.conv1d or F.conv2d."""
    wanted, coverage = functools.partial(is_convolution, kind), Coverage()
    for name, layer in find_modules(model, wanted, kind.__name__, include, exclude).items():
        # The weight is read once: under weight_norm, each reading computes a new one.
        rest = layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups
        layer.forward = functools.partial(_convolve, kernel, rest)
        layer.register_forward_hook(coverage.add(name).count)
    return coverage


def _convolve(kernel: Kernel, rest: tuple[Any, ...], x: torch.Tensor) -> torch.Tensor:
    return kernel(x, *rest)
