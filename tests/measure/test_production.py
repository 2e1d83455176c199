"""Checkpoints as variants, baselines that are variants, one model at a time, memory, decoding."""

import json
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import GPT2, WHISPER, plan, results, run_here

import evalkit
from evalkit import EvalkitError
from evalkit.measure import loading
from evalkit.measure.loading import Source
from evalkit.measure.memory import working_bytes
from evalkit.measure.residency import Needs, choose_residency
from evalkit.store.identity import baseline_id, result_id
from evalkit.swaps import linears


@pytest.fixture
def text(small_model):
    return [*small_model, "rule=exact", "budget=5%"]


def test_a_checkpoint_is_judged_with_its_own_weights_and_hashed(text):
    model = transformers.AutoModelForCausalLM.from_pretrained(text[1].removeprefix("model="))
    shutil.copytree(model.name_or_path, "other")
    keys = [*text, "variant=checkpoint", "variant.checkpoint.path=other", "min_speedup=0"]
    (same,) = run_here(*keys)
    assert (same.variant, same.loss, same.verdict) == ("checkpoint(other)", 0, "APPROVED")
    model.lm_head.weight.data *= 0.3
    model.save_pretrained("other")
    (worse,) = run_here(*keys, "timing.resident=one")
    assert worse.verdict == "REJECTED" and worse.baseline == pytest.approx(same.baseline)
    assert result_id(plan(*keys)[0]) != same.id and worse.details["divergence"]["kl"] > 0.1


def test_perplexity_refuses_another_tokenizer_by_name(text):
    (row,) = run_here(*text, "variant=checkpoint", f"variant.checkpoint.path={GPT2}")
    assert row.verdict == "ERROR" and f"checkpoint {GPT2}: its tokenizer" in row.reason


@pytest.mark.long
def test_a_checkpoint_of_another_kind_hears_with_its_own_processor():
    other = "variant.checkpoint.path=facebook/wav2vec2-base-960h"
    keys = [f"model={WHISPER}", "limit=1", "rule=exact", "budget=60pp", "timing.enabled=false"]
    (row,) = run_here(*keys, "variant=checkpoint", other)
    assert row.accuracy_verdict == "APPROVED" and row.details["changed"] == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["variant=checkpoint"], "needs variant.checkpoint.path="),
        (["variant=int8+checkpoint"], "put it first"),
        (["baseline=checkpoint"], "needs baseline.checkpoint.path="),
        (["baseline=int9"], "did you mean int"),
        (["baseline.int8.exclude=x"], "option of no baseline"),
        (["model_args.subfolder=x"], "cannot set subfolder"),
        (["max_memory=0"], "max_memory=0 should be greater"),
        (["timing.resident=two"], "timing.resident=two"),
    ],
)
def test_mistakes_are_refused_before_anything_loads(text, keys, message):
    with pytest.raises(EvalkitError, match=message):
        plan(*text, *keys)


@pytest.mark.parametrize("resident", ["both", "one"])
def test_a_checkpoint_can_be_the_baseline(text, resident):
    model = transformers.AutoModelForCausalLM.from_pretrained(text[1].removeprefix("model="))
    shutil.copytree(model.name_or_path, "other")
    model.lm_head.weight.data *= 0.3
    model.save_pretrained("other")
    keys = [*text, f"timing.resident={resident}"]
    (forth,) = run_here(*keys, "variant=checkpoint", "variant.checkpoint.path=other")
    (back,) = run_here(*keys, "baseline=checkpoint", "baseline.checkpoint.path=other")
    assert (back.baseline, back.value) == pytest.approx((forth.value, forth.baseline))
    assert (forth.accuracy_verdict, back.accuracy_verdict) == ("REJECTED", "APPROVED")


def test_a_baseline_that_is_a_variant(text):
    control, plain = run_here(*text, "baseline=int4", "variant=int4,none")
    assert (control.baseline_variant, control.loss, control.memory) == ("int4", 0, 1)
    assert plain.baseline == control.value != plain.value
    assert len({baseline_id(job) for job in plan(*text, "baseline=none,int4,int8")}) == 3


