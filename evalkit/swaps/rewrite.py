"""A function of the model, or a patcher, with its coverage found by comparing before and after."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from evalkit.swaps.errors import EvalkitError, summarize
from evalkit.swaps.functions import (
    FunctionLayer,
    expose_functions,
    plain_function,
    rebind_globals,
)
from evalkit.swaps.swap import WHOLE_MODEL, Context, Coverage, Kernel, outermost
from evalkit.swaps.tensors import has_storage

_HINT = "if it is a kernel for one layer, say which, as in variant.custom.replaces=activation"
_TABLES = ("_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


def rewrite_model(model: nn.Module, function: Kernel, context: Context) -> Coverage:
    # The values are held, so that no new object can take an old one's id.
    held = [(module, dict(vars(module))) for module in model.modules()]
    before = {name: _state(module) for name, module in model.named_modules()}
    with _taking_patches(model) as patches:
        result = _call(function, model)
    changed = [
        _nearest_callable(result, name)
        for name, module in result.named_modules()
        if _has_changed(module, before.get(name))
    ]
    del held
    changed = [*dict.fromkeys(changed), *_patch_globals(result, patches, changed)]
    coverage, guarded = Coverage(model=result.eval()), set()
    # Only the outermost are counted: a hook inside compiled code would break its graph.
    for name in outermost(changed):
        result.get_submodule(name).register_forward_hook(coverage.add(name or WHOLE_MODEL).count)
    coverage.inner = [name for name in changed if name and name not in coverage.tallies]
    for layer in map(result.get_submodule, changed):
        own = getattr(layer.forward, "__func__", layer.forward)
        code = getattr(getattr(own, "func", own), "__code__", type(own))
        if code not in guarded:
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


@contextlib.contextmanager
def _taking_patches(model: nn.Module) -> Iterator[dict[str, dict[str, Any]]]:
    """Undoes what is done meanwhile to the files that define the model, and to their classes.

    The model's layers keep the changes to their classes. Those to globals are given, by file.
    """
    layers = list(model.modules())
    homes = {type(layer).__module__ for layer in layers}
    files = [sys.modules[name] for name in homes if name.startswith("transformers")]
    classes = [
        value
        for file in files
        for value in vars(file).values()
        if isinstance(value, type) and value.__module__ == file.__name__
    ]
    before = {owner: dict(vars(owner)) for owner in (*files, *classes)}
    patches: dict[str, dict[str, Any]] = {}
    try:
        yield patches
    finally:
        changes = {
            owner: {k: v for k, v in vars(owner).items() if k not in old or old[k] is not v}
            for owner, old in before.items()
        }
        patches |= {file.__name__: changes[file] for file in files}
        for layer in layers:
            for name in (name for kind in type(layer).__mro__ for name in changes.get(kind, ())):
                if not name.startswith("__"):
                    vars(layer).setdefault(name, getattr(layer, name))
        for owner, names in changes.items():
            for name in names:
                if name in before[owner]:
                    setattr(owner, name, before[owner][name])
                elif not name.startswith("__"):
                    delattr(owner, name)


def _patch_globals(
    model: nn.Module, patches: dict[str, dict[str, Any]], changed: list[str]
) -> list[str]:
    """Lets the model's own layers see them. Returns the names of the layers that this changes."""
    found = []
    for home, values in patches.items():
        old = vars(sys.modules[home])
        functions = [name for name in values if plain_function(old.get(name))]
        own = {name: m for name, m in model.named_modules() if type(m).__module__ == home}
        for name in values.keys() & {type(layer).__name__ for layer in own.values()}:
            places = [place for place, layer in own.items() if type(layer).__name__ == name]
            if not any(f"{other}.".startswith(f"{p}.") for p in places for other in changed):
                raise EvalkitError(
                    f"it rebinds the class {name}, which changes no loaded layer: patch the "
                    f"layers of its `model` argument, or give the class with replaces={name}"
                )
        for name, layer in own.items():
            expose_functions([layer], functions)
            for place, child in layer.named_children():
                if isinstance(child, FunctionLayer) and child.name in functions:
                    vars(child)["forward"] = values[child.name]
                    found.append(f"{name}.{place}".lstrip("."))
            if rebind_globals(layer, {k: v for k, v in values.items() if k not in functions}):
                found.append(name)
    return [name for name in found if name not in changed]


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
