"""Quantizes linear layers by any of torchao's configs."""

import copy
from typing import Any

import torch
from torch import nn

from evalkit.swaps.errors import EvalkitError, suggest, summarize
from evalkit.swaps.linears import find_linears, is_linear, weight_of
from evalkit.swaps.swap import Coverage, Globs


def quantize(
    model: nn.Module, config: str, arguments: dict[str, Any] | None, include: Globs, exclude: Globs
) -> Coverage:
    try:
        from torchao import quantization
    except ImportError:
        raise EvalkitError("it needs torchao: run `pip install torchao`") from None
    configs = [name for name in dir(quantization) if name.endswith("Config")]
    if config not in configs:
        raise EvalkitError(f"torchao has no {config}: {suggest(config, configs)}")
    try:
        settings = getattr(quantization, config)(**arguments or {})
    except (TypeError, ValueError, AssertionError) as error:
        raise EvalkitError(f"{config} refuses these arguments ({summarize(error)})") from None
    if hasattr(settings, "set_inductor_config"):  # it would change the baseline's matmuls too
        settings.set_inductor_config = False

    layers, coverage = find_linears(model, is_linear, "linear layer", include, exclude)
    sizes, skipped = {}, []
    places = {name: layer.weight.data_ptr() for name, layer in layers.items()}
    for name in list(layers):
        layer = layers.pop(name)  # so that its weight can be freed before the next is packed
        holder = nn.Sequential(copy_as_linear(layer))
        quantization.quantize_(holder, copy.deepcopy(settings))
        # torchao leaves a layer alone, and only logs it, when its shape does not suit.
        if type(holder[0]) is nn.Linear and type(holder[0].weight) is nn.Parameter:
            skipped.append(name)
            continue
        model.set_submodule(name, holder[0])
        holder[0].register_forward_hook(coverage.add(name).count)
        sizes[places[name]] = layer.weight.numel()
    coverage.weights = sum(sizes.values())
    if skipped:
        coverage.notes.append(f"not reached: torchao left {len(skipped)} alone ({skipped[0]})")
    return coverage


def copy_as_linear(layer: Any) -> nn.Linear:
    """Copy a layer into an nn.Linear that torchao may change. It passes over GPT-2's Conv1D."""
    weight = weight_of(layer).clone(memory_format=torch.contiguous_format)
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.weight, linear.bias = nn.Parameter(weight, requires_grad=False), layer.bias
    return linear.eval()
