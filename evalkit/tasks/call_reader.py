"""Reads the tool calls out of what a model wrote, as a server for that model would."""

import contextlib
from collections.abc import Callable
from typing import Any

from evalkit.errors import EvalkitError
from evalkit.scoring.tool_calls import Call, calls_in, find_calls, find_json, spell_calls
from evalkit.tasks.chat_answers import write_answers
from evalkit.tasks.chat_template import ChatTemplate, Tools


class CallReader:
    """Parses by transformers' rules for the model, or else by the form that its template shows."""

    def __init__(
        self, tokenizer: Any, config: Any, template: ChatTemplate | None, has_server: bool
    ) -> None:
        from transformers.cli.serving.utils import get_response_template

        self._tokenizer, self._rules = tokenizer, None
        # What stands before and after the JSON, if the template shows that.
        self._markers: tuple[str, str] | None = None
        self._hides_special = True
        if not (template and (example := template.example_call())):
            return
        prompt, answer = write_answers(template, *example)[-2]
        self._rules = get_response_template(tokenizer, config)
        if self._rules and self._parse(answer, prompt, None):
            return
        self._rules, tokens = None, tokenizer(answer, add_special_tokens=False).input_ids
        if not find_calls(shown := tokenizer.decode(tokens, skip_special_tokens=True)):
            raise EvalkitError(
                f"this model writes a tool call as {answer[:80]!r}, which is neither JSON nor "
                "Python: give its tokenizer a response_template, or use metric=exact_match"
            )
        # A marker may be a special token, which a server leaves out of its reply.
        self._hides_special = has_server or shown == tokenizer.decode(tokens)
        text = shown if self._hides_special else answer
        for start, end, value in find_json(text):
            if calls_in(value):
                self._markers = "".join(text[:start].split()[-1:]), "".join(text[end:].split()[:1])

    def read(
        self, tokens: list[int], given: dict[str, Any], remove_thought: Callable[[str], str]
    ) -> str:
        """Spell the calls in the `tokens` that answer a sample's input."""
        decode = self._tokenizer.decode
        if self._rules:
            return spell_calls(self._parse(decode(tokens), decode(given["tokens"]), given["tools"]))
        text = remove_thought(decode(tokens, skip_special_tokens=self._hides_special))
        return spell_calls(find_calls(text, self._markers))

    def _parse(self, answer: str, prompt: str, tools: Tools) -> list[Call]:
        """Parse by the rules. The tools' schemas say which arguments are numbers, and not text."""
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            parse = self._tokenizer.parse_response
            return calls_in(parse(answer, self._rules, prefix=prompt, tools=tools))
        return []
