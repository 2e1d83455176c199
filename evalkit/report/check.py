"""Draws what `check` found."""

import json
from dataclasses import asdict

from rich.text import Text

from evalkit.check.request import CaseResult, KernelCheck
from evalkit.gate.verdict import LENGTH_FIGURES, LOSS_FIGURES
from evalkit.terminal import note_lines, verdict_lines, wrap
from evalkit.text import printable

_CASE_FORMAT = "{:<36}{:>8}{:>10}{:>10}{:>10}{:>10}{:>10}  {}"
_TASK_ONLY_FIELDS = (
    *LOSS_FIGURES, *LENGTH_FIGURES, "exact_verdict", "memory", "confidence", "size",
)  # fmt: skip


def render_check(checked: KernelCheck) -> Text:
    lines = []
    if checked.cases:
        header = ("case", "bitwise", "ULP p99", "L2 p50", "L2 p99", "L2 max", "allowed", "")
        lines += [
            Text(_CASE_FORMAT.format(*header).rstrip(), "bold"),
            *map(_case_line, checked.cases),
        ]
        lines += [Text("L2: each row's relative error against float64.", "dim"), Text()]
    for timing in checked.timings:
        mode = f"{timing['cache']} cache{', CUDA graph' if timing['graphs'] else ''}"
        times = " -> ".join(f"{1e3 * timing[f'{s}_seconds']:.3f}" for s in ("reference", "kernel"))
        speedup = f"{timing['speedup']:.2f}x [{timing['low']:.2f}, {timing['high']:.2f}]"
        where = f"{'x'.join(map(str, timing['shape']))} {timing['layer']}"
        lines.append(Text(f"{mode:<24}{speedup}  {times} ms on {where}".rstrip()))
    if checked.timings:
        lines += wrap(f"In brackets: one-sided 95% bounds. On {checked.device}.", "", "dim")
        lines.append(Text())
    if checked.deterministic is False:
        checked = checked.with_note("two equal calls differ")
    lines += [*note_lines(checked.notes), *verdict_lines(checked.verdict, checked.reason)]
    lines += [Text(f"  {printable(line)}", "dim") for line in checked.details]
    if checked.next_command:
        lines += [Text("  A task may still accept it. To ask:")]
        lines += [Text(f"  {checked.next_command}", "bold")]
    return Text("\n").join(lines)


def check_json(checked: KernelCheck) -> str:
    content = {
        name: value for name, value in asdict(checked).items() if name not in _TASK_ONLY_FIELDS
    }
    return json.dumps(content, indent=1, allow_nan=False)


def _case_line(case: CaseResult) -> Text:
    figures = ["-"] * 6
    if "relative_l2" in case:
        errors = [*case["relative_l2"].values(), case["tolerance"]]
        figures = [f"{case['bitwise']:.0%}", f"{case['ulps']['p99']:.3g}"]
        figures += [f"{error:.1e}" for error in errors]
    line = _CASE_FORMAT.format(
        case["name"][:35], *figures, "" if case["passed"] else "FAIL"
    ).rstrip()
    return Text(line, "" if case["passed"] else "red")
