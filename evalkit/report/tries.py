"""A profile and a try, as text."""

from typing import Any

from rich.text import Text

from evalkit.report.terminal import columns, wrap
from evalkit.report.text import printable
from evalkit.report.wording import sentence
from evalkit.store.tries import Attempt

_PROFILE_LEGEND = (
    "time: the share of the model's time, with the layers inside it. at most: the whole model's "
    "speedup if it took no time. Give a name of the first column as replaces=."
)


def render_profile(rows: list[dict[str, Any]]) -> Text:
    table = [["replaces", "layers", "time", "at most", "weights", "inputs of a call"]]
    for row in rows:
        figures = str(row["layers"]), f"{row['share']:.1%}", f"{row['most_speedup']:.2f}x"
        weights = _shapes(row["weights"][:1]) + ", ..." * (len(row["weights"]) > 1)
        table.append([row["replaces"], *figures, weights, " or ".join(map(_shapes, row["inputs"]))])
    lines = [*columns(table), Text(), *wrap(_PROFILE_LEGEND, "", "dim")]
    if starters := [row["starter"] for row in rows if row.get("starter")]:
        lines += [Text(), *wrap(f"Starters: {' '.join(starters)}", "", "bold")]
    return Text("\n").join(lines)


def render_attempt(found: Attempt) -> Text:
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


def climb_table(tries: list[Attempt]) -> list[list[str]]:
    """The tries that set a record."""
    table, best = [["try", "score", "speedup", "budget used", "variant and source"]], 0.0
    for own in tries:
        if own.status == "promising" and own.score > best:
            best, speed = own.score, f"{own.speedup:.2f}x" if own.speedup else "-"
            figures = f"{own.score:.3f}", speed, f"{own.budget_used:.0%}"
            table.append([str(own.number), *figures, f"{own.variant} in {own.folder}"])
    return table


def render_climb(title: str, tries: list[Attempt]) -> Text:
    table = climb_table(tries)
    lines = [*wrap(f"{len(tries):,} tries on {title}", "", "bold"), Text()]
    lines += columns(table) if len(table) > 1 else [Text("None is promising yet.")]
    return Text("\n").join([*lines, Text(), Text("None of this is a verdict.", "dim")])


def _shapes(shapes: list[list[int]]) -> str:
    return ", ".join("x".join(map(str, shape)) or "1" for shape in shapes)
