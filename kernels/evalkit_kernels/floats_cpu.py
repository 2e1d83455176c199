"""Float32 kernels for the CPU that change nothing but rounding. Our own are in `cpu/`."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from evalkit_kernels.cpu import library

# Calls of our kernels on fixed buffers, or any other code.
Launch = bytes | Callable[[], object]


def join_launches(*launches: Launch) -> list[Launch]:
    joined: list[Launch] = []
    for is_ours, run in itertools.groupby(launches, lambda launch: isinstance(launch, bytes)):
        parts: list[Any] = [*run]
        joined += [b"".join(parts)] if is_ours else parts
    return joined


def run_launches(*launches: Launch) -> None:
    for launch in join_launches(*launches):
        if isinstance(launch, bytes):
            library("launching").run_in_order(launch)
        else:
            launch()


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class TorchLinear:
    nbytes = 0

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self._weight, self._bias)


class OneDnnLinear:
    """Multiplies by a copy of the weight in oneDNN's own layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)
        self._bias, self.nbytes = bias, weight.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        return onednn_linear(x, self._packed, self._bias)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@functools.cache
def has_onednn(dtype: torch.dtype) -> bool:
    try:
        OneDnnLinear(square := torch.ones(8, 8, dtype=dtype), None)(square)
    except (RuntimeError, AttributeError):
        return False
    return True


class NativeLinear:
    """Multiplies by our own kernel, for few rows, where reading the weight is most of the work."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight.contiguous(), None if bias is None else bias.contiguous()
        self._outputs, self._width = weight.shape
        self.nbytes = 0 if self._weight is weight else weight.nbytes
        self._kernel = library("floats").linear

    def __call__(self, x: Tensor) -> Tensor:
        x = checked(x, self._width)
        out = x.new_empty((*x.shape[:-1], self._outputs))
        self._kernel(x.numel() * self._outputs, *self._arguments(x), out.data_ptr())
        return out

    def launch(self, x: Tensor, out: Tensor, _room: Tensor) -> bytes:
        return self._kernel.launch(*self._arguments(x), out.data_ptr())

    def rescore(self, x: Tensor, logits: Tensor, margin: float) -> Tensor:
        """Make exact, in place, each of these rough logits within `margin` of its row's best."""
        x, logits = checked(x, self._width), checked(logits, self._outputs)
        shared = logits.numel() - self._outputs  # a row is one thread's work
        library("floats").rescore(shared, *self._arguments(x), logits.data_ptr(), margin)
        return logits

    def _arguments(self, x: Tensor) -> tuple[int, ...]:
        rows, bias = x.numel() // self._width, address_of(self._bias)
        return x.data_ptr(), rows, self._width, self._weight.data_ptr(), bias, self._outputs


class HalvedLinear(NativeLinear):
    """Reads half as many bytes, for float32 weights that came from a bfloat16 checkpoint."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self._weight, self._kernel = self._weight.bfloat16(), library("floats").halved_linear
        self.nbytes = self._weight.nbytes

    @staticmethod
    def is_exact(weight: Tensor) -> bool:
        if weight.dtype != torch.float32 or weight.shape[1] % 32:  # the widest vector
            return False
        return not any((part.view(torch.int32) & 0xFFFF).any() for part in weight.split(256))


def checked(x: Tensor, width: int) -> Tensor:
    """Return x as contiguous float32 rows, or raise: a kernel would read past anything else."""
    if x.dtype is not torch.float32 or not x.is_cpu or x.shape[-1] != width:
        raise ValueError(f"this kernel takes float32 rows of {width} values, on the CPU")
    return x.contiguous()


def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    width = weight.shape[0]
    x, weight = checked(x, width), checked(weight, width)
    out, rows = torch.empty_like(x), x.numel() // width
    given = x.data_ptr(), rows, width, weight.data_ptr(), eps
    library("floats").rmsnorm(x.numel(), *given, out.data_ptr())
    return out


def launch_layernorm(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float, out: Tensor
) -> bytes:
    """Describe a call that adds any `update` to x in place, and writes its norm to `out`."""
    return library("floats").layernorm.launch(
        x.data_ptr(), address_of(update), x.numel() // len(weight), len(weight),
        weight.data_ptr(), bias.data_ptr(), eps, out.data_ptr(),
    )  # fmt: skip


def gelu(kind: str, x: Tensor) -> Tensor:
    """Apply `gelu` or `gelu_tanh`."""
    out = torch.empty_like(x := checked(x, x.shape[-1]))
    getattr(library("floats"), kind)(x.numel(), x.data_ptr(), x.numel(), out.data_ptr())
    return out


def launch_gelu(kind: str, x: Tensor) -> bytes:
    return getattr(library("floats"), kind).launch(x.data_ptr(), x.numel(), x.data_ptr())


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate (batch, heads, tokens, width), by tables of (1 or batch, tokens, width)."""
    batch, heads, tokens, width = x.shape
    x, cos, sin = checked(x.transpose(1, 2), width), checked(cos, width), checked(sin, width)
    out = torch.empty_like(x)
    library("floats").rotate(
        x.numel(), x.data_ptr(), batch * tokens, heads, width,
        cos.data_ptr(), sin.data_ptr(), cos.numel() // width, out.data_ptr(),
    )  # fmt: skip
    return out.transpose(1, 2)


