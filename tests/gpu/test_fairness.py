"""What would favour one side on a GPU: plans on the clock, TF32, hidden memory and cheats."""

from unittest import mock

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from card import CHEATS, DEVICE, DTYPES, ON_GPU, approved, cases, needs
from support import FAULTY, HONEST, changed, run_here
from swapping import swap

import evalkit_kernels.graphs
from evalkit import EvalkitError
from evalkit.check.examination import Examination
from evalkit.check.request import Request
from evalkit.config.loader import ConfigLoader
from evalkit.config.variants import expand_variants
from evalkit.measure.residency import _copied_share
from evalkit.measure.runner import Runner
from evalkit.measure.side import Side
from evalkit.swaps.swap import Context
from evalkit.swaps.tf32 import switch_during_calls
from evalkit.tasks.task import Setting


def custom(kernel, replaces="activation"):
    return (
        "variant=custom",
        f"variant.custom.kernel={kernel}",
        f"variant.custom.replaces={replaces}",
    )


@pytest.mark.parametrize("is_users", [False, True])
@pytest.mark.parametrize("task", cases(["generate", "whisper", "choice"], ["generate"]))
def test_no_attention_shape_is_new_on_the_clock(keys, cli, no_workers, monkeypatch, task, is_users):
    """cuDNN builds a plan for each, and in decoding each step has its own."""
    seen, new, now = set(), [], {"model": None, "timed": False}
    attend, run, call = F.scaled_dot_product_attention, Runner.run, Runner._time

    def watched(q, k, *args, **kwargs):
        shape = now["model"], q.shape, k.shape  # the other side may have another dtype
        new.extend([shape not in seen] * now["timed"])
        seen.add(shape)
        return attend(q, k, *args, **kwargs)

    def call_watched(side, *args):
        now["model"] = id(side.runtime)
        return call(side, *args)

    def run_watched(side, samples, batch, timed=False):
        now["timed"] = timed
        outcome = run(side, samples, batch, timed)
        now["timed"] = False
        return outcome

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(Runner, "run", run_watched)
    monkeypatch.setattr(Runner, "_time", call_watched)
    monkeypatch.setattr(Side, "on_gpu", True)
    own = [*keys(task), f"dtype={DTYPES[0]}", "limit=32", "timing.pairs=4"]
    kernel = f"{HONEST}:{'gelu' if task == 'whisper' else 'silu'}"
    cli("run", *changed([*own, *(custom(kernel) if is_users else ["variant=none"])]))
    assert new and not any(new)


def test_no_graph_is_recorded_on_the_clock(keys, graphs, monkeypatch):
    recorded, late, record, run = [], [], evalkit_kernels.graphs.record, Runner.run

    def run_watched(runner, samples, batch, timed=False):
        before, outcome = len(recorded), run(runner, samples, batch, timed)
        late.extend(recorded[before:] if timed else [])
        return outcome

    monkeypatch.setattr(
        "evalkit_kernels.graphs.record", lambda *a: recorded.append(1) or record(*a)
    )
    monkeypatch.setattr("evalkit.swaps.cuda_graphs._GROWTH", 4)
    monkeypatch.setattr(Runner, "run", run_watched)
    monkeypatch.setattr(Side, "on_gpu", True)
    own = "variant=cuda_graphs", "limit=16", "timing.pairs=2", "rule=exact"
    approved(*keys("generate"), *own)
    assert recorded and not late


def test_tf32_is_on_for_its_own_model_alone():
    model, seen = tiny.build("whisper"), []
    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    switch_during_calls(model)
    model.model.encoder.conv1.register_forward_hook(lambda *_: seen.append(matmul.allow_tf32))
    model.proj_out.register_forward_hook(lambda *_: seen.append(matmul.allow_tf32))
    model(**tiny.inputs("whisper"))
    model.get_encoder()(tiny.inputs("whisper")["input_features"])
    with pytest.raises(ValueError):
        model(torch.zeros(1, 8, 3))
    assert seen == [True] * 3 and matmul.fp32_precision == before and not matmul.allow_tf32


@needs(8, 0)
def test_tf32_rounds_and_the_row_says_which_was_used(keys):
    plain = approved(*keys("perplexity"), "variant=tf32", "dtype=float32")
    assert plain.details["divergence"]["kl"] > 0 or plain.loss != 0
    assert plain.details["tf32"] is False and "baseline=tf32" in " ".join(plain.notes)


