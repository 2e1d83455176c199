"""Notes what a model's blocks are called with, and makes those calls again, a block at a time."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from evalkit.swaps.drop_layers import find_stacks


@dataclass
class _Call:
    # Its first argument. It is None where that is what the block before has just returned.
    hidden: Tensor | None
    # The number of that block's call.
    source: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Replay:
    """Holds the inputs of each stack's first block, and for the others only masks and the like."""

    def __init__(self, model: nn.Module) -> None:
        self.blocks = {
            f"{name}.{index}": block
            for name, stack in find_stacks(model).items()
            for index, block in enumerate(stack)
        }
        self._calls: dict[str, list[_Call]] = {name: [] for name in self.blocks}
        self._before = dict(zip([*self.blocks][1:], self.blocks, strict=False))
        # Each key-value cache as it was at first, since every block must fill it anew.
        self._empty: weakref.WeakKeyDictionary[Cache, Cache] = weakref.WeakKeyDictionary()
        self._latest: tuple[str, Any] = ("", None)
        self._outputs: list[Tensor] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, block in self.blocks.items():
                enter, leave = (functools.partial(f, name) for f in (self._enter, self._leave))
                hooks.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(leave, prepend=True))
            yield

    def run(self, name: str) -> None:
        """Make a block's calls again. Blocks must run in their order, and each only once."""
        outputs, caches = [], dict[int, Cache]()

        def fresh(value: Any) -> Any:
            if isinstance(value, Cache) and id(value) not in caches:
                caches.clear()  # the sample before has ended
                caches[id(value)] = copy.deepcopy(value)
            return caches.get(id(value), value)

        with torch.inference_mode():
            for call in self._calls.pop(name):
                hidden = self._outputs[call.source] if call.hidden is None else call.hidden
                kwargs = {key: fresh(value) for key, value in call.kwargs.items()}
                output = self.blocks[name].forward(hidden, *map(fresh, call.args), **kwargs)
                outputs.append(_hidden_in(output))
        self._outputs = outputs

    def _enter(self, name: str, _block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kwargs = {key: self._as_at_first(value) for key, value in kwargs.items()}
        hidden, *rest = args or [kwargs.pop("hidden_states")]
        source, output = self._latest
        follows = source == self._before.get(name) and hidden is output
        number = len(self._calls[source]) - 1 if follows else 0
        kept = None if follows else hidden.clone()
        self._calls[name].append(_Call(kept, number, tuple(map(self._as_at_first, rest)), kwargs))

    def _leave(self, name: str, _block: Any, _args: Any, output: Any) -> None:
        self._latest = name, _hidden_in(output)

    def _as_at_first(self, value: Any) -> Any:
        if not isinstance(value, Cache):
            return value
        if value not in self._empty:
            self._empty[value] = copy.deepcopy(value)
        return self._empty[value]


def _hidden_in(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
