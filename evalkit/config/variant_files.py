"""A variant as a YAML file of its own, named by its path."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from evalkit.config.yaml_files import read_yaml
from evalkit.data.textfile import read_text
from evalkit.errors import UsageError
from evalkit.files import FORMAT_VERSION, check_version, read_json
from evalkit.job import Origin, Step, upgrade_decoding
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
    """Return what a winner says of its search, or None for any other variant."""
    path = path.expanduser()
    entries = read_yaml(path, "a variant")
    if found := entries.pop(_ORIGIN, None):
        try:
            if "record" not in found:
                return _read_format_2(found, _read_confirming_job(path))
            record = path.with_name(found["record"])
            return Origin("", [], found["searched"].split(), record=str(record))
        except (KeyError, TypeError, AttributeError, ValueError):
            raise UsageError(f"{path}: {_ORIGIN} is damaged: restore it") from None
    if entries.get("format_version", 1) in (1, 2) and (job := _read_confirming_job(path)):
        return Origin(Path(job["model"]["name"]).name, [], [])
    return None


def _read_format_2(found: dict[str, Any], job: dict[str, Any] | None) -> Origin:
    settings: dict[str, Any] = {name: dict(found.get(name, {})) for name in _SETTINGS}
    options = job["task"]["options"] if job else {}
    settings["decoding"] = upgrade_decoding(settings["decoding"], options)
    signature, searched = found["signature"].split(), found["searched"].split()
    origin = Origin(str(found["model"]), signature, searched, content=str(found.get("content", "")))
    return replace(origin, **settings)


def _read_confirming_job(path: Path) -> dict[str, Any] | None:
    """A winner's first comment names its result, which may lie beside it."""
    for result in re.findall(r"\A# Approved within .* result ([0-9a-f-]+)\.", read_text(path)):
        for job in path.parent.glob(f"*-{result}/job.json"):
            return dict(read_json(job)["job"])
    return None


def render_variant_file(
    steps: Sequence[Step], folder: Path, record: str = "", searched: Sequence[str] = ()
) -> str:
    """Return the text of a file in that folder. A winner names its record and what was searched."""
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
    if record:
        entries[_ORIGIN] = {"record": record, "searched": " ".join(searched)}
    return yaml.safe_dump(entries, sort_keys=False, default_flow_style=None, width=100)
