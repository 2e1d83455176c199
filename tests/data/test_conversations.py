"""Conversations as people save them: what the model is given, and what it is scored on."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from baseline_only import open_source
from support import SENTENCES, run_here, write_rows

from evalkit.errors import EvalkitError
from evalkit.tasks.chat_template import ChatTemplate

CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
)
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
TOOLS = "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}"


def template(turn, before=""):
    loop = "{% for m in messages %}{{ m.role }}:" + turn + "<end>{% endfor %}"
    return before + loop + "{% if add_generation_prompt %}assistant:{% endif %}"


AGENT = template(THOUGHT + "{{ m.tool_call_id }}{{ m.content }}" + CALLS, TOOLS)
PLAIN = template("{{ m.content }}")


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments):
    return {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": arguments}}


ASK, ANSWER = turn("user", "When?"), turn("assistant", "At six.")
CALLING = turn("assistant", None, tool_calls=[call('{"port":"Elm"}')])
RESULT = turn("tool", "6:40", tool_call_id="c1")
WRITTEN_CALL = '[tide {"port": "Elm"}]'


@pytest.fixture
def keys(chat_model):
    shutil.copytree(chat_model, "model")

    def write(task, rows, source=AGENT):
        Path("model/chat_template.jinja").write_text(source)
        limit = ["max_new_tokens=8"] if task == "generate" else []
        return [f"task={task}", "model=./model", f"data={write_rows('rows.jsonl', rows)}", *limit]

    return write


def read(*keys):
    """Return the text that the model reads, and what it is scored on, for each row in order."""
    source = open_source(*keys)
    decode = source.task.tokenizer.decode
    inputs = [(s.input, s.reference) for s in sorted(source.samples, key=lambda s: s.id)]
    return [
        (decode(parts["tokens"]), decode(parts["targets"]) if "targets" in parts else reference)
        for parts, reference in inputs
    ]


def test_tool_calls_are_scored_in_every_form_that_they_are_saved_in(keys):
    function, tool = call({"port": "Elm"})["function"], {"name": "tide"}
    forms = [
        CALLING,
        turn("Assistant", "", tool_calls=[call({"port": "Elm"})], reasoning_content=None),
        {"role": "model", "tool_calls": json.dumps([function])},
        turn("assistant", None, function_call=function),
        {"from": "function_call", "value": json.dumps(function)},
    ]
    rows = [{"messages": [ASK, form, RESULT, ANSWER], "tools": [tool]} for form in forms]
    rows[1]["tools"] = json.dumps([{"type": "function", "function": tool}])
    text = f"(tide)user:When?<end>assistant:{WRITTEN_CALL}<end>tool:c16:40<end>assistant:At six."
    assert read(*keys("chat", rows)) == [(text, f"{WRITTEN_CALL}<end>At six.<end>")] * 5


def test_a_template_that_takes_arguments_as_text_or_content_as_parts_gets_them_so(keys):
    rows = [{"messages": [ASK, CALLING]}]
    as_text = AGENT.replace("c.function.arguments | tojson", "'' + c.function.arguments")
    assert read(*keys("chat", rows, as_text))[0][1] == f"{WRITTEN_CALL}<end>"
    as_parts = template("{% for part in m.content %}{{ part.text }}{% endfor %}")
    ((text, _),) = read(*keys("generate", [{"messages": [ASK, ANSWER]}], as_parts))
    assert text == "user:When?<end>assistant:"


@pytest.mark.parametrize(
    "written",
    [
        THOUGHT + "{{ m.content }}",
        "{% if loop.last %}" + THOUGHT + "{% endif %}{{ m.content }}",
        "{{ m.content.split('</think>')[-1] }}",
    ],
    ids=["kept", "kept in the last turn", "never kept"],
)
def test_every_thought_is_scored_whatever_the_template_keeps(keys, written):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Six."}]
    forms = [
        turn("assistant", "Six.", reasoning_content="Hm."),
        turn("assistant", "Six.", thinking="Hm."),
        turn("assistant", parts),
        turn("assistant", "<think>Hm.</think>Six."),
    ]
    rows = [{"messages": [ASK, form] * 2} for form in forms]
    for text, scored in read(*keys("chat", rows, template(written))):
        assert scored.replace("\n", "") == "<think>Hm.</think>Six.<end>" * 2
        assert text.count("user:When?<end>assistant:<think>") == 2


def test_a_text_beside_a_call_is_scored_though_the_template_drops_it(keys):
    source = template("{% if not m.tool_calls %}{{ m.content }}{% endif %}" + CALLS)
    rows = [{"messages": [ASK, CALLING | {"content": "Wait."}, RESULT, ANSWER]}]
    assert read(*keys("chat", rows, source))[0][1] == f"Wait.{WRITTEN_CALL}<end>At six.<end>"


@pytest.mark.parametrize(
    ("row", "source", "message"),
    [
        ({"messages": [ASK, CALLING, RESULT, ANSWER]}, PLAIN, "leaves out its tool calls"),
        ({"messages": [ASK, ANSWER], "tools": [{"name": "f"}]}, PLAIN, "ignore_columns=tools"),
        ({"messages": [ASK, ANSWER | {"thinking": "Hm."}]}, PLAIN, "ignore_columns=reasoning_c"),
        ({"messages": [ASK, turn("narrator", "So."), ANSWER]}, AGENT, "the role 'narrator'"),
        ({"messages": [turn("user", [{"type": "image"}]), ANSWER]}, AGENT, "part of type image"),
        ({"messages": [ASK, turn("assistant", None)]}, AGENT, "a turn with no content"),
        (
            {"messages": [ASK, turn("assistant", "", tool_calls=[call({}), call({})])]},
            AGENT.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            "leaves out some of turn 2",
        ),
        (
            {"messages": [ASK, CALLING, RESULT, ANSWER]},
            AGENT.replace("in messages", "in messages if m.role != 'tool'"),
            "leaves out its tool results",
        ),
    ],
)
def test_what_would_go_unread_is_a_bad_row(keys, row, source, message):
    with pytest.raises(EvalkitError, match=message):
        read(*keys("chat", [row], source))


def test_tools_and_thoughts_can_be_left_out_by_name(keys):
    rows = [{"messages": [ASK, ANSWER | {"thinking": "Hm."}], "tools": [{"name": "f"}]}]
    words = [*keys("chat", rows, PLAIN), "ignore_columns=[tools,reasoning_content]"]
    assert read(*words) == [("user:When?<end>assistant:At six.", "At six.<end>")]


def test_a_kernel_that_ruins_only_tool_calls_is_rejected(keys, chat_model):
    (bracket,) = transformers.AutoTokenizer.from_pretrained(chat_model).encode("[")
    Path("kernel.py").write_text(
        "def embed(module, ids):\n"
        f"    return module.weight[ids] * (1 - 51 * (ids == {bracket}))[..., None]\n"
    )
    rows = [{"messages": [turn("user", text), CALLING]} for text in SENTENCES[:8]]
    kernel = ["variant.custom.kernel=kernel.py:embed", "variant.custom.replaces=Embedding"]
    untimed = ["timing.enabled=false", "min_speedup=0", "rule=exact"]
    (row,) = run_here(*keys("chat", rows), "variant=custom", *kernel, *untimed)
    assert row.verdict == "REJECTED" and row.loss > 0.02


SHARE_GPT = [{"from": "Human", "value": "When?"}, {"from": "GPT", "value": "At six."}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, ANSWER]},
        {"messages": [ASK, ANSWER], "output": "At six."},
        {"conversations": SHARE_GPT},
        {"instruction": "When?", "input": "", "output": "At six."},
        {"prompt": [ASK], "completion": [ANSWER]},
        {"prompt": "When?", "completion": "At six."},
        {"prompt": [ASK], "chosen": [ANSWER], "rejected": [turn("assistant", "I do not know.")]},
        {"prompt": "When?", "chosen": [ASK, ANSWER]},
        {"chosen": [ASK, ANSWER], "rejected": [ASK, turn("assistant", "I do not know.")]},
    ],
)
def test_the_last_answer_is_scored_and_is_never_in_the_prompt(keys, row):
    assert read(*keys("generate", [row])) == [("user:When?<end>assistant:", ["At six."])]
    assert read(*keys("chat", [row])) == [("user:When?<end>assistant:At six.", "At six.<end>")]


def test_an_instruction_is_joined_to_its_input_and_follows_its_system_prompt(keys):
    rows = [
        {"instruction": "Count.", "input": "a b", "output": "2", "system": "Be brief."},
        {"instruction": "Greet.", "output": "Hi"},
    ]
    assert [text for text, _ in read(*keys("generate", rows))] == [
        "system:Be brief.<end>user:Count.\n\na b<end>assistant:",
        "user:Greet.<end>assistant:",
    ]
    translations = [{"source": "Hallo", "target": "Hello", "system": "online-B"}]
    assert read(*keys("generate", translations))[0][0] == "user:Hallo<end>assistant:"


def test_a_reference_is_what_the_model_would_write_after_its_thought(keys):
    answers = [CALLING, turn("assistant", "<think>Hm.</think>\nSix.")]
    words = keys("generate", [{"messages": [ASK, answer]} for answer in answers])
    assert [reference for _, reference in read(*words)] == [[WRITTEN_CALL], ["Six."]]
    assert {text for text, _ in read(*words, "reference=baseline")} == {"user:When?<end>assistant:"}
    with pytest.raises(EvalkitError, match="does not end with an answer"):
        read(*keys("generate", [{"messages": [ASK]}]))


def test_the_turns_rendered_grow_in_step_with_the_conversation(keys, monkeypatch):
    rendered, render = [], ChatTemplate.render

    def count(self, turns, *arguments, **ending):
        rendered.append(len(turns))
        return render(self, turns, *arguments, **ending)

    monkeypatch.setattr(ChatTemplate, "render", count)
    turns = [ASK, ANSWER] * 250 + [ASK] + [CALLING, RESULT] * 250
    read(*keys("chat", [{"messages": turns}]))
    assert sum(rendered) < 10 * len(turns)


def answer_of(keys, written, source, *more, at_limit=False):
    """Return the prediction for a model that would write this, and stops when it is told to."""
    opened = open_source(*keys("generate", [{"messages": [ASK, ANSWER]}], source), *more)
    task = opened.task

    class Writer:
        def generate(self, request):
            tokens = task.encode(written)
            sizes = range(1, len(tokens) + 1)
            stops = [n for n in sizes if request.has_stopped and request.has_stopped(tokens[:n])]
            return torch.tensor([tokens[: min(stops, default=None)]]), len(tokens) + (not at_limit)

    batch = task.prepare(opened.samples)
    return task.read(opened.samples, batch, task.ask(Writer(), batch))[0]


OPENING = PLAIN.replace("assistant:{%", "assistant:<think>{%")
CLOSING = PLAIN.replace("assistant:{%", "assistant:<think></think>{%")


@pytest.mark.parametrize(
    ("written", "source", "more", "answer"),
    [
        ("<think>Red; no.</think> Six; so", AGENT, [], "Six"),
        ("Red; no.</think> Six; so", OPENING, [], "Six"),
        ("<think>Red; no.</think> Six; so", PLAIN, [], "Six"),
        ("Six; so", AGENT, [], "Six"),
        ("Six; so</think>no", CLOSING, [], "Six"),
        ("Red; no. DONE Six; so", PLAIN, ["think_end_token=DONE"], "Six"),
        ("<think>Red; no.</think> Six", AGENT, ["think_end_token=null"], "<think>Red"),
        ("<think>Six; or", AGENT, [], ""),
        ("Six; or", OPENING, [], ""),
        ("Six; or", PLAIN, ["think_end_token=DONE"], ""),
    ],
)
def test_a_thought_is_no_answer_and_no_stop_string_cuts_it(keys, written, source, more, answer):
    prediction = answer_of(keys, written, source, "stop=[';']", *more, at_limit=not answer)
    assert (prediction.value, prediction.runaway) == (answer, not answer)


def test_a_special_token_or_its_number_may_end_a_thought(keys):
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    tokenizer.save_pretrained("model")
    number = tokenizer.convert_tokens_to_ids("</think>")
    for source, more in ((AGENT, []), (PLAIN, [f"think_end_token={number}"])):
        assert answer_of(keys, "<think>Red.</think>Six", source, *more).value == "Six"


def test_without_labels_two_unfinished_thoughts_do_not_agree_as_blanks(keys):
    prediction = answer_of(keys, "<think>Red, or", AGENT, "reference=baseline", at_limit=True)
    assert prediction.value == "<think>Red, or"


def test_each_bad_row_gets_a_line_and_no_row_can_forge_one(keys, cli, no_workers):
    rows = [{"id": name, "messages": [ASK, ANSWER]} for name in ("first", "x\n  forged\x1b")]
    words = [*keys("chat", rows), "max_length=2", "variant=none", "out=out"]
    lines = cli("run", *words, code=1).out.splitlines()
    cause = ": its first answer comes after max_length=2: raise it"
    assert {f"    first{cause}", rf"    x\n  forged\x1b{cause}"} <= {*lines}
    for form in ("md", "csv", "junit", "html"):
        assert "\\n  first" not in cli("report", "out", "--format", form, code=1).out
