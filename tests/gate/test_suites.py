"""Several checks, one load of the model, and one decision."""

import json
import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml
from support import SENTENCES, plan, results, write_rows

import evalkit
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.errors import EvalkitError
from evalkit.gate.decision import Criteria, Evidence, Suite
from evalkit.gate.metrics import find_metric
from evalkit.gate.recovery import judge_recovery, measure_recovery
from evalkit.measure import loading
from evalkit.planning.plan import compose_plan

RUIN = ["variant.drop_layers.layers=[0,1,2]"]


@pytest.fixture
def suite(small_model, chat_model):
    """The keys of a suite that a small model's int8_weights passes."""
    Path("text.txt").write_text(Path(small_model[2].partition("=")[2]).read_text())
    rows = []
    for words in (sentence.split() for sentence in SENTENCES[:40]):
        choices = ["ZQ", " ".join(words[3:7])]
        rows.append({"question": " ".join(words[:3]), "choices": choices, "label": 1})
    write_rows("questions.jsonl", rows)
    text = {"task": "perplexity", "data": "text.txt"}
    checks = {
        "answers": {"task": "choice", "data": "questions.jsonl", "prompt": "{question}", "per_character": True, "budget": "25pp"},
        "kl": text | {"metric": "kl", "window": 12, "budget": "0.2nats"},
        "text": text | {"window": 24, "budget": "10%"},
    }  # fmt: skip
    Path("mine.yaml").write_text(
        yaml.safe_dump({"speed": "text", "checks": checks}, sort_keys=False)
    )
    return ["suite=mine.yaml", f"model={chat_model}", "min_speedup=0", "timing.pairs=6"]


def test_a_fault_in_the_data_names_its_check(suite, cli):
    Path("questions.jsonl").unlink()
    assert "checks.answers: data=" in cli("run", *suite, "variant=int8", code=1).err


def test_the_forecast_promises_nothing_from_a_few_samples(suite, cli, no_workers):
    said = cli("run", *suite, "variant=none", "checks.answers.limit=3", "out=out").err
    assert re.search("answers +3 samples +25pp +about \\d+ samples +no useful budget", said)


def test_one_command_judges_variants_on_every_check(suite, cli, report, no_workers):
    with mock.patch.object(loading, "_read_weights", wraps=loading._read_weights) as load:
        done = cli("run", *suite, "variant=int8_weights,drop_layers", *RUIN, "out=out")
    assert load.call_count == 1
    assert done.err.index("can prove") < done.err.index("kl, int8_weights")
    good, bad = sorted(
        (row for row in report("out") if row["task"] == "suite"), key=lambda row: row["verdict"]
    )
    assert (good["verdict"], bad["verdict"]) == ("APPROVED", "REJECTED")
    assert good["loss_low"] < good["loss"] < good["loss_high"] and 99 < good["value"] < 101
    assert good["confidence"] == 0.975 and good["speedup"]
    # KL goes first, wherever it is written, and nothing follows a rejection.
    assert [c["verdict"] for c in bad["details"]["checks"]] == ["REJECTED", "", ""]
    assert bad["reason"].startswith("kl: ") and "not run" in done.out
    checks = [row for row in report("out") if row["check"]]
    assert len(checks) == 4 and {row["check"] for row in checks if row["speedup"]} == {"text"}
    assert cli("report", "out").out.count("int8_weights") < cli(
        "report", "out", "--details"
    ).out.count("int8_weights")
    page = cli("report", "out", "--format", "html").out
    assert page.count('<div class="decision') == 1 and '<table class="grid">' in page
    assert (
        "| variant | kl | text | answers | recovery |" in cli("report", "out", "--format", "md").out
    )
    strict = [row for row in report("out", "--budget", "0.01pp") if row["check"]]
    assert {row["check"]: row["budget"] for row in strict} == {
        "kl": 0.2,
        "text": 10,
        "answers": 0.01,
    }
    before = [folder.journal.whole_lines() for folder in results("out")]
    again = cli("run", *suite, "variant=int8_weights,drop_layers", *RUIN, "out=out")
    assert again.out == done.out and before == [f.journal.whole_lines() for f in results("out")]


def test_a_mistake_in_the_last_check_shows_before_the_first_runs(suite, cli, no_workers):
    shown = cli(
        "run", *suite, "checks.answers.prompt=none", "variant=int8_weights", "out=out", code=1
    )
    assert "check answers: prompt must hold {question}" in shown.err
    assert not any(folder.journal.path.exists() for folder in results("out"))


