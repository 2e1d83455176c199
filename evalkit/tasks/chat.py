"""A user's own conversations, teacher-forced under the chat template. Only the assistant counts."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from evalkit.data.sample import BadRowError, Sample
from evalkit.errors import EvalkitError
from evalkit.files import digest
from evalkit.tasks.chat_template import ChatTemplate, Turns
from evalkit.tasks.perplexity import SHORT_TOKENS, TeacherForced
from evalkit.tasks.task import Setting
from evalkit.tasks.text import arrange_each, count_common

_MARK = "\ue000"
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
    ) -> None:
        super().__init__(setting)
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
        given, answer = sample.input["input"], sample.input.get("target")
        turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if answer and turns[-1]["role"] != "assistant":
            turns = [*turns, {"role": "assistant", "content": answer}]
        text = self._template.render(turns)
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, ends = np.array(encoded["offset_mapping"]).T
        is_scored = np.zeros(len(starts), dtype=bool)
        for start, end in self._find_answers(turns, text):
            # With the token after it, by which the model ends its turn.
            is_scored[np.argmax(ends > start) : np.sum(starts < end) + 1] = True
        if not is_scored.any():
            raise BadRowError(
                "it has no answer to score: for prompts alone, use task=generate reference=baseline"
            )
        if not (places := np.flatnonzero(is_scored[1 : self._longest + 1]).tolist()):
            limit = self.cut_at or f"the model's context of {self.max_tokens:,} tokens"
            raise BadRowError(f"its first answer comes after {limit}")
        if len(places) > _MOST_SCORED:  # by chance, as a stride could miss one lane of a kernel
            drawn = np.random.default_rng(0).choice(places[:-1], _MOST_SCORED - 1, replace=False)
            places = [*sorted(drawn.tolist()), places[-1]]
        tokens = encoded.input_ids[: places[-1] + 2]
        own = {"tokens": tokens[:-1], "targets": [tokens[p + 1] for p in places], "places": places}
        shown = self.tokenizer.decode(own["targets"][:SHORT_TOKENS])
        is_cut = bool(is_scored[len(tokens) :].any())
        return replace(
            sample, input=own, reference=shown, length=len(tokens), digest=digest(own), cut=is_cut
        )

    def _find_answers(self, turns: Turns, text: str) -> list[tuple[int, int]]:
        """Where the text differs if an answer is left out. A template may trim or rewrite one."""
        spans = []
        for number, turn in enumerate(turns):
            if turn["role"] == "assistant" and turn["content"].strip():
                marked = [*turns[:number], turn | {"content": _MARK}, *turns[number + 1 :]]
                other = self._template.render(marked)
                start = count_common(text, other)
                end = len(text) - count_common(text[start:][::-1], other[start:][::-1])
                spans += [(start, end)] * (other != text)
        return spans
