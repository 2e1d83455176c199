"""A function from model to model, with its coverage found by comparing before and after."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from evalkit.swaps.errors import EvalkitError, summarize
from evalkit.swaps.swap import Coverage
from evalkit.swaps.tensors import has_storage

_HINT = "if it is a kernel for one layer, say which, as in variant.custom.replaces=activation"
_TABLES = ("_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


def rewrite_model(model: nn.Module, function: Callable[[nn.Module], Any]) -> Coverage:
    # The values are held, so that no new object can take an old one's id.
    held = [(module, dict(vars(module))) for module in model.modules()]
    before = {name: _state(module) for name, module in model.named_modules()}
    try:
        result = function(model)
    except (TypeError, AttributeError) as error:
        raise EvalkitError(f"given the model, it raised {summarize(error)}; {_HINT}") from error
    result = model if result is None else result
    if not isinstance(result, nn.Module):
        raise EvalkitError(f"it returned a {type(result).__name__}, not a model; {_HINT}")
    changed = [
        _nearest_callable(result, name)
        for name, module in result.named_modules()
        if _has_changed(module, before.get(name))
    ]
    del held
    coverage = Coverage(model=result.eval())
    for name in dict.fromkeys(changed):
        # Only the outermost: a hook inside compiled code would break its graph.
        if not any(
            name != outer and name.startswith(f"{outer}." * bool(outer)) for outer in changed
        ):
            tally = coverage.add(name or "the whole model")
            result.get_submodule(name).register_forward_hook(tally.count)
    return coverage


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
