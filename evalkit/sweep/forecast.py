"""Says, before a suite starts, what each check can prove and how long it may take."""

from evalkit.gate.budget import least_budget, parse_budget
from evalkit.gate.excess import groups_to_prove
from evalkit.gate.metrics import find_metric
from evalkit.job import Job
from evalkit.terminal import columns
from evalkit.worker.answers import Forecast


def describe_forecast(checks: list[tuple[Job, Forecast]], share: float, variants: int) -> list[str]:
    table = [["check", "samples", "budget", "can prove at best", "a pass takes"]]
    for job, forecast in checks:
        criteria, metric = job.criteria.with_error_share(share), find_metric(job.metric)
        assert criteria.suite is not None
        best = str(least := least_budget(forecast["samples"], metric, criteria.confidence))
        if criteria.rule == "exact" or metric.logarithmic:
            best = "any budget"
        elif least.rate >= 1:
            best = "nothing: too few samples"
        elif parse_budget(criteria.budget, metric).unit == "%":
            best += ", as points"
        groups = forecast["groups"] if criteria.groups == "sampled" else None
        if (
            criteria.rule == "confident"
            and groups
            and groups < groups_to_prove(criteria.confidence)
        ):
            best = "nothing: too few groups"
        cells = criteria.suite.check, f"{forecast['samples']:,}", criteria.budget, best
        table.append([*cells, _format_duration(forecast["seconds"])])
    total = _format_duration((1 + variants) * sum(forecast["seconds"] for _, forecast in checks))
    summary = (
        f"At the baseline's speed, it and {variants} variant{'s' if variants > 1 else ''} take "
        f"about {total}, plus loading and timing, or less where a check stops early."
    )
    return [*(line.plain for line in columns(table)), summary]


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
