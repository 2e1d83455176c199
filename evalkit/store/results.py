"""A result folder: its job, its journal, its conclusion and its log."""

import re
import shutil
from dataclasses import asdict
from pathlib import Path

import filelock
import pydantic

from evalkit.errors import EvalkitError
from evalkit.files import read_json, write_json
from evalkit.job import Job
from evalkit.store.identity import result_id
from evalkit.store.journal import Journal

_JOB = pydantic.TypeAdapter(Job)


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

    def start(self, job: Job, command: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(
            self.path / "job.json",
            {"id": result_id(job), "command": command, "job": asdict(job)},
            1,
        )

    def working(self) -> filelock.BaseFileLock:
        """Held while it is measured: a cluster's worker may outlive the command that sent it."""
        return filelock.FileLock(self.path / ".working")

    def adopt_journal(self) -> None:
        """Starts from the measurements of a result that differs only in its criteria."""
        journals = list(self.path.parent.glob(f"{self.stem}-????/{self.journal.path.name}"))
        if journals and not self.journal.path.exists():
            shutil.copyfile(max(journals, key=lambda path: path.stat().st_size), self.journal.path)

    def read_job(self) -> tuple[str, str, Job]:
        """The result's id, the command that made it, and its job."""
        path = self.path / "job.json"
        stored = read_json(path)
        try:
            return stored["id"], stored["command"], _JOB.validate_python(stored["job"])
        except (KeyError, pydantic.ValidationError):
            raise EvalkitError(f"{path} is damaged: restore it, or remove its folder") from None
