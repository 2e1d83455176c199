"""Folders of long recordings, with a tiny CTC model that has learnt to read tones."""

import json
import random
import shutil
import time
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import trained
import transformers
from baseline_only import open_source
from support import plan, read_samples, results, run_here, value_of, write_rows

import evalkit
from evalkit import EvalkitError
from evalkit.data import recordings
from evalkit.measure import references
from evalkit.measure.batches import plan_looks
from evalkit.report.table import render_table

QUICK = ["timing.enabled=false", "min_speedup=0", "threads=1", "batch_size=1"]


def record(path, seconds, has_transcript=True):
    """Write sentences of tones, with a pause after each."""
    rng, sounds, words = random.Random(str(path)), [], []
    while sum(map(len, sounds)) < seconds * trained.RATE:
        words += (sentence := rng.choice(trained.SPOKEN))
        sounds += [trained.sound(sentence), np.zeros(trained.RATE // 2)]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.concatenate(sounds), trained.RATE)
    if has_transcript:
        Path(path).with_suffix(".txt").write_text(" ".join(words))
    return " ".join(words)


@pytest.fixture(scope="module")
def strong(trained_keys):
    return value_of(trained_keys("ctc"), "model")


@pytest.fixture(scope="module")
def weak(strong, tmp_path_factory):
    """The same model, but that it never says one of the words."""
    shutil.copytree(strong, folder := tmp_path_factory.mktemp("weak") / "model")
    model = transformers.AutoModelForCTC.from_pretrained(strong)
    with torch.no_grad():
        model.lm_head.bias[trained.VOCAB[trained.CUES[0]]] = -100
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def calls():
    for number in range(6):
        record(f"calls/s{number % 3}/{number}.wav", 50, has_transcript=number < 3)
    return "data=calls"


def test_subfolders_name_the_speakers_only_where_there_are_several():
    for name in ("a/2024/ann/x/1", "a/2024/ann/2", "a/2024/bob/3", "b/wavs/4", "b/wavs/5"):
        record(f"{name}.wav", 1)
    assert [sample.group for sample in read_samples("asr", "a")] == ["ann", "ann", "bob"]
    assert [sample.group for sample in read_samples("asr", "b")] == [None, None]
    assert not any(sample.group for sample in read_samples("asr", "a", "columns.group=null"))


def test_missing_transcripts_are_no_bad_rows(calls):
    with pytest.raises(EvalkitError, match=r"^there is no transcript for 3 .* reference=openai/"):
        read_samples("asr", "calls")
    rows = [{"audio": "calls/s0/0.wav", "text": text} for text in ("a", " ", None)]
    samples = read_samples("asr", write_rows("m.jsonl", rows), "reference=a/b")
    assert [sample.reference for sample in samples] == ["a", None, None]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (["reference=label"], "reference=label is unknown"),
        (["task=sst2", "reference=a/b"], "only for speech"),
        (["reference=calls"], "^reference: .* has no config.json"),
    ],
)
def test_a_mistaken_reference_is_refused(calls, strong, keys, said):
    with pytest.raises(EvalkitError, match=said):
        plan(f"model={strong}", calls, *keys)


def test_a_model_labels_what_lacks_a_transcript_once_and_the_record_says_so(
    calls, weak, strong, cli, no_workers, monkeypatch
):
    keys = [f"model={weak}", calls, f"reference={strong}", *QUICK, "groups=fixed", "budget=55pp"]
    done = cli("approve", *keys, "variant=int8_weights", "out=gate")
    assert f"50% of the audio is model-labelled, by {strong}" in " ".join(done.out.split())
    (folder,) = results("gate")
    for sample in folder.journal.read().samples:
        transcript = Path("calls", sample["id"]).with_suffix(".txt")
        assert sample.get("model_labelled", False) != transcript.exists()
        assert not transcript.exists() or sample["reference"] == transcript.read_text()
    (check,) = json.loads(Path("gate/approval.json").read_text())["checks"]
    assert check["figures"]["model_labelled"] == pytest.approx(0.5, abs=0.02)
    assert check["figures"]["reference_model"].endswith(Path(strong).name)
    cli("verify", "gate")
    monkeypatch.setattr(references, "_build_transcriber", None)
    assert run_here(*keys, "variant=none", "seed=0")[0].verdict == "APPROVED"


def test_a_reference_that_is_no_better_carries_no_approval(calls, weak, strong):
    keys = [calls, f"reference={weak}", *QUICK, "groups=fixed", "budget=55pp"]
    (row,) = run_here(f"model={strong}", *keys, "variant=none")
    assert row.verdict == "INCONCLUSIVE" and "not clearly better than the baseline" in row.reason
    as_variant = [f"model={strong}", "variant=checkpoint", f"variant.checkpoint.path={weak}"]
    for judged in ([f"model={weak}"], as_variant):
        with pytest.raises(EvalkitError, match="is one of the models that it would judge"):
            plan(*keys, *judged)


