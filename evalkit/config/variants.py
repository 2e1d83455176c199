"""Turns variant names and their options into ordered swaps, with labels that tell rows apart."""

import glob
import itertools
import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import YAML_SUFFIXES, Sweeps, is_gguf
from evalkit.config.variant_files import read_provenance, read_variant_file
from evalkit.errors import UsageError, suggest
from evalkit.job import Model, Step, Variant
from evalkit.masking import mask
from evalkit.traits import built_in_variants
from evalkit.usercode.targets import absolute_target, source_hash

Entries = dict[str, dict[str, Any]]
# What lies beside a model's files: a vision projector, an importance matrix, and later shards.
_NO_MODEL = re.compile(r"mmproj|^imatrix|\.imatrix\.gguf$|-(?!00001)\d{5}-of-\d{5}\.", re.I)


def expand_variants(
    loader: ConfigLoader,
    stacks: list[list[str]],
    options: Sweeps,
    written: Entries,
    side: str = "variant",
) -> list[Variant]:
    """Return a variant for each stack of names and each combination of its options' values.

    `options` are keys such as `drop_layers.layers`; each sweeps only the variants that have it.
    `written` holds the entries that the user's config sets.
    """
    variants = []
    reached: set[str] = set()
    stacks = [names for stack in stacks for names in _expand_globs(stack)]
    files = {name for names in stacks for name in names if is_gguf(name)}
    has_namesakes = len({Path(name).name for name in files}) < len(files)
    for names in stacks:
        parts = [(name, _load_entries(loader, name, written)) for name in names]
        targets = {key: _entries_targeted_by(key, parts) for key in options}
        swept = {key: options[key] for key in options if targets[key]}
        reached |= swept.keys()
        for values in itertools.product(*swept.values()):
            changes: dict[tuple[str, str], dict[str, Any]] = {}
            for key, value in zip(swept, values, strict=True):
                for target in targets[key]:
                    changes.setdefault(target, {})[key.rpartition(".")[2]] = value
            variant = _build_variant(loader, side, parts, changes, 2 if has_namesakes else 1)
            variants.append(_arrange(variant, side))
    if unreached := options.keys() - reached:
        key = min(unreached)
        chosen = sorted({name for names in stacks for name in names})
        raise UsageError(
            f"{side}.{key} sets an option of no {side} in this run ({', '.join(chosen)}): "
            f"write {side}=NAME {side}.NAME.OPTION=VALUE"
        )
    return variants


def _expand_globs(stack: list[str]) -> list[list[str]]:
    """Return a stack for each GGUF file that its last name matches, if that is a glob."""
    *others, pattern = stack
    if not is_gguf_glob(pattern):
        return [stack]
    matches = sorted(glob.glob(str(Path(pattern).expanduser()), recursive=True))  # noqa: PTH207
    if not (files := [name for name in matches if not _NO_MODEL.search(Path(name).name)]):
        raise UsageError(f"{pattern} matches no model's GGUF file: check it, and your folder")
    return [[*others, name] for name in files]


def is_gguf_glob(name: str) -> bool:
    return is_gguf(name) and bool({*"*?["} & {*name}) and not Path(name).expanduser().exists()


def _load_entries(loader: ConfigLoader, name: str, written: Entries) -> Entries:
    if is_gguf(name):
        if not Path(name).expanduser().is_file():
            raise UsageError(f"{name} is no file: give the path of a GGUF file, or a glob of them")
        return {"gguf": (written.get("gguf") or {}) | {"path": name}}
    inline = name in written and name not in loader.files("variant")
    if not inline and (name.endswith(".py") or ".py:" in name):
        raise UsageError(
            f"{name} is code, and no variant: write variant=custom "
            "variant.custom.kernel=FILE.py:NAME variant.custom.replaces=OP"
        )
    if name.endswith(YAML_SUFFIXES):
        entries, written = read_variant_file(Path(name)), {}  # it means the same everywhere
    else:
        entries = {name: {}} if inline else loader.option("variant", name)
    for key, entry in entries.items():
        if not isinstance(entry, dict | None) or not isinstance(written.get(key), dict | None):
            raise UsageError(
                f"variant {name}: `{key}` must hold a swap's options: "
                f"put them under a name, as in `{name}: {{swap: int8, include: [fc1]}}`"
            )
    return {key: (entry or {}) | (written.get(key) or {}) for key, entry in entries.items()}


def _entries_targeted_by(key: str, parts: list[tuple[str, Entries]]) -> list[tuple[str, str]]:
    owner = key.rpartition(".")[0]
    return [
        (name, entry)
        for name, entries in parts
        for entry in entries
        if owner in (entry, f"{name}.{entry}") or (owner == name and len(entries) == 1)
    ]


