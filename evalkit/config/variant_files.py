"""A variant as a YAML file of its own, named by its path."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from evalkit.config.yaml_files import read_yaml
from evalkit.data.textfile import read_text
from evalkit.errors import UsageError
from evalkit.files import FORMAT_VERSION, check_version, read_json
from evalkit.job import Origin, Step
from evalkit.traits import Traits, built_in_variants

_ORIGIN = "found_on"
_SETTINGS = ("choices", "decoding", "keys", "machine", "files")


def read_variant_file(path: Path) -> dict[str, Any]:
    """A path in it starts from the file's folder, if it is found there."""
    path = path.expanduser()
    entries = read_yaml(path, "a variant")
    check_version(entries.pop("format_version", FORMAT_VERSION), path)
    entries.pop(_ORIGIN, None)
    traits = {own.name: own.traits for own in built_in_variants().values()}
    for name, entry in ((n, entry) for n, entry in entries.items() if isinstance(entry, dict)):
        own = traits.get(str(entry.get("swap", name)), Traits(code="kernel"))
        for key in ("swap", own.code):
            file, colon, function = str(entry.get(key)).rpartition(":")
            if function.endswith(".py"):
                file, function = function, ""
            if file.endswith(".py") and (path.parent / file).is_file():
                entry[key] = f"{(path.parent / file).resolve()}{colon}{function}"
        for key in ["path"] if own.kind == "checkpoint" else own.files:
            if entry.get(key) and (path.parent / str(entry[key])).exists():
                entry[key] = str(path.parent / str(entry[key]))
    return entries


def read_origin(path: Path) -> Origin | None:
    """If a search wrote the file."""
    path = path.expanduser()
    if found := read_yaml(path, "a variant").get(_ORIGIN):
        try:
            signature, searched = found["signature"].split(), found["searched"].split()
            settings = {name: dict(found.get(name, {})) for name in _SETTINGS}
            content = str(found.get("content", ""))
            return Origin(str(found["model"]), signature, searched, **settings, content=content)
        except (KeyError, TypeError, AttributeError, ValueError):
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
        own = built_in_variants().get(step.swap)
        swap, defaults = (own.name, own.defaults) if own else (step.swap, {})
        entry = {"swap": swap} | step.options
        for key, value in entry.items():
            if (value == step.user_code and ".py:" in str(value)) or (
                key in step.traits.files and value
            ):
                entry[key] = os.path.relpath(value, folder.resolve())
        name, number = step.name, 1
        while name in entries:
            name = f"{step.name}_{(number := number + 1)}"
        entries[name] = {
            k: v for k, v in entry.items() if v not in ([], None) or v != defaults.get(k, "")
        }
    if origin:
        texts = {"content": origin.content}
        texts |= {"signature": " ".join(origin.signature), "searched": " ".join(origin.searched)}
        entries[_ORIGIN] = (
            {"model": origin.model} | {n: getattr(origin, n) for n in _SETTINGS} | texts
        )
    return yaml.safe_dump(entries, sort_keys=False, default_flow_style=None, width=100)
