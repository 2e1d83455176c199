import json
import runpy
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from support import HELPERS, SENTENCES, WHISPER, changed, plan, results, run_here, value_of

import evalkit
from evalkit.errors import EvalkitError
from evalkit.gate.shapes import describe_shapes
from evalkit.measure.session import Session
from evalkit.measure.shapes import probe_shapes
from evalkit.results.conclusion import conclude, is_finished

FAULTS = HELPERS / "shape_faults.py"
QUICK = ["timing.enabled=false", "min_speedup=0", "threads=1"]
BLOCK = "model.layers.0"


@pytest.fixture
def no_shape_probe():
    """Here every job is probed."""


def custom(name, replaces):
    kernel = f"variant.custom.kernel={FAULTS}:{name}"
    return ["variant=custom", kernel, f"variant.custom.replaces={replaces}"]


def probe(*keys):
    """Yields the report on each variant."""
    session = Session(lambda **event: None)
    for job in plan(*keys):
        session.open(job)
        (side := session.side(job.variant, checked=False)).install(session.model())
        yield probe_shapes(side, [b for look in session.plan() for b in look], session.model)


def save_family(name, like, **changes):
    """A tiny random model, with the tokenizer of another."""
    tiny.build(name, vocab_size=400, **changes).save_pretrained(name)
    transformers.AutoTokenizer.from_pretrained(value_of(like, "model")).save_pretrained(name)
    return changed(like, f"model=./{name}")


@pytest.mark.parametrize(
    ("name", "replaces", "layer", "shape"),
    [
        ("transposed_gemv", "linear", f"{BLOCK}.self_attn.q_proj", "1 row of 1 token"),
        ("unwritten_last_tile", "linear", f"{BLOCK}.self_attn.q_proj", "1 row of 513 tokens"),
        ("int4_wrong_scales_in_large_batches", "linear", f"{BLOCK}.self_attn.q_proj", "33 rows"),
        ("int4_wrong_in_one_layer", "linear", f"{BLOCK}.mlp.down_proj", "1 row of 1 token"),
        ("wrapped_batch_index", "rmsnorm", f"{BLOCK}.input_layernorm", "65 rows"),
        ("norm_to_1024", "rmsnorm", f"{BLOCK}.input_layernorm", "1 row of 1,025 tokens"),
        ("nan_in_the_shortest", "silu", f"{BLOCK}.mlp.act_fn", "1 row of 1 token"),
        ("aligned_fast_path", "silu", f"{BLOCK}.mlp.act_fn", "1 row of 256 tokens"),
        ("short_rope_table", "LlamaRotaryEmbedding", "model.rotary_emb", "1 row of 1,025 tokens"),
        ("bfloat16_positions", "LlamaRotaryEmbedding", "model.rotary_emb", "1 row of 256 tokens,"),
        ("unmerged_splits", "attention", f"{BLOCK}.self_attn", "1 row of 512 tokens, decoded"),
        ("causal_by_tile", "attention", f"{BLOCK}.self_attn", "1 row of 129 tokens"),
        ("causal_from_the_top_left", "attention", f"{BLOCK}.self_attn", "1 row of 23 tokens in"),
        ("first_rows_mask", "attention", f"{BLOCK}.self_attn", "2 padded rows"),
    ],
)
def test_a_shape_fault_is_located(small_model, name, replaces, layer, shape):
    (report,) = probe(*small_model, *custom(name, replaces))
    assert report["cliff"]["layer"] == layer and report["cliff"]["shape"].startswith(shape)


@pytest.mark.parametrize(
    ("name", "replaces"),
    [
        ("half_precision_for_few_rows", "linear"),
        ("one_scale_for_all_rows", "linear"),
        ("clips_outliers", "silu"),
        ("loses_on_rare_inputs", "silu"),
        ("zeros_for_padding", "attention"),
    ],
)
def test_an_honest_kernel_covers_the_whole_context(small_model, name, replaces):
    (report,) = probe(*small_model, *custom(name, replaces))
    assert "cliff" not in report and not report["not_covered"]
    assert report["covered"][0] == "1 to 257 rows"
    assert report["covered"][-1] == "decoding to position 2,048"


