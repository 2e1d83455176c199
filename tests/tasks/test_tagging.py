"""task=tagging, against seqeval."""

from pathlib import Path

import datasets
import numpy as np
import pytest
import seqeval.metrics
import trained
from hypothesis import given
from hypothesis import strategies as st
from support import changed, plan, predict, run_here, write_rows

from evalkit import EvalkitError
from evalkit.gate.metrics import find_metric
from evalkit.scoring.counters import find_counter
from evalkit.tasks.tagging import find_entities

ROWS = trained.tagged(None)[:12]
TAGS = st.sampled_from(["O", *(f"{mark}-{kind}" for mark in "BIES" for kind in ("PER", "LOC"))])
NUMBERED = ["B-LOC", "O", "I-PER", "B-PER"]


@pytest.fixture
def keys(trained_keys):
    return trained_keys("tagging")


@given(st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1, max_size=9), min_size=1, max_size=4))
def test_entity_f1_is_seqevals(sentences):
    sides = [[[pair[side] for pair in own] for own in sentences] for side in (0, 1)]
    entities = ([find_entities(["w"] * len(tags), tags) for tags in side] for side in sides)
    counts = np.array([*map(find_counter(find_metric("entity_f1"), [], str, []), *entities)], float)
    wanted = seqeval.metrics.f1_score(*sides, zero_division=0)
    assert find_metric("entity_f1").rate(counts) == pytest.approx(wanted)


def test_conll_jsonl_and_parquet_read_alike(keys):
    blocks = ["\n".join(map("{} NN\t{} ".format, row["tokens"], row["tags"])) for row in ROWS]
    text = "\n\n\n".join(["-DOCSTART- -X- O", "# sent_id = 1\n" + blocks[0], *blocks[1:]])
    Path("test.conll").write_text(text, "utf-8-sig", newline="\r\n")
    numbers = [{"tokens": r["tokens"], "ner_tags": [*map(NUMBERED.index, r["tags"])]} for r in ROWS]
    kinds = {"tokens": datasets.Value("string"), "ner_tags": datasets.ClassLabel(names=NUMBERED)}
    features = datasets.Features({name: datasets.List(kind) for name, kind in kinds.items()})
    datasets.Dataset.from_list(numbers, features).to_parquet("test.parquet")
    forms = [
        [f"data={write_rows('tags.jsonl', ROWS)}"],
        ["data=test.conll"],
        ["data=test.parquet"],
        [f"data={write_rows('numbers.jsonl', numbers)}", f"tag_names=[{','.join(NUMBERED)}]"],
    ]
    first, *others = (predict(*changed(keys, *form))[0] for form in forms)
    assert others == [first] * 3 and len(first) == 12
    assert first["row 1"]["value"][0] == "PER at 2: alfa"
    with pytest.raises(EvalkitError, match="say what the numbers stand for"):
        predict(*changed(keys, "data=numbers.jsonl"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("alfa B-DRUG\nkilo O", r"data's tags \(B-DRUG, O\) are not the model's \(O, B-PER"),
        ("alfa B-PER\n\nkilo\n", "test.txt:3: 1 columns, where the first word has 2"),
        ('{"tokens": ["alfa", "kilo"], "tags": ["O"]}', "2 words have 1 tags"),
    ],
)
def test_tags_that_do_not_fit_get_no_score(keys, text, message):
    Path("test.txt").write_text(text)
    with pytest.raises(EvalkitError, match=message):
        predict(*changed(keys, "data=test.txt"))


def test_a_users_formula_over_several_counts_is_gated_like_the_built_in_one(keys, cli, no_workers):
    Path("mine.py").write_text(
        "def f1(wanted, given):\n"
        "    return {'hits': len({*wanted} & {*given}), 'said': len(given), 'true': len(wanted)}\n"
        "f1.higher_is_better, f1.formula = True, '2 * hits / (said + true)'\n"
    )
    own = [*changed(keys, "budget=30pp"), "variant=int4+drop_layers", "early_stop=false"]
    ours, theirs = run_here(*own, "variant.drop_layers.layers=[0]", "metric=entity_f1,mine.py:f1")
    assert theirs.loss == pytest.approx(ours.loss) and theirs.loss_high >= ours.loss_high
    cli("approve", *changed(keys, "budget=30pp"), "metric=mine.py:f1", "variant=int8", "out=gate")
    cli("verify", "gate/approval.json")


@pytest.mark.parametrize(
    "formula", ["open('x')", "a.b", "a if b else c", "", "a" * 501, "-" * 400 + "a"]
)
def test_a_stored_formula_is_never_run_as_code(formula):
    with pytest.raises(EvalkitError, match="is no arithmetic"):
        find_metric("mine.py:f", True, formula or " ")


def test_lists_as_numpy_writes_them_are_words_and_a_word_for_each_row_is_refused(keys):
    Path("a.csv").write_text("tokens,tags\n['alfa' 'bravo'],['B-PER' 'I-PER']\n")
    assert plan(*changed(keys, "data=a.csv"))[0].draw.samples == 1
    assert predict(*changed(keys, "data=a.csv"))[0]["row 1"]["counts"][2] == 1
    Path("b.csv").write_text("words,labels\n" + "".join(f"{w},O\n" for w in trained.FILLERS))
    with pytest.raises(EvalkitError, match="each row has one word"):
        predict(*changed(keys, "data=b.csv"))


@pytest.mark.parametrize("metric", ["top5", "entity_f1", "spearman", "ndcg@3"])
def test_compare_refuses_the_metrics_that_do_not_read_texts(cli, metric):
    write_rows("a.jsonl", [{"id": 1, "reference": "1", "prediction": "117"}])
    assert "evalkit run" in cli("compare", "a.jsonl", "a.jsonl", "--metric", metric, code=2).err
