"""Shortens a model to one block of each kind, which shows a cliff as well as all of them do."""

import contextlib
import functools
import inspect
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from evalkit.swaps.drop_layers import find_stacks

# A block's own number makes it no other kind of block.
_NUMBERING = re.compile(r"idx|index|number|_id$|^evalkit_site$|^evalkit_was_called$")
_BY_NUMBER = re.compile(rb"layer_(idx|id|index|number) *(<|>|[=!]=|%|in |not in )")


def branches_on_block(source: bytes) -> bool:
    """Say whether a kernel's code asks which block it is in, so that one may not stand for all."""
    return bool(_BY_NUMBER.search(source))


def plain_names(model: nn.Module) -> dict[str, str]:
    """Map each module's name to its name in the plain model, where no block is dropped."""
    names: dict[str, str] = {}
    for name, module in model.named_modules():
        parent, dot, last = name.rpartition(".")
        names[name] = vars(module).get("evalkit_site") or names.get(parent, "") + dot + last
    return names


def find_repeats(model: nn.Module, changed: list[set[str]], keeps_last: bool) -> list[str]:
    """Return the blocks that are built, and changed by each kernel, as an earlier one is."""
    repeats = []
    for stack_name, stack in find_stacks(model).items():
        seen = set()
        # Of the last two, one is odd and the other is even.
        for index, block in enumerate(stack[:-2] if keeps_last else stack):
            name = f"{stack_name}.{index}"
            kind = tuple(_block_signature(name, block, changed))
            if kind in seen:
                repeats.append(name)
            seen.add(kind)
    return repeats


def _block_signature(name: str, block: nn.Module, changed: list[set[str]]) -> Iterator[Any]:
    for part, layer in block.named_modules():
        is_changed = (f"{name}.{part}".strip(".") in names for names in changed)
        yield part, *is_changed, *_layer_signature(layer)


def _layer_signature(layer: nn.Module) -> Iterator[Any]:
    yield type(layer).__name__
    yield from (weight.shape for weight in layer.parameters(recurse=False))
    for name, value in vars(layer).items():
        if _NUMBERING.search(name) or isinstance(value, dict | set):
            continue
        if isinstance(value, bool | int | str | None):
            yield name, value
        else:
            value = inspect.unwrap(value) if callable(value) else value
            value = value.func if isinstance(value, functools.partial) else value
            yield name, getattr(value, "__code__", type(value).__name__)


@contextlib.contextmanager
def skipping(model: nn.Module, names: Collection[str]) -> Iterator[None]:
    """Let each of these blocks return what the last one before it has returned."""
    with contextlib.ExitStack() as undo:
        for stack_name, stack in find_stacks(model).items():
            last: list[Any] = [None]
            for index, block in enumerate(stack):
                if index and f"{stack_name}.{index}" in names:
                    undo.callback(_restore_forward, block, vars(block).get("forward"))
                    vars(block)["forward"] = functools.partial(_replay_output, last)
                else:
                    save = functools.partial(_save_output, last)
                    undo.enter_context(block.register_forward_hook(save))
        yield


def _save_output(last: list[Any], _block: nn.Module, _args: Any, output: Any) -> None:
    last[0] = output


@torch.compiler.disable
def _replay_output(last: list[Any], *_: Any, **__: Any) -> Any:
    return last[0]


def _restore_forward(block: nn.Module, forward: Any) -> None:
    del vars(block)["forward"]
    if forward is not None:
        vars(block)["forward"] = forward
