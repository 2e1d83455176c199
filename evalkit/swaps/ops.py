"""The table of operations that a user's kernel can replace in a model, or be checked against."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from evalkit.swaps.activations import activation_kind, swap_activations
from evalkit.swaps.attention import swap_attention
from evalkit.swaps.convolutions import is_convolution, swap_convolutions
from evalkit.swaps.errors import EvalkitError, suggest
from evalkit.swaps.functions import expose_functions, find_functions, kind_of
from evalkit.swaps.linears import is_linear, swap_linears
from evalkit.swaps.norms import read_norm, swap_norms
from evalkit.swaps.swap import Coverage, Kernel, find_modules
from evalkit_kernels.norms import layernorm, rmsnorm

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
    # Is a layer just this op? A kernel that is a class takes the place of such layers.
    finds: Callable[[nn.Module], bool] | None = None
    # For an op that is not made for rows of any shape: whole calls, given a device and a dtype.
    examples: Callable[[torch.Tensor], list[Arguments]] | None = None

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


def _activation_op(reference: Kernel, *kinds: str) -> Op:
    return Op(
        ("x",),
        reference,
        lambda model, kernel, *globs: swap_activations(model, kernel, kinds, *globs),
        finds=lambda layer: activation_kind(layer) in kinds,
    )


def _norm_op(kind: str, parameters: tuple[str, ...], reference: Kernel, complete: Any) -> Op:
    return Op(
        parameters,
        reference,
        lambda model, kernel, *globs: swap_norms(model, {kind: kernel}, *globs),
        complete,
        finds=lambda layer: (norm := read_norm(layer)) is not None and norm.kind == kind,
    )


def _convolution_op(kind: Any, reference: Kernel, sides: tuple[int, ...]) -> Op:
    def examples(like: torch.Tensor) -> list[Arguments]:
        # The kernel's size, stride, padding, dilation, groups, and whether there is a bias.
        forms = [(3, 1, 1, 1, 1, 1), (1, 1, 0, 1, 1, 0), (7, 2, 3, 1, 1, 1), (3, 1, 2, 2, 4, 1)]
        return [
            (
                random_like(like, 4, 64, *sides),
                random_like(like, 48, 64 // groups, *[size] * len(sides)) / 8 / size,
                random_like(like, 48) if biased else None,
                *((value,) * len(sides) for value in spacing),
                groups,
            )
            for size, *spacing, groups, biased in forms
        ]

    return Op(
        ("x", "weight", "bias", "stride", "padding", "dilation", "groups"),
        reference,
        functools.partial(swap_convolutions, kind),
        finds=functools.partial(is_convolution, kind),
        examples=examples,
    )


def _install_linear(
    model: nn.Module, kernel: Kernel, include: list[str], exclude: list[str]
) -> Coverage:
    def bind(weight: torch.Tensor, bias: torch.Tensor | None) -> Kernel:
        weight = weight.contiguous()
        return lambda x: kernel(x, weight, bias)

    return swap_linears(model, lambda _: bind, include, exclude)


def _linear_arguments(x: torch.Tensor) -> Arguments:
    width = x.shape[-1]
    outputs = min(width + 3, 517) if width % 64 else width
    return x, random_like(x, outputs, width) / width**0.5, random_like(x, outputs) * x.abs().mean()


def _layernorm_arguments(x: torch.Tensor) -> Arguments:
    return x, 1 + random_like(x, x.shape[-1]) / 4, random_like(x, x.shape[-1]) / 4, 1e-5


def _rmsnorm_arguments(x: torch.Tensor) -> Arguments:
    return x, 1 + random_like(x, x.shape[-1]) / 4, 1e-6


def _attention_arguments(q: torch.Tensor) -> Arguments:
    return q, random_like(q, *q.shape), random_like(q, *q.shape), None, False, q.shape[-1] ** -0.5


OPS = {
    "activation": _activation_op(F.gelu, "gelu", "silu", "relu"),
    "gelu": _activation_op(F.gelu, "gelu"),
    "silu": _activation_op(F.silu, "silu"),
    "relu": _activation_op(F.relu, "relu"),
    "softmax": Op(("x",), functools.partial(F.softmax, dim=-1), offset=1000.0),
    "layernorm": _norm_op(
        "layernorm", ("x", "weight", "bias", "eps"), layernorm, _layernorm_arguments
    ),
    "rmsnorm": _norm_op("rmsnorm", ("x", "weight", "eps"), rmsnorm, _rmsnorm_arguments),
    "linear": Op(
        ("x", "weight", "bias"),
        F.linear,
        _install_linear,
        _linear_arguments,
        (512, 1024),
        finds=is_linear,
    ),
    "conv1d": _convolution_op(nn.Conv1d, F.conv1d, (1501,)),
    "conv2d": _convolution_op(nn.Conv2d, F.conv2d, (37, 41)),
    "attention": Op(
        ("q", "k", "v", "mask", "causal", "scale"),
        attention,
        swap_attention,
        _attention_arguments,
        (2, 8, 512, 64),
        activations=3,
    ),
}


def find_layers(
    model: nn.Module, name: str, include: list[str], exclude: list[str]
) -> dict[str, nn.Module]:
    """Find layers by an op's name, a class's, a module-level function's, or `kernels`' name."""
    functions = find_functions(model)
    hub = {getattr(value, "kernel_layer_name", None): key for key, value in functions.items()}
    if not (op := OPS.get(name)) or not op.finds:
        expose_functions(model.modules(), {name := hub.get(name, name)} & functions.keys())

    def wanted(layer: nn.Module) -> bool:
        if op and op.finds:
            return op.finds(layer)
        return name in (kind_of(layer), getattr(layer, "kernel_layer_name", None))

    if not (op and op.finds) and not any(wanted(m) for m in model.modules() if m is not model):
        choices = [*(key for key in OPS if OPS[key].install), "norm", *functions]
        raise EvalkitError(
            f"replaces={name} is no kind of layer, class or function in this model: "
            + suggest(name, {*choices, *(kind_of(m) for m in model.modules() if m is not model)})
        )
    return find_modules(model, wanted, name, include, exclude)


def op_like(reference: Callable[..., torch.Tensor]) -> Op:
    """Make an op from a user's reference: each required argument is a tensor of one shape."""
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
