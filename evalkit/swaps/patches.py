"""Takes what a patcher does to transformers' files, and gives it to one model's layers alone."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from evalkit.swaps.errors import EvalkitError
from evalkit.swaps.functions import (
    FunctionLayer,
    expose_functions,
    globals_read,
    plain_function,
    rebind_globals,
)

# New values for globals, by the name of their module.
Patches = dict[str, dict[str, Any]]


@contextlib.contextmanager
def taking_patches(model: nn.Module) -> Iterator[Patches]:
    """Undo what is done meanwhile to the files that define the model, and to their classes.

    The model's layers keep the changes to their classes. Those to globals are left in the result.
    """
    layers = {layer: set(vars(layer)) for layer in model.modules()}
    homes = {type(layer).__module__ for layer in layers}
    files = [sys.modules[name] for name in homes if name.startswith("transformers")]
    classes = [
        value
        for file in files
        for value in vars(file).values()
        if isinstance(value, type) and value.__module__ == file.__name__
    ]
    before = {owner: dict(vars(owner)) for owner in (*files, *classes)}
    patches: Patches = {}
    try:
        yield patches
        changes = _changes(before)
        patches |= {file.__name__: changes[file] for file in files}
        for layer, had in layers.items():
            for name in (name for kind in type(layer).__mro__ for name in changes.get(kind, ())):
                _keep(layer, name, had)
    finally:
        for owner, names in _changes(before).items():
            for name in names:
                if name in before[owner]:
                    setattr(owner, name, before[owner][name])
                else:
                    delattr(owner, name)


def _changes(before: dict[Any, dict[str, Any]]) -> dict[Any, dict[str, Any]]:
    """Return each owner's new or changed attributes."""
    # Python keeps notes of its own under names with two underscores, but none is callable.
    return {
        owner: {
            name: value
            for name, value in vars(owner).items()
            if (name not in old or old[name] is not value) and (callable(value) or name[:2] != "__")
        }
        for owner, old in before.items()
    }


def _keep(layer: nn.Module, name: str, had: set[str]) -> None:
    """Pin a patched class attribute on the layer. `had` names its own before the patcher ran."""
    patched = f"it patches {type(layer).__name__}.{name}"
    if name.startswith("__") and name != "__init__":
        raise EvalkitError(f"{patched}, which cannot hold for one model alone: patch forward")
    if name in had and callable(vars(layer)[name]):
        raise EvalkitError(f"{patched}, which an earlier kernel has replaced: put this one first")
    if name != "__init__":
        vars(layer).setdefault(name, getattr(layer, name))


def install_patches(model: nn.Module, patches: Patches, changed: list[str]) -> list[str]:
    """Show the patches to the model's layers, and return the further ones that this changes."""
    patched = []
    for home, values in ((home, values) for home, values in patches.items() if values):
        old = vars(sys.modules[home])
        functions = [name for name in values if plain_function(old.get(name))]
        layers = {name: m for name, m in model.named_modules() if type(m).__module__ == home}
        for name in values.keys() & {type(layer).__name__ for layer in layers.values()}:
            places = [place for place, layer in layers.items() if type(layer).__name__ == name]
            if not any(f"{other}.".startswith(f"{p}.") for p in places for other in changed):
                raise EvalkitError(
                    f"it rebinds the class {name}, which changes no loaded layer: patch the "
                    f"layers of its `model` argument, or give the class with replaces={name}"
                )
        replaced = {name: old[name] for name in functions}
        for kind in (type(layer) for layer in layers.values() if has_other_forward(layer)):
            replaced[f"{kind.__name__}.forward"] = kind.forward
        _refuse_overlap(replaced, values, old["__file__"])
        for name, layer in layers.items():
            expose_functions([layer], functions)
            for place, child in layer.named_children():
                if isinstance(child, FunctionLayer) and child.name in functions:
                    vars(child)["forward"] = values[child.name]
                    patched.append(f"{name}.{place}".lstrip("."))
            if rebind_globals(layer, {k: v for k, v in values.items() if k not in functions}):
                patched.append(name)
    return [name for name in patched if name not in changed]


def has_other_forward(layer: nn.Module) -> bool:
    """Say whether the layer's forward is neither its class's nor a copy of that."""
    codes = [getattr(owner.forward, "__code__", None) for owner in (layer, type(layer))]
    return codes[0] is not codes[1]


def _refuse_overlap(replaced: dict[str, Any], values: dict[str, Any], file: str) -> None:
    """Refuse to patch both a function and one that it calls."""
    # New code may call the old, which reads the real file, and so would miss the other patch.
    for outer, old in replaced.items():
        read = globals_read(plain, file) if (plain := plain_function(old)) else {}
        inner = [name for name in read.keys() & values.keys() if name != outer]
        if inner:
            raise EvalkitError(
                f"it replaces both {outer} and {inner[0]}, which that calls: drop the second "
                "patch, and call your own function from the first"
            )
