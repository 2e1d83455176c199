"""ONNX Runtime as the variant or the baseline, on files that evalkit exports and on users' own."""

import hashlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from support import SENTENCES, plan, run_here, write_rows

import evalkit
from evalkit import EvalkitError
from evalkit.config.policy import read_policy
from evalkit.runtimes.onnx import OnnxRuntime
from evalkit.store.identity import machine
from evalkit.trials import clock

onnx = pytest.importorskip("onnx")


@pytest.fixture
def keys(trained_keys):
    return trained_keys


def export(keys, loader, path, change=lambda model: None, **extra):
    """As a user would, with the usual names and logits at every position."""
    model = loader.from_pretrained(next(k for k in keys if k.startswith("model="))[6:]).eval()
    change(model)

    class Plain(torch.nn.Module):
        def forward(self, input_ids, attention_mask):
            return self.model(input_ids, attention_mask=attention_mask, **extra).logits

    plain, tokens = Plain(), torch.ones(2, 5, dtype=torch.long)
    plain.model, sizes = model, {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    names = {"input_names": ["input_ids", "attention_mask"], "output_names": ["scores"]}
    torch.onnx.export(
        plain.eval(), (tokens, tokens.clone()), path, dynamic_shapes=[sizes] * 2, **names
    )
    return ["variant=onnxruntime", f"variant.onnxruntime.path={path}"]


@pytest.mark.parametrize(
    "task",
    [
        *("classify", "qa"),
        *(
            pytest.param(task, marks=pytest.mark.slow)
            for task in (
                "ctc",
                "perplexity",
                "choice",
                "last_word",
                "image",
                "tagging",
                "retrieval",
            )
        ),
    ],
)
def test_every_one_pass_task_scores_as_torch_does(keys, task):
    (row,) = run_here(*keys(task), "variant=onnxruntime")
    assert row.verdict == "APPROVED", row.reason
    assert row.value == pytest.approx(row.baseline, rel=1e-4) and row.speedup > 0
    assert row.memory is None and row.details["peak_bytes"]["variant"] is None


@pytest.mark.slow
def test_it_has_no_drift_on_chats(chat_model):
    write_rows("chats.jsonl", [{"input": own[:20], "target": own[20:]} for own in SENTENCES[:8]])
    (row,) = run_here("task=chat", f"model={chat_model}", "data=chats.jsonl", "variant=onnxruntime")
    assert row.loss == pytest.approx(0, abs=1e-5), row.reason


def test_its_int8_as_the_baseline_of_ours_and_its_memory_is_unknown(keys, cli, no_workers, report):
    own = "baseline=onnxruntime", "baseline.onnxruntime.quantize=int8", "variant=int8"
    said = cli("run", *keys("perplexity"), *own, "max_memory=2", "out=out", "--details").out
    (row,) = report("out")
    assert "peak memory unknown ->" in " ".join(said.split())
    assert (row["accuracy_verdict"], row["verdict"]) == ("APPROVED", "INCONCLUSIVE")
    assert "cannot see" in row["reason"] and row["loss"] != 0
    files = Path(plan(*keys("perplexity"))[0].cache_dir, "converted").glob("*/model.onnx")
    assert any(n.op_type == "MatMulInteger" for f in files for n in onnx.load(f).graph.node)


@pytest.mark.slow
def test_a_record_pins_the_users_files_and_the_version(keys, cli, report, no_workers, monkeypatch):
    own, loader = keys("classify"), transformers.AutoModelForSequenceClassification
    mine = export(own, loader, "mine.onnx")
    cli("approve", *own, *mine, "out=out")
    (check,) = json.loads(Path("out/approval.json").read_text())["checks"]
    assert set(check["kernel"]) == {"mine.onnx", "mine.onnx.data", "<installed>/onnxruntime"}
    cli("verify", "out")
    with monkeypatch.context() as patch:
        patch.setitem(machine()["versions"], "onnxruntime", "0.1")
        assert "onnxruntime changed" in cli("verify", "out", code=5).out
    with pytest.raises(EvalkitError, match="runs no torch model"):
        evalkit.apply(torch.nn.Linear(2, 2), "out/approval.json")
    before = plan(*own, *mine)[0].variant
    export(own, loader, "mine.onnx", lambda model: model.bert.pooler.dense.weight.data.neg_())
    assert "mine.onnx.data changed" in cli("verify", "out", code=5).out
    assert plan(*own, *mine)[0].variant != before
    assert report("out")[0]["verdict"] == "INCONCLUSIVE"
    assert run_here(*own, *mine)[0].verdict == "REJECTED"


@pytest.mark.long
def test_a_causal_file_that_reads_later_tokens_is_caught(keys):
    def peek(model):
        model.model.norm.register_forward_hook(lambda _, args, out: out + out.roll(-1, 1))

    own, loader = keys("perplexity"), transformers.AutoModelForCausalLM
    (honest,) = run_here(*own, *export(own, loader, "honest.onnx", use_cache=False))
    assert honest.verdict == "APPROVED" and abs(honest.loss) < 0.01
    (leaky,) = run_here(*own, *export(own, loader, "leaky.onnx", peek, use_cache=False))
    assert leaky.verdict == "ERROR" and "reads the tokens that it must predict" in leaky.reason


@pytest.mark.parametrize(
    ("task", "more", "message"),
    [
        ("generate", [], "onnxruntime cannot generate text"),
        ("perplexity", ["workload=decode"], "onnxruntime cannot decode"),
        ("classify", ["variant.onnxruntime.path=notes.onnx"], "is no ONNX model"),
    ],
)
def test_what_it_cannot_do_is_an_error_that_says_so(keys, task, more, message):
    Path("notes.onnx").write_text("not a model")
    (row,) = run_here(*keys(task), "variant=onnxruntime", *more)
    assert row.verdict == "ERROR" and message in row.reason


def test_a_wrong_option_is_refused_before_any_run(keys):
    with pytest.raises(EvalkitError, match="quantize=int3"):
        run_here(*keys("classify"), "variant=onnxruntime", "variant.onnxruntime.quantize=int3")


def test_it_takes_no_swaps(keys):
    with pytest.raises(EvalkitError, match="takes no swaps"):
        plan(*keys("classify"), "variant=int8+onnxruntime")


def test_a_file_that_is_replaced_or_hides_its_weights_is_refused(keys, monkeypatch):
    own, loader = keys("classify"), transformers.AutoModelForSequenceClassification
    mine = export(own, loader, "mine.onnx")
    model, start = onnx.load("mine.onnx"), OnnxRuntime.__init__

    def replace_then_start(runtime, host, path, quantize):
        onnx.save(model, "mine.onnx")
        start(runtime, host, path, quantize)

    with monkeypatch.context() as patch:
        patch.setattr(OnnxRuntime, "__init__", replace_then_start)
        assert "mine.onnx changed during the run" in run_here(*own, *mine)[0].reason
    constants = [
        onnx.helper.make_node("Constant", [], [w.name], value=w) for w in model.graph.initializer
    ]
    nodes = [*constants, *model.graph.node]
    graph = onnx.helper.make_graph(nodes, "hidden", model.graph.input, model.graph.output)
    hiding = {"save_as_external_data": True, "convert_attribute": True, "location": "weights.bin"}
    onnx.save(onnx.helper.make_model(graph), "mine.onnx", **hiding)
    assert "keeps weights in weights.bin" in run_here(*own, *mine)[0].reason


def test_a_policys_baseline_file_lies_beside_the_policy(monkeypatch):
    Path("sub").mkdir()
    for folder in (".", "sub"):
        Path(folder, "prod.onnx").touch()
    Path("policy.yaml").write_text(
        "checks: {a: {budget: 1pp, baseline.onnxruntime.path: prod.onnx}}"
    )
    monkeypatch.chdir("sub")
    (path,) = read_policy(Path("../policy.yaml"))[1]["a"].keys["baseline.onnxruntime.path"]
    assert Path(path).samefile("../prod.onnx")


def test_its_clock_starts_only_once_the_threads_of_torch_are_idle(keys, monkeypatch):
    events, forward = [], OnnxRuntime.forward
    monkeypatch.setattr(clock, "_wait_for_other_threads", lambda: events.append("wait"))
    monkeypatch.setattr(OnnxRuntime, "forward", lambda *own: events.append("run") or forward(*own))
    run_here(*keys("classify"), "variant=onnxruntime")
    assert events.count("run") == " ".join(events).count("wait run") > 0


def test_waiting_for_other_threads_outlasts_one_that_computes(monkeypatch):
    monkeypatch.setattr(clock, "_LONGEST_SPIN_SECONDS", 60)
    with ThreadPoolExecutor(1) as pool:
        its_clock = time.pthread_getcpuclockid(pool.submit(threading.get_ident).result())
        work = pool.submit(hashlib.pbkdf2_hmac, "sha256", b"", b"", 2_000_000)
        while time.clock_gettime(its_clock) < 0.02:
            time.sleep(0.001)
        clock._wait_for_other_threads()
        used = time.clock_gettime(its_clock)
        assert work.result() and used > 0.9 * time.clock_gettime(its_clock)
