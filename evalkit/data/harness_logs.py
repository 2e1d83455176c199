"""Reads the sample logs of lm-evaluation-harness, which score each document themselves."""

import functools
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

from evalkit.data import parts
from evalkit.data.columns import Cells
from evalkit.data.predictions import Predicted, Predictions, collect
from evalkit.data.sample import BadRowError, Record, column_key
from evalkit.errors import UsageError, suggest
from evalkit.files import digest
from evalkit.gate.metrics import METRICS, Metric

# The harness's names for our metrics. With no metric asked for, the first that a log has counts.
_ALIASES = {
    "acc": "accuracy",
    "acc_norm": "accuracy",
    "exact_match": "exact_match",
    "em": "exact_match",
    "f1": "f1",
    "word_perplexity": "perplexity",
    "byte_perplexity": "perplexity",
    "perplexity": "perplexity",
    "bleu": "bleu",
    "chrf": "chrf",
}
_HIGHER_IS_BETTER = re.compile(r"(^|_)(acc|accuracy|em|match|f1|rouge\w*|pass|verify)($|_|@)")
_NO_SCORES = {
    "doc_id",
    "doc",
    "target",
    "arguments",
    "resps",
    "filtered_resps",
    "filter",
    "metrics",
}


@dataclass(frozen=True)
class LoggedMetric:
    field: str
    metric: Metric
    # A perfect document's score: 1, or 100 for a percentage.
    scale: float = 1.0


def is_harness_log(records: list[Record]) -> bool:
    return any("doc_id" in r.fields and "filtered_resps" in r.fields for r in records)


def choose_metric(
    logs: dict[str, list[Record]], asked: str | None, higher_is_better: bool | None
) -> LoggedMetric:
    """Choose a metric that every log holds, asked for by evalkit's name or by the harness's."""
    for source, records in logs.items():
        cells = (cell for record in records for cell in record.fields.items())
        scores = (n for n, value in cells if n not in _NO_SCORES and not isinstance(value, str))
        names = list(dict.fromkeys(scores))
        if not names:
            raise UsageError(f"{source} has no scores as numbers: give the log as it was written")
        names.sort(key=lambda name: [*_ALIASES, name].index(name))
        aliased = [name for name in names if asked in (None, _ALIASES.get(name))]
        matches = [asked] if asked in names else aliased
        if not matches:
            raise UsageError(
                f"{source} does not log --metric {asked}: {suggest(asked or '', names)}"
            )
        asked = field = matches[0]
    if field in _ALIASES:
        metric = METRICS[_ALIASES[field]]
        keeps_title = field in ("acc", "em")
        return LoggedMetric(
            field, metric if keeps_title or field == metric.name else replace(metric, title=field)
        )
    if higher_is_better is None and not _HIGHER_IS_BETTER.search(field.lower()):
        raise UsageError(f"say which way {field} is better: add --better higher, or --better lower")
    values = [r.fields.get(field) for records in logs.values() for r in records]
    is_percent = any(isinstance(value, int | float) and value > 1 for value in values)
    is_higher = higher_is_better is not False
    metric = Metric(field, field, is_higher, floor=METRICS["accuracy"].floor)
    return LoggedMetric(field, metric, 100 if is_percent else 1)


def read_log(records: list[Record], logged: LoggedMetric) -> dict[str, Predictions]:
    """Return the predictions by filter. An older log names none, but has a block for each."""
    filters: dict[str, list[Record]] = defaultdict(list)
    repeats = set(
        Counter(str(r.fields["doc_id"]) for r in records if "doc_id" in r.fields).values()
    )
    has_blocks = len(repeats) == 1 and repeats != {1}
    seen: Counter[str] = Counter()
    for record in (record for record in records if not record.problem):
        seen[name := str(record.fields.get("doc_id"))] += 1
        unnamed = f"block {seen[name]}" if has_blocks else "none"
        filters[str(record.fields.get("filter", unnamed))].append(record)
    damaged = [record for record in records if record.problem]
    read = functools.partial(_read_document, logged)
    return {name: collect(rows + damaged, "doc_id", read) for name, rows in filters.items()}


def _read_document(logged: LoggedMetric, row: Cells) -> Predicted:
    field, name = logged.field, logged.metric.name
    value, answers = row.get(column_key(field)), row.get("filtered_resps")
    document, requests = row.get("doc"), row.get("arguments")
    # Its first argument is the prompt. The others are how it was decoded, which may differ.
    prompts = [r.get("arg_0") for r in requests.values()] if isinstance(requests, dict) else None
    prompt = row.get("prompt_hash") or (digest(prompts) if prompts else None)
    question = digest(document, prompt) if document else None
    try:
        if name in ("bleu", "chrf"):
            texts = parts.read_texts(value[0], field), parts.read_texts(value[1], field)[0]  # type: ignore[index]
            return Predicted(*texts, None, question, prompt)
        counts = read_counts(value, logged)
    except (IndexError, KeyError, TypeError, ValueError):
        raise BadRowError(f"its {field} is not a score for this document alone") from None
    if (
        not logged.metric.logarithmic
        and not 0 <= counts[0] <= counts[1]
        and math.isfinite(counts[0])
    ):
        raise BadRowError(f"its {field} is not between 0 and {logged.scale:g}")
    choices = len(answers) if isinstance(answers, list) else 0
    chance = 1 / choices if name == "accuracy" and choices > 1 else 0.0
    reference = [document, row.get("target")]
    return Predicted(reference, None, None, question, prompt, counts, chance)


def read_counts(value: Any, logged: LoggedMetric) -> list[float]:
    if logged.metric.logarithmic:  # a log-likelihood, alone or with its length
        likelihood, size = value if isinstance(value, list | tuple) else (value, 1)
        return [-float(likelihood), float(size)]
    if isinstance(value, list) and all(isinstance(item, bool) for item in value):
        return [sum(value), len(value)]
    return [float(value) / logged.scale, 1]
