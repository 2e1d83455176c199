import json
import math
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import GPT2, SENTENCES, SMOL, predict, run_here, write_rows
from text_jobs import JOBS, QUESTIONS

from evalkit import EvalkitError
from evalkit.data.sample import Sample
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.tasks.packing import fill_rows, pack


def keys_of(task):
    rows, keys = JOBS[task]
    return [f"task={task}", f"data={write_rows('data.jsonl', rows)}", *keys]


def total(found):
    return np.sum([entry["counts"] for entry in found.values()], axis=0)


@pytest.mark.parametrize("task", JOBS)
@pytest.mark.long
def test_scores_are_the_same_at_batch_sizes_1_and_16(task):
    alone, together = (predict(*keys_of(task), f"batch_size={size}")[0] for size in (1, 16))
    for name, entry in alone.items():
        assert together[name]["counts"] == pytest.approx(entry["counts"], rel=1e-5)
        assert task == "perplexity" or together[name]["value"] == entry["value"]


@pytest.mark.parametrize(
    "task",
    [
        "sst2",
        *(
            pytest.param(task, marks=pytest.mark.slow)
            for task in ("generate", "perplexity", "choice", "last_word", "squad")
        ),
    ],
)
# With the probe, for which T5's outliers could pass for a cliff.
@pytest.mark.parametrize("no_shape_probe", ["probed"])
@pytest.mark.long
def test_every_task_gives_a_verdict_for_int8_and_drop_layers(task, no_shape_probe):
    int8, dropped = run_here(
        *keys_of(task),
        "variant=int8,drop_layers",
        "variant.drop_layers.layers=[0,1,2,3]",
        *([] if task in ("sst2", "squad") else ["variant.int8.exclude=lm_head"]),
        f"budget={4 if task in ('sst2', 'choice') else 25}%",
        "rule=exact",
        "min_speedup=0",
        "device=cpu",
    )
    assert int8.verdict == "APPROVED", int8.reason
    assert int8.speedup is not None
    assert dropped.verdict == "REJECTED", dropped.reason
    assert dropped.loss > int8.loss and dropped.details["changed"] > 0
    if task == "perplexity":
        near, far = (row.details["divergence"] for row in (int8, dropped))
        assert 0 < near["kl"] < far["kl"] and near["top1"] > far["top1"]


@pytest.mark.parametrize("stride", [16, 5])
def test_perplexity_scores_each_token_once(stride):
    Path("a.txt").write_text(text := " ".join(SENTENCES[:5]))
    tokens = transformers.AutoTokenizer.from_pretrained(GPT2)(text, return_tensors="pt").input_ids
    keys = ["task=perplexity", f"model={GPT2}", "data=a.txt"]
    assert total(predict(*keys, "window=16", f"stride={stride}")[0])[1] == tokens.numel() - 1
    loss, count = total(predict(*keys)[0])
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    assert loss / count == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("architecture", "shares"),
    [("llama", True), ("gpt2", True), ("bloom", False), ("mistral", False)],
)
def test_a_shared_prefix_gives_the_plain_likelihoods_or_is_not_used(architecture, shares):
    model = tiny.build(architecture, vocab_size=50257)
    model.save_pretrained("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    tokenizer.save_pretrained("model")
    _, task = predict(
        "task=choice",
        "model=model",
        f"data={write_rows('q.jsonl', QUESTIONS)}",
        "per_character=true",
    )
    sample = Sample("", {"scored": [([5] * 9, 1), ([5] * 8 + [6, 7], 2)]}, None, None, 9, "")
    assert ("visible" in task.prepare([sample])) is shares
    scored = [
        task.encode_pair("Question: Why?\nAnswer:", text)
        for text in (" It is so", " It is not so", " It")
    ]
    batch = pack([scored, scored[:2]], 256 * shares, True)
    assert len(batch["input_ids"]) == 1 or not shares
    sums = torch.zeros(5).index_add_(0, batch["owners"], task.ask(TorchRuntime(model), batch)[0])
    for ours, (tokens, size) in zip(sums, scored + scored[:2], strict=True):
        logits = model(torch.tensor([tokens[:-1]])).logits[0, -size:]
        plain = logits.log_softmax(-1)[range(size), tokens[-size:]].sum()
        assert float(ours) == pytest.approx(float(plain), rel=1e-5)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.sampled_from([0, 64, 256]))
def test_sharing_rows_keeps_every_piece_and_never_adds_padding(sizes, width):
    rows = fill_rows(sizes, width)
    totals = [sum(sizes[n] for n in row) for row in rows]
    assert sorted(n for row in rows for n in row) == [*range(len(sizes))]
    assert all(total <= width or len(row) == 1 for total, row in zip(totals, rows, strict=True))
    assert len(rows) * max(totals) <= len(sizes) * max(sizes)


def test_an_answer_past_the_first_window_is_found():
    assert total(predict(*keys_of("squad"), "metric=exact_match")[0]).tolist() == [5, 5]


