"""Holds a call's arguments, however nested, so that it can be copied, varied and made again."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree
from transformers import Cache

from evalkit.swaps.swap import Kernel
from evalkit.swaps.tensors import has_storage


@dataclass(frozen=True)
class Call:
    # Flattened: no tuple, list or dict is among them.
    arguments: tuple[Any, ...]
    nesting: Any

    @classmethod
    def of(cls, args: Any, kwargs: dict[str, Any] | None = None) -> "Call":
        leaves, nesting = pytree.tree_flatten((tuple(args), kwargs or {}))
        return cls(tuple(leaves), nesting)

    def on(self, function: Kernel) -> Any:
        args, kwargs = self.nested()
        return function(*args, **kwargs)

    def nested(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return pytree.tree_unflatten(self.arguments, self.nesting)

    def named(self) -> Iterator[tuple[str, Any]]:
        """Yield each value under its argument's number or keyword."""
        args, kwargs = self.nested()
        for name, value in (dict(enumerate(args, 1)) | kwargs).items():
            for number, leaf in enumerate(pytree.tree_leaves(value)):
                yield (f"{name}, item {number + 1}" if number else str(name)), leaf

    def replacing(self, values: dict[int, Any]) -> "Call":
        """Return the call with other values at these indices of `arguments`."""
        return replace(self, arguments=tuple((dict(enumerate(self.arguments)) | values).values()))

    def map(self, change: Kernel) -> "Call":
        return replace(self, arguments=tuple(map(change, self.arguments)))

    def copy(self, tensors: bool = True) -> "Call":
        """Copy any key-value cache, since a call changes it, and with `tensors` the tensors too."""
        return self.map(lambda v: copy_argument(v) if tensors or isinstance(v, Cache) else v)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(self.arguments)

    def __reduce__(self) -> Any:
        return Call.of, self.nested()


def copy_argument(value: Any) -> Any:
    """Copy a cache or a tensor. A tensor keeps its strides and offset, which `clone` would tidy."""
    if isinstance(value, Cache):
        return copy.deepcopy(value)
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not has_storage(value):
        return value
    if value.is_quantized:
        return value.clone()
    storage = value.untyped_storage().clone()
    return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and has_storage(value)
