"""Installs a user's own kernels, in any of the forms that docs/kernels.md lists."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from evalkit.swaps.errors import EvalkitError, MisfitError
from evalkit.swaps.functions import FunctionLayer
from evalkit.swaps.kernelbench import Problem, file_member, is_kernelbench, is_module_class
from evalkit.swaps.ops import OPS, find_layers
from evalkit.swaps.rewrite import rewrite_model
from evalkit.swaps.swap import Context, Coverage, Globs, Kernel, replace_layer


def custom(
    model: nn.Module,
    kernel: Any,
    replaces: str | None,
    include: Globs,
    exclude: Globs,
    context: Context,
) -> Coverage:
    if isinstance(kernel, dict | list):
        return _install_each(model, kernel, replaces, include, exclude, context)
    kernel = kernel if callable(kernel) else kernel.load()  # a repository of `kernels`
    if replaces is None and is_module_class(kernel):
        replaces = file_member(kernel, "REPLACES")
        if replaces is None and is_kernelbench(kernel):
            raise EvalkitError("say which layer ModelNew stands for, as in replaces=LlamaMLP")
    if replaces is None:
        if include or exclude:
            raise EvalkitError("include and exclude need replaces=: a model function aims itself")
        return rewrite_model(model, kernel, context)
    if replaces == "norm" and not is_module_class(kernel):
        replaces = "layernorm" if OPS["layernorm"].takes(kernel) else "rmsnorm"
    op = OPS.get(replaces)
    if op is None or op.install is None or (op.finds and is_module_class(kernel)):
        return _swap_layers(model, kernel, find_layers(model, replaces, include, exclude), context)
    if is_module_class(kernel):
        kernel = Problem(kernel, _like(model)).build(nn.Module()).forward
    op.check_signature(kernel, replaces)
    return op.install(model, context.guard(kernel), include, exclude)


def _install_each(model: nn.Module, kernels: Any, replaces: str | None, *options: Any) -> Coverage:
    """Install a list of kernels, or a dict of them by what they replace."""
    merged = Coverage(model=model)
    pairs = kernels.items() if isinstance(kernels, dict) else [(replaces, k) for k in kernels]
    for name, kernel in pairs:
        coverage = custom(model, kernel, name, *options)
        if not coverage.counters:
            raise MisfitError(f"{getattr(kernel, '__name__', name)} matches nothing in this model")
        merged.model = model = coverage.model or model
        merged.counters |= coverage.counters
        merged.inner += coverage.inner
        merged.notes += coverage.notes
        merged.misfit = merged.misfit or coverage.misfit
    return merged


def _swap_layers(
    model: nn.Module, kernel: Any, layers: dict[str, nn.Module], context: Context
) -> Coverage:
    coverage, make, misfits = Coverage(), _replacer(kernel, model), []
    for name, layer in layers.items():
        try:
            new, forward = make(layer)
        except MisfitError as error:
            misfits.append((name, error))
            continue
        if new is not layer:
            replace_layer(model, name, new)
        if not coverage.counters:
            forward = context.guard(forward, in_place=isinstance(layer, FunctionLayer))
        vars(new)["forward"] = forward
        new.register_forward_hook(coverage.add(name).count)
    if misfits:
        name, why = misfits[0]
        if not coverage.counters:
            raise EvalkitError(f"at {name}, {why}")
        coverage.notes.append(f"not reached: {len(misfits)} layers of other sizes, such as {name}")
    return coverage


def _replacer(kernel: Any, model: nn.Module) -> Callable[[nn.Module], tuple[nn.Module, Kernel]]:
    """Return a function from a layer to the module that takes its place, and that one's forward."""
    if is_kernelbench(kernel):
        build = Problem(kernel, _like(model)).build
        return lambda layer: (new := build(layer), new.forward)
    if not is_module_class(kernel):
        return lambda layer: (
            layer,
            kernel if isinstance(layer, FunctionLayer) else functools.partial(kernel, _twin(layer)),
        )
    if kernel.__init__ is nn.Module.__init__:  # as in `kernels`: a forward, and no state
        return lambda layer: (layer, MethodType(kernel.forward, layer))
    return lambda layer: (new := kernel(layer).eval(), new.forward)


def _like(model: nn.Module) -> torch.Tensor:
    """Return a weight that has the model's device and float dtype."""
    return next(weight for weight in model.parameters() if weight.is_floating_point())


def _twin(layer: nn.Module) -> nn.Module:
    """Copy a layer shallowly, sharing its parts, so that a kernel may call it without recursing."""
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), _forward_hooks={}, _forward_pre_hooks={})  # they run outside
    return twin
