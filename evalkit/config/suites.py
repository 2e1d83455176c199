"""Reads a suite: named checks that one variant must all pass, each as the keys of a run."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evalkit.config.compose import takes_key
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import (
    YAML_SUFFIXES,
    Sweeps,
    flatten_keys,
    is_gguf,
    is_text_key,
    parse_stack,
    parse_values,
)
from evalkit.config.yaml_files import read_yaml
from evalkit.errors import UsageError, suggest
from evalkit.files import digest
from evalkit.gate.budget import unit_of, usual_budget
from evalkit.gate.decision import Suite
from evalkit.gate.metrics import HARNESS, METRICS, find_metric
from evalkit.job import SIDES, Job

_EXAMPLE = "as in `checks: {speech: {task: asr, model: M, data: D, budget: 1pp}}`"
_UNTIMED: Sweeps = {"timing.enabled": [False], "min_speedup": [0], "max_memory": [None]}


@dataclass(frozen=True)
class SuiteChecks:
    # Its `check` is empty until `join` sets it.
    suite: Suite
    keys: dict[str, Sweeps]
    # A hash of the file's values and not of its text, so that a comment may change.
    digest: str

    def join(self, job: Job, check: str, run: int = 0) -> Job:
        """Return the job as that check of the suite. `run` tells apart a command's variants."""
        suite = replace(self.suite, check=check, run=str(run))
        return replace(job, criteria=replace(job.criteria, suite=suite))


def open_requested_suite(
    loader: ConfigLoader, given: Sweeps, config_name: str | None
) -> SuiteChecks | None:
    """Open the suite named by `suite=` or by the user's config, or return None if none is."""
    written = loader.user_config(config_name).get("suite")
    if not (name := given.get("suite", [written])[0]):
        return None
    return open_suite(str(name), loader, {k: v for k, v in given.items() if k != "suite"})


def open_suite(name: str, loader: ConfigLoader, given: Sweeps) -> SuiteChecks:
    """Read a suite. A `given` key goes to all checks that take it, or as checks.NAME.KEY to one."""
    path = find_suite(name, loader)
    shared, checks = read_checks(path, "a suite")
    common = {"early_stop": ["both"]} | read_keys(shared, path)
    settings = common | given
    speed = str(settings.get("speed", [*checks])[0])
    recovery = _parse_recovery_percent(settings.get("recovery", [None])[0])
    if speed not in checks:
        raise UsageError(f"speed={speed} is none of the suite's checks: {suggest(speed, checks)}")
    common, given = (
        {k: keys[k] for k in keys if k not in ("speed", "recovery")} for keys in (common, given)
    )
    _refuse_keys_that_fit_no_suite(given, [*checks])
    keys, reached = {}, set[str]()
    for check, written in checks.items():
        from_file, prefix = read_keys(written, path), f"checks.{check}."
        selected = {key.removeprefix(prefix): given[key] for key in given if key.startswith(prefix)}
        specific = from_file | selected
        if not (task := (common | specific).get("task")):
            raise UsageError(f"{path}: check {check} has no task: give one, {_EXAMPLE}")
        taken = [key for key in common | given if takes_key(loader, str(task[0]), key)]
        keys[check] = {key: common[key] for key in common if key in taken} | from_file
        keys[check] |= {key: given[key] for key in given if key in taken} | selected
        if "budget" in given and unit_of(given["budget"][0]) != _budget_unit(
            loader, common | specific
        ):
            keys[check]["budget"] = (common | specific).get("budget", ["auto"])
            taken.remove("budget")
        if any(len(values) > 1 or key.startswith("variant") for key, values in specific.items()):
            raise UsageError(f"check {check} names a variant or a sweep: give those for all checks")
        for key, untimed in _UNTIMED.items():
            if check != speed and specific.get(key, untimed) != untimed:
                raise UsageError(
                    f"check {check} sets {key}, but only {speed} is timed: write speed={check}"
                )
        keys[check] |= {"suite": [None]} | ({} if check == speed else _UNTIMED)
        reached.update(taken)
    reached |= {"budget"} - given.keys()
    for key in sorted((common | given).keys() - reached):
        if not key.startswith("checks."):
            raise UsageError(f"no check of the suite takes {key}={settings[key][0]}: leave it out")
    # The distance from the baseline is the cheapest to measure, and tells most.
    order = sorted(keys, key=lambda check: not _task_offers_kl(loader, keys[check]))
    suite = Suite(Path(name).stem, tuple(order), "", speed, recovery)
    return SuiteChecks(
        suite, {check: keys[check] for check in order}, digest("suite", shared, checks)
    )


