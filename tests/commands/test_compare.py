import json
from pathlib import Path

import numpy as np
import pytest
from support import SENTENCES, write_rows

import evalkit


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
    result = compare(cli, *files, "--metric=wer", "--stop-loops", "--budget", budget, code=code)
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
        [{"id": n, "reference": int(n % 10 > 0), "prediction": f"{n > 0:.1f}"} for n in range(900)],
    )
    assert "beats guessing (90.0)" in cli("compare", path, path, "--metric=accuracy", code=4).out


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


def table(name, change=lambda n, row: {}, size=400):
    texts = [f"{SENTENCES[n % 200]} {n}" for n in range(size)]
    rows = [{"id": n, "reference": text, "prediction": text} for n, text in enumerate(texts)]
    return write_rows(name, [row | change(n, row) for n, row in enumerate(rows)])


def log(name, filters, **fields):
    """`filters` gives how many of 100 documents each gets right. A number names none."""
    rows = [
        {"doc_id": n, "doc": {"q": n}, "target": "7", "filtered_resps": ["7"]}
        | ({"filter": own} if isinstance(own, str) else {})
        | {
            fields.get("score", "exact_match"): n < right,
            "prompt_hash": f"{n}{fields.get('shots')}",
        }
        for own, right in filters.items()
        for n in range(100)
    ]
    return write_rows(name, rows)


def compare(cli, *words, code=0):
    return json.loads(cli("compare", *words, "--format=json", code=code).out)


def test_gaps_in_the_baseline_cannot_pay_for_the_variants_loss(cli):
    before = table("a.jsonl", lambda n, row: {"prediction": ""} if n < 100 else {})
    after = table("b.jsonl", lambda n, row: {"prediction": "noise"} if n >= 340 else {})
    found = compare(cli, before, after, "--metric=wer", code=3)
    assert "no prediction for 100 rows" in found["notes"][-1]


def test_blank_references_are_bad_rows_which_can_be_skipped(cli):
    files = [
        table(n, lambda n, row: {"reference": " "} if n > 9 else {}) for n in ("a.jsonl", "b.jsonl")
    ]
    words = [*files, "--metric=exact_match"]
    assert "reference is empty" in cli("compare", *words, code=1).err
    assert compare(cli, *words, "--skip-bad-rows", code=4)["samples"] == 10


def test_a_row_that_is_bad_in_the_variant_alone_is_never_skipped(cli):
    after = table("b.jsonl", lambda n, row: {"prediction": None} if n < 50 else {})
    words = [table("a.jsonl"), after, "--metric=wer", "--skip-bad-rows"]
    assert "the variant lacks 50" in cli("compare", *words, code=1).err


