"""A variant as a YAML file of its own, named by its path."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from evalkit.config.library import explain_yaml
from evalkit.errors import UsageError
from evalkit.files import FORMAT_VERSION, check_version
from evalkit.job import Step, is_built_in

_MAX_BYTES = 1 << 20


def read_variant_file(path: Path) -> dict[str, Any]:
    """A kernel's path starts from the file's folder, if it is found there."""
    path = path.expanduser()
    if not path.is_file():
        raise UsageError(f"{path} does not exist: give a variant's name or its YAML file")
    if path.stat().st_size > _MAX_BYTES:
        raise UsageError(f"{path} is over 1 MiB, so it is no variant: give its YAML file")
    try:
        entries = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{path} cannot be used: {explain_yaml(error)}") from None
    if not isinstance(entries, dict) or not all(isinstance(key, str) for key in entries):
        raise UsageError(f"{path} must hold swaps by name, as in `head: {{swap: int8}}`")
    check_version(entries.pop("format_version", FORMAT_VERSION), path)
    for entry in (entry for entry in entries.values() if isinstance(entry, dict)):
        for key in ("swap", "kernel"):
            file, colon, name = str(entry.get(key)).rpartition(":")
            if file.endswith(".py") and (path.parent / file).is_file():
                entry[key] = f"{(path.parent / file).resolve()}{colon}{name}"
    return entries


def write_variant_file(path: Path, steps: Sequence[Step], comment: str) -> None:
    entries: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for step in steps:
        swap = step.swap.rpartition(":")[2] if is_built_in(step.swap) else step.swap
        entry = {"swap": _SHORT_NAMES.get(swap, swap)} | step.options
        for key, value in entry.items():
            if value == step.user_code and ".py:" in str(value):
                entry[key] = os.path.relpath(value, path.parent.resolve())
        name, number = step.name, 1
        while name in entries:
            name = f"{step.name}_{(number := number + 1)}"
        entries[name] = {key: value for key, value in entry.items() if value != []}
    text = yaml.safe_dump(entries, sort_keys=False, default_flow_style=None, width=100)
    path.write_text(f"# {comment}\n{text}", encoding="utf-8")


# Built-in swaps whose function has another name than their variant.
_SHORT_NAMES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "compile_stacks": "compile",
    "quantize": "torchao",
}
