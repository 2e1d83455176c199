"""CTranslate2 as the variant, on the models that its converter knows."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import trained
from support import DEMO, WHISPER, changed, plan, run_here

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
