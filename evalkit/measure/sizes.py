"""The bytes that a side would ship, which are seldom those that it holds in memory."""

from pathlib import Path

import torch
from torch import nn

from evalkit.store.model_files import weight_files
from evalkit.swaps.tensors import storage_of


def published_files(folder: str) -> list[Path]:
    """Return a checkpoint's weights, without any copy of them in another precision."""
    return [path for path in weight_files(Path(folder)) if ".fp" not in path.name]


def published_bytes(folder: str) -> int:
    return sum(path.stat().st_size for path in published_files(folder))


def swapped_bytes(
    model: nn.Module, dtype: torch.dtype, held: int, plain: int, published: int
) -> int:
    """Return the size of a model that holds `held` bytes, and whose `plain` form was `published`.

    A weight that no swap has changed counts as it is published, and not in the run's `dtype`. The
    checkpoint itself will always do, since the swaps can be applied as it loads.
    """
    floats = (w for w in model.parameters() if type(w.data) is torch.Tensor and w.dtype is dtype)
    widened = sum(dict(map(storage_of, floats)).values()) * max(0.0, 1 - published / plain)
    return min(published, held - int(widened))
