"""Checks that a record says what its own counts and timings say."""

import math
from pathlib import Path
from typing import Any

from evalkit.approval.combining import combine
from evalkit.approval.evidence import judge_evidence
from evalkit.approval.record import Approval, Check, read_record
from evalkit.errors import EvalkitError
from evalkit.gate.decision import METHOD_VERSION
from evalkit.gate.verdict import Verdict
from evalkit.versions import describe_changes

# No approval rests on these, so another method may give others.
_NOT_COMPARED = ("loss_low", "speedup_high", "confidence", "samples_needed")
# The bounds that an approval rests on, each with the sign of a change that widens it.
_BOUNDS = {"loss_high": 1, "speedup_low": -1}


def open_record(path: Path) -> Approval:
    """Read a record, and refuse it if it is damaged, edited or judged by a newer method."""
    record, checksum_holds = read_record(path)
    if any(check.method_version > METHOD_VERSION for check in record.checks):
        raise EvalkitError(f"{path} was judged by a newer method than this one: upgrade evalkit")
    try:
        all_faults = [(c.method_version, fault) for c in record.checks for fault in _find_faults(c)]
        combined = combine(record.checks, record.policy)[0]
    except (EvalkitError, ValueError, KeyError, TypeError, IndexError, ArithmeticError):
        raise EvalkitError(f"{path} is damaged: restore it, or approve again") from None
    # Under an older method, a fault is no edit: the record is stale.
    faults = [fault for method, fault in all_faults if method == METHOD_VERSION]
    if combined is not record.verdict and not _checks_of_older_methods(record):
        faults.append(f"it says {record.verdict}, and its checks give {combined}")
    if faults or not checksum_holds:
        why = faults[0] if faults else "its checksum does not fit"
        raise EvalkitError(f"{path} was edited ({why}): restore it, or approve again")
    return record


def find_evalkit_changes(record: Approval) -> list[str]:
    """List the changes in evalkit's method or versions that make the record stale.

    An older method's record holds if today's gives the same verdict, with bounds that are no wider.
    """
    faults = [
        fault for check in _checks_of_older_methods(record) for fault in _find_faults(check)[:1]
    ]
    if (combined := combine(record.checks, record.policy)[0]) is not record.verdict:
        faults.append(f"it says {record.verdict}, and its checks give {combined}")
    reasons = [f"the gate's method has changed: {fault}" for fault in faults]
    for check in record.checks:
        reasons += describe_changes(check.versions)
        is_unlabelled = check.config["data"]["reference"] == "baseline"
        if check.method_version < 4 and (is_unlabelled or ":" in check.config["metric"]):
            reasons.append("it does not show that a model that ignores its input would fail")
    return reasons


def _checks_of_older_methods(record: Approval) -> list[Check]:
    return [check for check in record.checks if check.method_version < METHOD_VERSION]


def _find_faults(check: Check) -> list[str]:
    """List where the check differs from what today's method makes of its counts and timings."""
    verdict = Verdict.ERROR
    figures: dict[str, Any] = {}
    if check.evidence is not None:
        verdict, _, figures = judge_evidence(check.evidence, check.criteria, check.share)
    if verdict is not check.verdict:
        return [f"{check.name} says {check.verdict}, and its counts give {verdict}"]
    if check.method_version < METHOD_VERSION:
        figures = {
            name: value
            for name, value in figures.items()
            if name not in _NOT_COMPARED and not _is_tighter(name, value, check.figures.get(name))
        }
    differing = [
        name for name, value in figures.items() if not _is_close(value, check.figures.get(name))
    ]
    return [f"the {name} of {check.name} is not what its counts give" for name in differing]


def _is_tighter(name: str, derived: Any, stored: Any) -> bool:
    if name not in _BOUNDS or derived is None:
        return False
    return stored is None or bool(_BOUNDS[name] * (derived - stored) < 0)


def _is_close(derived: Any, stored: Any) -> bool:
    if isinstance(derived, float) and isinstance(stored, int | float):
        return math.isclose(derived, stored, rel_tol=1e-5, abs_tol=1e-6)
    return bool(derived == stored)
