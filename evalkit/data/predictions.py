"""Reads another runtime's predictions from a table."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evalkit.data import parts
from evalkit.data.column_names import deep_paths
from evalkit.data.columns import Cells, find_columns, read_cell
from evalkit.data.rows import refuse_blank
from evalkit.data.sample import BadRowError, Record
from evalkit.data.transcripts import drop_times
from evalkit.errors import EvalkitError, UsageError
from evalkit.files import digest
from evalkit.gate.metrics import Metric

# Where the batch results of OpenAI, vLLM and Anthropic hold a reply.
_REPLIES = [
    f"{body}{reply}"
    for body in ("response.body.", "response.", "")
    for reply in ("choices[0].message.content", "choices[0].text", "output[-1].content[0].text")
] + ["result.message.content[-1].text"]
PREDICTION_NAMES = [
    "prediction", "pred", "pred_text", "hypothesis", "hyp", *_REPLIES, "output", "response",
    "completion",
]  # fmt: skip
JOINED_REFERENCE = "reference_in_the_table"
_SPAN = ("offset", "start", "start_time", "channel", parts.CHANNEL)
_PREDICTION_WORD = re.compile(r"(^|_)(predictions?|predicted|preds?|hypothesis|hyp|output)(\d|_|$)")


@dataclass(frozen=True)
class Predicted:
    reference: Any
    prediction: Any
    group: str | None = None
    # Hashes of what was asked, and of the prompt that it was put in, where the file has them.
    question: str | None = None
    prompt: str | None = None
    # Where a log has scored the sample itself.
    counts: list[float] | None = None
    chance: float = 0.0


@dataclass
class Predictions:
    by_id: dict[str, Predicted] = field(default_factory=dict)
    # Each bad row's place and fault, and the ids that are known of them.
    problems: list[str] = field(default_factory=list)
    bad_ids: set[str] = field(default_factory=set)


def collect(
    records: Iterable[Record],
    id_column: str,
    read: Callable[[Cells], Predicted],
    paths: Sequence[str] = (),
) -> Predictions:
    predictions = Predictions()
    for record in records:
        row = parts.spread_fields(record.fields, False, paths)
        name = parts.read_name(row.get(id_column))
        try:
            if record.problem or name is None:
                raise BadRowError(record.problem or f"no {id_column}")
            if name in predictions.by_id:
                raise BadRowError(f"the id {name} is there twice")
            predictions.by_id[name] = read(row)
        except BadRowError as error:
            predictions.problems.append(f"{record.where}: {error}")
            if name:
                predictions.bad_ids.add(name)
    return predictions


def read_prediction_table(
    source: str, records: list[Record], wanted: dict[str, list[str]], metric: Metric
) -> Predictions:
    """Read predictions by id. `wanted` has the columns' usual names, or the one the user gave."""
    paths = deep_paths(wanted)
    rows = [parts.spread_fields(record.fields, False, paths) for record in records]
    columns = find_columns(
        rows, wanted, source, flag="--{}-column NAME", optional={"group", "input"}
    )
    if len(wanted["prediction"]) > 1:
        _refuse_second_prediction(source, rows, columns)
    # A context or a clip's offset may be all that tells two rows apart, but a latency does not.
    inputs = {*wanted["input"], *_SPAN, *filter(parts.is_choice_column, rows[0])}
    inputs -= {columns[part] for part in ("id", "prediction", "reference")}

    def read(row: Cells) -> Predicted:
        cells = {part: read_cell(row, column) for part, column in columns.items()}
        for part in ("reference", "prediction"):
            if cells[part] is None:
                raise BadRowError(f"no {columns[part]}")
        reference = parts.read_texts(cells["reference"], columns["reference"])
        if not metric.counts_errors:  # a silent clip has a blank transcript
            refuse_blank(reference, columns["reference"], metric.name in ("f1", "exact_match"))
        asked = {name: cell for name, cell in row.items() if name in inputs}
        said = parts.read_text_part(cells["prediction"], columns["prediction"])
        if metric.counts_errors:
            said, *reference = map(drop_times, (said, *reference))
        # Two runtimes may spell an accent as one character or as two.
        said, *reference = (unicodedata.normalize("NFC", text) for text in (said, *reference))
        return Predicted(
            reference,
            said,
            parts.read_name(cells.get("group")),
            digest(asked, reference) if cells.get("input") else None,
        )

    return collect(records, columns["id"], read, paths)


def add_references(
    records: list[Record], wanted: dict[str, list[str]], source: str, table: list[Record]
) -> list[Record]:
    """Give each record the reference that another table has for its id."""
    asked = {part: wanted[part] for part in ("id", "reference")}
    paths = deep_paths(asked)

    def read(records: list[Record], *parts_read: str) -> list[list[Any]]:
        rows = [parts.spread_fields(record.fields, False, paths) for record in records]
        names = {part: asked[part] for part in parts_read}
        columns = find_columns(rows, names, source, flag="--{}-column NAME", optional=())
        return [[row.get(columns[part]) for part in parts_read] for row in rows]

    references: dict[str | None, Any] = {}
    for record, (name, reference) in zip(table, read(table, "id", "reference"), strict=True):
        if record.problem:
            raise EvalkitError(f"{record.where}: {record.problem}")
        if references.setdefault(parts.read_name(name), reference) != reference:
            raise EvalkitError(f"{record.where}: the id {name} is there twice: keep one")
    return [
        replace(
            record, fields=record.fields | {JOINED_REFERENCE: references.get(parts.read_name(name))}
        )
        for record, (name,) in zip(records, read(records, "id"), strict=True)
    ]


def _refuse_second_prediction(source: str, rows: list[Cells], columns: dict[str, str]) -> None:
    chosen = columns["prediction"]
    for name in dict.fromkeys(name for row in rows for name in row):
        is_read = name in columns.values() or chosen.startswith((f"{name}.", f"{name}["))
        if is_read or not (name in PREDICTION_NAMES or _PREDICTION_WORD.search(name)):
            continue
        predictions, others = ([str(row.get(key) or "") for row in rows] for key in (chosen, name))
        # Numbers beside texts are a count or a time, and fractions beside classes are scores.
        if any(others) and predictions != others and _kind_of(predictions) == _kind_of(others):
            raise UsageError(
                f"{source} has two columns of predictions, {chosen} and {name}: say which with "
                "--prediction-column NAME, or BASELINE_NAME,VARIANT_NAME"
            )


def _kind_of(cells: list[str]) -> str:
    for kind, form in (("whole", r"-?\d*(\.0)?"), ("number", r"[-\d.e]*")):
        if all(re.fullmatch(form, cell.strip()) for cell in cells):
            return kind
    return "text"
