"""Tells a jump in a variant's error from the error that it has on the data's usual shape."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from evalkit.probe.ladder import FEW_ROWS, RUN
from evalkit.probe.sketches import INPUT, OUTPUT, Sketches

# A cliff is an error that is this many times the usual one, and gross.
_TIMES, _GROSS = 10, 0.3
# A layer whose input is as good as usual has made its error itself, and is held to more. Its least
# cliff is one of these, in float32 and in half precision, as another path may round otherwise.
_FLOOR, _HALF_FLOOR = 0.02, 0.08
# An input is as good as usual up to this many times its usual error.
_AS_USUAL = 1.5
# A jump that raises the error of no block, nor the model's, this much is made up for later.
_FELT, _ROUNDING = 1.25, 1e-3
_ROUTING = re.compile(r"expert|router|moe|\.gate$")


@dataclass(frozen=True)
class Errors:
    """A layer's relative L2 error: in its worst row, and in the median row of its worst call."""

    worst: float
    median: float


class Comparison:
    """Compares two models' sketches, given those that they made on the usual shape."""

    def __init__(
        self, variant: Sketches, plain: Sketches, blocks: Collection[str], is_half: bool
    ) -> None:
        self._ends, self._floor = {*blocks, OUTPUT}, _HALF_FLOOR if is_half else _FLOOR
        # Layers that a variant has given another meaning or layout do not line up.
        names = [name for name in variant if _line_up(variant[name], plain.get(name))]
        self._sizes = {name: _usual_size(plain[name]) for name in names}
        self.usual = {name: _usual_errors(self._measure(name, variant, plain)) for name in names}

    def errors(self, variant: Sketches, plain: Sketches, has_experts: bool) -> dict[str, Errors]:
        """Return each layer's errors, in the order in which the layers return."""
        errors, is_routed = {}, False
        for name, sketches in variant.items():
            is_routed |= has_experts and (name == OUTPUT or bool(_ROUTING.search(name)))
            if name in self.usual and _line_up(sketches, plain.get(name)):
                is_noisy = is_routed or self.usual[name].worst > self._floor / _TIMES
                errors[name] = _probed_errors(self._measure(name, variant, plain), is_noisy)
            elif name == OUTPUT and name in self.usual:
                errors[name] = Errors(math.inf, math.inf)
        return errors

    def first_jump(self, errors: dict[str, Errors]) -> tuple[str, str] | None:
        """Return the first layer whose error is a cliff, and what is wrong with it."""
        if not any(self._exceeds(name, errors, _FELT) for name in self._ends & errors.keys()):
            return None
        is_exact_so_far = True
        for name in (name for name in errors if not name.endswith(INPUT)):
            given = errors.get(name + INPUT)
            is_own = is_exact_so_far
            if given and not self._exceeds(name + INPUT, errors, _AS_USUAL):
                is_own |= errors[name].worst > 2 * given.worst
            for error, usual in self._pairs(name, errors):
                if math.isinf(error):
                    return name, "gives NaN, infinity or another shape"
                if error > self._limit(usual, is_own):
                    return name, f"has a relative error of {error:.2g} (usually {usual:.1g})"
            is_exact_so_far &= self.usual[name].worst < self._floor / _TIMES
        return None

    def _limit(self, usual: float, is_own_error: bool) -> float:
        if not is_own_error:  # attention and routing can magnify an earlier layer's error
            return max(_GROSS, _TIMES * usual)
        # A coarse format's usual error is so large that ten times it would let a row of zeros pass.
        return max(self._floor, min(_TIMES * usual, 2 * usual + _GROSS))

    def _exceeds(self, name: str, errors: dict[str, Errors], times: float) -> bool:
        return any(new >= times * old + _ROUNDING for new, old in self._pairs(name, errors))

    def _pairs(self, name: str, errors: dict[str, Errors]) -> list[tuple[float, float]]:
        found, usual = errors[name], self.usual[name]
        return [(found.worst, usual.worst), (found.median, usual.median)]

    def _measure(self, name: str, variant: Sketches, plain: Sketches) -> list[Tensor]:
        """Return the errors of each call's rows."""
        calls = zip(variant[name], plain[name], strict=True)
        return [_row_errors(new, old, self._sizes[name]) for new, old in calls]


def _usual_errors(calls: list[Tensor]) -> Errors:
    rows = torch.cat(calls)
    return Errors(float(rows.max()), max(float(rows.median()), _largest_median(calls)))


def _probed_errors(calls: list[Tensor], is_noisy: bool) -> Errors:
    """In a noisy layer, an outlier or another expert can spoil any one row, so it takes a run."""
    worst = float(torch.cat(calls).max())
    if is_noisy and math.isfinite(worst):
        small = torch.cat([torch.zeros(0), *(rows for rows in calls if len(rows) < RUN)])
        runs = [rows.unfold(0, RUN, 1).amin(1) for rows in (*calls, small) if len(rows) >= RUN]
        worst = max((float(errors.max()) for errors in runs), default=0.0)
    return Errors(worst, _largest_median(calls))


def _largest_median(calls: list[Tensor]) -> float:
    return max((float(rows.median()) for rows in calls if len(rows) >= FEW_ROWS), default=0.0)


def first_not_finite(variant: Sketches, plain: Sketches | None) -> str | None:
    """Return the layer in which the NaN or infinity of the model's output begins, if it has one."""

    def is_bad(sketches: Sketches | None, name: str) -> bool:
        return not all(part.isfinite().all() for part in (sketches or {}).get(name, ()))

    if not is_bad(variant, OUTPUT) or is_bad(plain, OUTPUT):
        return None
    layers = (name for name in variant if not name.endswith(INPUT))
    return next(name for name in layers if is_bad(variant, name) and not is_bad(plain, name))


def _line_up(new: list[Tensor], old: list[Tensor] | None) -> bool:
    return bool(old) and [part.shape for part in new] == [part.shape for part in old or ()]


def _usual_size(sketches: list[Tensor]) -> float:
    norms = torch.cat([part.norm(dim=-1).flatten() for part in sketches]).nan_to_num(0, 0)
    return max(float(norms.median()), float(norms.mean()) / 10, 1e-30)


def _row_errors(new: Tensor, old: Tensor, least_size: float) -> Tensor:
    """Return each row's error. A small row is judged against the size of a usual one."""
    sizes = old.norm(dim=-1)
    errors = (new - old).norm(dim=-1) / sizes.clamp_min(least_size)
    return errors.nan_to_num(math.inf, math.inf).where(sizes.isfinite(), 0).flatten()
