"""llama.cpp's tensor types as grids. Its own quantizer sets the scales, and only codes change."""

import ctypes
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from llama_cpp._ggml import libggml
from torch import Tensor

from evalkit_kernels.feedback import Grid

_quantize = libggml["ggml_quantize_chunk"]
_quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]


class _Plane(NamedTuple):
    """Says where in a block some bits of every code lie."""

    offset: int
    bits: int
    # The codes that share a byte are this far apart.
    stride: int


@dataclass(frozen=True)
class BlockGrid(Grid):
    # The rows as llama.cpp would store them.
    blocks: np.ndarray


@dataclass(frozen=True)
class GgmlType:
    kind: GGMLQuantizationType
    # The weights that share a scale.
    group: int
    # From a code's lowest bits to its highest.
    planes: tuple[_Plane, ...]
    # What the codes stand for, in steps. Without it, every code is one step above the last.
    values: tuple[int, ...] = ()
    # What is stored for the first code.
    first: int = 0

    @property
    def block(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.kind][0]

    def fit(self, weight: Tensor, costs: Tensor) -> BlockGrid:
        """Have llama.cpp round these rows, given what an error costs in each column."""
        rows, importance = (np.ascontiguousarray(t.cpu(), np.float32) for t in (weight, costs))
        blocks = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, self.kind), np.uint8)
        places = rows.ctypes.data, blocks.ctypes.data
        _quantize(self.kind, *places, 0, *rows.shape, importance.ctypes.data)
        values = self.values or range(1 << sum(plane.bits for plane in self.planes))
        low, high = (
            self.unpack(self.pack(blocks, np.full(rows.shape, code, np.uint8)))[:, :: self.group]
            for code in (0, len(values) - 1)
        )
        levels = (torch.tensor(values) - values[0]) / (values[-1] - values[0])
        return BlockGrid(low, high - low, self.group, levels, blocks)

    def pack(self, blocks: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return the rows' blocks with their scales as they are, and with these codes."""
        packed = blocks.reshape(-1, gguf.GGML_QUANT_SIZES[self.kind][1]).copy()
        left = codes + np.uint8(self.first % 256)
        for offset, bits, stride in self.planes:
            parts = (left & (1 << bits) - 1).reshape(len(packed), -1, 8 // bits, stride)
            joined = sum(parts[:, :, number] << number * bits for number in range(8 // bits))
            packed[:, offset : offset + left.size * bits // 8 // len(packed)] = np.reshape(
                joined, (len(packed), -1)
            )
            left = left >> bits
        return packed.reshape(blocks.shape)

    def unpack(self, blocks: np.ndarray) -> Tensor:
        return torch.from_numpy(gguf.dequantize(blocks, self.kind))


_KINDS, _UNEVEN = GGMLQuantizationType, gguf.quants.IQ4_NL.kvalues
TYPES = (
    GgmlType(_KINDS.Q2_K, 16, (_Plane(16, 2, 32),)),
    GgmlType(_KINDS.Q3_K, 16, (_Plane(32, 2, 32), _Plane(0, 1, 32))),
    GgmlType(_KINDS.IQ4_XS, 32, (_Plane(8, 4, 16),), _UNEVEN),
    GgmlType(_KINDS.Q4_K, 32, (_Plane(16, 4, 32),)),
    GgmlType(_KINDS.Q5_K, 32, (_Plane(48, 4, 32), _Plane(16, 1, 32))),
    GgmlType(_KINDS.Q6_K, 16, (_Plane(0, 4, 64), _Plane(128, 2, 32))),
    GgmlType(_KINDS.IQ4_NL, 32, (_Plane(2, 4, 16),), _UNEVEN),
    GgmlType(_KINDS.Q5_0, 32, (_Plane(6, 4, 16), _Plane(2, 1, 1))),
    GgmlType(_KINDS.Q5_1, 32, (_Plane(8, 4, 16), _Plane(4, 1, 1))),
    GgmlType(_KINDS.Q8_0, 32, (_Plane(2, 8, 1),), tuple(range(255)), -127),
)


def types_for(width: int) -> list[GgmlType]:
    """Return the types whose blocks divide rows of that many weights."""
    return [kind for kind in TYPES if width % kind.block == 0]