@pytest.mark.parametrize("no_shape_probe", ["probed"])
def test_one_at_a_time_gives_the_same_scores_and_never_holds_two_models(
    no_shape_probe, text, monkeypatch
):
    (both,) = run_here(*text, "variant=int8", "timing.resident=both")
    loaded, load, swap = [], Source.load_model, linears.SwappedLinear.__init__

    def load_alone(source):
        assert not any(model() for model in loaded)
        loaded.append(weakref.ref(model := load(source)))
        return model

    originals = []

    def swap_frugally(self, layer, *arguments):
        assert not any(weight() is not None for weight in originals)
        originals.append(weakref.ref(layer.weight))
        swap(self, layer, *arguments)

    monkeypatch.setattr(Source, "load_model", load_alone)
    monkeypatch.setattr(linears.SwappedLinear, "__init__", swap_frugally)
    (one,) = run_here(*text, "variant=int8", "timing.resident=one")
    assert (one.value, one.baseline) == pytest.approx((both.value, both.baseline)), one.reason
    assert len(loaded) == 15  # the plan's, six pairs of blocks, and the shape probe's pair
    assert "one model at a time" in " ".join(one.notes)
    assert one.details["peak_bytes"] == pytest.approx(both.details["peak_bytes"], rel=0.02)
    (folder,) = [f for f in results("out") if f.read_job()[0] == one.id]
    measured = folder.journal.read()
    order = [(pair["block"], pair["baseline_first"]) for pair in measured.pairs]
    assert sorted(set(order)) == [(n, n % 2 == 0) for n in range(6)] and len(order) > 6
    assert measured.evidence().pairs.shape == (6, 2)


def test_residency_follows_the_memory_that_is_free():
    needs = Needs(largest_model=14, both=25)
    assert [choose_residency("auto", needs, free) for free in (24, 80)] == ["one", "both"]
    with pytest.raises(EvalkitError, match="GB free"):
        choose_residency("one", needs, 12)


def test_memory_alone_can_approve_or_reject(text):
    keys = [*text, "budget=200%", "timing.enabled=false", "min_speedup=0", "variant=int8_weights"]
    roomy, tight = run_here(*keys, "max_memory=0.99,0.2")
    assert (roomy.verdict, tight.verdict) == ("APPROVED", "REJECTED"), roomy.reason
    assert "peak memory" in tight.reason and 0.2 < tight.memory < 0.99
    assert roomy.details["peak_bytes"]["variant"] > roomy.details["weight_bytes"]["variant"]


def test_working_memory_is_the_peak_and_not_the_sum():
    def call():
        for size in (1, 3, 2):
            torch.empty(size << 20, dtype=torch.uint8)

    assert working_bytes(torch.device("cpu"), call) == 3 << 20


