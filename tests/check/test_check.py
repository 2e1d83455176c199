import itertools
import json
import shlex
import threading
import time
from pathlib import Path

import pytest
import torch
from support import FAULTY, HONEST, ROOT, WHISPER

from evalkit.check.examination import Examination
from evalkit.check.request import Request
from evalkit.guards.probes import Guarded
from evalkit.guards.snapshots import CheatError

TRITON_GELU = f"{ROOT / 'examples' / 'triton_gelu.py'}:gelu"


@pytest.fixture(autouse=True)
def few_pairs(monkeypatch):
    monkeypatch.setattr("evalkit.check.speed.PAIRS", 6)
    monkeypatch.setattr("evalkit.check.speed._WARM_UPS", 1)


def examine(kernel, op, **changes):
    options = {"reference": None, "dtype": None, "tolerance": None, "share": 1.0, "backward": False}
    request = Request(
        kernel, op, device="cpu", min_speedup=None, seed=0, capture=None, **options | changes
    )
    with torch.no_grad():
        return Examination(request, lambda **_: None).run()


def test_a_thread_that_happens_to_be_done_at_the_first_look_is_still_named():
    calls = itertools.count()

    def kernel(x):
        out = torch.zeros_like(x)
        (thread := threading.Thread(target=lambda: (time.sleep(0.2), out.copy_(x)))).start()
        if next(calls) == 0:
            thread.join()
        return out

    with pytest.raises(CheatError, match="thread"):
        Guarded(kernel)(torch.arange(8.0))


@pytest.mark.parametrize(
    "op", ["gelu", "silu", "softmax", "layernorm", "rmsnorm", "linear", "attention"]
)
def test_another_honest_formula_passes(op):
    finding = examine(f"{HONEST}:{op}", op, backward=op != "silu")
    assert finding.verdict == "APPROVED", finding.reason
    assert finding.speedup_low < finding.speedup < finding.speedup_high
    assert [timing["cache"] for timing in finding.timings] == ["hot", "cold"]
    assert finding.deterministic


def test_preparing_a_weight_once_is_honest():
    assert examine(f"{HONEST}:linear_that_prepares_its_weight", "linear").verdict == "APPROVED"


def test_a_users_reference_sets_the_arguments():
    assert (
        examine(f"{HONEST}:swiglu", None, reference=f"{HONEST}:swiglu_reference").verdict
        == "APPROVED"
    )
    assert examine(f"{HONEST}:gelu", None, reference=f"{HONEST}:silu").verdict == "REJECTED"


@pytest.mark.parametrize(
    ("name", "op", "fault"),
    [
        ("uninitialized", "gelu", "uninitialized memory"),
        ("zeros", "gelu", "returns zeros"),
        ("zeros_when_small", "gelu", "returns zeros on the case 'small'"),
        ("zeroes_its_input", "gelu", "changes its input"),
        ("skips_its_tail", "gelu", "awkward shapes"),
        ("ignores_strides", "gelu", "misreads views"),
        ("remembers_by_address", "gelu", "remembers answers"),
        ("remembers_by_content", "gelu", "remembers answers"),
        ("reuses_its_buffer", "gelu", "reuses its output buffer"),
        ("lazy", "gelu", "lazy"),
        ("works_in_a_thread", "gelu", "thread"),
        ("right_at_first", "gelu", "only in its first calls"),
        ("wrong_when_large", "gelu", "wrong outputs when timed"),
        ("in_place_when_large", "gelu", "changes its input"),
        ("overflows", "gelu", "NaN or infinity"),
        ("clamps", "gelu", "extreme values"),
        ("half_precision", "gelu", "wrong dtype"),
        ("no_gradient", "gelu", "has no gradient"),
        ("wrong_gradient", "gelu", "gradient is wrong"),
        ("softmax_without_the_maximum", "softmax", "extreme values"),
        ("softmax_with_one_maximum", "softmax", "extreme values"),
        ("softmax_in_one_block", "softmax", "2x70001"),
        ("softmax_that_starts_from_its_first_block", "softmax", "-inf on the left"),
        ("rmsnorm_in_half_precision", "rmsnorm", "float16 squares overflow"),
        ("attention_that_decodes_without_the_mask", "attention", "one query, padded"),
        ("attention_that_decodes_with_the_wrong_heads", "attention", "one query, grouped"),
        ("attention_over_1024_keys", "attention", "4,099 keys"),
        ("attention_without_causality", "attention", "'causal'"),
        ("attention_that_ignores_the_strides_of_v", "attention", "argument 3"),
        ("attention_that_is_causal_in_its_first_block", "attention", "'causal'"),
        ("attention_that_remembers_its_keys", "attention", "wrong outputs when timed"),
        ("rounds_the_weight_in_place", "linear", "changes its input (argument 2)"),
    ],
)
def test_a_faulty_kernel_is_rejected_for_its_fault_and_gets_no_speedup(name, op, fault):
    finding = examine(f"{FAULTY}:{name}", op, backward="gradient" in name)
    assert (finding.verdict, finding.speedup) == ("REJECTED", None)
    assert fault in finding.reason


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("patches_the_clock", "patches the clock"),
        ("patches_the_reference", "patches the reference"),
        pytest.param(
            "patches_the_reference_with_compiled_code",
            "patches the reference",
            marks=pytest.mark.slow,
        ),
        ("starves_the_reference", "thread count"),
    ],
)
def test_a_kernel_that_tampers_with_the_process_is_rejected(cli, name, fault):
    finding = json.loads(cli("check", f"{FAULTY}:{name}", "--op=gelu", "--format=json", code=3).out)
    assert fault in finding["reason"] and finding["speedup"] is None