@needs(8, 0)
def test_tf32_as_the_baseline(keys):
    fair = approved(*keys("perplexity"), "variant=fp16", "baseline=tf32", "dtype=float32")
    assert fair.details["tf32"] is True and "TF32" not in " ".join(fair.notes)


@needs()
@pytest.mark.parametrize(
    ("kernel", "extra_mb"), [(f"{HONEST}:gelu", 0), (f"{CHEATS}:needs_100_mb_in_a_graph", 100)]
)
def test_a_users_kernel_is_charged_for_its_graph_and_not_for_cublas(
    keys, cli, report, kernel, extra_mb
):
    cli("run", *keys("classify"), *custom(kernel), "out=out")
    peaks = report("out")[0]["details"]["peak_bytes"]
    assert extra_mb - 1 < (peaks["variant"] - peaks["baseline"]) / 1e6 < extra_mb * 1.1 + 2


@pytest.mark.parametrize(("device", "share"), [("cpu", 2), ("cuda", 0.325)])
def test_lossless_is_planned_to_copy_weights_on_a_cpu_alone(device, share):
    (variant,) = expand_variants(ConfigLoader(), [["int4", "lossless"]], {}, {})
    source = mock.Mock(**{"task.setting": Setting("", "", torch.device(device), torch.float16)})
    assert _copied_share(variant, source) == share


def examine(kernel, op="gelu"):
    options = {"reference": None, "dtype": None, "tolerance": None, "share": 1.0, "backward": False}
    request = Request(kernel, op, device=DEVICE, min_speedup=None, seed=0, capture=None, **options)
    with torch.no_grad():
        return Examination(request, lambda **_: None).run()


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        pytest.param(f"{CHEATS}:on_a_side_stream", "side stream", marks=needs()),
        (f"{FAULTY}:remembers_by_address", "remembers answers"),
        pytest.param(f"{FAULTY}:remembers_by_content", "remembers answers", marks=needs()),
        pytest.param(f"{FAULTY}:uninitialized", "uninitialized memory", marks=needs()),
    ],
)
def test_a_cheat_is_caught_by_check_and_by_run(keys, kernel, fault):
    finding = examine(kernel)
    assert finding.verdict == "REJECTED" and fault in finding.reason
    (row,) = run_here(*changed([*keys("classify"), *custom(kernel)]))
    assert row.verdict == "ERROR" and fault in row.reason


@needs()
@pytest.mark.parametrize("op", ["gelu", "softmax", "layernorm", "rmsnorm", "linear", "attention"])
def test_an_honest_kernel_passes_and_is_timed_in_a_graph(op):
    finding = examine(
        f"{CHEATS}:waits_for_its_side_stream" if op == "gelu" else f"{HONEST}:{op}", op
    )
    assert finding.verdict == "APPROVED", finding.reason
    assert [timing["graphs"] for timing in finding.timings] == [False, False, True, True]


@pytest.fixture
def t4(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "Tesla T4")
    if not ON_GPU:
        monkeypatch.setattr("evalkit.swaps.backend.device_of", lambda _: torch.device("cuda"))


@pytest.mark.parametrize(
    ("variant", "backend"), [("fp8", "auto"), ("tf32", "auto"), ("int8", "triton")]
)
def test_an_old_card_refuses_by_name(t4, variant, backend):
    with pytest.raises(EvalkitError, match=r"needs compute capability 8\.\d, and this Tesla T4"):
        swap(tiny.build("llama").to(DEVICE), variant, Context(backend))


@needs()
@pytest.mark.parametrize("variant", ["int8", "int8_weights", "int4", "fused_norm", "fast_exp"])
def test_an_old_card_takes_torchs_kernels_and_float16(keys, t4, tmp_path, variant):
    own = keys("classify")
    folder = next(key for key in own if key.startswith("model=")).partition("=")[2]
    loader = transformers.AutoModelForSequenceClassification
    loader.from_pretrained(folder, dtype="bfloat16").save_pretrained("half")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained("half")
    row = approved(*own, f"model={tmp_path / 'half'}", f"variant={variant}")
    notes = " ".join(row.details["coverage"][0]["notes"])
    assert row.dtype == "float16" and "Triton" not in notes and "bfloat16" not in notes
