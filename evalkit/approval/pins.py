"""Pins what an approval rests on, as hashes and values that are the same in every checkout."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalkit.approval.project import OUTSIDE, Project, comparable
from evalkit.config.overrides import flatten_keys
from evalkit.data.corpora import KALDI_FILES
from evalkit.data.selection import list_files
from evalkit.data.sources import hash_listing, listing_files
from evalkit.data.tables import ARROW_SUFFIXES
from evalkit.files import FileMemo, digest, sha256_file
from evalkit.gate.metrics import EVALUATE
from evalkit.job import SIDES, Data, Job, Model, Variant
from evalkit.scoring.users import split_evaluate
from evalkit.store.identity import machine
from evalkit.store.model_files import hash_checkpoint
from evalkit.tags import CRITERION, FOUND, LOCAL, MACHINE, Tag, select_fields
from evalkit.usercode.dependencies import Dependencies, hash_file, installed_package
from evalkit.usercode.targets import target_files

INSTALLED = "<installed>/"


@dataclass(frozen=True)
class Weights:
    # A Hub id, or a folder relative to the project.
    name: str
    # The Hub's commit. None for a folder.
    commit: str | None
    files: dict[str, str]
    # The hashes of a folder's files, as Git LFS pointers give them.
    sha256: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Dataset:
    source: str
    fingerprint: str
    # The hash of the samples that were kept apart for calibration.
    calibration: str
    # The hash of the files that list its rows: a manifest may be there without its audio.
    listing: str | None
    # The hashes of its tables, and then of its clips, as Git LFS pointers give them.
    sha256: list[str] = field(default_factory=list)


def pin_config(job: Job, project: Project) -> dict[str, Any]:
    """Return the settings of a job as it was composed, before its data and model were looked at."""

    def is_setting(tag: Tag) -> bool:
        return not tag & (FOUND | CRITERION) and LOCAL | MACHINE not in tag

    settings = select_fields(job, is_setting)
    del settings["draw"]
    return project.pack(settings)


def comparable_settings(config: dict[str, Any], path: str = "") -> dict[str, Any]:
    """Return a config's values by dotted name, in a form that is the same in every checkout."""
    settings = {}
    for key, value in flatten_keys(config, path):
        if key in ("baseline.steps", "variant.steps"):
            settings[key] = [step["name"] for step in value]
            settings |= comparable_settings({str(n): s for n, s in enumerate(value)}, f"{key}.")
        else:
            settings[key] = comparable(value)
    return settings


