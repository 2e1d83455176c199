"""A variant as a YAML file of its own, named by its path."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from evalkit.config.library import built_in_swaps
from evalkit.config.yaml_files import read_yaml
from evalkit.files import FORMAT_VERSION, check_version
from evalkit.job import Step


def read_variant_file(path: Path) -> dict[str, Any]:
    """A path in it starts from the file's folder, if it is found there."""
    path = path.expanduser()
    entries = read_yaml(path, "a variant")
    check_version(entries.pop("format_version", FORMAT_VERSION), path)
    for entry in (entry for entry in entries.values() if isinstance(entry, dict)):
        for key in ("swap", "kernel"):
            file, colon, name = str(entry.get(key)).rpartition(":")
            if file.endswith(".py") and (path.parent / file).is_file():
                entry[key] = f"{(path.parent / file).resolve()}{colon}{name}"
        if entry.get("peaks") and (path.parent / str(entry["peaks"])).is_file():
            entry["peaks"] = str(path.parent / str(entry["peaks"]))
    return entries


def render_variant_file(steps: Sequence[Step], folder: Path) -> str:
    """For a file in that folder."""
    entries: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for step in steps:
        swap, defaults = built_in_swaps().get(step.swap, (step.swap, {}))
        entry = {"swap": swap} | step.options
        for key, value in entry.items():
            if (value == step.user_code and ".py:" in str(value)) or (key == "peaks" and value):
                entry[key] = os.path.relpath(value, folder.resolve())
        name, number = step.name, 1
        while name in entries:
            name = f"{step.name}_{(number := number + 1)}"
        entries[name] = {
            k: v for k, v in entry.items() if v not in ([], None) or v != defaults.get(k, "")
        }
    return yaml.safe_dump(entries, sort_keys=False, default_flow_style=None, width=100)
