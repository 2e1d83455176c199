"""Sequence classification, with labels matched to the model's by name."""

from dataclasses import replace
from typing import Any

import transformers

from evalkit.data.sample import Sample
from evalkit.files import digest
from evalkit.scoring.counters import guessing_score
from evalkit.tasks.labels import Classifier, name_labels, read_classes
from evalkit.tasks.task import Inputs, Setting
from evalkit.tasks.text import TextTask

_SPECIAL_TOKENS = 8


class Classify(Classifier, TextTask):
    model_class = transformers.AutoModelForSequenceClassification

    def __init__(self, setting: Setting, labels: list[Any] | None) -> None:
        super().__init__(setting)
        self.classes = read_classes(self.config, labels)
        self._max_length = min(self.max_tokens, self.tokenizer.model_max_length)

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        samples = [self._note_truncation(sample) for sample in samples]
        if samples[0].reference is None:
            return samples
        samples = name_labels(samples, self.classes)
        self.chance = guessing_score(self.setting.metric, [s.reference for s in samples])
        return samples

    def adapt(self, model: Any) -> None:
        if getattr(model.config, "pad_token_id", None) is None:  # a decoder finds its end by it
            model.config.pad_token_id = self.tokenizer.pad_token_id

    def prepare(self, samples: list[Sample]) -> Inputs:
        texts = map(list, zip(*map(_texts, samples), strict=True))
        options = {"padding": True, "truncation": True, "max_length": self._max_length}
        return dict(self.tokenizer(*texts, return_tensors="pt", **options))

    def describe(self) -> dict[str, Any]:
        return {"classes": self.classes, "max_length": self._max_length}

    def _note_truncation(self, sample: Sample) -> Sample:
        texts = _texts(sample)
        # No tokenizer makes more than a token of each byte, and most texts are short.
        is_short = len("".join(texts).encode()) + _SPECIAL_TOKENS <= self._max_length
        if is_short or len(self.tokenizer(*texts, verbose=False).input_ids) <= self._max_length:
            return sample
        kept = self.tokenizer(*texts, truncation=True, max_length=self._max_length).input_ids
        return replace(sample, cut=True, same_as=digest(kept))


def _texts(sample: Sample) -> list[str]:
    return [sample.input[part] or "" for part in ("text", "pair") if part in sample.input]
