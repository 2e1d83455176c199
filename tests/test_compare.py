import json
from pathlib import Path

import pytest
from support import SENTENCES, write_rows


def transcripts(name, ruined=0, order=1):
    rows = [
        {
            "id": n,
            "reference": text,
            "prediction": "noise" if n < ruined else text.upper(),
            "group": n % 20,
        }
        for n, text in enumerate(SENTENCES[:200])
    ]
    return write_rows(name, rows[::order])


def harness_log(name, wrong):
    rows = [
        {
            "doc_id": n,
            "doc": {"q": n},
            "target": 0,
            "filtered_resps": [0, 0],
            "acc": float(n >= wrong),
        }
        for n in range(500)
    ]
    return write_rows(name, rows)


@pytest.mark.parametrize(
    ("ruined", "budget", "code"), [(0, "3pp", 0), (40, "3pp", 3), (0, "1pp", 4)]
)
def test_rows_pair_by_id_and_the_exit_code_is_the_verdict(cli, ruined, budget, code):
    files = transcripts("a.jsonl"), transcripts("b.jsonl", ruined, order=-1)
    result = json.loads(
        cli("compare", *files, "--metric=wer", "--budget", budget, "--format=json", code=code).out
    )
    assert (result["samples"], result["baseline"]) == (200, 0)
    assert result["loss"] == pytest.approx(ruined / 2, rel=0.2)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,a,a\n", "the variant lacks 1 of the other's ids, such as 2"),
        ("1,a,a\n2,other,b\n", "different references for 2"),
        ("1,a,a\n2,b,b\n2,b,c\n", "b.csv:4: the id 2 is there twice"),
    ],
)
def test_mismatched_sets_are_refused(cli, rows, message):
    Path("a.csv").write_text("id,reference,prediction\n1,a,a\n2,b,b\n")
    Path("b.csv").write_text(f"id,reference,prediction\n{rows}")
    assert message in cli("compare", "a.csv", "b.csv", "--metric=wer", code=1).err


def test_a_spreadsheets_ids_pair_with_plain_ones(cli):
    Path("a.csv").write_text("id,reference,prediction\n1,a,a\n2,b,b\n")
    Path("b.csv").write_text("id;reference;prediction\n2.0;b;b\n1.0;a;x\n")
    assert (
        "+50.00pp" in cli("compare", "a.csv", "b.csv", "--metric=wer", "--rule=exact", code=3).out
    )


def test_two_harness_logs_need_no_metric(cli):
    output = cli("compare", harness_log("a.jsonl", 100), harness_log("b.jsonl", 150), code=3).out
    assert "accuracy 80.00 -> 70.00" in output


def test_a_harness_log_at_chance_is_not_approved(cli):
    path = harness_log("a.jsonl", 250)
    assert "baseline itself fails" in cli("compare", path, path, code=4).out


def test_a_classifier_that_only_guesses_is_not_approved(cli):
    path = write_rows(
        "a.jsonl",
        [{"id": n, "reference": int(n % 10 > 0), "prediction": "1.0"} for n in range(900)],
    )
    assert "baseline itself fails" in cli("compare", path, path, "--metric=accuracy", code=4).out


def test_word_f1_does_not_take_opposite_classes_for_the_same(cli):
    for name, sign in (("a.jsonl", 1), ("b.jsonl", -1)):
        labels = enumerate([1, -1] * 200)
        write_rows(name, [{"id": n, "reference": y, "prediction": sign * y} for n, y in labels])
    said = cli("compare", "a.jsonl", "b.jsonl", "--metric=f1", code=3).out
    assert "100 -> 0.00" in said and "macro_f1" in said
    answers = [*enumerate(["garden", "the garden", "office"] * 200)]
    for name in ("a.jsonl", "b.jsonl"):
        write_rows(name, [{"id": n, "reference": y, "prediction": y} for n, y in answers])
    assert "macro_f1" not in cli("compare", "a.jsonl", "b.jsonl", "--metric=f1").out
