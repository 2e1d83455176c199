"""The real calls of a model's layers and functions, and the layers that a variant has changed."""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from evalkit.guards.calls import Call
from evalkit.runtimes.swapping import copy_sharing_weights
from evalkit.swaps.functions import FunctionLayer, expose_functions, find_functions
from evalkit.swaps.swap import Coverage, parents_of
from evalkit.trials.capture import watching


class PlainLayers:
    """Holds a copy of the unchanged model in which each module-level function is a layer too."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.copy = model, copy_sharing_weights(model)
        expose_functions(self.copy.modules(), find_functions(self.copy))
        self.layers = dict(self.copy.named_modules(remove_duplicate=False))

    def original(self, name: str) -> Any:
        """Return the layer or the function as the baseline calls it."""
        layer = self.layers[name]
        return layer.original if type(layer) is FunctionLayer else self.model.get_submodule(name)

    def changed(self, model: nn.Module, coverages: list[Coverage]) -> list[str]:
        """Name the layers that the swaps changed. An empty name means one has no plain twin."""
        names = [name for coverage in coverages for name in (*coverage.counters, *coverage.inner)]
        present = dict(model.named_modules(remove_duplicate=False)).keys()
        gone = dict(self.model.named_modules(remove_duplicate=False)).keys() - present
        if any({*names}.isdisjoint(parents_of(name)) for name in gone):
            return [""]  # blocks may have been renumbered
        return [*dict.fromkeys(n if n in present and n in self.layers else "" for n in names)]

    def watching(
        self, names: Iterable[str], see: Callable[[str, Call], None]
    ) -> contextlib.AbstractContextManager[None]:
        """Pass each call of these layers to `see`, before it is made."""
        layers = {name: self.layers[name] for name in names}
        return watching(layers, lambda name, args, kwargs: see(name, Call.of(args, kwargs)))

    def family(self, name: str) -> str:
        """Return a key for layers that take the same calls: same place in a block, same size."""
        return f"{re.sub(r'(?<![^.])[0-9]+(?![^.])', '*', name)} {weight_sizes(self.layers[name])}"


def weight_sizes(layer: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in layer.parameters()]


def size_class(call: Call) -> int:
    """Bucket a call by size, as those within a factor of 4 cost much the same per value."""
    return call.tensors[0].numel().bit_length() // 2 if call.tensors else 0
