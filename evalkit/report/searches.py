"""Draws what `explain` and `search` found."""

from collections.abc import Iterator

from rich.text import Text

from evalkit.gate.budget import decimals
from evalkit.report.wording import format_speedup
from evalkit.store.searches import BlockEffect, Explanation, SearchSummary, VariantSpeed
from evalkit.terminal import columns, note_lines, wrap
from evalkit.text import format_size


def render_explanations(explanations: list[Explanation]) -> Text:
    return Text("\n\n").join(map(render_explanation, explanations))


def render_explanation(explanation: Explanation) -> Text:
    title = f"{explanation['variant']} on {explanation['model']}, one block at a time"
    lines = [*wrap(f"{title}, on {explanation['samples']:,} samples", "", "bold"), Text()]
    lines += [*columns(explanation_table(explanation)), Text()]
    lines += [line for note in explanation_notes(explanation) for line in wrap(note, "", "yellow")]
    return Text("\n").join([*lines, *wrap(explanation_legend(explanation), "", "dim")])


def explanation_table(explanation: Explanation) -> list[list[str]]:
    header = ["block", "enters", "at output", "KL", "top-1", "loss", "saves", "per-op", "task"]
    blocks = explanation["blocks"]
    rows = blocks + ([explanation["together"]] if len(blocks) > 1 else [])
    return [header, *(_block_cells(row, explanation["loss_unit"]) for row in rows)]


def explanation_notes(explanation: Explanation) -> list[str]:
    blocks, together = explanation["blocks"], explanation["together"]
    failed = {row["block"]: row["error"] for row in (*blocks, together) if "error" in row}
    notes = [f"! {block}: {error}" for block, error in failed.items()]
    kinds = [(row["block"], row.get("passes_tolerance"), row.get("harmful")) for row in blocks]
    for passes, harmful, text in (
        (False, False, "A per-op tolerance would refuse these, and the task does not mind"),
        (True, True, "A per-op tolerance would pass these, and they harm the task"),
    ):
        if names := [name for name, *kind in kinds if kind == [passes, harmful]]:
            more = f" and {len(names) - 6} more" if len(names) > 6 else ""
            notes.append(f"{text}: {', '.join(names[:6])}{more}.")
    return notes


def explanation_legend(explanation: Explanation) -> str:
    return (
        "enters, at output: relative error of the swapped layers, and of the logits. per-op: is "
        "the first within {tolerance:g}? KL and top-1 are teacher-forced; loss is in {metric}, "
        "running freely. task: harmed by a KL over {harmful_kl:.2g}, a runaway, or a loss shown to "
        "be over {budget:g}{loss_unit}. saves: of the baseline's time. None of this is a verdict."
    ).format(**explanation)


def frontier_table(summary: SearchSummary) -> list[list[str]]:
    if "sizes" in summary:
        return [["size", "summed KL", "samples", "loss"], *_size_rows(summary)]
    table = [["speedup", "KL", "samples", "loss", "mix"]]
    for number, candidate in enumerate(summary["unconfirmed"]):
        measured = candidate["speedup"]
        speed = f"{measured:.2f}x" if measured else f"~{candidate['estimated_speedup']:.2f}x"
        mix = ("+" if number else "") + candidate["added"]
        if candidate["dropped"]:
            mix += f" ({candidate['dropped']})"
        loss = _format_loss(candidate["loss"], summary["loss_unit"])
        table.append([speed, f"{candidate['kl']:.2g}", str(candidate["samples"] or "-"), loss, mix])
    return table


