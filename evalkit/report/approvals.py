"""Draws a checked record for a terminal, a pull request, a CI server and a program."""

import json
from collections.abc import Callable

from rich.text import Text

from evalkit.approval.combining import decide_suites
from evalkit.approval.outputs import SUMMARIES
from evalkit.approval.record import Check
from evalkit.approval.result import VerifyResult
from evalkit.report import wording
from evalkit.report.exports import escaped_table
from evalkit.report.junit import Case, render_cases
from evalkit.terminal import note_lines, verdict_lines, wrap
from evalkit.text import format_size, markdown, sentence

_HEADER = ["check", "device", "samples", "score", "loss", "budget", "speedup", "verdict"]


def render_text(result: VerifyResult) -> Text:
    lines = wrap(_title(result), "", "bold")
    for check in result.record.checks:
        lines += wrap(f"{check.name}, on {check.device}: {check.verdict}", "  ", "")
        lines += wrap(_format_figures(check), "    ", "dim")
    lines += [
        line for recovery in _describe_recoveries(result) for line in wrap(recovery, "  ", "")
    ]
    return Text("\n").join([*lines, Text(), render_outcome(result), Text(_legend(result), "dim")])


def render_outcome(result: VerifyResult, brief: bool = False) -> Text:
    """Draw the notes and the verdict. `brief` leaves out what a table's rows have said."""
    verdict, *reason = verdict_lines(*result.outcome)
    if brief and [check.reason for check in result.record.checks] == [result.outcome[1]]:
        reason = []
    return Text("\n").join([*note_lines(result.notes(brief)), verdict, *reason])


def render_markdown(result: VerifyResult) -> str:
    (status, reason), record = result.outcome, result.record
    lines = [f"### {status}: {markdown(_title(result))}", "", markdown(sentence(reason)), ""]
    lines += escaped_table([_HEADER, *map(_cells, record.checks)])
    lines += [
        line for recovery in _describe_recoveries(result) for line in (markdown(recovery), "")
    ]
    if notes := result.notes():
        lines += [*(f"- {markdown(note)}" for note in notes), ""]
    return "\n".join([*lines, _legend(result)])


def render_junit(result: VerifyResult) -> str:
    (status, reason), suite = result.outcome, result.record.variant
    cases = []
    for check in result.record.checks:
        name, cause = f"{check.name} on {check.device}", result.causes.get(check.name, check.reason)
        cases.append(Case(suite, name, check.verdict, cause, _format_figures(check)))
    cases.append(Case(suite, "approval", status, reason, "\n".join(result.notes())))
    return render_cases(cases)


def render_json(result: VerifyResult) -> str:
    (status, reason), record = result.outcome, result.record
    checks = [
        {"name": c.name, "device": c.device, "verdict": c.verdict, "reason": c.reason}
        | {"attempt": c.attempt, "rivals": c.rivals, "stop_loops": c.stop_loops}
        | c.figures
        for c in record.checks
    ]
    content: dict[str, object] = {"variant": record.variant, "verdict": status, "reason": reason}
    content |= {"stale": result.changes.stale, "unchecked": [*result.changes.unchecked]}
    content |= {"missing": result.absent, "checks": checks}
    return json.dumps(content, indent=1, allow_nan=False)


def render_summaries(result: VerifyResult) -> dict[str, str]:
    """Return the files that `approve` writes beside its record, by their names."""
    return dict(zip(SUMMARIES, (render_markdown(result), render_junit(result)), strict=True))


def _title(result: VerifyResult) -> str:
    variant, is_guarded = result.record.variant, any(c.stop_loops for c in result.record.checks)
    return f"{variant}, with stop_loops" if is_guarded and "stop_loops" not in variant else variant


def _describe_recoveries(result: VerifyResult) -> list[str]:
    return [
        f"Mean recovery on {device}: {mean.value:.2f}%{wording.bounds(mean.low, mean.high)}."
        for device, decision in decide_suites(result.record.checks)
        if (mean := decision.recovery)
    ]


def _legend(result: VerifyResult) -> str:
    levels = (c.judgement.confidence or c.criteria.confidence for c in result.record.checks)
    return wording.LEGEND.format(wording.percent(min(levels)))


def _format_figures(check: Check) -> str:
    samples, score, loss, budget, speedup = _cells(check)[2:-1]
    loss = loss if check.config["data"]["reference"] == "baseline" else f"loss {loss}"
    figures = f"{samples} samples, {score}, {loss} of {budget}, speedup {speedup}"
    if check.criteria.max_size and (size := check.judgement.size):
        figures += f", size {format_size(size)}"
    return figures if check.evidence else ""


def _cells(check: Check) -> list[str]:
    figures = check.figures
    score = loss = speedup = "-"
    if check.evidence:
        score, loss = wording.score_cells(check.judgement, figures["loss_unit"])
        if check.config["data"]["reference"] == "baseline":
            score, loss = "against the baseline's own outputs", f"disagreement {loss}"
        score = f"{figures['metric']} {score}"
        speedup = wording.speed_cell(check.judgement)
    budget = check.criteria.budget + (" (exact)" if check.criteria.rule == "exact" else "")
    samples = str(figures.get("samples", 0))
    return [check.name, check.device, samples, score, loss, budget, speedup, str(check.verdict)]


FORMATS: dict[str, Callable[[VerifyResult], str]] = {
    "md": render_markdown,
    "junit": render_junit,
    "json": render_json,
}
