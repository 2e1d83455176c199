"""The CPU's kernels, which Numba compiles for this very CPU on first use, and keeps on disk."""

import functools
import importlib
from typing import Any


@functools.cache
def library(name: str) -> Any:
    """Return one of these modules. Only a model that uses one pays for importing Numba."""
    return importlib.import_module(f"{__name__}.{name}")