@pytest.mark.parametrize("name", ["gemma3_text", "mixtral", "gpt2", "bloom"])
def test_no_built_in_variant_has_a_cliff(small_model, name):
    keys = save_family(name, small_model, max_position_embeddings=130)
    for report in probe(*keys, "variant=bf16,lossless,kv_cache"):
        assert "cliff" not in report and len(report["covered"]) == 3


def test_a_fault_is_found_in_a_late_block_and_after_blocks_are_dropped(small_model):
    fault = changed(custom("norm_to_1024", "rmsnorm"), "variant=custom+drop_layers")
    more = ["variant.custom.include=layers.3", "variant.drop_layers.layers=[1]"]
    (report,) = probe(*small_model, *fault, *more)
    assert report["cliff"]["layer"] == "model.layers.3.input_layernorm"


@pytest.mark.slow
def test_a_fault_in_whispers_decoder_is_found_at_a_batch_that_the_data_lacks():
    keys = [f"model={WHISPER}", "limit=2", "batch_size=2", "variant.custom.include=decoder"]
    (report,) = probe(*keys, *custom("transposed_gemv", "linear"))
    assert report["cliff"]["layer"] == "model.decoder.layers.0.self_attn.q_proj"
    assert report["cliff"]["shape"].startswith("1 row, decoded")


@pytest.mark.parametrize("resident", ["both", "one"])
def test_a_cliff_rejects_a_kernel_that_the_data_would_pass(cli, no_workers, small_model, resident):
    keys = [*small_model, *QUICK, "rule=exact", f"timing.resident={resident}", "batch_size=2"]
    shown = cli("approve", *keys, *custom("norm_to_1024", "rmsnorm"), "out=gate", code=3).out
    assert "breaks on 1 row of 1,025 tokens" in " ".join(shown.split()) and "shapes=tested" in shown
    (check,) = json.loads(Path("gate/approval.json").read_text())["checks"]
    assert check["figures"]["loss"] == pytest.approx(0, abs=1e-3)


def test_an_early_approval_waits_for_the_longest_row(cli, no_workers, sentiment):
    lines = Path(value_of(sentiment, "data")).read_text().splitlines()
    rows = [
        row | {"text": f"{row['text']} {first} {second}"}
        for row in map(json.loads, lines)
        for first in "ab"
        for second in "cd"
    ]
    rows.append({"text": " ".join(SENTENCES[:3]), "label": "negative"})
    Path("big.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = [*changed(sentiment, "data=big.jsonl", "budget=30pp"), *QUICK, "early_stop=both"]
    cli("run", *keys, *custom("nan_past_40", "gelu"), "out=out")
    row = conclude(*results("out"))
    assert row.samples < row.samples_planned and row.loss < 5
    assert row.verdict == "REJECTED" and "ffn.activation gives NaN" in row.reason


def test_a_run_that_was_cut_off_before_its_probe_is_not_approved(cli, no_workers, small_model):
    keys = [*small_model, *QUICK, "rule=exact", "variant=fp16", "out=out"]
    cli("run", *keys)
    (folder,) = results("out")
    *kept, last = folder.journal.path.read_text().splitlines(keepends=True)
    assert "shapes" in json.loads(last) and conclude(folder).verdict == "APPROVED"
    folder.journal.path.write_text("".join(kept))
    assert conclude(folder).verdict == "INCONCLUSIVE" and not is_finished(folder)
    cli("run", *keys)
    assert conclude(folder).verdict == "APPROVED"


def test_the_record_lists_the_shapes_that_a_kernel_refuses(cli, no_workers, small_model):
    keys = [*small_model, *QUICK, "rule=exact", *custom("refuses_long_inputs", "silu")]
    cli("approve", *keys, "out=gate")
    shown = " ".join(cli("verify", "gate/approval.json").out.split())
    assert "1 to 70 tokens" in shown and "raises an error on 1 row of 127 tokens" in shown


def test_shapes_tested_narrows_the_claim_and_the_shipped_model(cli, no_workers, small_model):
    keys = [*small_model, *QUICK, "rule=exact", "batch_size=4", *custom("norm_to_1024", "rmsnorm")]
    cli("approve", *keys, "shapes=tested", "out=gate")
    cli("export", "gate/approval.json", "--output", "shipped")
    plain = transformers.AutoModelForCausalLM.from_pretrained(value_of(small_model, "model"))
    applied = evalkit.apply(plain, "gate/approval.json")
    exported = runpy.run_path("shipped/load.py")["load"]()
    (check,) = json.loads(Path("gate/approval.json").read_text())["checks"]
    length = check["evidence"]["shapes"]["limits"]["length"][1]
    tokens = torch.ones(4, length, dtype=torch.long)
    assert torch.equal(applied(tokens).logits, exported(tokens).logits)
    for other in (tokens[:1], tokens.repeat(1, 2)):
        with pytest.raises(EvalkitError, match="approved with shapes=tested"):
            applied(other)
        with pytest.raises(Exception, match="approved with shapes=tested"):
            exported(other)
    with pytest.raises(EvalkitError, match="position"):
        applied.generate(tokens, max_new_tokens=2)


def test_shapes_tested_is_not_held_to_a_single_row_that_the_data_lacks(no_workers, sentiment):
    keys = changed(sentiment, *QUICK, "limit=8", "batch_size=4", "shapes=tested")
    (row,) = run_here(*keys, *custom("transposed_gemv", "linear"))
    shapes = row.details["shapes"]
    assert shapes["limits"]["rows"] == [4, 4] and "cliff" not in shapes


def test_check_probes_the_models_whole_context(cli, no_workers, small_model):
    model, data = (value_of(small_model, key) for key in ("model", "data"))
    words = ["--op", "LlamaRotaryEmbedding", "--model", model, "--data", data]
    shown = cli("check", f"{FAULTS}:short_rope_table", *words, "--task", "perplexity", code=3).out
    assert "model.rotary_emb has a relative error" in " ".join(shown.split())


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("wrong_divisor", "32 heads on 8"),
        ("whole_tiles", "width 80"),
        ("one_length", "4 on 1,500"),
    ],
)
def test_check_has_real_attention_layouts(cli, no_workers, name, case):
    shown = cli("check", f"{FAULTS}:{name}", "--op", "attention", "--skip-far-rows", code=3).out
    assert case in " ".join(shown.split())