def test_the_mean_can_fail_where_every_check_passes(suite, cli, no_workers):
    words = [*suite, "variant=int8_weights", "recovery=99.9%", "out=gate"]
    assert "the mean" in cli("approve", *words, code=4).out.lower()
    record = json.loads(Path("gate/approval.json").read_text())
    assert {check["verdict"] for check in record["checks"]} == {"APPROVED"}
    assert "Mean recovery on" in cli("verify", "gate", code=4).out
    assert 'failures="1"' in cli("report", "gate", "--format", "junit").out.split(">")[1]


@pytest.mark.parametrize("lenient", ["kl", "text"])
def test_one_exact_check_loosens_the_mean_in_neither_the_record_nor_the_table(
    suite, cli, report, no_workers, lenient
):
    words = [*suite, "variant=int8_weights", "recovery=99%", f"checks.{lenient}.rule=exact"]
    cli("approve", *words, "out=gate", code=4)
    (row,) = (row for row in report("gate") if row["task"] == "suite")
    record = json.loads(Path("gate/approval.json").read_text())
    assert row["value"] > 99 and row["verdict"] == record["verdict"] == "INCONCLUSIVE"
    assert row["reason"] in record["reason"]


def test_a_record_pins_its_suite_and_never_stands_for_a_policy(suite, cli, no_workers):
    cli("approve", *suite, "variant=int8_weights", "recovery=80%", "out=gate")
    cli("verify", "gate")
    Path("policy.yaml").write_text(Path("mine.yaml").read_text().replace("0.2nats", "0.2"))
    assert (
        "not made under the policy" in cli("verify", "gate", "--policy", "policy.yaml", code=5).out
    )
    Path("policy.yaml").unlink()
    Path("mine.yaml").write_text(Path("mine.yaml").read_text() + "  more: {task: wikitext}\n")
    assert "the suite mine.yaml has changed" in cli("verify", "gate", code=5).out


def test_a_policy_takes_its_checks_from_a_suite_and_locks_them(suite, chat_model, cli, no_workers):
    policy = {"suite": "mine.yaml", "model": str(chat_model), "min_speedup": 0}
    Path("policy.yaml").write_text(yaml.safe_dump(policy | {"checks": {"kl": {"budget": 0.3}}}))
    refused = cli("approve", "policy=policy.yaml", "variant=int4", "budget=50pp", code=2)
    assert "the policy's to set" in refused.err
    assert "0.3nats" in cli("approve", "policy=policy.yaml", "variant=int8_weights", "out=gate").out
    cli("verify", "gate")
    cli("approve", "policy=policy.yaml", "variant=drop_layers", *RUIN, "out=bad", code=3)
    assert "missing" not in cli("verify", "bad", code=3).out


def test_a_simulated_format_passes_on_accuracy_alone(suite, no_workers):
    keys = dict(word.split("=") for word in suite)
    top, *checks = evalkit.run(**keys, variant="simulate", out="out")
    assert (top.accuracy_verdict, top.verdict) == ("APPROVED", "INCONCLUSIVE")
    assert "simulated" in top.reason and len(checks) == 3
    assert {(row.speedup, row.memory, row.throughput) for row in (top, *checks)} == {(None,) * 3}


def test_a_search_confirms_on_the_whole_suite(suite, cli, report, no_workers):
    looser = ["checks.kl.budget=0.4", "checks.answers.budget=30pp", "search.minutes=0.05"]
    assert "Winner" in cli("search", *suite, *looser, "variant=int8_weights", "out=out").out
    rows = report("out")
    assert {row["check"] for row in rows} == {None, "kl", "text", "answers"}
    assert {row["data"] for row in rows if row["check"] in ("kl", "text")} == {
        "text.txt (held out)"
    }


def test_keys_reach_the_checks_that_take_them():
    words = [
        "suite=llm",
        "model=m",
        "chat=true",
        "budget=7pp",
        "checks.mmlu.limit=9",
        "variant=int4,int8",
    ]
    jobs = compose_plan(ConfigLoader(), parse_overrides(words)).jobs
    checks = {job.criteria.suite.check: job for job in jobs}
    assert len(jobs) == 2 * len(checks) == 18
    assert checks["arc"].task.options["chat"] and "chat" not in checks["kl"].task.options
    assert [checks[n].criteria.budget for n in ("kl", "decode", "arc")] == ["0.05nats", "5%", "7pp"]
    assert [name for name, job in checks.items() if job.data.limit == 9] == ["mmlu"]
    assert [name for name, job in checks.items() if job.timing.enabled] == ["decode"]
    assert {job.criteria.early_stop for job in jobs} == {"both"}
    assert len(compose_plan(ConfigLoader(), parse_overrides(["suite=speech"])).jobs) == 2


