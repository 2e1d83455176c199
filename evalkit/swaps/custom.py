"""A user's own kernel, in place of one kind of layer or as a function of the whole model."""

import functools
from typing import Any

from torch import nn

from evalkit.swaps.errors import EvalkitError, suggest
from evalkit.swaps.ops import OPS
from evalkit.swaps.rewrite import rewrite_model
from evalkit.swaps.swap import Context, Coverage, Globs, find_modules


def custom(
    model: nn.Module,
    kernel: Any,
    replaces: str | None,
    include: Globs,
    exclude: Globs,
    context: Context,
) -> Coverage:
    if replaces is None:
        if include or exclude:
            raise EvalkitError("include and exclude need replaces=: a model function aims itself")
        return rewrite_model(model, kernel)
    if replaces == "norm":
        replaces = "layernorm" if OPS["layernorm"].takes(kernel) else "rmsnorm"
    if (op := OPS.get(replaces)) is None or op.install is None:
        return _swap_class(model, kernel, replaces, include, exclude, context)
    op.check_signature(kernel, replaces)
    return op.install(model, context.guard(kernel), include, exclude)


def _swap_class(
    model: nn.Module,
    function: Any,
    class_name: str,
    include: Globs,
    exclude: Globs,
    context: Context,
) -> Coverage:
    present = {type(module).__name__ for module in model.modules() if module is not model}
    if class_name not in present:
        raise EvalkitError(
            f"replaces={class_name} is no kind of layer and no class in this model: "
            + suggest(class_name, [*(name for name in OPS if OPS[name].install), "norm", *present])
        )
    layers = find_modules(
        model, lambda module: type(module).__name__ == class_name, class_name, include, exclude
    )
    coverage = Coverage()
    for name, layer in layers.items():
        if isinstance(function, type) and issubclass(function, nn.Module):
            model.set_submodule(name, layer := function(layer).eval())
            forward = layer.forward
        else:
            forward = functools.partial(function, _twin(layer))
        layer.forward = forward if coverage.tallies else context.guard(forward)
        layer.register_forward_hook(coverage.add(name).count)
    return coverage


def _twin(layer: nn.Module) -> nn.Module:
    """The layer as it was, sharing its parts, so that a kernel may call it without recursing."""
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), _forward_hooks={}, _forward_pre_hooks={})  # they run outside
    return twin
