"""The table of operations that a user's kernel can replace in a model, or be checked against."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from evalkit.swaps.activations import swap_activations
from evalkit.swaps.attention import swap_attention
from evalkit.swaps.errors import EvalkitError
from evalkit.swaps.linears import swap_linears
from evalkit.swaps.norms import swap_norms
from evalkit.swaps.swap import Coverage, Kernel

Arguments = tuple[Any, ...]
# (model, kernel, include, exclude)
Install = Callable[[nn.Module, Kernel, list[str], list[str]], Coverage]


@dataclass(frozen=True)
class Op:
    parameters: tuple[str, ...]
    reference: Callable[..., torch.Tensor]
    # Puts a kernel into a model's layers of this kind. None if no layer is just this op.
    install: Install | None = None
    # Given x, makes every argument.
    complete: Callable[[torch.Tensor], Arguments] = lambda x: (x,)
    timed_shape: tuple[int, ...] = (1024, 1536)
    # A mean that the inputs may well have.
    offset: float = 4.0
    # How many arguments, from the first, change with every call. The rest are weights.
    activations: int = 1

    def takes(self, kernel: Kernel) -> bool:
        try:
            inspect.signature(kernel).bind(*self.parameters)
        except TypeError:
            return False
        except ValueError:  # a built-in that does not say
            pass
        return True

    def check_signature(self, kernel: Kernel, name: str) -> None:
        if not self.takes(kernel):
            raise EvalkitError(f"a kernel for {name} must take ({', '.join(self.parameters)})")


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, causal: bool, scale: float
) -> torch.Tensor:
    grouped = k.shape[1] != q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, 0, causal, scale=scale, enable_gqa=grouped)


def random_like(x: torch.Tensor, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=x.device).to(x.dtype)


def _activations(*kinds: str) -> Install:
    return lambda model, kernel, *globs: swap_activations(model, kernel, kinds, *globs)


def _norms(kind: str) -> Install:
    return lambda model, kernel, *globs: swap_norms(model, {kind: kernel}, *globs)


def _linears(model: nn.Module, kernel: Kernel, include: list[str], exclude: list[str]) -> Coverage:
    def bind(weight: torch.Tensor, bias: torch.Tensor | None) -> Kernel:
        weight = weight.contiguous()
        return lambda x: kernel(x, weight, bias)

    return swap_linears(model, lambda _: bind, include, exclude)


def _linear(x: torch.Tensor) -> Arguments:
    width = x.shape[-1]
    outputs = min(width + 3, 517) if width % 64 else width
    return x, random_like(x, outputs, width) / width**0.5, random_like(x, outputs) * x.abs().mean()


def _layernorm(x: torch.Tensor) -> Arguments:
    return x, 1 + random_like(x, x.shape[-1]) / 4, random_like(x, x.shape[-1]) / 4, 1e-5


def _rmsnorm(x: torch.Tensor) -> Arguments:
    return x, 1 + random_like(x, x.shape[-1]) / 4, 1e-6


def _attention(q: torch.Tensor) -> Arguments:
    return q, random_like(q, *q.shape), random_like(q, *q.shape), None, False, q.shape[-1] ** -0.5


OPS = {
    "activation": Op(("x",), F.gelu, _activations("gelu", "silu", "relu")),
    "gelu": Op(("x",), F.gelu, _activations("gelu")),
    "silu": Op(("x",), F.silu, _activations("silu")),
    "relu": Op(("x",), F.relu, _activations("relu")),
    "softmax": Op(("x",), functools.partial(F.softmax, dim=-1), offset=1000.0),
    "layernorm": Op(
        ("x", "weight", "bias", "eps"),
        lambda x, w, b, eps: F.layer_norm(x, w.shape, w, b, eps),
        _norms("layernorm"),
        _layernorm,
    ),
    "rmsnorm": Op(
        ("x", "weight", "eps"),
        lambda x, w, eps: F.rms_norm(x, w.shape, w, eps),
        _norms("rmsnorm"),
        _rmsnorm,
    ),
    "linear": Op(("x", "weight", "bias"), F.linear, _linears, _linear, (512, 1024)),
    "attention": Op(
        ("q", "k", "v", "mask", "causal", "scale"),
        attention,
        swap_attention,
        _attention,
        (2, 8, 512, 64),
        activations=3,
    ),
}


def op_like(reference: Callable[..., torch.Tensor]) -> Op:
    """For a user's reference alone: each required argument is a tensor of one shape."""
    try:
        parameters = inspect.signature(reference).parameters.values()
        more = (
            sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) - 1
        )
    except ValueError:
        more = 0

    def complete(x: torch.Tensor) -> Arguments:
        return x, *(random_like(x, *x.shape) for _ in range(more))

    return Op((), reference, None, complete, activations=1 + max(more, 0))