class Attention:
    """Holds one call of our attention, whose output is (batch, queries, heads, width)."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
    ) -> None:
        (batch, heads, queries, width), (key_batch, groups, keys, key_width) = q.shape, k.shape
        self._kernels, self._arguments, self.scale = library("attention"), list[float](), scale
        self.fits = (key_batch, key_width) == (batch, width) and k.shape == v.shape and keys > 0
        self.fits = self.fits and not (width % self._kernels.LANES or heads % groups)
        if not self.fits:
            return
        if mask is not None:
            mask = torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask
            mask = mask.expand(batch, heads, queries, keys)
        for tensor in (q, k, v) if mask is None else (q, k, v, mask):
            *strides, last = tensor.stride()
            self.fits &= (
                1 in (last, tensor.shape[-1]) and tensor.dtype is torch.float32 and tensor.is_cpu
            )
            self._arguments += tensor.data_ptr(), *strides
        room = self._kernels.room_for(queries, keys, width)
        self._held = mask, (scratch := q.new_empty(torch.get_num_threads() * room))
        self._arguments += [0] * (16 - len(self._arguments))
        self._arguments += batch, heads, heads // groups, queries, keys, width, causal, scale
        self._arguments += scratch.data_ptr(), room

    def run(self, work: int, out: Tensor) -> None:
        self._kernels.attention(work, *self._arguments, out.data_ptr())

    def launch(self, out: Tensor) -> bytes:
        if not self.fits:
            raise ValueError("this kernel takes float32 keys and values, on the CPU")
        return self._kernels.attention.launch(*self._arguments, out.data_ptr())


class AttentionToCodes:
    """Holds a call by one query to keys and values as `quantize_rows` gives them, and a bias."""

    def __init__(self, q: Tensor, stored: list[Tensor], bias: Tensor | None, scale: float) -> None:
        batch, heads, keys, width = stored[0].shape
        tensors = [q, *stored] if bias is None else [q, *stored, bias]
        fits = q.shape == (batch, heads, 1, width) and (bias is None or bias.shape[-1] == keys)
        if not (fits and all(t.is_contiguous() and len(t) == batch for t in tensors)):
            raise ValueError("this kernel takes one query for each row and head of its keys")
        room = library("attention").room_for(1, keys, width)
        self._held = tensors, (scratch := q.new_empty(torch.get_num_threads() * room))
        self._arguments = [*map(address_of, (q, *stored, bias)), batch, heads, keys, width, scale]
        self._arguments += scratch.data_ptr(), room

    def launch(self, out: Tensor) -> bytes:
        return library("attention").attention_to_codes.launch(*self._arguments, out.data_ptr())


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor | None:
    """Return (batch, queries, heads, width), or None for a call that our kernel cannot take."""
    if not (call := Attention(q, k, v, mask, causal, scale)).fits:
        return None
    batch, heads, queries, width = q.shape
    call.run(q.numel() * k.shape[2], out := q.new_empty((batch, queries, heads, width)))
    return out
