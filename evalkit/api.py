"""The Python entry points, `evalkit.run` and `evalkit.apply`."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import flatten_keys, parse_stack, parse_values
from evalkit.errors import UsageError
from evalkit.job import SIDES
from evalkit.masking import hide
from evalkit.planning.checkpoints import resolve_model
from evalkit.planning.plan import plan_jobs, refuse_keys_of_others
from evalkit.planning.schedule import schedule_jobs
from evalkit.results.row import Row
from evalkit.shipping.recipes import read_recipes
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
        sweeps = {key: _sweep_values(key, value, stack) for key, value in flat.items()}
        refuse_keys_of_others(sweeps, "run")
        executor, resolve = None, resolve_model
        if in_process:
            from evalkit.sweep.in_process import InProcess, checkpoint_of

            if model is not None:
                sweeps["model"] = [checkpoint_of(model)]
            executor = InProcess(model, progress)
            resolve = executor.resolve  # type: ignore[assignment]
        plan = plan_jobs(ConfigLoader(config_dir), sweeps, config_name, progress.warn, resolve)
        sweep = Sweep(schedule_jobs(plan.jobs, plan.out), "")
        if executor is None:
            sweep.run_with_launcher(plan.launcher, progress)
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
    policy: str | os.PathLike[str] | None = None,
    secrets: Sequence[str | int] = (),
) -> Any:
    """Put a variant into your own model, and return it.

    `path` is an approval record, a variant's YAML file, or a variant's name. A record must
    follow the project's policy, unless `policy` names another or is "none".
    """
    from evalkit.shipping.applying import OtherModelError, fit_recipe, install

    for secret in secrets:
        hide(secret)
    recipes = read_recipes(os.fspath(path), config_dir, os.fspath(policy) if policy else None)
    try:
        fitted = fit_recipe(model, recipes, backend, stop_loops, check_model)
    except OtherModelError as error:
        raise OtherModelError(f"{error}, or pass check_model=False") from None
    return install(model, fitted, check_model)


def _sweep_values(key: str, value: Any, stack: contextlib.ExitStack) -> list[Any]:
    if isinstance(value, str):
        return parse_values(key, value)
    if isinstance(value, os.PathLike) and key not in SIDES:
        return [os.fspath(value)]
    if callable(value):
        return [stack.enter_context(hold_function(value))]
    return [parse_stack(value)] if key in SIDES else [value]