def _build_variant(
    loader: ConfigLoader,
    side: str,
    parts: list[tuple[str, Entries]],
    changes: dict[tuple[str, str], Any],
    shown_parts: int,
) -> Variant:
    """Build one variant. A GGUF file is labelled by the last `shown_parts` of its path."""
    steps, labels = [], []
    for name, entries in parts:
        shown = []
        for key, entry in entries.items():
            changed = changes.get((name, key), {})
            step = _build_step(loader, side, key, entry, changed)
            steps.append(replace(step, options=mask(step.options)))
            prefix = f"{key}." if len(entries) > 1 else ""
            shown += [
                _label_option(prefix + option, mask(value, option))
                for option, value in changed.items()
                if (value, entry.get(option)) != (None, None)
            ]
        name = Path(name).stem if name.endswith(YAML_SUFFIXES) else name
        name = "/".join(Path(name).parts[-shown_parts:]) if is_gguf(name) else name
        labels.append(f"{name}({', '.join(shown)})" if shown else name)
    provenances = (read_provenance(Path(name)) for name, _ in parts if name.endswith(YAML_SUFFIXES))
    return Variant("+".join(labels), tuple(steps), provenances=tuple(filter(None, provenances)))


def _arrange(variant: Variant, side: str) -> Variant:
    """Move a checkpoint or a runtime out of the variant's steps, and put the rest in order."""
    steps = variant.steps
    if steps and steps[0].traits.kind == "checkpoint":
        path, revision = (steps[0].options[key] for key in ("path", "revision"))
        if not path:
            raise UsageError(f"checkpoint needs {side}.{steps[0].name}.path=, a folder or a Hub id")
        # The job's own keys will say how it is loaded.
        checkpoint = Model(str(path), revision and str(revision), "auto", "auto", None)
        variant = replace(variant, checkpoint=checkpoint, steps=(steps := steps[1:]))
    for step in steps:
        if step.traits.kind == "checkpoint":
            raise UsageError(
                "checkpoint replaces the whole model: put it first, as in checkpoint+int8"
            )
        if step.traits.kind == "runtime":
            if len(steps) > 1:
                raise UsageError(
                    f"{step.name} runs no torch model, so it takes no swaps: give it alone"
                )
            return replace(variant, runtime=step, steps=())
    last = [step for step in steps if step.traits.goes_last]
    rest = [step for step in steps if not step.traits.goes_last]
    end = next((n for n, step in enumerate(rest) if step.traits.role == "compile"), len(rest))
    while end and rest[end - 1].traits.stops_loops:  # as it is when evalkit adds the guard
        end -= 1
    return replace(variant, steps=(*rest[:end], *last, *rest[end:]))


def _build_step(
    loader: ConfigLoader, side: str, name: str, entry: dict[str, Any], changed: dict[str, Any]
) -> Step:
    options = entry | changed
    swap = str(options.pop("swap", name))
    options.pop("declares", None)
    for option, value in options.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise UsageError(f"{side}.{name}.{option}={value} must be a finite number")
    built_in = {variant.name: target for target, variant in built_in_variants().items()}
    swap = built_in.get(swap, swap)
    folders = [folder for folder in (Path.cwd(), loader.user_folder) if folder]
    folders += [folder / "variant" for folder in folders[1:]]
    if swap not in built_in.values():
        if "." not in swap:
            raise UsageError(f"variant {name}: swap {swap} is unknown: {suggest(swap, built_in)}")
        _refuse_unknown(f"{side}.{name}", changed, entry)
        swap = absolute_target(swap, folders)
        paths = {k: v for k, v in options.items() if isinstance(v, str) and os.access(v, os.R_OK)}
        files = {key: text for key, text in paths.items() if Path(text).is_file()}
        return Step(name, swap, options, swap, source_hash(swap)).with_files(**files)
    defaults = built_in_variants()[swap].defaults
    _refuse_unknown(f"{side}.{name}", options, defaults)
    step = Step(name, swap, options := defaults | options)
    traits = step.traits
    for option in (option for option in traits.files if options[option]):
        given = Path(str(options[option])).expanduser()  # a link keeps its name, for its companions
        if not (file := given.parent.resolve() / given.name).exists():
            raise UsageError(f"{file} does not exist: keep it beside the variant that names it")
        step = step.with_files(**{option: str(file)})
    if traits.code is None:
        return step
    if not options[traits.code]:
        raise UsageError(f"{name} needs a kernel: write {side}.{name}.{traits.code}=file.py:name")
    code = absolute_target(str(options[traits.code]), folders, "ModelNew")
    options = step.options | {traits.code: code}
    return replace(step, options=options, user_code=code, user_code_hash=source_hash(code))


def _refuse_unknown(key: str, options: dict[str, Any], allowed: dict[str, Any]) -> None:
    if unknown := options.keys() - allowed.keys():
        option = min(unknown, key=str)
        raise UsageError(f"{key}.{option} is unknown: {suggest(str(option), allowed)}")


def _label_option(option: str, value: Any) -> str:
    if option == "kernel":
        return Path(str(value)).name
    if option == "path":
        return Path(str(value)).name if Path(str(value)).is_absolute() else str(value)
    if isinstance(value, list):
        value = f"[{','.join(map(str, value))}]"
    return f"{option}={value}"
