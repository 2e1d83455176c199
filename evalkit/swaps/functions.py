"""Gives a model's layers their own values for globals of their file, such as its functions.

The file itself is never changed. A layer gets copies of its methods that read other globals, so the
baseline, and any other model or thread in the process, goes on as before.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Collection, Iterable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from evalkit.swaps.swap import Kernel


class FunctionLayer(nn.Module):
    """Makes a function a child of the layer that calls it, to be swapped, hooked and timed."""

    def __init__(self, name: str, original: Kernel) -> None:
        super().__init__()
        self.name = name
        vars(self).update(original=original, forward=original)


def kind_of(layer: nn.Module) -> str:
    """Return the name of the layer's class, or of the function that it stands for."""
    return layer.name if isinstance(layer, FunctionLayer) else type(layer).__name__


def find_functions(model: nn.Module) -> dict[str, Any]:
    """Return the module-level functions that the model's layers name."""
    return {name: value for layer in model.modules() for name, value in _functions(layer).items()}


def expose_functions(layers: Iterable[nn.Module], names: Collection[str]) -> None:
    """Give each layer that calls one of these functions a FunctionLayer for it."""
    if not names:
        return
    for layer in list(layers):
        functions = {name: value for name, value in _functions(layer).items() if name in names}
        places = {name: f"{name}_" if hasattr(layer, name) else name for name in functions}
        routes = {name: functools.partial(_call_child, layer, places[name]) for name in functions}
        for name, function in functions.items():
            layer.add_module(places[name], child := FunctionLayer(name, function).eval())
            vars(child)["forward"] = _with_globals(function, _file_of(layer), routes)
        rebind_globals(layer, routes)


def rebind_globals(layer: nn.Module, values: dict[str, Any]) -> bool:
    """Make the layer's methods see these values as globals, and say whether they read any."""
    old = _methods(layer) if values else {}
    new = {name: _with_globals(method, _file_of(layer), values) for name, method in old.items()}
    vars(layer).update({n: MethodType(m, layer) for n, m in new.items() if m is not old[n]})
    return new != old


def plain_function(value: Any) -> FunctionType | None:
    """Return the value if it is a function, or the one that `kernels` has wrapped in a module."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value if isinstance(value, FunctionType) else None


@functools.cache
def global_names(code: CodeType) -> frozenset[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    inner = (global_names(value) for value in code.co_consts if isinstance(value, CodeType))
    return frozenset(names.union(*inner))


def _call_child(layer: nn.Module, place: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(layer, place)(*args, **kwargs)


def _file_of(layer: nn.Module) -> str | None:
    return getattr(sys.modules.get(type(layer).__module__), "__file__", None)


def _methods(layer: nn.Module) -> dict[str, FunctionType]:
    home = type(layer).__module__
    if home.startswith(("torch.", "evalkit.")):
        return {}
    kinds = [kind for kind in type(layer).__mro__ if kind.__module__ == home]
    names = {n for kind in kinds for n, value in vars(kind).items() if inspect.isfunction(value)}
    bound = {name: getattr(layer, name) for name in sorted(names) if not name.startswith("__")}
    return {n: m.__func__ for n, m in bound.items() if getattr(m, "__self__", None) is layer}


def _functions(layer: nn.Module) -> dict[str, Any]:
    """Return the global functions that its forward reaches, also through its other methods."""
    methods, pending, read = _methods(layer), ["forward"], dict[str, Any]()
    for name in pending:
        if name in methods:
            read |= globals_read(methods[name], _file_of(layer))
            mentioned = inspect.unwrap(methods[name]).__code__.co_names
            pending += [other for other in mentioned if other not in pending]
    return {name: value for name, value in read.items() if plain_function(value)}


def globals_read(function: FunctionType, file: str | None) -> dict[str, Any]:
    """Return the file's globals that a function reads, or anything that it wraps or calls."""
    reached, pending = dict[str, Any](), [function]
    for current in pending:
        reached |= (read := _direct_globals(current, file))
        near = map(plain_function, (*read.values(), *map(_cell_value, current.__closure__ or ())))
        pending += [other for other in near if other and other not in pending]
    return reached


def _direct_globals(function: FunctionType, file: str | None) -> dict[str, Any]:
    space = function.__globals__
    names = global_names(function.__code__) if space.get("__file__") == file else ()
    return {name: space[name] for name in names if name in space}


def _cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _with_globals(value: Any, file: str | None, values: dict[str, Any], outer: Any = ()) -> Any:
    """Copy a function so that it sees these values as globals. What needs no copy is returned."""
    old = plain_function(value)
    if old is None or old in outer or values.keys().isdisjoint(globals_read(old, file)):
        return value
    copy = functools.partial(_with_globals, file=file, values=values, outer=(*outer, old))
    space = old.__globals__
    if read := _direct_globals(old, file):
        space = space | {name: copy(original) for name, original in read.items()} | values
        space.pop("__name__", None)  # or torch.compile would look the globals up in the real file
    cells = [
        CellType(copy(_cell_value(cell))) if plain_function(_cell_value(cell)) else cell
        for cell in old.__closure__ or ()
    ]
    # A code object of its own, since torch.compile ties what it compiles to one set of globals.
    new = FunctionType(old.__code__.replace(), space, old.__name__, old.__defaults__, tuple(cells))
    new.__kwdefaults__ = old.__kwdefaults__
    return functools.update_wrapper(new, old)