def test_labels_are_matched_by_name_and_strange_ones_are_refused():
    rows = [
        {"text": "It was awful.", "label": "Negative"},
        {"text": "Superb!", "label": "positive"},
    ]
    assert total(predict("task=sst2", f"data={write_rows('a.jsonl', rows)}")[0]).tolist() == [2, 2]
    rows[0]["label"], rows[1]["label"] = "bad", "good"
    with pytest.raises(EvalkitError, match=r"labels \(bad, good.*are not the model's"):
        predict("task=sst2", f"data={write_rows('a.jsonl', rows)}")
    assert total(predict("task=sst2", "data=a.jsonl", "labels=[bad,good]")[0]).tolist() == [2, 2]


def test_a_checkpoint_without_a_head_is_refused():
    model = tiny.build("gpt2")
    model.save_pretrained("model")
    transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained("model")
    config = json.loads(Path("model/config.json").read_text()) | {"architectures": None}
    Path("model/config.json").write_text(json.dumps(config))
    with pytest.raises(EvalkitError, match="which would be random"):
        predict(
            "task=classify",
            "model=model",
            f"data={write_rows('a.jsonl', [{'text': 'a', 'label': 0}])}",
        )


def test_causal_generation_is_greedy_whatever_the_checkpoint_ships_and_ignores_padding():
    model = tiny.build("llama", vocab_size=50257)
    model.generation_config.update(do_sample=True, temperature=5.0)
    model.save_pretrained("model")
    transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained("model")
    Path("prompts.txt").write_text("Hi\n" + SENTENCES[0])
    keys = [
        "task=generate",
        "model=model",
        "data=prompts.txt",
        "reference=baseline",
        "max_new_tokens=6",
    ]
    alone, together = (predict(*keys, f"batch_size={size}")[0] for size in (1, 2))
    assert alone == together
    assert all(entry["runaway"] and entry["tokens"] == 6 for entry in alone.values())


@pytest.mark.slow
def test_a_chat_model_gets_its_template_and_stops_by_itself():
    rows = [
        {
            "messages": [{"role": "user", "content": "What is the capital of France?"}],
            "reference": "Paris",
        }
    ]
    found, task = predict(
        "task=generate",
        f"model={SMOL}",
        f"data={write_rows('a.jsonl', rows)}",
        "max_new_tokens=120",
    )
    assert "Paris" in found["row 1"]["value"] and not found["row 1"]["runaway"]
    assert task.setting.dtype == torch.float32 or task.setting.device.type == "cuda"


@pytest.mark.slow
def test_sst2_gives_its_published_score(real_data):
    assert total(predict("task=sst2", f"data={real_data / 'text/sst2-dev.jsonl'}")[0]).tolist() == [
        794,
        872,
    ]


@pytest.mark.parametrize(
    ("task", "file", "limit", "pinned"),
    [
        ("sst2", "sst2-dev.jsonl", 64, 92.19),
        pytest.param("choice", "piqa-valid.jsonl", 48, 58.33, marks=pytest.mark.slow),
        pytest.param("last_word", "lambada-openai-test.jsonl", 48, 35.42, marks=pytest.mark.slow),
        pytest.param("squad", "squad-v1.1-dev-2000.jsonl", 32, 77.25, marks=pytest.mark.slow),
        ("perplexity", "wikitext2-raw-test.txt", 2, 26.39),
    ],
)
@pytest.mark.long
def test_slices_of_the_published_benchmarks_keep_their_scores(real_data, task, file, limit, pinned):
    model = [] if task in ("squad", "sst2") else ["model=openai-community/gpt2"]
    amount, size = total(
        predict(f"task={task}", *model, f"data={real_data / 'text' / file}", f"limit={limit}")[0]
    )
    score = math.exp(amount / size) if task == "perplexity" else 100 * amount / size
    assert score == pytest.approx(pinned, abs=0.01)


def test_a_classifier_that_looks_for_its_end_token_is_timed(cli, sentiment, no_workers, report):
    tokenizer = transformers.AutoTokenizer.from_pretrained(sentiment[1].partition("=")[2])
    tokenizer.add_special_tokens({"pad_token": "<pad>", "eos_token": "<eos>"})
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = tiny.build("bart", vocab_size=len(tokenizer), **ids).config
    config.id2label = {0: "no", 1: "yes"}
    transformers.BartForSequenceClassification(config).save_pretrained("bart")
    tokenizer.save_pretrained("bart")
    rows = [{"text": f"fine {n}<eos>", "claim": "it is all true", "label": n % 2} for n in range(4)]
    keys = ["task=classify", "model=bart", f"data={write_rows('nli.jsonl', rows)}", "variant=none"]
    assert "columns.pair=claim" in cli("run", *keys, "out=out", code=2).err
    cli("run", *keys, "ignore_columns=claim", "out=out")
    (row,) = report("out")
    assert row["speedup"] > 0
