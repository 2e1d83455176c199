"""`evalkit.run` and `evalkit.apply`."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from evalkit.approval.approved import read_approved
from evalkit.config.library import Library
from evalkit.config.overrides import flatten_keys, parse_stack, parse_values
from evalkit.config.variants import expand_variants
from evalkit.errors import UsageError
from evalkit.job import SIDES, STOP_LOOPS, Origin
from evalkit.masking import hide
from evalkit.report.row import Row
from evalkit.sweep.checkpoints import resolve_model
from evalkit.sweep.planning import plan_jobs, refuse_keys_of_others
from evalkit.sweep.progress import Progress
from evalkit.sweep.runner import Sweep
from evalkit.usercode.targets import hold_function


def run(*, config_dir: str | None = None, config_name: str | None = None, **keys: Any) -> list[Row]:
    """Run a sweep with the keys of `evalkit run`, and return its rows.

    Text is read as on the command line, so commas sweep. Nested keys are dicts, as in
    `timing={"pairs": 8}`. A model object or a function as the variant runs in this process.
    """
    model = None if isinstance(keys.get("model"), str | os.PathLike | None) else keys.pop("model")
    for side in SIDES:
        if callable(keys.get(side)):
            keys |= {side: "custom", f"{side}.custom.kernel": keys[side]}
    flat = dict(flatten_keys(keys))
    in_process = model is not None or any(map(callable, flat.values()))
    with Progress() as progress, contextlib.ExitStack() as stack:
        sweeps = {key: _values(key, value, stack) for key, value in flat.items()}
        refuse_keys_of_others(sweeps, "run")
        executor, resolve = None, resolve_model
        if in_process:
            from evalkit.sweep.in_process import InProcess, checkpoint_of

            sweeps |= {} if model is None else {"model": [checkpoint_of(model)]}
            executor = InProcess(model, progress)
            resolve = executor.resolve  # type: ignore[assignment]
        plan = plan_jobs(Library(config_dir), sweeps, config_name, progress.warn, resolve)
        sweep = Sweep(plan.jobs, plan.out, "")
        if executor is None:
            sweep.run_by(plan.launcher, progress)
        elif plan.launcher:
            raise UsageError("a launcher cannot reach an object in this process: name its file")
        else:
            sweep.run(executor, progress)
    return sweep.rows()


def apply(
    model: Any,
    path: str | os.PathLike[str],
    *,
    config_dir: str | None = None,
    backend: str | None = None,
    stop_loops: bool | None = None,
    check_model: bool = True,
    secrets: Sequence[str | int] = (),
) -> Any:
    """Puts a variant into your own model, and returns it.

    `path` is an approval record, a variant's YAML file, or a variant's name.
    """
    from evalkit.guards.probes import Guarded
    from evalkit.runtimes.swapping import apply_variant, copy_sharing_weights, sign_weights
    from evalkit.swaps.backend import gpu_name
    from evalkit.swaps.loops import can_loop
    from evalkit.swaps.saving import forbid_saving
    from evalkit.swaps.swap import Context

    if backend not in (None, "auto", "torch", "triton"):
        raise UsageError(f"backend={backend} is unknown: choose auto, torch or triton")
    for secret in secrets:
        hide(secret)
    signature, name = sign_weights(model), Path(getattr(model, "name_or_path", "")).name

    def fits(origin: Origin) -> bool:
        return (
            bool({*origin.signature} & {*signature}) if origin.signature else origin.model == name
        )

    choices: dict[str, str] = {}
    if (path := os.fspath(path)).endswith(".json"):
        found = read_approved(Path(path))
        best = next((own for own in found if fits(own.origin)), found[0])
        variant, origins, guarded = best.variant, [best.origin], best.stop_loops
        backend = backend or best.backend
        for check in (own for own in found if own.device == gpu_name(model) and fits(own.origin)):
            choices |= check.choices
    else:
        (variant,) = expand_variants(Library(config_dir), [parse_stack(path)], {}, {})
        # Such a model's usual metrics are those that are judged under the guard.
        origins, guarded = [*variant.origins], can_loop(model) and model.config.is_encoder_decoder
    if variant.checkpoint:
        raise UsageError("a checkpoint is another model: load it with from_pretrained")
    if variant.runtime:
        raise UsageError(f"{variant.runtime.name} runs no torch model: load its file with it")
    for origin in (origin for origin in origins if check_model and not fits(origin)):
        raise UsageError(
            f"{path} was judged on {origin.model}, and this model has other weights: "
            "judge it on this one, or pass check_model=False"
        )
    if (guarded if stop_loops is None else stop_loops) and not variant.stops_loops:
        variant = replace(variant, steps=(*variant.steps, STOP_LOOPS))
    # First on a copy, so that a variant which does not fit leaves the model as it was.
    context = Context(backend or "auto", choices=choices, guard=Guarded)
    apply_variant(copy_sharing_weights(model), variant, context)
    changed = apply_variant(model.eval(), variant, context)[0]
    for own in (model, changed) if variant.steps else ():
        forbid_saving(own)
    return changed


def _values(key: str, value: Any, stack: contextlib.ExitStack) -> list[Any]:
    if isinstance(value, str):
        return parse_values(key, value)
    if isinstance(value, os.PathLike) and key not in SIDES:
        return [os.fspath(value)]
    if callable(value):
        return [stack.enter_context(hold_function(value))]
    return [parse_stack(value)] if key in SIDES else [value]
