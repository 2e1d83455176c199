"""Makes linear layers round as a number format would, by torchao's code, and compute in floats."""

import functools
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evalkit.swaps.errors import EvalkitError
from evalkit.swaps.linears import Matmul, swap_linears
from evalkit.swaps.swap import Coverage, Globs

Format = Literal["fp8", "mxfp4", "nvfp4", "int4"]
# How many values of a row share a scale. In fp8, all of them do.
_BLOCKS = {"fp8": 1, "mxfp4": 32, "nvfp4": 16, "int4": 128}
_INT4 = torch.int4  # type: ignore[attr-defined]


def simulate(
    model: nn.Module,
    format: Format,
    activations: bool,
    embeddings: bool,
    include: Globs,
    exclude: Globs,
) -> Coverage:
    rounded = functools.partial(_round_rows, _find_rounding(format), _BLOCKS[format])

    def make(weight: Tensor, bias: Tensor | None) -> Matmul:
        return _Simulated(rounded(weight), bias, rounded if activations else None)

    round_table = (lambda table: _Table(rounded(table))) if embeddings else None
    coverage = swap_linears(model, lambda _: make, include, exclude, round_table=round_table)
    what = "weights and activations" if activations else "weights"
    coverage.notes.append(f"simulated: {what} are rounded to {format}, and held as floats")
    return coverage


class _Simulated:
    def __init__(self, weight: Tensor, bias: Tensor | None, rounded: Matmul | None) -> None:
        self._weight, self._bias, self._rounded = weight, bias, rounded
        self.nbytes = weight.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(self._rounded(x) if self._rounded else x, self._weight, self._bias)


class _Table:
    def __init__(self, values: Tensor) -> None:
        self._values, self.nbytes = values, values.nbytes

    def take(self, rows: Tensor) -> "_Table":
        return _Table(self._values[rows])

    def dequantize(self, _dtype: torch.dtype) -> Tensor:
        return self._values


def _round_rows(rounding: Callable[[Tensor], Tensor], block: int, values: Tensor) -> Tensor:
    width = values.shape[-1]
    rows = F.pad(values.reshape(-1, width).float(), (0, -width % block)).contiguous()
    return rounding(rows)[:, :width].to(values.dtype).reshape(values.shape).contiguous()


def _find_rounding(format: Format) -> Callable[[Tensor], Tensor]:
    """Return a function that rounds rows as torchao's own config of that format would."""
    try:
        from torchao import quantization
        from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
        from torchao.quantization.quantize_.common import KernelPreference
    except ImportError:
        raise EvalkitError("it needs torchao: run `pip install --upgrade torchao`") from None

    def fp8(rows: Tensor) -> Tensor:
        plain = KernelPreference.TORCH
        coded = quantization.Float8Tensor.from_hp(rows, hp_value_lb=1e-12, kernel_preference=plain)
        return coded.dequantize()

    def mxfp4(rows: Tensor) -> Tensor:
        mode = mx_tensor.ScaleCalculationMode.RCEIL
        return mx_tensor.MXTensor.to_mx(rows, torch.float4_e2m1fn_x2, 32, mode).dequantize()

    def nvfp4(rows: Tensor) -> Tensor:
        scale = nvfp4_tensor.per_tensor_amax_to_scale(rows.abs().max().clamp_min(1e-12))
        return nvfp4_tensor.NVFP4Tensor.to_nvfp4(rows, per_tensor_scale=scale).dequantize()

    def int4(rows: Tensor) -> Tensor:
        block, mapping = (1, _BLOCKS["int4"]), quantization.MappingType.ASYMMETRIC
        coded = quantization.IntxUnpackedToInt8Tensor.from_hp(
            rows, block, _INT4, mapping_type=mapping
        )
        return coded.dequantize()

    return {"fp8": fp8, "mxfp4": mxfp4, "nvfp4": nvfp4, "int4": int4}[format]
