"""Reads conversations, in the forms that people save, into the form that chat templates take."""

import contextlib
import json
from fnmatch import fnmatchcase
from typing import Any

from evalkit.data.columns import OPTIONAL, Cells, find_columns, joined_names, read_cell
from evalkit.data.parts import is_conversation, parse_written, read_text_part
from evalkit.data.sample import BadRowError, column_key
from evalkit.job import Data

# Each has a `role` and a `content`, and whatever else the data gave it for the template to read.
Turns = list[dict[str, Any]]
# Templates read a thought under any of these names, so a turn carries it under all.
THOUGHTS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "model", "gpt", "chatgpt", "bot", "ai", "function_call"),
    "tool": ("tool", "function", "ipython", "observation", "function_response"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_CONTENTS = ("content", "value", "parts", "refusal")
_PARSED = {"role", "from", "tool_calls", "function_call", *_CONTENTS, *THOUGHTS}
_ALPACA = "instruction+input"


def find_chat_columns(rows: list[Cells], wanted: dict[str, list[str]], data: Data) -> Cells:
    """Find the columns for a task whose conversations may hold their own references."""
    ignored = [*map(column_key, data.ignore_columns)]
    wanted = wanted | {"input": _without_alpaca(wanted["input"], ignored)}
    columns = find_columns(rows, wanted, data.source, optional={*OPTIONAL, "reference"})
    given = columns.get("input", "")
    has_turns = any(is_conversation(parse_written(_cell_or_none(row, given))) for row in rows)
    if "reference" in wanted and "reference" not in columns:
        if not has_turns:
            return find_columns(rows, wanted, data.source)
        columns["reference"] = given
    for part in ("tools", "system"):
        if any(fnmatchcase(columns.get(part, ""), pattern) for pattern in ignored):
            columns.pop(part, None)
    # Beside other texts, such as translations, `system` names what made them.
    is_prompted = has_turns or "instruction" in joined_names(given)
    if not is_prompted and len(wanted.get("system", ())) > 1:
        columns.pop("system", None)
    return columns


def read_chat_cells(fields: Cells, columns: dict[str, str], data: Data) -> Cells:
    """Return a row's cells by part, with its turns and tools read.

    Where the task has a reference, the last answer leaves the input, and may be that reference.
    """
    if columns["input"] == _ALPACA and fields.get("input") is None:
        fields = fields | {"input": ""}
    cells = {part: read_cell(fields, column) for part, column in columns.items()}
    if tools := _read_tools(cells.pop("tools", None), columns.get("tools", "")):
        cells["tools"] = tools
    if system := cells.pop("system", None):
        cells["system"] = read_text_part(system, columns["system"])
    has_reference = "reference" in data.columns
    part = "reference" if has_reference else "target"
    turns = read_turns(cells["input"], columns["input"], data)
    if is_conversation(answer := parse_written(cells.get(part))):
        prompt = turns or [_turn("user", read_text_part(cells["input"], columns["input"]))]
        turns = _join(prompt, read_turns(answer, columns[part], data) or [])
        del cells[part]
    elif isinstance(cells.get("target"), list):
        raise BadRowError(f"{columns['target']} is neither text nor a list of role and content")
    if turns and has_reference:
        turns, last = split_answer(turns)
        if part in columns and part not in cells:
            cells |= _as_reference(last, columns[part])
    return cells | {"input": turns} if turns else cells


def read_turns(cell: Any, column: str, data: Data) -> Turns | None:
    """Read OpenAI's form or ShareGPT's, also from a table's cell. Return None for a text."""
    if is_conversation(turns := parse_written(cell)):
        ignored = {*map(column_key, data.ignore_columns)}
        return [_read_turn(turn, column, ignored) for turn in turns]
    if isinstance(cell, list):
        raise BadRowError(f"{column} is neither text nor a list of role and content")
    return None


def split_answer(turns: Turns) -> tuple[Turns, dict[str, Any] | None]:
    """Return the prompt, and the assistant's turn that ends the conversation, if one does."""
    if turns[-1]["role"] != "assistant":
        return turns, None
    if len(turns) == 1:
        raise BadRowError("it has an answer and no prompt")
    return turns[:-1], turns[-1]


def _without_alpaca(names: list[str], ignored: list[str]) -> list[str]:
    is_halved = len(names) > 1 and not {*joined_names(_ALPACA)}.isdisjoint(ignored)
    return [name for name in names if name != _ALPACA] if is_halved else names


def _cell_or_none(row: Cells, column: str) -> Any:
    with contextlib.suppress(BadRowError):
        return read_cell(row, column)


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _join(prompt: Turns, completion: Turns) -> Turns:
    """Append a completion, which may repeat its prompt, as the `chosen` of a preference does."""
    if prompt[-1] not in completion:
        return prompt + completion
    return [t for t in prompt if t["role"] == "system" and t not in completion] + completion


def _as_reference(answer: dict[str, Any] | None, column: str) -> Cells:
    if answer is None:
        raise BadRowError(
            f"{column} does not end with an answer: name one with columns.reference=NAME, or do "
            "without by reference=baseline"
        )
    if "tool_calls" not in answer:
        return {"reference": [answer["content"]]}
    # Only the model's template knows how it writes a call.
    calls = [json.dumps(call["function"]) for call in answer["tool_calls"]]
    return {"reference": ["\n".join(calls)], "target": [answer]}


def _read_turn(saved: dict[str, Any], column: str, ignored: set[str]) -> dict[str, Any]:
    name = column_key(read_text_part(saved.get("role", saved.get("from")), f"{column}.role"))
    if name not in _ROLE_OF:
        raise BadRowError(f"{column} has the role {name[:30]!r}: use {', '.join(_ROLES)}")
    content: Any = next((saved[key] for key in _CONTENTS if saved.get(key) is not None), None)
    thought = next((saved[key] for key in THOUGHTS if saved.get(key)), "")
    calls = saved.get("tool_calls") or saved.get("function_call")
    if name == "function_call":  # in ShareGPT's form, the call is the turn's text
        content, calls = None, content
    if content is None and _ROLE_OF[name] in ("user", "assistant") and not (calls or thought):
        raise BadRowError(f"{column} has a turn with no content, tool_calls or reasoning_content")
    if _ROLE_OF[name] == "tool" and not isinstance(content, str | None) and not _has_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if _has_parts(content):
        thought = thought or "".join(str(part.get("thinking") or "") for part in content)
        content = "".join(_read_part(part, column) for part in content)
    others = {
        key: text for key, text in saved.items() if key not in _PARSED and isinstance(text, str)
    }
    text = read_text_part("" if content is None else content, f"{column}.content")
    turn = others | _turn(_ROLE_OF[name], text)
    if thought and ignored.isdisjoint(THOUGHTS):
        turn |= dict.fromkeys(THOUGHTS, read_text_part(thought, f"{column}.reasoning_content"))
    if calls and (calls := _read_objects(calls, f"{column}.tool_calls")):
        turn["tool_calls"] = [_read_call(call, column) for call in calls]
    return turn


def _has_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and {"type", "text"} & part.keys() for part in content
    )


