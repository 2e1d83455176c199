"""A profile and a try, as text."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from rich.text import Text

from evalkit.report.exports import csv_table, markdown_table
from evalkit.report.junit import Case, render_cases
from evalkit.store.tries import ProfileRow, TryResult
from evalkit.terminal import columns, wrap
from evalkit.text import markdown, printable, sentence

_PROFILE_LEGEND = (
    "time: the share of the model's time, with the layers inside it. at most: the whole model's "
    "speedup if it took no time. Give a name of the first column as replaces=."
)
_NO_VERDICT = "None of this is a verdict."
_HEADER = ["try", "status", "score", "speedup", "budget used", "variant and source"]


def render_profile(rows: list[ProfileRow]) -> Text:
    table = [["replaces", "layers", "time", "at most", "weights", "inputs of a call"]]
    for row in rows:
        figures = str(row["layers"]), f"{row['share']:.1%}", f"{row['most_speedup']:.2f}x"
        weights = _shapes(row["weights"][:1]) + ", ..." * (len(row["weights"]) > 1)
        table.append([row["replaces"], *figures, weights, " or ".join(map(_shapes, row["inputs"]))])
    lines = [*columns(table), Text(), *wrap(_PROFILE_LEGEND, "", "dim")]
    if starters := [*filter(None, (row.get("starter") for row in rows))]:
        lines += [Text(), *wrap(f"Starters: {' '.join(starters)}", "", "bold")]
    return Text("\n").join(lines)


def render_try(found: TryResult) -> Text:
    facts = [sentence(found.error)] if found.error else []
    if found.speedup:
        spread = f"half of the timings say {found.speedup_low:.2f} to {found.speedup_high:.2f}x"
        facts.append(f"speed: about {found.speedup:.2f}x for the whole model ({spread})")
    facts += [f"- {x.speedup:.2f}x on {x.share:.0%} of the time: {x.layer}" for x in found.layers]
    if (first := found.divergence) and first.error:
        facts.append(
            f"first {first.kind}: {first.layer}, with a relative error of {first.error:.2g}"
        )
    if found.budget_used is not None:
        loss = "" if found.loss is None else f", loss {found.loss:+z.2f}{found.unit}"
        samples = f" on {found.samples:,} practice sample{'s' * (found.samples > 1)}"
        facts.append(f"harm: KL {found.kl:.2g}{loss}{samples * bool(found.samples)}")
        room = f"{found.room_left:z.2f}{found.unit}"
        facts.append(
            f"budget: about {found.budget_used:.0%} used; after a verdict's margin, {room} is left"
        )
    title = f"try {found.number}, {found.variant}: {found.status}, score {found.score:.3f}"
    lines = [
        *wrap(title, "", "bold"),
        *(line for fact in facts for line in wrap(fact, "  ", "dim")),
    ]
    lines += [Text(f"    {printable(line)}") for line in found.details]
    lines += wrap(found.advice, "  ", "")
    last = f"log: {found.folder}/log.txt" if found.error else found.submit
    return Text("\n").join(lines + [Text(f"  {printable(last or '')}")] * bool(last))


def climb_table(tries: list[TryResult]) -> list[list[str]]:
    """The tries that set a record."""
    table, best = [_HEADER], 0.0
    for result in tries:
        if result.status == "promising" and result.score > best:
            best = result.score
            table.append(_cells(result))
    return table


def render_climb(title: str, tries: list[TryResult]) -> Text:
    table = climb_table(tries)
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
        return render_cases(
            [
                Case(
                    title,
                    f"try {t.number}, {t.variant}",
                    t.status,
                    t.error or t.advice,
                    _NO_VERDICT,
                )
                for title, t in titled
            ]
        )
    lines = []
    for title, tries in loops:
        table = [[*map(markdown, _cells(result))] for result in tries]
        lines += [f"### Tries on {markdown(title)}", "", *markdown_table(_HEADER, table), ""]
    return "\n".join([*lines, _NO_VERDICT])


def _cells(result: TryResult) -> list[str]:
    speed = f"{result.speedup:.2f}x" if result.speedup else "-"
    used = "-" if result.budget_used is None else f"{result.budget_used:.0%}"
    figures = f"{result.score:.3f}", speed, used
    return [str(result.number), result.status, *figures, f"{result.variant} in {result.folder}"]


def _shapes(shapes: Sequence[Sequence[int]]) -> str:
    return ", ".join("x".join(map(str, shape)) or "1" for shape in shapes)
