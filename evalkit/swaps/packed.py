"""Runs float linear layers on the CPU by whichever kernel is fastest for each number of rows."""

import bisect
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from evalkit.swaps.backend import require_cpu
from evalkit.swaps.choosing import KernelFactories, choose, made_up
from evalkit.swaps.linears import SwappedLinear, holds_floats, weight_of
from evalkit.swaps.swap import Context, Coverage, is_untouched
from evalkit_kernels.floats_cpu import (
    HalvedLinear,
    NativeLinear,
    OneDnnLinear,
    TorchLinear,
    has_onednn,
)

# A call takes the choice that was timed at the first of these that it does not exceed, or the last.
_ROWS = (1, 4, 16, 64, 256)
_KERNELS: dict[str, Any] = {
    "torch": TorchLinear,
    "native": NativeLinear,
    "halved": HalvedLinear,
    "onednn": OneDnnLinear,
}
# A kernel is timed on this many weights, which no cache holds: a part of a layer, or copies of it.
_TIMED_WEIGHTS, _MOST_COPIES = 1 << 24, 16
# Siblings that read one input, in the order in which transformers calls them.
_PROJECTIONS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("gate_proj", "up_proj"),
    ("wi_0", "wi_1"),
)
_CROSS_ATTENTION = ("encoder_attn", "cross")


def packed_linears(model: nn.Module, context: Context) -> Coverage:
    require_cpu(model)
    coverage = Coverage(weights=0)
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if name and _is_plain(layer):
            matmul = _Fastest(weight_of(layer), layer.bias, context)
            if set(matmul.names) != {"torch"}:
                model.set_submodule(name, SwappedLinear(layer, matmul, coverage.add(name)))
                coverage.weights += layer.weight.numel()
    return coverage


def fused_projections(model: nn.Module, context: Context) -> Coverage:
    require_cpu(model)
    coverage = Coverage()
    for name, owner in list(model.named_modules()):
        if any(word in name for word in _CROSS_ATTENTION):
            continue
        for names in _PROJECTIONS:
            layers: list[Any] = [getattr(owner, child, None) for child in names]
            if not all(isinstance(layer, nn.Linear) and _is_plain(layer) for layer in layers):
                continue
            if len({(layer.in_features, layer.weight.dtype) for layer in layers}) > 1:
                continue
            if any((fused := _Fused(layers, context)).fuses):
                for number, (child, layer) in enumerate(zip(names, layers, strict=True)):
                    layer.weight = nn.Parameter(fused.weights[number], requires_grad=False)
                    counter = coverage.add(f"{name}.{child}")
                    setattr(owner, child, SwappedLinear(layer, _Projection(fused, number), counter))
    return coverage


def fused_name(name: str) -> str:
    """Return a name that a layer shares with the siblings that may run as one matmul with it."""
    owner, _, child = name.rpartition(".")
    return next((f"{owner}.{'+'.join(names)}" for names in _PROJECTIONS if child in names), name)


def _is_plain(layer: Any) -> bool:
    return holds_floats(layer) and is_untouched(layer) and layer.weight.is_floating_point()


