"""What breaks in production while scores hold: JSON, tool calls and the length of answers."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from server_stand_in import StandIn
from support import changed, plan, run_here, write_rows

from evalkit.errors import EvalkitError, UsageError
from evalkit.scoring.json_answers import json_counter, read_schema
from evalkit.scoring.tool_calls import find_calls, spell_calls
from evalkit.tasks.call_reader import CallReader
from evalkit.tasks.chat_template import ChatTemplate

SCHEMA = {
    "type": "object",
    "required": ["n"],
    "properties": {"n": {"$ref": "#/$defs/n"}},
    "$defs": {"n": {"type": "integer"}},
}
CALL = '{"name": "add", "arguments": {"a": 1, "b": "x"}}'
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role[0] }}: {{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}a: {% endif %}"
)
AS_JSON = "<call>\n{{ c.function | tojson }}\n</call>"


@pytest.mark.parametrize(
    ("text", "is_json", "fits"),
    [
        (' {"n": 3}\n', 1, 1), ('{"n": "3"}', 1, 0), ("[]", 1, 0), ('{"n": 3', 0, 0), ("3", 0, 0), ("", 0, 0),
        ('{"n": NaN}', 0, 0), ('```json\n{"n": 3}\n```', 0, 0), ('{"n": 3} Done.', 0, 0), ("[" * 10**5, 0, 0),
    ],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_an_answer_is_json_as_a_service_would_parse_it(text, is_json, fits):
    assert [json_counter(schema)(None, text)[0] for schema in (None, json.dumps(SCHEMA))] == [
        is_json,
        fits,
    ]


@pytest.mark.parametrize(
    "wrap",
    [lambda s: s, lambda s: {"type": "json_schema", "json_schema": {"name": "a", "schema": s}}],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_is_read_as_people_save_it(wrap, encoding):
    Path("s.json").write_text(json.dumps(wrap(SCHEMA), indent=2), encoding)
    assert json.loads(read_schema("s.json")) == SCHEMA


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("{", "no JSON Schema"), ("[]", "no JSON Schema"), ('{"type": "objekt"}', "no JSON Schema"),
        ('{"n": 3}', "no keyword"), ('{"$ref": "other.json"}', "is not in this file"),
    ],
)  # fmt: skip
def test_a_file_that_would_allow_anything_or_fetch_another_is_refused(content, said):
    Path("s.json").write_text(content)
    with pytest.raises(UsageError, match=said):
        read_schema("s.json")


@pytest.mark.parametrize(
    ("text", "is_same"),
    [
        ('Sure. <tool_call>{"arguments": {"b": "x", "a": 1.0}, "name": "add"}</tool_call>', True),
        ('[{"name": "add", "parameters": {"a": 1, "b": "x"}}]', True),
        (json.dumps({"tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1, "b": "x"}'}}]}), True),
        ("[add(b='x', a=1)]", True),
        (CALL.replace("1", "true"), False), (CALL.replace("1", '"1"'), False), (CALL.replace("add", "sum"), False),
        (CALL[:-1], False), (CALL * 2, False), ("add(a=open('x'))", False),
    ],
)  # fmt: skip
def test_calls_are_the_same_by_their_function_and_arguments(text, is_same):
    assert (spell_calls(find_calls(text)) == spell_calls(find_calls(CALL))) == is_same


def reader_of(folder, form, model_type="llama", special=()):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": [*special]})
    tokenizer.chat_template = TEMPLATE.replace("CALL", form)
    config, template = (
        transformers.AutoConfig.for_model(model_type),
        ChatTemplate(tokenizer, None, None, ""),
    )
    reader = CallReader(tokenizer, config, template, False)
    tool = {
        "name": "add",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
    }
    given = {
        "tokens": tokenizer("<|im_start|>assistant\n").input_ids,
        "tools": [{"type": "function", "function": tool}],
    }
    return lambda text: json.loads(reader.read(tokenizer(text).input_ids, given, str))


@pytest.mark.parametrize("special", [[], ["<call>"]])
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_a_call_counts_only_between_the_templates_own_markers(chat_model, special, model_type):
    read = reader_of(chat_model, AS_JSON, model_type, special)
    assert read(f"Well. <call>{CALL}</call>") == [json.loads(CALL)]
    assert read(CALL) == read(f"<call>{CALL}") == read(f"{CALL}</call>") == []


def test_without_markers_the_answer_must_be_the_call(chat_model):
    read = reader_of(chat_model, "{{ c.function | tojson }}")
    assert (read(CALL), read(f"```json\n{CALL}\n```")) == ([json.loads(CALL)], [])


def test_other_forms_need_transformers_rules_which_know_the_arguments_types(chat_model):
    parameters = "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
    form = "<tool_call><function={{ c.function.name }}>" + parameters + "</function></tool_call>"
    with pytest.raises(EvalkitError, match="neither JSON nor Python"):
        reader_of(chat_model, form)
    text = "<tool_call><function=add><parameter=a>1</parameter><parameter=b>x</parameter></function></tool_call>"
    assert reader_of(chat_model, form, "qwen3_5")(text) == [json.loads(CALL)]


@pytest.fixture
def judge(chat_model):
    """Judge two scripted servers, each a function from a prompt's number to its answer."""
    shutil.copytree(chat_model, "model")
    Path("model/chat_template.jinja").write_text(TEMPLATE.replace("CALL", AS_JSON))
    servers = [StandIn("model") for _ in range(2)]

    def run(answers, rows, *more):
        keys = [
            "task=generate",
            "model=model",
            f"data={write_rows('rows.jsonl', rows)}",
            "budget=3pp",
        ]
        for side, server, answer in zip(("baseline", "variant"), servers, answers, strict=True):

            def script(body, server=server, answer=answer):
                digits = "".join(filter(str.isdigit, server.tokenizer.decode(body["prompt"])))
                choice = {"text": answer(int(digits or 0)), "finish_reason": "stop"}
                return f"data: {json.dumps({'choices': [choice]})}\n\n".encode()

            server.script = script
            keys += [f"{side}=server", f"{side}.server.url={server.url}"]
        return run_here(
            *changed(keys, "min_speedup=0", "timing.enabled=false", "batch_size=4", *more)
        )[0]

    yield run
    for server in servers:
        server.shutdown()
        server.server_close()


