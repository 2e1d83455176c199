"""Runs a user's model function or patcher, and finds its coverage by comparing before and after."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import nn

from evalkit.swaps.errors import EvalkitError, summarize
from evalkit.swaps.patches import has_other_forward, install_patches, taking_patches
from evalkit.swaps.swap import WHOLE_MODEL, Context, Coverage, Kernel, outermost
from evalkit.swaps.tensors import has_storage

_HINT = "if it is a kernel for one layer, say which, as in variant.custom.replaces=activation"
_TABLES = ("_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


class _ModuleState(NamedTuple):
    address: int
    kind: type
    children: list[str]
    fields: dict[str, Any]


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
        forward = getattr(layer.forward, "__func__", layer.forward)
        code = getattr(getattr(forward, "func", forward), "__code__", type(forward))
        is_library = type(layer).__module__.startswith(("torch.", "transformers."))
        if code not in guarded and (has_other_forward(layer) or not is_library):
            guarded.add(code)
            vars(layer)["forward"] = context.guard(layer.forward, in_place=True)
    return coverage


def _call(function: Kernel, model: nn.Module) -> nn.Module:
    """Call a function on the model. A patcher like Liger's takes `model` by name, or nothing."""
    try:
        takes = inspect.signature(function).parameters
    except ValueError:
        return _call(lambda given: function(given), model)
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


def _has_changed(module: nn.Module, before: _ModuleState | None) -> bool:
    """Say whether it differs, but for new layers and functions, which no old code calls."""
    if before is None:
        return True
    address, kind, children, fields = _state(module)
    children = [name for name in children if name in before.children]
    added = fields.keys() - before.fields.keys()
    idle = {key for key in added if callable(vars(module).get(key)) and not hasattr(kind, key)}
    return (address, kind, children, {k: v for k, v in fields.items() if k not in idle}) != before


def _state(module: nn.Module) -> _ModuleState:
    fields = dict(vars(module))
    for table in _TABLES:
        fields |= {f"{table}.{key}": value for key, value in fields.pop(table).items()}
    identities = {key: _identity(value) for key, value in fields.items()}
    return _ModuleState(id(module), type(module), list(module._modules), identities)


def _identity(value: Any) -> Any:
    """Return a value that changes when this attribute is replaced."""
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