def _read_part(part: dict[str, Any], column: str) -> str:
    if part.get("thinking") is not None:
        return ""
    if part.get("text") is None:
        kind = str(part.get("type"))[:30]
        raise BadRowError(f"{column}.content has a part of type {kind}, and only text is read")
    return read_text_part(part["text"], f"{column}.content")


def _read_call(call: dict[str, Any], column: str) -> dict[str, Any]:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    name = read_text_part(function.get("name"), f"{column}.tool_calls.name")
    keys = ("arguments", "args", "parameters")
    arguments: Any = next((function[key] for key in keys if function.get(key)), {})
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)  # the API sends them as text, and templates take objects
    named = {"id": str(call["id"])} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _read_tools(cell: Any, column: str) -> list[dict[str, Any]]:
    try:
        tools = _read_objects(cell, column) if cell else []
    except BadRowError as error:
        raise BadRowError(f"{error}: if it is no input, set ignore_columns={column}") from None
    return [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools]


def _read_objects(cell: Any, column: str) -> list[dict[str, Any]]:
    """Read one object or a list of them, any of which may be written out as JSON."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        cell = json.loads(cell)
    cell = parse_written(cell)
    with contextlib.suppress(ValueError, RecursionError):
        items = cell if isinstance(cell, list) else [cell]
        objects = [json.loads(item) if isinstance(item, str) else item for item in items]
        if all(isinstance(item, dict) for item in objects):
            read_text_part(json.dumps(objects, ensure_ascii=False, default=str), column)
            return objects
    raise BadRowError(f"{column} is not a list of JSON objects")
