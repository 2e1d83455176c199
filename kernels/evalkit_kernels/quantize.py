"""Quantizes weights to short codes. The CPU and the GPU kernels share these formats."""

from dataclasses import dataclass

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
class Int4Weight:
    """Holds weight ~ (code - 8) * scale + middle, for each group of inputs of each output."""

    # (out, groups, group / 2). A byte's low half is input i of its group, its high half input
    # i + group / 2: each half then meets a contiguous run of x.
    packed: torch.Tensor
    scales: torch.Tensor  # (out, groups)
    middles: torch.Tensor
    in_features: int

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.scales.nbytes + self.middles.nbytes

    def codes(self) -> torch.Tensor:
        return torch.cat([self.packed & 15, self.packed >> 4], dim=2)

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        weight = self.codes().to(dtype).sub_(8).mul_(self.scales[..., None])
        return weight.add_(self.middles[..., None]).flatten(1)[:, : self.in_features]


def quantize_int4(weight: torch.Tensor, group: int, dtype: torch.dtype) -> Int4Weight:
    """Quantize to 4 bits, with scales in `dtype`. The last group is padded with its last value."""
    parts = [_quantize_groups(weight[rows], group, dtype) for rows in _pieces(weight)]
    packed, scales, middles = map(torch.cat, zip(*parts, strict=True))
    return Int4Weight(packed.contiguous(), scales, middles, weight.shape[1])


def _quantize_groups(
    weight: torch.Tensor, group: int, dtype: torch.dtype
) -> tuple[torch.Tensor, ...]:
    padded = F.pad(weight.detach().float(), (0, -weight.shape[1] % group), mode="replicate")
    groups = padded.reshape(len(weight), -1, group)
    low, high = groups.amin(dim=2), groups.amax(dim=2)
    scales = ((high - low) / 15).clamp_min(1e-7).to(dtype)
    middles = (low + 8 * scales).to(dtype)
    levels = (groups - middles[..., None]) / scales[..., None]
    first, second = levels.round_().add_(8).clamp_(0, 15).to(torch.uint8).chunk(2, dim=2)
    return first | second << 4, scales, middles
