"""Scores how alike two texts are, by their embeddings."""

import math
from dataclasses import replace
from typing import Any

from evalkit.data.sample import Sample
from evalkit.runtimes.runtime import Runtime
from evalkit.tasks.embedding import EmbeddingTask, Pooling
from evalkit.tasks.task import Inputs, Prediction, Setting

# Past this, two runs of one model differ by rounding.
_DIGITS = 6


class Similarity(EmbeddingTask):
    def __init__(self, setting: Setting, pooling: Pooling, prompt: str) -> None:
        super().__init__(setting, pooling)
        self._prompt = self.find_prompt(prompt)

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        return [
            replace(s, cut=any(self.is_cut(text, self._prompt) for text in s.input.values()))
            for s in samples
        ]

    def prepare(self, samples: list[Sample]) -> Inputs:
        texts = [sample.input[part] for part in ("first", "second") for sample in samples]
        return self.tokenize(texts, self._prompt)

    def ask(self, runtime: Runtime, batch: Inputs) -> Any:
        first, second = self.embed(runtime, batch).chunk(2)
        return (first * second).sum(dim=-1).tolist()

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        return [Prediction(round(score, _DIGITS), finite=math.isfinite(score)) for score in output]

    def plain(self, value: Any) -> Any:
        return value

    def work(self, samples: list[Sample], predictions: list[Prediction]) -> float:
        return 2 * len(samples)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"prompt": self._prompt.text}
