"""Puts a record and its summaries in place, and keeps what was there before."""

import contextlib
from pathlib import Path

from evalkit.approval.record import Approval, read_record, write_record
from evalkit.errors import EvalkitError, UsageError
from evalkit.files import digest_file
from evalkit.gate.verdict import Verdict
from evalkit.store.reports import (
    is_own_report,
    is_unchanged_report,
    refuse_to_replace,
    write_report,
)

RECORD = "approval.json"
SUMMARIES = ("summary.md", "junit.xml")


def withdraw_approval(out: Path) -> None:
    """Set an earlier record and its summaries aside, so a failed command leaves CI no old pass."""
    refusals = []
    for name in (RECORD, *SUMMARIES):
        try:
            _set_aside(out.expanduser() / name, is_record=name == RECORD, key="out")
        except UsageError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]


def write_approval(out: Path, record: Approval, summaries: dict[str, str]) -> None:
    withdraw_approval(out)  # the run was long enough for another file to appear
    write_record(out / RECORD, record, _backup_path(out / RECORD))
    for name, text in summaries.items():
        write_report(out / name, text + "\n", _backup_path(out / name))


def write_winners_record(path: Path, record: Approval) -> None:
    _set_aside(path, is_record=True, key="out")
    write_record(path, record, _backup_path(path))


def write_merged(path: Path, record: Approval, inputs: list[Path]) -> None:
    """Write a merged record, but never over one of its inputs or over a recorded failure."""
    if path.exists() and any(map(path.samefile, inputs)):
        raise UsageError(f"{path} is one of the records to merge: choose another --output")
    earlier = _read_if_record(path)
    if earlier and earlier.verdict in (Verdict.REJECTED, Verdict.ERROR):
        raise UsageError(f"{path} records a failure: merge it too, or choose another --output")
    _set_aside(path := path.resolve(), is_record=True, key="--output")
    write_record(path, record, _backup_path(path))


def _set_aside(path: Path, is_record: bool, key: str) -> None:
    """Rename evalkit's own file to NAME.previous. A refusal tells the user to change `key`."""
    if not path.exists():
        return
    for file in filter(Path.exists, (path, _backup_path(path))):
        is_evalkits = file.is_file() and (
            _read_if_record(file) if is_record else is_own_report(file)
        )
        refuse_to_replace(file, bool(is_evalkits), key)
    older = _backup_path(path)
    if not is_record and older.exists() and not is_unchanged_report(older):  # it may hold notes
        older.replace(f"{older}-{digest_file(older)[:8]}")
    path.replace(older)


def _read_if_record(path: Path) -> Approval | None:
    with contextlib.suppress(EvalkitError):
        return read_record(path)[0]
    return None


def _backup_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.previous")
