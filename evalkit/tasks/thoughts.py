"""Finds where a reasoning model's thought ends, and its answer begins."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evalkit.errors import EvalkitError

ThinkEnd = str | int | None
# What ends a thought, and what begins it.
_MARKERS = {
    "</think>": "<think>",
    "</seed:think>": "<seed:think>",
    "[/THINK]": "[THINK]",
    "<|END_THINKING|>": "<|START_THINKING|>",
    "<channel|>": "<|channel>thought",
    "<|channel|>final<|message|>": "<|channel|>analysis",
}
# A prompt opens or closes a thought within this many of its last tokens.
_PROMPT_END = 16


def find_markers(template: str) -> tuple[str, str] | None:
    """Return the texts that begin and end a thought, if a chat template shows either."""
    pairs = ((start, end) for end, start in _MARKERS.items())
    return next((pair for pair in pairs if pair[0] in template or pair[1] in template), None)


@dataclass(frozen=True)
class Reply:
    # What follows the thought, or all that was written if no thought has ended.
    text: str
    is_in_thought: bool = False
    # Nothing need open a thought, so no stop string may end such a reply early.
    may_be_thought: bool = False


class Thoughts:
    """Splits what a model writes as lm-evaluation-harness does with `think_end_token`."""

    def __init__(self, tokenizer: Any, end: ThinkEnd, template: str, prompt: list[int]) -> None:
        """Take `end` as text, a token's number or "auto", and a `prompt` ending as samples' do."""
        self._tokenizer, self._is_end_given = tokenizer, end != "auto"
        if end is not None and str(end).isdigit():
            if int(end) >= len(tokenizer):
                raise EvalkitError(f"think_end_token={end} is no token: there are {len(tokenizer)}")
            end = tokenizer.decode(int(end))
        given = str(end or "")
        pair = (_MARKERS.get(given, ""), given) if self._is_end_given else find_markers(template)
        # Whatever its template, a model that opens a thought is thinking.
        self._start, self.end = pair or ("<think>", "</think>")
        # An answer is read without its special tokens, but those in the markers must be seen first.
        added = tokenizer.added_tokens_decoder.items()
        special = {number: token.content for number, token in added if token.special}
        self._hidden = {n for n, text in special.items() if text not in self._start + self.end}
        self._special_markers = [text for n, text in special.items() if n not in self._hidden]
        self.is_expected = bool(pair) and not self._prompt_end(prompt).endswith(self.end)

    def split(self, tokens: list[int], prompt: Sequence[int] = (), at_limit: bool = False) -> Reply:
        text = self._decode(tokens)
        is_opened = bool(self._start) and (
            text.lstrip().startswith(self._start) or self._prompt_end(prompt).endswith(self._start)
        )
        may_be_thought = is_opened or self.is_expected
        if may_be_thought and self.end in text:
            text, is_opened, may_be_thought = text.rpartition(self.end)[2].lstrip(), False, False
        for marker in self._special_markers:
            text = text.replace(marker, "")
        is_endless = may_be_thought and at_limit and self._is_end_given
        return Reply(text, is_opened or is_endless, may_be_thought)

    def remove(self, reference: str) -> str:
        """Return a reference without the thought that it was saved with."""
        is_opened = bool(self._start) and reference.lstrip().startswith(self._start)
        if (is_opened or self.is_expected) and self.end in reference:
            return reference.rpartition(self.end)[2].lstrip()
        return reference

    def _prompt_end(self, prompt: Sequence[int]) -> str:
        return self._decode(prompt[-_PROMPT_END:]).rstrip() if prompt else ""

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token not in self._hidden])
