"""An approval needs a test that a useless model would fail, on the whole input."""

import json
import shutil
from pathlib import Path

import pytest
from support import DEMO, SENTENCES, WHISPER, plan, predict, reviews, run_here, write_rows

from evalkit import EvalkitError

QUICK = ["timing.enabled=false", "min_speedup=0", "variant=int8"]
METRICS = """\
def right(reference, prediction):
    return reference == prediction
right.higher_is_better = True
def misses(reference, prediction):
    return reference != prediction
misses.higher_is_better = False
"""


@pytest.mark.parametrize(
    "keys", [[], ["reference=baseline"], ["metric=m.py:right"], ["metric=m.py:misses"]], ids=str
)
def test_nothing_is_approved_if_always_giving_one_answer_would_be(sentiment, keys):
    Path("m.py").write_text(METRICS)
    rows = [row for n, row in enumerate(reviews()) if row["label"] == "negative" or n < 5]
    write_rows("skewed.jsonl", rows)  # 5 of 53 are positive
    keys = [*sentiment, *QUICK, *keys, "data=skewed.jsonl"]
    (wide,), (tight,) = (run_here(*keys, f"budget={budget}pp") for budget in (10, 9))
    assert wide.verdict == "INCONCLUSIVE" and "ignores its input" in wide.reason
    assert tight.verdict == "APPROVED"


def test_a_perplexity_that_word_counts_alone_reach_is_not_approved(small_model):
    (row,) = run_here(*small_model, *QUICK, "budget=50%")
    wide = f"budget={100 * 300 / row.baseline:.0f}%"  # a perplexity of 300, of 400 tokens
    assert row.verdict == "APPROVED"
    assert "ignores its input (perplexity" in run_here(*small_model, *QUICK, wide)[0].reason


def compare(cli, rows, metric, *flags, code):
    for name in ("a.jsonl", "b.jsonl"):
        write_rows(
            name, [{"id": n, "reference": r, "prediction": p} for n, (r, p) in enumerate(rows)]
        )
    words = ["compare", "a.jsonl", "b.jsonl", "--metric", metric, "--format=json", *flags]
    words.append("--stop-loops")
    return json.loads(cli(*words, code=code).out)["reason"]


def test_compare_knows_what_one_answer_scores_on_text_too(cli):
    rows = [("nothing found" if n % 200 else f"a mass of {n} mm",) * 2 for n in range(2000)]
    assert "ignores its input" in compare(cli, rows, "exact_match", code=4)
    compare(cli, rows, "exact_match", "--budget=0.4pp", code=0)


def test_wer_judges_chinese_only_where_it_is_split_into_words(cli):
    texts = [[chr(0x4E00 + (7 * n + k) % 900) + "好" for k in range(8)] for n in range(400)]
    assert "--metric cer" in compare(cli, [("".join(t),) * 2 for t in texts], "wer", code=4)
    compare(cli, [("".join(t),) * 2 for t in texts], "cer", "--stop-loops", code=0)
    compare(cli, [(" ".join(t),) * 2 for t in texts], "wer", "--stop-loops", code=0)


@pytest.mark.parametrize(
    "extra",
    [
        {"context": "what came before it"},
        {"context": "Paris"},
        {"contexts": ["what came before it", "and more"]},
        {"docs": [{"title": "A", "body": "what came before it"}]},
        {"meta": {"passage": "what came before it"}},
        {"answer": "what the student wrote"},
    ],
    ids=str,
)
def test_an_unread_column_stops_the_run_until_it_is_set_aside(sentiment, extra):
    write_rows("rows.jsonl", [row | extra for row in reviews()])
    with pytest.raises(EvalkitError, match="not the column") as refusal:
        plan(*sentiment, "data=rows.jsonl")
    assert plan(*sentiment, "data=rows.jsonl", str(refusal.value).rpartition(" ")[2])


def test_a_list_can_be_joined_to_the_input(sentiment):
    write_rows("rows.jsonl", [row | {"contexts": ["one two", "three"]} for row in reviews()])
    (row,) = run_here(
        *sentiment, *QUICK, "data=rows.jsonl", "columns.text=contexts+text", "limit=2"
    )
    shown = row.details["worst_samples"] + row.details["examples"]
    assert shown[0]["input"].startswith("one two\n\nthree\n\nThe")


def test_ordinary_extra_columns_need_no_key(sentiment):
    facts = {"source": "The New York Times", "date": "Monday the 3rd of March 2025"}
    facts |= {"review_id": "a b c", "url": "https://localhost/a b", "stars": 4, "tags": ["film"]}
    write_rows("rows.jsonl", [row | facts for row in reviews()])
    assert plan(*sentiment, "data=rows.jsonl")[0].draw.samples == 96


def test_a_record_shows_disagreement_and_keeps_its_notes(cli, sentiment, no_workers):
    write_rows("rows.jsonl", [*reviews(), {"text": ""}, reviews()[0]])
    keys = ["data=rows.jsonl", "reference=baseline", "skip_bad_rows=true", "out=gate"]
    cli("approve", *sentiment, *QUICK, *keys)
    for said in (cli("verify", "gate").out, Path("gate/summary.md").read_text()):
        assert "disagreement +0.00pp" in said and "100 -" not in said
        assert "1 bad rows were left out" in said and "1 of 97 samples repeat" in said


@pytest.fixture
def two_languages(real_data):
    Path("clips").mkdir()
    german = sorted((real_data / "common-voice" / "de" / "clips").iterdir())[:2]
    return [shutil.copy(clip, "clips") for clip in (*german, DEMO / "000.opus")]


@pytest.mark.long
def test_whisper_hears_each_clips_language_if_none_is_given(two_languages):
    keys = [f"model={WHISPER}", "reference=baseline"]
    heard, task = predict(*keys, "data=clips")
    assert task.describe()["language"] == "de,en"
    rows = [
        {"id": Path(clip).name, "audio": clip, "language": code}
        for clip, code in zip(two_languages, ("de-DE", "German", "en"), strict=True)
    ]
    assert predict(*keys, f"data={write_rows('m.jsonl', rows)}")[0] == heard
    assert predict(*keys, "data=clips", "language=en")[0] != heard
    with pytest.raises(EvalkitError, match="language=en contradicts"):
        predict(*keys, "data=m.jsonl", "language=en")


def test_a_users_metric_that_credits_any_answer_approves_nothing(small_model):
    Path("m.py").write_text(
        "def alike(reference, prediction):\n"
        "    return 0.8 + 0.1 * (reference[0] == prediction or reference == prediction)\n"
        "alike.higher_is_better = True\n"
    )
    write_rows("q.jsonl", [{"input": text[:30]} for text in SENTENCES[:4]])
    keys = ["task=generate", small_model[1], "data=q.jsonl", "reference=baseline", "rule=exact"]
    keys += ["metric=m.py:alike", "max_new_tokens=12", "stop=null", *QUICK, "variant=none"]
    wide, tight = run_here(*keys, "budget=15pp,2pp")
    assert (wide.verdict, tight.verdict) == ("INCONCLUSIVE", "APPROVED")
