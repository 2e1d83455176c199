"""Packs keys and values into bytes, and back. Each token is coded by itself."""

import functools

import torch
from torch import Tensor

# A group's scale and its least value, in float16.
_HEADER_BYTES = 4


def pack_states(states: Tensor, bits: int, group: int) -> Tensor:
    """Pack (..., width) floats into (..., bytes): each group's codes, and then its header."""
    groups = states.float().unflatten(-1, (-1, group)) @ _rotation(group, states.device)
    least, most = torch.aminmax(groups, dim=-1, keepdim=True)
    header = torch.cat([(most - least) / (2**bits - 1), least], dim=-1).half()
    scale, least = header.float().split(1, dim=-1)
    codes = ((groups - least) / scale.clamp_min(1e-30)).round_().clamp_(0, 2**bits - 1).byte()
    if bits == 4:
        codes = codes[..., : group // 2] | codes[..., group // 2 :] << 4
    return torch.cat([codes, header.view(torch.uint8)], dim=-1).flatten(-2)


def unpack_states(packed: Tensor, bits: int, group: int, dtype: torch.dtype) -> Tensor:
    size = group * bits // 8
    codes, header = packed.unflatten(-1, (-1, size + _HEADER_BYTES)).split(
        [size, _HEADER_BYTES], dim=-1
    )
    scale, least = header.contiguous().view(torch.float16).float().split(1, dim=-1)
    if bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], dim=-1)
    groups = codes.float().mul_(scale).add_(least) @ _rotation(group, packed.device)
    return groups.flatten(-2).to(dtype)


@functools.cache
def _rotation(size: int, device: torch.device) -> Tensor:
    """Return Hadamard's matrix, its own inverse, which spreads the few huge channels of keys."""
    with torch.inference_mode(False):
        matrix, step = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
        while len(matrix) < size:
            matrix = torch.kron(matrix, step)
        return (matrix / size**0.5).to(device)