@pytest.mark.parametrize(
    ("budget", "wanted"),
    [("0.1%", ["0.1%", "0.02nats", "1pp"]), ("0.001nats", ["2%", "0.001nats", "1pp"]), ("9pp", ["2%", "0.02nats", "9pp"])],
)  # fmt: skip
def test_a_budget_reaches_a_check_that_has_the_usual_one(budget, wanted):
    Path("s.yaml").write_text(
        "checks: {a: {task: wikitext}, b: {task: wikitext, metric: kl}, c: {task: sst2}}"
    )
    words = ["suite=s.yaml", "model=m", f"budget={budget}"]
    assert [
        job.criteria.budget for job in compose_plan(ConfigLoader(), parse_overrides(words)).jobs
    ] == wanted


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["suite=lm"], "did you mean llm"),
        (["suite=llm", "shot=5"], "no check of the suite takes shot"),
        (["suite=llm", "data=x"], "checks.kl.data="),
        (["suite=llm", "checks.mmlv.limit=3"], "did you mean mmlu"),
        (["suite=llm", "checks.mmlu.variant=int4"], "for all checks"),
        (["suite=llm", "batch_size=1,2"], "sweeps variants and models only"),
        (["suite=llm", "recovery=2"], "such as 99%"),
        (["suite=llm", "speed=fast"], "none of the suite's checks"),
        (["suite=llm", "checks.mmlu.min_speedup=2"], "write speed=mmlu"),
        (["suite=llm,speech"], "is unknown"),
    ],
)
def test_mistaken_keys_are_refused(words, message):
    with pytest.raises(EvalkitError, match=message):
        plan(*words)


def evidence(metric, old, new, size=1):
    counts = [np.stack([own, np.full(len(own), size)], axis=1).astype(float) for own in (old, new)]
    return Evidence(find_metric(metric), *counts, None, len(old), True, np.empty((0, 2)), True)


def test_recovery_is_the_mean_share_of_each_score():
    right = np.arange(4000) % 2
    lost = right * (np.arange(4000) % 20 != 1)
    checks = [
        ("a", evidence("accuracy", right, lost)),
        ("b", evidence("perplexity", np.full(99, 300), np.full(99, 300 + 100 * np.log(1.25)), 100)),
        ("c", evidence("wer", np.full(900, 2), np.full(900, 6), 10)),
        ("d", evidence("kl", np.zeros(99), np.full(99, 50), 100)),
    ]
    criteria = Criteria("1pp", 0, "confident", 0.95, "both")
    found = measure_recovery([(*own, criteria) for own in checks], criteria)
    assert found.value == pytest.approx((90 + 80 + 50) / 3) and found.low < found.value < found.high
    once, twice, apart = (
        measure_recovery([(n, checks[0][1], criteria) for n in own], criteria)
        for own in ("a", "aa", "ab")
    )
    assert twice.low == pytest.approx(once.low) and apart.low > once.low
    verdicts = [
        judge_recovery(found, Criteria("1pp", 0, "confident", 0.95, "both", suite=Suite("", (), "", "", least)))[0]
        for least in (70, found.value, 76)
    ]  # fmt: skip
    assert verdicts == ["APPROVED", "INCONCLUSIVE", "REJECTED"]


@pytest.mark.parametrize("groups", ["fixed", "sampled"])
def test_the_mean_heeds_each_checks_own_groups(groups):
    criteria = Criteria("1pp", 0, "confident", 0.95, "both")
    right = np.arange(4000) % 2
    few = replace(evidence("accuracy", right, right), groups=[n % 3 for n in range(4000)])
    found = measure_recovery([("a", few, replace(criteria, groups=groups))], criteria)
    assert (found.low or 0) > 99 if groups == "fixed" else found.low is None


def test_an_exact_mean_takes_every_sample():
    criteria = Criteria("1pp", 0, "exact", 0.95, "both", suite=Suite("", (), "", "", 90))
    checks = [("a", evidence("accuracy", np.ones(4000), np.arange(4000) < 3000), criteria)]
    assert measure_recovery(checks, criteria).value == pytest.approx(75)
