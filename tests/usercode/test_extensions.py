"""A user's own metric, task and model object."""

from pathlib import Path

import pytest
import torch
import transformers
from support import run_here

import evalkit

RUINED = [
    "variant=none,drop_layers",
    "variant.drop_layers.layers=[1,2,3,4,5]",
    "min_speedup=0",
    "timing.enabled=false",
]


def test_a_metric_is_one_function(sentiment):
    Path("mine.py").write_text(
        "def misses(reference, prediction):\n    return reference != prediction\n"
    )
    assert "which way is better" in run_here(*sentiment, "metric=mine.py:misses")[0].reason
    with Path("mine.py").open("a") as file:
        file.write("misses.higher_is_better = False\n")
    same, ruined = run_here(*sentiment, *RUINED, "metric=mine.py:misses")
    assert (same.baseline, same.verdict, ruined.verdict) == (0, "APPROVED", "REJECTED")


def test_a_local_evaluate_module_is_judged_on_the_whole_set_and_again_from_the_store(
    sentiment, report
):
    Path("hits").mkdir()
    Path("hits/hits.py").write_text("""
import datasets
import evaluate

class Hits(evaluate.Metric):
    def _info(self):
        number = datasets.Value("int32")
        features = datasets.Features({"predictions": number, "references": number})
        return evaluate.MetricInfo(description="", citation="", inputs_description="", features=features)

    def _compute(self, predictions, references):
        return {"hits": sum(p == r for p, r in zip(predictions, references)) / len(references)}
""")
    same, ruined = run_here(*sentiment, *RUINED, "metric=evaluate:hits", "rule=exact")
    assert (same.baseline, same.loss, same.verdict) == (100, 0, "APPROVED")
    assert (ruined.verdict, ruined.loss_high) == ("REJECTED", None)
    assert {row["verdict"] for row in report("out", "--budget=30pp")} == {"APPROVED", "REJECTED"}
    assert {row["verdict"] for row in report("out", "--budget=99pp")} == {"INCONCLUSIVE"}


def test_a_task_is_one_file(cli, no_workers, report, sentiment):
    Path("mine.py").write_text("""
import transformers
from evalkit import Prediction, Task

class Mood(Task):
    model_class = transformers.AutoModelForSequenceClassification

    def prepare(self, samples):
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.setting.folder)
        return dict(tokenizer([s.input["text"] for s in samples], padding=True, return_tensors="pt"))

    def predict(self, model, batch):
        return model(**batch).logits.argmax(dim=-1).tolist()

    def read(self, samples, batch, output):
        return [Prediction(["negative", "positive"][best]) for best in output]
""")
    cli(
        "run",
        *sentiment[1:],
        "task=mine.py:Mood",
        "variant=gelu_tanh",
        "min_speedup=0",
        "out=o",
    )
    (row,) = report("o")
    assert (row["task"], row["baseline"], row["verdict"]) == ("Mood", 100, "APPROVED")


def test_macro_f1_goes_through_the_same_gate(sentiment):
    same, ruined = run_here(*sentiment, *RUINED, "metric=macro_f1")
    assert (same.baseline, same.verdict, ruined.verdict) == (100, "APPROVED", "REJECTED")


def test_python_takes_a_model_object_and_a_function_and_leaves_the_model_alone(sentiment):
    keys = dict(key.split("=") for key in sentiment)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(keys.pop("model"))
    before = model.classifier.weight.clone()

    def flip(copy):
        copy.classifier.weight = torch.nn.Parameter(-copy.classifier.weight)
        return copy

    (row,) = evalkit.run(model=model, variant=flip, timing={"pairs": 6}, **keys)
    assert row.verdict is evalkit.Verdict.REJECTED
    assert (row.baseline, row.value) == (100, 0)
    assert torch.equal(model.classifier.weight, before)
    with pytest.raises(evalkit.EvalkitError, match="did you mean budget"):
        evalkit.run(budgte="1pp")
