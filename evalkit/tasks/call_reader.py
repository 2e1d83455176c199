"""Reads the tool calls out of what a model wrote, as a server for that model would."""

from typing import Any

from evalkit.errors import EvalkitError
from evalkit.scoring.tool_calls import calls_in, find_calls, find_json, spell_calls
from evalkit.tasks.chat_answers import write_answers
from evalkit.tasks.chat_template import ChatTemplate


class CallReader:
    """Parses by transformers' rules for the model, or else by the form that its template shows."""

    def __init__(self, tokenizer: Any, config: Any, template: ChatTemplate | None) -> None:
        from transformers.cli.serving.utils import get_response_template

        self._tokenizer, self._markers = tokenizer, ("", "")
        example = template.example_call() if template else None
        self._rules = get_response_template(tokenizer, config) if example else None
        if self._rules or not (template and example):
            return
        written = tokenizer(write_answers(template, *example)[-2][1], add_special_tokens=False)
        text = tokenizer.decode(written.input_ids, skip_special_tokens=True)
        if not find_calls(text):
            raise EvalkitError(
                f"this model writes a tool call as {text[:80]!r}, which is neither JSON nor "
                "Python: give its tokenizer a response_template, or use metric=exact_match"
            )
        for start, end, value in find_json(text):
            if calls_in(value):
                self._markers = "".join(text[:start].split()[-1:]), "".join(text[end:].split()[:1])

    def read(self, text: str, tokens: list[int], prompt: list[int]) -> str:
        """Spell the calls of an answer. `text` is without its thought, and `tokens` are whole."""
        if not self._rules:
            return spell_calls(find_calls(text, *self._markers))
        answer, before = map(self._tokenizer.decode, (tokens, prompt))
        try:
            turn = self._tokenizer.parse_response(answer, self._rules, prefix=before)
        except (ValueError, KeyError, TypeError, RecursionError):
            return spell_calls([])
        return spell_calls(calls_in(turn))