def find_suite(name: str, loader: ConfigLoader) -> Path:
    if name.lower().endswith(YAML_SUFFIXES):
        return Path(name).expanduser()
    if name not in (files := loader.files("suite")):
        raise UsageError(f"suite={name} is unknown: {suggest(name, files)}")
    return files[name]


def read_checks(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return the keys that all checks of a suite or a policy share, and those of each check."""
    shared = read_yaml(path, kind, blanks=False)
    checks = shared.pop("checks", None)
    if checks is None and "suite" in shared and kind == "a policy":
        return shared, {}
    is_table = isinstance(checks, dict) and all(isinstance(c, dict) for c in checks.values())
    if not checks or not is_table:
        raise UsageError(f"{path} must list its checks, {_EXAMPLE}")
    return shared, {str(name): check for name, check in checks.items()}


def read_keys(values: dict[str, Any], path: Path) -> Sweeps:
    """Parse a file's values as keys. A path starts from the file's folder, if found there."""
    return {key: _read_value(key, value, path.parent) for key, value in flatten_keys(values)}


def _read_value(key: str, value: Any, folder: Path) -> list[Any]:
    if not isinstance(value, str):
        return [parse_stack(value) if key in SIDES else value]
    file = value.rpartition(":")[0] if ".py:" in value else value
    name = key.rpartition(".")[2] if key.startswith("checks.") else key
    is_path = name in ("data", "model", "include_path", "schema")
    is_path |= key.startswith("baseline.") and is_text_key(key)
    is_path |= key == "baseline" and is_gguf(value)
    is_yaml = key in ("baseline", "suite") and value.endswith(YAML_SUFFIXES)
    is_code = name in ("task", "metric") and file != value
    if (is_path or is_yaml or is_code) and (folder / file).exists():
        path = os.path.normpath(folder.absolute() / value)
        return [[path] if key == "baseline" else path]
    return parse_values(key, value)


def _refuse_keys_that_fit_no_suite(given: Sweeps, checks: list[str]) -> None:
    for key, values in given.items():
        if key in ("task", "data", "metric"):
            raise UsageError(f"each check has its own {key}: write checks.{checks[0]}.{key}=")
        if key.startswith("checks.") and not any(key.startswith(f"checks.{c}.") for c in checks):
            raise UsageError(f"{key} names no check: {suggest(key.split('.')[1], checks)}")
        if len(values) > 1 and key.partition(".")[0] not in (*SIDES, "model"):
            raise UsageError(f"a suite sweeps variants and models only: give {key} one value")


def _parse_recovery_percent(value: Any) -> float | None:
    if value is None:
        return None
    if not (match := re.fullmatch(r"([1-9]\d(\.\d+)?) ?%", str(value))):
        raise UsageError(f"recovery={value} must be a share of the baseline's scores, such as 99%")
    return float(match[1])


def _budget_unit(loader: ConfigLoader, keys: Sweeps) -> str:
    if (budget := keys.get("budget", ["auto"])[0]) != "auto":
        return unit_of(budget)
    task, metric = str(keys["task"][0]), keys.get("metric", [None])[0]
    if metric is None and ":" not in task:
        metric = loader.option("task", task).get("metric")
    return unit_of(usual_budget(METRICS.get(metric) or find_metric(f"{HARNESS}{metric}")))


def _task_offers_kl(loader: ConfigLoader, keys: Sweeps) -> bool:
    task = str(keys["task"][0])
    return ":" not in task and "kl" in loader.option("task", task).get("metrics", [])
