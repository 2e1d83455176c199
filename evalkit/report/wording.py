"""Words a row's figures as short text, for the terminal, Markdown and HTML reports."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from evalkit.gate.budget import decimals
from evalkit.gate.metrics import HARNESS, METRICS, NATS, find_metric
from evalkit.gate.reasons import NEXT
from evalkit.gate.verdict import Judgement
from evalkit.report.drift import describe_spread, drift_lines, worst_token_lines
from evalkit.results.ranking import find_smallest, group_rivals, section_key
from evalkit.results.row import Row, SuiteRow
from evalkit.text import count_of, format_size

LEGEND = "In brackets: one-sided {} bounds. A positive loss is worse."
_LUCK = "so that no variant passes by the luck of many tries"
_MOST_LINES = 3
_HEADING_KEYS = (
    "budget", "min_speedup", "max_memory", "max_size", "rule", "groups", "device", "dtype",
    "threads", "batch_size", "language", "stop_loops", "beams", "timestamps", "chunk_seconds",
    "shots", "filter", "chat", "temperature", "top_p", "top_k", "min_p", "repeats", "workload",
)  # fmt: skip


def legend(rows: list[Row]) -> str:
    level = min(row.details["criteria"]["confidence"] for row in rows)
    frontier = " *: on the frontier of speed and loss." if _shows_frontier(rows) else ""
    strictest = max(row.confidence or level for row in rows)
    if not any(map(confidence_line, rows)):
        return LEGEND.format(percent(level)) + frontier
    raised = f"They are raised, up to {percent(strictest)}, {_LUCK}."
    return f"{LEGEND.format(percent(level))} {raised}{frontier}"


def confidence_line(row: Row) -> list[str]:
    """Return a line only if the row was judged at another confidence than was asked."""
    if row.confidence in (None, row.details["criteria"]["confidence"]):
        return []
    return [f"judged at {percent(row.confidence)} confidence, {_LUCK}"]


def percent(confidence: Any) -> str:
    """Format a confidence with two figures of its error rate, so it is never rounded to 100%."""
    return f"{100 - float(f'{100 * (1 - confidence):.2g}'):.12g}%"


def sections(rows: list[Row]) -> list[tuple[str, list[tuple[str, Row]]]]:
    """Group rows by model, data and device, under a heading, with labels that tell them apart."""
    keys = [section_key(row) for row in rows]
    homes = {key[:-1]: key for key in reversed(keys) if key[-1]}
    groups = defaultdict(list)
    for key, row in zip(keys, rows, strict=True):
        groups[key if key[-1] else homes.get(key[:-1], key)].append(row)
    return [_section(group) for group in groups.values()]


def column_titles(rows: list[Row]) -> dict[str, str]:
    """Return the titles of these rows' columns after the label, by the columns' names."""
    loss = "disagreement" if rows[0].reference == "baseline" else "loss"
    titles = {"samples": "samples", "score": find_metric(rows[0].metric).title, "loss": loss}
    if any(map(shows_size, rows)):
        titles["size"] = "size"
        if rows[0].metric == "kl":  # its score only repeats its loss
            titles["loss"] = titles.pop("score")
    return titles | {"speedup": "speedup", "verdict": "verdict"}


def cells(row: Row, names: Iterable[str]) -> list[str]:
    """Return a row's cells in these columns."""
    score, loss = score_cells(row, row.loss_unit)
    texts = {"samples": str(row.samples), "score": score, "loss": loss, "speedup": speed_cell(row)}
    texts |= {"size": format_size(row.size) if row.size else "-", "verdict": str(row.verdict)}
    return [texts[name] for name in names]


def shows_size(row: Row) -> bool:
    """Tell whether its size is part of the question: it is a file, or has a limit."""
    is_asked = row.details.get("ships_files") or row.details["criteria"].get("max_size")
    return bool(row.size and is_asked)


def figure_lines(row: Row) -> list[str]:
    """Return a line of the figures that have no column, if it has any."""
    figures, divergence = [], row.details.get("divergence") or {}
    if row.metric == "kl" and "median" in divergence:
        figures += [describe_spread(divergence), f"top-1 agreement {divergence['top1']:.1f}%"]
    if row.length_change:
        shown = bounds(row.length_change_low, row.length_change_high, 1)
        figures.append(f"length of the answers {row.length_change:+z.1f}%{shown}")
    has_room = figures or row.details["criteria"].get("max_size")
    if has_room and shows_size(row) and row.bits_per_weight:
        figures.append(f"{row.bits_per_weight:.1f} bits a weight")
    return ["; ".join(figures)] if figures else []


