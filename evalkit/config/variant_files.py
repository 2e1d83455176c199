"""Reads and writes a variant as a standalone YAML file, named by its path."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from evalkit.config.yaml_files import read_yaml
from evalkit.errors import UsageError
from evalkit.files import FORMAT_VERSION, check_version
from evalkit.job import Provenance, Step
from evalkit.migrations import read_older_winner
from evalkit.traits import Traits, built_in_variants

_FOUND_ON = "found_on"


def read_variant_file(path: Path) -> dict[str, Any]:
    """Return the file's entries. A path in it starts from the file's folder, if found there."""
    path = path.expanduser()
    entries = read_yaml(path, "a variant")
    check_version(entries.pop("format_version", FORMAT_VERSION), path)
    entries.pop(_FOUND_ON, None)
    traits_of = {variant.name: variant.traits for variant in built_in_variants().values()}
    for name, entry in ((n, entry) for n, entry in entries.items() if isinstance(entry, dict)):
        traits = traits_of.get(str(entry.get("swap", name)), Traits(code="kernel"))
        for key in ("swap", traits.code):
            file, colon, function = str(entry.get(key)).rpartition(":")
            if function.endswith(".py"):
                file, function = function, ""
            if file.endswith(".py") and (path.parent / file).is_file():
                entry[key] = f"{(path.parent / file).resolve()}{colon}{function}"
        for key in ["path"] if traits.kind == "checkpoint" else traits.files:
            if entry.get(key) and (path.parent / str(entry[key])).exists():
                entry[key] = str(path.parent / str(entry[key]))
    return entries


def read_provenance(path: Path) -> Provenance | None:
    """Return how a search found the variant in this file, or None if no search wrote it."""
    path = path.expanduser()
    entries = read_yaml(path, "a variant")
    if found_on := entries.pop(_FOUND_ON, None):
        try:
            if "record" not in found_on:
                return read_older_winner(path, found_on)
            record = path.with_name(found_on["record"])
            return Provenance("", [], found_on["searched"].split(), record=str(record))
        except (KeyError, TypeError, AttributeError, ValueError):
            raise UsageError(f"{path}: {_FOUND_ON} is damaged: restore it") from None
    return read_older_winner(path, None) if entries.get("format_version", 1) in (1, 2) else None


def render_variant_file(
    steps: Sequence[Step], folder: Path, record: str = "", searched: Sequence[str] = ()
) -> str:
    """Return YAML to save in `folder`, with a search winner's record and searched samples."""
    entries: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for step in steps:
        built_in = built_in_variants().get(step.swap)
        swap, defaults = (built_in.name, built_in.defaults) if built_in else (step.swap, {})
        entry = {"swap": swap} | step.options
        for key, value in entry.items():
            is_code = value == step.user_code and ".py:" in str(value)
            if is_code or (key in step.traits.files and value):
                entry[key] = os.path.relpath(value, folder.resolve())
        name, number = step.name, 1
        while name in entries:
            name = f"{step.name}_{(number := number + 1)}"
        entries[name] = {
            k: v for k, v in entry.items() if v not in ([], None) or v != defaults.get(k, "")
        }
    if record:
        entries[_FOUND_ON] = {"record": record, "searched": " ".join(searched)}
    return yaml.safe_dump(entries, sort_keys=False, default_flow_style=None, width=100)
