"""Corpora in their own layouts: CoNLL, retrieval sets, lists of images, and timed transcripts."""

import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from support import changed, predict, read_samples, write_files, write_rows

import evalkit
from evalkit import EvalkitError
from evalkit.data.images import read_image
from evalkit.data.retrieval import read_corpus
from evalkit.data.transcripts import drop_times
from evalkit.gate.metrics import find_metric
from evalkit.job import Data
from evalkit.scoring.counters import find_counter
from evalkit.scoring.normalizers import normalize_answer, normalize_general

CLIP = min(Path(evalkit.__file__).with_name("data").glob("demo/*.opus")).read_bytes()
TAGGED = [[("Ida", "B-PER"), ("won", "O"), ("2", "O")], [("in", "O"), ("Bern", "B-LOC")]]
SAID = "We left at 10:30 & came back."


def write_conll(line):
    blocks = (
        "".join(line.format(s=s, n=n, m=n + 1, word=w, tag=t) + "\n" for n, (w, t) in enumerate(rows))
        for s, rows in enumerate(TAGGED)
    )  # fmt: skip
    write_files({"a.txt": "\n".join(f"# sent_id = 4\n{block}" for block in blocks)})


def tagged(*keys):
    samples = read_samples("tagging", "a.txt", *keys)
    return [list(zip(s.input["words"], s.reference, strict=True)) for s in samples]


@pytest.mark.parametrize(
    "line",
    ["{n}\t{word}\t{tag}", "{m} {word} NN B-NP {tag}", "doc{s} {m} {word} {tag}", "{tag}\t{word}", '"{m}"\t"{word}"\t"{tag}"', "{m}\t{word}\t{tag}\t-\tlabeller"],
)  # fmt: skip
def test_conlls_words_and_tags_are_found_in_any_column(line):
    write_conll(line)
    assert tagged() == TAGGED


def test_two_columns_of_entities_need_a_choice():
    write_conll("{m}\t{word}\t{tag}\tO")
    with pytest.raises(EvalkitError, match=r"columns\.reference=3 or 4"):
        tagged()
    assert tagged("columns.reference=3") == TAGGED


def test_a_sentence_without_an_end_is_refused():
    write_files({"a.txt": "word O\n" * 100_000})
    with pytest.raises(EvalkitError, match=r"a.txt:1: .* limit of 20,000 words"):
        tagged()


def test_a_retrieval_set_with_no_headers_pairs_its_queries_with_its_judgements():
    write_files(
        {
            "set/collection.tsv": '0\tOwls, mice, voles, and more.\n1\t"Salt" melts ice.\n',
            "set/queries.dev.small.tsv": "7\twhat melts ice\n8\twhat do owls eat\n",
            "set/queries.train.tsv": "9\twho knows\n",
            "set/qrels.dev.small.tsv": "7\t0\t1\t1\n8\t0\t0\t1\n",
        }
    )
    found = [(s.id, s.input["query"], s.reference) for s in read_samples("retrieval", "set")]
    assert found == [("7", "what melts ice", {"1": 1}), ("8", "what do owls eat", {"0": 1})]
    data = Data("set", {}, None, 0, False, answer="documents")
    assert read_corpus(Path("set/collection.tsv"), data, "")["1"] == '"Salt" melts ice.'


def test_a_corpus_column_of_prose_is_read_or_set_aside_but_never_dropped():
    row = {"_id": "d", "title": "Owls", "text": "", "abstract": "They hunt mice at night."}
    write_files({"set/queries.csv": "id,text\nq,owls\n", "set/qrels.txt": "q 0 d 1\n"})
    path = write_rows("set/corpus.jsonl", [row | {"metadata": {"authors": "Someone and two more"}}])
    with pytest.raises(EvalkitError, match=r"columns\.document=title\+text\+abstract"):
        read_samples("retrieval", "set")
    (aside,) = read_samples("retrieval", "set", "ignore_columns=abstract")
    (joined,) = read_samples("retrieval", "set", "columns.document=title+abstract")
    assert aside.digest != joined.digest
    data = Data("set", {"document": ["title+abstract"]}, None, 0, False, answer="documents")
    assert read_corpus(path, data, "") == {"d": "Owls\n\nThey hunt mice at night."}


def test_a_query_does_not_find_itself(trained_keys):
    texts = {
        "a": "great film",
        "b": "awful plot",
        "1": "dull music",
        "2": "fine cast",
        "x": "story",
    }
    queries = {"a": "great film", "b": "awful plot", "1": "dull music", "2": "lovely scene"}
    write_files({"set/qrels.txt": "a 0 x 1\nb 0 b 1\n1 0 x 1\n2 0 x 1\n"})
    for name, rows in (("corpus", texts), ("queries", queries)):
        write_rows(f"set/{name}.jsonl", [{"_id": key, "text": text} for key, text in rows.items()])
    keys = changed(trained_keys("retrieval"), "data=set", "metric=recall@4")
    found = {name: prediction["value"] for name, prediction in predict(*keys)[0].items()}
    assert {*found["a"]} == texts.keys() - {"a"} and {*found["1"]} == texts.keys() - {"1"}
    assert "b" in found["b"]  # it is judged relevant
    assert "2" in found["2"]  # the two share a number by chance


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_give_the_same_pixels_as_eight(suffix):
    pixels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    PIL.Image.fromarray(pixels * 257).save(f"a.{suffix}")
    assert (np.asarray(read_image(f"a.{suffix}"))[..., 1] == pixels).all()


