"""Finds the tool calls in a text, written as JSON or as Python, and spells them in one way."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

Call = dict[str, Any]
_ARGUMENTS = ("arguments", "parameters", "args")
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def find_calls(text: str, markers: tuple[str, str] | None = None) -> list[Call]:
    """Return the calls of a text. A server sees only those between the model's own markers."""
    found = [(start, end, calls_in(value)) for start, end, value in find_json(text)]
    if not (found := [(start, end, calls) for start, end, calls in found if calls]):
        return _read_python(text)
    if markers:
        before, after = text[: found[0][0]].rstrip(), text[found[-1][1] :].lstrip()
        # With no opening marker, the answer must start with the call.
        is_opened = before.endswith(markers[0]) if markers[0] else not before
        if not (is_opened and after.startswith(markers[1])):
            return []
    return [call for _, _, calls in found for call in calls]


def spell_calls(calls: list[Call]) -> str:
    """Return the calls as JSON that is the same for any order of them and of their arguments."""
    written = json.dumps(calls, default=str, skipkeys=True)
    same_numbers = json.loads(written, parse_float=_whole_as_integer)
    texts = (json.dumps(call, sort_keys=True, ensure_ascii=False) for call in same_numbers)
    return f"[{', '.join(sorted(texts))}]"


def find_json(text: str) -> Iterator[tuple[int, int, Any]]:
    """Yield the start, the end and the value of each outermost object or array."""
    decoder, end = json.JSONDecoder(), 0
    for start in (match.start() for match in re.finditer(r"[{\[]", text)):
        if start >= end:
            try:
                value, end = decoder.raw_decode(text, start)
            except _PARSE_ERRORS:
                continue
            yield start, end, value


def calls_in(value: Any) -> list[Call]:
    """Return the calls in parsed JSON, where they may lie in a list or in OpenAI's wrappers."""
    if isinstance(value, list):
        return [call for item in value for call in calls_in(item)]
    if not isinstance(value, dict):
        return []
    key = next((key for key in _ARGUMENTS if key in value), None)
    if key is None or not isinstance(value.get("name"), str):
        return calls_in([value.get(key) for key in ("tool_calls", "function", "function_call")])
    arguments = value[key] or {}
    if isinstance(arguments, str):  # as OpenAI's API sends them
        arguments = next((parsed for _, _, parsed in find_json(arguments)), arguments)
    return [{"name": value["name"], "arguments": arguments}]


def _read_python(text: str) -> list[Call]:
    """Read a text that is all calls, such as `[f(a=1), g()]`. Nothing in it is run."""
    try:
        body = ast.parse(text.strip(), mode="eval").body
        nodes = body.elts if isinstance(body, ast.List) else [body]
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        return [_read_python_call(call) for call in calls] if len(calls) == len(nodes) else []
    except _PARSE_ERRORS:
        return []


def _read_python_call(call: ast.Call) -> Call:
    arguments = {str(place): ast.literal_eval(node) for place, node in enumerate(call.args)}
    arguments |= {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    return {"name": ast.unparse(call.func), "arguments": arguments}


def _whole_as_integer(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
