"""Runs a variant and then the plain model up each ladder of shapes, and reports the first cliff."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from evalkit.gate.shapes import Cliff, ShapeReport
from evalkit.guards.snapshots import CheatError
from evalkit.probe.blocks import find_repeats, plain_names, skipping
from evalkit.probe.cliffs import Comparison, first_not_finite
from evalkit.probe.inputs import Shape, Template, count
from evalkit.probe.ladder import RUN, Reach
from evalkit.probe.sketches import OUTPUT, Sketches, sketch, sketching
from evalkit.swaps.drop_layers import find_stacks
from evalkit.swaps.swap import WHOLE_MODEL, parents_of

# How many times an error must grow with the length, and to what, to be worth a sentence.
_GROWTH, _VISIBLE = 3, 1e-3


@dataclass(frozen=True)
class Plan:
    template: Template
    # Of the language model, if the model has other parts too.
    config: Any
    reach: Reach
    usual: Shape
    # The data's own extremes. They are run whatever they cost.
    required: list[Shape]
    ladders: list[list[Shape]]
    # For each ladder.
    seconds: float


@dataclass(frozen=True)
class Subject:
    """A model as the probe calls it."""

    # Returns `call(runtime, inputs)`, with the inputs on the device.
    probe: Callable[[Any, dict[str, Any]], Any]
    # Its layers are watched, and its blocks skipped. None where only its output can be seen.
    module: nn.Module | None


class ShapeProbe:
    """Call `run_variant`, `run_plain` and `report` in turn. The two models never meet."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._variant: dict[Shape, Sketches] = {}
        self._plain: dict[Shape, Sketches] = {}
        # The kind of error that the variant raises for each shape that it refuses.
        self._refused: dict[Shape, str] = {}
        self._too_dear: list[Shape] = []
        self._skipped: list[str] = []
        self._blocks: list[str] = []
        self._is_watched = False

    def run_variant(self, subject: Subject, changed: list[Collection[str]]) -> bool:
        """Return whether it took any shape. `changed` has the layers that each swap has changed."""
        if (model := subject.module) is not None:
            names, self._is_watched = plain_names(model), True
            repeats = find_repeats(model, changed)
            kept = [
                names[f"{name}.{index}"]
                for name, stack in find_stacks(model).items()
                for index in range(len(stack))
                if f"{name}.{index}" not in repeats
            ]
            self._blocks = kept if self._can_skip(subject, repeats, kept) else []
        self._variant = self._climb(subject, self._plan.ladders, self._refused)
        return bool(self._variant)

    def run_plain(self, subject: Subject) -> None:
        tried = self._variant.keys() | self._refused.keys()
        ladders = [[shape for shape in ladder if shape in tried] for ladder in self._plan.ladders]
        subject = subject if self._is_watched else replace(subject, module=None)
        self._plain = self._climb(subject, ladders, {})

    def report(self, suspects: Collection[str], has_experts: bool, is_half: bool) -> ShapeReport:
        """Return what was found. A cliff is blamed on the nearest of the `suspects` around it."""
        # The plain model says which shapes the model can meet at all.
        shapes = [shape for shape in self._variant if shape in self._plain or not self._plain]
        shapes.sort(key=lambda shape: shape.size)
        report: ShapeReport = {
            "claim": "all",
            "covered": self._describe_covered(shapes),
            "not_covered": self._describe_gaps(shapes),
        }
        comparison = self._compare(shapes, is_half)
        largest = 0.0, self._plan.usual
        for shape in shapes:
            variant, plain = self._variant[shape], self._plain.get(shape)
            errors = comparison.errors(variant, plain, has_experts) if comparison and plain else {}
            jump = comparison.first_jump(errors) if comparison else None
            if (layer := first_not_finite(variant, plain)) is not None:
                jump = layer, "gives NaN or infinity"
            if jump:
                return report | {"cliff": self._blame(shape, *jump, suspects)}
            if OUTPUT in errors and shape.length > self._plan.usual.length:
                largest = max(largest, (errors[OUTPUT].median, shape), key=lambda pair: pair[0])
        if comparison and OUTPUT in comparison.usual:
            times = largest[0] / max(comparison.usual[OUTPUT].median, _VISIBLE)
            if times > _GROWTH:
                where = largest[1].describe(self._plan.template.unit)
                report["growth"] = f"its error grows with the length, to {times:.0f}x on {where}"
        return report

    def _compare(self, shapes: list[Shape], is_half: bool) -> Comparison | None:
        """Take the usual error from the usual shape or, if the variant refuses it, the nearest."""
        usual = self._plan.usual

        def distance(shape: Shape) -> tuple[bool, float]:
            return shape != usual, abs(math.log(shape.size / usual.size))

        nearest = min((s for s in shapes if s in self._plain), key=distance, default=None)
        if nearest is None:
            return None
        return Comparison(self._variant[nearest], self._plain[nearest], self._blocks, is_half)

    def _blame(self, shape: Shape, layer: str, problem: str, suspects: Collection[str]) -> Cliff:
        layer = next((name for name in (layer, *parents_of(layer)) if name in suspects), layer)
        where = shape.describe(self._plan.template.unit)
        return {"layer": layer or WHOLE_MODEL, "shape": where, "problem": problem}

    def _can_skip(self, subject: Subject, repeats: list[str], kept: list[str]) -> bool:
        """Compiled code may not notice that blocks are skipped, and a block may need another."""
        self._blocks = kept
        small = replace(self._plan.usual, rows=1)
        for shape in (small, self._plan.usual) if repeats else ():
            with self._shortened(subject) as layers:
                sketches = self._run(subject, layers, shape, {})
            if sketches and all(name in sketches for name in kept):
                return True
        return not repeats

    @contextlib.contextmanager
    def _shortened(self, subject: Subject) -> Any:
        """Skip all blocks but the chosen ones, and give the layers that are left, by plain name."""
        if (model := subject.module) is None:
            yield {}
            return
        names, stacks = plain_names(model), find_stacks(model) if self._blocks else {}
        blocks = [f"{name}.{i}" for name, stack in stacks.items() for i in range(1, len(stack))]
        skipped = {block for block in blocks if names[block] not in self._blocks}
        with skipping(model, skipped):
            yield {
                names[name]: layer
                for name, layer in model.named_modules()
                if name and skipped.isdisjoint([name, *parents_of(name)])
            }

    def _climb(
        self, subject: Subject, ladders: list[list[Shape]], refused: dict[Shape, str]
    ) -> dict[Shape, Sketches]:
        found: dict[Shape, Sketches | None] = {}
        # The plain model follows the variant as far as that went, unless it is far slower.
        allowed = self._plan.seconds * (4 if self._variant else 1)
        with self._shortened(subject) as layers:
            run = functools.partial(self._run, subject, layers, refused=refused)
            for shape in dict.fromkeys([self._plan.usual, *self._plan.required]):
                found[shape] = run(shape)
            for ladder in ladders:
                steps, spent = [shape for shape in ladder if shape not in found], 0.0
                for shape, following in zip(steps, [*steps[1:], None], strict=False):
                    start = time.monotonic()
                    found[shape] = run(shape)
                    seconds = time.monotonic() - start
                    ahead = 1 + following.size / shape.size if following else 0
                    if following and spent + seconds * ahead > allowed:
                        start = time.monotonic()
                        run(shape)  # the first call may have compiled
                        seconds = time.monotonic() - start
                    if following and spent + seconds * ahead > allowed:
                        self._too_dear.append(following)
                        break
                    spent += seconds
        return {shape: sketches for shape, sketches in found.items() if sketches}

    def _run(
        self,
        subject: Subject,
        layers: dict[str, nn.Module],
        shape: Shape,
        refused: dict[Shape, str],
    ) -> Sketches | None:
        """Return None if the model raises an error, which is an honest answer."""
        template, sketches, outputs = self._plan.template, Sketches(), []
        ask = functools.partial(template.ask, shape, self._plan.config)
        try:
            with sketching(layers, sketches):
                for turn in range(RUN if shape.size < RUN else 1):
                    outputs += subject.probe(ask, template.resize(shape, turn))
        except CheatError:
            raise
        except Exception as error:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # an illegal access is no refusal, and raises again
            refused[shape] = type(error).__name__
            return None
        sketches[OUTPUT] = [sketch(output) for output in outputs]
        return _without_padding(sketches, template.mask(shape)) if shape.is_padded else sketches

    def _describe_covered(self, shapes: list[Shape]) -> list[str]:
        if not shapes:
            return []
        rows, lengths = [s.rows for s in shapes], [s.length for s in shapes if s.length]
        covered = [f"{min(rows):,} to {count(max(rows), 'row')}"]
        if lengths:
            covered.append(f"{min(lengths):,} to {count(max(lengths), self._plan.template.unit)}")
        if positions := [shape.position for shape in shapes if shape.steps]:
            covered.append(f"decoding to position {max(positions):,}")
        return covered

    def _describe_gaps(self, shapes: list[Shape]) -> list[str]:
        plan, gaps = self._plan, []
        refused = sorted((s for s in self._refused if s in self._plain), key=lambda s: s.size)
        if refused:
            first = f"{refused[0].describe(plan.template.unit)} ({self._refused[refused[0]]})"
            others = f", and {count(len(refused) - 1, 'larger shape')}" if refused[1:] else ""
            gaps.append(f"it raises an error on {first}{others}")
        if self._too_dear:
            names = dict.fromkeys(shape.describe(plan.template.unit) for shape in self._too_dear)
            gaps.append(f"too slow to probe from {' and from '.join(names)}")
        elif shapes and plan.ladders and plan.reach.affordable < plan.reach.context:
            gaps.append(f"too large to probe past {count(plan.reach.affordable, 'token')}")
        return gaps


def _without_padding(sketches: Sketches, mask: torch.Tensor) -> Sketches:
    """Keep the rows that are known to be no padding, for which a kernel may give anything."""
    kept = Sketches()
    for name, parts in sketches.items():
        kept[name] = [
            part[mask.bool()] if part.shape[:-1] == mask.shape else part
            for part in parts
            if name == OUTPUT or part.shape[:-1] in (mask.shape, (len(mask), 1))
        ]
    return kept