def smallest_lines(labelled: list[tuple[str, Row]]) -> list[str]:
    """Return a line for the smallest approved row of each set of rivals that differ in size."""
    lines = []
    for rivals in group_rivals([row for _, row in labelled]):
        if len(rivals) > 1 and any(map(shows_size, rivals)) and (best := find_smallest(rivals)):
            label = next(label for label, row in labelled if row is best).removesuffix(" *")
            lines.append(f"Smallest approved: {label}, {_describe_size(best)}.")
    return lines


def _describe_size(row: Row) -> str:
    size = format_size(row.size or 0)
    return f"{size} against {format_size(row.baseline_size)}" if row.baseline_size else size


def speed_cell(judged: Judgement) -> str:
    return format_speedup(judged.speedup, judged.speedup_low, judged.speedup_high)


def format_speedup(speedup: float | None, low: float | None, high: float | None) -> str:
    return "-" if speedup is None else f"{_format_number(speedup)}x{bounds(low, high)}"


def score_cells(judged: Judgement, unit: str) -> tuple[str, str]:
    """Return the change of the score, and the loss with its bounds."""
    places, loss = decimals(unit), judged.loss
    score = f"{_format_number(judged.baseline, places)} -> {_format_number(judged.value, places)}"
    score = "-" if judged.baseline is None else score
    if loss is None:
        return score, "-"
    sign = "+" if round(loss, places) >= 0 else ""
    shown = bounds(judged.loss_low, judged.loss_high, places)
    return score, f"{sign}{_format_number(loss, places)}{unit}{shown}"


def rate(value: float | None) -> str:
    """Format a throughput, without its unit."""
    return "-" if value is None else f"{value:,.1f}" if value >= 10 else f"{value:.3g}"


def answer_lines(row: Row, details: bool) -> tuple[str, list[str], list[str]]:
    """Return the answer, the notes and the next step. Without `details`, they are three at most."""
    answer, _, step = row.reason.partition(NEXT)
    steps, notes = [f"Next: {step}."] if step else [], row.notes
    room = _MOST_LINES - 1 - len(steps)
    if len(notes) > room and not details:
        more = f"{notes[room - 1]} (+{len(notes) - room} in --details)"
        notes = [*notes[: room - 1], more]
    return answer, notes, steps


def facts(row: Row) -> list[str]:
    """Return the lines that `--details` adds under a row."""
    lines = confidence_line(row) + summary_lines(row) + coverage_lines(row)
    return lines + run_lines(row) + _worst_case_lines(row)


def coverage_lines(row: Row) -> list[str]:
    lines = []
    for swap in row.details.get("coverage", []):
        what = swap["example"] if swap["matched"] == 1 else f"{swap['matched']} modules"
        share = f", {swap['weight_share']:.0%} of the weights" if swap["weight_share"] else ""
        facts = [f"{swap['swap']}: {what}{share}, {swap['calls']:,} calls", *swap["notes"]]
        lines.append("; ".join(facts))
    return lines


def summary_lines(row: Row) -> list[str]:
    """Return lines on changed outputs, throughput, latency and memory, if they were measured."""
    details = row.details
    if isinstance(row, SuiteRow):
        return [*_suite_lines(row)]
    if "changed" not in details:
        return []
    share = details["changed"]
    line = f"{'under 1%' if 0 < share < 0.01 else f'{share:.0%}'} of outputs changed"
    if details["better"] is not None:
        line += f": {details['better']:,} better, {details['worse']:,} worse"
    if divergence := details["divergence"]:
        line = "KL {kl:.2g}, top-1 agreement {top1:.1f}% on {tokens:,} tokens".format(**divergence)
        if row.metric != "kl" and "median" in divergence:
            line += f"; {describe_spread(divergence)}"
    if row.workload == "decode" and any(details.get("through_cache", {}).values()):
        line = f"scored through the cache; {line}"
    if rate := details["throughput"]:
        line += f"; {_format_change(rate, ',.1f')} {rate['unit']}"
    memory = f"weights in memory {_format_size_change(details['weight_bytes'])}"
    if row.size:
        bits = f", {row.bits_per_weight:.1f} bits a weight" if row.bits_per_weight else ""
        memory = f"to ship: {_describe_size(row)}{bits}; {memory}"
    if (peaks := details.get("peak_bytes")) and any(peaks.values()):
        ratio = f" ({row.memory:.2f})" if row.memory else ""
        memory += f"; peak memory {_format_size_change(peaks)}{ratio}"
    lines = [line, *(drift_lines(divergence) if divergence and "median" in divergence else ())]
    return [*lines, *_timestamp_shift_line(details.get("time_shift")), *_latency_line(row), memory]


