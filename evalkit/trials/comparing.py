"""Compares a kernel's or a layer's outputs with the plain ones: whether they differ, and how."""

import math
from typing import Any

import torch

from evalkit.errors import summarize
from evalkit.guards.calls import Call, is_float, tensors_in
from evalkit.guards.probes import distance
from evalkit.guards.snapshots import CheatError
from evalkit.masking import scrub
from evalkit.store.tries import DISTANCES, Divergence
from evalkit.swaps.swap import Kernel, parents_of

# A relative error that may be a wrong formula, or heavy pruning. The model's output tells which.
_FAR = 0.25
_NOT_FINITE = "gives NaN or infinity"
_ROW_ADVICE = "look at masks, strides and the last block"
# A row is judged against its own size, unless it is this much smaller than the others.
_ROW_FLOOR = 1e-2
_SHORTEST_ROW = 8
_ROUNDING, _HALF_ROUNDING = 1e-4, 2e-2


def row_errors(output: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Return each row's relative L2, with no absolute tolerance for small outputs to hide in."""
    width = exact.shape[-1] if exact.ndim and exact.shape[-1] >= _SHORTEST_ROW else exact.numel()
    output, exact = output.double().reshape(-1, width), exact.double().reshape(-1, width)
    undefined = ~exact.isfinite()
    if undefined.any():
        matching = (output == exact) | (output.isnan() & exact.isnan())
        output, exact = output.masked_fill(undefined & matching, 0), exact.masked_fill(undefined, 0)
    sizes = exact.norm(dim=1)
    floor = max(_ROW_FLOOR * float(sizes.square().mean().sqrt()), 1e-300)
    return ((output - exact).norm(dim=1) / sizes.clamp_min(floor)).nan_to_num(math.inf, math.inf)


def find_fault(output: torch.Tensor, wanted: torch.Tensor) -> str | None:
    """Describe a wrong shape, dtype or device, or a new NaN or infinity, or return None."""
    for quality in ("shape", "dtype", "device"):
        if (got := getattr(output, quality)) != (right := getattr(wanted, quality)):
            return f"returns the wrong {quality} ({got}, not {right})"
    return _NOT_FINITE if (~output.isfinite() & wanted.isfinite()).any() else None


def worst_error(old: dict[str, list[torch.Tensor]], new: dict[str, list[torch.Tensor]]) -> Any:
    """Return the relative L2 of the module that is furthest off, or None if no outputs line up."""
    errors = []
    for name in old.keys() & new.keys():
        if [t.shape for t in old[name]] == [t.shape for t in new[name]]:
            a, b = (torch.cat([t.flatten() for t in side[name]]).double() for side in (old, new))
            errors.append(min(distance(b, a), 1e9))
    return max(errors, default=None)


def compare_layer(name: str, call: Call, old: Kernel, new: Kernel) -> Divergence | None:
    """Return how the new layer departs from the old on a call, or None if it only rounds."""
    try:
        outputs = [tensor.clone() for tensor in tensors_in(call.copy().on(new))]
    except (CheatError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return Divergence(name, "bug", f"it raises {scrub(summarize(error))}")
    wanted = tensors_in(call.copy().on(old))
    # An attention layer may return its weights too, which nothing needs.
    per_output = [_compare_output(name, *pair) for pair in zip(outputs, wanted, strict=False)]
    divergences = filter(None, per_output)
    return max(divergences, key=lambda d: (d.kind == "bug", d.error or 0), default=None)


def _compare_output(name: str, output: torch.Tensor, wanted: torch.Tensor) -> Divergence | None:
    if fault := find_fault(output, wanted):
        advice = ": look for an overflow" if fault == _NOT_FINITE else ""
        return Divergence(name, "bug", f"it {fault}{advice}")
    rounding = _HALF_ROUNDING if is_float(wanted) and wanted.element_size() < 4 else _ROUNDING
    if (error := min(distance(output, wanted), 1e9)) <= rounding:
        return None
    rows = row_errors(output, wanted)
    factor = float((output.double() * wanted).sum() / wanted.double().square().sum())
    # A kernel may skip a layer or some rows on purpose, but none is off by a factor on purpose.
    if not output.any():
        how = "it returns zeros"
    elif abs(factor - 1) > 0.1 and distance(output / factor, wanted) < 0.02:
        how = f"its output is {factor:.3g} times the right one: look for a missing scale"
        return Divergence(name, "bug", how, error)
    elif rows.min() <= rounding and (wrong := int((rows > 2 * _FAR).sum())):
        how = f"{wrong} of {len(rows)} rows are wrong: unless that is meant, {_ROW_ADVICE}"
    else:
        how = DISTANCES[error > _FAR]
    return Divergence(name, "loss", how, error)


def is_suspect(divergence: Divergence) -> bool:
    """Return whether a divergence is a bug, or an error large enough that it may be one."""
    return divergence.how != DISTANCES[0]


def first_divergence(in_call_order: list[Divergence]) -> Divergence | None:
    """Return the first bug, or else suspect, or else loss. A layer's parts are blamed before it."""
    bugs = [d for d in in_call_order if d.kind == "bug"]
    blamed = bugs or [*filter(is_suspect, in_call_order)] or in_call_order
    outer = {parent for d in blamed for parent in parents_of(d.layer)}
    return next((d for d in blamed if d.layer not in outer), None)
