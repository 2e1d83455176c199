"""Tells which environment variables need a new process. A try gets the others as they are now."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

# The new value of each variable that differs, or None if it is no longer set.
Changes = dict[str, str | None]

# The loader, Python and the libraries under a model read these once, as they start.
READ_AT_START = re.compile(
    r"PATH|HOME|XDG_CACHE_HOME|CC|CXX|(HTTPS?|ALL|NO)_PROXY|(https?|all|no)_proxy|"
    r"PYTHON(PATH|HOME|HASHSEED|MALLOC|NOUSERSITE|OPTIMIZE|USERBASE|UTF8|WARNINGS)|"
    r"(LD|GLIBC|MALLOC|TCMALLOC|G?OMP|KMP|MKL|MKLDNN|OPENBLAS|NPY|DNNL|ONEDNN|ATEN|FBGEMM|TRITON|"
    r"CUDA|CUBLAS(LT)?|CUDNN|NVIDIA|NCCL|HIP|HSA|ROC[MR]|MIOPEN|HF|HUGGINGFACE|TRANSFORMERS|"
    r"TOKENIZERS|RAYON|(PY)?TORCH[A-Z]*)_\w+"
)


def find_changes(before: Mapping[str, str], now: Mapping[str, str]) -> Changes:
    names = sorted({*before, *now})
    return {name: now.get(name) for name in names if now.get(name) != before.get(name)}


def apply_changes(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def describe_changes(names: Iterable[str]) -> str:
    """Name the changed variables without their values, which may be secret."""
    return f"The environment differs from the last try's in {', '.join(names)}."


@dataclass(frozen=True)
class StageRequest:
    """Asks for a method of `Stages`, in the caller's working folder and environment."""

    method: str
    arguments: dict[str, Any]
    folder: str
    variables: Changes