def _suite_lines(suite: SuiteRow) -> Iterator[str]:
    """Yield the timed check's latency and memory, and each harness check's worst group."""
    for name, row in suite.checks.items():
        if row is not None:
            timed = summary_lines(row)[1:] if name == suite.timed_check else []
            yield from (f"{name}: {line}" for line in timed + _worst_group_line_if_harness(row))


def _timestamp_shift_line(shift: dict[str, Any] | None) -> list[str]:
    if not shift:
        return []
    line = "{matched:,} of the baseline's {times:,} timestamps have a counterpart"
    if shift["matched"]:
        line += ", shifted by {mean:.2f} s (p95 {p95:.2f} s, most {max:.2f} s)"
    return [line.format(**shift)]


def _latency_line(row: Row) -> list[str]:
    if not (latency := row.details.get("latency")):
        return []
    titles = {"p50": "p50", "p95": "p95", "first_token": "first token", "per_token": "per token"}
    figures = [
        f"{title} {' -> '.join(_format_milliseconds(side[key]) for side in latency.values())}"
        for key, title in titles.items()
        if all(side[key] is not None for side in latency.values())
    ]
    what = "decoding" if row.workload == "decode" else "one forward pass"
    return [f"{what}, batch of {row.batch_size}, in ms: {', '.join(figures)}"]


def _format_milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"


def _format_size_change(sides: dict[str, int | None]) -> str:
    sizes = ["unknown" if size is None else f"{size / 1e6:,.0f} MB" for size in sides.values()]
    return " -> ".join(sizes if "unknown" in sizes else [sizes[0].removesuffix(" MB"), sizes[1]])


