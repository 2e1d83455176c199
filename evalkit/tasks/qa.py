"""Extractive question answering. A long context is read in overlapping windows."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
import transformers
from pydantic import Field

from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError
from evalkit.files import digest
from evalkit.runtimes.runtime import Forward, Runtime
from evalkit.scoring.normalizers import normalize_squad
from evalkit.tasks.task import Inputs, Prediction, Setting
from evalkit.tasks.text import TextTask

_QUESTION_TOKENS = 64
_SPECIAL_TOKENS = 4


class Answer(TextTask):
    model_class = transformers.AutoModelForQuestionAnswering
    unit = "questions"

    def __init__(
        self,
        setting: Setting,
        window: int,
        overlap: Annotated[int, Field(ge=0)],
        max_answer_tokens: Annotated[int, Field(ge=1)],
    ) -> None:
        super().__init__(setting)
        self.normalize = normalize_squad
        self._window = min(window, self.max_tokens, self.tokenizer.model_max_length)
        self._overlap, self._max_answer = overlap, max_answer_tokens
        if self._window <= overlap + _QUESTION_TOKENS + _SPECIAL_TOKENS:
            raise EvalkitError(
                f"a window of {self._window} tokens has no room past the question and "
                f"overlap={overlap}: raise window, or lower overlap"
            )

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        self._may_abstain = any(sample.reference == [] for sample in samples)
        return [*map(self._arrange, samples)]

    def prepare(self, samples: list[Sample]) -> Inputs:
        encoded = self.tokenizer(
            [self._cut_question(sample.input["question"].strip()) for sample in samples],
            [sample.input["context"] for sample in samples],
            truncation="only_second",
            max_length=self._window,
            stride=self._overlap,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            padding=True,
        )
        windows = range(len(encoded.input_ids))
        return {
            "in_context": np.array([[p == 1 for p in encoded.sequence_ids(w)] for w in windows]),
            "offsets": np.array(encoded.pop("offset_mapping")),
            "owners": np.array(encoded.pop("overflow_to_sample_mapping")),
            "inputs": {name: torch.tensor(rows) for name, rows in encoded.items()},
        }

    def ask(self, runtime: Runtime, batch: Inputs) -> Any:
        request = Forward(batch["inputs"], ("start_logits", "end_logits"))
        return tuple(logits.float().cpu() for logits in runtime.forward(request))

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        predictions = []
        for owner, sample in enumerate(samples):
            rows = batch["owners"] == owner
            starts, ends = (logits.numpy()[rows] for logits in output)
            inside, offsets = batch["in_context"][rows], batch["offsets"][rows]
            starts_in, ends_in = (np.where(inside, logits, -np.inf) for logits in (starts, ends))
            padded = np.pad(ends_in, ((0, 0), (0, self._max_answer - 1)), constant_values=-np.inf)
            ahead = np.lib.stride_tricks.sliding_window_view(padded, self._max_answer, axis=1)
            spans = np.nan_to_num(starts_in[..., None] + ahead, nan=-np.inf, neginf=-np.inf)
            window, start, extra_tokens = np.unravel_index(spans.argmax(), spans.shape)
            first, last = offsets[window, start, 0], offsets[window, start + extra_tokens, 1]
            text = sample.input["context"][first:last]
            if self._may_abstain and (starts[:, 0] + ends[:, 0]).min() > spans.max():
                text = ""
            finite = bool(np.isfinite(starts[inside] + ends[inside]).all())
            predictions.append(Prediction(text.strip(), finite=finite))
        return predictions

    def describe(self) -> dict[str, Any]:
        cut_at = f"a question's first {_QUESTION_TOKENS} tokens"
        return {"window": self._window, "may_abstain": self._may_abstain, "cut_at": cut_at}

    def _arrange(self, sample: Sample) -> Sample:
        question = sample.input["question"].strip()
        is_cut = self._cut_question(question) != question
        return replace(sample, digest=digest(sample.digest, self._may_abstain), cut=is_cut)

    def _cut_question(self, question: str) -> str:
        encoded = self.tokenizer(question, add_special_tokens=False, return_offsets_mapping=True)
        offsets = encoded.offset_mapping
        return question[: offsets[_QUESTION_TOKENS][0]] if offsets[_QUESTION_TOKENS:] else question
