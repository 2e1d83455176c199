"""A candidate's layers beside the plain ones, on real calls: whether they differ, and how."""

from dataclasses import replace

import torch

from evalkit.check.accuracy import row_errors
from evalkit.errors import summarize
from evalkit.guards.calls import Call, is_float, tensors_in
from evalkit.guards.probes import distance
from evalkit.guards.snapshots import CheatError
from evalkit.masking import scrub
from evalkit.store.tries import Divergence
from evalkit.swaps.swap import Kernel, parents_of

# A relative error that may be a wrong formula, or heavy pruning. The model's output tells which.
_FAR = 0.25
_ANOTHER_FUNCTION = "it computes something else: check the formula, and which weight is which"
_ROUNDING, _HALF_ROUNDING = 1e-4, 2e-2


def compare_layer(name: str, call: Call, old: Kernel, new: Kernel) -> Divergence | None:
    """None if they differ by rounding alone."""
    try:
        outputs = [own.clone() for own in tensors_in(call.copy().on(new))]
    except (CheatError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return Divergence(name, "bug", f"it raises {scrub(summarize(error))}")
    wanted = tensors_in(call.copy().on(old))
    # An attention layer may return its weights too, which nothing needs.
    found = [_diverge(name, *pair) for pair in zip(outputs, wanted, strict=False)]
    return max(
        filter(None, found), key=lambda own: (own.kind == "bug", own.error or 0), default=None
    )


def _diverge(name: str, output: torch.Tensor, wanted: torch.Tensor) -> Divergence | None:
    for quality in ("shape", "dtype"):
        if (got := getattr(output, quality)) != (right := getattr(wanted, quality)):
            return Divergence(name, "bug", f"its output has the {quality} {got}, not {right}")
    if (~output.isfinite() & wanted.isfinite()).any():
        return Divergence(name, "bug", "it gives NaN or infinity: look for an overflow")
    rounding = _HALF_ROUNDING if is_float(wanted) and wanted.element_size() < 4 else _ROUNDING
    if (error := min(distance(output, wanted), 1e9)) <= rounding:
        return None
    rows = row_errors(output, wanted)
    factor = float((output.double() * wanted).sum() / wanted.double().square().sum())
    if not output.any():
        how = "it returns zeros"
    elif abs(factor - 1) > 0.1 and distance(output / factor, wanted) < 0.02:
        how = f"its output is {factor:.3g} times the right one: look for a missing scale"
    elif rows.min() <= rounding and (wrong := int((rows > 2 * _FAR).sum())):
        how = f"{wrong} of {len(rows)} rows are wrong: look at masks, strides and the last block"
    else:
        how = "it is far from the plain layer" if error > _FAR else "it is near the plain layer"
        return Divergence(name, "loss", how, error)
    return Divergence(name, "bug", how, error)


def is_suspect(found: Divergence) -> bool:
    return found.kind == "bug" or (found.error or 0) > _FAR


def first_divergence(found: list[Divergence], is_ruined: bool = False) -> Divergence | None:
    """`found` is in the order of the calls. A layer's own parts are blamed before it is."""
    bugs = [own for own in found if own.kind == "bug"]
    if is_ruined and not bugs:
        bugs = [
            replace(own, kind="bug", how=_ANOTHER_FUNCTION) for own in filter(is_suspect, found)
        ]
    found = bugs or found
    outer = {parent for own in found for parent in parents_of(own.layer)}
    return next((own for own in found if own.layer not in outer), None)
