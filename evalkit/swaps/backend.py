"""Chooses between a kernel's torch version and its Triton one, and knows what a card can do."""

import importlib
from typing import Any

import torch
from torch import nn

from evalkit.swaps.errors import EvalkitError, MisfitError
from evalkit.swaps.swap import Coverage

# The compute capability that brought bfloat16 and TF32, and the oldest that Triton supports.
AMPERE = (8, 0)


def is_on_gpu(model: nn.Module) -> bool:
    return device_of(model).type == "cuda"


def gpu_name(model: nn.Module) -> str | None:
    return torch.cuda.get_device_name(device_of(model)) if is_on_gpu(model) else None


def has_capability(device: torch.device, least: tuple[int, int]) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= least


def refuse_old_gpu(device: torch.device, least: tuple[int, int], what: str, remedy: str) -> None:
    if device.type == "cuda" and not has_capability(device, least):
        capability = "{}.{}".format(*torch.cuda.get_device_capability(device))
        raise MisfitError(
            f"{what} needs compute capability {least[0]}.{least[1]}, and this "
            f"{torch.cuda.get_device_name(device)} has {capability}: {remedy}"
        )


def require_gpu(model: nn.Module, least: tuple[int, int], what: str) -> None:
    if not is_on_gpu(model):
        raise MisfitError(f"{what} needs a GPU: leave it out")
    refuse_old_gpu(device_of(model), least, what, "leave it out")


def require_cpu(model: nn.Module) -> None:
    if device_of(model).type != "cpu":
        raise MisfitError("it is for a CPU: leave it out")


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def uses_triton(model: nn.Module, backend: str) -> bool:
    return backend == "triton" or (backend == "auto" and has_capability(device_of(model), AMPERE))


def load_kernels(name: str, model: nn.Module, backend: str) -> Any:
    """Import the module of that name in evalkit_kernels, or its twin in Triton."""
    if not uses_triton(model, backend):
        return importlib.import_module(f"evalkit_kernels.{name}")
    refuse_old_gpu(device_of(model), AMPERE, "Triton", "leave out backend=triton")
    try:
        from evalkit_kernels.gpu.tiling import INTERPRETED
    except ImportError:
        raise EvalkitError("its kernel needs triton: install it, or set backend=torch") from None
    if not INTERPRETED and not is_on_gpu(model):
        raise EvalkitError(
            "backend=triton needs a GPU, or a process that starts with TRITON_INTERPRET=1: "
            "give the model by name, and evalkit starts one"
        )
    return importlib.import_module(f"evalkit_kernels.gpu.{name}")


def note_backend(coverage: Coverage, model: nn.Module, backend: str) -> Coverage:
    if uses_triton(model, backend):
        coverage.notes.append("Triton" if is_on_gpu(model) else "Triton, interpreted")
        coverage.compiles = True
    return coverage
