"""KL and flips as metrics, and the conversations that they are measured on."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from baseline_only import open_source
from support import SENTENCES, SMOL, changed, plan, results, run_here, write_rows
from swapping import swap

from evalkit.errors import EvalkitError
from evalkit.measure.batches import plan_looks

UNTIMED = ["timing.enabled=false", "min_speedup=0"]


def chats(count=40):
    roles = ["user", "assistant"] * 2
    return [
        [{"role": role, "content": f" {SENTENCES[n + k]} "} for k, role in enumerate(roles)]
        for n in range(count)
    ]


@pytest.fixture
def keys(chat_model):
    data = write_rows("chats.jsonl", [{"messages": turns} for turns in chats()])
    return ["task=chat", f"model={chat_model}", f"data={data}"]


@pytest.mark.parametrize("real", [False, True])
def test_only_the_assistants_tokens_and_the_ends_of_its_turns_are_scored(real, keys):
    source = open_source(*keys, *[f"model={SMOL}"] * real, "system=Be brief.")
    sample = next(sample for sample in source.samples if sample.id == "row 1")
    end, answers = source.task.tokenizer.eos_token, [SENTENCES[1], SENTENCES[3]]
    scored = source.task.tokenizer.decode(sample.input["targets"])
    assert [text.strip() for text in scored.split(end)] == [*answers, ""]
    assert "Be brief." in source.task.tokenizer.decode(sample.input["tokens"])


def test_a_checkpoint_that_would_not_stop_after_an_answer_is_refused(keys, chat_model):
    end = transformers.AutoTokenizer.from_pretrained(chat_model).eos_token_id
    for name, ends in (("whole", [end, 7]), ("lost", [7])):
        shutil.copytree(chat_model, name)
        transformers.GenerationConfig(eos_token_id=ends).save_pretrained(name)
    keys = changed(keys, "model=whole", "variant=checkpoint", "variant.checkpoint.path=lost")
    (row,) = run_here(*keys)
    assert row.verdict == "ERROR" and f"add {end} to eos_token_id" in row.reason


def test_conversations_read_alike_in_the_forms_that_people_save(keys):
    roles, turns = {"user": "human", "assistant": "gpt"}, [own[:2] for own in chats(3)]
    forms = [
        [{"messages": own} for own in turns],
        [{"conversations": [{"from": roles[t["role"]], "value": t["content"]} for t in own]} for own in turns],
        [{"messages": [t | {"content": [{"type": "text", "text": t["content"]}]} for t in own]} for own in turns],
        [{"prompt": own[0]["content"], "response": own[1]["content"]} for own in turns],
    ]  # fmt: skip
    files = [write_rows(f"{number}.jsonl", rows) for number, rows in enumerate(forms)]
    with Path("table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], *([own] for own in turns)])
    found = [
        [s.digest for s in open_source(*keys, f"data={f}").samples] for f in [*files, "table.csv"]
    ]
    assert all(own == found[0] for own in found) and len(set(found[0])) == 3
    write_rows("prompts.jsonl", [{"messages": turns[0][:1]}])
    with pytest.raises(EvalkitError, match="no answer to score"):
        open_source(*keys, "data=prompts.jsonl")


@pytest.mark.parametrize("resident", ["both", "one"])
def test_kl_and_flips_are_those_of_the_two_models_on_every_chat(resident, keys, chat_model):
    words = [*keys, *UNTIMED, "variant=int4", f"timing.resident={resident}", "timing.pairs=1"]
    kl, flips = run_here(*words, "metric=kl,flips", "early_stop=false")
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    changed, sums = swap(model, "int4")[0], torch.zeros(3)
    for own in (sample.input for sample in open_source(*keys).samples):
        with torch.no_grad():
            old, new = (
                m(torch.tensor([own["tokens"]])).logits[0, own["places"]].log_softmax(-1)
                for m in (model, changed)
            )
        sums += torch.tensor(
            [(old.exp() * (old - new)).sum(), (old.argmax(-1) != new.argmax(-1)).sum(), len(old)]
        )
    assert (kl.loss_unit, kl.budget, kl.baseline) == ("nats", 0.02, 0)
    assert kl.loss == pytest.approx(float(sums[0] / sums[2]), rel=0.03) and kl.loss > 1e-3
    assert flips.loss == pytest.approx(100 * float(sums[1] / sums[2]), abs=0.5) and flips.loss > 1


def test_a_budget_in_nats_approves_and_rejects(keys):
    words = [*keys, *UNTIMED, "budget=0.2", "variant=int8_weights,drop_layers"]
    good, bad = run_here(*words, "variant.drop_layers.layers=[0,1,2]")
    assert (good.verdict, bad.verdict) == ("APPROVED", "REJECTED") and bad.samples == 16
    for budget in ("budget=1pp", "metric=flips budget=2%", "metric=perplexity budget=0.1nats"):
        with pytest.raises(EvalkitError, match="does not fit"):
            plan(*keys, *budget.split())


def test_a_run_that_may_approve_early_stops_and_can_go_on(small_model):
    words = [
        *small_model[:3],
        "window=6",
        "metric=kl",
        "budget=0.3",
        "variant=int8_weights",
        "min_speedup=0",
    ]
    (early,) = run_here(*words, "early_stop=both", "max_memory=2", "timing.pairs=6")
    assert early.verdict == "APPROVED" and "stopped early" in early.reason and not early.notes[1:]
    assert early.samples <= early.samples_planned / 3 and early.memory
    (whole,) = run_here(*words, "timing.pairs=6")
    first, second = sorted((own.journal.whole_lines() for own in results("out")), key=len)
    assert whole.samples == whole.samples_planned and second.startswith(first)


def test_it_stacks_with_lossless_and_shows_in_a_choice_task(small_model):
    rows = [
        {"question": text[:20], "choices": [text[20:], "no"], "label": 0} for text in SENTENCES[:8]
    ]
    keys = ["task=choice", small_model[1], f"data={write_rows('q.jsonl', rows)}", *UNTIMED]
    for row in run_here(*keys, "variant=kv_cache+lossless") + run_here(
        *small_model, *UNTIMED, "variant=kv_cache+lossless", "workload=decode"
    ):
        assert row.details["coverage"][0]["calls"], row.reason
        assert "1,024 -> 320 bytes per token" in row.details["coverage"][0]["notes"][0]


@pytest.fixture
def long_chats(chat_model):
    """The keys of two conversations of about 5,000 tokens, on a model that holds 8,192."""
    config = Path(shutil.copytree(chat_model, "model"), "config.json")
    longer = json.loads(config.read_text()) | {"max_position_embeddings": 8192}
    config.write_text(json.dumps(longer))
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokens = tokenizer(" ".join(SENTENCES * 2)).input_ids
    rows = [{"prompt": "Go.", "response": tokenizer.decode(tokens[n : n + 5000])} for n in (0, 9)]
    return ["task=chat", "model=./model", f"data={write_rows('long.jsonl', rows)}"]


def test_a_conversation_is_read_to_the_end_of_the_models_context(long_chats):
    source = open_source(*long_chats)
    assert all(len(s.input["targets"]) > 4990 and not s.cut for s in source.samples)
    (look,) = plan_looks(source.samples, 2, source.task.longest_batched)
    assert [len(batch.samples) for batch in look] == [1, 1]


def test_a_very_long_conversation_is_scored_on_a_draw_of_its_whole_length(long_chats, monkeypatch):
    monkeypatch.setattr("evalkit.tasks.chat._MOST_SCORED", 500)
    for sample in open_source(*long_chats).samples:
        places, tokens = sample.input["places"], sample.input["tokens"]
        assert len(set(places)) == 500 and places[-1] == len(tokens) - 1 > 4990
        assert 60 < sum(place > 4096 for place in places) < 130 and not sample.cut
        assert sample.input["targets"][:-1] == [tokens[place + 1] for place in places[:-1]]


def test_the_note_on_cut_conversations_names_what_cut_them(long_chats):
    config = Path("model/config.json")
    config.write_text(config.read_text().replace("8192", "128"))
    rows = run_here(*long_chats, *UNTIMED, "variant=fused_norm", "max_length=100,200")
    assert "2 of 2 texts were cut to max_length=100" in rows[0].notes
    assert "2 of 2 texts were cut to fit the model" in rows[1].notes
