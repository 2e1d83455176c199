"""A function of the model, or a patcher, with its coverage found by comparing before and after."""

import inspect
from typing import Any

import torch
from torch import nn

from evalkit.swaps.errors import EvalkitError, summarize
from evalkit.swaps.patches import has_other_forward, install_patches, taking_patches
from evalkit.swaps.swap import WHOLE_MODEL, Context, Coverage, Kernel, outermost
from evalkit.swaps.tensors import has_storage

_HINT = "if it is a kernel for one layer, say which, as in variant.custom.replaces=activation"
_TABLES = ("_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


def rewrite_model(model: nn.Module, function: Kernel, context: Context) -> Coverage:
    # The values are held, so that no new object can take an old one's id.
    held = [(module, dict(vars(module))) for module in model.modules()]
    before = {name: _state(module) for name, module in model.named_modules()}
    with taking_patches(model) as patches:
        result = _call(function, model)
    changed = [
        _nearest_callable(result, name)
        for name, module in result.named_modules()
        if _has_changed(module, before.get(name))
    ]
    del held
    changed = [*dict.fromkeys(changed), *install_patches(result, patches, changed)]
    coverage, guarded = Coverage(model=result.eval()), set()
    # Only the outermost are counted: a hook inside compiled code would break its graph.
    for name in outermost(changed):
        result.get_submodule(name).register_forward_hook(coverage.add(name or WHOLE_MODEL).count)
    coverage.inner = [name for name in changed if name and name not in coverage.counters]
    for layer in map(result.get_submodule, changed):
        own = getattr(layer.forward, "__func__", layer.forward)
        code = getattr(getattr(own, "func", own), "__code__", type(own))
        is_library = type(layer).__module__.startswith(("torch.", "transformers."))
        if code not in guarded and (has_other_forward(layer) or not is_library):
            guarded.add(code)
            vars(layer)["forward"] = context.guard(layer.forward, in_place=True)
    return coverage


def _call(function: Kernel, model: nn.Module) -> nn.Module:
    """A patcher in Liger's style takes `model` by name, after its switches, or takes nothing."""
    try:
        takes = inspect.signature(function).parameters
    except ValueError:
        return _call(lambda own: function(own), model)
    try:
        if "model" in takes and takes["model"].kind is not inspect.Parameter.POSITIONAL_ONLY:
            result = function(model=model)
        else:
            result = function(model) if takes else function()
    except (TypeError, AttributeError) as error:
        raise EvalkitError(f"given the model, it raised {summarize(error)}; {_HINT}") from error
    if not isinstance(result, nn.Module | None):
        raise EvalkitError(f"it returned a {type(result).__name__}, not a model; {_HINT}")
    return model if result is None else result


def _has_changed(module: nn.Module, before: list[Any] | None) -> bool:
    """A layer or a function under a new name changes nothing: no old code calls it."""
    if before is None:
        return True
    place, kind, children, own = _state(module)
    children = [name for name in children if name in before[2]]
    added = own.keys() - before[3].keys()
    idle = {key for key in added if callable(vars(module).get(key)) and not hasattr(kind, key)}
    return [place, kind, children, {k: v for k, v in own.items() if k not in idle}] != before


def _state(module: nn.Module) -> list[Any]:
    fields = dict(vars(module))
    for table in _TABLES:
        fields |= {f"{table}.{key}": value for key, value in fields.pop(table).items()}
    own = {key: _identity(value) for key, value in fields.items()}
    return [id(module), type(module), list(module._modules), own]


def _identity(value: Any) -> Any:
    if type(value) in (torch.Tensor, nn.Parameter):
        place = value.data_ptr() if has_storage(value) else id(value)
        return place, value.dtype, value.shape
    if hasattr(value, "to_dict"):  # a config
        return repr(vars(value))
    return value if isinstance(value, bool | int | float | str) else id(value)


def _nearest_callable(model: nn.Module, name: str) -> str:
    while name and isinstance(model.get_submodule(name), nn.ModuleList | nn.ModuleDict):
        name = name.rpartition(".")[0]
    return name
