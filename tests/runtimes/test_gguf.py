"""GGUF files as the baseline and the variant, run by llama.cpp."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from lm_eval_files import write_tasks
from support import SENTENCES, changed, plan, run_here, write_rows

from evalkit.errors import UsageError
from evalkit.measure import shapes
from evalkit.runtimes.gguf import Gguf
from evalkit.runtimes.runtime import ForcedDecoding, Host, LogLikelihood
from evalkit.runtimes.torch_model import TorchRuntime

pytest.importorskip("llama_cpp")
from gguf_files import write_gguf

from evalkit.runtimes.llama_engine import Engine

CHATS = [{"prompt": text[:18], "response": text[18:].strip()} for text in SENTENCES[:40]]


@pytest.fixture(scope="module")
def files(chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for kind in ("F32", "Q8_0", "Q4_0"):
        write_gguf(chat_model, folder / f"{kind}.gguf", kind)
    return folder


@pytest.fixture
def keys(chat_model, files):
    for file in files.iterdir():
        shutil.copy(file, ".")
    usual = ["task=chat", f"model={chat_model}", f"data={write_rows('chats.jsonl', CHATS)}"]
    usual += ["baseline=F32.gguf", "variant=Q8_0.gguf", "min_speedup=0", "timing.pairs=2"]
    return lambda *more: changed([*usual, "budget=0.5nats"], *more)


def open_runtime(folder, path, shares=True, **options):
    host = Host(
        torch.device("cpu"), 1, None, "", folder, lambda auto: auto.from_pretrained(folder), shares
    )
    return Gguf(host, str(path), **options)


@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize("has_prompt_kernels", [True, False])
def test_its_logits_are_torchs_for_any_rows_and_places(
    chat_model, files, shares, has_prompt_kernels
):
    runtime = open_runtime(
        chat_model, files / "F32.gguf", shares, cache_type_k="f32", cache_type_v="f32"
    )
    runtime.scores_apart = has_prompt_kernels
    plain = TorchRuntime(transformers.AutoModelForCausalLM.from_pretrained(chat_model))
    torch.manual_seed(0)
    tokens = torch.randint(400, (40, 70))
    # Rows that are equal, that begin alike, and that branch again.
    tokens[1:9, :30], tokens[5:9, :50], tokens[8] = tokens[0, :30], tokens[4, :50], tokens[7]
    places = torch.randperm(tokens.numel())[:300]
    with torch.inference_mode():
        for request in (LogLikelihood(tokens, places), LogLikelihood(tokens, places.sort()[0])):
            expected = plain.log_likelihood(request)
            torch.testing.assert_close(runtime.log_likelihood(request), expected, atol=0.02, rtol=0)
        request = ForcedDecoding(tokens[:9], 40, 20)
        torch.testing.assert_close(
            runtime.decode(request), plain.decode(request), atol=0.02, rtol=0
        )


def test_where_prompts_have_other_kernels_answers_are_read_a_few_tokens_at_a_time(
    keys, chat_model, files, monkeypatch
):
    import llama_cpp

    runtime, sizes, decode = (
        open_runtime(chat_model, files / "Q8_0.gguf"),
        [],
        llama_cpp.llama_decode,
    )
    runtime.scores_apart = True
    monkeypatch.setattr(
        llama_cpp, "llama_decode", lambda c, b: sizes.append(b.n_tokens) or decode(c, b)
    )
    runtime.log_likelihood(LogLikelihood(torch.arange(100)[None], torch.arange(59, 100)))
    assert sizes == [60, 8, 8, 8, 8, 8]
    # The clock gets a call of its own, which reads as a server would.
    monkeypatch.setattr("evalkit.runtimes.llama_engine.libggml.ggml_backend_dev_count", lambda: 2)
    text = "task=perplexity", "metric=kl", "columns.text=response", "ignore_columns=prompt"
    calls = []
    for pairs in (2, 3):
        sizes.clear()
        run_here(*keys(*text, "window=41", "limit=4", "workload=forward", f"timing.pairs={pairs}"))
        calls.append(sizes.count(41))
    assert calls == [4, 6]


def test_one_command_judges_a_folder_of_files_and_never_loads_the_model(
    keys, chat_model, cli, no_workers, report
):
    shutil.copytree(chat_model, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    for name in ("mmproj-F16.gguf", "imatrix.gguf"):
        Path(name).touch()
    said = cli("run", *keys("model=bare", "variant=*.gguf", "out=out")).out
    rows = {row["variant"]: row for row in report("out")}
    assert {*rows} == {"Q4_0.gguf", "Q8_0.gguf"}
    assert 0 < 10 * rows["Q8_0.gguf"]["value"] < rows["Q4_0.gguf"]["value"]
    for name, row in rows.items():
        assert (row["size"], row["baseline_size"]) == (
            Path(name).stat().st_size,
            Path("F32.gguf").stat().st_size,
        )
        assert (row["verdict"], row["workload"], row["smallest"]) == (
            "APPROVED",
            "decode",
            name == "Q4_0.gguf",
        )
    assert 4.5 < rows["Q4_0.gguf"]["bits_per_weight"] < 6 and "Smallest approved: Q4_0.gguf" in said
    assert "KL median" in said and "dtype" not in said


def test_a_file_against_itself_has_no_drift(keys):
    (row,) = run_here(*keys("baseline=Q4_0.gguf", "variant=Q4_0.gguf"))
    assert (row.value, row.details["divergence"]["top1"], row.verdict) == (0, 100, "APPROVED")


def test_the_baseline_scores_once_for_a_whole_sweep(keys, cli, no_workers, monkeypatch, report):
    scored, usual = [], Gguf.log_likelihood

    def count(runtime, request):
        scored.append(runtime._file.name)
        return usual(runtime, request)

    monkeypatch.setattr(Gguf, "log_likelihood", count)
    cli("run", *keys("out=alone"))
    alone, scored[:] = scored.count("F32.gguf"), []
    cli("run", *keys("variant=Q4_0.gguf,Q8_0.gguf", "out=swept"))
    assert len(CHATS) < scored.count("F32.gguf") == alone
    values = [{row["variant"]: row["value"] for row in report(out)} for out in ("alone", "swept")]
    assert values[0]["Q8_0.gguf"] == values[1]["Q8_0.gguf"]


@pytest.mark.parametrize(
    "more",
    [
        ["task=generate", "metric=exact_match", "reference=baseline", "max_new_tokens=12"],
        [
            "task=generate",
            "metric=exact_match",
            "reference=baseline",
            "max_new_tokens=12",
            "stop=[e]",
            "temperature=0.7",
            "repeats=2",
        ],
        [
            "task=last_word",
            "metric=flips",
            "columns.text=prompt",
            "columns.target=null",
            "ignore_columns=response",
        ],
        ["task=chat", "metric=flips"],
    ],
    ids=["greedy", "sampled", "last_word", "chat"],
)
def test_a_float_file_answers_as_the_torch_model(keys, more):
    exact = "variant.gguf.cache_type_k=f32", "variant.gguf.cache_type_v=f32"
    (row,) = run_here(*keys("baseline=none", "variant=F32.gguf", "budget=50pp", *exact, *more))
    assert row.loss < 3, row.reason
    assert not row.details["runaways"] or abs(row.length_change) < 3


def test_a_suite_ends_in_a_record_that_pins_the_file_and_the_engine(
    keys, chat_model, cli, no_workers, monkeypatch
):
    write_tasks(Path("tasks"))
    checks = {
        "drift": {"task": "chat", "data": "chats.jsonl", "budget": "0.5nats"},
        "choose": {
            "task": "lm_eval:choose",
            "include_path": "tasks",
            "metric": "flips",
            "budget": "40pp",
        },
    }
    Path("suite.yaml").write_text(json.dumps({"checks": checks}))
    sides = f"model={chat_model}", "baseline=F32.gguf", "variant=Q8_0.gguf"
    cli("approve", "suite=suite.yaml", *sides, "max_size=1MB", "timing.pairs=2", "out=gate")
    assert "size 0." in cli("verify", "gate/approval.json").out
    pinned = json.loads(Path("gate/approval.json").read_bytes())["checks"][0]["kernel"]
    assert {*pinned} == {"Q8_0.gguf", "<installed>/llama-cpp-python"}
    shutil.copy("Q4_0.gguf", "Q8_0.gguf")
    assert "Q8_0.gguf changed" in cli("verify", "gate/approval.json", code=5).out


def test_a_quantized_cache_reaches_the_engine(keys):
    plain, rounded = run_here(*keys("variant=F32.gguf", "variant.gguf.cache_type_k=f16,bf16"))
    assert plain.value == 0 < rounded.value and rounded.variant == "F32.gguf(cache_type_k=bf16)"


def test_the_probe_finds_settings_that_are_wrong_only_for_long_texts(keys, chat_model, monkeypatch):
    monkeypatch.setattr("evalkit.measure.job_runner.probe_shapes", shapes.probe_shapes)
    (row,) = run_here(*keys())
    assert row.verdict == "APPROVED" and "2,048 tokens" in str(row.details["shapes"]["covered"])
    usual = Engine.read

    def read(engine, rows, *more):
        is_wrong = engine._name == "Q4_0.gguf" and len(rows[0]) > 600
        return usual(engine, rows, *more).roll(int(is_wrong), dims=1)

    monkeypatch.setattr(Engine, "read", read)
    (row,) = run_here(*keys("variant=Q4_0.gguf"))
    assert row.verdict == "REJECTED" and "1,023 tokens" in row.reason


@pytest.mark.parametrize(
    ("stored", "said"),
    [
        ({"template": "{{ messages[0].content }}"}, "has another chat template"),
        ({"template": None}, "has no chat template"),
        (
            {"edit": lambda writer: writer.add_eot_token_id(5)},
            "set its tokenizer.ggml.eot_token_id to 0",
        ),
        (
            {"edit": lambda writer: writer.add_string("tokenizer.chat_template.tool_use", "x")},
            "template for tools",
        ),
        ({"eos": 5}, "ends a text at %, and the model at <end>"),
        (
            {"edit": lambda writer: writer.add_bos_token_id(0) or writer.add_add_bos_token(True)},
            "splits or opens",
        ),
    ],
)
def test_a_file_that_a_server_would_read_otherwise_is_not_approved(keys, chat_model, stored, said):
    write_gguf(chat_model, "odd.gguf", **stored)
    (row,) = run_here(*keys("variant=odd.gguf"))
    assert (row.verdict, row.value) == ("INCONCLUSIVE", 0) and said in row.reason


@pytest.mark.parametrize(("ending", "verdict"), [("<end>", "APPROVED"), ("%", "INCONCLUSIVE")])
def test_an_end_token_that_the_file_lacks_matters_if_answers_end_with_it(
    keys, chat_model, ending, verdict
):
    shutil.copytree(chat_model, "model")
    transformers.GenerationConfig(eos_token_id=[0, 5]).save_pretrained("model")
    (template := Path("model/chat_template.jinja")).write_text(
        template.read_text().replace("<end>", ending)
    )
    write_gguf("model", "odd.gguf")
    assert run_here(*keys("model=model", "variant=odd.gguf"))[0].verdict == verdict


def swap_two_tokens(folder):
    tokens = transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(range(400))
    tokens[300], tokens[301] = tokens[301], tokens[300]
    write_gguf(folder, "bad.gguf", tokens=tokens)


@pytest.mark.parametrize(
    ("write", "said"),
    [
        (swap_two_tokens, "token 300 is"),
        (
            lambda folder: write_gguf(
                folder, "bad.gguf", edit=lambda w: w.add_causal_attention(False)
            ),
            "no causal",
        ),
        (
            lambda _: Path("bad.gguf").write_bytes(Path("Q8_0.gguf").read_bytes()[:-999]),
            "cannot load bad.gguf",
        ),
        (lambda _: Path("bad.gguf").write_text("<html>"), "cannot load bad.gguf"),
        (
            lambda _: Path("bad.gguf").write_text(
                f"version https://git-lfs\noid sha256:{'0' * 64}"
            ),
            "git lfs pull",
        ),
    ],
    ids=["vocabulary", "bidirectional", "cut off", "no GGUF", "pointer"],
)
def test_a_file_that_is_not_the_models_is_refused(keys, chat_model, write, said):
    write(chat_model)
    (row,) = run_here(*keys("variant=bad.gguf"))
    assert row.verdict == "ERROR" and said in row.reason


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["variant=quants/*.gguf"], "matches no model's GGUF file"),
        (["variant=absent.gguf"], "absent.gguf is no file"),
        (["model=F32.gguf"], "write baseline=F32.gguf"),
        (["model_args.gguf_file=F32.gguf"], "as in variant=q4.gguf"),
        (["variant=checkpoint", "variant.checkpoint.path=F32.gguf"], "give its path alone"),
        (["variant=int8+Q8_0.gguf"], "takes no swaps"),
    ],
)
def test_other_ways_to_name_a_file_say_the_right_one(keys, more, said):
    with pytest.raises(UsageError, match=said):
        plan(*keys(*more))


def test_files_of_one_name_are_told_apart_by_their_folders(keys):
    for folder in ("a", "b"):
        Path(folder).mkdir()
        shutil.copy("Q8_0.gguf", f"{folder}/model.gguf")
    assert [job.variant.label for job in plan(*keys("variant=*/model.gguf"))] == [
        "a/model.gguf",
        "b/model.gguf",
    ]


def test_a_limit_that_is_relaxed_brings_back_the_rivals_that_it_rejected(keys, cli, no_workers):
    cli("run", *keys("variant=Q4_0.gguf,Q8_0.gguf", "max_size=1KB", "early_stop=false", "out=runs"))
    cli("approve", *keys("max_size=1MB", "out=gate"))
    assert json.loads(Path("gate/approval.json").read_bytes())["checks"][0]["rivals"] == 1


def test_a_file_may_have_any_name(keys):
    shutil.copy("Q8_0.gguf", name := "a+b, c [1].GGUF")
    assert [job.variant.label for job in plan(*keys(f"variant={name}"))] == [name]
