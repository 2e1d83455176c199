"""Tells a jump in a variant's error from the error that it has on the data's usual shape."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from evalkit.probe.sketches import INPUT, OUTPUT, Sketches

# For each layer, in the order in which they return: the relative L2 error of each call's rows.
RowErrors = dict[str, list[Tensor]]

# A cliff is an error that is this many times the usual one, and gross.
_TIMES, _GROSS = 10, 0.3
# A layer whose input is as good as usual has made its error itself, and is held to more. Its least
# cliff is one of these, in float32 and in half precision, as another path may round otherwise.
_FLOOR, _HALF_FLOOR = 0.02, 0.08
# An input is as good as usual up to this many times its usual error.
_AS_USUAL = 1.5
# A jump that raises the error of no block, nor the model's, this much is made up for later.
_NOTICEABLE, _ROUNDING = 1.25, 1e-3
# A call of fewer rows has no median to speak of.
_FEWEST_ROWS = 8


@dataclass(frozen=True)
class Errors:
    """Holds a layer's error in its worst row, and in the median row of its worst call."""

    worst: float
    median: float

    @classmethod
    def of(cls, calls: list[Tensor]) -> "Errors":
        medians = (float(rows.median()) for rows in calls if len(rows) >= _FEWEST_ROWS)
        return cls(max(float(rows.max()) for rows in calls), max(medians, default=0.0))


class Comparison:
    """Compares two models' sketches, given those that they made on the usual shape."""

    def __init__(
        self, variant: Sketches, plain: Sketches, blocks: Collection[str], is_half: bool
    ) -> None:
        self._block_ends, self._floor = {*blocks, OUTPUT}, _HALF_FLOOR if is_half else _FLOOR
        # Layers that a variant has given another meaning or layout do not line up.
        names = [name for name in variant if _shapes_match(variant[name], plain.get(name))]
        self._sizes = {name: _usual_size(plain[name]) for name in names}
        self.usual = {
            name: Errors.of([*calls, torch.cat(calls).repeat(_FEWEST_ROWS)])
            for name, calls in self.row_errors(variant, plain).items()
        }

    def row_errors(self, variant: Sketches, plain: Sketches) -> RowErrors:
        errors = RowErrors()
        for name in (name for name in variant if name in self._sizes):
            if _shapes_match(variant[name], plain.get(name)):
                calls = zip(variant[name], plain[name], strict=True)
                errors[name] = [_row_errors(new, old, self._sizes[name]) for new, old in calls]
            elif name == OUTPUT:
                errors[name] = [torch.tensor([math.inf])]
        return errors

    def first_jump(self, rows: RowErrors) -> tuple[str, str] | None:
        """Return the first layer whose error is a cliff, and what is wrong with it."""
        errors = {name: Errors.of(calls) for name, calls in rows.items()}
        ends = self._block_ends & errors.keys()
        if not any(self._exceeds(name, errors, _NOTICEABLE) for name in ends):
            return None
        is_exact_so_far = True
        for name in (name for name in errors if not name.endswith(INPUT)):
            input_error = errors.get(name + INPUT)
            is_own_error = is_exact_so_far
            if input_error and not self._exceeds(name + INPUT, errors, _AS_USUAL):
                is_own_error |= errors[name].worst > 2 * input_error.worst
            for error, usual in self._with_usual(name, errors):
                if math.isinf(error):
                    return name, "gives NaN, infinity or another shape"
                if error > self._limit(usual, is_own_error):
                    return name, f"has a relative error of {error:.2g} (usually {usual:.1g})"
            is_exact_so_far &= errors[name].worst < self._floor / _TIMES
        return None

    def _limit(self, usual: float, is_own_error: bool) -> float:
        if not is_own_error:  # attention and routing can magnify an earlier layer's error
            return max(_GROSS, _TIMES * usual)
        # A coarse format's usual error is so large that ten times it would let a row of zeros pass.
        return max(self._floor, min(_TIMES * usual, 2 * usual + _GROSS))

    def _exceeds(self, name: str, errors: dict[str, Errors], times: float) -> bool:
        return any(new >= times * old + _ROUNDING for new, old in self._with_usual(name, errors))

    def _with_usual(self, name: str, errors: dict[str, Errors]) -> list[tuple[float, float]]:
        current, usual = errors[name], self.usual[name]
        return [(current.worst, usual.worst), (current.median, usual.median)]


def recurring(before: RowErrors, again: RowErrors) -> RowErrors:
    """Return each row's lesser error of two runs of one shape on different values.

    A shape's fault spoils the same rows each time. An outlier, another expert or a loss on a rare
    input does not.
    """
    return {
        name: [*map(torch.minimum, calls, again[name])]
        for name, calls in before.items()
        if _shapes_match(calls, again.get(name))
    }


def first_not_finite(variant: Sketches, plain: Sketches | None) -> str | None:
    """Return the layer in which the NaN or infinity of the model's output begins, if it has one."""

    def is_bad(sketches: Sketches | None, name: str) -> bool:
        return not all(part.isfinite().all() for part in (sketches or {}).get(name, ()))

    if not is_bad(variant, OUTPUT) or is_bad(plain, OUTPUT):
        return None
    layers = (name for name in variant if not name.endswith(INPUT))
    return next(name for name in layers if is_bad(variant, name) and not is_bad(plain, name))


def _shapes_match(new: list[Tensor], old: list[Tensor] | None) -> bool:
    return bool(old) and [part.shape for part in new] == [part.shape for part in old or ()]


def _usual_size(sketches: list[Tensor]) -> float:
    norms = torch.cat([part.norm(dim=-1).flatten() for part in sketches]).nan_to_num(0, 0)
    return max(float(norms.median()), float(norms.mean()) / 10, 1e-30)


def _row_errors(new: Tensor, old: Tensor, least_size: float) -> Tensor:
    """Return each row's error. A small row is judged against the size of a usual one."""
    sizes = old.norm(dim=-1)
    errors = (new - old).norm(dim=-1) / sizes.clamp_min(least_size)
    return errors.nan_to_num(math.inf, math.inf).where(sizes.isfinite(), 0).flatten()
