"""Watches the calls of a model's layers, and keeps copies of some."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from evalkit.guards.calls import Call, tensors_in

# It gets the layer's name and the call's args and kwargs, and after the call its output too.
Watcher = Callable[..., None]


@contextlib.contextmanager
def watching(
    layers: Mapping[str, nn.Module], before: Watcher | None = None, after: Watcher | None = None
) -> Iterator[None]:
    """Hook these layers, so that `before` and `after` are called around each forward call."""

    def tell(watcher: Watcher, name: str, _layer: nn.Module, *call: Any) -> None:
        watcher(name, *call)

    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            if before:
                hook = functools.partial(tell, before, name)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            if after:
                hook = functools.partial(tell, after, name)
                hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        yield


class CapturedCall(NamedTuple):
    layer: str
    call: Call
    rank: float


class CapturedCalls:
    """Counts the calls of each kind, and keeps a copy of the first with the highest rank."""

    def __init__(self) -> None:
        self.kept: dict[Any, CapturedCall] = {}
        self.counts: Counter[Any] = Counter()

    def add(self, kind: Hashable, layer: str, call: Call, rank: float = 0.0) -> None:
        self.counts[kind] += 1
        if rank > (self.kept[kind].rank if kind in self.kept else -1):
            self.kept[kind] = CapturedCall(layer, call.copy(), rank)


@contextlib.contextmanager
def keeping_outputs(
    model: nn.Module, names: list[str], of_inputs: bool = False
) -> Iterator[dict[str, list[torch.Tensor]]]:
    """Keep the first tensor that each of these modules gives, or takes, call by call."""
    kept: dict[str, list[torch.Tensor]] = defaultdict(list)

    def keep(name: str, args: Any, kwargs: Any, output: Any) -> None:
        if tensors := tensors_in((args, kwargs) if of_inputs else output):
            kept[name].append(tensors[0].detach().clone())

    with watching({n: m for n, m in model.named_modules() if n in names}, after=keep):
        yield kept
