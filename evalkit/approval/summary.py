"""A record's standing for a terminal, a pull request, a CI server and a program."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rich.text import Text

from evalkit.approval.combining import combine, decide_suites, missing
from evalkit.approval.record import Approval, Check
from evalkit.approval.staleness import Changes
from evalkit.gate.shapes import describe_coverage
from evalkit.gate.verdict import EXIT_CODES, WORST_FIRST, Verdict
from evalkit.report import wording
from evalkit.report.exports import markdown_table
from evalkit.report.junit import Case, render_cases
from evalkit.report.terminal import COLOURS, wrap
from evalkit.report.text import markdown

STALE, STALE_EXIT_CODE = "STALE", 5
_HEADER = ["check", "device", "samples", "score", "loss", "budget", "speedup", "verdict"]


@dataclass(frozen=True)
class Standing:
    record: Approval
    changes: Changes = field(default_factory=Changes)
    # Kinds of device that must have passed, beside the policy's.
    devices: Sequence[str] = ()
    # Why checks failed, by their names. The record does not hold that.
    causes: dict[str, str] = field(default_factory=dict)

    @property
    def outcome(self) -> tuple[str, str]:
        """A verdict or STALE, and the reason."""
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
        return missing(self.record.checks, self.record.policy, self.devices)

    def notes(self, brief: bool = False) -> list[str]:
        """`brief` leaves out what the rows of a table have said already."""
        notes = [f"stale: {change}" for change in self.changes.stale]
        notes += [f"unchecked: {item}" for item in self.changes.unchecked]
        notes += [f"{name} failed: {cause}" for name, cause in self.causes.items()]
        has_stopped = any(
            c.criteria.suite and c.verdict in WORST_FIRST[:2] for c in self.record.checks
        )
        absent = [] if has_stopped else self.absent
        notes += [f"missing: {name} on {kind or 'any device'}" for name, kind in absent]
        for check in self.record.checks:
            figures, own = check.figures, []
            if (check.attempt or 1) > 1 and check.evidence:
                since = "since the last approval on its data that asked as much"
                own.append(f"this was attempt {check.attempt} {since}")
            if check.rivals and check.evidence:
                shown = f"{check.rivals} other variant{'s' if check.rivals > 1 else ''}"
                own.append(f"it shares its error rate with {shown} that `run` showed on its data")
            if not brief:
                own += figures.get("warnings", [])
                shapes = (check.evidence or {}).get("shapes")
                if shapes and "cliff" not in shapes and describe_coverage(shapes) not in own:
                    own.append(describe_coverage(shapes))
                loops = check.method_version < 4 and figures.get("runaways")  # newer ones warn
                if loops and loops["variant"] > loops["baseline"]:
                    own.append(f"runaways {loops['baseline']} -> {loops['variant']}")
                own += [f"{n:,} bad rows were left out" for n in [figures.get("skipped_rows")] if n]
                own += ["an earlier run failed"] * bool(figures.get("failed_attempts"))
            notes += [f"{check.name}: {note}" for note in own]
        return notes

    @property
    def recoveries(self) -> list[str]:
        return [
            f"Mean recovery on {device}: {mean.value:.2f}%{wording.bounds(mean.low, mean.high)}."
            for device, decision in decide_suites(self.record.checks)
            if (mean := decision.recovery)
        ]

    @property
    def title(self) -> str:
        is_guarded = any(check.stop_loops for check in self.record.checks)
        is_unnamed = is_guarded and "stop_loops" not in self.record.variant
        return self.record.variant + (", with stop_loops" if is_unnamed else "")

    @property
    def legend(self) -> str:
        levels = (c.figures.get("confidence", c.criteria.confidence) for c in self.record.checks)
        return wording.LEGEND.format(wording.percent(min(levels)))


def render_text(standing: Standing) -> Text:
    lines = wrap(standing.title, "", "bold")
    for check in standing.record.checks:
        lines += wrap(f"{check.name}, on {check.device}: {check.verdict}", "  ", "")
        lines += wrap(_figures(check), "    ", "dim")
    lines += [line for own in standing.recoveries for line in wrap(own, "  ", "")]
    return Text("\n").join([*lines, Text(), render_outcome(standing), Text(standing.legend, "dim")])


def render_outcome(standing: Standing, brief: bool = False) -> Text:
    status, reason = standing.outcome
    lines = [line for note in standing.notes(brief) for line in wrap(f"! {note}", "", "yellow")]
    lines.append(Text(status, f"bold {COLOURS.get(status, 'red')}"))
    return Text("\n").join([*lines, *wrap(wording.sentence(reason), "  ", "")])


def render_markdown(standing: Standing) -> str:
    (status, reason), record = standing.outcome, standing.record
    lines = [
        f"### {status}: {markdown(standing.title)}",
        "",
        markdown(wording.sentence(reason)),
        "",
    ]
    rows = [[*map(markdown, _cells(check))] for check in record.checks]
    lines += [*markdown_table(_HEADER, rows), ""]
    lines += [line for own in standing.recoveries for line in (markdown(own), "")]
    if notes := standing.notes():
        lines += [*(f"- {markdown(note)}" for note in notes), ""]
    return "\n".join([*lines, standing.legend])


def render_junit(standing: Standing) -> str:
    (status, reason), suite = standing.outcome, standing.record.variant
    cases = [
        Case(
            suite,
            f"{c.name} on {c.device}",
            c.verdict,
            standing.causes.get(c.name, c.reason),
            _figures(c),
        )
        for c in standing.record.checks
    ]
    return render_cases(
        [*cases, Case(suite, "approval", status, reason, "\n".join(standing.notes()))]
    )


def render_json(standing: Standing) -> str:
    (status, reason), record = standing.outcome, standing.record
    checks = [
        {"name": c.name, "device": c.device, "verdict": c.verdict, "reason": c.reason}
        | {"attempt": c.attempt, "rivals": c.rivals, "stop_loops": c.stop_loops}
        | c.figures
        for c in record.checks
    ]
    content: dict[str, object] = {"variant": record.variant, "verdict": status, "reason": reason}
    content |= {"stale": standing.changes.stale, "unchecked": [*standing.changes.unchecked]}
    content |= {"missing": standing.absent, "checks": checks}
    return json.dumps(content, indent=1, allow_nan=False)


def _figures(check: Check) -> str:
    samples, score, loss, budget, speedup = _cells(check)[2:-1]
    loss = loss if check.config["data"]["reference"] == "baseline" else f"loss {loss}"
    figures = f"{samples} samples, {score}, {loss} of {budget}, speedup {speedup}"
    return figures if check.evidence else ""


def _cells(check: Check) -> list[str]:
    figures, scores, speedup = check.figures, ["-", "-"], "-"
    if check.evidence:
        score, loss = wording.score_cells(figures)
        if check.config["data"]["reference"] == "baseline":
            score, loss = "against the baseline's own outputs", f"disagreement {loss}"
        scores, speedup = [f"{figures['metric']} {score}", loss], wording.speed_cell(figures)
    budget = check.criteria.budget + " (exact)" * (check.criteria.rule == "exact")
    samples = str(figures.get("samples", 0))
    return [check.name, check.device, samples, *scores, budget, speedup, str(check.verdict)]


FORMATS: dict[str, Callable[[Standing], str]] = {
    "md": render_markdown,
    "junit": render_junit,
    "json": render_json,
}