def test_a_model_is_no_larger_for_being_saved_in_more_bits(calls, weak, strong):
    shutil.copytree(strong, "half")
    transformers.AutoModelForCTC.from_pretrained(strong).half().save_pretrained("half")
    (job,) = plan("model=half", calls, f"reference={weak}")
    assert references.compare_sizes(job) == (1, True)


def test_a_copy_of_a_cut_recording_is_no_second_recording_and_a_model_object_can_cut_it(strong):
    record("one/a.wav", 200)
    for suffix in (".wav", ".txt"):
        shutil.copy(f"one/a{suffix}", f"one/b{suffix}")
    model = transformers.AutoModelForCTC.from_pretrained(strong)
    (row,) = evalkit.run(model=model, data="one", variant="none", min_speedup=0, threads=1)
    assert "for this recording" in row.reason


def test_calibration_takes_minutes_of_audio_and_not_sixteen_recordings():
    for number in range(5):
        record(f"long/{number}.wav", 250)
    assert len(read_samples("asr", "long", "variant=int8", "variant.int8.smoothing=0.5")) == 3


def test_one_long_file_is_timed_in_parts_that_add_up_to_it(weak, cli):
    transcript = record("one/talk.wav", 400)
    (row,) = run_here(
        f"model={weak}", "data=one", "variant=none", "threads=1", "budget=30pp", "min_speedup=0"
    )
    samples = sorted(results("out")[0].journal.read().samples, key=lambda s: s["audio"][1])
    assert len(samples) >= 6 and row.speedup_low is not None
    assert " ".join(sample["reference"] for sample in samples) == transcript
    heard = " ".join(sample["baseline"]["value"] for sample in samples).replace("<plain>", " ")
    assert row.baseline == pytest.approx(100 * jiwer.wer(transcript, heard), abs=0.2)
    assert "for this recording the loss is at most" in row.reason
    audio = soundfile.read("one/talk.wav")[0]
    for cut in (round(sample["audio"][1] * trained.RATE) for sample in samples[1:]):
        assert not audio[cut - 800 : cut + 800].any()


def test_a_search_tunes_on_some_parts_of_one_file_and_confirms_on_the_others(
    strong, cli, no_workers, monkeypatch
):
    hours, now, build = [], time.monotonic, references._build_transcriber
    monkeypatch.setattr(time, "monotonic", lambda: now() + 3600 * len(hours))
    monkeypatch.setattr(references, "_build_transcriber", lambda *a: hours.append(1) or build(*a))
    record("one/talk.wav", 480)
    keys = [f"model={strong}", "data=one", "variant=int8_weights", "budget=50pp", "groups=fixed"]
    done = cli("search", *keys, *QUICK[1:], "search.minutes=0.1", "out=found")
    assert "the search's own 3 samples" in done.out
    # An hour of transcribing takes none of the search's time.
    trials = map(json.loads, next(Path("found").glob("*/trials.jsonl")).read_text().splitlines())
    assert hours and 0 < sum(own.get("seconds", 0) for own in trials) < 3600
    held_out = results("found")[0].journal.read().samples
    assert len(held_out) == 7 and 310 < sum(sample["length"] for sample in held_out) < 360


def test_recordings_are_decoded_whole_if_they_are_enough_to_time(calls, strong):
    source = open_source(f"model={strong}", calls, "reference=baseline")
    assert [sample.whole for sample in source.samples] == [None] * 6


def test_practised_audio_stays_out_under_other_cuts(strong):
    record("one/talk.wav", 400)
    source = open_source(f"model={strong}", "data=one")
    row = source.samples[0].whole
    other_cut = recordings.excerpt(row, 100, 190)
    for part in source.task.leave_out(source.samples, other_cut.sample_hashes):
        assert min(part.input["end"], 190) - max(part.input["start"], 100) < 30
    assert not source.task.leave_out(source.samples, {row.sample_hash})


def test_long_recordings_are_written_down_every_few_minutes():
    for number in range(4):
        record(f"long/{number}.wav", 250)
    looks = plan_looks(read_samples("asr", "long"), 8, 30)
    assert [len(look) for look in looks] == [2, 2]


def test_the_worst_stretch_of_a_recording_is_shown_and_can_be_played(weak, strong, cli):
    record("two/a b#.wav", 100), record("two/c.wav", 100)
    variant = ["variant=checkpoint", f"variant.checkpoint.path={weak}"]
    rows = run_here(f"model={strong}", "data=two", *variant, *QUICK)
    worst = rows[0].details["worst_samples"][0]
    assert "worst near" in worst["input"] and 60 < len(worst["reference"].split()) < 75
    assert 0 < worst["clip"][2] - worst["clip"][1] < 100
    under_row = render_table(rows).plain.split("\n\n")[1].split("\n")[3:]
    assert len(under_row) <= 3
    link = f'src="{Path("two/a b#.wav").absolute().as_uri()}#t='
    assert link in cli("report", "out", "--format=html").out
    shutil.rmtree("two")
    assert "<audio" not in cli("report", "out", "--format=html").out
