import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from baseline_only import open_source
from support import CLIPS, ROOT, SENTENCES, WAV2VEC2, WHISPER, predict, run_here, write_rows

from evalkit import EvalkitError
from evalkit.data.audio import read_audio
from evalkit.report.table import render_table
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.scoring.times import time_shifts


def error_rate(found):
    errors, size = np.sum([entry["counts"] for entry in found.values()], axis=0)
    return 100 * errors / size


@pytest.mark.slow
def test_the_installed_command_judges_real_clips(command, real_data):
    keys = [
        "task=asr",
        f"model={WHISPER}",
        f"data={real_data / 'librispeech'}",
        "limit=6",
        "batch_size=1",
        "rule=exact",
    ]
    done = command(
        "run",
        *keys,
        "variant=merge_silence+quick_suppress",
        "budget=5pp",
        "min_speedup=0",
        "timing.pairs=6",
        "out=o",
    )
    assert max(map(len, done.stdout.splitlines())) <= 100
    (merged,) = json.loads(command("report", "o", "--format=json").stdout)
    assert (merged["verdict"], merged["samples"]) == ("APPROVED", 6)
    assert 0 < merged["baseline"] < 20 and abs(merged["loss"]) < 3
    assert merged["speedup_low"] < merged["speedup"] < merged["speedup_high"]


@pytest.mark.slow
def test_a_ruined_whisper_is_rejected_early(real_data):
    keys = [f"model={WHISPER}", f"data={real_data / 'librispeech'}", "limit=32", "budget=15pp"]
    (row,) = run_here(*keys, "variant=drop_layers")
    assert row.verdict == "REJECTED" and row.samples < 32
    assert row.value > 50 and row.details["worst_samples"]


@pytest.mark.parametrize(
    ("model", "seconds"), [(WHISPER, 38), pytest.param(WAV2VEC2, 65, marks=pytest.mark.slow)]
)
def test_the_last_words_of_a_long_clip_are_heard(model, seconds):
    pieces = []
    while sum(map(len, pieces)) < seconds * 16000:
        pieces.append(np.pad(read_audio(CLIPS[len(pieces)], 16000), (0, 8000)))
    soundfile.write("long.wav", np.concatenate(pieces), 16000)
    write_rows(
        "m.jsonl", [{"audio_filepath": "long.wav", "text": " ".join(SENTENCES[: len(pieces)])}]
    )
    assert error_rate(predict(f"model={model}", "data=m.jsonl")[0]) < 15


def test_ctc_transcripts_are_the_same_at_any_batch_size_and_a_tiny_clip_is_fine():
    soundfile.write("tiny.wav", np.zeros(300), 16000)
    rows = [
        {"audio_filepath": str(clip), "text": text}
        for clip, text in zip(CLIPS[:2], SENTENCES, strict=False)
    ]
    write_rows("m.jsonl", [*rows, {"audio_filepath": "tiny.wav", "text": ""}])
    alone, together = (
        predict(f"model={WAV2VEC2}", "data=m.jsonl", f"batch_size={n}")[0] for n in (1, 16)
    )
    assert alone == together
    assert error_rate(alone) < 20


def test_whisper_transcripts_are_the_same_at_any_batch_size():
    assert (
        predict("limit=2", "batch_size=1", "variant=none")[0]
        == predict("limit=2", "batch_size=16", "variant=none")[0]
    )


@pytest.mark.parametrize(
    ("folder", "language", "metric", "most"), [("de", "de", "wer", 60), ("zh-CN", "zh", "cer", 65)]
)
def test_common_voice_gives_sane_scores(real_data, folder, language, metric, most):
    data = f"data={real_data / 'common-voice' / folder}"
    found, task = predict(f"model={WHISPER}", data, f"language={language}", "limit=4")
    assert task.setting.metric == metric
    assert 0 < error_rate(found) < most


def test_unlabelled_audio_is_scored_by_disagreement():
    Path("calls").mkdir()
    for clip in CLIPS[:1]:
        Path("calls", clip.name).symlink_to(clip)
    (row,) = run_here(
        f"model={WHISPER}", "data=calls", "reference=baseline", "timing.enabled=false"
    )
    assert (row.baseline, row.value, row.reference) == (0, 0, "baseline")


