"""A variant as a YAML file of its own, named by its path."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from evalkit.config.library import built_in_swaps
from evalkit.config.yaml_files import read_yaml
from evalkit.data.textfile import read_text
from evalkit.errors import UsageError
from evalkit.files import FORMAT_VERSION, check_version, read_json
from evalkit.job import Origin, Step

_ORIGIN = "found_on"


def read_variant_file(path: Path) -> dict[str, Any]:
    """A path in it starts from the file's folder, if it is found there."""
    path = path.expanduser()
    entries = read_yaml(path, "a variant")
    check_version(entries.pop("format_version", FORMAT_VERSION), path)
    entries.pop(_ORIGIN, None)
    for entry in (entry for entry in entries.values() if isinstance(entry, dict)):
        for key in ("swap", "kernel"):
            file, colon, name = str(entry.get(key)).rpartition(":")
            if file.endswith(".py") and (path.parent / file).is_file():
                entry[key] = f"{(path.parent / file).resolve()}{colon}{name}"
        if entry.get("peaks") and (path.parent / str(entry["peaks"])).is_file():
            entry["peaks"] = str(path.parent / str(entry["peaks"]))
    return entries


def read_origin(path: Path) -> Origin | None:
    """If a search wrote the file."""
    path = path.expanduser()
    if found := read_yaml(path, "a variant").get(_ORIGIN):
        try:
            return Origin(
                str(found["model"]), found["signature"].split(), found["searched"].split()
            )
        except (KeyError, TypeError, AttributeError):
            raise UsageError(f"{path}: {_ORIGIN} is damaged: restore it") from None
    # In format 1, a comment names the result beside it.
    for result in re.findall(r"\A# Approved within .* result ([0-9a-f-]+)\.", read_text(path)):
        for job in path.parent.glob(f"*-{result}/job.json"):
            return Origin(Path(read_json(job)["job"]["model"]["name"]).name, [], [])
    return None


def render_variant_file(steps: Sequence[Step], folder: Path, origin: Origin | None = None) -> str:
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
    if origin:
        texts = {"signature": " ".join(origin.signature), "searched": " ".join(origin.searched)}
        entries[_ORIGIN] = {"model": origin.model} | texts
    return yaml.safe_dump(entries, sort_keys=False, default_flow_style=None, width=100)
