"""A user's own metric: a function of one sample, or a module of the `evaluate` library."""

import inspect
import math
import numbers
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from evalkit.errors import EvalkitError, suggest, summarize
from evalkit.gate.expressions import Formula
from evalkit.gate.metrics import EVALUATE, find_metric
from evalkit.usercode.targets import load_target
from evalkit.usercode.tracing import current_trace

_NUMBER: Any = numbers.Real | np.bool_


class FunctionMetric:
    def __init__(self, target: str) -> None:
        self._function = load_target(target)
        self.higher_is_better = getattr(self._function, "higher_is_better", None)
        if not isinstance(self.higher_is_better, bool):
            name = target.rpartition(":")[2]
            raise EvalkitError(
                f"metric {name} must say which way is better: "
                f"add `{name}.higher_is_better = True`, or False"
            )
        self.formula = str(getattr(self._function, "formula", ""))
        self._names = Formula(self.formula).names if self.formula else []
        if self.formula and not (self.higher_is_better and self._names):
            raise EvalkitError("a formula must use counts, and give a score up to 1 that is best")
        self._metric = find_metric(target, self.higher_is_better, self.formula)
        self._takes_each_text = False

    def fit(self, references: list[Any]) -> None:
        """Where a sample lists its right answers, learn whether the function takes one or all.

        It gets the list only if that lets it tell a right answer from a blank one.
        """
        as_list = as_text = 0.0
        for texts in filter(None, references):
            as_list += self._lead_over_blank(texts, texts)
            as_text += self._lead_over_blank(texts[0], texts)
        self._takes_each_text = as_list <= 0 or as_text > as_list

    def __call__(self, reference: Any, prediction: Any) -> list[float]:
        if not (self._takes_each_text and isinstance(reference, list)):
            return self._count(reference, prediction)
        counts = [self._count(text, prediction) for text in reference or [""]]
        best, first = max(counts, key=self._credit), counts[0]
        if self.formula or not best[1]:
            return best
        # Over the first text's size, so that two sides' counts can be compared.
        return [best[0] * (first[1] / best[1]), first[1]]

    def _lead_over_blank(self, reference: Any, texts: list[str]) -> float:
        def credit(answer: str) -> float:
            try:
                return max(self._credit(self._count(reference, answer)), 0)
            except Exception:  # it takes the other form
                return 0

        return max(credit(texts[0]), credit(" ".join(texts))) - credit("")

    def _credit(self, counts: list[float]) -> float:
        rate = self._metric.rate(np.array([counts]))
        return -math.inf if math.isnan(rate) else rate if self.higher_is_better else 1 - rate

    def _count(self, reference: Any, prediction: Any) -> list[float]:
        result = self._function(reference, prediction)
        if self.formula:
            counts: list[Any] = [isinstance(result, dict) and result.get(n) for n in self._names]
            if isinstance(result, dict) and all(isinstance(n, _NUMBER) and n >= 0 for n in counts):
                return [*map(float, counts)]
            raise EvalkitError(
                f"the metric returned {str(result)[:60]}: its formula needs a dict with a count "
                f"for each of {', '.join(self._names)}"
            )
        try:
            amount, size = map(float, result if isinstance(result, tuple | list) else (result, 1))
        except (TypeError, ValueError):
            amount = size = -1
        if amount < 0 or size < 0 or (self.higher_is_better and amount > size):
            raise EvalkitError(
                f"the metric returned {str(result)[:60]}: return a number from 0 to 1, or "
                "(amount, size) such as (errors, words)"
            )
        return [amount, size]


def split_evaluate(metric: str) -> tuple[str, str]:
    """Split `evaluate:NAME[:KEY]` into its name and its key."""
    name, _, key = metric.removeprefix(EVALUATE).partition(":")
    return name, key


class EvaluateMetric:
    def __init__(self, metric: str) -> None:
        import evaluate

        self._name, self._key = split_evaluate(metric)
        try:
            # In memory and under a name of its own, or parallel jobs would share a file.
            self._module = evaluate.load(
                self._name, keep_in_memory=True, experiment_id=uuid.uuid4().hex
            )
        except Exception as error:
            raise EvalkitError(
                f"evaluate cannot load {self._name} ({summarize(error)}): check the name and the "
                "network, or give a local module's path"
            ) from error
        if (trace := current_trace()) and self._name.endswith(".py"):
            # evaluate imports copies of the script and of its helpers.
            for copy in Path(inspect.getfile(type(self._module))).parent.glob("*.py"):
                trace.add_code(str(Path(self._name).with_name(copy.name)))

    def __call__(self, references: list[Any], predictions: list[Any]) -> float | None:
        try:
            result = self._module.compute(references=references, predictions=predictions)
        except Exception as error:
            raise EvalkitError(
                f"{self._name} does not take this task's predictions ({summarize(error)})"
            ) from error
        scores = {k: float(v) for k, v in result.items() if isinstance(v, numbers.Real)}
        usual = [k for k in (Path(self._name).stem, "score") if k in scores]
        key = self._key or next(iter(usual or (scores if len(scores) == 1 else [])), "")
        if key not in scores:
            raise EvalkitError(
                f"say which of its scores counts, as in metric={EVALUATE}{self._name}:KEY: "
                + suggest(key, scores)
            )
        return scores[key] if math.isfinite(scores[key]) else None
