"""Probes a side's shapes. `run`, `try` and `check --model` all come through here."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers

from evalkit.gate.shapes import ShapeReport
from evalkit.measure.layers import PlainLayers
from evalkit.measure.memory import free_bytes
from evalkit.measure.plan import Batch
from evalkit.measure.runner import Runner
from evalkit.measure.side import Side, fullest
from evalkit.probe.inputs import Shape, Template, listen
from evalkit.probe.ladder import Reach, make_ladders, thin_out, usual_shape
from evalkit.probe.probing import Plan, ShapeProbe, Subject
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.swaps.functions import FunctionLayer
from evalkit.swaps.shapes import Limits, describe_limits
from evalkit.swaps.swap import Coverage

# The seconds for each ladder. Where no block can be skipped, built-in code gets a shorter one.
_SECONDS, _SHORT_SECONDS = 20.0, 1.5
# A ladder may also take this share of the time that the variant's samples took.
_RUN_SHARE = 0.25


def probe_shapes(
    side: Side,
    batches: list[Batch],
    load_plain: Callable[[], Any],
    *,
    is_interpreted: bool = False,
    run_seconds: float = 0.0,
    limits: Limits | None = None,
) -> ShapeReport:
    """Compare a built side with the plain model, within `limits` if there are any.

    `load_plain` is called once the side has run, so it may drop the side to make room.
    """
    runner, coverages = side.runner, side.coverages
    is_whole = runner.runtime.module is None or any(c.skips_hooks for c in coverages)
    is_brief = is_interpreted or (is_whole and not side.variant.has_user_code)
    seconds = max(_SHORT_SECONDS if is_brief else _SECONDS, _RUN_SHARE * run_seconds)
    plan = _plan(side, batches, seconds, limits)
    if plan is None:
        return {"claim": "all", "covered": [], "not_covered": []}
    if is_brief:
        plan = replace(plan, ladders=[*map(thin_out, plan.ladders)])
    probe = ShapeProbe(plan)
    subject = Subject(runner.probe, None if is_whole else runner.runtime.module)
    took_any = probe.run_variant(subject, [_changed(coverage) for coverage in coverages])
    has_functions = _has_functions(runner)
    runner = replace(runner, runtime=TorchRuntime(None), guard=None)
    del subject
    # Another checkpoint's tokens or positions may lie outside this one's tables.
    if took_any and _limits_of((plain := load_plain()).config) == _limits_of(plan.config):
        plain = PlainLayers(plain).copy if has_functions else plain
        probe.run_plain(Subject(replace(runner, runtime=TorchRuntime(plain)).probe, plain))
    steps = zip(side.variant.steps[::-1], coverages[::-1], strict=False)
    suspects = [coverage for step, coverage in steps if step.user_code] or coverages
    report = probe.report(
        {name for coverage in suspects for name in _changed(coverage)},
        has_experts="expert" in repr(plan.config),
        is_half=side.task.setting.dtype != torch.float32,
    )
    if limits:
        report |= {"claim": "tested", "limits": limits, "covered": describe_limits(limits)}
    return report


def _plan(side: Side, batches: list[Batch], seconds: float, limits: Limits | None) -> Plan | None:
    """Return None for a task whose inputs to the model cannot be seen."""
    task, runner = side.task, side.runner
    config = getattr(runner.runtime.module, "config", None)
    config = config or task.setting.load(transformers.AutoConfig)

    def hear(batch: Batch) -> Template | None:
        return runner.probe(lambda *given: listen(task, config, *given), side.prepared(batch))

    by_size = sorted(batches, key=lambda batch: sum(max(s.length, 1) for s in batch.samples))
    if (template := hear(by_size[len(by_size) // 2])) is None:
        return None
    decodes = task.decodes or side.through_cache
    longest = max((s for batch in batches for s in batch.samples), key=lambda s: s.length)
    extremes = filter(None, map(hear, (fullest(batches), Batch(-1, [longest]))))
    text_config, free = _text_config(config), free_bytes(task.setting.device)
    reach = Reach.of(template, text_config, getattr(task, "tokenizer", None), free)
    ladders = make_ladders(template, reach, can_decode=runner.runtime.module is not None)
    if limits:
        ladders = [[*dict.fromkeys(_clamp(s, limits) for s in ladder)] for ladder in ladders]
    required = [usual_shape(other, decodes) for other in extremes]
    return Plan(
        template, text_config, reach, usual_shape(template, decodes), required, ladders, seconds
    )


def _limits_of(config: Any) -> list[int | None]:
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
    shape = replace(shape, start=0, rows=sizes["rows"], length=sizes.get("length", shape.length))
    if shape.steps and not shape.written and "position" not in limits:
        return replace(shape, steps=0, is_padded=False)
    return shape


def _changed(coverage: Coverage) -> set[str]:
    return {*coverage.tallies, *coverage.inner}


def _has_functions(runner: Runner) -> bool:
    module = runner.runtime.module
    return module is not None and any(isinstance(m, FunctionLayer) for m in module.modules())