def differing_names(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return sorted(name for name in first | second if first.get(name) != second.get(name))


def pin_kernel(variant: Variant, project: Project) -> dict[str, str]:
    """Return the hashes of a variant's files, and the versions of the packages that it declares."""
    files = {f for target in variant.user_code for f in target_files(target)}
    files |= {file.absolute() for step in variant.parts for file in step.files}
    packages = (name for step in variant.parts for name in step.traits.packages)
    installed = machine()["versions"]
    versions = {f"{INSTALLED}{name}": installed[name] for name in packages if name in installed}
    return _hash_files(files, project) | versions


def pin_other_code(job: Job, project: Project) -> dict[str, str]:
    """Return the hashes of the baseline's, the task's and the metric's code."""
    targets = [job.task.source] if job.task.user_code_hash else []
    if job.metric.startswith(EVALUATE):
        script = split_evaluate(job.metric)[0]
        if script.endswith(".py"):
            targets.append(f"{script}:all")
    elif job.metric_hash:
        targets.append(job.metric)
    files = {file for target in targets for file in target_files(target)}
    return _hash_files(files, project) | pin_kernel(job.baseline, project)


def pin_dependencies(read: Dependencies, job: Job, project: Project) -> Dependencies:
    """Give portable names to the files that were read, except those pinned as weights."""
    weights = {
        Path(model.folder, name)
        for model in job.models
        for name in hash_checkpoint(Path(model.folder), model.has_code, job.cache_dir)
    }
    homes, files = _outside_folders(job, project), {}
    for file, file_hash in read.files.items():
        path = Path(file)
        home = next((name for name, folder in homes.items() if path.is_relative_to(folder)), None)
        if package := installed_package(path):
            files[f"{INSTALLED}{path.relative_to(package.parent)}"] = file_hash
        elif home:
            files[f"{home}{path.relative_to(homes[home])}"] = file_hash
        elif path not in weights:
            files[project.relative(path)] = file_hash
    return Dependencies(files, read.variables)


def locate_dependency(name: str, job: Job, project: Project) -> Path:
    """Return where a file that `pin_dependencies` named is now, or else where it is missing."""
    if name.startswith(INSTALLED):
        places = [Path(folder, name.removeprefix(INSTALLED)) for folder in sys.path]
        return next(filter(Path.exists, places), project.locate(OUTSIDE + name))
    for home, folder in _outside_folders(job, project).items():
        if name.startswith(home):
            return folder / name.removeprefix(home)
    return project.locate(name)


def is_machine_specific(name: str) -> bool:
    """Tell whether it is an installed library or a built binary, which a clone need not have."""
    return name.startswith(INSTALLED) or bool(re.search(r"\.(so(\.\d+)*|dylib|o)$", name))


def _outside_folders(job: Job, project: Project) -> dict[str, Path]:
    """Return the folders of code outside the project, which may lie anywhere on another machine.

    The files beside such code move with it, so they are named by the code's role.
    """
    targets = {f"{side}.{s.name}": s.user_code for side in SIDES for s in getattr(job, side).steps}
    targets |= {"task" if code == job.task.source else "metric": code for code in job.scoring_code}
    files = {role: Path(target.rpartition(":")[0]) for role, target in targets.items() if target}
    return {
        f"<beside {role}>/": file.parent
        for role, file in files.items()
        if file.is_absolute()
        and not (file.is_relative_to(project.root) or project.root.is_relative_to(file.parent))
    }


def pin_weights(model: Model, cache_dir: str, project: Project) -> Weights:
    files = hash_checkpoint(Path(model.folder), model.has_code, cache_dir)
    if Path(model.name).expanduser().exists():
        sums = _sha256([Path(model.folder, name) for name in files], cache_dir)
        sha256 = dict(zip(files, sums, strict=True))
        return Weights(project.relative(model.name), None, files, sha256)
    return Weights(model.name, Path(model.folder).name, files)


def pin_data(job: Job, project: Project) -> Dataset:
    data, draw, listing = job.data, job.draw, hash_listing(job.data)
    name, sums = project.pack(data.source), [*sha256_data(data, job.cache_dir)]
    return Dataset(name, draw.fingerprint, draw.calibration_fingerprint, listing, sums)


def sha256_data(data: Data, cache_dir: str) -> Iterator[str]:
    """Yield a hash of the tables, then of the drawn files, which only a local table can name."""
    if not (source := Path(data.source)).exists():
        return
    tables = listing_files(data) or sorted(filter(_is_text_file, source.rglob("*")))
    kaldi = [t.with_name(name) for t in tables if t.name == "wav.scp" for name in KALDI_FILES]
    yield digest(_sha256([*tables, *filter(Path.is_file, kaldi)], cache_dir))
    is_embedded = tables and all(table.suffix in ARROW_SUFFIXES for table in tables)
    if data.file_parts and not is_embedded:
        yield digest(_sha256(list_files(data, cache_dir), cache_dir))


def _is_text_file(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".txt", ".md", ".lab")


def _sha256(paths: list[Path], cache_dir: str) -> list[str]:
    with FileMemo(cache_dir, f"sha256 {paths[:1]}") as memo:
        return [memo.get(path.resolve(), sha256_file) for path in paths]


def _hash_files(files: set[Path], project: Project) -> dict[str, str]:
    hashes: dict[str, str] = {}
    for path in sorted(files):
        package = installed_package(path)
        name = f"{INSTALLED}{path.relative_to(package.parent)}" if package else ""
        name = name or comparable(project.relative(path))
        hashes[name] = hashes.get(name, "") + hash_file(path)  # outside, names may repeat
    return hashes
