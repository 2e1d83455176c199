"""Whisper's fused steps and its rules for timestamps, against transformers' own."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers
from support import HONEST
from swapping import error, prefer_our_kernels

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.config.variants import expand_variants
from evalkit.runtimes.swapping import apply_variant
from evalkit.swaps.decoding import find_cache
from evalkit.swaps.suppression import _TimestampRules
from evalkit.swaps.swap import Context
from evalkit_kernels import floats_cpu

SIZES = {"d_model": 64, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.2}


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    prefer_our_kernels(monkeypatch)
    seen, run = [], floats_cpu.run_launches
    monkeypatch.setattr(
        floats_cpu, "run_launches", lambda *parts: seen.append(parts) or run(*parts)
    )
    return seen


def scores(model, rows=3, **options):
    """Each step's logits, as given tokens are forced. The second row ends early."""
    features, seen = tiny.inputs("whisper")["input_features"].repeat(2, 1, 1)[:rows], []

    def force(tokens, logits):
        seen.append(logits[::2].clone())
        chosen = torch.full((len(tokens), 1), 10 + tokens.shape[1])
        chosen[1:2] = 2 if tokens.shape[1] == 4 else 7
        return torch.zeros_like(logits).scatter_(1, chosen, 50.0)

    with torch.no_grad():
        transformers.GenerationMixin.generate(
            model, features, max_new_tokens=8, logits_processor=[force], **options
        )
    return torch.stack(seen)


def build(*names, **options):
    sweeps = parse_overrides([f"{names[0]}.{key}={value}" for key, value in options.items()])
    (variant,) = expand_variants(ConfigLoader(), [list(names)], sweeps, {})
    context = Context("torch", calibrate=lambda model: model(**tiny.inputs("whisper")))
    return apply_variant(tiny.build("whisper", **SIZES), variant, context)


@pytest.mark.parametrize(
    ("lossy", "options"),
    [
        ("none", {}),
        ("merge_silence", {"margin": 0.2}),
        ("merge_tokens", {}),
        ("int8_weights", {"packed": False}),
        ("fused_norm", {}),
        ("relu", {}),
        ("drop_layers", {}),
        ("drop_layers", {"part": "attention"}),
        ("drop_layers", {"part": "mlp"}),
        ("custom", {"kernel": f"{HONEST}:linear", "replaces": "linear"}),
    ],
)
def test_a_step_changes_nothing_but_rounding_whatever_is_swapped(lossy, options, launches):
    expected = scores(build(lossy, **options)[0])
    assert not launches
    assert error(scores(build(lossy, "lossless", **options)[0]), expected) < 2e-5
    assert launches


@pytest.mark.parametrize("options", [{}, {"smoothing": 0.5}])
def test_an_int8_step_is_two_launches_a_layer_and_is_counted(options, launches):
    (apart, (expected,)), (fused, (found, _)) = (
        build("int8", *more, **options) for more in ((), ("fused_steps",))
    )
    plain, before = scores(build("none")[0]), scores(apart)
    assert error(scores(fused), before) < error(before, plain) / 2
    assert len(launches) == 7 * 4 * 2
    assert all(isinstance(part, bytes) for parts in launches for part in parts)
    assert found.take_calls() == expected.take_calls()


@pytest.mark.parametrize("beams", [1, 2])
def test_a_cross_attention_cache_in_8_bits_is_read_as_codes_and_is_near(beams, monkeypatch):
    expected = scores(build("merge_silence")[0], num_beams=beams)
    widened = scores(build("merge_silence", "cross_cache")[0], num_beams=beams)
    assert 1e-4 < error(widened, expected) < 0.03
    if beams == 1:
        monkeypatch.setattr(
            "evalkit.swaps.cross_cache.widen_rows", lambda *_: pytest.fail("widened")
        )
    fused = scores(build("merge_silence", "cross_cache", "lossless")[0], num_beams=beams)
    assert error(fused, widened) < error(widened, expected) / 4


def test_beams_and_threads_get_their_own_results():
    plain, fused = build("none")[0], build("lossless")[0]
    features = tiny.inputs("whisper")["input_features"]

    def generate(model, row, beams=1):
        return model.generate(
            features[row : row + 1],
            max_new_tokens=30,
            num_beams=beams,
            force_unique_generate_call=True,
        ).tolist()

    assert generate(fused, 0, beams=3) == generate(plain, 0, beams=3)
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda n: generate(fused, n % 2), range(8))]
    assert found == [generate(plain, 0), generate(plain, 1)] * 4


def test_a_watched_layer_is_really_called_and_attentions_are_still_given(launches):
    fused, calls = build("lossless")[0], []
    with fused.model.decoder.layers[1].fc1.register_forward_hook(lambda *_: calls.append(1)):
        scores(fused)
    assert len(calls) == 8 and len(launches) == 7 * 3 * 2
    fused.set_attn_implementation("eager")
    output = transformers.GenerationMixin.generate(
        fused,
        tiny.inputs("whisper")["input_features"],
        max_new_tokens=3,
        min_new_tokens=3,
        output_attentions=True,
        return_dict_in_generate=True,
    )
    assert [len(step) for step in output.cross_attentions] == [4] * 3


@torch.no_grad()
@pytest.mark.parametrize("kind", [None, "static"])
def test_a_copied_or_static_cache_goes_on_rightly(kind):
    logits, inputs = [], tiny.inputs("whisper")
    for model in (build("none")[0], build("fused_steps")[0]):
        said = transformers.GenerationMixin.generate(
            model,
            inputs["input_features"],
            max_new_tokens=4,
            min_new_tokens=4,
            cache_implementation=kind,
            max_cache_len=9 if kind else None,
            return_dict_in_generate=True,
        )
        name, cache = find_cache(said)
        step = {"decoder_input_ids": inputs["decoder_input_ids"][:, :1], name: copy.deepcopy(cache)}
        encoded = model.get_encoder()(inputs["input_features"])
        logits.append(
            model(**step, encoder_outputs=encoded, use_cache=True, return_dict=True).logits
        )
    assert error(*logits) < 2e-5


def test_the_rules_for_timestamps_forbid_the_same_tokens_as_whispers_own():
    settings = transformers.GenerationConfig(no_timestamps_token_id=11, eos_token_id=8)
    rules = transformers.WhisperTimeStampLogitsProcessor(settings, begin_index=2)
    generator, forced = torch.Generator().manual_seed(0), 0
    for length in range(2, 8):
        tokens = torch.randint(0, 24, (300, length), generator=generator)
        logits = 3 * torch.randn(300, 24, generator=generator)
        expected = rules(tokens, given := logits.clone())
        assert torch.equal(_TimestampRules(rules)(tokens, given), expected)
        assert torch.equal(given, logits)
        forced += int(expected[:, :12].isinf().all(dim=1).sum())
    assert 400 < forced < 1500


@pytest.mark.slow
@torch.no_grad()
def test_it_can_be_compiled_around_int8_layers():
    inputs = tiny.inputs("whisper")
    expected = build("int8", "lossless")[0](**inputs).logits
    try:
        with torch.compiler.set_stance(force_backend=lambda graph, _: graph.forward):
            assert error(build("int8", "lossless", "compile")[0](**inputs).logits, expected) < 0.05
    finally:
        torch.compiler.reset()
