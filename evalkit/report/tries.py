"""Draws a kernel loop's profile and its tries."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from rich.text import Text

from evalkit.report.exports import csv_table, escaped_table
from evalkit.report.junit import Case, render_cases
from evalkit.store.tries import ProfileRow, TryResult
from evalkit.terminal import columns, wrap
from evalkit.text import count_of, markdown, printable, sentence

_PROFILE_LEGEND = (
    "time: the share of the model's time, with the layers inside it. at most: the whole model's "
    "speedup if it took no time. Give a name of the first column as replaces=, and for only the "
    "layers of one row, those of the last as include=[...]."
)
_NO_VERDICT = "None of this is a verdict."
_HEADER = ["try", "status", "score", "speedup", "budget used", "variant and source"]


def render_profile(rows: list[ProfileRow]) -> Text:
    table = [["replaces", "layers", "time", "at most", "weight", "first input", "where"]]
    for row in rows:
        figures = str(row["layers"]), f"{row['share']:.1%}", f"{row['most_speedup']:.2f}x"
        inputs = " or ".join(dict.fromkeys(_format_shapes(call[:1]) for call in row["inputs"]))
        where = ", ".join(row["where"]) or "everywhere"
        table.append([row["replaces"], *figures, _format_shapes(row["weights"][:1]), inputs, where])
    lines = [*columns(table), Text(), *wrap(_PROFILE_LEGEND, "", "dim")]
    if starters := [*filter(None, (row.get("starter") for row in rows))]:
        lines += [Text(), *wrap(f"Starters: {' '.join(starters)}", "", "bold")]
    return Text("\n").join(lines)


def render_try(result: TryResult) -> Text:
    facts = [sentence(result.error)] if result.error else []
    if result.speedup:
        spread = f"half of the timings say {result.speedup_low:.2f} to {result.speedup_high:.2f}x"
        facts.append(f"speed: about {result.speedup:.2f}x for the whole model ({spread})")
    for layer in result.layers:
        facts.append(f"- {layer.speedup:.2f}x on {layer.share:.0%} of the time: {layer.layer}")
    if (first := result.divergence) and first.error:
        facts.append(
            f"first {first.kind}: {first.layer}, with a relative error of {first.error:.2g}"
        )
    if result.budget_used is not None:
        loss = "" if result.loss is None else f", loss {result.loss:+z.2f}{result.unit}"
        samples = f" on {count_of(result.samples, 'practice sample')}" if result.samples else ""
        facts.append(f"harm: KL {result.kl:.2g}{loss}{samples}")
        facts.append(f"budget: about {result.budget_used:.0%} used")
    title = f"try {result.number}, {result.variant}: {result.status}, score {result.score:.3f}"
    lines = wrap(title, "", "bold")
    lines += [line for fact in facts for line in wrap(fact, "  ", "dim")]
    lines += [Text(f"    {printable(line)}") for line in result.details]
    lines += wrap(result.advice, "  ", "")
    submit = None if result.room_left is None else result.submit
    if last := f"log: {result.folder}/log.txt" if result.error else submit:
        lines.append(Text(f"  {printable(last)}"))
    return Text("\n").join(lines)


def best_so_far_table(tries: list[TryResult]) -> list[list[str]]:
    """Return a table of the promising tries that beat every earlier one."""
    table, best = [_HEADER], 0.0
    for result in tries:
        if result.status == "promising" and result.score > best:
            best = result.score
            table.append(_cells(result))
    return table


def render_loop(title: str, tries: list[TryResult]) -> Text:
    table = best_so_far_table(tries)
    lines = [*wrap(f"{len(tries):,} tries on {title}", "", "bold"), Text()]
    lines += columns(table) if len(table) > 1 else [Text("None is promising yet.")]
    return Text("\n").join([*lines, Text(), Text(_NO_VERDICT, "dim")])


def export_tries(kind: str, loops: list[tuple[str, list[TryResult]]]) -> str:
    """Return a row for every try, in one of the formats of `EXPORTS`."""
    titled = [(title, result) for title, tries in loops for result in tries]
    rows = [{"title": title} | asdict(result) for title, result in titled]
    if kind == "json":
        return json.dumps(rows, indent=1, allow_nan=False)
    if kind == "csv":
        nested = ("layers", "divergence", "details")
        return csv_table([name for name in rows[0] if name not in nested], rows)
    if kind == "junit":
        cases = []
        for title, result in titled:
            name, reason = f"try {result.number}, {result.variant}", result.error or result.advice
            cases.append(Case(title, name, result.status, reason, _NO_VERDICT))
        return render_cases(cases)
    lines = []
    for title, tries in loops:
        table = escaped_table([_HEADER, *map(_cells, tries)])
        lines += [f"### Tries on {markdown(title)}", "", *table]
    return "\n".join([*lines, _NO_VERDICT])


def _cells(result: TryResult) -> list[str]:
    speed = f"{result.speedup:.2f}x" if result.speedup else "-"
    used = "-" if result.budget_used is None else f"{result.budget_used:.0%}"
    figures = f"{result.score:.3f}", speed, used
    return [str(result.number), result.status, *figures, f"{result.variant} in {result.folder}"]


def _format_shapes(shapes: Sequence[Sequence[int]]) -> str:
    return ", ".join("x".join(map(str, shape)) or "1" for shape in shapes)
