"""Combines several checks into one verdict, and several machines' records into one record."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from evalkit.approval.evidence import unpack_evidence
from evalkit.approval.pins import comparable_settings, differing_names, is_machine_specific
from evalkit.approval.record import Approval, Check
from evalkit.config.policy import Policy, is_of_kind
from evalkit.errors import EvalkitError
from evalkit.files import digest
from evalkit.gate.suites import CheckResult, SuiteDecision, decide_suite
from evalkit.gate.verdict import WORST_FIRST, Verdict
from evalkit.job import Job
from evalkit.tags import MACHINE, field_tags

_PER_MACHINE = ("suite.run", *(name for name, tag in field_tags(Job) if MACHINE in tag))


def find_missing(
    checks: list[Check], policy: Policy | None, devices: Sequence[str] = ()
) -> list[tuple[str, str]]:
    """List each check and kind of device that has no result. Every check needs all `devices`."""
    required = policy.required if policy else {check.name: [] for check in checks}
    return [
        (name, kind)
        for name, kinds in required.items()
        for kind in dict.fromkeys([*kinds, *devices] or [""])
        if not any(c.name == name and (not kind or is_of_kind(c.machine, kind)) for c in checks)
    ]


def combine(
    checks: list[Check], policy: Policy | None, devices: Sequence[str] = ()
) -> tuple[Verdict, str]:
    """Return the worst verdict of the checks, and its reason. A failure counts on any device.

    All must pass, so the error rate needs no correction.
    """
    absent = find_missing(checks, policy, devices)
    results = [
        (c.verdict, f"{c.name} on {c.device}: {c.reason}" if len(checks) > 1 else c.reason)
        for c in checks
        if not c.criteria.suite
    ]
    for device, decision in decide_suites(checks):
        results.append((decision.verdict, f"on {device}, {decision.reason}"))
    verdict, reason = min(results, key=lambda result: WORST_FIRST.index(result[0]))
    if verdict is not Verdict.APPROVED:
        return verdict, reason
    if absent:
        name, kind = absent[0]
        more = f" (and {len(absent) - 1} more)" if len(absent) > 1 else ""
        where = kind or "any device"
        reason = f"{name} has no result on {where}{more}: approve there, and merge the records"
        return Verdict.INCONCLUSIVE, reason
    return verdict, f"all {len(checks)} checks pass" if len(checks) > 1 else checks[0].reason


def decide_suites(checks: list[Check]) -> Iterator[tuple[str, SuiteDecision]]:
    """Yield the device and the decision of each run of a suite."""
    runs: dict[tuple[str, str], list[Check]] = defaultdict(list)
    for check in checks:
        if check.criteria.suite:
            runs[check.criteria.suite.run, check.device].append(check)
    for (_, device), run in runs.items():
        assert run[0].criteria.suite is not None
        # Of two results of one check, the worse one stands.
        best_first = sorted(run, key=lambda check: -WORST_FIRST.index(check.verdict))
        results = {check.name: _as_result(check) for check in best_first}
        share = min(check.share for check in run)
        yield device, decide_suite(run[0].criteria.suite, results, share)


def _as_result(check: Check) -> CheckResult:
    accuracy = Verdict(check.figures.get("accuracy_verdict", check.verdict))
    evidence = unpack_evidence(check.evidence) if check.evidence else None
    return CheckResult(
        check.verdict, accuracy, check.reason, check.criteria, check.data.source, evidence
    )


def merge(records: list[Approval]) -> Approval:
    """Join the records and keep every result, so that a second run cannot replace a failure."""
    first = records[0]
    checks = list({digest(asdict(c)): c for record in records for c in record.checks}.values())
    if len({record.policy and record.policy.digest for record in records}) > 1:
        raise EvalkitError("the records follow different policies: approve all under one")
    for check in checks:
        namesake = next(other for other in checks if other.name == check.name)
        for describe, other in ((_variant_identity, checks[0]), (_test_identity, namesake)):
            if names := differing_names(describe(check), describe(other)):
                raise EvalkitError(
                    f"the records differ in {names[0]}: approve one commit on every machine"
                )
        for other in checks:  # another device may take another path, and read other files
            read, read_by_other = _portable_dependencies(check), _portable_dependencies(other)
            for name in differing_names(read, read_by_other):
                if name in read and name in read_by_other:
                    raise EvalkitError(f"the records differ in {name}: give every machine the same")
    return Approval(first.variant, *combine(checks, first.policy), first.policy, checks)


def _variant_identity(check: Check) -> dict[str, Any]:
    side = check.config["variant"]
    weights = {key: (side.get("checkpoint") or {}).get(key) for key in ("name", "revision")}
    parts = {"steps": side["steps"], "runtime": side.get("runtime"), "checkpoint": weights}
    return comparable_settings({"variant": parts}) | check.kernel


def _portable_dependencies(check: Check) -> dict[str, str]:
    """Return the variables and files that users' code read, except machine-specific files."""
    variables = {f"${name}": value for name, value in check.dependencies.variables.items()}
    files = check.dependencies.files.items()
    return variables | {name: value for name, value in files if not is_machine_specific(name)}


def _test_identity(check: Check) -> dict[str, Any]:
    """Return the settings, code, weights and data that a check must share across machines."""
    settings = comparable_settings(check.config | asdict(check.criteria)).items()
    return {key: value for key, value in settings if not key.startswith(_PER_MACHINE)} | {
        **check.other_code,
        "the weights": [weights.files for weights in check.weights],
        "the data": [check.data.fingerprint, check.data.calibration],
    }