@pytest.mark.parametrize(
    "hide", [lambda w: w, lambda w: w.numpy().copy()], ids=["shared", "copied"]
)
def test_weights_that_a_users_code_hides_still_count(text, hide):
    class Hidden(torch.nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.forward = lambda x, held=hide(weight): x @ torch.as_tensor(held).T  # noqa: B008

    def hide_all(model):
        for name, layer in list(model.named_modules()):
            if linears.is_linear(layer):
                model.set_submodule(name, Hidden(layer.weight.data))

    keys = dict(key.split("=") for key in text) | {"device": "cpu", "out": "o"}
    (row,) = evalkit.run(**keys, variant=hide_all, max_memory=0.9, min_speedup=0)
    weights = row.details["weight_bytes"]
    assert weights["variant"] < 0.5 * weights["baseline"]
    assert row.verdict == "REJECTED" and "peak memory" in row.reason


def test_a_decoding_workload_is_timed_by_token_and_changes_no_score(text, cli):
    keys = [*text, "variant=none", "new_tokens=5", "batch_size=1,2"]
    rows = run_here(*keys, "workload=forward,decode")
    assert [(r.batch_size, r.workload) for r in rows] == [
        (size, workload) for size in (1, 2) for workload in ("forward", "decode")
    ]
    assert [row.value for row in rows] == pytest.approx([rows[0].value] * 4, rel=1e-4)
    assert {row.accuracy_verdict for row in rows} == {"APPROVED"}
    forward, decode = (row.details["latency"]["variant"] for row in rows[:2])
    assert forward["per_token"] is None and forward["p50"] <= forward["p95"]
    assert 0 < decode["first_token"] < decode["p50"] and 0 < decode["per_token"] < decode["p95"] / 3
    assert "decoding, batch of 2" in cli("report", "out", "--details").out


def test_a_slow_weight_only_variant_is_pointed_to_decoding(text, report):
    run_here(*text, "variant=int8_weights", "budget=900%", "min_speedup=1000")
    (row,) = report("out")
    assert row["verdict"] == "REJECTED" and "workload=decode" in " ".join(row["notes"])


@pytest.mark.parametrize("key", ["model", "variant.checkpoint.path"])
def test_weights_that_are_replaced_before_they_load_are_refused(text, key, monkeypatch):
    shutil.copytree(text[1].removeprefix("model="), "own")
    model = transformers.AutoModelForCausalLM.from_pretrained("own")
    model.get_output_embeddings().weight.data *= 2
    read = loading._read_weights

    def retrain_then_read(job, task):
        if job.model.name == "own":
            model.save_pretrained("own")
        return read(job, task)

    monkeypatch.setattr(loading, "_read_weights", retrain_then_read)
    variant = "variant=int8" if key == "model" else "variant=checkpoint"
    (row,) = run_here(*text, variant, f"{key}=own")
    assert row.verdict == "ERROR" and "own changed during the run" in row.reason


def test_a_models_own_code_needs_trust_and_is_hashed(text):
    shutil.copytree(text[1].removeprefix("model="), "own")
    config = json.loads(Path("own/config.json").read_text())
    classes = {"AutoConfig": "mine.Settings", "AutoModelForCausalLM": "mine.MineForCausalLM"}
    Path("own/config.json").write_text(
        json.dumps(config | {"model_type": "mine", "auto_map": classes})
    )
    code = (
        "import transformers\n"
        "class Settings(transformers.LlamaConfig):\n    model_type = 'mine'\n"
        "class MineForCausalLM(transformers.LlamaForCausalLM):\n    config_class = Settings\n"
    )
    Path("own/mine.py").write_text(code)
    keys = [*text, "model=own", "timing.enabled=false"]
    assert "trust_remote_code=true" in run_here(*keys)[0].reason
    (row,) = run_here(*keys, "trust_remote_code=true")
    assert row.accuracy_verdict == "APPROVED", row.reason
    Path("own/mine.py").write_text(code + "# changed\n")
    assert result_id(plan(*keys, "trust_remote_code=true")[0]) != row.id


def test_loader_arguments_reach_the_model(text):
    plain, other = run_here(*text, "timing.enabled=false", "model_args.rms_norm_eps=1e-6,0.5")
    assert not np.isclose(plain.baseline, other.baseline)


def test_records_of_two_checkpoints_do_not_merge(sentiment, cli, no_workers):
    for name, task in (("a", "sst2"), ("b", "classify")):
        shutil.copytree(sentiment[1].removeprefix("model="), name)
        keys = [f"task={task}", *sentiment[1:], "min_speedup=0", "timing.enabled=false"]
        cli(
            "approve",
            *keys,
            "variant=checkpoint",
            f"variant.checkpoint.path={name}",
            f"out=o{name}",
        )
    said = cli("merge", "oa/approval.json", "ob/approval.json", "--output=m.json", code=1)
    assert "variant" in said.err and not Path("m.json").exists()


def test_a_swap_that_is_gone_is_an_error_and_never_the_plain_model(text):
    Path("old.yaml").write_text('c: {swap: "evalkit.swaps.checkpoint:checkpoint", path: other}')
    assert run_here(*text, "variant=old.yaml")[0].verdict == "ERROR"


def test_a_checkpoint_that_joins_a_variants_file_makes_its_record_stale(sentiment, cli, no_workers):
    Path("mine.yaml").write_text("int8: {}")
    cli(
        "approve", *sentiment, "min_speedup=0", "timing.enabled=false", "variant=mine.yaml", "out=o"
    )
    Path("mine.yaml").write_text("checkpoint: {path: other}\nint8: {}")
    assert "variant.checkpoint.name was None" in " ".join(cli("verify", "o", code=5).out.split())