def answer(number):
    return json.dumps({"n": number, "text": "a" * (10 + number % 30)})


PROMPTS = [{"prompt": f"Say {number}."} for number in range(160)]


@pytest.mark.parametrize(
    ("variant", "more", "verdict", "said"),
    [
        (answer, [], "APPROVED", "within 3pp"),
        (lambda n: answer(n)[: -1 if n % 20 == 0 else None], [], "INCONCLUSIVE", "to reject it"),
        (lambda n: answer(n).replace('"n"', '"m"'), ["schema=s.json"], "REJECTED", "over 3pp"),
        (lambda n: answer(14 + n % 2), [], "INCONCLUSIVE", "only 2 different answers"),
        (
            lambda n: answer(n).replace(":", ":     "),
            [],
            "REJECTED",
            "% more than the baseline, over 10%",
        ),
        (
            lambda n: answer(n).replace(":", ":     "),
            ["max_length_change=30%"],
            "APPROVED",
            "within 3pp",
        ),
    ],
    ids=[
        "the same",
        "5% broken",
        "another key",
        "fixed answers",
        "25% longer",
        "longer, and allowed",
    ],
)
def test_valid_json_needs_only_prompts(judge, variant, more, verdict, said):
    Path("s.json").write_text(json.dumps(SCHEMA))
    row = judge([answer, variant], PROMPTS, "metric=valid_json", *more)
    assert (row.verdict, row.baseline) == (verdict, 100) and said in row.reason, row.reason


def test_a_job_holds_its_schema_and_not_the_files_name(chat_model):
    keys = [
        "task=generate",
        f"model={chat_model}",
        f"data={write_rows('rows.jsonl', PROMPTS)}",
        "schema=s.json",
    ]
    Path("s.json").write_text(json.dumps(SCHEMA))
    assert json.loads(plan(*keys, "metric=valid_json")[0].task.options["schema"]) == SCHEMA
    with pytest.raises(UsageError, match="only by metric=valid_json"):
        plan(*keys)


def call(number, shift=0):
    written = json.dumps({"arguments": {"n": number + shift}, "name": "say"}, separators=(",", ":"))
    return f"<call>{written}</call>" if number % 4 else f"No, not {number}."


@pytest.mark.parametrize("reference", ["labels", "baseline"])
def test_tool_calls_are_judged_against_the_reference_or_the_baseline(judge, reference):
    def turn(number):
        calls = [{"function": {"name": "say", "arguments": json.dumps({"n": number})}}]
        return (
            {"role": "assistant", "tool_calls": calls}
            if number % 4
            else {"role": "assistant", "content": "No."}
        )

    rows = [{"messages": [{"role": "user", "content": f"Say {n}."}, turn(n)]} for n in range(60)]
    keys = "metric=tool_calls", f"reference={reference}", "budget=10pp", "early_stop=false"
    same, other = (
        judge([call, variant], rows, *keys) for variant in (call, lambda n: call(n, n % 2))
    )
    assert (same.baseline, same.value, same.verdict) == (100, 100, "APPROVED"), same.reason
    assert (other.value, other.verdict) == (50, "REJECTED")


def test_a_model_that_never_calls_a_tool_shows_nothing(judge):
    row = judge(
        [answer, answer], PROMPTS[:60], "metric=tool_calls", "reference=baseline", "budget=10pp"
    )
    assert row.verdict == "INCONCLUSIVE" and "no loss can show" in row.reason
