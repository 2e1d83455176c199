"""Another runtime's predictions: a table, or a sample log of lm-evaluation-harness."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalkit.data import parts
from evalkit.data.columns import find_columns
from evalkit.data.sample import BadRowError, Record
from evalkit.data.selection import describe_problems
from evalkit.data.tables import read_table
from evalkit.errors import EvalkitError, UsageError, suggest

_COLUMNS = {
    "key": ["id", "utt_id", "utterance_id", "idx", "audio_filepath", "file", "path"],
    "reference": ["reference", "references", "ref", "target", "label", "answers", "answer", "text"],
    "prediction": ["prediction", "pred", "pred_text", "hypothesis", "hyp", "output"],
    "group": ["group", "speaker", "speaker_id", "doc"],
}
# For each of our metrics, the harness's names for it.
_LOGGED = {
    "accuracy": ["acc", "acc_norm"],
    "exact_match": ["exact_match", "em"],
    "f1": ["f1"],
    "perplexity": ["word_perplexity"],
    "bleu": ["bleu"],
    "chrf": ["chrf"],
}


@dataclass(frozen=True)
class Predicted:
    reference: Any
    prediction: Any
    group: str | None = None
    # Where a log has scored the sample itself.
    counts: list[float] | None = None
    chance: float = 0.0


def read_predictions(
    path: Path, metric: str | None, cache_dir: str
) -> tuple[str, dict[str, Predicted]]:
    """The metric, which a log may choose, and the predictions by id."""
    if not path.is_file():
        raise EvalkitError(f"{path} is not a file: give a table or a sample log")
    records = list(read_table(path, {n for names in _COLUMNS.values() for n in names}, cache_dir))
    if not records:
        raise EvalkitError(f"{path} has no rows")
    rows = [parts.spread_fields(record.fields, False) for record in records]
    if any("doc_id" in row and "filtered_resps" in row for row in rows):
        metric, field = _logged_metric(path, next(row for row in rows if row), metric)
        first_filter = next(row for row in rows if row).get("filter")
        pairs = [
            p
            for p in zip(records, rows, strict=True)
            if p[1].get("filter", first_filter) == first_filter
        ]
        return metric, _by_id(pairs, lambda row: _read_logged(row, metric, field))
    if metric is None:
        raise UsageError("say how to score the predictions, such as --metric wer")
    columns = find_columns(rows, _COLUMNS, str(path), advise=False)
    return metric, _by_id(
        list(zip(records, rows, strict=True)), lambda row: _read_row(row, columns)
    )


def _by_id(pairs: list[tuple[Record, dict[str, Any]]], read: Any) -> dict[str, Predicted]:
    found: dict[str, Predicted] = {}
    problems = []
    for record, row in pairs:
        try:
            if record.problem:
                raise BadRowError(record.problem)
            name, predicted = read(row)
            if found.setdefault(name, predicted) is not predicted:
                raise BadRowError(f"the id {name} is there twice")
        except BadRowError as error:
            problems.append(f"{record.where}: {error}")
    if problems:
        raise EvalkitError(describe_problems(problems, ""))
    return found


def _read_row(row: dict[str, Any], columns: dict[str, str]) -> tuple[str, Predicted]:
    for part, column in columns.items():
        if part != "group" and row.get(column) is None:
            raise BadRowError(f"no {column}")
    if (name := parts.read_name(row[columns["key"]])) is None:
        raise BadRowError(f"{columns['key']} is empty")
    return name, Predicted(
        parts.read_texts(row[columns["reference"]], columns["reference"]),
        parts.read_text_part(row[columns["prediction"]], columns["prediction"]),
        parts.read_name(row.get(columns.get("group", ""))),
    )


def _logged_metric(path: Path, row: dict[str, Any], asked: str | None) -> tuple[str, str]:
    present = [(ours, name) for ours, names in _LOGGED.items() for name in names if name in row]
    for ours, name in present:
        if asked in (None, ours, name):
            return ours, name
    choices = suggest(asked or "", [name for _, name in present])
    raise UsageError(f"{path} does not log --metric {asked or 'that evalkit knows'}: {choices}")


def _read_logged(row: dict[str, Any], metric: str, field: str) -> tuple[str, Predicted]:
    try:
        name, value = str(row["doc_id"]), row[field]
        if metric in ("bleu", "chrf"):
            return name, Predicted(
                parts.read_texts(value[0], field), parts.read_texts(value[1], field)[0]
            )
        counts = (
            [-float(value[0]), float(value[1])] if metric == "perplexity" else [float(value), 1]
        )
    except (KeyError, IndexError, TypeError, ValueError):
        raise BadRowError(f"it has no doc_id, or no usable {field}") from None
    if metric != "perplexity" and (counts[0] < 0 or counts[0] > 1):
        raise BadRowError(f"its {field} is not between 0 and 1")
    choices = len(answers) if isinstance(answers := row.get("filtered_resps"), list) else 0
    chance = 1 / choices if metric == "accuracy" and choices > 1 else 0.0
    return name, Predicted([row.get("doc"), row.get("target")], None, None, counts, chance)
