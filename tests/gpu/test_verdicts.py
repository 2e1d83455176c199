"""Every task and variant, on models that have learnt something. No test relies on a timing."""

import pytest
import trained
from card import CAPABILITY, CHEATS, DTYPES, HALVES, ON_GPU, approved, cases, judge, needs
from support import results

from evalkit.config.loader import ConfigLoader

# For each variant: a task whose model it fits, and more keys.
VARIANTS = {
    "none": "choice",
    "int8": "perplexity",
    "int8_weights": "generate",
    "int4": "classify",
    "gptq": "classify variant.gptq.calibration=8 variant.gptq.embeddings=true",
    "fp8": "perplexity",
    "torchao": "classify variant.torchao.config=Int8WeightOnlyConfig",
    "fp16": "whisper dtype=float32",
    "bf16": "ctc dtype=float32",
    "tf32": "whisper dtype=float32",
    "gelu_tanh": "qa",
    "gelu_sigmoid": "ctc",
    "hard_silu": "last_word",
    "relu": "classify",
    "fused_norm": "generate",
    "fast_exp": "seq2seq",
    "cuda_graphs": "perplexity workload=decode prompt_tokens=8 new_tokens=8",
    "merge_silence": "whisper variant.merge_silence.margin=0.2",
    "crop_audio": "whisper variant.crop_audio.margin=0.5",
    "merge_tokens": "whisper variant.merge_tokens.share=0.05",
    "quick_suppress": "whisper",
    "stop_loops": "seq2seq",
    "quick_ops": "choice",
    "folded_convolutions": "image",
    "lossless": "generate",
    "kv_cache": "generate",
}
LEAST_CAPABILITY = {"fp8": (8, 9), "tf32": (8, 0), "bf16": (8, 0)}


def test_no_variant_is_left_out():
    others = {"compile", "drop_layers", "checkpoint", "custom", "simulate"}
    others |= {"onnxruntime", "ctranslate2", "server", "gguf"}
    others |= {"packed_linears", "fused_projections", "shortlist"}  # for a CPU
    others |= {"preallocated_cache", "drop_finished", "fused_steps", "cross_cache"}
    assert {*VARIANTS, *others} == set(ConfigLoader().files("variant"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("task", cases(trained.TASKS, ["generate", "qa", "ctc"]))
def test_a_task_approves_a_harmless_variant(keys, task, dtype):
    assert approved(*keys(task), "variant=int8", f"dtype={dtype}").dtype == dtype


# The embedder has random weights, which are as good in any order.
LEARNT = [task for task in trained.TASKS if task not in ("similarity", "retrieval")]


@pytest.mark.parametrize("task", cases(LEARNT, ["last_word"]))
def test_a_task_rejects_a_ruinous_variant(keys, task):
    ruin = f"variant.custom.kernel={CHEATS}:mixes_up_its_weights", "variant.custom.replaces=linear"
    row = judge(*keys(task), "variant=custom", *ruin, f"dtype={DTYPES[0]}")
    assert row.accuracy_verdict == "REJECTED", row.reason


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", cases(VARIANTS, ["cuda_graphs", "merge_silence"]))
def test_a_variant_is_approved(keys, graphs, variant, dtype):
    if ON_GPU and LEAST_CAPABILITY.get(variant, (0, 0)) > CAPABILITY:
        pytest.skip("this card lacks it")
    if variant == "torchao":
        pytest.importorskip("torchao")
    task, *more = VARIANTS[variant].split()
    approved(*keys(task), f"variant={variant}", f"dtype={dtype}", *more)


@needs()
@pytest.mark.parametrize("name", ["fp8", "mxfp4", "nvfp4", "int4"])
def test_a_simulated_format_has_a_kl_and_no_speed(keys, name):
    pytest.importorskip("torchao")
    simulated = f"variant.simulate.format={name}", "variant.simulate.activations=true"
    row = judge(*keys("perplexity"), "variant=simulate", *simulated, "metric=kl", "budget=0.5nats")
    assert row.loss > 0 and row.speedup is None, row.reason


@needs()
@pytest.mark.parametrize("dtype", [*HALVES, "float32"])
@pytest.mark.parametrize("variant", ["int8", "int8_weights", "int4", "fp8"])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_each_back_end_quantizes(keys, backend, variant, dtype):
    if LEAST_CAPABILITY.get(variant, (8, 0) if backend == "triton" else (0, 0)) > CAPABILITY:
        pytest.skip("this card lacks it")
    row = approved(*keys("classify"), f"variant={variant}", f"backend={backend}", f"dtype={dtype}")
    assert row.details["weight_bytes"]["variant"] < row.details["weight_bytes"]["baseline"]
    assert not row.details["choices"]["variant"]


@needs()
@pytest.mark.parametrize(
    ("task", "variant", "more"),
    [
        ("generate", "int8_weights+fused_norm+cuda_graphs", []),
        ("generate", "cuda_graphs", ["beams=2"]),
        ("seq2seq", "int8+cuda_graphs", ["baseline=cuda_graphs"]),
        ("whisper", "merge_silence+int8+cuda_graphs", ["variant.merge_silence.margin=0.2"]),
        ("perplexity", "int8", ["variant.int8.smoothing=0.5"]),
    ],
)
def test_stacks(keys, graphs, task, variant, more):
    approved(*keys(task), f"variant={variant}", "dtype=float16", *more)


@pytest.mark.parametrize("task", cases(["perplexity", "whisper"], ["classify"]))
def test_one_model_at_a_time(keys, task):
    row = approved(*keys(task), "variant=int8", "timing.resident=one", f"dtype={DTYPES[0]}")
    assert row.details["resident"] == "one"


@needs()
def test_a_checkpoint_as_the_variant(keys):
    own = keys("choice")
    path = next(key for key in own if key.startswith("model=")).partition("=")[2]
    assert approved(*own, "variant=checkpoint", f"variant.checkpoint.path={path}").loss == 0


@pytest.mark.parametrize("no_shape_probe", ["probed"])
@pytest.mark.parametrize("variant", cases(["int8", "int4+lossless", "gptq"], ["gptq"]))
def test_a_sampled_variant_is_approved_after_the_probe_of_shapes(keys, no_shape_probe, variant):
    more = ["variant.gptq.calibration=8"] * (variant == "gptq")
    sampling = "temperature=0.3", "top_p=0.9", "repeats=2"
    approved(*keys("generate"), f"variant={variant}", f"dtype={DTYPES[0]}", *sampling, *more)
    assert "decoding to position" in results("out")[0].journal.read().shapes["covered"][-1]
