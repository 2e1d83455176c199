"""Quantizes weights to short codes. The CPU and the GPU kernels share these formats."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

# Steps in a token's activations. One short of 255 leaves room to put zero exactly on a level.
TOKEN_LEVELS = 254
FP8, FP8_LARGEST = torch.float8_e4m3fn, 448.0
_PIECE_WEIGHTS = 1 << 23


def quantize_weight(weight: torch.Tensor, bits: int = 8) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize (out, in) floats to int8 codes and one scale per output channel."""
    codes = weight.new_empty(weight.shape, dtype=torch.int8)
    scales = weight.new_empty(len(weight), dtype=torch.float32)
    for rows in _pieces(weight):
        piece = weight[rows].detach().float()
        scales[rows] = piece.abs().amax(dim=1).clamp_min(1e-30) / (2 ** (bits - 1) - 1)
        codes[rows] = (piece / scales[rows, None]).round_()
    return codes, scales


def quantize_fp8(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize rows of floats to 8-bit ones, and one scale per row."""
    scales = torch.linalg.vector_norm(values, torch.inf, dim=1).float()
    scales = scales.clamp_min_(1e-30).div_(FP8_LARGEST)
    codes = values.new_empty(values.shape, dtype=FP8)
    for rows in _pieces(values):
        codes[rows] = values[rows] / scales[rows, None]
    return codes, scales


def aligned(weight: torch.Tensor) -> torch.Tensor:
    """Pad with zeros, as a GPU's 8-bit matmuls need sides that 16 divides."""
    padding = 0, -weight.shape[1] % 16, 0, -len(weight) % 16
    return F.pad(weight, padding) if any(padding) else weight


def _pieces(weight: torch.Tensor) -> list[slice]:
    """Split the rows into slices, as float32 copies of a whole output head may not fit."""
    step = max(1, _PIECE_WEIGHTS // weight.shape[1])
    return [slice(start, start + step) for start in range(0, len(weight), step)]


@dataclass(frozen=True)
class Int8Weight:
    """Holds weight ~ code * scale, with a scale for each output."""

    codes: torch.Tensor
    scales: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def take(self, rows: torch.Tensor) -> "Int8Weight":
        return Int8Weight(self.codes[rows], self.scales[rows])

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        return (self.codes.float() * self.scales[:, None]).to(dtype)


@dataclass(frozen=True)
class Int4Weight:
    """Holds weight ~ (code - 8) * scale + middle, for each group of inputs of each output.

    A middle is a whole number of steps, which is what the formats of serving engines can hold.
    """

    # (out, groups, group / 2). A byte's low half is input i of its group, its high half input
    # i + group / 2: each half then meets a contiguous run of x.
    packed: torch.Tensor
    scales: torch.Tensor  # (out, groups)
    middles: torch.Tensor
    in_features: int

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.scales.nbytes + self.middles.nbytes

    @property
    def dtype(self) -> torch.dtype:
        return self.scales.dtype

    def codes(self) -> torch.Tensor:
        return torch.cat([self.packed & 15, self.packed >> 4], dim=2)

    def zeros(self) -> torch.Tensor:
        """Return the code that stands for zero in each group."""
        return (8 - self.middles.float() / self.scales.float()).round_()

    def with_exact_middles(self) -> "Int4Weight":
        scales = self.scales.float()
        return replace(self, scales=scales, middles=(8 - self.zeros()) * scales)

    def take(self, rows: torch.Tensor) -> "Int4Weight":
        parts = self.packed[rows], self.scales[rows], self.middles[rows]
        return Int4Weight(*parts, self.in_features)

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        weight = self.codes().to(dtype).sub_(8).mul_(self.scales[..., None])
        return weight.add_(self.middles[..., None]).flatten(1)[:, : self.in_features]


def quantize_int8(weight: torch.Tensor | Int8Weight) -> Int8Weight:
    """Round to the nearest 8-bit codes, unless the weight is rounded already."""
    return weight if isinstance(weight, Int8Weight) else Int8Weight(*quantize_weight(weight))


def quantize_int4(weight: torch.Tensor | Int4Weight, group: int, dtype: torch.dtype) -> Int4Weight:
    """Round to the nearest 4-bit codes, unless the weight is rounded. Scales are in `dtype`."""
    if isinstance(weight, Int4Weight):
        return replace(weight, scales=weight.scales.to(dtype), middles=weight.middles.to(dtype))
    parts = []
    for rows in _pieces(weight):
        groups = in_groups(weight[rows], group)
        scales, zeros = fit_int4(groups.amin(dim=2), groups.amax(dim=2))
        codes = (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, 15)
        parts.append((codes.to(torch.uint8), scales, zeros))
    codes, scales, zeros = map(torch.cat, zip(*parts, strict=True))
    return quantize_int4(pack_int4(codes, scales, zeros, weight.shape[1]), group, dtype)


def in_groups(weight: torch.Tensor, group: int) -> torch.Tensor:
    """Return floats as (out, groups, group). The last group is filled up with zeros."""
    padded = F.pad(weight.detach().float(), (0, -weight.shape[1] % group))
    return padded.reshape(len(weight), -1, group)


def fit_int4(low: torch.Tensor, high: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the scales and zero points of grids that span these ranges, and zero."""
    low, high = low.clamp_max(0), high.clamp_min(0)
    # Every dtype holds these scales, so all kernels and exports have the same weights.
    scales = ((high - low) / 15).clamp_min(2**-24).bfloat16().float()
    return scales, (-low / scales).round_().clamp_(0, 15)


def pack_int4(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, in_features: int
) -> Int4Weight:
    """Pack codes of the shape (out, groups, group)."""
    first, second = codes.to(torch.uint8).chunk(2, dim=2)
    return Int4Weight((first | second << 4).contiguous(), scales, (8 - zeros) * scales, in_features)