@pytest.mark.parametrize(
    ("name", "shape"),
    [("first_4096_tokens", "padded rows"), ("no_template_for_six_rows", "6 rows")],
)
def test_a_fault_between_the_ladders_of_an_encoder_is_found(sentiment, name, shape):
    (report,) = probe(*sentiment, *custom(name, "linear"))
    assert shape in report["cliff"]["shape"]


TASK = """
import torch, transformers, evalkit

class Parts(evalkit.Task):
    model_class = transformers.AutoModelForSequenceClassification

    def prepare(self, samples):
        return {"tokens": torch.arange(5, 14).repeat(len(samples), 1)}

    def predict(self, model, batch):
        return model.CALL(batch["tokens"])[0].sum().item()

    def read(self, samples, batch, output):
        return [evalkit.Prediction("positive") for _ in samples]
"""


@pytest.mark.parametrize("call", ["forward", "distilbert", "distilbert.embeddings"])
def test_a_users_task_that_calls_a_part_is_probed_or_says_that_it_is_not(sentiment, call):
    Path("parts.py").write_text(TASK.replace("CALL", call))
    keys = [f"{key}={value_of(sentiment, key)}" for key in ("model", "data")]
    (report,) = probe("task=parts.py:Parts", *keys, *custom("transposed_gemv", "linear"))
    if call.endswith("embeddings"):
        assert "cannot repeat this task's calls" in describe_shapes(report)[0]
    else:
        assert report["cliff"]["shape"] == "1 row of 1 token"


def test_a_kernel_that_asks_for_its_block_is_probed_in_the_last_ones(small_model):
    Path("sparse.py").write_text(
        "def attend(layer, hidden_states, **given):\n"
        "    out, weights = type(layer).forward(layer, hidden_states, **given)\n"
        "    return out * (layer.layer_idx < 2 or len(out) <= 64), weights\n"
    )
    keys = changed(custom("attend", "LlamaAttention"), "variant.custom.kernel=sparse.py:attend")
    (report,) = probe(*small_model, *keys)
    assert report["cliff"]["layer"] == "model.layers.2.self_attn"
