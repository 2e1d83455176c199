"""Sequence classification, with labels matched to the model's by name."""

from dataclasses import replace
from typing import Any

import transformers

from evalkit.data.parts import label_key
from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError
from evalkit.files import digest
from evalkit.runtimes.runtime import Forward, Runtime
from evalkit.scoring.counters import guessing_score
from evalkit.tasks.task import Inputs, Prediction, Setting
from evalkit.tasks.text import TextTask

_SPECIAL_TOKENS = 8


class Classify(TextTask):
    model_class = transformers.AutoModelForSequenceClassification

    def __init__(self, setting: Setting, labels: list[Any] | None) -> None:
        super().__init__(setting)
        count = self.config.num_labels
        if count < 2 or self.config.problem_type not in (None, "single_label_classification"):
            raise EvalkitError("task=classify takes a model that picks one of several classes")
        self.classes = [str(n) for n in labels or (self.config.id2label[i] for i in range(count))]
        if len({label_key(name) for name in self.classes}) != count or len(self.classes) != count:
            raise EvalkitError(f"give labels=[...]: {count} different names, in the model's order")
        self._max_length = min(self.max_tokens, self.tokenizer.model_max_length)

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        samples = [self._note_cut(sample) for sample in samples]
        if samples[0].reference is None:
            return samples
        labels = [label_key(sample.reference) for sample in samples]
        by_name = {label_key(name): name for name in self.classes}
        by_number = {str(number): name for number, name in enumerate(self.classes)}
        by_truth = dict(zip(("false", "true"), self.classes, strict=False))
        readings = [by_name, by_number, *([by_truth] if len(self.classes) == 2 else [])]
        names = next((reading for reading in readings if set(labels) <= reading.keys()), None)
        if names is None:
            odd = set(labels) - by_name.keys() - by_number.keys() or set(labels)
            where = next(s.id for s in samples if label_key(s.reference) in odd)
            raise EvalkitError(
                f"the data's labels ({', '.join(sorted(odd)[:10])}; see {where}) are not the "
                f"model's ({', '.join(self.classes[:10])}): fix them, or name the model's classes "
                "in order with labels=[...]"
            )
        self.chance = guessing_score(self.setting.metric, labels)
        return [replace(s, reference=names[label_key(s.reference)]) for s in samples]

    def match(self, baseline: Any) -> None:
        spelled = {label_key(name): name for name in baseline.classes}
        if {label_key(name) for name in self.classes} != spelled.keys():
            raise EvalkitError(
                f"its classes ({', '.join(self.classes[:10])}) are not the baseline's "
                f"({', '.join(baseline.classes[:10])}): name both in order with labels=[...]"
            )
        self.classes = [spelled[label_key(name)] for name in self.classes]

    def adapt(self, model: Any) -> None:
        if getattr(model.config, "pad_token_id", None) is None:  # a decoder finds its end by it
            model.config.pad_token_id = self.tokenizer.pad_token_id

    def prepare(self, samples: list[Sample]) -> Inputs:
        texts = map(list, zip(*map(_texts, samples), strict=True))
        options = {"padding": True, "truncation": True, "max_length": self._max_length}
        return dict(self.tokenizer(*texts, return_tensors="pt", **options))

    def ask(self, runtime: Runtime, batch: Inputs) -> Any:
        return runtime.forward(Forward(batch))[0].cpu()

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        return [
            Prediction(self.classes[int(row.argmax())], finite=bool(row.isfinite().all()))
            for row in output
        ]

    def describe(self) -> dict[str, Any]:
        return {"classes": self.classes, "max_length": self._max_length}

    def _note_cut(self, sample: Sample) -> Sample:
        texts = _texts(sample)
        # No tokenizer makes more than a token of each byte, and most texts are short.
        is_short = len("".join(texts).encode()) + _SPECIAL_TOKENS <= self._max_length
        if is_short or len(self.tokenizer(*texts, verbose=False).input_ids) <= self._max_length:
            return sample
        kept = self.tokenizer(*texts, truncation=True, max_length=self._max_length).input_ids
        return replace(sample, cut=True, same_as=digest(kept))


def _texts(sample: Sample) -> list[str]:
    return [sample.input[part] or "" for part in ("text", "pair") if part in sample.input]
