"""One result, as reports and `evalkit.run` give it. docs/reference.md describes each field."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from pydantic import GetPydanticSchema

from evalkit.gate.verdict import Judgement, Verdict
from evalkit.results.details import Details

# A stored row keeps its details as they are, whichever release wrote them.
_UNCHECKED = GetPydanticSchema(lambda _, schema_of: schema_of(Any))
# Programs may read a CSV file's columns by their places, so these keep theirs.
_FIRST_COLUMNS = (
    "id", "variant", "model", "task", "data", "metric", "reference", "device", "dtype", "threads",
    "batch_size", "baseline", "value", "loss", "loss_low", "loss_high", "loss_unit", "budget",
    "speedup", "speedup_low", "speedup_high", "samples", "samples_planned", "samples_needed",
    "accuracy_verdict", "verdict", "reason", "notes", "baseline_variant", "workload", "memory",
    "confidence", "throughput", "baseline_throughput", "throughput_unit", "check", "frontier",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Row(Judgement):
    """A row is a judgement, together with what was measured for it."""

    id: str
    variant: str
    model: str
    task: str
    data: str
    metric: str
    reference: str
    device: str
    dtype: str | None = None
    threads: int | None = None
    batch_size: int
    loss_unit: str
    # None for a suite that has none for its mean.
    budget: float | None
    samples: int = 0
    samples_planned: int
    accuracy_verdict: Verdict = Verdict.ERROR
    baseline_variant: str = "none"
    workload: str | None = None
    # On the timed batches, in audio seconds, tokens or samples per second.
    throughput: float | None = None
    baseline_throughput: float | None = None
    throughput_unit: str | None = None
    # Its name in a suite.
    check: str | None = None
    # The share of the audio whose references the model in `reference` wrote.
    model_labelled: float = 0.0
    baseline_size: int | None = None
    bits_per_weight: float | None = None
    # These are set by a report, which sees its rivals.
    frontier: bool | None = None
    smallest: bool | None = None
    details: Annotated[Details, _UNCHECKED] = field(default_factory=lambda: Details())

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in COLUMNS}


@dataclass(frozen=True, kw_only=True)
class SuiteRow(Row):
    """A suite's row holds its one decision, and stands for the rows of its checks."""

    # Its checks' rows, by name. One that has not run is None.
    checks: dict[str, Row | None]
    timed_check: str


COLUMNS = [*dict.fromkeys([*_FIRST_COLUMNS, *(field.name for field in fields(Row))])]
