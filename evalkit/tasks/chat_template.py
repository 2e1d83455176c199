"""Renders a conversation as the model's own chat template writes it."""

import datetime
import functools
import json
from typing import Any
from unittest import mock

import jinja2
from transformers.utils import chat_template_utils

from evalkit.data.conversations import Turns
from evalkit.data.sample import BadRowError
from evalkit.errors import EvalkitError, summarize
from evalkit.tasks.text import unescape

Tools = list[dict[str, Any]] | None
# A conversation that shows what a template can write.
_QUESTION = {"role": "user", "content": "Why?"}
# Mistral's templates demand an id of nine characters.
_CALL = {"id": "123456789", "type": "function"}
_FUNCTION = {"name": "find_tide", "arguments": {"harbour": "Elm"}}
_EXAMPLE = {"role": "assistant", "content": "", "tool_calls": [_CALL | {"function": _FUNCTION}]}
_RESULT = {"role": "tool", "name": "find_tide", "tool_call_id": "123456789", "content": "6.40"}
# A tokenizer may keep a second template for conversations that have tools.
_SCHEMA = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _SCHEMA}]


class _FixedDate(datetime.datetime):
    """Fixes the date, which some chat templates print: each day would have its own outputs."""

    @classmethod
    def now(cls, tz: Any = None) -> Any:
        return cls(2025, 1, 1, tzinfo=tz)


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, system: str | None, options: dict[str, Any] | None, remedy: str
    ) -> None:
        """Refuse a tokenizer that has no template, with `remedy` as the advice."""
        if not tokenizer.chat_template:
            raise EvalkitError(f"this tokenizer has no chat template: {remedy}")
        self._tokenizer, self._options = tokenizer, options or {}
        self._system = [{"role": "system", "content": unescape(system)}] if system else []
        self.source: str = tokenizer.get_chat_template()
        for name in self._options:
            if name not in self.source:
                raise EvalkitError(f"this model's chat template does not read chat_options.{name}")
        # A vision model's template may drop a content that is plain text, and not a list of parts.
        self._takes_parts = False
        if "Why?" not in self.example_prompt():
            self._takes_parts = True
            self._takes_parts = "Why?" in self.example_prompt()

    def render(self, turns: Turns, tools: Tools = None, **ending: bool) -> str:
        if turns[0]["role"] != "system":  # a conversation's own system prompt stands
            turns = self._system + turns
        if self._takes_parts:
            turns = [t | {"content": [{"type": "text", "text": t["content"]}]} for t in turns]
        options = self._options | ending | ({"tools": tools} if tools else {})
        try:
            with mock.patch.object(chat_template_utils, "datetime", _FixedDate):
                return self._tokenizer.apply_chat_template(turns, tokenize=False, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadRowError(f"the chat template refuses it ({summarize(error)})") from None

    def example_prompt(self) -> str:
        """Return a prompt that ends as the samples' do, or nothing if the template refuses it."""
        return self._try_render([_QUESTION], None, add_generation_prompt=True)

    def example_call(self) -> tuple[Turns, Tools] | None:
        """Return a conversation that ends in a tool call, if this template can write one."""
        return ([_QUESTION, self.fit(_EXAMPLE)], _TOOLS) if self._writes_calls else None

    def read(self, parts: dict[str, Any]) -> tuple[Turns, Tools]:
        """Return a sample's turns and tools as this template takes them, if it does."""
        given, tools = parts["input"], parts.get("tools")
        turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if "system" in parts and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": parts["system"]}, *turns]
        turns = [*map(self.fit, turns)]
        if any(turn["role"] == "tool" for turn in turns) and not self._writes_results:
            raise BadRowError(_describe_omission("tool results"))
        if tools and self.render([_QUESTION], tools) == self.render([_QUESTION]):
            raise BadRowError(f"{_describe_omission('tools')}, or set ignore_columns=tools")
        return turns, tools

    def fit(self, turn: dict[str, Any]) -> dict[str, Any]:
        """Return a turn with its tool calls in the form that this template writes."""
        if "tool_calls" not in turn:
            return turn
        if not self._writes_calls:
            raise BadRowError(_describe_omission("tool calls"))
        return turn if self._takes_objects else _with_json_arguments(turn)

    @functools.cached_property
    def _takes_objects(self) -> bool:
        """Say whether a call's arguments may be an object. Some templates take only JSON text."""
        text = self._try_render([_QUESTION, _EXAMPLE], _TOOLS)
        return "Elm" in text and "{'harbour'" not in text

    @functools.cached_property
    def _writes_calls(self) -> bool:
        written = _with_json_arguments(_EXAMPLE)
        return self._takes_objects or "Elm" in self._try_render([_QUESTION, written], _TOOLS)

    @functools.cached_property
    def _writes_results(self) -> bool:
        call = self.fit(_EXAMPLE) if self._writes_calls else {"role": "assistant", "content": "Oh."}
        return "6.40" in self._try_render([_QUESTION, call, _RESULT], _TOOLS)

    def _try_render(self, turns: Turns, tools: Tools, **ending: bool) -> str:
        try:
            return self.render(turns, tools, **ending)
        except BadRowError:
            return ""


def _with_json_arguments(turn: dict[str, Any]) -> dict[str, Any]:
    calls = []
    for call in turn["tool_calls"]:
        if not isinstance(arguments := call["function"]["arguments"], str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return turn | {"tool_calls": calls}


def _describe_omission(what: str) -> str:
    return f"the model's chat template leaves out its {what}: use a model that takes them"
