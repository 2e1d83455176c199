"""The guard against loops, on models that are made to say what a script says."""

import itertools
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from reciting import reciting, said
from support import DEMO, WHISPER, run_here
from swapping import swap

import evalkit
from evalkit.data.audio import read_audio
from evalkit.swaps.loops import find_loop


@pytest.mark.parametrize(
    ("architecture", "beams"), [("llama", 1), ("llama", 2), ("t5", 1), ("bart", 1), ("bart", 3)]
)
def test_a_loop_keeps_one_copy(architecture, beams):
    script = itertools.chain([3, 4], itertools.cycle([5, 6, 7]))
    assert said(architecture, script, max_new_tokens=60, num_beams=beams)[0] == [3, 4, 5, 6, 7]


def test_a_long_loop_ends_before_the_limit():
    kept, width = said("llama", itertools.cycle([5, 6]), max_new_tokens=900)
    assert kept == [5, 6] and width < 300


@pytest.mark.parametrize(
    "script",
    [
        [5, 6] * 3,
        [5, 6] * 60,
        [9, 8, 8, 8, 9, 10] * 20,
        [t for n in range(10, 70) for t in (n, 4, 5)],
    ],
    ids=["no, no, no", "sixty times no", "a table of equal rows", "a list"],
)
@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_real_repetition_survives(architecture, script):
    assert said(architecture, script, max_new_tokens=200)[0] == script


def test_a_runaway_that_repeats_nothing_is_cut_back_only_where_the_input_bounds_it():
    script = torch.randint(3, 99, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    assert said("t5", script, max_new_tokens=200)[0] == script[:20]
    assert said("llama", script, max_new_tokens=200)[0] == script[:200]


def test_the_longest_repetition_at_the_end_is_found():
    assert find_loop([1, 2, 3, 3, 2, 3, 3, 2, 3, 3]) == (3, 6)
    assert find_loop([1, 2, 3, 1]) == (0, 0)


def test_whisper_is_capped_by_the_clips_length_and_apply_installs_the_guard():
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    audio = read_audio(DEMO / "000.opus", 16000)[:32000]
    features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
    evalkit.apply(model, "crop_audio")

    def transcribe(script):
        options = reciting(script, language="en", force_unique_generate_call=True)
        del options["eos_token_id"]
        return [token for token in model.generate(features, **options)[0].tolist() if token < 50257]

    no = processor.tokenizer(" no, no, no, no, no.", add_special_tokens=False).input_ids
    assert transcribe([*no, 50257]) == no
    assert transcribe(itertools.cycle([300, 301])) == [300, 301]
    assert transcribe(range(300, 800)) == [*range(300, 307)]  # two seconds' worth


LOOPING = [f"model={WHISPER}", "data=demo", "limit=2", "language=en", "timing.enabled=false"]
LOOPING += ["min_speedup=0", "rule=exact", "budget=60pp"]


@pytest.fixture
def no_profile(monkeypatch):
    """Profiling a decoder's memory takes longer than all the rest."""
    monkeypatch.setattr("evalkit.measure.runner.working_bytes", lambda *_: 1)


@pytest.mark.long
def test_the_guard_does_not_hide_a_variant_that_loops(no_profile):
    Path("k.py").write_text(
        "def never_ends(model):\n"
        "    model.proj_out.register_forward_hook(\n"
        "        lambda m, i, o: o.index_fill(-1, o.new_tensor([50257]).long(), -1e4))\n"
    )
    keys = [*LOOPING, "variant.custom.kernel=k.py:never_ends"]
    unnamed, named = run_here(*keys, "variant=custom,custom+stop_loops")
    assert unnamed.verdict == "INCONCLUSIVE" and "adding +stop_loops" in unnamed.reason
    assert (named.verdict, named.loss) == ("APPROVED", unnamed.loss)
    assert named.details["stop_loops"] and named.details["runaways"]["variant"] == 2


@pytest.mark.long
def test_without_the_guard_the_bound_allows_for_a_run_to_the_limit(cli, no_workers, no_profile):
    keys = [*LOOPING, "rule=confident", "variant=quick_suppress", "budget=1pp"]
    guarded, plain = run_here(*keys, "stop_loops=auto,false")
    assert guarded.loss == plain.loss == 0 and guarded.details["stop_loops"]
    assert (
        plain.samples_needed > 15 * guarded.samples_needed
        and "set stop_loops=true" in plain.notes[0]
    )
    said = cli("approve", *LOOPING, "variant=quick_suppress", "out=gate").out
    assert "stop_loops" not in said  # it is the default, and no part of the variant
    assert "quick_suppress, with stop_loops" in cli("verify", "gate").out


def test_a_ctc_model_has_no_loops_to_stop():
    with pytest.raises(evalkit.EvalkitError, match="does not generate"):
        swap(tiny.build("wav2vec2"), "stop_loops")
