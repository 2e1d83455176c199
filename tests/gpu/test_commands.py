"""Each command from its start, with real workers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from card import CAPABILITY, CHEATS, DEVICE, DTYPES, ON_GPU, cases, needs
from support import ROOT, changed

import evalkit

TRITON_GELU = f"{ROOT / 'examples' / 'triton_gelu.py'}:gelu"


@pytest.fixture
def job(keys):
    return lambda task, *more: changed([*keys(task), f"dtype={DTYPES[0]}", "out=out", *more])


def test_approve_verify_merge_report_and_apply(job, cli, monkeypatch):
    keys = job("perplexity", "variant=int8")
    cli("approve", *keys)
    cli("verify", "out/approval.json")
    cli("merge", "out/approval.json", "--output", "approval.json")
    assert "APPROVED" in cli("report", "out", "--format", "md", "--details").out
    (check,) = json.loads(Path("approval.json").read_text())["checks"]
    assert check["machine"]["device"] == DEVICE
    assert bool(check["choices"]) == (ON_GPU and torch.cuda.get_device_capability() >= (8, 0))

    folder = next(key for key in keys if key.startswith("model=")).partition("=")[2]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[0]).to(DEVICE)
    if check["choices"]:  # what was approved is replayed, and not chosen again
        monkeypatch.setattr("evalkit_kernels.gpu.fastest.time_call", pytest.fail)
    tokens = torch.arange(24, device=DEVICE)[None]
    with torch.no_grad():
        before = model(tokens).logits
        after = evalkit.apply(model, "approval.json")(tokens).logits
    assert 0 < (after - before).norm() / before.norm() < 0.1


@needs()
@pytest.mark.parametrize("variant", ["int8", "int4+lossless"])
def test_export(job, cli, variant):
    """It loads the folder in a process without evalkit, and compares the outputs."""
    cli("approve", *job("generate", f"variant={variant}"))
    cli("export", "out/approval.json", "--output", "shipped")
    assert "triton" in Path("shipped/requirements.txt").read_text() or CAPABILITY < (8, 0)


@needs()
def test_a_suite(keys, cli, report):
    own = [dict(key.split("=", 1) for key in keys(task)) for task in ("perplexity", "choice")]
    text, choice = ({name: check[name] for name in ("task", "data", "budget")} for check in own)
    checks = {"kl": text | {"metric": "kl", "window": 24, "budget": "0.2nats"}, "choice": choice}
    Path("mine.yaml").write_text(json.dumps({"speed": "choice", "checks": checks}))
    common = f"model={own[0]['model']}", f"dtype={DTYPES[0]}", "min_speedup=0", "timing.pairs=6"
    cli("run", "suite=mine.yaml", "variant=int8_weights,kv_cache", *common, "out=out")
    assert [row["verdict"] for row in report("out") if row["task"] == "suite"] == ["APPROVED"] * 2


@needs()
@pytest.mark.parametrize(
    ("task", "more"),
    [
        ("classify", ["variant.compile.cuda_graphs=true", "max_memory=1000"]),
        ("generate", []),
        ("perplexity", ["variant=tf32+compile", "dtype=float32"]),
    ],
)
def test_compile(job, cli, report, task, more):
    cli("run", *job(task, "variant=compile", *more))
    (row,) = report("out")
    assert row["verdict"] == "APPROVED", row["reason"]
    if task == "classify":  # a pool takes 2 MB at least
        assert row["details"]["peak_bytes"]["variant"] > 2e6


@needs()
def test_running_out_of_memory_costs_one_row(job, cli, report):
    kernels = f"variant.custom.kernel={CHEATS}:runs_out_of_memory,{TRITON_GELU}"
    cli("run", *job("qa", "variant=custom", kernels, "variant.custom.replaces=gelu"), code=1)
    rows = {row["verdict"]: row["reason"] for row in report("out", code=1)}
    assert set(rows) == {"ERROR", "APPROVED"} and "ran out of memory" in rows["ERROR"]


@needs()
@pytest.mark.parametrize(
    ("task", "variants"), [("classify", "int8,relu"), ("whisper", "cuda_graphs,gelu_tanh")]
)
def test_search(job, cli, task, variants):
    cli("search", *job(task, f"variant={variants}", "search.minutes=0.5", "budget=20pp"))
    (found,) = Path("out").glob("search-*.json")
    assert json.loads(found.read_text())["trials"] > 2


@pytest.mark.parametrize("task", cases(["generate", "classify"], ["classify"]))
def test_explain(job, cli, no_workers, task):
    assert "layer" in cli("explain", *job(task, "variant=int8")).out


@needs(8, 0)
def test_check_a_triton_kernel_on_a_models_tensors(keys, cli):
    own = [key for key in keys("classify") if key.startswith(("model=", "data=", "task="))]
    flags = [f"--{key}" for key in own]
    said = cli("check", TRITON_GELU, "--op", "gelu", "--tolerance", "0.02", *flags).out
    assert "APPROVED" in said and "CUDA graph" in said


@needs()
def test_a_launcher_sends_jobs_to_the_card(job, cli, report):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    cli("run", *job("classify", "variant=none,relu"), "hydra/launcher=joblib")
    assert [row["details"]["machine"]["device"] for row in report("out")] == ["cuda"] * 2


@needs()
def test_the_kernel_loop(job):
    with evalkit.Workbench(**dict(key.split("=", 1) for key in job("classify"))) as bench:
        starter = next(row for row in bench.profile("mine") if row["replaces"] == "linear")
        assert "memory" in bench.attempt(f"{CHEATS}:runs_out_of_memory", replaces="gelu").error
        assert bench.attempt(starter["starter"]).kl < 1e-4
        assert bench.attempt(TRITON_GELU, replaces="gelu").speedup
        assert bench.submit(TRITON_GELU, replaces="gelu").verdict == "APPROVED"
