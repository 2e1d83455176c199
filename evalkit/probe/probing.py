"""Takes a variant and the plain model up each ladder of shapes, and reports the first cliff."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

from evalkit.gate.shapes import ShapeReport
from evalkit.probe.cliffs import Comparison, Errors, RowErrors, first_not_finite, recurring
from evalkit.probe.climbing import Climber, Plan, Subject
from evalkit.probe.inputs import Shape
from evalkit.probe.sketches import OUTPUT
from evalkit.swaps.swap import WHOLE_MODEL, parents_of
from evalkit.text import count_of

# A cliff must show again on this many other sets of values.
_REPEATS = 3
# How many times an error must grow with the length, and from what, to be worth a sentence.
_GROWTH, _VISIBLE = 3, 1e-3


class ShapeProbe:
    """Compares the models that two callables give. Each may drop the other model to make room."""

    def __init__(
        self, plan: Plan, variant: Callable[[], Subject], plain: Callable[[], Subject | None]
    ) -> None:
        self._plan, self._climber = plan, Climber(plan)
        self._variant, self._plain = variant, plain
        # The kind of error that the variant raises for each shape that it refuses.
        self._refused: dict[Shape, str] = {}

    def run(self, changed: list[set[str]], suspects: Collection[str], is_half: bool) -> ShapeReport:
        """Probe the shapes and report. `changed` has the layers that each user's kernel changed.

        A cliff is blamed on the nearest of the `suspects` around the layer in which it shows.
        """
        plan, climber = self._plan, self._climber
        climber.choose_blocks(self._variant(), changed)
        variant = climber.climb(self._variant(), plan.ladders, plan.seconds, self._refused)
        tried = [[s for s in steps if s in variant or s in self._refused] for steps in plan.ladders]
        # The plain model follows as far as the variant went, unless it is far slower.
        plain = climber.climb(self._plain(), tried, 4 * plan.seconds, {}) if variant else {}
        # It also says which shapes the model can meet at all.
        shapes = sorted((s for s in variant if s in plain or not plain), key=lambda s: s.size)
        report: ShapeReport = {
            "claim": "all",
            "covered": self._describe_covered(shapes),
            "not_covered": self._describe_gaps([s for s in self._refused if s in plain]),
        }
        cliffs = {
            shape: (layer, "gives NaN or infinity")
            for shape in shapes
            if (layer := first_not_finite(variant[shape], plain.get(shape))) is not None
        }
        if plain and shapes:
            # If the variant refuses the usual shape, the nearest one stands for it.
            usual = min(shapes, key=lambda s: (s != plan.usual, _distance(s, plan.usual)))
            comparison = Comparison(variant[usual], plain[usual], climber.blocks, is_half)
            errors = {s: comparison.row_errors(variant.pop(s), plain.pop(s)) for s in shapes}
            if growth := self._describe_growth(comparison, errors):
                report["growth"] = growth
            cliffs = self._confirm(comparison, errors) | cliffs
        if shape := next((shape for shape in shapes if shape in cliffs), None):
            layer, problem = cliffs[shape]
            layer = next((name for name in (layer, *parents_of(layer)) if name in suspects), layer)
            where = shape.describe(plan.template.unit)
            report["cliff"] = {"layer": layer or WHOLE_MODEL, "shape": where, "problem": problem}
            report.pop("growth", None)
        return report

    def _confirm(
        self, comparison: Comparison, errors: dict[Shape, RowErrors]
    ) -> dict[Shape, tuple[str, str]]:
        """Return the jumps that are due to a shape, and not to the values that it was given."""
        for turn in range(1, _REPEATS + 1):
            suspects = [shape for shape, rows in errors.items() if comparison.first_jump(rows)]
            if not suspects:
                return {}
            turns = [replace(shape, turn=turn) for shape in suspects]
            variant = self._climber.run_each(self._variant(), turns)
            plain = self._climber.run_each(self._plain(), turns)
            errors = {
                shape: recurring(errors[shape], comparison.row_errors(variant[new], plain[new]))
                if new in variant and new in plain
                else errors[shape]
                for shape, new in zip(suspects, turns, strict=True)
            }
        return {s: jump for s, rows in errors.items() if (jump := comparison.first_jump(rows))}

    def _describe_growth(self, comparison: Comparison, errors: dict[Shape, RowErrors]) -> str:
        longer = {
            shape: Errors.of(rows[OUTPUT]).median
            for shape, rows in errors.items()
            if OUTPUT in rows and shape.length > self._plan.usual.length
        }
        if not longer:
            return ""
        shape = max(longer, key=longer.__getitem__)
        times = longer[shape] / max(comparison.usual[OUTPUT].median, _VISIBLE)
        if times <= _GROWTH:
            return ""
        where = shape.describe(self._plan.template.unit)
        return f"its error grows to {times:.0f} times the usual on {where}"

    def _describe_covered(self, shapes: list[Shape]) -> list[str]:
        if not shapes:
            return []
        rows, lengths = [s.rows for s in shapes], [s.length for s in shapes if s.length]
        most = count_of(max(rows), "row")
        covered = [f"{min(rows):,} to {most}" if min(rows) < max(rows) else most]
        if lengths:
            longest = count_of(max(lengths), self._plan.template.unit)
            covered.append(f"{min(lengths):,} to {longest}")
        if positions := [shape.position for shape in shapes if shape.steps]:
            covered.append(f"decoding to position {max(positions):,}")
        return covered

    def _describe_gaps(self, refused: list[Shape]) -> list[str]:
        unit, reach, gaps = self._plan.template.unit, self._plan.reach, []
        if refused:
            first = min(refused, key=lambda shape: shape.size)
            others = f", and {count_of(len(refused) - 1, 'larger shape')}" if refused[1:] else ""
            gaps.append(
                f"it raises an error on {first.describe(unit)} ({self._refused[first]}){others}"
            )
        if names := dict.fromkeys(shape.describe(unit) for shape in self._climber.too_slow):
            gaps.append(f"too slow to probe from {' and from '.join(names)}")
        elif reach.affordable < reach.context:
            gaps.append(f"too large to probe past {count_of(reach.affordable, unit)}")
        return gaps


def _distance(shape: Shape, other: Shape) -> float:
    return abs(math.log(shape.size / other.size))
