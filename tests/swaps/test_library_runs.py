"""The kernel library's variants, from the command to a verdict."""

import shutil

import pytest
import tiny
import torch
import transformers
from support import GPT2, SENTENCES, WHISPER, plan, run_here, write_rows

from evalkit import EvalkitError
from evalkit.data.selection import select_samples

INTERPRETED = ["backend=triton", "device=cpu", "rule=exact", "min_speedup=0", "out=o"]


def assert_judged_on_accuracy_alone(row):
    assert (row["accuracy_verdict"], row["verdict"]) == ("APPROVED", "INCONCLUSIVE"), row["reason"]
    assert row["speedup"] is None and "interpreted" in row["reason"]


@pytest.mark.slow
def test_whisper_gets_an_accuracy_verdict_through_triton_int8(cli, report, real_data):
    keys = [f"model={WHISPER}", f"data={real_data / 'librispeech'}", "limit=1", "budget=5pp"]
    cli("run", *keys, "variant=int8", "variant.int8.include=encoder.layers.0", *INTERPRETED)
    assert_judged_on_accuracy_alone(*report("o"))


@pytest.mark.long
def test_a_llama_gets_one_through_triton_int4_norms_and_attention(cli, report, small_model):
    keys = [*small_model, "limit=2", "budget=50%"]
    aims = [f"variant.{name}.include=layers.1" for name in ("int4", "fused_norm", "fast_exp")]
    cli("run", *keys, "variant=int4+fused_norm+fast_exp", *aims, *INTERPRETED)
    (row,) = report("o")
    assert_judged_on_accuracy_alone(row)
    assert [swap["matched"] for swap in row["details"]["coverage"]] == [7, 2, 1]
    assert 0 < row["details"]["divergence"]["kl"] < 0.2


def test_smoothing_calibrates_on_samples_that_the_verdict_never_uses(sentiment):
    smoothed = ["variant=int8", "variant.int8.smoothing=0.5"]
    (row,) = run_here(*sentiment, *smoothed, "min_speedup=0", "device=cpu")
    assert (row.samples, row.verdict) == (96 - 16, "APPROVED")
    (plain,), (job,) = (plan(*sentiment, "limit=50", *more) for more in ([], smoothed))
    selection = select_samples(job.data, job.cache_dir)
    assert job.draw.fingerprint == plain.draw.fingerprint and len(selection.reserved) == 16
    assert not {s.id for s in selection.reserved} & {s.id for s in selection.samples}
    with pytest.raises(EvalkitError, match="none is left to judge on"):
        plan(*sentiment, *smoothed, "variant.int8.calibration=96")


@pytest.mark.parametrize(
    "variant", [pytest.param("bf16", marks=pytest.mark.slow), "merge_silence+bf16"]
)
def test_whisper_decodes_in_half_precision(variant):
    (row,) = run_here(
        "limit=1",
        f"variant={variant}",
        "dtype=float32",
        "timing.enabled=false",
        "rule=exact",
        "budget=10pp",
    )
    assert row.accuracy_verdict == "APPROVED", row.reason


@pytest.mark.skipif(not shutil.which("g++") and not torch.cuda.is_available(), reason="no compiler")
@pytest.mark.slow
def test_compiling_changes_no_score_and_stays_off_the_clock(cli, report):
    tiny.build("llama", vocab_size=50257, num_hidden_layers=1).save_pretrained("model")
    transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained("model")
    data = write_rows("a.jsonl", [{"text": text} for text in SENTENCES[:12]])
    cli(
        "run",
        "task=perplexity",
        "model=model",
        f"data={data}",
        "window=24",
        "variant=compile",
        "out=o",
    )
    (row,) = report("o")
    assert row["value"] == pytest.approx(row["baseline"], rel=1e-5)
    assert row["details"]["warm_up_seconds"] > 0 and row["speedup_low"] is not None
