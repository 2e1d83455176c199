"""Probes a side's shapes. `run`, `try` and `check --model` all come through here."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers

from evalkit.gate.shapes import ShapeReport
from evalkit.measure.batches import Batch, fullest, usual_batch
from evalkit.measure.memory import free_bytes
from evalkit.measure.runner import Runner
from evalkit.measure.side import Side
from evalkit.probe.blocks import branches_on_block
from evalkit.probe.climbing import Plan, Subject
from evalkit.probe.inputs import Shape, Template, capture_template
from evalkit.probe.ladder import LengthLimits, make_ladders, thin_out, usual_shape
from evalkit.probe.probing import ShapeProbe
from evalkit.swaps.functions import FunctionLayer
from evalkit.swaps.shapes import Limits, describe_limits
from evalkit.trials.layers import PlainLayers
from evalkit.usercode.targets import target_files

# The seconds for each ladder. Where no block can be skipped, built-in code gets a shorter one.
_SECONDS, _SHORT_SECONDS, _FILE_SECONDS = 20.0, 1.5, 3.0
# A ladder may also take this share of the time that the variant's samples took.
_RUN_SHARE = 0.25
_UNSEEN = "all others, as the probe cannot repeat this task's calls of the model"


def probe_shapes(
    side: Side,
    batches: list[Batch],
    load_plain: Callable[[], Any],
    *,
    is_interpreted: bool = False,
    run_seconds: float = 0.0,
) -> ShapeReport:
    """Compare a built side with the plain model, within its `tested_shapes` if it has any.

    `load_plain` may drop the side to make room. It is then built again when it is needed. Where
    the model's weights are not at hand, it gives the baseline's runner.
    """
    has_module = side.runner.runtime.module is not None
    is_whole = not has_module or any(coverage.skips_hooks for coverage in side.coverages)
    is_brief = is_interpreted or (is_whole and not side.variant.has_user_code)
    seconds = max(_SHORT_SECONDS if is_brief else _SECONDS, _RUN_SHARE * run_seconds)
    is_file = side.runner.runtime.always_decodes
    if (plan := _plan(side, batches, _FILE_SECONDS if is_file else seconds)) is None:
        return {"claim": "all", "covered": [], "not_covered": [_UNSEEN] if has_module else []}
    targets = (step.user_code for step in side.variant.steps if step.user_code)
    if any(branches_on_block(file.read_bytes()) for t in targets for file in target_files(t)):
        plan = replace(plan, keeps_last=True)
    if is_file:  # it holds no kernels, but may hold wrong settings for long texts
        plan = replace(plan, ladders=plan.ladders[:1])
    if is_brief:
        plan = replace(plan, ladders=[*map(thin_out, plan.ladders)])
    has_functions = has_module and any(
        isinstance(layer, FunctionLayer) for layer in side.runner.runtime.module.modules()
    )
    blank_runner = side.runner.on_model(None)

    def variant() -> Subject:
        if not side.is_built:
            side.build(None)
        return Subject(side.runner.probe, None if is_whole else side.runner.runtime.module)

    def plain() -> Subject | None:
        if isinstance(model := load_plain(), Runner):
            return Subject(model.probe, None) if model.runtime.has_logits else None
        # Another checkpoint's tokens or positions may lie outside this one's tables.
        if _table_sizes(model.config) != _table_sizes(plan.config):
            return None
        model = PlainLayers(model).copy if has_functions else model
        return Subject(blank_runner.on_model(model).probe, None if is_whole else model)

    changed = [{*coverage.counters, *coverage.inner} for coverage in side.coverages]
    steps = zip(side.variant.steps[::-1], changed[::-1], strict=False)
    by_users = [names for step, names in steps if step.user_code]
    suspects = set[str]().union(*by_users or changed)
    is_half = side.task.setting.dtype != torch.float32
    report = ShapeProbe(plan, variant, plain).run(by_users, suspects, is_half)
    if has_module and not (report["covered"] or report["not_covered"]):
        report["not_covered"] = [_UNSEEN]
    if limits := side.tested_shapes:
        report |= {"claim": "tested", "limits": limits, "covered": describe_limits(limits)}
    return report


def _plan(side: Side, batches: list[Batch], seconds: float) -> Plan | None:
    """Plan the shapes to probe. Return None if the task's inputs to the model cannot be seen."""
    task, runner = side.task, side.runner
    config = getattr(runner.runtime.module, "config", None)
    config = config or task.setting.load(transformers.AutoConfig)

    def template_of(batch: Batch) -> Template | None:
        return runner.probe(
            lambda *given: capture_template(task, config, *given), side.prepared(batch)
        )

    if (template := template_of(usual_batch(batches))) is None:
        return None
    decodes = task.decodes or side.causality.through_cache
    longest = max((s for batch in batches for s in batch.samples), key=lambda s: s.length)
    extremes = filter(None, map(template_of, (fullest(batches), Batch(-1, [longest]))))
    text_config, free = _text_config(config), free_bytes(task.setting.device)
    reach = LengthLimits.of(template, text_config, getattr(task, "tokenizer", None), free)
    ladders = make_ladders(template, reach, can_decode=runner.runtime.module is not None)
    required = [usual_shape(other, decodes) for other in extremes]
    if limits := side.tested_shapes:
        required, *ladders = (
            [*dict.fromkeys(_clamp(s, limits) for s in shapes)] for shapes in (required, *ladders)
        )
    return Plan(
        template, text_config, reach, usual_shape(template, decodes), required, ladders, seconds
    )


def _table_sizes(config: Any) -> list[int | None]:
    config = _text_config(config)
    return [getattr(config, name, None) for name in ("vocab_size", "max_position_embeddings")]


def _text_config(config: Any) -> Any:
    return getattr(config, "text_config", None) or config


def _clamp(shape: Shape, limits: Limits) -> Shape:
    """Return the nearest shape within the limits."""
    sizes = {
        name: min(max(size, limits[name][0]), limits[name][1])
        for name, size in (("rows", shape.rows), ("length", shape.length))
        if size and name in limits
    }
    rows, length = sizes["rows"], sizes.get("length", shape.length)
    shape = replace(shape, rows=rows, length=length, start=0, chunk=0)
    if shape.steps and not shape.written and "position" not in limits:
        return replace(shape, steps=0, is_padded=False)
    return shape
