"""Looks inside any tensor: a plain one, a subclass such as torchao's, or an opaque packed one."""

from collections.abc import Iterator
from typing import Any

import torch


def plain_parts(tensor: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors that hold its data, such as a quantized one's codes and scales."""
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
    """Say whether it exposes its storage, which oneDNN's packed tensors and sparse ones do not."""
    return tensor.layout is torch.strided


def storage_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the address of a plain tensor's storage, and its size in bytes."""
    if has_storage(tensor):
        return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
    if tensor.is_mkldnn:
        return torch.ops.mkldnn.data_ptr(tensor), torch.ops.mkldnn._nbytes(tensor)
    parts = [storage_of(part) for part in sparse_parts(tensor)]
    return parts[-1][0], sum(size for _, size in parts)


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    return [tensor.col_indices() if by_row else tensor.row_indices(), tensor.values()]
