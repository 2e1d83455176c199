"""A suite's one verdict, which both its row in a table and its record take from here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from evalkit.gate.decision import Criteria, Evidence, Suite
from evalkit.gate.recovery import MEAN, Recovery, has_score, judge_recovery, measure_recovery
from evalkit.gate.verdict import WORST_FIRST, Verdict


@dataclass(frozen=True)
class CheckResult:
    verdict: Verdict
    accuracy: Verdict
    reason: str
    criteria: Criteria
    # The name of its data, since checks that share it share their luck.
    source: str = ""
    # None if it failed, or if its counts are not at hand.
    evidence: Evidence | None = None


@dataclass(frozen=True)
class SuiteDecision:
    verdict: Verdict
    accuracy: Verdict
    reason: str
    recovery: Recovery | None


def decide_suite(suite: Suite, results: Mapping[str, CheckResult], share: float) -> SuiteDecision:
    """Decide from the checks that have run, by their names. All must pass, and so must the mean."""
    ran = {name: results[name] for name in suite.checks if name in results}
    outcomes = [(r.verdict, r.accuracy, f"{name}: {r.reason}") for name, r in ran.items()]
    recovery, mean_reasons = None, []
    if absent := [name for name in suite.checks if name not in ran]:
        outcomes.append((Verdict.INCONCLUSIVE, Verdict.INCONCLUSIVE, f"{absent[0]} has not run"))
    else:
        criteria = _criteria_of_mean(suite, [*ran.values()])
        measured = [(r.source, r.evidence, r.criteria) for r in ran.values() if r.evidence]
        if len(measured) == len(ran):
            recovery = measure_recovery(measured, criteria, share)
        if mean := judge_recovery(recovery, criteria):
            outcomes.append((mean[0], mean[0], f"{MEAN}: {mean[1]}"))
            mean_reasons.append(mean[1])
    verdict, _, reason = min(outcomes, key=lambda outcome: [*map(WORST_FIRST.index, outcome[:2])])
    accuracy = min((outcome[1] for outcome in outcomes), key=WORST_FIRST.index)
    if verdict is Verdict.APPROVED:
        speed = f"{suite.speed}: {ran[suite.speed].reason}"
        reason = "; ".join([f"all {len(ran)} checks pass", *mean_reasons, speed])
    elif accuracy is Verdict.APPROVED:
        reason = "; ".join([f"all {len(ran)} checks pass on accuracy", *mean_reasons, reason])
    return SuiteDecision(verdict, accuracy, reason, recovery)


def _criteria_of_mean(suite: Suite, results: list[CheckResult]) -> Criteria:
    """Return the strictest criteria, so that one lenient check cannot loosen the mean."""
    scored = [r.criteria for r in results if r.evidence and has_score(r.evidence)]
    return replace(
        results[0].criteria,
        rule="exact" if all(criteria.rule == "exact" for criteria in scored) else "confident",
        confidence=max(result.criteria.confidence for result in results),
        suite=suite,
    )
