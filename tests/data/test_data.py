import csv
import io
import json
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from support import DEMO, write_rows

from evalkit import EvalkitError
from evalkit.config.compose import compose_sweep
from evalkit.config.jobs import build_job
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.data.audio import read_audio
from evalkit.data.delimited import find_header, read_delimited
from evalkit.data.selection import select_samples
from evalkit.job import Data
from evalkit.planning.plan import compose_plan

ROWS = [("None", "NA"), ('Café "très" bon, non; si', "null"), ("plain", "1")]
CLIP = sorted(DEMO.glob("*.opus"))[0]
LIBRARY = ConfigLoader()


def select(data, task="classify", *keys):
    sweeps = parse_overrides([f"task={task}", f"data={data}", "model=unused", *keys])
    job = build_job(compose_sweep(LIBRARY, sweeps, None)[0], LIBRARY)
    return select_samples(job.data, job.cache_dir)


def read(*arguments):
    return sorted(select(*arguments).samples, key=lambda sample: sample.id)


def hear(sample):
    span = dict(sample.input)
    return read_audio(span.pop("audio"), 16000, **span)


def table(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return buffer.getvalue()


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(
            content.read_bytes() if isinstance(content, Path) else content.encode()
        )


CLEAN = [("text", "label"), *ROWS]
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
SAVED = {
    "bom.csv": table(CLEAN).encode("utf-8-sig"),
    "utf16.txt": table(CLEAN, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "windows.csv": table(CLEAN, delimiter=";", lineterminator="\r\n").encode(),
    "title.csv": (
        "Reviews, 2026\n\n" + table([(" Text", "LABEL "), ROWS[0], (), ("", ""), *ROWS[1:]])
    ).encode(),
    "unquoted.tsv": "".join(f"{a}\t{b}\n" for a, b in CLEAN).encode(),
    "array.json": json.dumps(OBJECTS, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}).encode(),
    "columns.json": json.dumps(
        {"text": [r[0] for r in ROWS], "label": [r[1] for r in ROWS]}
    ).encode(),
    "lines.json": "\r\n\r\n".join(map(json.dumps, OBJECTS)).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(name):
    Path(name).write_bytes(SAVED[name])
    assert [(s.input["text"], s.reference) for s in read(name)] == ROWS


@given(
    st.lists(st.tuples(*[st.text('ab",;\n é', min_size=1).map(lambda t: f"x{t}")] * 2), min_size=1),
    st.sampled_from(",;\t"),
)
def test_whatever_a_spreadsheet_writes_is_read_back(rows, delimiter):
    text, path, names = (
        table([("text", "label"), *rows], delimiter=delimiter),
        Path("a.csv"),
        {"text", "label"},
    )
    data = Data("a.csv", {"text": ["text"], "reference": ["label"]}, None, 0, False)
    records = read_delimited(path, text, find_header(path, text, names), data)
    assert [tuple(record.fields.values()) for record in records] == rows


def test_stray_quotes_in_a_tsv_swallow_no_rows():
    write({"a.tsv": 'text\tlabel\n"He said\t1\nnothing\t0\nat all"\t1\n'})
    assert [s.input["text"] for s in read("a.tsv")] == ['"He said', "nothing", 'at all"']


def test_all_bad_rows_are_listed_and_are_dropped_only_on_request():
    write({"a.csv": "text,label\ngood,1\none, two,1\nno label,\nfine,0\n"})
    with pytest.raises(
        EvalkitError, match=r"2 bad rows.*\n.*a.csv:3: 3 cells.*\n.*a.csv:4: label is empty"
    ):
        select("a.csv")
    kept = select("a.csv", "classify", "skip_bad_rows=true")
    assert (len(kept.samples), len(kept.skipped)) == (2, 2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", "words,label\nhi,1\n", "columns.text=NAME"),
        ("a.csv", "text,stars\nhi,1\n", "reference=baseline"),
        ("a.csv", "text,label,Label\nhi,1,0\n", "two columns are named label"),
        ("a.csv", 'text,label\nok,1\n"open,1\nnext,0\n', "a.csv:3: a quoted cell"),
        ("a.json", '[{"text": "a",\n"label" 1}]', "a.json:2: not valid JSON"),
        ("a.jsonl", '{"text": ' + "[" * 9999, "nested over the limit"),
        (
            "a.jsonl",
            json.dumps({"text": "a" * 10_000_001, "label": 1}),
            "over the limit of 10,000,000",
        ),
        ("a.parquet", "not parquet", "is damaged"),
        ("a.xlsx", "PK", "save it as CSV"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unusable_file_is_named_with_its_cause(name, content, message):
    write({name: content})
    with pytest.raises(EvalkitError, match=message):
        select(name)


def test_the_user_names_other_columns_nested_ones_too():
    write_rows("a.jsonl", [{"translation": {"en": "cat", "de": "Katze"}}])
    (sample,) = read(
        "a.jsonl", "generate", "columns.input=translation.en", "columns.reference=translation.de"
    )
    assert (sample.input, sample.reference) == ({"input": "cat"}, ["Katze"])


def test_limit_draws_at_random_by_the_seed():
    write_rows("a.jsonl", [{"text": "a", "label": n // 50, "id": n} for n in range(100)])
    draws = [
        [s.id for s in select("a.jsonl", "classify", "limit=20", f"seed={seed}").samples]
        for seed in (0, 0, 1)
    ]
    assert draws[0] == draws[1] != draws[2]
    assert min(map(int, draws[0])) < 50 <= max(map(int, draws[0]))


@pytest.mark.parametrize(
    "row",
    [
        {"goal": "q", "sol1": "x", "sol2": "y", "label": 1},
        {"question": "q", "A": "x", "B": "y", "answer": "B"},
        {"question": "q", "choices": "['x', 'y']", "answer": "y"},
        {"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
    ],
)
def test_choices_come_in_their_usual_forms(row):
    (sample,) = read(write_rows("a.jsonl", [row]), "choice")
    assert (sample.input["choices"], sample.reference) == (["x", "y"], 1)


def test_squads_own_file_is_read_with_articles_as_groups():
    question = {"id": "1", "question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}]}
    write(
        {
            "dev.json": json.dumps(
                {"data": [{"title": "T", "paragraphs": [{"context": "Ann.", "qas": [question]}]}]}
            )
        }
    )
    (sample,) = read("dev.json", "qa")
    assert (sample.reference, sample.group) == (["Ann"], "T")


LAYOUTS = {
    "librispeech": {"c/7/1/7-1-0.opus": CLIP, "c/7/1/7-1.trans.txt": "7-1-0 hello there\n"},
    "nemo": {"c/a/x.opus": CLIP, "c/manifest.json": '{"audio_filepath": "a\\\\x.opus", "text": "hello there", "speaker": 7}'},
    "kaldi": {"c/x.opus": CLIP, "c/wav.scp": "u x.opus\n", "c/text": "u hello there\n", "c/utt2spk": "u 7\n"},
    "common voice": {"c/clips/x.opus": CLIP, "c/test.tsv": "client_id\tpath\tsentence\n7\tx.opus\thello there\n", "c/train.tsv": "path\n"},
    "ljspeech": {"c/wavs/LJ1.wav": CLIP, "c/metadata.csv": "LJ1|hello 3|hello there\n"},
    "audiofolder": {"c/test/x.opus": CLIP, "c/test/metadata.csv": "file_name,transcription,speaker_id\nx.opus,hello there,7\n"},
    "transcripts beside": {"c/x.opus": CLIP, "c/x.txt": "hello there\n"},
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_speech_corpora_are_known_by_their_layout(layout):
    write(LAYOUTS[layout])
    (sample,) = read("c", "asr")
    assert (sample.reference, sample.length) == (
        "hello there",
        pytest.approx(soundfile.info(CLIP).duration),
    )
    assert sample.group == (None if layout in ("ljspeech", "transcripts beside") else "7")


def test_kaldi_segments_cut_clips_and_a_pipe_is_never_run():
    write(
        {
            "c/x.opus": CLIP,
            "c/wav.scp": "r x.opus\n",
            "c/segments": "u r 0.5 1.25\n",
            "c/text": "u hi\n",
        }
    )
    assert read("c", "asr")[0].length == 0.75
    write({"c/wav.scp": "r touch ran |\n"})
    with pytest.raises(EvalkitError, match=r"wav.scp:1: it is a shell command"):
        select("c", "asr")
    assert not Path("ran").exists()


def test_missing_corrupt_and_cut_off_audio_are_all_named():
    soundfile.write("whole.wav", np.zeros(16000), 16000)
    Path("cut.wav").write_bytes(Path("whole.wav").read_bytes()[:9000])
    Path("noise.flac").write_text("not audio")
    write_rows(
        "m.jsonl",
        [
            {"audio_filepath": n, "text": "a"}
            for n in ("gone.wav", "cut.wav", "noise.flac", "whole.wav")
        ],
    )
    with pytest.raises(
        EvalkitError, match=r"(?s)3 bad rows.*gone.wav does not exist.*cut off.*damaged"
    ):
        select("m.jsonl", "asr")


def test_stereo_at_any_rate_becomes_mono_at_the_models():
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    soundfile.write("a.wav", np.stack([tone, 0 * tone], axis=1), 44100)
    mono = read_audio("a.wav", 16000)
    assert mono.shape == (16000,)
    assert np.abs(np.fft.rfft(mono)).argmax() == 440
    assert mono.max() == pytest.approx(0.5, abs=0.02)


def test_unlabelled_folders_need_reference_baseline():
    write({"c/x.opus": CLIP})
    with pytest.raises(EvalkitError, match="reference=openai/whisper-small"):
        select("c", "asr")
    assert read("c", "asr", "reference=baseline")[0].reference is None


def test_saved_sets_and_parquet_keep_audio_bytes_and_class_names():
    import datasets

    features = datasets.Features({"audio": {"bytes": datasets.Value("binary"), "path": datasets.Value("string")},
        "text": datasets.Value("string"), "label": datasets.ClassLabel(names=["positive", "negative"])})  # fmt: skip
    row = {"audio": {"bytes": CLIP.read_bytes(), "path": "gone.opus"}, "text": "hello", "label": 0}
    saved = datasets.Dataset.from_list([row], features)
    saved.to_parquet("a.parquet")
    datasets.DatasetDict({"test": saved}).save_to_disk("one")
    datasets.DatasetDict({"test": saved, "train": saved}).save_to_disk("two")
    for source in ("a.parquet", "one", "two/test"):
        assert Path(read(source, "asr")[0].input["audio"]).read_bytes() == CLIP.read_bytes()
        assert read(source)[0].reference == "positive"
    with pytest.raises(EvalkitError, match=r"several sets \(test, train\)"):
        select("two")


def test_a_hub_layout_gives_one_config_and_reads_only_its_split(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    splits = [{"split": split, "path": f"en/{split}-*"} for split in ("train", "test")]
    card = json.dumps(
        {"configs": [{"config_name": name, "data_files": splits} for name in ("en", "de")]}
    )
    write(
        {
            "repo/README.md": f"---\n{card}\n---\n",
            "repo/en/train-0.parquet": "damaged, and never read",
        }
    )
    datasets.Dataset.from_list(OBJECTS).to_parquet("repo/en/test-0.parquet")
    assert [(s.input["text"], s.reference) for s in read(f"hf:{tmp_path}/repo/en:test")] == ROWS
    with pytest.raises(EvalkitError, match="has no split tset: did you mean test"):
        select(f"hf:{tmp_path}/repo/en:tset")


RAG = [
    ("Context", "Question", "Answer", "Asked at"),
    ("Emma is a baker.", "What is Emma?", "a fine old baker", "2026-01-01 12:00"),
]


def test_prose_that_the_model_never_sees_is_found_and_can_be_joined():
    write({"rag.csv": table([*RAG, ("", "Who is it?", "Emma", "")])})
    assert select("rag.csv", "generate").unused_columns == ["context"]
    assert select("rag.csv", "generate", "reference=baseline").unused_columns == ["context"]
    joined = "rag.csv", "generate", "columns.input=Context + question"
    assert select(*joined).unused_columns == []
    inputs = [sample.input["input"] for sample in read(*joined)]
    assert inputs == ["Emma is a baker.\n\nWhat is Emma?", "Who is it?"]
    with pytest.raises(EvalkitError, match="no column for the input"):
        select("rag.csv", "generate", "columns.input=passage+question")


def test_gathered_choices_and_a_column_with_a_plus_are_used():
    write({"a.csv": "a+b,sol1,sol2,label\nhow to do it,in this way,in that way,0\n"})
    chosen = select("a.csv", "choice", "columns.question=a+b")
    assert chosen.unused_columns == [] and chosen.samples[0].input["question"] == "how to do it"


def test_tags_dates_answers_and_parts_of_the_input_are_no_missing_input():
    row = {"question": "so it all began, and then?", "start": "so it all began", "answer": "yes"}
    row |= {"date": "March 3, 2025 10:00 UTC", "city": "北京市", "solution": "we add them all up"}
    write_rows("a.jsonl", [row | {"passage": "今天天气很好，我们去公园"}])
    assert select("a.jsonl", "generate").unused_columns == ["passage"]


def test_a_named_column_is_taken_as_written_and_only_once():
    write_rows("a.jsonl", [{"premise": "a", "hypothesis": "b", "label": 1, "doc": "c"}])
    assert read("a.jsonl", "classify", "columns.text=premise+hypothesis")[0].input == {
        "text": "a\n\nb"
    }
    with pytest.raises(EvalkitError, match="no column for the group"):
        select("a.jsonl", "classify", "columns.group=_doc")


def test_choices_that_carry_labels_decide_what_an_answer_means():
    choices = [{"text": text, "label": label} for text, label in zip("xyz", "123", strict=True)]
    write_rows(
        "arc.jsonl", [{"question": {"stem": "Which?", "choices": choices}, "answerKey": "1"}]
    )
    keys = "columns.question=question.stem", "columns.choices=question.choices"
    assert read("arc.jsonl", "choice", *keys)[0].reference == 0


def test_labels_that_count_from_one_are_noticed_and_can_be_declared():
    write_rows(
        "q.jsonl", [{"question": f"{n}?", "choices": ["x", "y"], "label": n} for n in (1, 2)]
    )
    for keys in ([], ["skip_bad_rows=true"]):
        with pytest.raises(EvalkitError, match=r"(?s)seem to count from 1.*first_label=1"):
            read("q.jsonl", "choice", *keys)
    assert [sample.reference for sample in read("q.jsonl", "choice", "first_label=1")] == [0, 1]


def test_a_table_without_a_header_is_told_so():
    write({"q.csv": "What is red?,rose,sky,grass,snow,A\nWhat is blue?,rose,sky,grass,snow,B\n"})
    with pytest.raises(EvalkitError, match="no header"):
        read("q.csv", "choice")


def test_a_blank_reference_is_a_bad_row():
    write({"a.csv": "input,reference\none,1\ntwo, \n"})
    with pytest.raises(EvalkitError, match=r"a\.csv:3: reference is empty"):
        read("a.csv", "generate")


def test_kaldi_paths_start_from_the_working_folder_and_a_segment_may_name_a_channel():
    Path("audio").mkdir()
    soundfile.write("audio/call.wav", np.full((16000, 2), [0.25, -0.5]), 16000)
    files = {"wav.scp": "r audio/call.wav\n", "text": "a one\nb two\n"}
    files["segments"] = "a r 0 0.5 A\nb r 0 0.5 1\n"
    write({f"data/test/{name}": text for name, text in files.items()})
    samples = read("data/test", "asr")
    assert [round(float(hear(s).mean()), 2) for s in samples] == [0.25, -0.5]
    assert samples[0].digest != samples[1].digest


def test_a_nemo_clip_ends_at_its_duration_with_no_offset():
    soundfile.write("a.wav", np.full(48000, 0.25), 16000)
    rows = [{"audio_filepath": "a.wav", "text": "a", "duration": d, "id": d} for d in (1, 2.96)]
    write_rows("m.jsonl", rows)
    assert [len(hear(s)) for s in read("m.jsonl", "asr")] == [16000, 48000]


def test_embedded_clips_without_ids_are_drawn_alike_on_every_machine():
    clips = [
        {"bytes": path.read_bytes(), "path": None} for path in sorted(DEMO.glob("*.opus"))[:12]
    ]
    parquet.write_table(pyarrow.table({"audio": clips, "text": [*"abcdefghijkl"]}), "a.parquet")
    one, other = (select("a.parquet", "asr", "limit=4", f"cache_dir={n}") for n in ("c1", "c2"))
    assert [(s.id, s.reference) for s in one.samples] == [
        (s.id, s.reference) for s in other.samples
    ]
    assert one.fingerprint == other.fingerprint


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Příliš žluťoučký", "cp1250"), ("Işık çağı", "cp1254"), ("café", "cp1252")],
)
def test_no_encoding_is_guessed(text, encoding):
    Path("a.csv").write_text(f"text,label\nplain,a\n{text},b\n", encoding)
    with pytest.raises(EvalkitError, match=r"a.csv:3: this is not utf-8.*encoding=cp1252"):
        read("a.csv")
    keys = ["task=sst2", "data=a.csv", f"encoding={encoding}"]
    for saved_as in (encoding, "utf-8-sig", "utf-16"):  # a byte-order mark wins
        Path("a.csv").write_text(f"text,label\n{text},b\n", saved_as)
        (job,) = compose_plan(ConfigLoader(), parse_overrides(keys)).jobs
        assert select_samples(job.data, job.cache_dir).samples[0].input["text"] == text


@pytest.mark.parametrize("delimiter", ",;|")
def test_a_csv_with_broken_quoting_is_named_whatever_its_delimiter(delimiter):
    Path("a.csv").write_text(
        'text,label\nfine,a\n"never closed,b\nmore,a\n'.replace(",", delimiter)
    )
    with pytest.raises(EvalkitError, match="csv:3: a quoted cell does not end"):
        read("a.csv")


def test_a_choice_that_is_a_letter_is_read_as_the_rest_of_its_file_is():
    def labels(*given):
        choices = [["the", "a", "an"], ["CO", "Co", "C"], ["10", "10,000", "5"]]
        rows = [
            {"question": str(c), "choices": c, "label": g}
            for c, g in zip(choices, given, strict=True)
        ]
        return [sample.reference for sample in read(write_rows("q.jsonl", rows), "choice")]

    assert labels("a", "Co", "10,000") == [1, 1, 1]
    assert labels("a", "C", "B") == [0, 2, 1]
