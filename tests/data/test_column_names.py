"""Columns by number and by path, and tables that have no header."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from support import read_samples, write_files, write_rows

from evalkit import EvalkitError

PAIRS = [
    ("A cat sits here.", "A cat is sitting.", 4.5),
    ('"Go", he said, 12" high.', "No, go.", 1.0),
]


def reviews(data, *keys):
    return [(s.input["text"], s.reference) for s in read_samples("classify", data, *keys)]


@pytest.mark.parametrize(
    "path",
    ["reply.Body.choices[1].message.content", "reply.body.choices[-1].message.content", "reply.body.choices.1.message.content", "1.body.choices[1].message.content"],
)  # fmt: skip
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.tsv"])
def test_a_path_reaches_any_depth_in_any_table(name, path):
    choices = [{"message": {"content": text}} for text in ("not this one at all", "fine film")]
    row = {"reply": {"body": {"choices": choices}}, "label": "good"}
    write_rows("a.jsonl", [row])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "a.parquet")
    write_files({"a.tsv": f"reply\tlabel\n{json.dumps(row['reply'])}\tgood\n"})
    assert reviews(name, f"columns.text={path}") == [("fine film", "good")]


def test_a_row_that_lacks_the_path_is_bad():
    write_rows("a.jsonl", [{"turns": ["a", "b"], "label": 1}, {"turns": ["a"], "label": 1}])
    with pytest.raises(EvalkitError, match=r"a.jsonl:2: no turns\[1\]"):
        reviews("a.jsonl", "columns.text=turns[1]")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "7,1,fine film\n8,0,dull film\n"),
        ("a.csv", "n,stars,opinion\n7,1,fine film\n8,0,dull film\n"),
        ("a.csv", "id,,\n7,1,fine film\n8,0,dull film\n"),
        ("a.txt", "7\t1\tfine film\n8\t0\tdull film\n"),
        ("a.jsonl", '[7, 1, "fine film"]\n[8, 0, "dull film"]\n'),
        ("a.jsonl", '{"n": 7, "s": 1, "o": "fine film"}\n{"o": "dull film", "s": 0, "n": 8}\n'),
    ],
)
def test_columns_count_from_one_with_or_without_a_header(name, text):
    write_files({name: text})
    found = reviews(name, "columns.text=3", "columns.reference=2")
    assert found == [("fine film", "1"), ("dull film", "0")]


def test_the_numbers_that_pandas_gives_its_columns_are_their_names():
    write_files({"a.csv": ",0,1\n0,fine film,good\n1,dull film,bad\n"})
    found = reviews("a.csv", "columns.text=0", "columns.reference=1")
    assert found == [("fine film", "good"), ("dull film", "bad")]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("7,fine film,1\n8,dull film,0\n", ["text=0", "reference=2"], "count from 1"),
        ("7,fine film,1\n8,dull film,0\n", ["text=1", "reference=2"], "only numbers.*count from 1"),
        ("7,fine film,1\n8,dull film,0\n", [], "2 is 'fine film'.*columns.text=N columns.reference=N"),
        ("hello,hallo\ncat,Katze\n", ["text=1", "reference=2"], "may be a header or a row"),
    ],
)  # fmt: skip
def test_what_is_ambiguous_is_refused_with_its_key(text, keys, message):
    write_files({"a.csv": text})
    with pytest.raises(EvalkitError, match=message):
        reviews("a.csv", *(f"columns.{key}" for key in keys))


def test_rising_numbers_are_ids_and_never_a_label():
    write_files({"a.csv": "1,fine film,1,\n2,dull film,0,\n3,good film,1,\n"})
    assert reviews("a.csv") == [("fine film", "1"), ("dull film", "0"), ("good film", "1")]
    write_files({"a.csv": "1,fine film\n2,dull film\n3,good film\n"})
    with pytest.raises(EvalkitError, match="has no header"):
        reviews("a.csv")


def test_a_cell_that_reads_like_a_name_hides_no_rows_above_it():
    write_files(
        {"a.csv": "who pays the rent?,money\nwhere is my car?,review\nwhy so late?,money\n"}
    )
    assert [label for _, label in reviews("a.csv")] == ["money", "review", "money"]


@pytest.mark.parametrize("header", ["", "genre\tyear\tscore\tsentence1\tsentence2\n"])
def test_tabs_in_a_csv_with_further_columns_on_some_rows(header):
    rows = [
        f"news\t2015\t{score}\t{first}\t{second}{more}\n"
        for more in ("", "\tsite-a\tsite-b")
        for first, second, score in PAIRS
    ]
    write_files({"a.csv": header + "".join(rows)})
    samples = read_samples("similarity", "a.csv")
    assert [(*sample.input.values(), sample.reference) for sample in samples] == PAIRS * 2


def test_a_stray_tab_is_no_further_column():
    write_files({"a.tsv": "label\ttext\n1\tfine\tfilm\n0\tdull\tfilm\n1\tgood\n"})
    with pytest.raises(EvalkitError, match="2 bad rows"):
        reviews("a.tsv")


def test_two_texts_that_may_not_change_places_are_not_guessed():
    write_files({"a.tsv": "Good morning.\tGuten Morgen.\nGood night.\tGute Nacht.\n"})
    with pytest.raises(EvalkitError, match=r"columns\.input=N columns\.reference=N"):
        read_samples("generate", "a.tsv")
    assert read_samples("generate", "a.tsv", "columns.input=2")[0].reference == ["Good morning."]


def test_choices_may_be_several_numbered_columns():
    write_files({"a.csv": "What is two and two?,three,four,five,B\n"})
    keys = "columns.question=1", "columns.choices=2+3+4", "columns.reference=5"
    (sample,) = read_samples("choice", "a.csv", *keys)
    assert (sample.input["choices"], sample.reference) == (["three", "four", "five"], 1)


@pytest.mark.parametrize("has_references", [True, False])
def test_batch_results_are_compared_as_they_come(cli, has_references):
    wanted = ["Rome", "six", "Mars", "tin"]
    for name, answers in (("a", wanted), ("b", ["Rome", "six", "Mars", "lead"])):
        rows = [
            {"id": f"{name}{n}", "custom_id": f"q{n}", "error": None}
            | {"response": {"body": {"choices": [{"message": {"content": answer}}]}}}
            | ({"reference": wanted[n]} if has_references else {})
            for n, answer in enumerate(answers)
        ]
        write_rows(f"{name}.jsonl", rows)
    write_files({"gold.csv": "id,answer\n" + "".join(f"q{n},{wanted[n]}\n" for n in (3, 1, 0, 2))})
    flags = ["--metric=exact_match", "--rule=exact", "--format=json"]
    flags += [] if has_references else ["--references=gold.csv"]
    result = json.loads(cli("compare", "a.jsonl", "b.jsonl", *flags, code=3).out)
    assert (result["baseline"], result["value"]) == (100, 75)
