"""`evalkit.run`, and the sweep behind both it and the command."""

import contextlib
import os
import shlex
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from evalkit.config.compose import compose_sweep
from evalkit.config.jobs import build_job
from evalkit.config.library import Library
from evalkit.config.overrides import SIDES, Sweeps, parse_stack, parse_values
from evalkit.errors import UsageError
from evalkit.job import Job
from evalkit.report.row import Row
from evalkit.sweep.checkpoints import resolve_model
from evalkit.sweep.preflight import check_jobs
from evalkit.sweep.progress import Progress
from evalkit.sweep.runner import Sweep, start_workers
from evalkit.usercode import hold_function


def run(*, config_dir: str | None = None, config_name: str | None = None, **keys: Any) -> list[Row]:
    """Run a sweep with the keys of `evalkit run`, and return its rows.

    Text is read as on the command line, so commas sweep. Nested keys are dicts, as in
    `timing={"pairs": 8}`. A model object or a function as the variant runs in this process.
    """
    model = None if isinstance(keys.get("model"), str | os.PathLike | None) else keys.pop("model")
    for side in SIDES:
        if callable(keys.get(side)):
            keys |= {side: "custom", f"{side}.custom.kernel": keys[side]}
    flat = dict(_flatten(keys))
    in_process = model is not None or any(map(callable, flat.values()))
    with Progress() as progress, contextlib.ExitStack() as stack:
        sweeps = {key: _values(key, value, stack) for key, value in flat.items()}
        executor: Any
        if in_process:
            from evalkit.sweep.in_process import InProcess, checkpoint_of

            sweeps |= {} if model is None else {"model": [checkpoint_of(model)]}
            executor = InProcess(model, progress)
        else:
            executor = stack.enter_context(start_workers(progress))
        resolve = executor.resolve if in_process else resolve_model
        sweep = plan_sweep(sweeps, config_dir, config_name, None, progress, resolve)
        sweep.run(executor, progress)
    return sweep.rows()


def plan_sweep(
    sweeps: Sweeps,
    config_dir: str | None,
    config_name: str | None,
    words: list[str] | None,
    progress: Progress,
    resolve: Any = resolve_model,
) -> Sweep:
    """`words` are the command's arguments, stored so that a report can say how to resume."""
    jobs, out = plan_jobs(Library(config_dir), sweeps, config_name, progress.warn, resolve)
    if out is None:
        out = time.strftime("runs/%Y-%m-%d_%H-%M-%S")
        words = words if words is None else [*words, f"out={out}"]
    command = "" if words is None else shlex.join(["evalkit", "run", *words])
    return Sweep(jobs, Path(out).expanduser(), command)


def plan_jobs(
    library: Library,
    sweeps: Sweeps,
    config_name: str | None,
    warn: Callable[[str], None],
    resolve: Any = resolve_model,
) -> tuple[list[Job], str | None]:
    """The checked jobs, and their `out`."""
    choices = compose_sweep(library, sweeps, config_name)
    jobs = [build_job(choice, library) for choice in choices]
    if not jobs:
        raise UsageError("the sweep is empty: give each key at least one value")
    return check_jobs(jobs, warn, resolve), choices[0].values["out"]


def _flatten(keys: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in keys.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{path}{key}.")
        else:
            yield f"{path}{key}", value


def _values(key: str, value: Any, stack: contextlib.ExitStack) -> list[Any]:
    if isinstance(value, str):
        return parse_values(key, value)
    if isinstance(value, os.PathLike) and key not in SIDES:
        return [os.fspath(value)]
    if callable(value):
        return [stack.enter_context(hold_function(value))]
    return [parse_stack(value)] if key in SIDES else [value]
