"""The one check of a record, which `verify`, `merge`, `apply` and `export` all make."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from evalkit.approval.combining import merge
from evalkit.approval.integrity import open_record
from evalkit.approval.outputs import RECORD
from evalkit.approval.project import Project
from evalkit.approval.record import Approval, Check
from evalkit.approval.result import VerifyResult
from evalkit.approval.staleness import Scope, find_changes
from evalkit.config.overrides import YAML_SUFFIXES
from evalkit.config.variant_files import read_provenance
from evalkit.errors import EvalkitError


def check_records(paths: Sequence[Path], project: Project, scope: Scope) -> VerifyResult:
    """Tell whether the records hold together for the project as it is now.

    Each path is a record, the folder that holds one, or a search's winner.
    """
    records = [_open_path(path, project) for path in paths]
    record = merge(records) if len(records) > 1 else records[0]
    return VerifyResult(record, find_changes(record, project, scope), scope.devices)


def find_record(path: Path) -> Path:
    """Return the file of the record that a path stands for."""
    if path.suffix.lower() not in YAML_SUFFIXES:
        return path / RECORD if path.is_dir() else path
    if not (provenance := read_provenance(path)) or not provenance.record:
        raise EvalkitError(f"{path} names no record: approve variant={path}")
    if not (record := Path(provenance.record)).is_file():
        raise EvalkitError(
            f"{path} was approved in {record.name}, which is not beside it: "
            f"copy that too, or approve variant={path}"
        )
    return record


def _open_path(path: Path, project: Project) -> Approval:
    """Open the path's record. For a winner's file, point its checks at that very file."""
    record = open_record(find_record(path))
    if path.suffix.lower() not in YAML_SUFFIXES:
        return record
    # The record must fit this very file, which may have moved with its calibration.
    for name in record.checks[0].kernel:
        if name.endswith(".safetensors"):
            project.moved[path.parent.resolve() / Path(name).name] = name
    return replace(record, checks=[with_variant(c, path, project) for c in record.checks])


def with_variant(check: Check, file: Path | None, project: Project) -> Check:
    """Return the check as if it had been asked of the variant in that file, or of none."""
    keys = {key: value for key, value in check.asked.keys.items() if not key.startswith("variant.")}
    keys["variant"] = [project.pack(str(file.absolute()), typed=True) if file else "none"]
    return replace(check, asked=replace(check.asked, keys=keys))
