"""How far an output lies from the float64 result, and how far it may."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from evalkit.swaps.ops import Arguments

# Honest formulas round differently. Measured ones stay within these multiples of the yardstick.
_ROOM_SINGLE, _ROOM_HALF = 32, 8
# A row is judged against its own size, unless it is this much smaller than the others.
_ROW_FLOOR = 1e-2
_SHORTEST_ROW = 8


@dataclass(frozen=True)
class Truth:
    exact: torch.Tensor
    # What the reference gives in the inputs' own dtype.
    native: torch.Tensor
    tolerance: float


def find_truth(reference: Callable[..., torch.Tensor], arguments: Arguments) -> Truth:
    """The yardstick is the reference's own rounding error, or that of rounding its input."""
    eps = torch.finfo(arguments[0].dtype).eps
    native = reference(*(a.clone() if isinstance(a, torch.Tensor) else a for a in arguments))
    exact = reference(*in_float64(arguments))
    x, *rest = in_float64(arguments)
    nudged = reference(x * (1 + eps * (2 * torch.rand_like(x) - 1)), *rest)
    errors = torch.cat([row_errors(native, exact), row_errors(nudged, exact)])
    yardstick = max(float(errors.nan_to_num(0, 0).max()), eps / 2)
    return Truth(exact, native, yardstick * (_ROOM_SINGLE if eps < 1e-5 else _ROOM_HALF))


def in_float64(arguments: Arguments) -> Arguments:
    return tuple(a.to(torch.float64, copy=True) if is_float(a) else a for a in arguments)


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def row_errors(output: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Relative L2 for each row. There is no absolute tolerance for small outputs to hide in."""
    width = exact.shape[-1] if exact.ndim and exact.shape[-1] >= _SHORTEST_ROW else exact.numel()
    output, exact = output.double().reshape(-1, width), exact.double().reshape(-1, width)
    undefined = ~exact.isfinite()
    if undefined.any():
        matching = (output == exact) | (output.isnan() & exact.isnan())
        output, exact = output.masked_fill(undefined & matching, 0), exact.masked_fill(undefined, 0)
    sizes = exact.norm(dim=1)
    floor = max(_ROW_FLOOR * float(sizes.square().mean().sqrt()), 1e-300)
    return ((output - exact).norm(dim=1) / sizes.clamp_min(floor)).nan_to_num(math.inf, math.inf)


def compare(output: torch.Tensor, truth: Truth, tolerance: float, share: float) -> dict[str, Any]:
    """A case's figures. `problem` is set when it is wrong in kind, and not by degree."""
    native = truth.native
    for quality in ("shape", "dtype", "device"):
        got, wanted = getattr(output, quality), getattr(native, quality)
        if got != wanted:
            return {
                "passed": False,
                "problem": f"returns the wrong {quality} ({got}, not {wanted})",
            }
    if (~output.isfinite() & native.isfinite()).any():
        return {"passed": False, "problem": "gives NaN or infinity"}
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
        "ulps": _quantiles(_ulps(output, truth.exact)),
    }


def _ulps(output: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    kind = torch.finfo(output.dtype)
    spacing = exact.double().abs().clamp_min(kind.tiny).log2().floor().exp2() * kind.eps
    return ((output.double() - exact).abs() / spacing).nan_to_num(0).flatten()


def _quantiles(values: torch.Tensor) -> dict[str, float]:
    ranks = {"p50": 0.5, "p99": 0.99, "max": 1.0}
    count = len(values)
    return {k: float(values.kthvalue(math.ceil(q * count)).values) for k, q in ranks.items()}


def gradient_function(
    function: Callable[..., torch.Tensor], weights: torch.Tensor, position: int
) -> Callable[..., torch.Tensor]:
    """The gradient of sum(weights * function(...)) in one argument, as a function itself."""

    def gradient(*arguments: Any) -> torch.Tensor:
        own = [a.detach().clone().requires_grad_() if is_float(a) else a for a in arguments]
        with torch.enable_grad():
            output = function(*own)
            return torch.autograd.grad(output, own[position], weights.to(output.dtype))[0]

    return gradient
