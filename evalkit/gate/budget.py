"""The allowed loss, with its scale."""

import math
import re
from dataclasses import dataclass

from evalkit.errors import UsageError
from evalkit.gate.metrics import NATS, Metric, scale_of

_BUDGET = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(pp|%|nats)?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Budget:
    amount: float
    unit: str  # "pp": points of the score. "%": a share of the baseline's score. Or "nats".

    def __str__(self) -> str:
        return f"{self.amount:g}{self.unit}"

    @property
    def rate(self) -> float:
        return self.amount / scale_of(self.unit)

    def format_loss(self, loss: float | None) -> str:
        return f"{loss:z.{decimals(self.unit)}f}{self.unit}"

    def worst_rate(self, baseline: float, metric: Metric) -> float:
        """Return the rate at which the budget is just used up."""
        if metric.logarithmic:
            return baseline + math.log1p(self.amount / 100)
        allowed = self.rate * (baseline if self.unit == "%" else 1)
        return baseline - allowed if metric.higher_is_better else baseline + allowed


def usual_budget(metric: Metric) -> str:
    return "0.02nats" if metric.unit == NATS else "2%" if metric.logarithmic else "1pp"


def unit_of(budget: object) -> str:
    """Return a budget's unit. A bare number is in nats, as only KL's budget may be one."""
    return str(budget).lstrip("0123456789. ").strip().lower() or NATS


def parse_budget(text: object, metric: Metric) -> Budget:
    match = _BUDGET.fullmatch(str(text))
    if not match:
        raise UsageError(f"budget={text} is not a budget: write a loss such as 1pp or 2%")
    amount, unit = float(match[1]), (match[2] or "").lower()
    if metric.unit == NATS:
        if unit not in ("", NATS):
            raise UsageError(f"budget={text} does not fit KL: write nats per token, as in 0.02nats")
        return Budget(amount, NATS)
    if unit == NATS or (metric.drift and unit != "pp"):
        raise UsageError(f"budget={text} does not fit {metric.title}: write {usual_budget(metric)}")
    if metric.logarithmic and unit != "%":
        raise UsageError(
            f"budget={text} does not fit {metric.title}, which has no percentage points: "
            f"write {amount:g}% ({metric.title} 30 -> {30 * (1 + amount / 100):g})"
        )
    if not unit:
        start, sign = (90, -1) if metric.higher_is_better else (7.5, 1)
        raise UsageError(
            f"budget={text} is ambiguous: write {amount:g}pp ({metric.title} {start} -> "
            f"{start + sign * amount:g}) or {amount:g}% ({start} -> "
            f"{start * (1 + sign * amount / 100):g})"
        )
    return Budget(amount, unit)


def decimals(unit: str) -> int:
    return 4 if unit == NATS else 2
