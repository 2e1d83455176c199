"""Says whether a record holds now, and what its reader must be told."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from evalkit.approval.combining import combine, find_missing
from evalkit.approval.record import Approval, Check
from evalkit.approval.staleness import Changes
from evalkit.gate.shapes import describe_coverage
from evalkit.gate.verdict import EXIT_CODES, Verdict
from evalkit.text import count_of

STALE, STALE_EXIT_CODE = "STALE", 5


@dataclass(frozen=True)
class VerifyResult:
    record: Approval
    changes: Changes = field(default_factory=Changes)
    # Kinds of device that must have passed, beside the policy's.
    devices: Sequence[str] = ()
    # Why checks failed, by their names. The record does not hold that.
    causes: dict[str, str] = field(default_factory=dict)

    @property
    def outcome(self) -> tuple[str, str]:
        """Return a verdict or STALE, and the reason."""
        if self.changes.stale:
            return STALE, f"it was {self.record.verdict}, but no longer holds: approve again"
        verdict, reason = combine(self.record.checks, self.record.policy, self.devices)
        if verdict is not Verdict.APPROVED or not (kinds := self.changes.blocking):
            return verdict, reason
        remedy = "bring the files here, or give their folder as --look-in DIR"
        if "code" not in kinds:
            remedy += f", or waive that with --allow-unchecked {','.join(kinds)}"
        return Verdict.INCONCLUSIVE, f"its {' and '.join(kinds)} could not be checked: {remedy}"

    @property
    def exit_code(self) -> int:
        status = self.outcome[0]
        return STALE_EXIT_CODE if status == STALE else EXIT_CODES[Verdict(status)]

    @property
    def absent(self) -> list[tuple[str, str]]:
        """List each required check and kind of device that has no result."""
        return find_missing(self.record.checks, self.record.policy, self.devices)

    def notes(self, brief: bool = False) -> list[str]:
        """List what the reader must be told. `brief` leaves out what a table's rows have said."""
        notes = [f"stale: {change}" for change in self.changes.stale]
        notes += [f"unchecked: {item}" for item in self.changes.unchecked]
        notes += [f"{name} failed: {cause}" for name, cause in self.causes.items()]
        failures = (Verdict.ERROR, Verdict.REJECTED)
        has_stopped = any(c.criteria.suite and c.verdict in failures for c in self.record.checks)
        absent = [] if has_stopped else self.absent
        notes += [f"missing: {name} on {kind or 'any device'}" for name, kind in absent]
        for check in self.record.checks:
            caveats = _describe_sharing(check) + ([] if brief else _describe_caveats(check))
            notes += [f"{check.name}: {caveat}" for caveat in caveats]
        return notes


def _describe_sharing(check: Check) -> list[str]:
    """Say with which other attempts and variants the check shared its error rate."""
    notes = []
    if (check.attempt or 1) > 1 and check.evidence:
        notes.append(f"this was attempt {check.attempt} on its data, so its test was stricter")
    if check.rivals and check.evidence:
        shown = count_of(check.rivals, "other variant")
        notes.append(f"its test was stricter, as `run` has shown {shown} on its data")
    return notes


def _describe_caveats(check: Check) -> list[str]:
    notes, shapes = [*check.figures.get("warnings", [])], (check.evidence or {}).get("shapes")
    if shapes and "cliff" not in shapes and describe_coverage(shapes) not in notes:
        notes.append(describe_coverage(shapes))
    if skipped := check.figures.get("skipped_rows"):
        notes.append(f"{skipped:,} bad rows were left out")
    if check.figures.get("failed_attempts"):
        notes.append("an earlier run failed")
    return notes
