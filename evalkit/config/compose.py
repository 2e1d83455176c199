"""Merges the defaults, the user's YAML and the command line into one set of values per job."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from evalkit.config.loader import ConfigLoader, built_in
from evalkit.config.overrides import Sweeps, flatten_keys, parse_stack, parse_values
from evalkit.config.variants import Entries, expand_variants, is_gguf_glob
from evalkit.data.sources import DEMO
from evalkit.errors import UsageError, suggest
from evalkit.gate.metrics import HARNESS
from evalkit.job import SIDES, Variant

# What a task's YAML says about itself. Its other keys are its options.
TASK_FACTS: dict[str, Any] = {
    "name": None,
    "source": None,
    "architectures": ["*"],
    "metrics": [],
    "metric": None,
    "budget": "auto",
    "model": None,
    "data": None,
    "batch_size": 8,
    "answer": "text",
    "columns": {},
    "file_columns": [],
}
# For a task that is one Python file: every other column reaches it under its own name.
_FILE_TASK = {
    "metric": "accuracy",
    "columns": {
        "reference": ["reference", "label", "target", "answer"],
        "id": ["id", "idx"],
        "group": ["group", "speaker", "doc"],
    },
}


@dataclass(frozen=True)
class SweepPoint:
    """Hold the config values from which one job of a sweep is built."""

    values: dict[str, Any]
    variant: Variant
    baseline: Variant
    # The keys that choose a launcher.
    hydra: dict[str, Any]


def compose_sweep(
    loader: ConfigLoader, sweeps: Sweeps, config_name: str | None
) -> list[SweepPoint]:
    written = loader.user_config(config_name)
    from_yaml = _sweeps_from_config(written)
    if sweeps.get("hydra/launcher") not in (None, from_yaml.get("hydra/launcher")):
        from_yaml = {key: from_yaml[key] for key in from_yaml if not key.startswith("hydra.")}
    given = from_yaml | sweeps
    names_no_data = "data" not in given and written.get("data", "${task.data}") == "${task.data}"
    is_asr = given.get("task", ["asr"]) == ["asr"]
    if names_no_data and is_asr and not loader.option("task", "asr").get("data"):
        demo = built_in("demo")
        given = _sweeps_from_config(demo) | given
        written = demo | {k: v for k, v in written.items() if not str(v).startswith("${task.")}
    if given.get("data", [written.get("data")]) == [DEMO]:
        written = {"groups": "fixed"} | written  # its three voices stand for no others
    launching = {key: given.pop(key) for key in list(given) if key.startswith(("hydra.", "hydra/"))}
    for key, values in launching.items():
        if len(values) > 1:
            raise UsageError(f"{key} cannot be swept: give one value, in quotes if it has commas")
    has_glob = any(is_gguf_glob(stack[-1]) for stack in given.get("variant", ()))
    baselines, variants = (_pop_variants(loader, side, written, given) for side in SIDES)
    if has_glob and len(baselines) == 1:  # the baseline may lie among the files
        variants = [v for v in variants if v.parts != baselines[0].parts] or variants
    return [
        SweepPoint(values, variant, baseline, {key: one[0] for key, one in launching.items()})
        for task in given.pop("task", ["asr"])
        for values in _expand_task_sweep(loader, str(task), written, given)
        for baseline in baselines
        for variant in variants
    ]


def _pop_variants(
    loader: ConfigLoader, side: str, written: dict[str, Any], given: Sweeps
) -> list[Variant]:
    """Remove that side's keys from `given`, and return the variants that they describe."""
    entries: Entries = written[side] if isinstance(written.get(side), dict) else {}
    keys = [key for key in given if key.startswith(f"{side}.")]
    options = {key.partition(".")[2]: given.pop(key) for key in keys}
    return expand_variants(loader, given.pop(side, [["none"]]), options, entries, side)


