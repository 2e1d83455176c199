"""Replaces activations with cheaper functions."""

import inspect
import re
from collections.abc import Callable

import torch
from torch import nn

from evalkit.swaps.backend import load_kernels, note_backend
from evalkit.swaps.swap import CallCounter, Context, Coverage, Globs, find_modules
from evalkit_kernels import activations

_FUNCTION_CALL = re.compile(r"\b(?:F|functional)\.(gelu|silu)\(")


def activation_kind(module: nn.Module) -> str | None:
    """Return gelu, silu or relu for such a class of torch or transformers, and otherwise None."""
    is_standard = type(module).__module__.startswith(("torch.nn.", "transformers.activations"))
    name = type(module).__name__.lower()
    return next((kind for kind in ("gelu", "silu", "relu") if is_standard and kind in name), None)


class SwappedActivation(nn.Module):
    def __init__(
        self, function: Callable[[torch.Tensor], torch.Tensor], counter: CallCounter
    ) -> None:
        super().__init__()
        self._function, self._counter = function, counter

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._counter.count()
        return self._function(x)


def swap_activations(
    model: nn.Module,
    function: Callable[[torch.Tensor], torch.Tensor],
    kinds: tuple[str, ...],
    include: list[str],
    exclude: list[str],
) -> Coverage:
    coverage = Coverage()
    label = f"{' or '.join(kinds).upper().replace(' OR ', ' or ')} activation"
    for name in find_modules(model, lambda m: activation_kind(m) in kinds, label, include, exclude):
        model.set_submodule(name, SwappedActivation(function, coverage.add(name)))
    coverage.notes += _notes_on_functional_calls(model, kinds)
    return coverage


def gelu_tanh(model: nn.Module, include: Globs, exclude: Globs, context: Context) -> Coverage:
    return _swap_in_approximation(model, "gelu_tanh", "gelu", include, exclude, context.backend)


def gelu_sigmoid(model: nn.Module, include: Globs, exclude: Globs, context: Context) -> Coverage:
    return _swap_in_approximation(model, "gelu_sigmoid", "gelu", include, exclude, context.backend)


def hard_silu(model: nn.Module, include: Globs, exclude: Globs, context: Context) -> Coverage:
    return _swap_in_approximation(model, "hard_silu", "silu", include, exclude, context.backend)


def relu(model: nn.Module, include: Globs, exclude: Globs) -> Coverage:
    return swap_activations(model, activations.relu, ("gelu", "silu"), include, exclude)


def _swap_in_approximation(
    model: nn.Module, name: str, kind: str, include: list[str], exclude: list[str], backend: str
) -> Coverage:
    function = getattr(load_kernels("activations", model, backend), name)
    coverage = swap_activations(model, function, (kind,), include, exclude)
    return note_backend(coverage, model, backend)


def _notes_on_functional_calls(model: nn.Module, kinds: tuple[str, ...]) -> list[str]:
    notes = []
    for owner in dict.fromkeys(type(module) for module in model.modules()):
        if not owner.__module__.startswith("transformers.models"):
            continue
        try:
            called = set(_FUNCTION_CALL.findall(inspect.getsource(owner.forward)))
        except (OSError, TypeError):
            continue
        for kind in sorted(called.intersection(kinds)):
            notes.append(f"not reached: {owner.__name__} calls {kind} as a function")
    return notes
