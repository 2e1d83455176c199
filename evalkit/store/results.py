"""A result folder: its job, its journal, its conclusion and its log."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock
import pydantic

from evalkit.errors import EvalkitError
from evalkit.files import read_json, write_json, write_text
from evalkit.job import Job
from evalkit.migrations import find_files_newer_than, upgrade_job
from evalkit.store.identity import result_id
from evalkit.store.journal import Journal
from evalkit.usercode.dependencies import Dependencies

_JOB = pydantic.TypeAdapter(Job)


@dataclass(frozen=True)
class Share:
    """A share is the part of the error rate that a result's approval may spend."""

    part: float = 1.0
    # The sweep whose rows share the rate, and how many they are.
    sweep: str = ""
    rows: int = 1


class ResultFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = Journal(path / "journal.jsonl")
        self.result = path / "result.json"
        self.log = path / "log.txt"
        # Shared by the results that differ only in their criteria.
        self.stem = path.name.rpartition("-")[0]

    @classmethod
    def of(cls, job: Job, out: Path) -> "ResultFolder":
        name = re.sub(r"[^A-Za-z0-9_+]+", "-", job.variant.label)[:48].strip("-")
        return cls(out / f"{name}-{result_id(job)}")

    def start(self, job: Job, command: str, share: Share) -> None:
        """Make the folder and write its job.json, leaving any journal as it is."""
        self.path.mkdir(parents=True, exist_ok=True)
        content = {"id": result_id(job), "command": command, "share": asdict(share)}
        write_json(self.path / "job.json", content | {"job": asdict(job)}, 1)

    def read_share(self) -> Share:
        return Share(**read_json(self.path / "job.json").get("share", {}))

    def measuring_lock(self) -> filelock.BaseFileLock:
        """Return the lock held while measuring, as a cluster's worker may outlive its command."""
        return filelock.FileLock(self.path / ".working")

    def is_being_measured(self) -> bool:
        with contextlib.suppress(filelock.Timeout), self.measuring_lock().acquire(timeout=0):
            return False
        return True

    def adopt_journal(self) -> None:
        """Copy the longest journal that extends this one, from a result with other criteria."""
        with contextlib.suppress(filelock.Timeout), self.measuring_lock().acquire(timeout=0):
            current = self.journal.whole_lines()
            paths = self.path.parent.glob(f"{self.stem}-*/{self.journal.path.name}")
            others = (Journal(path).whole_lines() for path in paths)
            continuations = (lines for lines in others if lines.startswith(current))
            longest = max(continuations, key=len, default=current)
            if longest != current:
                write_text(self.journal.path, longest.decode())

    def find_edits(self) -> list[str]:
        """Return users' files that have changed since it was measured, if their code is here."""
        job = self.read_job()[2]
        if changed := [file for step in job.steps for file in step.changed_files()]:
            return changed
        targets = [*job.scoring_code, *job.baseline.user_code, *job.variant.user_code]
        files = [Path(t.rpartition(":")[0]) for t in targets if ".py:" in t]
        if not targets or (files and not any(file.exists() for file in files)):
            return []
        if read := self.journal.read().dependencies.files:
            return Dependencies(read).changed()
        return find_files_newer_than(self.journal.path, files)

    def read_job(self) -> tuple[str, str, Job]:
        """Return the result's id, the command that made it, and its job."""
        path = self.path / "job.json"
        stored = read_json(path)
        try:
            upgrade_job(stored["job"])
            return stored["id"], stored["command"], _JOB.validate_python(stored["job"])
        except (KeyError, TypeError, AttributeError, pydantic.ValidationError):
            raise EvalkitError(f"{path} is damaged: restore it, or remove its folder") from None


@contextlib.contextmanager
def locked(folders: Iterable[Path], out: Path) -> Iterator[None]:
    """Make these folders, and keep other commands out of them."""
    with contextlib.ExitStack() as stack:
        for path in folders:
            try:
                path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(path / ".lock", timeout=0))
            except filelock.Timeout:
                raise EvalkitError(
                    f"another command is working on {path}: wait for it, or choose another out"
                ) from None
            except OSError as error:
                raise EvalkitError(
                    f"out={out} cannot be written ({error.strerror}): choose another"
                ) from None
        yield
