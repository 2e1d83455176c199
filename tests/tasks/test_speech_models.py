"""Speech models whose frames or layers are not the usual ones."""

from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from support import WHISPER, value_of

from evalkit import EvalkitError
from evalkit.runtimes.runtime import Transcription
from evalkit.runtimes.swapping import copy_sharing_weights
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.shipping import load
from evalkit.swaps.drop_layers import drop_layers
from evalkit.tasks.asr import transcribe
from evalkit.tasks.task import Setting

SETTING = Setting("parakeet", "wer", torch.device("cpu"), torch.float32)
NOISE = np.random.default_rng(0).normal(size=16000 * 20).astype(np.float32) / 9


@pytest.fixture
def parakeet(small_model):
    torch.manual_seed(0)
    words = transformers.AutoTokenizer.from_pretrained(value_of(small_model, "model"))
    tokenizer = transformers.ParakeetTokenizer(
        tokenizer_object=words.backend_tokenizer, pad_token=words.eos_token
    )
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "subsampling_conv_channels": 8, "initializer_range": 0.3}
    config = transformers.ParakeetCTCConfig(
        vocab_size=len(words), pad_token_id=tokenizer.pad_token_id, encoder_config=sizes
    )
    model = transformers.ParakeetForCTC(config).eval()
    for part in (model, tokenizer, transformers.ParakeetFeatureExtractor()):
        part.save_pretrained("parakeet")
    return model


def count_frames(tokenizer, monkeypatch):
    counts = []
    monkeypatch.setattr(tokenizer, "decode", lambda frames, **_: counts.append(len(frames)) or "")
    return counts


def test_parakeet_hears_every_chunk(parakeet, monkeypatch):
    soundfile.write("noise.wav", NOISE, 16000)
    samples = [SimpleNamespace(input={"audio": "noise.wav"}, length=20)]
    task = transcribe(SETTING, "auto", "auto", chunk_seconds=6)
    counts, batch = count_frames(task.tokenizer, monkeypatch), task.prepare(samples)
    with torch.inference_mode():
        task.read(samples, batch, task.ask(TorchRuntime(parakeet), batch))
    assert counts == [pytest.approx(20 / 0.08, abs=6)]
    with pytest.raises(EvalkitError, match="no word times for parakeet_ctc"):
        transcribe(SETTING, "auto", "auto", timestamps="word")


def test_so_does_its_exported_pipeline(parakeet, monkeypatch, tmp_path):
    monkeypatch.setattr(load, "HERE", tmp_path / "parakeet")
    monkeypatch.setattr(load, "load", lambda *_: parakeet)
    monkeypatch.setattr(load, "_read_manifest", lambda: {"decoding": {"chunk_length_s": 6}})
    pipe = load.pipeline("automatic-speech-recognition")
    counts = count_frames(pipe.tokenizer, monkeypatch)
    pipe(NOISE)
    assert counts == [pytest.approx(20 / 0.08, abs=6)]


@pytest.mark.parametrize(
    ("dropped", "heads"),
    [
        ([1], [[1, 2], [2, 0], [2, 2], [2, 3], [2, 4], [2, 5]]),
        ([3], [[2, 2]]),
        ([2, 3], [[1, head] for head in range(6)]),
    ],
)
def test_whisper_gives_word_times_without_some_layers(dropped, heads):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    before = [*model.generation_config.alignment_heads]
    drop_layers(changed := copy_sharing_weights(model), dropped, "block", [], [])
    assert changed.generation_config.alignment_heads == heads
    assert model.generation_config.alignment_heads == before
    silence, mask = torch.zeros(1, 80, 3000), torch.ones(1, 3000, dtype=torch.long)
    request = Transcription(silence, mask, {"language": "en"}, 6, "word")
    with torch.inference_mode():
        ((tokens, times),), _ = TorchRuntime(changed).transcribe(request)
    assert len(times) == len(tokens) > 0
