"""Reads a loop's submissions from their result folders and records."""

from dataclasses import dataclass
from pathlib import Path

from evalkit.approval.outputs import RECORD
from evalkit.approval.record import read_record
from evalkit.gate.verdict import Verdict
from evalkit.job import Variant
from evalkit.store.identity import variant_content
from evalkit.store.results import ResultFolder

_UNFINISHED = "it is still running, or was stopped: submit the same kernel to finish it"


@dataclass(frozen=True)
class Submission:
    variant: str
    # It has neither a verdict nor a record until it is finished.
    verdict: Verdict | None
    reason: str
    record: str | None


def read_submissions(loop: Path) -> list[Submission]:
    """Return the submissions in order, with those made by the command that a try prints."""
    submissions = []
    for out, variant in _variants_by_out(loop, "submission-*", "*/verdict").items():
        if (path := out / RECORD).exists():
            record = read_record(path)[0]
            submissions.append(Submission(variant.label, record.verdict, record.reason, str(path)))
        else:
            submissions.append(Submission(variant.label, None, _UNFINISHED, None))
    return submissions


def find_unfinished(loop: Path, variant: Variant) -> Path | None:
    """Return the `out` of a stopped submission of this variant, which can be resumed there."""
    for out, submitted in _variants_by_out(loop, "submission-*").items():
        if variant_content(submitted) == variant_content(variant) and not (out / RECORD).exists():
            return out
    return None


def _variants_by_out(loop: Path, *patterns: str) -> dict[Path, Variant]:
    jobs = [path for pattern in patterns for path in loop.glob(f"{pattern}/*/job.json")]
    jobs.sort(key=lambda path: path.stat().st_mtime_ns)
    return {path.parents[1]: ResultFolder(path.parent).read_job()[2].variant for path in jobs}
