"""Turns config keys into checked jobs, and says where their results go."""

import re
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evalkit.config.compose import compose_sweep
from evalkit.config.jobs import build_job
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import Sweeps
from evalkit.config.suites import open_requested_suite
from evalkit.errors import UsageError
from evalkit.job import Job
from evalkit.masking import mask_word
from evalkit.planning.checkpoints import resolve_model
from evalkit.planning.launchers import Launcher, choose_launcher
from evalkit.planning.preflight import check_jobs

# Keys that only some commands read.
_OWNERS = {
    "search.goal": ["search"],
    "search.minutes": ["search"],
    "search": ["search", "try"],
    "try": ["try"],
    "explain": ["explain"],
    "policy": ["approve", "search", "try"],
    "attempts": ["approve", "try"],
    "hydra": ["run", "approve"],
}


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    # The first job's config values, for the keys that belong to no job.
    values: dict[str, Any]
    out: Path
    hydra: dict[str, Any]
    launcher: Launcher | None = None

    def command(self, name: str, words: list[str]) -> str:
        """Return the command line, which is stored so that a report can say how to resume."""
        out = [] if self.values["out"] else [f"out={self.out}"]
        return shlex.join(["evalkit", name, *map(mask_word, words), *out])

    def number(self, key: str, below: float = float("inf")) -> float:
        """Return the value of a `section.name` key, or raise unless 0 < value < `below`."""
        section, name = key.split(".")
        value = self.values[section][name]
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < below:
            limit = f" and below {below:g}" if below < 1e9 else ""
            raise UsageError(f"{key}={value} must be above 0{limit}")
        return value


def compose_plan(loader: ConfigLoader, sweeps: Sweeps, config_name: str | None = None) -> Plan:
    """Compose the jobs, without looking at their data and models."""
    if suite := open_requested_suite(loader, sweeps, config_name):
        plans = {name: compose_plan(loader, keys, config_name) for name, keys in suite.keys.items()}
        jobs = [suite.join(job, n, run) for n in plans for run, job in enumerate(plans[n].jobs)]
        return replace(plans[suite.suite.speed], jobs=jobs)
    choices = compose_sweep(loader, sweeps, config_name)
    jobs = [build_job(choice, loader) for choice in choices]
    if not jobs:
        raise UsageError("the sweep is empty: give each key at least one value")
    out = choices[0].values["out"] or time.strftime("runs/%Y-%m-%d_%H-%M-%S")
    return Plan(jobs, choices[0].values, Path(out).expanduser(), choices[0].hydra)


def check_plan(
    plan: Plan, loader: ConfigLoader, warn: Callable[[str], None], resolve: Any = resolve_model
) -> Plan:
    """Return the plan with its data and models found and hashed, and its launcher chosen."""
    launcher = choose_launcher(plan.hydra, loader)
    jobs = check_jobs(plan.jobs, warn, resolve)
    return replace(plan, jobs=launcher.fit(jobs) if launcher else jobs, launcher=launcher)


def plan_jobs(
    loader: ConfigLoader,
    sweeps: Sweeps,
    config_name: str | None = None,
    warn: Callable[[str], None] = lambda warning: None,
    resolve: Any = resolve_model,
) -> Plan:
    return check_plan(compose_plan(loader, sweeps, config_name), loader, warn, resolve)


def plan_trials(
    loader: ConfigLoader,
    sweeps: Sweeps,
    config_name: str | None,
    warn: Callable[[str], None] = lambda warning: None,
) -> Plan:
    """Plan jobs that give no verdict and use no launcher, for a suite only its timed check."""
    if suite := open_requested_suite(loader, sweeps, config_name):
        sweeps = suite.keys[suite.suite.speed]
    plan = compose_plan(loader, sweeps, config_name)
    return replace(plan, jobs=check_jobs(plan.jobs, warn))


def refuse_keys_of_others(sweeps: Sweeps, command: str) -> None:
    """Raise if a key belongs only to other commands."""
    for key in sweeps:
        owners = _OWNERS.get(key) or _OWNERS.get(re.split(r"[./]", key)[0], [command])
        if command not in owners:
            raise UsageError(f"{key} is a key of `evalkit {owners[0]}`: leave it out here")
