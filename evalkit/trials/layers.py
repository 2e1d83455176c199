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
    """A copy of the unchanged model in which each module-level function is a layer too."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.copy = model, copy_sharing_weights(model)
        expose_functions(self.copy.modules(), find_functions(self.copy))
        self.layers = dict(self.copy.named_modules(remove_duplicate=False))

    def original(self, name: str) -> Any:
        """The layer or the function as the baseline calls it."""
        layer = self.layers[name]
        return layer.original if type(layer) is FunctionLayer else self.model.get_submodule(name)

    def changed(self, model: nn.Module, coverages: list[Coverage]) -> list[str]:
        """The layers in which that model differs. If one has no match here, the empty name too."""
        names = [name for own in coverages for name in (*own.counters, *own.inner)]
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
        """Layers at the same place in each block, and of the same size, take the same calls."""
        return f"{re.sub(r'(?<![^.])[0-9]+(?![^.])', '*', name)} {weight_sizes(self.layers[name])}"


def weight_sizes(layer: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in layer.parameters()]


def size_class(call: Call) -> int:
    """Calls within a factor of 4 cost much the same for each value."""
    return max((tensor.numel() for tensor in call.tensors[:1]), default=0).bit_length() // 2
