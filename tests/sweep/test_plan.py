"""What `run`, `approve` and `search` say before they start."""

import re
from pathlib import Path

import pytest
from support import results

import evalkit
from evalkit.data.size import DataSize
from evalkit.gate.decision import Criteria
from evalkit.gate.units import Units
from evalkit.worker.forecast import Forecast


@pytest.mark.parametrize("budget", ["1%", "1pp", "10%"])
def test_the_plan_asks_for_as_many_samples_as_the_gate_will(budget):
    counts = [[1 + number % 2, 20] for number in range(800)]
    size = DataSize(800, [7.4] * 800, [1] * 800, [None] * 800, [False] * 800, Units())
    forecast = Forecast(size, ("wer",), counts[:100], length=740)
    criteria = Criteria(budget, 0, "confident", 0.95, True)
    exact, lossy = (800 * forecast.look_ahead(criteria, flag).growth for flag in (True, False))
    for share, verdict in ((0.95, "INCONCLUSIVE"), (1.05, "APPROVED")):
        drawn = (counts * 9)[: round(share * exact)]
        assert evalkit.judge(drawn, drawn, budget=budget, stop_loops=True).verdict == verdict
    assert exact < lossy < 3 * exact


@pytest.mark.parametrize("command", ["run", "approve", "search"])
def test_plan_prints_and_does_nothing_else(command, sentiment, cli, no_workers):
    Path("out").mkdir()
    Path("out/approval.json").write_text("an earlier record")
    said = cli(command, *sentiment, "variant=int8", "budget=2%", "out=out", "--plan").out
    assert "budget=2% lets the accuracy fall from about 100.00 to 98.00" in said
    assert re.search(r"too little data: budget=2% takes about [2-4]\d0 samples", said)
    assert "takes about" in said.partition("warning")[0] and "rule=exact" not in said
    assert [path.name for path in Path("out").iterdir()] == ["approval.json"]


def test_a_run_starts_with_its_plan(small_model, cli, no_workers):
    said = cli("run", *small_model, "variant=int8_weights", "min_speedup=0", "out=out").err
    assert said.index("Plan: 2") < said.index("The run takes about") < said.index("[1/1]")
    assert "tokens" in said and "lets the perplexity rise from about" in said
    assert len(results("out")) == 1


def test_a_share_of_an_error_rate_is_questioned(trained_keys, cli, no_workers):
    said = cli("run", *trained_keys("ctc"), "variant=int8", "budget=1%", "--plan").out
    assert "Did you mean 1pp" in said and "hours of audio" in said


def test_the_plan_knows_that_a_part_of_the_data_holds_most_of_its_groups():
    groups = [str(number % 30) for number in range(3000)]
    size = DataSize(3000, [7.4] * 3000, [1] * 3000, groups, [False] * 3000, Units())
    forecast = Forecast(size, ("wer",), [[1, 20]] * 100, length=740)
    outlook = forecast.look_ahead(Criteria("5pp", 0, "confident", 0.95, True), True)
    assert 70 <= 3000 * outlook.growth <= 80


@pytest.mark.parametrize(("tried", "rate"), [(2, None), (5, 0.1)])
def test_a_few_long_recordings_give_no_score_for_all(tried, rate):
    size = DataSize(40, [300] * 40, [12] * 40, [None] * 40, [False] * 40, Units())
    assert Forecast(size, ("wer",), [[80, 800]] * tried, length=300 * tried).rate == rate


@pytest.mark.parametrize("command", ["run", "search"])
def test_a_wrong_option_is_refused_before_the_model_loads(
    sentiment, cli, no_workers, monkeypatch, command
):
    monkeypatch.setattr("evalkit.measure.session.read_source", lambda *_: pytest.fail("it loaded"))
    said = cli(command, *sentiment, "variant=relu,int4", "variant.int4.group=7", code=2)
    assert "int4: group=7: input should be 32, 64, 128 or 256" in said.err
