"""How far an output lies from the float64 result, and how far it may."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from evalkit.check.cases import float_arguments
from evalkit.check.request import CaseResult
from evalkit.guards.calls import Call, is_float, tensors_in
from evalkit.swaps.swap import Kernel
from evalkit.trials.comparing import find_fault, row_errors

# Honest formulas round differently. Measured ones stay within these multiples of the yardstick.
_ROOM_SINGLE, _ROOM_HALF = 32, 8


@dataclass(frozen=True)
class Truth:
    """Holds one output's float64 value, and the relative error that a kernel's rows may have."""

    exact: torch.Tensor
    # What the reference gives in the inputs' own dtype.
    native: torch.Tensor
    tolerance: float


def find_truths(reference: Kernel, in_float64: Kernel, call: Call) -> list[Truth]:
    """Return each output's float64 value, and how far from it a kernel may be."""
    natives, wide = tensors_in(call.copy().on(reference)), widen(call)
    exacts = nudges = tensors_in(wide.copy().on(in_float64))
    if floats := float_arguments(call):
        place, x = floats[0]
        noise = torch.finfo(x.dtype).eps * (2 * torch.rand_like(x, dtype=torch.float64) - 1)
        nudges = tensors_in(wide.replacing({place: x * (1 + noise)}).on(in_float64))
    truths = []
    for native, exact, nudged in zip(natives, exacts, nudges, strict=True):
        eps = torch.finfo(native.dtype if is_float(native) else torch.float32).eps
        errors = torch.cat([row_errors(native, exact), row_errors(nudged, exact)])
        # The reference's rounding error, or its input's.
        yardstick = max(float(errors.nan_to_num(0, 0).max()), eps / 2)
        room = _ROOM_SINGLE if eps < 1e-5 else _ROOM_HALF
        truths.append(Truth(exact, native, yardstick * room))
    return truths


def widen(call: Call) -> Call:
    """Return a copy of the call with its floating-point tensors in float64."""
    wide = call.map(lambda x: x.to(torch.float64, copy=True) if is_float(x) else x)
    return wide.copy(tensors=False)


def compare_outputs(outputs: list[torch.Tensor], truths: list[Truth], share: float) -> CaseResult:
    """Return the worst output's figures. To pass, `share` of its rows must be within tolerance."""
    if len(outputs) != len(truths):
        return {"passed": False, "problem": f"returns {len(outputs)} tensors, not {len(truths)}"}
    per_output = [_compare(*pair, share) for pair in zip(outputs, truths, strict=True)]
    return max(per_output, key=rank)


def rank(figures: CaseResult) -> tuple[bool, float]:
    """Return a sort key that is larger for a worse result: failure first, then largest error."""
    return not figures["passed"], math.inf if figures["problem"] else figures["relative_l2"]["max"]


def quick_rank(
    outputs: list[torch.Tensor], truths: list[Truth], share: float
) -> tuple[bool, float]:
    """Return the `rank` of the outputs' figures, without working all of those out."""
    kinds = [[(t.shape, t.dtype) for t in side] for side in (outputs, [t.native for t in truths])]
    if kinds[0] != kinds[1]:
        return True, math.inf
    ranks = []
    for output, truth in zip(outputs, truths, strict=True):
        errors = row_errors(output, truth.exact)
        within, largest = float((errors <= truth.tolerance).double().mean()), float(errors.max())
        ranks.append((within < share or largest == math.inf, largest))
    return max(ranks)


def _compare(output: torch.Tensor, truth: Truth, share: float) -> CaseResult:
    native, tolerance = truth.native, truth.tolerance
    if fault := find_fault(output, native):
        return {"passed": False, "problem": fault}
    errors = row_errors(output, truth.exact).clamp_max(1e300)
    within = float((errors <= tolerance).double().mean())
    zeros = not output.any() and bool(native.any())
    return {
        "passed": within >= share and not zeros,
        "problem": "returns zeros" if zeros else None,
        "tolerance": tolerance,
        "within": within,
        "bitwise": float((output == native).double().mean()),
        "relative_l2": _quantiles(errors),
        "ulps": _quantiles(_errors_in_ulps(output, truth.exact)),
    }


def _errors_in_ulps(output: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    kind = torch.finfo(output.dtype if is_float(output) else torch.float32)
    spacing = exact.double().abs().clamp_min(kind.tiny).log2().floor().exp2() * kind.eps
    return ((output.double() - exact).abs() / spacing).nan_to_num(0).flatten()


def _quantiles(values: torch.Tensor) -> dict[str, float]:
    ranks = {"p50": 0.5, "p99": 0.99, "max": 1.0}
    count = len(values)
    return {k: float(values.kthvalue(math.ceil(q * count)).values) for k, q in ranks.items()}


def gradient_function(function: Kernel, weights: torch.Tensor, place: int) -> Kernel:
    """Return a function that gives the gradient of sum(weights * function(...)) in one argument."""

    def gradient(*args: Any, **kwargs: Any) -> torch.Tensor:
        call = Call.of(args, kwargs).copy()
        call = call.map(lambda x: x.detach().clone().requires_grad_() if is_float(x) else x)
        with torch.enable_grad():
            output = tensors_in(call.on(function))[0]
            return torch.autograd.grad(output, call.arguments[place], weights.to(output.dtype))[0]

    return gradient