def test_groups_are_found_under_the_names_that_run_knows(cli):
    def bound(column, *flags):
        before = table("a.jsonl", lambda n, row: {column: n // 20})
        after = table(
            "b.jsonl", lambda n, row: {column: n // 20} | ({"prediction": "x"} if n < 20 else {})
        )
        return compare(cli, before, after, "--metric=wer", "--budget=50pp", *flags)["loss_high"]

    assert bound("client_id") == bound("who", "--group-column=who") > bound("who") + 3


def test_one_file_may_hold_both_sides_but_must_say_which_is_which(cli):
    path = table("a.jsonl", lambda n, row: {"prediction_int8": "some noise"})
    assert "two columns of predictions" in cli("compare", path, path, "--metric=wer", code=2).err
    words = [path, path, "--metric=wer"]
    assert "same file" in compare(cli, *words, "--prediction-column=prediction", code=4)["reason"]
    assert (
        compare(cli, *words, "--prediction-column=prediction,prediction_int8", code=3)["value"] > 90
    )


def test_a_baseline_with_one_answer_approves_nothing(cli):
    def constant(n, row):
        return {"reference": f"it is {n}", "prediction": "it is"}

    words = [table("a.jsonl", constant), table("b.jsonl", constant), "--metric=f1"]
    assert "same answer" in compare(cli, *words, code=4)["reason"]


def test_every_filter_is_judged_unless_one_is_named(cli):
    before = log("a.jsonl", {"strict": 30, "flexible": 90})
    words = [before, log("b.jsonl", {"strict": 30, "flexible": 40}), "--rule=exact"]
    found = compare(cli, *words, code=3)
    assert (found["filter"], found["baseline"], found["value"]) == ("flexible", 90, 40)
    assert compare(cli, *words, "--filter=strict")["value"] == 30
    words[1] = log("b.jsonl", {"strict": 30})
    assert "only one log has the filter flexible" in compare(cli, *words, code=4)["reason"]


def test_an_older_log_has_a_block_for_each_filter(cli):
    found = compare(cli, log("a.jsonl", {1: 30, 2: 90}), log("b.jsonl", {1: 30, 2: 40}), code=3)
    assert (found["filter"], found["value"]) == ("block 2", 40)


def test_any_metric_of_a_log_can_be_judged_once_its_direction_is_known(cli):
    def logs(score):
        files = log("a.jsonl", {"none": 80}, score=score), log("b.jsonl", {"none": 50}, score=score)
        return [*files, f"--metric={score}"]

    assert compare(cli, *logs("prompt_level_strict_acc"), code=3)["loss"] == pytest.approx(30)
    assert "--better" in cli("compare", *logs("toxic"), code=2).err
    assert compare(cli, *logs("toxic"), "--better=lower")["loss"] == pytest.approx(-30)


def test_logs_of_other_prompts_are_refused(cli):
    files = log("a.jsonl", {"none": 80}), log("b.jsonl", {"none": 80}, shots=5)
    assert "different prompts" in cli("compare", *files, code=1).err


def test_an_accent_is_the_same_in_either_spelling(cli):
    for name, word in (("a.jsonl", "caf\u00e9"), ("b.jsonl", "cafe\u0301")):
        table(
            name,
            lambda n, row, word=word: dict.fromkeys(["reference", "prediction"], f"{word} {n}"),
        )
    assert compare(cli, "a.jsonl", "b.jsonl", "--metric=exact_match")["value"] == 100


def test_the_references_cannot_stand_in_for_the_variants_predictions(cli):
    before = table("a.jsonl", lambda n, row: {"prediction": "noise"} if n < 80 else {})
    found = compare(cli, before, table("b.jsonl"), "--metric=wer", code=4)
    assert "references themselves" in found["reason"]


def test_a_column_of_latencies_does_not_hide_copies(cli):
    rows = [
        {"id": n, "input": SENTENCES[n % 20], "label": n % 2, "prediction": n % 2, "latency_ms": n}
        for n in range(600)
    ]
    files = write_rows("a.jsonl", rows), write_rows("b.jsonl", rows)
    assert "repeat" in cli("compare", *files, "--metric=accuracy", "--budget=2pp", code=4).out


def test_drift_is_not_for_two_tables(cli):
    files = transcripts("a.jsonl"), transcripts("b.jsonl")
    assert "evalkit run" in cli("compare", *files, "--metric=flips", code=2).err


@pytest.mark.parametrize("metric", ["wer", "cer", "bleu", "chrf"])
def test_a_loop_is_allowed_for_unless_the_runtime_has_a_guard(cli, metric):
    words = [table("a.jsonl"), table("b.jsonl"), f"--metric={metric}", "--budget=5pp"]
    unguarded = compare(cli, *words, code=4)
    assert "--stop-loops" in unguarded["notes"][0]
    guarded = compare(cli, *words, "--stop-loops")
    capped = compare(cli, *words, "--max-new-tokens=40")
    assert guarded["loss_high"] <= capped["loss_high"] < 5 < unguarded["loss_high"]
    assert "1 or more" in cli("compare", *words, "--max-new-tokens=0", code=2).err


def test_a_loop_in_chinese_is_shorter_and_the_reason_names_the_way_out(cli):
    texts = ["".join(chr(0x4E00 + n + k) for k in range(16)) for n in range(400)]
    rows = [{"id": n, "reference": text, "prediction": text} for n, text in enumerate(texts)]
    words = [write_rows("a.jsonl", rows), write_rows("b.jsonl", rows), "--metric=cer"]
    result = compare(cli, *words, "--budget=1pp", code=4)
    assert "42 times" in result["notes"][0] and "add --stop-loops" in result["reason"]
    compare(cli, *words, "--budget=1pp", "--stop-loops")


@pytest.mark.parametrize("clips", [400, 1600])
def test_a_rare_loop_that_the_clips_may_have_missed_is_not_approved(clips):
    """One clip in 500 gains 440 words, which is a true loss of 4.4pp."""
    rng, approved = np.random.default_rng(0), {True: 0, False: 0}
    for _ in range(60):
        before = np.c_[rng.binomial(20, 0.07, clips), np.full(clips, 20)]
        after = before + np.outer(rng.random(clips) < 1 / 500, [440, 0])
        for guard in approved:
            approved[guard] += evalkit.judge(before, after, stop_loops=guard).verdict == "APPROVED"
    assert approved[False] == 0 and approved[True] >= (20 if clips == 400 else 1)
