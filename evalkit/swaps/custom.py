"""A user's own kernel, in place of one kind of layer or as a function of the whole model."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from evalkit.errors import EvalkitError, suggest
from evalkit.guards.probes import Guarded, Kernel
from evalkit.swaps.activations import swap_activations
from evalkit.swaps.attention import swap_attention
from evalkit.swaps.linears import swap_linears
from evalkit.swaps.norms import swap_norms
from evalkit.swaps.rewrite import rewrite_model
from evalkit.swaps.swap import Coverage, Globs, find_modules
from evalkit.usercode.targets import load_target

_ACTIVATIONS = ("gelu", "silu", "relu")
# Each kind of layer, and what its kernel takes.
SIGNATURES = {
    **dict.fromkeys(("activation", *_ACTIVATIONS), ("x",)),
    "linear": ("x", "weight", "bias"),
    "layernorm": ("x", "weight", "bias", "eps"),
    "rmsnorm": ("x", "weight", "eps"),
    "attention": ("q", "k", "v", "mask", "causal", "scale"),
}


def custom(
    model: nn.Module, kernel: str, replaces: str | None, include: Globs, exclude: Globs
) -> Coverage:
    function = load_kernel(kernel)
    if replaces is None:
        if include or exclude:
            raise EvalkitError("include and exclude need replaces=: a model function aims itself")
        return rewrite_model(model, function)
    if replaces == "norm":
        replaces = "layernorm" if _takes(function, 4) else "rmsnorm"
    if replaces not in SIGNATURES:
        return _swap_class(model, function, replaces, include, exclude)
    check_signature(function, SIGNATURES[replaces], replaces)
    guarded = Guarded(function)
    coverage = swap_layers(model, replaces, guarded, include, exclude)
    coverage.guards.append(guarded)
    return coverage


def load_kernel(target: str) -> Any:
    kernel = load_target(target)
    if type(kernel).__module__.startswith("triton."):
        raise EvalkitError(f"{target} is a bare Triton kernel: name the function that launches it")
    if not callable(kernel):
        raise EvalkitError(f"{target} is not a function: name one")
    return kernel


def check_signature(function: Kernel, parameters: tuple[str, ...], kind: str) -> None:
    if not _takes(function, len(parameters)):
        raise EvalkitError(f"a kernel for {kind} must take ({', '.join(parameters)})")


def swap_layers(
    model: nn.Module, kind: str, kernel: Kernel, include: list[str], exclude: list[str]
) -> Coverage:
    if kind == "linear":
        bind = functools.partial(_bind_weights, kernel)
        return swap_linears(model, lambda _: bind, include, exclude)
    if kind in ("layernorm", "rmsnorm"):
        return swap_norms(model, {kind: kernel}, include, exclude)
    if kind == "attention":
        return swap_attention(model, kernel, include, exclude)
    kinds = _ACTIVATIONS if kind == "activation" else (kind,)
    return swap_activations(model, kernel, kinds, include, exclude)


def _bind_weights(
    kernel: Kernel, weight: torch.Tensor, bias: torch.Tensor | None
) -> Callable[[torch.Tensor], torch.Tensor]:
    weight = weight.contiguous()
    return lambda x: kernel(x, weight, bias)


def _swap_class(
    model: nn.Module, function: Any, class_name: str, include: list[str], exclude: list[str]
) -> Coverage:
    present = {type(module).__name__ for module in model.modules() if module is not model}
    if class_name not in present:
        raise EvalkitError(
            f"replaces={class_name} is no kind of layer and no class in this model: "
            + suggest(class_name, [*SIGNATURES, "norm", *present])
        )
    layers = find_modules(
        model, lambda module: type(module).__name__ == class_name, class_name, include, exclude
    )
    coverage = Coverage()
    for name, layer in layers.items():
        if isinstance(function, type) and issubclass(function, nn.Module):
            model.set_submodule(name, layer := function(layer).eval())
            forward = layer.forward
        else:
            forward = functools.partial(function, _twin(layer))
        if not coverage.guards:
            coverage.guards.append(forward := Guarded(forward))
        layer.forward = forward
        layer.register_forward_hook(coverage.add(name).count)
    return coverage


def _twin(layer: nn.Module) -> nn.Module:
    """The layer as it was, sharing its parts, so that a kernel may call it without recursing."""
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), _forward_hooks={}, _forward_pre_hooks={})  # they run outside
    return twin


def _takes(function: Kernel, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a built-in that does not say
        return True
    return True
