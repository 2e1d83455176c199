"""`evalkit compare`."""

import argparse
import re
from dataclasses import replace
from pathlib import Path

from evalkit.comparison import Comparison, FilterResult, pair_up, worst_of
from evalkit.config.loader import ConfigLoader
from evalkit.data import harness_logs
from evalkit.data.predictions import (
    JOINED_REFERENCE,
    PREDICTION_NAMES,
    Predictions,
    add_references,
    read_prediction_table,
)
from evalkit.data.sample import Record
from evalkit.data.sources import read_records
from evalkit.errors import EvalkitError, UsageError, suggest
from evalkit.files import default_cache_dir
from evalkit.gate.accuracy import check_confidence, withhold
from evalkit.gate.budget import parse_budget, usual_budget
from evalkit.gate.metrics import Metric, find_metric, is_users_metric
from evalkit.gate.reasons import obstacle
from evalkit.gate.verdict import EXIT_CODES
from evalkit.job import Data
from evalkit.report.comparisons import comparison_json, render_comparison
from evalkit.scoring.counters import reads_texts
from evalkit.terminal import show

_TASKS = ("asr", "classify", "generate", "qa", "choice")
_SAME_FILE = obstacle(
    "the baseline and the variant are the same file", "give each side's own predictions"
)


def main(arguments: argparse.Namespace) -> int:
    check_confidence(arguments.confidence)
    paths = Path(arguments.baseline), Path(arguments.variant)
    wanted = [_wanted_columns(arguments, side) for side in (0, 1)]
    metric, before, after = _read_sides(paths, wanted, arguments)
    budget = parse_budget(arguments.budget or usual_budget(metric), metric)
    comparison = Comparison(
        metric, budget, arguments.confidence, arguments.rule, arguments.normalizer,
        arguments.groups, token_limit=None if arguments.stop_loops else arguments.max_new_tokens,
    )  # fmt: skip
    names, unmatched = _choose_filters(list(before), list(after), arguments.filter)
    caveat = None
    if paths[0].samefile(paths[1]) and wanted[0] == wanted[1]:
        caveat = _SAME_FILE
    elif unmatched:
        caveat = obstacle(
            f"only one log has the filter {unmatched[0]}", "log it on both sides, or set --filter"
        )
    results = []
    for name in names:
        pairs, skipped = pair_up(before[name], after[name], arguments.skip_bad_rows)
        judgement = comparison.judge(pairs)
        if skipped:
            judgement = judgement.with_note(f"{skipped:,} bad rows are left out")
        if caveat:
            judgement = withhold(judgement, caveat)
        judgement = replace(judgement, reason=_with_flags(judgement.reason))
        results.append(FilterResult(name or None, len(pairs), judgement))
    if arguments.format == "json":
        print(comparison_json(comparison, results))
    else:
        show(render_comparison(comparison, results))
    return EXIT_CODES[worst_of(results).judgement.verdict]


def _with_flags(message: str) -> str:
    """Rewrite the keys of `run` in a message as the flags that they are here."""
    message = re.sub(r"columns\.(\w+)=", r"--\1-column ", message)
    return re.sub(r"(?<!\S)(groups|metric|rule|budget|encoding)=", r"--\1 ", message)


def _wanted_columns(arguments: argparse.Namespace, side: int) -> dict[str, list[str]]:
    """Return each part's column names: those of `run`, unless a flag gives one or one per side."""
    tasks = [ConfigLoader().option("task", name)["columns"] for name in _TASKS]

    def usual(*parts: str) -> list[str]:
        return [name for task in tasks for part in parts for name in task.get(part, [])]

    wanted = {
        "id": ["id", *usual("id"), "audio_filepath", "file", "path", *usual("audio"), "doc_id"],
        "prediction": PREDICTION_NAMES,
        # `text` is last, as it may be the input.
        "reference": ["reference", "references", "ref", "target", "label", "answers", "answer"],
        "group": ["group", *usual("group")],
        "input": usual("audio", "input", "text", "question", "context", "pair", "choices"),
    }
    wanted["id"].insert(0, "custom_id")  # a batch's `id` differs from run to run
    wanted["reference"] += sorted(usual("reference"), key=lambda name: name in usual("text"))
    for part in ("id", "prediction", "reference", "group"):
        if given := getattr(arguments, f"{part}_column"):
            wanted[part] = [given.split(",")[-side]]
    return {part: list(dict.fromkeys(names)) for part, names in wanted.items()}


def _read_sides(
    paths: tuple[Path, Path], wanted: list[dict[str, list[str]]], arguments: argparse.Namespace
) -> tuple[Metric, dict[str, Predictions], dict[str, Predictions]]:
    """Return the metric and each side's predictions by filter. A table has one, with no name."""
    files = []
    for side, path in enumerate(paths):
        columns = wanted[side]
        if source := arguments.references:
            wanted[side] = columns | {"reference": [JOINED_REFERENCE]}
        files.append(_read_file(path, wanted[side], arguments.encoding))
        if source:
            asked = {part: columns[part] for part in ("id", "reference")}
            table = _read_file(Path(source), asked, arguments.encoding)
            files[side] = add_references(files[side], asked, source, table)
    kinds = set(map(harness_logs.is_harness_log, files))
    if len(kinds) > 1:
        raise UsageError("one file is a sample log, and the other a table: give two of a kind")
    if kinds == {True}:
        better = arguments.better and arguments.better == "higher"
        logs = {f"the baseline {paths[0]}": files[0], f"the variant {paths[1]}": files[1]}
        logged = harness_logs.choose_metric(logs, arguments.metric, better)
        before, after = (harness_logs.read_log(records, logged) for records in files)
        return logged.metric, before, after
    if arguments.metric is None or is_users_metric(arguments.metric):
        raise UsageError(
            "say how to score the predictions, by a built-in metric such as --metric wer"
        )
    metric = find_metric(arguments.metric)
    if metric.drift or not reads_texts(metric.name):
        raise UsageError(f"{metric.name} does not compare two texts: judge it with `evalkit run`")
    if metric.logarithmic:
        raise UsageError("perplexity needs log-likelihoods: give two lm-eval sample logs")
    before, after = (
        {"": read_prediction_table(str(path), records, columns, metric)}
        for path, records, columns in zip(paths, files, wanted, strict=True)
    )
    return metric, before, after


def _read_file(path: Path, columns: dict[str, list[str]], encoding: str) -> list[Record]:
    if not path.exists():
        raise EvalkitError(f"{path} does not exist: give a table or a sample log")
    data = Data(str(path) if path.suffix else str(path.absolute()), columns, None, 0, False)
    try:
        records = list(read_records(replace(data, encoding=encoding), default_cache_dir()))
    except EvalkitError as error:
        raise type(error)(_with_flags(str(error))) from None
    if not records:
        raise EvalkitError(f"{path} has no rows")
    return records


def _choose_filters(
    before: list[str], after: list[str], asked: str | None
) -> tuple[list[str], list[str]]:
    """Return the filters to judge, and those that should be judged but are in one log only."""
    shared = [name for name in before if name in after]
    if not shared:
        raise EvalkitError(
            f"the logs have no filter in common ({', '.join(before)} against {', '.join(after)}): "
            "make both with one version of the task"
        )
    if asked is None:
        return shared, [name for name in before + after if name not in shared]
    if asked not in shared:
        advice = suggest(asked, shared) if any(shared) else "only a sample log has filters"
        raise UsageError(f"--filter {asked} is not in both files: {advice}")
    return [asked], []