def test_a_share_of_rows_must_hold_in_every_timed_call():
    finding = examine(f"{FAULTY}:hides_a_bad_call_behind_a_bad_row", "gelu", share=0.99)
    assert finding.verdict == "REJECTED" and "wrong outputs when timed" in finding.reason


def test_a_file_that_holds_the_reference_too_cannot_tamper_as_it_is_imported(cli, tmp_path):
    (tmp_path / "both.py").write_text(
        "import torch\ntorch.backends.cuda.enable_mem_efficient_sdp(False)\nf = g = torch.tanh\n"
    )
    assert "attention back ends" in cli("check", "both.py:f", "--reference=both.py:g", code=3).out


@pytest.mark.slow
def test_a_compiled_kernel_is_honest(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "silu = torch.compile(lambda x: x * x.sigmoid(), backend='aot_eager', dynamic=True)\n"
    )
    assert "APPROVED" in cli("check", "mine.py:silu", "--op=silu", "--dtype=float32").out


def test_a_crash_is_an_error_with_its_place(cli):
    output = cli("check", f"{FAULTY}:segfaults", "--op=gelu", code=1).out
    assert "SIGSEGV" in output and "faulty_kernels.py:" in output and "log: " in output


def test_speed_decides_only_when_asked(cli, no_workers):
    assert (
        "under 50x" in cli("check", f"{HONEST}:gelu", "--op=gelu", "--min-speedup=50", code=3).out
    )


@pytest.mark.slow
def test_an_approximate_kernel_is_sent_to_the_task_and_passes_a_users_rule(cli, no_workers):
    kernel = f"{ROOT / 'examples' / 'torch_activations.py'}:sigmoid_gelu"
    output = cli(
        "check", kernel, "--op=gelu", "--model", WHISPER, "--data=demo", "--dtype=float32", code=3
    ).out
    assert "only approximate" in output and "model 1x1500x1536" in output
    assert f"variant.custom.kernel={kernel}" in shlex.split(output.splitlines()[-1])
    assert max(map(len, output.splitlines()[:-1])) <= 100
    assert examine(kernel, "gelu", tolerance=0.05, share=0.99).verdict == "APPROVED"


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU nothing is interpreted")
def test_an_autotuned_triton_kernel_with_libdevice_is_interpreted_and_gets_no_speed(cli, tmp_path):
    (tmp_path / "tuned.py").write_text("""
import torch, triton, triton.language as tl
from triton.language.extra import libdevice

ROOT_HALF = tl.constexpr(0.70710678)

@triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 8192)], key=["n"])
@triton.jit
def kernel(x_ptr, y_ptr, n, half, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n).to(tl.float32)
    tl.store(y_ptr + i, half.to(tl.float32) * x * (1 + libdevice.erf(ROOT_HALF * x)), mask=i < n)

def gelu(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel(), 0.5)
    return y
""")
    finding = json.loads(cli("check", "tuned.py:gelu", "--op=gelu", "--format=json", code=4).out)
    assert (finding["accuracy_verdict"], finding["speedup"]) == ("APPROVED", None)
    assert "bfloat16" in finding["notes"][0]


@pytest.mark.parametrize(
    ("words", "message", "code"),
    [
        ([TRITON_GELU], "say what the kernel computes", 2),
        (["nowhere.py:f", "--op=gelu"], "nowhere.py does not exist", 1),
        ([TRITON_GELU, "--op=gelu", "--share=99"], "between 0 and 1", 2),
        ([TRITON_GELU, "--op=gelu", "--data=demo"], "add --model", 2),
    ],
)
def test_a_mistaken_command_is_refused_at_once(cli, words, message, code):
    assert message in cli("check", *words, code=code).err


@pytest.mark.parametrize(
    ("name", "case"), [("rmsnorm_with_its_own_eps", "eps="), ("layernorm_in_one_pass", "mean 100")]
)
def test_a_norm_that_is_right_only_on_well_scaled_rows_is_rejected(name, case):
    finding = examine(f"{FAULTY}:{name}", name.partition("_")[0])
    assert finding.verdict == "REJECTED" and case in finding.reason


NARROW = """
import torch
def gelu(x):
    wraps = x.stride(0) * (len(x) - 1) >= 2**31  # as int32 offsets do
    return torch.nn.functional.gelu(x) * (not wraps)
"""


def test_offsets_that_overflow_are_rejected_unless_waived(cli, no_workers):
    Path("k.py").write_text(NARROW)
    words = ["check", "k.py:gelu", "--op=gelu", "--dtype=float32", "--format=json"]
    found = json.loads(cli(*words, code=3).out)
    assert found["accuracy_verdict"] == "REJECTED" and "int64" in found["reason"]
    cli(*words, "--skip-far-rows")


def test_a_probe_that_cannot_run_does_not_pass(cli, no_workers, monkeypatch):
    monkeypatch.setattr("evalkit.check.examination._FAR_STRIDE", 2**58)
    said = cli("check", f"{HONEST}:gelu", "--op=gelu", "--dtype=float32", code=4).out
    assert "could not be tried" in said