def _sweeps_from_config(written: dict[str, Any]) -> Sweeps:
    """Return what a config chooses by its defaults list, plain keys and `hydra.sweeper.params`."""
    hydra = written.pop("hydra", {})
    choices = hydra.get("runtime", {}).get("choices", {})
    sweeps: Sweeps = {}
    if task := written["task"] if isinstance(written.get("task"), str) else choices.get("task"):
        sweeps["task"] = [task]
    for side in SIDES:
        if isinstance(variant := written.get(side), str):
            sweeps[side] = parse_values(side, variant)
        elif variant:
            chosen = choices.get(side, "none")
            sweeps[side] = [parse_stack(list(variant) if chosen == "none" else chosen)]
    if choices.get("hydra/launcher", "basic") != "basic":
        sweeps["hydra/launcher"] = [choices["hydra/launcher"]]
        settings = flatten_keys(hydra["launcher"], "hydra.launcher.")
        sweeps |= {key: [value] for key, value in settings if not key.endswith("_target_")}
    for key, text in (hydra.get("sweeper", {}).get("params") or {}).items():
        sweeps[key.lstrip("+")] = parse_values(key.lstrip("+"), str(text))
    return sweeps


def _expand_task_sweep(
    loader: ConfigLoader, name: str, written: dict[str, Any], sweeps: Sweeps
) -> Iterator[dict[str, Any]]:
    task = TASK_FACTS | _task_values(loader, name)
    defaults = _defaults()
    if str(task["data"]).startswith(HARNESS):
        defaults["groups"] = "fixed"  # its subjects stand for no others
    base = OmegaConf.create(defaults | {"task": task})
    key_paths = _key_paths(defaults, task)
    settings = {key: value for key, value in written.items() if key not in ("task", *SIDES)}
    section = written.get("task")
    if isinstance(section, dict) and section.get("name", task["name"]) == task["name"]:
        settings["task"] = section
    for key, value in flatten_keys(
        settings, whole=lambda key, inner: key in key_paths or not inner
    ):
        OmegaConf.update(base, _resolve_key(key, key_paths), value, merge=False)
    paths = [_resolve_key(key, key_paths) for key in sweeps]
    for values in itertools.product(*sweeps.values()):
        config = base.copy()
        try:
            for path, value in zip(paths, values, strict=True):
                text = value.replace("${", r"\${") if isinstance(value, str) else value
                OmegaConf.update(config, path, text, merge=False)
            yield OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[misc]
        except OmegaConfBaseException as error:
            raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def takes_key(loader: ConfigLoader, task: str, key: str) -> bool:
    """Tell whether the key is common to all tasks, or an option of this one."""
    if re.split(r"[./]", key)[0] in ("task", "hydra", *SIDES) and not key.startswith("task."):
        return True
    key_paths = _key_paths(_defaults(), TASK_FACTS | _task_values(loader, task))
    try:
        return bool(_resolve_key(key, key_paths))
    except UsageError:
        return False


def _defaults() -> dict[str, Any]:
    return {key: value for key, value in built_in("config").items() if key != "defaults"}


def _task_values(loader: ConfigLoader, name: str) -> dict[str, Any]:
    if name.startswith(HARNESS):
        return loader.option("task", "lm_eval") | {"name": name, "data": name}
    if ":" in name:
        return {"name": name.rpartition(":")[2], "source": name} | _FILE_TASK
    values = loader.option("task", name)
    if "source" not in values:
        raise UsageError(
            f"task {name} has no source: give `source: file.py:name`, or start from "
            "another task with `defaults: [asr]`"
        )
    return {"name": name} | values


def _key_paths(defaults: dict[str, Any], task: dict[str, Any]) -> dict[str, str]:
    """Map each key that may be set to its full path. A task's options need no `task.` before."""
    leaves = flatten_keys(defaults | {"task": task}, whole=lambda _, inner: not inner)
    paths = {key: key for key, _ in leaves}
    return {path.removeprefix("task."): path for path in paths} | paths


def _resolve_key(key: str, key_paths: dict[str, str]) -> str:
    if key.startswith("model_args."):
        return key
    option = key.removeprefix("task.")
    if option.startswith("chat_options.") and "chat_options" in key_paths:
        return f"task.{option}"
    if key not in key_paths:
        plain = [name for name in key_paths if not name.startswith("task.")]
        nested = [name for name in plain if name.startswith(f"{key}.")]
        raise UsageError(
            f"{key} is not a key: {suggest(key, nested or [*plain, 'variant', 'task'])}"
        )
    return key_paths[key]
