"""Float32 kernels for the CPU that change nothing but rounding. The C code is in `c/`."""

import functools
import math
import struct
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from evalkit_kernels.native import library

_ATTENTION_CALL = struct.Struct("Plll" * 4 + "l" * 7)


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
    """Multiplies in C. It suits few rows, where reading the weight is most of the work."""

    _halved = False

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight.contiguous(), None if bias is None else bias.contiguous()
        self._outputs, self._width = weight.shape
        self.nbytes = 0 if self._weight is weight else weight.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        x = checked(x, self._width)
        out = x.new_empty((*x.shape[:-1], self._outputs))
        library("floats").linear(*self._arguments(x), out.data_ptr(), self._halved)
        return out

    def rescore(self, x: Tensor, logits: Tensor, margin: float) -> Tensor:
        """Make exact, in place, each of these rough logits within `margin` of its row's best."""
        x, logits = checked(x, self._width), checked(logits, self._outputs)
        library("floats").rescore(*self._arguments(x), logits.data_ptr(), margin)
        return logits

    def _arguments(self, x: Tensor) -> tuple[Any, ...]:
        bias = None if self._bias is None else self._bias.data_ptr()
        rows = x.numel() // self._width
        return x.data_ptr(), rows, self._width, self._weight.data_ptr(), bias, self._outputs


class HalvedLinear(NativeLinear):
    """Reads half as many bytes, for float32 weights that came from a bfloat16 checkpoint."""

    _halved = True

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        pairs = self._weight.bfloat16().view(-1, 2, library("floats").panel_width() // 2)
        self._weight = pairs.transpose(1, 2).contiguous()
        self.nbytes = self._weight.nbytes

    @staticmethod
    def is_exact(weight: Tensor) -> bool:
        if weight.dtype != torch.float32 or weight.shape[1] % 32:  # the widest panel
            return False
        return not any((part.view(torch.int32) & 0xFFFF).any() for part in weight.split(256))


def checked(x: Tensor, width: int) -> Tensor:
    """Return x as contiguous float32 rows, or raise: C would read past the end of anything else."""
    if x.dtype is not torch.float32 or not x.is_cpu or x.shape[-1] != width:
        raise ValueError(f"this kernel takes float32 rows of {width} values, on the CPU")
    return x.contiguous()


def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    width = weight.shape[0]
    x, weight = checked(x, width), checked(weight, width)
    out, rows = torch.empty_like(x), x.numel() // width
    library("floats").rmsnorm(x.data_ptr(), rows, width, weight.data_ptr(), eps, out.data_ptr())
    return out


def gelu_tanh(x: Tensor) -> Tensor:
    out = torch.empty_like(x := checked(x, x.shape[-1]))
    library("floats").gelu_tanh(x.data_ptr(), x.numel(), out.data_ptr())
    return out


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate (batch, heads, tokens, width), by tables of (1 or batch, tokens, width)."""
    batch, heads, tokens, width = x.shape
    x, cos, sin = checked(x.transpose(1, 2), width), checked(cos, width), checked(sin, width)
    out = torch.empty_like(x)
    library("floats").rotate(
        x.data_ptr(), batch * tokens, heads, width,
        cos.data_ptr(), sin.data_ptr(), cos.numel() // width, out.data_ptr(),
    )  # fmt: skip
    return out.transpose(1, 2)


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor | None:
    """Return (batch, queries, heads, width), or None for a call that the C code cannot take."""
    (batch, heads, queries, width), (key_batch, groups, keys, key_width) = q.shape, k.shape
    native, layout = library("attention"), list[int]()
    if (key_batch, key_width) != (batch, width) or k.shape != v.shape or not keys:
        return None
    if width % native.panel_width() or heads % groups:
        return None
    if mask is not None:
        mask = torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask
        mask = mask.expand(batch, heads, queries, keys)
    for tensor in (q, k, v) if mask is None else (q, k, v, mask):
        *strides, last = tensor.stride()
        if last != 1 or tensor.dtype is not torch.float32 or not tensor.is_cpu:
            return None
        layout += tensor.data_ptr(), *strides
    layout += [0] * (16 - len(layout))
    out = q.new_empty((batch, queries, heads, width))
    sizes = batch, heads, heads // groups, queries, keys, width, causal
    if native.attention(_ATTENTION_CALL.pack(*layout, *sizes), scale, out.data_ptr()):
        raise MemoryError
    return out