def run_lines(row: Row) -> list[str]:
    """Return lines on its tokens, warm-up times, data columns and machine."""
    details, lines = row.details, []
    if "changed" not in details:
        return []
    if details["tokens"] and details["runaways"]:
        tokens, runaways = (
            _format_change(details["tokens"], ","),
            _format_change(details["runaways"], ","),
        )
        lines.append(f"generated tokens {tokens}; runaways {runaways}")
    if first := details["first_call_seconds"]:
        lines.append(
            f"{details['timed_batches']} timed batches; "
            f"first call, compiling included, {_format_change(first, '.2f')} s"
        )
    if seconds := details.get("warm_up_seconds"):
        lines.append(f"warming up on each timed shape, compiling included, took {seconds:.2f} s")
    if columns := details.get("columns"):
        lines.append(f"columns: {', '.join(f'{part}={name}' for part, name in columns.items())}")
    machine = details["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    state = machine.get("clocks") or " ".join(machine["cpu_flags"])
    return [*lines, f"{machine['device_name']} ({state}); {versions}"]


def worst_and_example_samples(row: Row) -> list[dict[str, Any]]:
    return [*row.details.get("worst_samples", []), *row.details.get("examples", [])]


def worse_by(row: Row, sample: dict[str, Any]) -> str:
    """Say how much worse the variant did on one sample, or else whether its output changed."""
    if (loss := sample.get("loss")) is None:
        return "unchanged" if sample["baseline"] == sample["variant"] else "changed"
    if (metric := find_metric(row.metric)).counts_errors:
        return f"worse by {loss:.3g} error{'' if loss == 1 else 's'}"
    if metric.unit == NATS or metric.logarithmic:
        return f"worse by {loss:.3g} nats"
    if metric.drift:
        return f"flipped {loss:g} time{'' if loss == 1 else 's'}"
    share = f" ({100 * loss / row.samples:.2g}pp of the score)" if row.metric in METRICS else ""
    return f"worse by {loss:.3g}{share}"


def _worst_group_line_if_harness(row: Row) -> list[str]:
    return _worst_group_line(row) if row.task.startswith(HARNESS) else []


def _worst_group_line(row: Row) -> list[str]:
    if not (group := row.details.get("worst_group")):
        return []
    scores = (
        f"{find_metric(row.metric).title} {_format_change(group, f'.{decimals(row.loss_unit)}f')}"
    )
    size = f"{group['samples']} sample{'' if group['samples'] == 1 else 's'}"
    return [f"worst group: {group['group']} ({size}), {scores}"]


def _worst_case_lines(row: Row) -> list[str]:
    lines, divergence = _worst_group_line(row), row.details.get("divergence") or {}
    if "median" in divergence:
        lines += worst_token_lines(divergence)
    for sample in worst_and_example_samples(row):
        lines.append(f"{worse_by(row, sample)}: {sample['id']}")
        parts = [part for part in ("input", "reference", "baseline", "variant") if part in sample]
        lines += [f"  {f'{part}:':<10} {sample[part]}" for part in parts]
    return lines


def _shows_frontier(rows: list[Row]) -> bool:
    return len(rows) > 1 and any(row.frontier for row in rows)


def _section(rows: list[Row]) -> tuple[str, list[tuple[str, Row]]]:
    """Return a heading of the shared settings, and each row labelled with those that differ."""
    settings = [_settings(row) for row in rows]
    values: dict[str, set[str]] = defaultdict(set)
    for key, value in (pair for row_settings in settings for pair in row_settings.items()):
        values[key].add(value)
    varying = [key for key in values if len(values[key]) > 1]
    labels = [
        " ".join([row.variant, *(f"{key}={setting[key]}" for key in varying if key in setting)])
        for row, setting in zip(rows, settings, strict=True)
    ]
    uses, shows_frontier = Counter(labels), _shows_frontier(rows)
    for number, row in enumerate(rows):
        if uses[labels[number]] > 1:
            labels[number] += f" #{row.id}"
        if shows_frontier and row.frontier:
            labels[number] += " *"
    usual = {"None", "False", "sampled", "auto", "none", "forward"}
    shared = [k for k in _HEADING_KEYS if values.get(k, usual) - usual and k not in varying]
    heading = f"{_title(rows[0])}\n"
    heading += " ".join(f"{key}={next(iter(values[key]))}" for key in shared)
    names = (row.details["machine"]["device_name"] for row in rows if "machine" in row.details)
    heading += next((f" ({name})" for name in names), "")
    return heading, list(zip(labels, rows, strict=True))


def _title(row: Row) -> str:
    baseline = "" if row.baseline_variant == "none" else f" with {row.baseline_variant}"
    checks = len(row.details.get("checks", []))
    size = count_of(checks, "check") if checks else count_of(row.samples_planned, "sample")
    title = f"{row.task}: {row.model}{baseline} on {row.data}, {size}"
    if skipped := row.details["skipped_rows"]:
        title += f" ({skipped:,} bad rows left out)"
    return f"{title}, scored against the baseline itself" if row.reference == "baseline" else title


def _settings(row: Row) -> dict[str, str]:
    details = row.details
    settings = {
        **{key: option for key, option in details["criteria"].items() if key != "suite"},
        "min_speedup": f"{details['criteria']['min_speedup']:g}",
        "batch_size": row.batch_size,
        **details["settings"],
        **{key: option for key, option in details["task_options"].items() if key != "language"},
    }
    language = details.get("task", {}).get("language") or details["task_options"].get("language")
    if language not in (None, "auto"):
        settings["language"] = language
    if harness := details.get("task", {}).get("harness"):
        settings |= {"shots": harness["shots"], "filter": harness["filter"]}
    if (decoding := details.get("task", {}).get("decoding", {})).get("do_sample"):
        settings["temperature"] = decoding["temperature"]  # a harness task may have set it
    if details.get("stop_loops"):  # the default, unless it was asked for
        settings["stop_loops"] = "true" if settings.get("stop_loops") is True else "auto"
    elif details.get("tokens") and find_metric(row.metric).length:
        settings["stop_loops"] = "false"
    else:  # the key had no effect
        settings.pop("stop_loops", None)
    if isinstance(row, SuiteRow):  # each of its checks has its own
        del settings["batch_size"]
    if row.dtype is not None:  # known only once the model has loaded
        settings |= {"device": row.device, "dtype": row.dtype, "threads": row.threads}
    if not details.get("uses_torch", True):
        del settings["dtype"]
    return {key: str(value) for key, value in settings.items()}


def _format_number(value: float | None, places: int = 2) -> str:
    if value is None:
        return "-"
    size = abs(value)
    if size < 100:
        return f"{value:z.{places}f}"
    return f"{value:.0f}" if size < 1e6 else f"{value:.0e}"


def bounds(low: float | None, high: float | None, places: int = 2) -> str:
    """Format a confidence interval as ` [low, high]`, or as nothing if it has neither bound."""
    shown = f" [{_format_number(low, places)}, {_format_number(high, places)}]"
    return "" if low is None and high is None else shown


def _format_change(sides: dict[str, Any], style: str) -> str:
    return f"{sides['baseline']:{style}} -> {sides['variant']:{style}}"
