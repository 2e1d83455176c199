"""Scores the assistant's turns of conversations, teacher-forced under the chat template."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from evalkit.data.sample import BadRowError, Sample
from evalkit.errors import EvalkitError
from evalkit.files import digest
from evalkit.tasks.chat_answers import write_answers
from evalkit.tasks.chat_template import ChatTemplate
from evalkit.tasks.perplexity import SHORT_TOKENS, TeacherForced, Workload
from evalkit.tasks.task import Decoding, Setting
from evalkit.tasks.text import arrange_each

# Each scored token holds a row of logits on both sides, so a longer conversation scores a draw.
_MOST_SCORED = 8192


class Chat(TeacherForced):
    longest_batched = _MOST_SCORED // 2

    def __init__(
        self,
        setting: Setting,
        max_length: Annotated[int, Field(ge=2)] | None,
        system: str | None,
        chat_options: dict[str, Any] | None,
        workload: Workload = "forward",
        prompt_tokens: Annotated[int, Field(ge=1)] = 64,
        new_tokens: Annotated[int, Field(ge=2)] = 32,
    ) -> None:
        super().__init__(setting, workload, Decoding(prompt_tokens, new_tokens))
        self._template = ChatTemplate(self.tokenizer, system, chat_options, "use task=perplexity")
        self._longest = self.limit_length(max_length)
        self._lost_ends: set[int] = set()

    def match(self, baseline: Any) -> None:
        super().match(baseline)
        self._lost_ends = {*baseline.read_end_tokens()} - {*self.read_end_tokens()}

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        arranged = arrange_each(samples, self._arrange)
        targets = [token for sample in arranged for token in sample.input["targets"]]
        if lost := self._lost_ends.intersection(targets):  # no score would show it
            raise EvalkitError(
                f"the checkpoint does not stop at {self.tokenizer.decode(min(lost))}, which ends "
                f"the baseline's answers: add {min(lost)} to eos_token_id in its "
                "generation_config.json"
            )
        self.note_frequencies(targets)
        return arranged

    def _arrange(self, sample: Sample) -> Sample:
        (turns, tools), answer = self._template.read(sample.input), sample.input.get("target")
        if answer and turns[-1]["role"] != "assistant":
            turns = [*turns, {"role": "assistant", "content": answer}]
        texts = [text for pair in write_answers(self._template, turns, tools) for text in pair]
        encoded = self.tokenizer(
            "".join(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ends = np.array([end for _, end in encoded["offset_mapping"]])
        edges = np.searchsorted(ends, np.cumsum([*map(len, texts)]), side="right")
        is_scored = np.zeros(len(ends), dtype=bool)
        for first, after in edges.reshape(-1, 2)[:-1]:
            # With the token after it, by which the model ends its turn.
            is_scored[first : after + 1] = True
        if not is_scored.any():
            raise BadRowError(
                "it has no answer to score: for prompts alone, use task=generate reference=baseline"
            )
        if not (places := np.flatnonzero(is_scored[1 : self._longest + 1]).tolist()):
            limit = self.cut_at or f"the model's context of {self.max_tokens:,} tokens"
            remedy = ": raise it" if self.cut_at else ""
            raise BadRowError(f"its first answer comes after {limit}{remedy}")
        if len(places) > _MOST_SCORED:  # by chance, as a stride could miss one lane of a kernel
            drawn = np.random.default_rng(0).choice(places[:-1], _MOST_SCORED - 1, replace=False)
            places = [*sorted(drawn.tolist()), places[-1]]
        tokens = encoded.input_ids[: places[-1] + 2]
        row = {"tokens": tokens[:-1], "targets": [tokens[p + 1] for p in places], "places": places}
        shown = self.tokenizer.decode(row["targets"][:SHORT_TOKENS])
        is_cut = bool(is_scored[len(tokens) :].any())
        return replace(
            sample, input=row, reference=shown, length=len(tokens), digest=digest(row), cut=is_cut
        )
