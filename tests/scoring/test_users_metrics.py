"""A user's metric on generated text: what it is given, and when it can carry an approval."""

import json
from pathlib import Path

import pytest
from support import run_here, write_rows

from evalkit.scoring.users import FunctionMetric
from evalkit.tasks.generate import Generate
from evalkit.tasks.task import Prediction

METRICS = """\
import json
def valid(reference, prediction):
    try:
        return json.loads(prediction) is not None
    except ValueError:
        return 0
def short(reference, prediction): return len(prediction) < 100
def same_keys(reference, prediction):
    return valid(None, prediction) and json.loads(prediction).keys() == json.loads(reference).keys()
def constant(reference, prediction): return 1
def half_for_form(reference, prediction):
    return (valid(None, prediction) + (prediction == "answer: " + reference)) / 2
def misses(reference, prediction): return reference != prediction
def words(reference, prediction): return reference.split() == prediction.split()
def parsed(reference, prediction):
    try:
        return json.loads(reference) == json.loads(prediction)
    except Exception:
        return 0
def among(reference, prediction): return prediction in reference
def first(reference, prediction): return prediction == reference[0]
def holds_any(reference, prediction): return any(text in prediction for text in reference)
for metric in (valid, short, same_keys, constant, half_for_form, words, parsed, among, first, holds_any):
    metric.higher_is_better = True
misses.higher_is_better = False
"""
RIGHT = [json.dumps({"id": number}) for number in range(8)]
WRONG = [json.dumps({"id": number + 50}) for number in range(8)]


@pytest.fixture
def judge(small_model, monkeypatch):
    """Return the row of a job whose two sides give these answers."""
    Path("m.py").write_text(METRICS)
    rows = [{"id": n, "input": f"Write {n}.", "target": text} for n, text in enumerate(RIGHT)]
    keys = ["task=generate", small_model[1], f"data={write_rows('rows.jsonl', rows)}"]
    keys += ["variant=int8_weights", "max_new_tokens=2", "rule=exact", "cache_dir=cache"]
    ask = Generate.ask

    def run(metric, before, after):
        def answer(self, runtime, batch):
            ask(self, runtime, batch)
            kinds = {type(layer).__module__ for layer in runtime.module.modules()}
            return after if any(kind.startswith("evalkit") for kind in kinds) else before

        def read(self, samples, batch, output):
            return [Prediction(output[int(sample.id)], 2) for sample in samples]

        monkeypatch.setattr(Generate, "ask", answer)
        monkeypatch.setattr(Generate, "read", read)
        return run_here(*keys, f"metric=m.py:{metric}", "timing.enabled=false", "min_speedup=0")[0]

    return run


@pytest.mark.parametrize("metric", ["valid", "short", "same_keys"])
def test_a_metric_of_form_approves_a_variant_that_keeps_the_form(judge, metric):
    row = judge(metric, WRONG, RIGHT)
    assert (row.verdict, row.baseline, row.value) == ("APPROVED", 100, 100)


@pytest.mark.parametrize(
    ("metric", "before", "after", "verdict", "reason"),
    [
        ("valid", RIGHT, [text[:-1] for text in RIGHT], "REJECTED", "100"),
        ("valid", [*"abcdefgh"], [*"abcdefgh"], "INCONCLUSIVE", "baseline itself fails"),
        ("valid", ["{}"] * 8, ["{}"] * 8, "INCONCLUSIVE", "the same answer"),
        ("valid", RIGHT, ["{}"] * 7 + ["[]"], "INCONCLUSIVE", "only 2 different answers"),
        ("constant", RIGHT, RIGHT, "INCONCLUSIVE", "passes even a blank"),
        ("half_for_form", WRONG, WRONG, "INCONCLUSIVE", "baseline itself fails"),
    ],
)
def test_a_metric_of_form_excuses_no_failure(judge, metric, before, after, verdict, reason):
    row = judge(metric, before, after)
    assert row.verdict == verdict and reason in row.reason


def test_the_documented_metric_finds_no_miss_in_perfect_answers(judge):
    row = judge("misses", RIGHT, RIGHT)
    assert (row.verdict, row.baseline, row.value) == ("APPROVED", 0, 0)


@pytest.mark.parametrize("name", ["words", "parsed", "among", "first", "holds_any"])
def test_a_metric_gets_a_text_or_the_list_whichever_it_was_written_for(name):
    Path(f"{name}.py").write_text(METRICS)
    metric = FunctionMetric(f"{Path.cwd()}/{name}.py:{name}")
    metric.fit([[text] for text in RIGHT])
    answers = RIGHT[1], RIGHT[2], RIGHT[3], RIGHT[1][:3]
    assert [metric(RIGHT[1:3], answer)[0] for answer in answers] == [1, name != "first", 0, 0]
