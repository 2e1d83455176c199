"""Runs whose scores or clocks would look fine and measure nothing."""

import re
import shutil
import threading
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from baseline_only import open_source
from support import ROOT, SENTENCES, predict, results, reviews, run_here, write_rows

from evalkit import EvalkitError
from evalkit.measure.device import hold_device

UNTIMED = ["variant=gelu_tanh", "min_speedup=0", "timing.enabled=false"]


@pytest.fixture
def talker(small_model):
    """The keys of a `generate` job, on a copy of the model that the test may change."""
    shutil.copytree(small_model[1].partition("=")[2], "model")
    write_rows("rows.jsonl", [{"input": text[:20], "reference": text} for text in SENTENCES[:6]])
    return ["task=generate", "model=model", "data=rows.jsonl", "metric=chrf", "max_new_tokens=16"]


def test_pasted_rows_are_not_approved(sentiment):
    write_rows("rows.jsonl", reviews()[:24] * 15)
    (row,) = run_here(*sentiment, "data=rows.jsonl", "budget=2pp", *UNTIMED)
    assert row.verdict == "INCONCLUSIVE" and "336 of 360 samples repeat" in row.notes[0]


def test_a_text_that_was_pasted_proves_no_more(small_model):
    def bound(copies):
        Path("a.txt").write_text(" ".join(SENTENCES[:12] * copies))
        keys = ["data=a.txt", "limit=null", "variant=fused_norm", "batch_size=32"]
        return run_here(*small_model, *UNTIMED, *keys)[-1].loss_high

    assert bound(8) > 0.8 * bound(1)


def test_doubled_journal_lines_count_once(sentiment, report):
    (row,) = run_here(*sentiment, *UNTIMED, "budget=2pp")
    journal = next(Path("out").rglob("journal.jsonl"))
    journal.write_text(journal.read_text() * 5)
    (again,) = report("out", "--budget=2pp")
    assert (again["verdict"], again["samples"]) == ("INCONCLUSIVE", 96)
    assert again["loss_high"] == pytest.approx(row.loss_high)


def test_cut_texts_are_counted_and_one_answer_approves_nothing(sentiment):
    rows = [row | {"text": "The film was " * 200 + row["text"]} for row in reviews()[:12]]
    keys = [f"data={write_rows('rows.jsonl', rows)}", "reference=baseline", "rule=exact"]
    (row,) = run_here(*sentiment, *UNTIMED, *keys)
    assert row.verdict == "INCONCLUSIVE" and "same answer" in row.reason
    assert "12 of 12 texts were cut to fit the model" in row.notes


def test_a_variant_that_stops_sooner_gets_no_credit_for_it(talker):
    Path("brief.py").write_text(
        "def brief(model):\n"
        "    model.lm_head = End(model.lm_head)\n"
        "    return model\n"
        "import torch\n"
        "class End(torch.nn.Sequential):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x).index_fill(-1, torch.tensor(0), 1e4)\n"
    )
    keys = ["variant=custom", "variant.custom.kernel=brief.py:brief", "stop=null", "batch_size=1"]
    (row,) = run_here(*talker, *keys, "early_stop=false")
    measured = results("out")[0].journal.read()
    assert [pair["longest_outputs"] for pair in measured.pairs] == [[16, 0]] * 6
    first = sum(pair["baseline_steps"][0] for pair in measured.pairs)
    assert row.speedup == pytest.approx(first / measured.seconds()[:, 1].sum())
    assert any("outputs are shorter" in note for note in row.notes)


def test_a_runaway_is_seen_where_the_last_token_is_forced(talker):
    model = tiny.build("bart", vocab_size=400, forced_eos_token_id=2)
    model.final_logits_bias[0, 7] = 100
    model.save_pretrained("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model", pad_token="<end>")
    tokenizer.save_pretrained("model")
    assert [found["runaway"] for found in predict(*talker)[0].values()] == [True] * 6


def test_a_chat_takes_a_system_prompt_and_options_and_has_no_today(talker):
    Path("model/chat_template.jinja").write_text(
        "{{ strftime_now('%Y') }}{% if think %} hm{% endif %}"
        "{% for turn in messages %} {{ turn.role }}: {{ turn.content }}{% endfor %}"
    )
    source = open_source(*talker, "system=Be brief.", "chat_options.think=true")
    prompt = source.task.tokenizer.decode(source.task.prepare(source.samples[:1])["input_ids"][0])
    assert prompt.startswith("2025 hm system: Be brief. user: ")
    with pytest.raises(EvalkitError, match=r"does not read chat_options\.tihnk"):
        open_source(*talker, "chat_options.tihnk=true")


def test_details_show_inputs_and_outputs_when_none_got_worse(cli, sentiment):
    run_here(*sentiment, *UNTIMED, "limit=8")
    said = cli("report", "out", "--details").out
    assert said.count("input") >= 3 and "The " in said and "tive" in said


def test_a_waiting_run_is_told_who_has_the_device(monkeypatch):
    monkeypatch.setattr("evalkit.measure.device.WAITING_SECONDS", 0.01)
    told, heard, cpu = [], threading.Event(), torch.device("cpu")

    def wait():
        with hold_device(cpu, lambda **event: (told.append(event), heard.set()), "relu"):
            pass

    with hold_device(cpu, lambda **event: None, "int8 on gpt2"):
        (waiter := threading.Thread(target=wait)).start()
        heard.wait(30)
    waiter.join()
    assert told[0]["waiting_for"].startswith("int8 on gpt2 (process ")


@pytest.mark.parametrize("new", ["torch.nn.Tanh()", "torch.tanh"])
def test_a_layer_that_is_set_under_the_wrong_name_is_an_error(sentiment, new):
    Path("k.py").write_text(
        f"import torch\ndef f(model):\n    model.distilbert.transformer.layer[1].ffn.act = {new}\n"
    )
    (row,) = run_here(*sentiment, *UNTIMED, "variant=custom", "variant.custom.kernel=k.py:f")
    assert row.verdict == "ERROR" and re.search("never ran|matches nothing", row.reason)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter's launches are counted")
def test_a_fallback_does_not_stand_in_for_a_triton_kernel(cli, sentiment):
    shutil.copy(ROOT / "examples" / "triton_gelu.py", "fast.py")
    Path("k.py").write_text(
        "import fast, torch\n"
        "def f(x):\n    return fast.gelu(x) if x.is_cuda else torch.nn.functional.gelu(x)\n"
    )
    keys = [*sentiment, *UNTIMED, "variant=custom", "variant.custom.kernel=k.py:f"]
    refused, meant = run_here(*keys, "variant.custom.replaces=gelu", "backend=auto,torch")
    assert "only a fallback" in refused.reason and meant.verdict == "APPROVED"
    assert "only a fallback" in cli("check", "k.py:f", "--op=gelu", code=4).out
