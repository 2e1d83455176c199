"""Linear layers with integer weights."""

import functools
from typing import Annotated, Literal

from pydantic import Field
from torch import nn

from evalkit.errors import EvalkitError
from evalkit.swaps.backend import is_on_gpu, load_kernels, note_backend, uses_triton
from evalkit.swaps.linears import swap_linears
from evalkit.swaps.smoothing import load_peaks, measure_peaks, smoothed
from evalkit.swaps.swap import Context, Coverage, Globs
from evalkit_kernels import int8_cpu, weight_only
from evalkit_kernels.int8_passes import FusedPasses, best_passes


def int8(
    model: nn.Module,
    smoothing: Annotated[float, Field(ge=0, le=1)] | None,
    calibration: Annotated[int, Field(ge=1)],
    include: Globs,
    exclude: Globs,
    context: Context,
    peaks: str | None = None,
) -> Coverage:
    backend, bits = context.backend, 8
    if uses_triton(model, backend):
        make = load_kernels("int8", model, backend).Int8Matmul
    elif is_on_gpu(model):
        raise EvalkitError("on a GPU it has a Triton kernel only: leave out backend=torch")
    else:
        make, bits = int8_cpu.Int8Matmul, int8_cpu.weight_bits()
    if smoothing is None:
        coverage = swap_linears(model, lambda _: make, include, exclude)
    else:
        found = load_peaks(model, peaks) if peaks else measure_peaks(model, context)
        coverage = swap_linears(
            model, lambda layer: smoothed(make, found.pop(layer, None), smoothing), include, exclude
        )
        source = "saved peaks" if peaks else f"{calibration} samples that the verdict does not use"
        coverage.notes.append(f"smoothed on {source}")
    why = "" if bits == 8 else ", as this CPU's int8 sums would saturate at 8"
    coverage.notes.append(f"{bits}-bit weights{why}")
    if make is int8_cpu.Int8Matmul and not isinstance(best_passes(), FusedPasses):
        coverage.notes.append("slower than it could be: its fused passes need a C compiler")
    return note_backend(coverage, model, backend)


def int8_weights(
    model: nn.Module, packed: bool, include: Globs, exclude: Globs, context: Context
) -> Coverage:
    make = load_kernels("weight_only", model, context.backend).Int8Weights
    packed = packed and _runs_on_cpu(model, context)
    if not uses_triton(model, context.backend):
        make = functools.partial(make, packed=packed)
    coverage = swap_linears(model, lambda _: make, include, exclude)
    if packed:
        coverage.notes.append(f"bfloat16 activations at up to {weight_only.PACKED_ROWS} rows")
    return note_backend(coverage, model, context.backend)


def int4(
    model: nn.Module,
    group: Literal[32, 64, 128, 256],
    packed: bool,
    include: Globs,
    exclude: Globs,
    context: Context,
) -> Coverage:
    kernels = load_kernels("weight_only", model, context.backend)
    packed = packed and _runs_on_cpu(model, context)
    kind = kernels.PackedInt4Weights if packed else kernels.Int4Weights
    coverage = swap_linears(model, lambda _: functools.partial(kind, group=group), include, exclude)
    coverage.notes += ["bfloat16 activations"] * packed
    return note_backend(coverage, model, context.backend)


def _runs_on_cpu(model: nn.Module, context: Context) -> bool:
    return not is_on_gpu(model) and not uses_triton(model, context.backend)
