"""Gives linear layers integer or 8-bit float weights."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from torch import nn

from evalkit.swaps.backend import (
    AMPERE,
    device_of,
    has_capability,
    is_on_gpu,
    load_kernels,
    note_backend,
    require_cpu,
    require_gpu,
    uses_triton,
)
from evalkit.swaps.errors import MisfitError
from evalkit.swaps.image_convolutions import OnPatches, is_matmul_like
from evalkit.swaps.linears import Make, SwappedLinear, is_linear, swap_linears, weight_of
from evalkit.swaps.smoothing import load_peaks, measure_peaks, smoothed
from evalkit.swaps.swap import Context, Coverage, Globs, Range, matches, select
from evalkit_kernels import int8_cpu, weight_only
from evalkit_kernels.floats_cpu import NativeLinear
from evalkit_kernels.quantize import quantize_int4, quantize_int8

_ADA = (8, 9)
Group = Literal[32, 64, 128, 256]


def int8(
    model: nn.Module,
    smoothing: Annotated[float, Range(0, 1)] | None,
    calibration: Annotated[int, Range(1)],
    include: Globs,
    exclude: Globs,
    context: Context,
    peaks: str | None = None,
) -> Coverage:
    make: Make
    if runs_on_cpu(model, context):
        make, bits = int8_cpu.Int8Matmul, int8_cpu.weight_bits()
    else:
        kind = load_kernels("int8", model, context.backend).Int8Matmul
        make, bits = _fastest(kind, "int8", model, context), 8
    # Convolutions become matmuls only on a CPU, where that is measured to help.
    convolve = None if is_on_gpu(model) else functools.partial(OnPatches, make)
    selected = include, exclude, convolve, is_matmul_like
    if smoothing is None:
        coverage = swap_linears(model, lambda _: make, *selected)
    else:
        by_layer = load_peaks(model, peaks) if peaks else measure_peaks(model, context)
        coverage = swap_linears(
            model,
            lambda name: smoothed(make, by_layer.pop(model.get_submodule(name), None), smoothing),
            *selected,
        )
        source = "saved peaks" if peaks else f"{calibration} samples that the verdict does not use"
        coverage.notes.append(f"smoothed on {source}")
    why = "" if bits == 8 else ", as this CPU's int8 sums would saturate at 8"
    coverage.notes.append(f"{bits}-bit weights{why}")
    return _note_choice(coverage, model, context)


def shortlist(
    model: Any,
    margin: Annotated[float, Range(0)],
    smoothing: Annotated[float, Range(0, 1)] | None,
    calibration: Annotated[int, Range(1)],
    include: Globs,
    exclude: Globs,
    context: Context,
    peaks: str | None = None,
) -> Coverage:
    """Run the output head in int8, and then exactly for the tokens within `margin` of the best."""
    require_cpu(model)
    head = model.get_output_embeddings()
    if head is None or not is_linear(head) or head.weight.dtype != torch.float32:
        raise MisfitError("it matches nothing: this model has no plain float32 output head")
    name = next(name for name, layer in model.named_modules() if layer is head)
    if include and not any(matches(name, glob) for glob in include):
        raise MisfitError(f"it matches nothing: include leaves out the output head, {name}")
    select(model, [name], "output head", [], exclude)
    make: Make = int8_cpu.Int8Matmul
    if smoothing is not None:
        by_layer = load_peaks(model, peaks) if peaks else measure_peaks(model, context)
        make = smoothed(make, by_layer.get(head), smoothing)
    weight, coverage = weight_of(head).detach(), Coverage(weights=head.weight.numel())
    rescored = _Rescored(make(weight, head.bias), NativeLinear(weight, head.bias), margin)
    model.set_submodule(name, SwappedLinear(head, rescored, coverage.add(name)))
    return coverage


class _Rescored:
    def __init__(self, rough: Any, exact: NativeLinear, margin: float) -> None:
        self._rough, self._exact, self._margin = rough, exact, margin
        self.extra_bytes = rough.nbytes + exact.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._exact.rescore(x, self._rough(x), self._margin)


def fp8(model: Any, include: Globs, exclude: Globs, context: Context) -> Coverage:
    require_gpu(model, _ADA, "fp8")
    make = load_kernels("fp8", model, context.backend).Fp8Matmul
    coverage = swap_linears(model, lambda _: make, include, exclude)
    if model.dtype == torch.float32:
        coverage.notes.append("bfloat16 outputs")
    return note_backend(coverage, model, context.backend)


def int8_weights(
    model: nn.Module,
    packed: bool,
    embeddings: bool,
    include: Globs,
    exclude: Globs,
    context: Context,
) -> Coverage:
    return swap_weights(model, 8, 0, packed, embeddings, include, exclude, context)


def int4(
    model: nn.Module,
    group: Group,
    packed: bool,
    embeddings: bool,
    include: Globs,
    exclude: Globs,
    context: Context,
) -> Coverage:
    return swap_weights(model, 4, group, packed, embeddings, include, exclude, context)


def swap_weights(
    model: nn.Module,
    bits: int,
    group: int,
    packed: bool,
    embeddings: bool,
    include: list[str],
    exclude: list[str],
    context: Context,
    rounded: Callable[[str, torch.Tensor], Any] = lambda name, weight: weight,
) -> Coverage:
    """Install the weight-only kernels. They round whatever `rounded` leaves in floats."""
    kernels = load_kernels("weight_only", model, context.backend)
    is_torch = not uses_triton(model, context.backend)
    if bits == 8:
        packed, name = packed and runs_on_cpu(model, context), "int8_weights"
        make = functools.partial(kernels.Int8Weights, **({"packed": packed} if is_torch else {}))
    else:
        has_kernel = not is_on_gpu(model) or has_capability(device_of(model), AMPERE)
        packed, name = packed and has_kernel and is_torch, f"int4/{group}"
        kind = kernels.PackedInt4Weights if packed else kernels.Int4Weights
        make = functools.partial(kind, group=group)

    def choose(layer: str) -> Make:
        return _fastest(lambda w, bias: make(rounded(layer, w), bias), name, model, context)

    def round_table(table: torch.Tensor) -> Any:
        return quantize_int8(table) if bits == 8 else quantize_int4(table, group, torch.bfloat16)

    coverage = swap_linears(
        model, choose, include, exclude, round_table=round_table if embeddings else None
    )
    if packed:
        limit = f" at up to {weight_only.PACKED_ROWS} rows" if bits == 8 else ""
        coverage.notes.append(f"bfloat16 activations{limit}")
    return _note_choice(coverage, model, context)


def _times_both_backends(model: nn.Module, context: Context) -> bool:
    return context.backend == "auto" and uses_triton(model, "auto")


def _fastest(make: Make, name: str, model: nn.Module, context: Context) -> Make:
    """With backend=auto on a GPU, make each matmul choose between Triton and torch by timing."""
    if not _times_both_backends(model, context):
        return make
    fastest = load_kernels("fastest", model, "auto").Fastest
    return lambda weight, bias: fastest(
        make(weight, bias), "{} {}x{}".format(name, *weight.shape), context.choices
    )


def _note_choice(coverage: Coverage, model: nn.Module, context: Context) -> Coverage:
    note_backend(coverage, model, context.backend)
    if _times_both_backends(model, context):
        coverage.notes[-1] = "Triton or torch, whichever is faster for each shape"
    return coverage


def runs_on_cpu(model: nn.Module, context: Context) -> bool:
    return not is_on_gpu(model) and not uses_triton(model, context.backend)
