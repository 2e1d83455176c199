"""Applies torch.compile to each part of the model that holds a stack of blocks."""

import functools
from typing import Any

import torch
from torch import nn

from evalkit.swaps.backend import is_on_gpu
from evalkit.swaps.drop_layers import find_stacks
from evalkit.swaps.errors import EvalkitError
from evalkit.swaps.linears import SwappedLinear
from evalkit.swaps.swap import Coverage, Globs, select

# Past its limit, torch.compile would run the plain model and say nothing.
_NO_FALLBACK = {"recompile_limit": 64, "fail_on_recompile_limit_hit": True}


def compile_stacks(model: nn.Module, cuda_graphs: bool, include: Globs, exclude: Globs) -> Coverage:
    """Compile the stacks, but not the output head: compiled code would miss tasks' hooks on it."""
    if cuda_graphs and not is_on_gpu(model):
        raise EvalkitError("cuda_graphs needs a GPU: leave it out")
    owners = [name.rpartition(".")[0] for name in find_stacks(model)]
    coverage = Coverage(compiles=True, skips_hooks=True)
    for layer in model.modules():
        if isinstance(layer, SwappedLinear):  # packed weights cannot be traced
            layer.forward = torch.compiler.disable(layer.forward)  # type: ignore[method-assign]
    for name in select(
        model, [name for name in owners if name], "stack of blocks", include, exclude
    ):
        owner = model.get_submodule(name)
        mode = "reduce-overhead" if cuda_graphs else None
        compiled = torch.compile(owner.forward, dynamic=True, mode=mode)
        owner.forward = functools.wraps(owner.forward)(
            functools.partial(_call, compiled, cuda_graphs)
        )
        owner.register_forward_hook(coverage.add(name).count)
    return coverage


def _call(compiled: Any, cuda_graphs: bool, /, *args: Any, **kwargs: Any) -> Any:
    if cuda_graphs and kwargs.get("use_cache"):
        raise EvalkitError("its cuda_graphs cannot hold a growing cache: use variant=cuda_graphs")
    with torch._dynamo.config.patch(_NO_FALLBACK):
        return compiled(*args, **kwargs)
