"""Reads a classifier's classes, and matches the data's labels to them by name or by number."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from evalkit.data.parts import label_key
from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError
from evalkit.runtimes.runtime import Forward, Runtime
from evalkit.tasks.task import Inputs, Prediction, Task

_SHOWN = 10


class Classifier(Task):
    """Picks among its `classes` by the logits of one forward pass."""

    # How many of the best classes a prediction lists. With 0, it is the best one itself.
    depth = 0

    def match(self, baseline: Any) -> None:
        self.classes = respell(self.classes, baseline.classes)

    def ask(self, runtime: Runtime, batch: Inputs) -> Any:
        return runtime.forward(Forward(batch))[0].cpu()

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        predictions = []
        for row in output:
            ranking = row.argsort(descending=True, stable=True)
            best = [self.classes[number] for number in ranking[: self.depth or 1]]
            value = best if self.depth else best[0]
            predictions.append(Prediction(value, finite=bool(row.isfinite().all())))
        return predictions


def read_classes(config: Any, labels: list[Any] | None) -> list[str]:
    count = config.num_labels
    if count < 2 or config.problem_type not in (None, "single_label_classification"):
        raise EvalkitError("this task takes a model that picks one of several classes")
    classes = [str(name) for name in labels or (config.id2label[i] for i in range(count))]
    if len({label_key(name) for name in classes}) != count or len(classes) != count:
        raise EvalkitError(f"give labels=[...]: {count} different names, in the model's order")
    return classes


def name_labels(samples: list[Sample], classes: list[str], *others: dict[str, str]) -> list[Sample]:
    """Spell each reference as the model does. `others` are more ways to read all labels."""
    by_name = {label_key(name): name for name in classes}
    by_number = {str(number): name for number, name in enumerate(classes)}
    by_truth = dict(zip(("false", "true"), classes, strict=True)) if len(classes) == 2 else {}
    labels = {label_key(sample.reference) for sample in samples}
    readings = [by_name, by_number, by_truth, *others]
    names = next((reading for reading in readings if labels <= reading.keys()), None)
    if names is None:
        unmatched = labels.difference(*readings) or labels
        where = next(s.id for s in samples if label_key(s.reference) in unmatched)
        raise EvalkitError(
            f"the data's labels ({list_some(sorted(unmatched))}; see {where}) are not the model's "
            f"({list_some(classes)}): fix them, or name the model's classes in order with "
            "labels=[...]"
        )
    return [replace(s, reference=names[label_key(s.reference)]) for s in samples]


def respell(classes: list[str], baselines: Collection[str]) -> list[str]:
    """Return another checkpoint's classes as the baseline spells them."""
    spelled = {label_key(name): name for name in baselines}
    if {label_key(name) for name in classes} != spelled.keys():
        raise EvalkitError(
            f"its classes ({list_some(classes)}) are not the baseline's ({list_some(baselines)}): "
            "name both in order with labels=[...]"
        )
    return [spelled[label_key(name)] for name in classes]


def list_some(names: Iterable[str]) -> str:
    names = [name.partition(",")[0][:40] for name in names]
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more
