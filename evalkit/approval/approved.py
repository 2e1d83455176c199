"""What a record approves, for putting into a model."""

from dataclasses import dataclass
from pathlib import Path

from evalkit.approval.integrity import open_record
from evalkit.approval.project import Project
from evalkit.approval.staleness import Scope, composed_again, find_changes
from evalkit.approval.summary import Standing
from evalkit.errors import EvalkitError
from evalkit.gate.verdict import Verdict
from evalkit.job import Origin, Variant


@dataclass(frozen=True)
class Approved:
    variant: Variant
    origin: Origin
    backend: str
    stop_loops: bool
    device: str
    choices: dict[str, str]


def read_approved(path: Path) -> list[Approved]:
    """One for each check, those with `stop_loops` first. The code must be as it was judged."""
    record, project = open_record(path), Project.of(None, path)
    standing = Standing(record, find_changes(record, project, Scope(code_only=True)))
    if (status := standing.outcome[0]) != Verdict.APPROVED:
        why = [*standing.changes.stale, *standing.changes.unchecked, standing.outcome[1]][0]
        raise EvalkitError(f"{path} is {status} ({why}): approve the variant again")
    found = []
    for check in record.checks:
        with composed_again(check, project) as (job, *_):
            origin = Origin(Path(check.weights[0].name).name, check.signature, [])
            own = job.backend, check.stop_loops, check.device, check.choices
            found.append(Approved(job.variant, origin, *own))
    return sorted(found, key=lambda own: not own.stop_loops)
