"""A conversation as the model's own template writes it."""

import datetime
from typing import Any
from unittest import mock

import jinja2

from evalkit.data.sample import BadRowError
from evalkit.errors import EvalkitError
from evalkit.tasks.text import unescape

Turns = list[dict[str, str]]


class _FixedDate(datetime.datetime):
    """Some chat templates print today's date, which would give every day its own outputs."""

    @classmethod
    def now(cls, tz: Any = None) -> Any:
        return cls(2025, 1, 1, tzinfo=tz)


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, system: str | None, options: dict[str, Any] | None, remedy: str
    ) -> None:
        """`remedy` is for a model that has none."""
        if not tokenizer.chat_template:
            raise EvalkitError(f"this tokenizer has no chat template: {remedy}")
        self._tokenizer, self._options = tokenizer, options or {}
        self._system = [{"role": "system", "content": unescape(system)}] if system else []
        for name in self._options:
            if name not in tokenizer.get_chat_template():
                raise EvalkitError(f"this model's chat template does not read chat_options.{name}")

    def render(self, turns: Turns, **ending: bool) -> str:
        if turns[0]["role"] != "system":  # a conversation's own system prompt stands
            turns = self._system + turns
        try:
            with mock.patch("transformers.utils.chat_template_utils.datetime", _FixedDate):
                return self._tokenizer.apply_chat_template(
                    turns, tokenize=False, **ending, **self._options
                )
        except jinja2.TemplateError as error:
            raise BadRowError(f"the chat template refuses it ({error})") from None
