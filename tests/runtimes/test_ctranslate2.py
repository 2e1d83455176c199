"""CTranslate2 as the variant, on the models that its converter knows."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tiny
import torch
import trained
import transformers
from support import CLIPS, DEMO, SENTENCES, WHISPER, changed, plan, results, run_here

from evalkit import EvalkitError

pytest.importorskip("ctranslate2")
SPEECH = ["task=asr", f"model={WHISPER}", f"data={DEMO}", "limit=4", "variant=ctranslate2"]


@pytest.mark.parametrize(
    "more", [[], ["stop=[echo]", "max_new_tokens=6", "metric=f1"], ["model=t5"]]
)
def test_it_writes_what_torch_writes(trained_keys, more):
    tiny.build("t5", **trained.IDS, decoder_start_token_id=trained.PAD).save_pretrained("t5")
    trained.word_tokenizer().save_pretrained("t5")
    (row,) = run_here(*changed(trained_keys("generate"), "variant=ctranslate2", *more))
    assert row.verdict != "ERROR" and row.details["changed"] == 0, row.reason
    assert row.details["runaways"]["variant"] == row.details["runaways"]["baseline"]


def test_it_keeps_off_the_openmp_runtime_of_torch():
    """Sharing one would slow the torch side. The loader's log says where each symbol went."""
    code = "from evalkit.runtimes.ctranslate2 import import_apart; import_apart()"
    logging = os.environ | {"LD_DEBUG": "bindings"}
    log = subprocess.run([sys.executable, "-c", code], env=logging, capture_output=True, check=True)
    lines = [line for line in log.stderr.splitlines() if b"`GOMP_parallel'" in line]
    bound = re.findall(rb"/libctranslate2\S* \[0\] to \S*/([^/]+)/libgomp", b"\n".join(lines))
    assert set(bound) == {b"ctranslate2.libs"}


ALFA, BRAVO = trained.VOCAB["alfa"], trained.VOCAB["bravo"]
TOKENS = sorted(trained.VOCAB.values())


def save_translator(kind, **settings):
    """Its weights are random, so only the settings can make it write what they ask for."""
    torch.manual_seed(0)
    sizes = trained.TWO_STACKS | {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    sizes |= {"decoder_start_token_id": trained.PAD if kind == "pegasus" else trained.END}
    config = transformers.AutoConfig.for_model(kind, **sizes | {"init_std": 0.5})
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    model.generation_config.update(**settings)
    model.save_pretrained("translator")
    trained.word_tokenizer().save_pretrained("translator")
    return "model=translator", "variant=ctranslate2", "limit=4", "max_new_tokens=6", "metric=f1"


@pytest.mark.parametrize(
    "settings",
    [
        {"forced_bos_token_id": ALFA},
        {"forced_bos_token_id": ALFA, "forced_eos_token_id": trained.END, "min_new_tokens": 5},
        {"suppress_tokens": [token for token in TOKENS if token != BRAVO]},
        {"bad_words_ids": [[token] for token in TOKENS if token != BRAVO], "min_new_tokens": 3},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_it_follows_the_generation_config(trained_keys, settings):
    (row,) = run_here(*changed(trained_keys("generate"), *save_translator("m2m_100", **settings)))
    assert row.verdict != "ERROR" and row.details["changed"] == 0, row.reason
    assert row.details["runaways"]["variant"] == row.details["runaways"]["baseline"]
    first = "alfa" if "forced_bos_token_id" in settings else "bravo"
    samples = results("out")[0].journal.read().samples
    assert {sample["variant"]["value"].split()[0] for sample in samples} == {first}


@pytest.mark.parametrize("kind", ["m2m_100", "pegasus", "mbart", "bart"])
def test_a_translator_writes_the_same_after_its_forced_token(trained_keys, kind):
    keys = save_translator(kind, forced_bos_token_id=ALFA, forced_eos_token_id=trained.END)
    (row,) = run_here(*changed(trained_keys("generate"), *keys, "limit=24", "max_new_tokens=12"))
    assert row.verdict != "ERROR" and row.details["changed"] == 0, row.reason


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder_no_repeat_ngram_size": 3}, "sets encoder_no_repeat_ngram_size"),
        ({"decoder_start_token_id": ALFA}, "decoder starts from alfa"),
    ],
)
def test_a_setting_that_it_would_drop_is_refused(trained_keys, settings, message):
    (row,) = run_here(*changed(trained_keys("generate"), *save_translator("m2m_100", **settings)))
    assert row.verdict == "ERROR" and message in row.reason


def test_a_damaged_conversion_is_converted_again(trained_keys):
    keys = changed(trained_keys("generate"), "variant=ctranslate2", "limit=4")
    folder = Path(run_here(*keys)[0].details["coverage"][0]["notes"][0].rpartition(" on ")[2])
    whole = (folder / "model.bin").read_bytes()
    (folder / "model.bin").write_bytes(whole[:-4096] + bytes(4096))
    (row,) = run_here(*changed(keys, "limit=5"))
    assert row.details["changed"] == 0 and (folder / "model.bin").read_bytes() == whole


@pytest.mark.long
def test_whisper_and_the_bound_allows_for_a_loop_that_no_guard_would_stop():
    (row,) = run_here(*SPEECH, "batch_size=2", "budget=90pp")
    assert row.verdict == "INCONCLUSIVE" and row.details["changed"] == 0, row.reason
    assert not row.details["stop_loops"] and row.details["latency"]["variant"]["per_token"]
    assert row.loss_high is None or row.loss_high > 300
    with pytest.raises(EvalkitError, match="cannot reach ctranslate2"):
        plan(*SPEECH, "stop_loops=true")


def test_a_record_pins_a_converted_folder(trained_keys, cli, no_workers):
    (row,) = run_here(*trained_keys("generate"), "variant=ctranslate2")
    shutil.copytree(row.details["coverage"][0]["notes"][0].rpartition(" on ")[2], "mine")
    own = "variant.ctranslate2.path=mine", "variant.ctranslate2.compute_type=int8", "out=gate"
    assert "int8" in cli("approve", *trained_keys("generate"), "variant=ctranslate2", *own).out
    cli("verify", "gate/approval.json")
    Path("mine/config.json").write_text("{}")
    assert "config.json changed" in cli("verify", "gate/approval.json", code=5).out


def test_a_policy_takes_it(trained_keys, cli, no_workers):
    check = dict(key.split("=", 1) for key in trained_keys("generate"))
    Path("policy.yaml").write_text(json.dumps({"checks": {"own": check}}))
    cli("approve", "variant=ctranslate2", "policy=policy.yaml", "out=gate")


@pytest.mark.long
def test_it_follows_a_long_recording_as_transformers_does():
    Path("long").mkdir()
    clips, rates = zip(*(soundfile.read(clip) for clip in CLIPS[:16]), strict=True)
    soundfile.write("long/a.wav", np.concatenate(clips), rates[0])
    Path("long/a.txt").write_text(" ".join(SENTENCES[:16]))
    keys = "language=en", "timing.enabled=false", "min_speedup=0", "reference=baseline"
    (row,) = run_here(f"model={WHISPER}", "data=long", "variant=ctranslate2", *keys)
    (sample,) = results("out")[0].journal.read().samples
    assert sample["length"] > 35 and len(sample["variant"]["value"].split()) > 100
    assert row.value < 2, row.reason
