"""Tasks of lm-evaluation-harness, beside the harness's own run of them."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import trained
import transformers
from lm_eval_files import WORDS, write_tasks
from support import SENTENCES, plan, predict, results, run_here

from evalkit.config.loader import ConfigLoader
from evalkit.config.suites import open_suite
from evalkit.data.harness_tasks import open_index
from evalkit.errors import EvalkitError
from evalkit.measure.batches import plan_looks


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    # With 16 right and 16 wrong, any 20 documents have some of each.
    return write_tasks(tmp_path_factory.mktemp("tasks"), wrong=range(8, 40, 2))


@pytest.fixture(scope="module")
def chat_model(chat_model, tmp_path_factory):
    """The shared model, trained on until it recites each sentence from its first three words."""
    folder = shutil.copytree(chat_model, tmp_path_factory.mktemp("reciter") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = trained.padded(tokenizer(SENTENCES[:40]).input_ids)
    starts = torch.tensor([[len(tokenizer.encode(" ".join(words[:3])))] for words in WORDS])
    judged = torch.arange(1, tokens.shape[1]) >= starts
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    inputs = {"input_ids": tokens[:, :-1].clamp(min=0)}
    trained.train(model, inputs, tokens[:, 1:], judged).save_pretrained(folder)
    return folder


@pytest.fixture
def keys(tasks, chat_model):
    return [f"model={chat_model}", f"include_path={tasks}"]


@pytest.mark.parametrize(
    ("name", "metric", "ours", "theirs"),
    [
        ("choose", "acc", [], {}),
        ("choose", "acc_norm", ["shots=2", "chat=true"], {"num_fewshot": 2, "apply_chat_template": True}),
        ("subjects", "acc", ["shots=3", "system=Be brief."], {"num_fewshot": 3, "system_instruction": "Be brief."}),
        ("word", "acc", [], {}),
        ("word", "perplexity", ["shots=1"], {"num_fewshot": 1}),
        ("rolling", "word_perplexity", ["max_length=12"], {}),
        ("write", "exact_match", ["filter=first-word"], {}),
        ("write", "exact_match", ["shots=2", "chat=true"], {"num_fewshot": 2, "apply_chat_template": True}),
    ],
)  # fmt: skip
def test_each_document_scores_as_in_the_harness(
    name, metric, ours, theirs, keys, tasks, chat_model
):
    import lm_eval.tasks

    model = f"pretrained={chat_model},dtype=float32" + ",max_length=12" * (name == "rolling")
    manager = lm_eval.tasks.TaskManager(include_path=tasks, include_defaults=False)
    logs = lm_eval.simple_evaluate(
        "hf", model, [name], batch_size=8, device="cpu", task_manager=manager, bootstrap_iters=0, **theirs
    )["samples"]  # fmt: skip
    found, task = predict(f"task=lm_eval:{name}", f"metric={metric}", *keys, *ours, "limit=20")
    chosen = task.describe()["harness"]["filter"]
    logged = {f"{n}/{s['doc_id']}": s for n in logs for s in logs[n] if s["filter"] == chosen}
    assert len(found) == 20
    for key, own in found.items():
        score = logged[key][metric]
        amount, size = score if isinstance(score, tuple) else (score, 1)
        wanted = [-amount if metric.endswith("perplexity") else amount, size]
        assert own["counts"] == pytest.approx(wanted, rel=1e-4, abs=1e-5)  # a logit rounds by 1e-6
        if name == "write":
            assert own["value"] == logged[key]["filtered_resps"][0]
            assert own.get("text", own["value"]) == logged[key]["resps"][0][0]
    if name != "write" or "filter=first-word" in ours:
        assert len({str(own["counts"]) for own in found.values()}) > 1


def test_the_examples_of_a_subject_are_computed_once_for_a_batch(keys):
    from baseline_only import open_source

    source = open_source("task=lm_eval:subjects", "shots=5", *keys)
    batches = [batch.samples for look in plan_looks(source.samples, 8, 1e9) for batch in look]
    assert all(len({sample.group for sample in batch}) == 1 for batch in batches)
    shared = source.task.prepare(full := max(batches, key=len))
    assert len(full) == len(shared["plain"]["input_ids"]) == 8
    assert shared["input_ids"].numel() < shared["plain"]["input_ids"].numel() / 3


def test_subjects_are_fixed_groups_and_the_worst_is_shown(keys, cli, no_workers):
    words = ["task=lm_eval:subjects", *keys, "shots=2", "variant=int4", "metric=flips"]
    shown = cli("run", *words, "budget=30pp", "timing.enabled=false", "out=out", "--details").out
    assert "groups=fixed" in shown and "shots=2" in shown and "worst group: " in shown
    for name in ("report.md", "report.md", "report.txt", "report.txt"):  # it knows its own
        cli("report", "out", "--output", name)
    samples = results("out")[0].journal.read().samples
    assert all(
        s["variant"]["counts"] == [s["variant"]["value"] != s["baseline"]["value"], 1]
        for s in samples
    )


def test_a_cached_baseline_never_lends_its_scores_to_another_metric(keys):
    words = ["task=lm_eval:choose", *keys, "variant=int4", "timing.enabled=false", "min_speedup=0"]
    for metric in ("flips", "acc", "flips"):
        (row,) = run_here(*words, f"metric={metric}", "budget=30pp", "early_stop=false")
        assert (row.baseline == 0) == (metric == "flips")


def test_the_usual_budget_fits_the_tasks_own_metric(keys):
    budgets = [plan(*keys, f"task=lm_eval:{n}")[0].criteria.budget for n in ("choose", "rolling")]
    assert budgets == ["1pp", "2%"]


def test_code_that_comes_through_an_include_is_part_of_the_task(tasks, chat_model):
    Path("own/deep").mkdir(parents=True)
    base = (tasks / "choose.yaml").read_text().replace(": start", ": !function parts.ask")
    Path("own/_base").write_text(base)
    Path("own/deep/mine.yaml").write_text("include: ../_base\ntask: mine\n")
    found = set()
    for column in ("start", "text"):
        Path("own/parts.py").write_text(f"def ask(document):\n    return document['{column}']\n")
        found.add(
            plan("task=lm_eval:mine", "include_path=own", f"model={chat_model}")[0].draw.fingerprint
        )
    assert len(found) == 2


def test_a_harmless_variant_passes_and_a_ruinous_one_does_not(keys):
    words = ["task=lm_eval:rolling", *keys, "budget=20%", "min_speedup=0", "timing.enabled=false"]
    rows = run_here(
        *words, "variant=int8_weights,drop_layers", "variant.drop_layers.layers=[0,1,2]"
    )
    assert [row.verdict for row in rows] == ["APPROVED", "REJECTED"]
    assert rows[0].metric == "lm_eval:word_perplexity"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["task=lm_eval:runs_code"], "add allow_code=runs_code"),
        (["task=lm_eval:hides"], "add allow_code=hides"),
        (["task=lm_eval:hides", "allow_code=true"], "add allow_code=hides"),
        (["task=lm_eval:humaneval"], "add allow_code=humaneval"),
        (["task=lm_eval:gsm8kk"], "did you mean gsm8k"),
        (["task=lm_eval:mixed"], "checks of a suite"),
        (["task=lm_eval:unsaid"], "give it one `higher_is_better`"),
        (["task=lm_eval:pairs"], "set metric=flips"),
        (["task=lm_eval:choose", "metric=acc_nrm"], "did you mean acc_norm"),
        (["task=lm_eval:write", "filter=first_word"], "did you mean first-word"),
        (["task=lm_eval:choose", "data=rows.jsonl"], "include_path=DIR"),
        (["task=lm_eval:choose", "include_path=absent"], "is not a folder"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(words, message, keys):
    with pytest.raises(EvalkitError, match=message):
        plan(*keys, *words)


def test_a_task_that_runs_code_is_allowed_by_its_name(keys, monkeypatch):
    monkeypatch.setenv("HF_ALLOW_CODE_EVAL", "0")
    assert plan(*keys, "task=lm_eval:runs_code", "allow_code=runs_code")[0].draw.samples == 32


@pytest.mark.slow
def test_a_file_that_the_harness_passes_over_is_named(chat_model):
    Path("own").mkdir()
    Path("own/mine.yaml").write_text("task: mine\ndoc_to_text: {{question}: x\n")
    with pytest.raises(EvalkitError, match=r"mine\.yaml cannot be used"):
        plan("task=lm_eval:mine", "include_path=own", f"model={chat_model}")


def test_a_record_is_stale_once_the_prompt_or_an_example_changes(chat_model, cli, no_workers):
    folder = write_tasks(Path("tasks"))
    words = [
        "task=lm_eval:choose",
        "include_path=tasks",
        f"model={chat_model}",
        "variant=int8_weights",
    ]
    cli("approve", *words, "budget=25pp", "min_speedup=0", "timing.enabled=false", "out=gate")
    cli("verify", "gate")
    for name, old, new in [("choose.yaml", ": start", ": text"), ("train.jsonl", "e", "E")]:
        shutil.copy(folder / name, "kept")
        text = (folder / name).read_text()
        if name.endswith("jsonl"):
            row = json.loads(text.splitlines()[0])
            old, new = row["text"], row["text"].upper()
        (folder / name).write_text(text.replace(old, new))
        assert "lm_eval:choose changed" in cli("verify", "gate", code=5).out
        shutil.copy("kept", folder / name)


def test_the_shipped_suites_name_what_the_harness_has():
    checks = [
        k
        for name in ("llm", "llm-quick")
        for k in open_suite(name, ConfigLoader(), {}).keys.values()
    ]
    checks = [own for own in checks if own["task"][0].startswith("lm_eval:")]
    assert len(checks) == 7
    for own in checks:
        name = own["task"][0].removeprefix("lm_eval:")
        index = open_index(name, None, os.environ["EVALKIT_CACHE"]).task_index
        assert len(index) < 1000  # and not all of the harness's files
        settings = index["mmlu_astronomy" if name == "mmlu" else name].cfg
        assert set(own.get("metric", [])) <= {m["metric"] for m in settings["metric_list"]}
        assert set(own.get("filter", [])) <= {f["name"] for f in settings.get("filter_list", [])}
