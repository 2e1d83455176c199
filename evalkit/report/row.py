"""One result, as reports and `evalkit.run` give it. docs/reference.md describes each field."""

from dataclasses import dataclass, field
from typing import Any

from evalkit.gate.verdict import Verdict


@dataclass(frozen=True, kw_only=True)
class Row:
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
    baseline: float | None = None
    value: float | None = None
    loss: float | None = None
    loss_low: float | None = None
    loss_high: float | None = None
    loss_unit: str
    # None for a suite that has none for its mean.
    budget: float | None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    samples: int = 0
    samples_planned: int
    samples_needed: int | None = None
    accuracy_verdict: Verdict
    verdict: Verdict
    reason: str
    notes: list[str] = field(default_factory=list)
    baseline_variant: str = "none"
    workload: str | None = None
    memory: float | None = None
    # Of its bounds: more than was asked for, where tries share the error rate.
    confidence: float | None = None
    # On the timed batches, in audio seconds, tokens or samples per second.
    throughput: float | None = None
    baseline_throughput: float | None = None
    throughput_unit: str | None = None
    # Its name in a suite.
    check: str | None = None
    # Set by a report, which sees its rivals.
    frontier: bool | None = None
    details: dict[str, Any] = field(default_factory=dict)
