"""Finds all that the model would write in a conversation, in time linear in its turns.

Each answer is tagged, and the whole conversation is rendered once. Where an answer begins and
ends is then learnt from rendering it as the last of a few turns.
"""

import re
from dataclasses import dataclass
from typing import Any

from evalkit.data.conversations import THOUGHTS, Turns
from evalkit.data.sample import BadRowError
from evalkit.tasks.chat_template import ChatTemplate, Tools
from evalkit.tasks.thoughts import find_markers
from evalkit.text import count_common

# Digits pass unchanged through whatever a template does to a text, such as writing it as JSON.
_TAG = "907183526474"
_TAGS = re.compile(rf"{_TAG}\d{{8}}")
_END, _CONTENT, _THOUGHT = range(3)


@dataclass(frozen=True)
class _LastAnswer:
    # From the previous answer's end tag to this one's.
    text: str
    # Where in it the model takes over, and where it first differs from any other answer.
    prompted: int
    start: int
    # What follows the tag, short of the token that ends the turn.
    ending: str


def write_answers(template: ChatTemplate, turns: Turns, tools: Tools) -> list[tuple[str, str]]:
    """Return the conversation's text as pairs of what the model is given and what it writes.

    The token by which it ends a turn comes first in the next pair. A thought that the template
    drops from earlier turns is put back, since the model wrote it.
    """
    markers = find_markers(template.source)
    answers = [number for number, turn in enumerate(turns) if _is_answer(turn)]
    tagged = list(turns)
    for number in answers:
        tagged[number] = _tag_turn(turns[number], number, markers)
    whole, pairs = template.render(tagged, tools), []
    system = [turn for turn in turns[:1] if turn["role"] == "system"]
    question: Turns = []
    previous, cursor, closed = None, 0, 0
    for number in answers:
        end = _tag(number, _END)
        if (stop := whole.find(end, cursor)) < 0:
            raise BadRowError(f"the model's chat template leaves out some of turn {number + 1}")
        context = tagged[:number] if previous is None else question + tagged[previous:number]
        last = _render_as_last(template, context, tagged[number], tools, previous, end)
        is_kept = whole.endswith(last.text[last.start :], cursor, stop)
        text = whole[cursor:stop] if is_kept else last.text
        answer = last.text[last.prompted :]
        if not text.endswith(answer):  # earlier turns lack a fixed start, such as an empty thought
            answer = last.text[last.start :]
        given, answer = text[closed : len(text) - len(answer)], answer + last.ending
        pairs.append((given, _find_dropped(tagged[number], number, answer, markers) + answer))
        cursor = stop + len(end)
        closed = count_common(last.ending, whole[cursor : cursor + len(last.ending)])
        asked = [turn for turn in tagged[previous or 0 : number] if turn["role"] == "user"]
        previous, question = number, system + asked[-1:] if asked else question
    pairs.append((whole[cursor + closed :], ""))
    return [(_TAGS.sub("", given), _TAGS.sub("", answer)) for given, answer in pairs]


def _render_as_last(
    template: ChatTemplate,
    context: Turns,
    turn: dict[str, Any],
    tools: Tools,
    previous: int | None,
    end: str,
) -> _LastAnswer:
    def since_previous(turns: Turns, **ending: bool) -> str:
        text = template.render(turns, tools, **ending)
        return text if previous is None else text.partition(_tag(previous, _END))[2]

    text, _, ending = since_previous([*context, turn]).partition(end)
    stub = {"role": "assistant", "content": f"\ue000{end}"}
    before_stub, _, after_stub = since_previous([*context, stub]).partition(end)
    prompted = start = count_common(text, before_stub)
    if context and "add_generation_prompt" in template.source:
        prompt = since_previous(context, add_generation_prompt=True)
        prompted = len(prompt) if text.startswith(prompt) else start
    if usual := after_stub.lstrip() or after_stub:
        # A call may end in a token of its own, so one character is always left.
        ending = ending[: -max(count_common(ending[::-1], usual[::-1]), 1)]
    return _LastAnswer(text, prompted, start, ending)


def _is_answer(turn: dict[str, Any]) -> bool:
    has_more = not turn.keys().isdisjoint(["tool_calls", *THOUGHTS])
    return turn["role"] == "assistant" and (has_more or bool(turn["content"].strip()))


def _tag(number: int, part: int) -> str:
    return f"{_TAG}{number:07}{part}"


def _with_tag(text: str, tag: str) -> str:
    """Put the tag before the white space at the end of the text, which a template may trim."""
    return text.rstrip() + tag + text[len(text.rstrip()) :]


def _tag_turn(turn: dict[str, Any], number: int, markers: tuple[str, str] | None) -> dict[str, Any]:
    """Tag a turn's thought, text and end. With tool calls, its end is the last one's name."""
    tagged, content = dict(turn), turn["content"]
    if thought := turn.get(THOUGHTS[0]):
        tagged |= dict.fromkeys(THOUGHTS, _with_tag(thought, _tag(number, _THOUGHT)))
    written = ""
    if markers and markers[1] in content:
        written, _, content = content.rpartition(markers[1])
        written = _with_tag(written, _tag(number, _THOUGHT)) + markers[1]
    if "tool_calls" not in turn:
        return tagged | {"content": written + _with_tag(content, _tag(number, _END))}
    if content.strip():
        content = _with_tag(content, _tag(number, _CONTENT))
    *calls, last = turn["tool_calls"]
    function = last["function"] | {"name": last["function"]["name"] + _tag(number, _END)}
    calls.append(last | {"function": function})
    return tagged | {"content": written + content, "tool_calls": calls}


def _find_dropped(
    turn: dict[str, Any], number: int, answer: str, markers: tuple[str, str] | None
) -> str:
    """Return what the template leaves out of a tagged turn even when that is the last."""
    dropped, content = "", turn["content"]
    thought, end, text = content.rpartition(markers[1]) if markers else ("", "", content)
    if (end or THOUGHTS[0] in turn) and _tag(number, _THOUGHT) not in answer:
        if not markers:
            raise BadRowError(
                "the model's chat template leaves out its reasoning: use a model that reasons, "
                "or score the answers alone with ignore_columns=reasoning_content"
            )
        dropped = thought + end if end else f"{markers[0]}\n{turn[THOUGHTS[0]]}\n{markers[1]}\n\n"
    if _tag(number, _CONTENT) in text and _tag(number, _CONTENT) not in answer:
        dropped += text
    return dropped