@pytest.mark.parametrize("pixels", [np.full((8, 8), 900, np.uint16), np.ones((8, 8), np.float32)])
def test_an_image_whose_white_is_unknown_is_a_bad_row(pixels):
    Path("set/cat").mkdir(parents=True)
    PIL.Image.fromarray(pixels).save("set/cat/a.tif")
    with pytest.raises(EvalkitError, match="has a depth of"):
        read_samples("image", "set")


@pytest.mark.parametrize(
    ("name", "text", "data"),
    [
        ("val_map.txt", "val/a 1.JPEG 5\nval/b.JPEG 9\n", "set"),
        ("val.txt", "a 1.JPEG 5\r\nb.JPEG\t9\r\n", "set/val.txt"),
        ("labels.csv", "val/a 1.JPEG,5\nval/b.JPEG,9\n", "set"),
    ],
)
def test_a_flat_folder_of_images_takes_its_labels_from_a_list(name, text, data):
    write_files({f"set/{name}": text, "set/README.txt": "Images of things.", "set/val/.keep": ""})
    for stem in ("a 1", "b"):
        PIL.Image.new("RGB", (8, 8)).save(f"set/val/{stem}.JPEG")
    found = [(s.id, s.reference) for s in read_samples("image", data)]
    assert found == [("val/a 1.JPEG", "5"), ("val/b.JPEG", "9")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.TXT", f"0 46797 {SAID}\n"),
        ("a.lab", "0 2300000 We left at 10:30\n2300000 4100000 & came back.\n"),
        ("a.txt", "0.25\t1.5\tWe left at 10:30 & came back.\n"),
        ("a.txt", "[00:00.000 --> 00:02.000]  We left at 10:30\n[00:02.000 --> 00:03.500] & came back."),
        ("a.txt", "[0.00s -> 2.00s] We left at 10:30 [00:00:02] & came back."),
        ("a.txt", "0:00\nWe left at 10:30\n0:02\n& came back.\n"),
        ("a.en.srt", "1\r\n00:00:00,000 --> 00:00:02,000\r\n{\\an8}<i>We left</i>\r\nat 10:30\r\n\r\n2\r\n00:00:02,000 --> 00:00:03,000\r\n& came back.\r\n"),
        ("a.txt", f"1\n00:00:00,000 --> 00:00:02,000\n{SAID}\n"),
        ("a.vtt", "\ufeffWEBVTT\n\nNOTE not said\n\nfirst\n00:00.000 --> 00:02.000 align:start\n<v Ann>We left at 10:30\n\n00:02.000 --> 00:03.000\n&amp; came back.\n"),
        ("a.vtt", "WEBVTT\n\n00:00.000 --> 00:02.000\n \nWe<00:00:00.500><c> left at 10:30</c>\n\n00:02.000 --> 00:03.000\nWe left at 10:30\n& came back.\n"),
    ],
)  # fmt: skip
def test_times_and_markup_are_no_words_of_a_transcript(name, text):
    write_files({"set/a.opus": CLIP, f"set/{name}": text})
    for data in ("set", "set/a.opus"):
        assert [sample.reference for sample in read_samples("asr", data)] == [SAID]


@pytest.mark.parametrize(
    "text",
    ["1914 1918 were the years", "0 5 was the score", "3 7 2 9", "10:30 is late", "1 tea\n2 cakes", "9:00 to 17:00", "we won 3 -> 4 times"],
)  # fmt: skip
def test_numbers_that_were_said_stay(text):
    assert drop_times(text) == text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.srt": "Just words."}, "is not SRT"),
        ({"a.srt": "1\n00:00:00,000 --> 00:00:02,000\nOne\n\n2\n00:0x --> 00:04\nTwo\n"}, "times cannot be read"),
        ({"a.en.vtt": "WEBVTT\n", "a.de.vtt": "WEBVTT\n"}, "a.de.vtt and a.en.vtt: keep one"),
    ],
)  # fmt: skip
def test_subtitles_that_would_lose_words_are_a_bad_row(files, message):
    write_files({"set/a.opus": CLIP} | {f"set/{name}": text for name, text in files.items()})
    with pytest.raises(EvalkitError, match=message):
        read_samples("asr", "set")


def test_a_manifests_paths_may_start_from_the_working_folder():
    row = {"audio_filepath": "audio/a.opus", "text": "hello"}
    write_files({"audio/a.opus": CLIP, "lists/test.json": json.dumps(row)})
    assert read_samples("asr", "lists/test.json")[0].input["audio"] == str(
        Path.cwd() / "audio/a.opus"
    )


@pytest.mark.parametrize("normalize", [normalize_general, normalize_answer])
@pytest.mark.parametrize(
    "texts", [("DIE STRASSE", "die Straße"), ("GROẞ", "gross"), ("οδοσ", "ΟΔΟΣ")]
)
def test_letter_case_is_never_an_error(normalize, texts):
    assert find_counter(find_metric("wer"), [], normalize, [])(*texts)[0] == 0


def test_conll_that_has_lost_its_words_is_not_read_as_numbers():
    write_files({"lost.tsv": "1\t\tB-PER\n2\t\tO\n\n1\t\tO\n2\t\tB-LOC\n"})
    with pytest.raises(EvalkitError, match="only positions and tags"):
        read_samples("tagging", "lost.tsv")
