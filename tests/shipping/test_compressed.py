"""Checkpoints in the compressed-tensors format."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from support import changed, plan, value_of
from swapping import TORCH, error, swap

from evalkit.shipping import compressed

pytest.importorskip("compressed_tensors")

TOKENS = torch.arange(3, 43)[None]
PACKED = ["--format", "compressed-tensors", "--output", "packed"]
WITHOUT_EVALKIT = """
import sys, torch, transformers
sys.modules["evalkit"] = sys.modules["evalkit_kernels"] = None
model = transformers.AutoModelForCausalLM.from_pretrained("packed")
torch.save(model(torch.arange(3, 43)[None]).logits.detach(), "logits.pt")
"""


@pytest.fixture
def folder(small_model):
    return value_of(small_model, "model")


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def groups():
    return json.loads(Path("packed/config.json").read_bytes())["quantization_config"][
        "config_groups"
    ]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "share"),
    [
        ("int4", {"packed": "false"}, 0.05),
        ("int4", {"packed": "false", "exclude": "lm_head", "group": 32}, 0.05),
        ("int8_weights", {"packed": "false"}, 0.01),
        # The two round activations onto grids that are a step apart.
        ("int8", {}, 1.5),
    ],
)
def test_transformers_loads_what_the_swap_computes(cli, tied, name, options, share):
    model = tiny.build("llama", hidden_size=64, intermediate_size=128, tie_word_embeddings=tied)
    model.save_pretrained("model")
    keys = [f"variant.{name}.{key}={value}" for key, value in options.items()]
    assert "Its self-test passed" in cli("export", name, "model=model", *keys, *PACKED).out
    with torch.no_grad():
        swapped = swap(model, name, **options)[0](TOKENS).logits
        assert error(load("packed")(TOKENS).logits, swapped) < share * error(
            model(TOKENS).logits, swapped
        )
    stored = load_file("packed/model.safetensors")
    assert (
        sum(t.nbytes for t in stored.values())
        < 0.38 * Path("model/model.safetensors").stat().st_size
    )


@pytest.mark.parametrize("name", ["int4", "int8_weights"])
def test_half_precision_stores_the_same_codes(cli, name):
    tiny.build("llama", hidden_size=64, intermediate_size=128).bfloat16().save_pretrained("model")
    cli("export", name, "model=model", "dtype=bfloat16", *PACKED)
    cli("export", name, "model=model", *PACKED[:-1], "wide")
    half, wide = (load_file(f"{folder}/model.safetensors") for folder in ("packed", "wide"))
    assert torch.equal(half["lm_head.weight_packed"], wide["lm_head.weight_packed"])


@pytest.mark.long
def test_a_record_of_gptq_ships_the_weights_that_were_judged(cli, no_workers, small_model, folder):
    keys = ["variant=gptq+lossless", "variant.gptq.calibration=4", "variant.gptq.packed=false"]
    cli(
        "approve", *small_model, *keys, "budget=500%", "min_speedup=0", "timing.pairs=1", "out=gate"
    )
    assert "no place for lossless" in cli("export", "gate", *PACKED).out
    assert Path("packed/approval.json").exists() and Path("packed/tokenizer.json").exists()
    subprocess.run([sys.executable, "-c", WITHOUT_EVALKIT], check=True, capture_output=True)
    cli("export", "gate", "--output", "shipped")
    (weights,) = Path("shipped").glob("weights-*.safetensors")
    with torch.no_grad():
        judged = swap(load(folder), "gptq", weights=weights, packed="false")[0](TOKENS).logits
    assert error(torch.load("logits.pt"), judged) < 1e-4


def test_an_exports_weights_keep_their_samples_out_of_later_approvals(
    cli, no_workers, small_model, report
):
    keys = [*changed(small_model, "limit=null"), "budget=500%", "min_speedup=0", "timing.pairs=1"]
    keys += ["variant=gptq", "early_stop=false"]
    cli("approve", *keys, "variant.gptq.calibration=4", "out=gate")
    cli("export", "gate", "--output", "shipped")
    (weights,) = Path("shipped").glob("weights-*.safetensors")
    cli("approve", *keys, f"variant.gptq.weights={weights}", "out=again", "cache_dir=new")
    assert report("again")[0]["samples"] == report("gate")[0]["samples"]


def test_fp8_is_stored_as_its_kernel_would_round_it(small_model, folder, monkeypatch):
    (job,) = plan(*changed(small_model, "variant=fp8"))
    # Its kernel needs a GPU, so another swap says which layers it takes.
    monkeypatch.setattr(compressed, "apply_variant", lambda m, *_: (m, [swap(m, "int4")[1]]))
    model, plain = load(folder), load(folder)
    describe = compressed.compress(
        model, compressed.round_in_place(model, job.variant.steps, TORCH)
    )
    model.save_pretrained("packed")
    describe(Path("packed"))
    (group,) = groups().values()
    assert (group["format"], group["input_activations"]["type"]) == ("float-quantized", "float")
    codes = compressed.quantize_fp8(plain.lm_head.weight)[0]
    assert torch.equal(
        load_file("packed/model.safetensors")["lm_head.weight"].float(), codes.float()
    )


@pytest.mark.parametrize(
    ("architecture", "words", "cause"),
    [
        ("llama", ["int4+drop_layers"], "cannot hold drop_layers"),
        ("llama", ["int8", "variant.int8.smoothing=0.5"], "cannot hold int8's smoothing"),
        ("llama", ["lossless"], "quantizes nothing"),
        ("llama", ["int4"], "cannot hold groups of 64 in model.layers.0.self_attn.q_proj"),
        ("llama", ["int8_weights", "variant.int8_weights.exclude=k_proj"], "k_proj as one layer"),
        ("gpt2", ["int8_weights"], "cannot hold Conv1D layers"),
        (
            "llama",
            ["int8_weights", "variant.int8_weights.embeddings=true"],
            "hold Embedding layers",
        ),
        ("mixtral", ["int8_weights"], "cannot hold experts"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_by_name(cli, architecture, words, cause):
    tiny.build(architecture).save_pretrained("model")
    assert cause in " ".join(cli("export", *words, "model=model", *PACKED, code=2).err.split())
    assert not Path("packed").exists()