def _row_bucket(x: Tensor) -> int:
    return bisect.bisect_left(_ROWS, x.numel() // x.shape[-1], hi=len(_ROWS) - 1)


def _title(kind: str, weight: Tensor, rows: int) -> str:
    """Return the name under which a choice of kernel is recorded."""
    dtype = str(weight.dtype).removeprefix("torch.")
    return f"{kind} {dtype}{'' if weight.is_contiguous() else ' transposed'}, {rows} rows"


def _trial_call(matmul: Callable[[Tensor], Any], weight: Tensor, rows: int) -> Callable[[], Any]:
    return functools.partial(matmul, made_up(rows, weight.shape[1]).to(weight.dtype))


class _Fastest:
    """Calls the kernel chosen for the number of rows, which copies any weight on first use."""

    def __init__(self, weight: Tensor, bias: Tensor | None, context: Context) -> None:
        self._weight, self._bias = weight.detach(), None if bias is None else bias.detach()
        self._kernels: dict[str, Any] = {}
        part = self._weight[: max(1, _TIMED_WEIGHTS // weight.shape[1])]

        @functools.cache
        def trial(name: str) -> Callable[[Tensor], Any]:
            # In a model, other layers push a weight out of the caches between its calls.
            copies = min(_MOST_COPIES, _TIMED_WEIGHTS // part.numel())
            turns = itertools.cycle([_KERNELS[name](part.clone(), None) for _ in range(copies)])
            return lambda x: next(turns)(x)

        can_halve = HalvedLinear.is_exact(self._weight)

        def ways(rows: int) -> KernelFactories:
            names = ["torch"]
            if weight.dtype == torch.float32 and rows < _ROWS[-1]:
                names += ["native", "halved"] if can_halve else ["native"]
            if has_onednn(weight.dtype):
                names.append("onednn")
            return {n: lambda n=n: _trial_call(trial(n), part, rows) for n in names}  # type: ignore[misc]

        kind = "linear {}x{}".format(*weight.shape)
        if can_halve:
            kind += " from bfloat16 to"
        self.names = [choose(context, _title(kind, weight, rows), ways(rows)) for rows in _ROWS]

    @property
    def extra_bytes(self) -> int:
        return sum(kernel.nbytes for kernel in self._kernels.values())

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernel_for(x)(x)

    def launch(self, x: Tensor, out: Tensor, room: Tensor) -> bytes | None:
        kernel = self._kernel_for(x)
        return kernel.launch(x, out, room) if isinstance(kernel, NativeLinear) else None

    def _kernel_for(self, x: Tensor) -> Any:
        # Under autocast, only torch's kernel knows what to do.
        name = self.names[_row_bucket(x)] if x.dtype is self._weight.dtype else "torch"
        if name not in self._kernels:
            self._kernels[name] = _KERNELS[name](self._weight, self._bias)
        return self._kernels[name]


class _Fused:
    """Lets the first projection compute all of them, where that is faster, and holds the rest."""

    def __init__(self, layers: list[Any], context: Context) -> None:
        self._sizes = [layer.out_features for layer in layers]
        whole = torch.cat([layer.weight.detach() for layer in layers])
        biases = [whole.new_zeros(m.out_features) if m.bias is None else m.bias for m in layers]
        has_bias = any(layer.bias is not None for layer in layers)
        self.weights = whole.split(self._sizes)
        self.whole = _Fastest(whole, torch.cat(biases) if has_bias else None, context)
        self.parts = [
            _Fastest(weight, layer.bias, context)
            for weight, layer in zip(self.weights, layers, strict=True)
        ]
        # An input, and its outputs. One attribute, so that threads cannot mix two calls up.
        self.waiting: tuple[Tensor | None, list[Tensor]] = None, []
        kind = f"projections {'+'.join(map(str, self._sizes))}x{whole.shape[1]}"

        def ways(rows: int) -> KernelFactories:
            return {
                "apart": lambda: _trial_call(lambda x: [run(x) for run in self.parts], whole, rows),
                "fused": lambda: _trial_call(self.together, whole, rows),
            }

        self.fuses = [choose(context, _title(kind, whole, n), ways(n)) == "fused" for n in _ROWS]
        for matmul in (self.whole, *self.parts):
            matmul._kernels.clear()  # the copies that timing made

    def together(self, x: Tensor) -> list[Tensor]:
        return [part.contiguous() for part in self.whole(x).split_with_sizes(self._sizes, -1)]


class _Projection:
    def __init__(self, fused: _Fused, number: int) -> None:
        self._fused, self._number = fused, number

    @property
    def extra_bytes(self) -> int:
        shared = 0 if self._number else self._fused.whole.extra_bytes
        return shared + self._fused.parts[self._number].extra_bytes

    def launch(self, x: Tensor, out: Tensor, room: Tensor) -> bytes | None:
        """Describe a call, if no sibling would take a fused result from the buffer's last step."""
        launches = [part.launch(x, out, room) for part in self._fused.parts]
        return launches[self._number] if all(launches) else None

    def __call__(self, x: Tensor) -> Tensor:
        fused, number = self._fused, self._number
        given, outputs = fused.waiting
        if not number and fused.fuses[_row_bucket(x)]:
            fused.waiting = x, (outputs := fused.together(x))
        elif given is not x:
            return fused.parts[number](x)
        elif number == len(outputs) - 1:
            fused.waiting = None, []
        return outputs[number]
