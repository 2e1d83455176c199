"""Checkpoints that torchao, bitsandbytes and compressed-tensors have quantized."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from baseline_only import open_source
from support import changed, run_here, value_of

from evalkit.measure.residency import estimate_needs

LOAD = transformers.AutoModelForCausalLM.from_pretrained


def by_transformers(make_config, source, folder):
    LOAD(source, quantization_config=make_config(), device_map="cpu").save_pretrained(folder)


def torchao_int8():
    from torchao.quantization import Int8WeightOnlyConfig

    return transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))


def by_compressed_tensors(source, folder):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "channel"}}
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    apply_quantization_config(model := LOAD(source), config)
    for layer in (own for own in model.modules() if hasattr(own, "weight_scale")):
        layer.weight_scale.data = layer.weight.data.abs().amax(1, keepdim=True) / 7
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


BITS = transformers.BitsAndBytesConfig
QUANTIZERS = {
    "torchao": functools.partial(by_transformers, torchao_int8),
    "bitsandbytes, 4": functools.partial(by_transformers, lambda: BITS(load_in_4bit=True)),
    "bitsandbytes, 8": functools.partial(by_transformers, lambda: BITS(load_in_8bit=True)),
    "compressed-tensors": by_compressed_tensors,
}


@pytest.mark.parametrize("library", QUANTIZERS)
def test_as_the_variant_and_as_the_model(trained_keys, library):
    keys = changed(trained_keys("perplexity"), "limit=16", "early_stop=false")
    QUANTIZERS[library](source := value_of(keys, "model"), "packed")
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained("packed")
    (other,) = run_here(*keys, "variant=checkpoint", "variant.checkpoint.path=packed")
    rows = run_here(*changed(keys, "model=packed"), "variant=none,lossless,int8")
    is_unpacked = library == "compressed-tensors"
    for row in (other, *rows):
        assert row.verdict != "ERROR" and (row.speedup is None) == is_unpacked, row.reason
    assert "activations" not in other.reason
    assert other.loss != 0 and rows[0].baseline == pytest.approx(other.value, rel=1e-3)
    assert rows[0].loss == 0 and abs(rows[1].loss) < 0.5

    own = open_source(*changed(keys, "model=packed"))
    planned = estimate_needs(own.job, own, own).largest_model
    assert planned == pytest.approx(rows[0].details["weight_bytes"]["variant"], rel=0.15)


def test_an_unpacked_checkpoint_is_approved_where_no_speed_is_asked(trained_keys, cli, no_workers):
    plain = changed(trained_keys("perplexity"), "limit=16", "rule=exact", "budget=20%")
    by_compressed_tensors(source := value_of(plain, "model"), "packed")
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained("packed")
    keys = [*plain, "variant=checkpoint", "variant.checkpoint.path=packed"]
    (row,) = run_here(*changed(keys, "min_speedup=0"))
    assert (row.verdict, row.speedup) == ("APPROVED", None), row.reason
    assert row.details["weight_bytes"]["variant"] == Path("packed/model.safetensors").stat().st_size
    (timed,) = run_here(*changed(keys, "min_speedup=0.01"))
    assert timed.verdict == "INCONCLUSIVE" and "set min_speedup=0" in timed.reason
    (simulated,) = run_here(*changed(plain, "model=packed", "variant=simulate", "min_speedup=0"))
    assert simulated.verdict == "INCONCLUSIVE" and "simulated" in simulated.reason
    cli("approve", *changed(keys, "min_speedup=0"), "out=gate")
    cli("verify", "gate")


@pytest.mark.parametrize("key", ["variant.checkpoint.path", "model"])
def test_fp8_that_transformers_dequantizes_gets_no_speed_and_no_approval(trained_keys, key):
    keys = changed(trained_keys("perplexity"), "limit=16", "min_speedup=0")
    shutil.copytree(value_of(keys, "model"), "fp8")
    weights = safetensors.torch.load_file("fp8/model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[name].abs().max() / 448
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scale.view(1, 1)
    safetensors.torch.save_file(weights, "fp8/model.safetensors", {"format": "pt"})
    config = json.loads(Path("fp8/config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [512, 512]}
    Path("fp8/config.json").write_text(json.dumps(config))
    variant = "variant=lossless" if key == "model" else "variant=checkpoint"
    (row,) = run_here(*changed(keys, f"{key}=fp8"), variant)
    assert (row.verdict, row.speedup) == ("INCONCLUSIVE", None), row.reason
    assert "never rounded its activations" in row.reason and abs(row.loss) < 10
