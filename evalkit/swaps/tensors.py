"""Looks inside any tensor: a plain one, a subclass such as torchao's, or an opaque packed one."""

from collections.abc import Iterator
from typing import Any

import torch
import xxhash

# A GPU sums this many bytes at a time, as it widens each to 64 bits to do so.
_CHUNK_BYTES, _ROW_BYTES = 1 << 22, 1 << 11


def plain_parts(tensor: Any) -> Iterator[torch.Tensor]:
    """The tensors that hold its data, such as a quantized one's codes and scales."""
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        parts = [value for value in vars(tensor).values() if isinstance(value, torch.Tensor)]
    else:
        with torch._C.DisableTorchFunctionSubclass():
            plain = tensor.data
        yield plain
        return
    for part in parts:
        yield from plain_parts(part)


def has_storage(tensor: torch.Tensor) -> bool:
    """oneDNN's packed tensors and sparse ones do not show theirs."""
    return tensor.layout is torch.strided


def storage_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of a plain tensor's storage, and its bytes."""
    if has_storage(tensor):
        return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
    if tensor.is_mkldnn:
        return torch.ops.mkldnn.data_ptr(tensor), torch.ops.mkldnn._nbytes(tensor)
    parts = [storage_of(part) for part in _sparse_parts(tensor)]
    return parts[-1][0], sum(size for _, size in parts)


def checksum(tensor: torch.Tensor) -> int:
    state = xxhash.xxh3_64()
    for part in plain_parts(tensor):
        if part.is_mkldnn or part.is_quantized:
            part = part.to_dense() if part.is_mkldnn else part.int_repr()
        for own in [part] if has_storage(part) else _sparse_parts(part):
            raw = own.contiguous().view(-1).view(torch.uint8)
            state.update((raw if raw.is_cpu else sum_bytes(raw).cpu()).numpy().data)
    return state.intdigest()


def sum_bytes(raw: torch.Tensor) -> torch.Tensor:
    """Hashing would copy every weight to the host; sums by row and column see nearly any edit."""
    whole = len(raw) // _ROW_BYTES * _ROW_BYTES
    sums = [raw[whole:].long()]
    for chunk in raw[:whole].split(_CHUNK_BYTES):
        rows = chunk.view(-1, _ROW_BYTES)
        sums += [rows.sum(dim=0), rows.sum(dim=1)]
    return torch.cat(sums)


def _sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    return [tensor.col_indices() if by_row else tensor.row_indices(), tensor.values()]
