"""A check's finding for a terminal."""

from typing import Any

from rich.text import Text

from evalkit.report.terminal import COLOURS, wrap
from evalkit.report.text import printable
from evalkit.report.wording import sentence

_CASE = "{:<36}{:>8}{:>10}{:>10}{:>10}{:>10}{:>10}  {}"


def render_check(finding: dict[str, Any]) -> Text:
    lines = []
    if finding["cases"]:
        header = ("case", "bitwise", "ULP p99", "L2 p50", "L2 p99", "L2 max", "allowed", "")
        lines += [Text(_CASE.format(*header).rstrip(), "bold"), *map(_case, finding["cases"])]
        lines += [Text("L2: each row's relative error against float64.", "dim"), Text()]
    for timing in finding["timings"]:
        mode = f"{timing['cache']} cache{', CUDA graph' * timing['graphs']}"
        times = " -> ".join(f"{1e3 * timing[f'{s}_seconds']:.3f}" for s in ("reference", "kernel"))
        lines.append(
            Text(
                f"{mode:<24}{timing['speedup']:.2f}x [{timing['low']:.2f}, {timing['high']:.2f}]  "
                f"{times} ms on {'x'.join(map(str, timing['shape']))} {timing['layer']}".rstrip()
            )
        )
    if finding["timings"]:
        lines += wrap(f"In brackets: one-sided 95% bounds. On {finding['device']}.", "", "dim")
        lines.append(Text())
    notes = finding["notes"] + ["two equal calls differ"] * (finding["deterministic"] is False)
    for note in notes:
        lines += wrap(f"! {note}", "", "yellow")
    lines.append(Text(finding["verdict"], f"bold {COLOURS[finding['verdict']]}"))
    lines += wrap(sentence(finding["reason"]), "  ", "")
    lines += [Text(f"  {printable(line)}", "dim") for line in finding["details"]]
    if finding["next_command"]:
        lines += [Text("  A task may still accept it. To ask:")]
        lines += [Text(f"  {finding['next_command']}", "bold")]
    return Text("\n").join(lines)


def _case(case: dict[str, Any]) -> Text:
    figures = ["-"] * 6
    if "relative_l2" in case:
        errors = [*case["relative_l2"].values(), case["tolerance"]]
        figures = [f"{case['bitwise']:.0%}", f"{case['ulps']['p99']:.3g}"]
        figures += [f"{error:.1e}" for error in errors]
    line = _CASE.format(case["name"][:35], *figures, "" if case["passed"] else "FAIL").rstrip()
    return Text(line, "" if case["passed"] else "red")