@pytest.mark.slow
def test_a_triton_gelu_gets_an_accuracy_verdict_and_no_speed_when_interpreted(
    cli, report, real_data
):
    kernel = f"variant.custom.kernel={ROOT / 'examples' / 'triton_gelu.py'}:gelu"
    keys = [
        f"model={WHISPER}",
        f"data={real_data / 'librispeech'}",
        "limit=1",
        "rule=exact",
        "budget=2pp",
    ]
    cli(
        "run",
        *keys,
        "variant=custom",
        kernel,
        "variant.custom.replaces=activation",
        "variant.custom.include=encoder.layers.0",
        "device=cpu",
        "min_speedup=0",
        "out=o",
    )
    (row,) = report("o")
    assert (row["accuracy_verdict"], row["verdict"], row["speedup"]) == (
        "APPROVED",
        "INCONCLUSIVE",
        None,
    )
    assert "interpreted" in row["reason"] and row["details"]["throughput"] is None


@pytest.mark.parametrize(
    ("model", "key", "arguments"),
    [
        (WHISPER, "beams=3 timestamps=true", {"return_timestamps": True}),
        pytest.param(WHISPER, "beams=5", {}, marks=pytest.mark.slow),
        pytest.param(WHISPER, "chunk_seconds=6", {"chunk_length_s": 6}, marks=pytest.mark.slow),
        (
            WHISPER,
            "timestamps=word chunk_seconds=6",
            {"return_timestamps": "word", "chunk_length_s": 6},
        ),
        (
            WAV2VEC2,
            "timestamps=true chunk_seconds=3.3",
            {"return_timestamps": "word", "chunk_length_s": 3.3},
        ),
    ],
)
@pytest.mark.long
def test_each_decoding_mode_equals_the_pipelines(model, key, arguments):
    clip = np.concatenate([read_audio(path, 16000) for path in CLIPS[:2]])
    soundfile.write("clip.wav", clip, 16000, "FLOAT")
    write_rows("m.jsonl", [{"audio_filepath": "clip.wav", "text": " ".join(SENTENCES[:2])}])
    source = open_source(f"model={model}", "data=m.jsonl", "language=en", *key.split())
    task, batch = source.task, source.task.prepare(source.samples)
    with torch.inference_mode():
        (ours,) = task.read(
            source.samples, batch, task.ask(TorchRuntime(source.load_model()), batch)
        )
    if model == WHISPER:
        arguments = arguments | {
            "generate_kwargs": {"num_beams": task.mode.beams, "language": "en"}
        }
    theirs = transformers.pipeline("automatic-speech-recognition", model)(clip, **arguments)
    assert ours.value == theirs["text"].strip() and len(ours.value) > 40
    assert (ours.times or []) == [
        [own["text"], *own["timestamp"]] for own in theirs.get("chunks", [])
    ]


def test_times_are_compared_at_the_same_words():
    baseline = [[" One two.", 0.0, 1.0], [" Three four", 1.0, 2.0], ["five", 2.0, None]]
    variant = [[" one two", 0.1, 1.5], ["three for five", 1.0, 3.0]]
    assert time_shifts(baseline, variant) == [0.1, 0.5, 0.0, None, None]


@pytest.mark.slow
def test_a_run_with_timestamps_reports_their_shift():
    keys = [f"model={WAV2VEC2}", "data=demo", "limit=2", "timestamps=word", "timing.enabled=false"]
    (row,) = run_here(*keys, "variant=drop_layers", "variant.drop_layers.layers=[1,2]")
    shift = row.details["time_shift"]
    assert 0 < shift["matched"] <= shift["times"] and 0 < shift["mean"] < shift["max"] < 1
    assert "timestamps have a counterpart" in render_table([row]).plain


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([f"model={WAV2VEC2}", "beams=5"], "needs Whisper"),
        ([f"model={WHISPER}", "chunk_seconds=31"], "hears 30 s"),
        ([f"model={WHISPER}", "beams=0"], "beams=0"),
        ([f"model={WHISPER}", "timestamps=char"], "timestamps=char"),
    ],
)
def test_a_mode_that_the_model_lacks_is_refused(keys, message):
    with pytest.raises(EvalkitError, match=message):
        open_source("data=demo", "limit=1", *keys)
