"""What ships is what was judged: under the policy, in its dtype, its class and its decoding."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from support import DEMO, SENTENCES, WHISPER, value_of, write_rows

import evalkit
from evalkit.approval.record import read_record, write_record
from evalkit.store.identity import machine

QUICK = ["min_speedup=0", "timing.enabled=false", "out=gate"]
RECORD = "gate/approval.json"
SAMPLING = {"do_sample": True, "temperature": 0.3, "top_p": 0.8, "top_k": 20}


@pytest.fixture(autouse=True)
def in_process(no_workers, monkeypatch):
    monkeypatch.setattr("evalkit.shipping.exporting._load_in_new_process", lambda *_: None)


@pytest.fixture
def keys(small_model):
    shutil.copytree(value_of(small_model, "model"), "model")
    shutil.copy(value_of(small_model, "data"), "text.txt")
    Path("model/generation_config.json").write_text(json.dumps(SAMPLING | {"eos_token_id": 0}))
    return [*small_model, "model=model", "data=text.txt", "budget=50%", *QUICK]


def plain(**options):
    return transformers.AutoModelForCausalLM.from_pretrained("model", **options)


def shipped():
    return runpy.run_path("shipped/load.py")["load"]()


def write_policy(budget):
    check = {"task": "perplexity", "model": "model", "data": "text.txt", "window": 24, "limit": 12}
    Path("policy.yaml").write_text(
        json.dumps({"min_speedup": 0, "checks": {"text": check | {"budget": budget}}})
    )


def test_apply_refuses_another_dtype_or_kind_of_device(cli, keys, monkeypatch):
    cli("approve", *keys, "variant=int8")
    half = plain(dtype=torch.bfloat16)
    with pytest.raises(evalkit.EvalkitError, match="in float32, and this model is in bfloat16"):
        evalkit.apply(half, RECORD)
    assert type(half.lm_head) is torch.nn.Linear
    for other in ({"cpu_flags": ["other"]}, {"environment": {"ONEDNN_MAX_CPU_ISA": "SSE41"}}):
        monkeypatch.setattr("evalkit.shipping.applying.machine", lambda o=other: machine() | o)
        with pytest.raises(evalkit.EvalkitError, match="of that kind, or pass check_model=False"):
            evalkit.apply(plain(), RECORD)
    assert type(evalkit.apply(half, RECORD, check_model=False).lm_head) is not torch.nn.Linear


def test_a_second_variant_is_not_put_on_top_of_the_first(cli, keys):
    cli("approve", *keys, "variant=int8")
    for first, second in [("int8_weights", RECORD), (RECORD, "int4"), (RECORD, RECORD)]:
        model = evalkit.apply(plain(), first)
        with pytest.raises(evalkit.EvalkitError, match="has a variant in it already"):
            evalkit.apply(model, second)


def test_a_shipped_model_cannot_be_cast_or_moved_afterwards(cli, keys):
    cli("approve", *keys, "variant=int8")
    cli("export", RECORD, "--output=shipped")
    for model in (evalkit.apply(plain(), RECORD), shipped()):
        assert model.to("cpu").float() is model
        for change in (
            model.half,
            torch.nn.Sequential(model).bfloat16,
            lambda m=model: m.to("meta"),
        ):
            with pytest.raises(Exception, match=r"was checked in torch\.float32 on cpu"):
                change()
        with torch.autocast("cpu"), pytest.raises(Exception, match="outside autocast"):
            model.generate(torch.tensor([[1, 2]]), max_new_tokens=1)
        assert model(torch.tensor([[1, 2]])).logits.dtype == model.dtype == torch.float32
    assert evalkit.apply(plain(), RECORD, check_model=False).half().dtype == torch.float16


@pytest.mark.parametrize(
    ("file", "old", "new"), [("text.txt", SENTENCES[3], "A"), ("model/config.json", "silu", "gelu")]
)
def test_what_verify_finds_stale_is_neither_applied_nor_exported(cli, keys, file, old, new):
    cli("approve", *keys, "variant=int8")
    Path(file).write_text(Path(file).read_text().replace(old, new))
    cli("verify", RECORD, code=5)
    assert file in cli("export", RECORD, "--output=shipped", code=1).err
    with pytest.raises(evalkit.EvalkitError, match=f"{file} changed"):
        evalkit.apply(plain(), RECORD)


def test_approve_export_and_apply_demand_the_projects_policy(cli, keys):
    write_policy("1%")
    assert "policy=none" in cli("approve", *keys, "variant=int8", code=2).err
    cli("approve", *keys, "variant=int8", "policy=none")
    assert "not made under the policy" in cli("export", RECORD, "--output=shipped", code=1).err
    with pytest.raises(evalkit.EvalkitError, match=r"not made under the policy.*policy=none"):
        evalkit.apply(plain(), RECORD)
    with pytest.raises(evalkit.EvalkitError, match=r"not made under the policy.*policy=none"):
        evalkit.apply(plain(), "int8")
    cli("export", "gate", "policy=none", "--output=shipped")
    evalkit.apply(plain(), RECORD, policy="none")


def test_a_record_under_the_policy_ships_until_that_changes_and_needs_no_test_files(cli, keys):
    write_policy("50%")
    cli("approve", "variant=int8", *QUICK[1:])
    cli("verify", RECORD)
    cli("export", RECORD, "--output=shipped")
    write_policy("1%")
    with pytest.raises(evalkit.EvalkitError, match=r"policy\.yaml has changed"):
        evalkit.apply(plain(), RECORD)
    for name in ("policy.yaml", "text.txt"):
        Path(name).unlink()
    assert type(evalkit.apply(plain(), RECORD).lm_head) is not torch.nn.Linear


@pytest.mark.parametrize(("more", "code"), [({}, 0), ({"policy": "none"}, 5)])
def test_a_submission_follows_the_projects_policy(cli, keys, more, code):
    write_policy("60%")
    with evalkit.Workbench(**dict(key.split("=") for key in keys), **more) as bench:
        row = bench.submit(variant="int8")
    assert row.budget == (50 if more else 60)
    cli("verify", row.details["record"], code=code)


def test_a_timed_decoding_changes_no_generation_setting(cli, keys):
    cli("approve", *keys, "variant=bf16", "workload=decode", "new_tokens=2")
    assert "plain checkpoint" in cli("export", RECORD, "--output=shipped").out
    expected = plain().generation_config.to_diff_dict()
    saved = transformers.GenerationConfig.from_pretrained("shipped")
    for settings in (saved, shipped().generation_config):
        assert settings.to_diff_dict() == expected
    assert evalkit.apply(plain(), RECORD).generation_config.to_diff_dict() == expected


def test_a_suite_ships_the_decoding_that_was_judged_and_keeps_the_other_settings(cli, keys):
    write_rows("q.jsonl", [{"input": sentence[:20]} for sentence in SENTENCES[:12]])
    free = {"task": "generate", "data": "q.jsonl", "reference": "baseline", "rule": "exact"}
    free |= {"metric": "chrf", "budget": "30pp"}
    checks = {
        "text": {"task": "perplexity", "data": "text.txt", "window": 24, "budget": "50%"},
        "short": free | {"max_new_tokens": 4},
        "long": free | {"max_new_tokens": 6},
    }
    Path("suite.yaml").write_text(json.dumps({"limit": 12, "checks": checks}))
    cli("approve", "suite=suite.yaml", "model=model", "variant=bf16", *QUICK)
    cli("export", RECORD, "--output=shipped")
    saved = transformers.GenerationConfig.from_pretrained("shipped")
    applied = evalkit.apply(plain(), RECORD).generation_config
    for settings in (applied, saved, shipped().generation_config):
        assert (settings.do_sample, settings.max_new_tokens) == (False, 6)
        assert (settings.temperature, settings.top_k) == (0.3, 20)


@pytest.mark.parametrize(("given", "pinned"), [("auto", None), ("english", "en")])
@pytest.mark.long
def test_a_language_is_pinned_only_if_it_was_given(cli, given, pinned):
    keys = [f"model={WHISPER}", f"data={DEMO}", "limit=1", "rule=exact", f"language={given}"]
    cli("approve", *keys, "variant=quick_suppress", "shapes=tested", *QUICK)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    settings = evalkit.apply(model, RECORD).generation_config
    assert (settings.language, settings.task) == (pinned, "transcribe")


@pytest.mark.parametrize(
    ("family", "named"), [("bert", "BertForMaskedLM"), ("qwen3", "Qwen3ForCausalLM")]
)
def test_an_embedder_ships_as_the_class_that_was_judged(cli, small_model, family, named):
    """Its config names a class with a head, and the BERT has no pooler either."""
    tiny.build(family, vocab_size=400, tie_word_embeddings=True).base_model.save_pretrained("m")
    transformers.AutoTokenizer.from_pretrained(value_of(small_model, "model")).save_pretrained("m")
    config = Path("m/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": [named]}))
    pairs = enumerate(zip(SENTENCES[:24], SENTENCES[24:], strict=False))
    write_rows("d.jsonl", [{"sentence1": a, "sentence2": b, "score": n} for n, (a, b) in pairs])
    keys = ["task=similarity", "model=m", "data=d.jsonl", "pooling=mean", "reference=baseline"]
    cli("approve", *keys, "variant=int8_weights", "rule=exact", "budget=30pp", *QUICK)
    cli("export", RECORD, "--output=shipped")
    applied = evalkit.apply(transformers.AutoModel.from_pretrained("m"), RECORD)
    tokens, loaded = torch.arange(3, 23)[None], shipped()
    assert type(loaded) is type(applied)
    assert torch.equal(loaded(tokens).last_hidden_state, applied(tokens).last_hidden_state)


def test_a_model_that_also_sees_ships_as_the_text_model_that_was_judged(cli, keys):
    text = {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    text |= {"layer_types": ["full_attention"] * 2, "max_position_embeddings": 64}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision | {"out_hidden_size": 32}
    )
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained("model")
    cli("approve", *keys, "variant=int8_weights", "metric=kl", "budget=0.001nats", "rule=exact")
    cli("export", RECORD, "--output=shipped")
    assert type(shipped()).__name__ == "Qwen3_5ForCausalLM"
    # A record of format 2 names no class, so its weights must tell.
    record = read_record(Path(RECORD))[0]
    write_record(
        Path(RECORD), replace(record, checks=[replace(record.checks[0], model_class=None)])
    )
    shutil.rmtree("shipped")
    cli("export", RECORD, "--output=shipped")
    assert type(shipped()).__name__ == "Qwen3_5ForCausalLM"
