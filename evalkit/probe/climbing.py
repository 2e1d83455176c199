"""Runs a shortened model on shapes, and keeps sketches of its layers' outputs."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from evalkit.guards.snapshots import CheatError
from evalkit.probe.blocks import find_repeats, plain_names, skipping
from evalkit.probe.inputs import Shape, Template
from evalkit.probe.ladder import LengthLimits
from evalkit.probe.sketches import OUTPUT, Sketches, sketch, sketching
from evalkit.swaps.drop_layers import find_stacks
from evalkit.swaps.swap import is_untouched, parents_of

# Runs one shape. It gives None if the model raises an error, which is an honest answer.
Run = Callable[[Shape], Sketches | None]


@dataclass(frozen=True)
class Plan:
    template: Template
    # The language model's config, if the model has other parts too.
    config: Any
    reach: LengthLimits
    usual: Shape
    # The data's own extremes. They are run whatever they cost.
    required: list[Shape]
    ladders: list[list[Shape]]
    # The time allowed for each ladder.
    seconds: float
    # Do the last blocks run too, even if they are like the first?
    keeps_last: bool = False


@dataclass(frozen=True)
class Subject:
    """Holds a model as the probe calls it."""

    # Returns `call(runtime, inputs)`, with the inputs on the device.
    probe: Callable[[Any, dict[str, Any]], Any]
    # Its layers are watched, and its blocks skipped. None where only its output can be seen.
    module: nn.Module | None


class Climber:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # The blocks that run, by their names in the plain model. If it is empty, all do.
        self.blocks: list[str] = []
        # The shapes at which a ladder ran out of time.
        self.too_slow: list[Shape] = []

    def choose_blocks(self, variant: Subject, changed: list[set[str]]) -> None:
        """Keep one block of each kind, if the variant runs so.

        Compiled code may not notice that blocks are skipped, and one block may need another.
        """
        if variant.module is None:
            return
        names = plain_names(variant.module)
        repeats = find_repeats(variant.module, changed, self._plan.keeps_last)
        self.blocks = [names[name] for name in _blocks_of(variant.module) if name not in repeats]
        if repeats:
            with self._running(variant, {}) as run:
                sketches = run(replace(self._plan.usual, rows=1)) or run(self._plan.usual) or {}
            if not sketches.keys() >= {*self.blocks}:
                self.blocks = []

    def climb(
        self,
        subject: Subject | None,
        ladders: list[list[Shape]],
        seconds: float,
        refused: dict[Shape, str],
    ) -> dict[Shape, Sketches]:
        """Go up each ladder for that long, and add the shapes that it raises on to `refused`."""
        if subject is None:
            return {}
        with self._running(subject, refused) as run:
            results = {s: run(s) for s in dict.fromkeys([self._plan.usual, *self._plan.required])}
            for ladder in ladders:
                results |= self._climb_one(run, [s for s in ladder if s not in results], seconds)
        return {shape: sketches for shape, sketches in results.items() if sketches}

    def run_each(self, subject: Subject | None, shapes: list[Shape]) -> dict[Shape, Sketches]:
        assert subject is not None
        with self._running(subject, {}) as run:
            return {shape: sketches for shape in shapes if (sketches := run(shape))}

    def _climb_one(
        self, run: Run, ladder: list[Shape], seconds: float
    ) -> dict[Shape, Sketches | None]:
        results = {}
        for shape, following in zip(ladder, [*ladder[1:], None], strict=False):
            cost_factor = 1 + following.size / shape.size if following else 0
            for _ in range(2):  # a first call may be slow because it compiles
                start = time.monotonic()
                results[shape] = run(shape)
                spent = time.monotonic() - start
                if spent * cost_factor <= max(seconds, 0):
                    break
            else:
                if following:
                    self.too_slow.append(following)
                break
            seconds -= spent
        return results

    @contextlib.contextmanager
    def _running(self, subject: Subject, refused: dict[Shape, str]) -> Iterator[Run]:
        """Skip all blocks but the chosen ones, and watch the layers that are left."""
        if (model := subject.module) is None:
            yield functools.partial(self._run, subject, {}, refused)
            return
        names = plain_names(model)
        skipped = {b for b in _blocks_of(model) if self.blocks and names[b] not in self.blocks}
        layers = {
            names[name]: layer
            for name, layer in model.named_modules()
            if name and skipped.isdisjoint([name, *parents_of(name)])
        }
        with skipping(model, skipped), contextlib.ExitStack() as hooks:
            for layer in layers.values():
                # Given each row's last token as a view, torch reads the weight once for each row.
                if type(layer) is nn.Linear and is_untouched(layer):
                    hooks.enter_context(layer.register_forward_pre_hook(_make_contiguous))
            yield functools.partial(self._run, subject, layers, refused)

    def _run(
        self,
        subject: Subject,
        layers: dict[str, nn.Module],
        refused: dict[Shape, str],
        shape: Shape,
    ) -> Sketches | None:
        template, sketches = self._plan.template, Sketches()
        ask = functools.partial(template.ask, shape, self._plan.config)
        try:
            with sketching(layers, sketches):
                outputs = subject.probe(ask, template.resize(shape))
        except CheatError:
            raise
        except Exception as error:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # an illegal access is no refusal, and raises again
            refused[shape] = type(error).__name__
            return None
        if template.kind != "encoder":  # an offset means nothing in logits, and would hide an error
            outputs = [logits.float() - logits.float().mean(-1, keepdim=True) for logits in outputs]
        sketches[OUTPUT] = [sketch(output) for output in outputs]
        return _without_padding(sketches, template.mask(shape)) if shape.is_padded else sketches


def _make_contiguous(_layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.contiguous() for x in args)


def _blocks_of(model: nn.Module) -> list[str]:
    stacks = find_stacks(model).items()
    return [f"{name}.{index}" for name, stack in stacks for index in range(len(stack))]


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