def render_frontier(summary: SearchSummary) -> Text:
    title = (
        f"UNCONFIRMED: the frontier from {summary['trials']:,} trials on the search's own "
        f"{summary['samples']:,} samples"
    )
    table, lines = frontier_table(summary), [*wrap(title, "", "bold"), Text()]
    legend = "Each mix adds to the one above. ~ is a sum of savings, not scored on the task."
    if "sizes" in summary:
        legend = "The summed KL adds up each tensor's own. The loss is scored on the task."
    lines += [*columns(table), Text(legend, "dim")]
    mixes = [candidate["variant"] for candidate in summary.get("unconfirmed", [])]
    if "unconfirmed" in summary and {*mixes} <= {"lossless", "none"}:
        lines.append(Text("No lossy variant saved time at a harm anywhere near the budget."))
    for gain in summary.get("over_lossless", []):
        if not gain["pays"]:
            why = f"at {_format_speed(gain)} over lossless, it is not shown to be worth any loss"
            lines += note_lines([f"{gain['variant']}: {why}"])
    for label, why in summary.get("unusable", {}).items():
        if label not in summary["misfits"]:
            lines += note_lines([f"{label}: {why.removeprefix(f'{label}: ')}"])
    if (fixed := summary.get("fixed_bytes")) and fixed > summary["sizes"][0]["size"] / 5:
        note = (
            "is metadata, or tensors that no linear layer of the model matches, and stays as it is"
        )
        lines += note_lines([f"{format_size(fixed)} of the file {note}"])
    if summary["shares_groups"]:
        note = "too few speakers or documents to keep them apart: both parts share some"
        lines += note_lines([note])
    return Text("\n").join([*lines, Text()])


def describe_winner(summary: SearchSummary) -> str:
    """Say how fast the winner is, or nothing for a summary in format 1, which lacks the timings."""
    if not summary["winner"] or not (won := summary.get("winning")):
        return ""
    text = f"It is {_format_speed(won)} as fast as the baseline"
    if types := summary.get("winning_types"):
        counts = ", ".join(f"{count} in {kind}" for kind, count in types.items())
        size = (
            f"It takes {format_size(summary['winning_size'] or 0)}, with these tensors: {counts}."
        )
        return f"{size} {text}." if won["speedup"] else size
    if won["variant"] == "lossless":
        return f"{text}, and it is lossless: no loss was shown to be worth paying."
    for gain in summary["over_lossless"]:
        if gain["variant"] == won["variant"]:
            text += f", and {_format_speed(gain)} as fast as lossless on the search's own samples"
    return f"{text}."


def advise_without_winner(summary: SearchSummary) -> str:
    if "sizes" not in summary:
        return "Try a looser budget, more data, or more search.minutes."
    if not summary["finalists"]:
        return f"The smallest mix takes {summary['sizes'][0]['size']:,} bytes: raise max_size."
    return "The rows above say what stood in the way."


def _size_rows(summary: SearchSummary) -> Iterator[list[str]]:
    for mix in summary["sizes"]:
        loss = _format_loss(mix["loss"], summary["loss_unit"])
        loss += f" ({mix['dropped']})" if mix["dropped"] else ""
        yield [format_size(mix["size"]), f"{mix['kl']:.2g}", str(mix["samples"] or "-"), loss]


def _block_cells(row: BlockEffect, unit: str) -> list[str]:
    if "error" in row:
        return [row["block"], *["-"] * 7, "ERROR"]
    errors = row["entry_error"], row["output_error"], row["kl"]
    return [
        row["block"],
        *("-" if error is None else f"{error:.2g}" for error in errors),
        f"{row['top1']:.1f}%",
        _format_loss(row["loss"], unit),
        "-" if row["time_saved"] is None else f"{100 * row['time_saved']:z.1f}%",
        {None: "-", True: "passes", False: "fails"}[row["passes_tolerance"]],
        "harmed" if row["harmful"] else "fine",
    ]


def _format_loss(loss: float | None, unit: str) -> str:
    if loss is None:
        return "-"
    return f"{loss:+z.{decimals(unit)}f}{unit}" if loss < 1e3 else f"{loss:+.0e}{unit}"


def _format_speed(speed: VariantSpeed) -> str:
    return format_speedup(speed["speedup"], speed["speedup_low"], speed["speedup_high"])
