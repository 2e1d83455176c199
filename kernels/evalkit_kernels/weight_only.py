"""Linear layers with int8 or int4 weights and float activations, in plain torch.

Each takes a weight in floats, and rounds it to the nearest codes, or one that is rounded already.
"""

import torch
import torch.nn.functional as F

from evalkit_kernels.quantize import Int4Weight, Int8Weight, quantize_int4, quantize_int8

# Above this many rows, widening the weight for one float matmul beats the packed int8 kernel.
PACKED_ROWS = 16
# Weights widened at a time: few enough to stay in cache.
_CHUNK_WEIGHTS = 1 << 20
# torch's packed CPU kernels have no code for a ragged edge.
_ALIGNMENT = 64
# On a GPU, its int4 kernel takes this many inputs at a time.
_GPU_INT4_WIDTH = 128


class Int8Weights:
    """Holds int8 weights. With `packed`, few rows go through torch's bfloat16 CPU kernel."""

    def __init__(
        self, weight: torch.Tensor | Int8Weight, bias: torch.Tensor | None, packed: bool
    ) -> None:
        rounded = quantize_int8(weight)
        self._padding = -rounded.codes.shape[1] % _ALIGNMENT if packed else 0
        self._codes, self._scales = F.pad(rounded.codes, (0, self._padding)), rounded.scales
        self._ones = torch.ones(len(self._codes), dtype=torch.bfloat16) if packed else None
        self._bias = bias
        self.nbytes = self._codes.nbytes + self._scales.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        rows = F.pad(rows, (0, self._padding)) if self._padding else rows
        if self._ones is not None and 0 < len(rows) <= PACKED_ROWS:
            product = torch._weight_int8pack_mm(_as_bfloat16(rows), self._codes, self._ones)
            product = (product * self._scales).to(x.dtype)
        else:
            step = max(1, _CHUNK_WEIGHTS // rows.shape[1]) if x.is_cpu else len(self._codes)
            chunks = zip(self._codes.split(step), self._scales.split(step), strict=True)
            parts = [F.linear(rows, c.to(x.dtype).mul_(s[:, None])) for c, s in chunks]
            product = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        return _finish(product, self._bias, x)


class Int4Weights:
    def __init__(
        self, weight: torch.Tensor | Int4Weight, bias: torch.Tensor | None, group: int
    ) -> None:
        self._weight, self._bias = quantize_int4(weight, group, weight.dtype), bias
        self.nbytes = self._weight.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self._weight.dequantize(x.dtype), self._bias)


class PackedInt4Weights:
    """Runs torch's int4 kernel, which has a layout of its own, and takes and gives bfloat16."""

    def __init__(
        self, weight: torch.Tensor | Int4Weight, bias: torch.Tensor | None, group: int
    ) -> None:
        quantized = quantize_int4(weight, group, torch.bfloat16)
        outputs = len(quantized.scales)
        codes = F.pad(quantized.codes().flatten(1), (0, 0, 0, -outputs % _ALIGNMENT))
        scales = torch.stack([quantized.scales.t(), quantized.middles.t()], 2)
        scales = F.pad(scales, (0, 0, 0, -outputs % _ALIGNMENT))
        if codes.is_cuda:
            more = -codes.shape[1] % _GPU_INT4_WIDTH
            codes, scales = F.pad(codes, (0, more)), F.pad(scales, (0, 0, 0, 0, 0, more // group))
            pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous()
            self._packed = torch._convert_weight_to_int4pack(pairs, _GPU_INT4_WIDTH // 16)
        else:
            self._packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        self._scales = scales.contiguous()
        self._group, self._outputs, self._bias = group, outputs, bias
        self.nbytes = self._packed.nbytes + self._scales.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self._outputs)
        rows = _as_bfloat16(x.reshape(-1, x.shape[-1]))
        if padding := len(self._scales) * self._group - x.shape[-1]:
            rows = F.pad(rows, (0, padding))
        multiply = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
        product = multiply(rows, self._packed, self._group, self._scales)
        return _finish(product[:, : self._outputs].to(x.dtype).contiguous(), self._bias, x)


def _as_bfloat16(rows: torch.Tensor) -> torch.Tensor:
    return rows.to(torch.bfloat16).contiguous()


def _finish(product: torch.Tensor, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    product = product if bias is None else product.add_(bias)
    return product.view(*x.shape[:-1], product.shape[1])
