"""The quantized key-value cache, and simulated formats."""

import pytest
import tiny
import torch
import transformers
from swapping import swap

from evalkit.runtimes.runtime import LogLikelihood, logits_through_cache
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit_kernels.kv_cache import pack_states, unpack_states


@pytest.mark.parametrize(("bits", "size", "error"), [(8, 72, 0.01), (4, 40, 0.1)])
def test_the_cache_holds_as_many_bits_as_it_says(bits, size, error):
    states = torch.randn(2, 3, 5, 64, generator=torch.Generator().manual_seed(0))
    packed = pack_states(states, bits, 32)
    assert (packed.dtype, packed.shape) == (torch.uint8, (2, 3, 5, size))
    lost = (unpack_states(packed, bits, 32, torch.float32) - states).norm() / states.norm()
    assert error / 10 < lost < error


@pytest.mark.parametrize("name", tiny.CAUSAL)
@torch.no_grad()
def test_one_pass_through_the_quantized_cache_is_what_decoding_gives(name):
    model, tokens = tiny.build(name), tiny.inputs(name)["input_ids"]
    changed, coverage = swap(model, "kv_cache", bits=4)
    places = torch.arange(tokens.numel())
    plain, once = (
        TorchRuntime(m).log_likelihood(LogLikelihood(tokens, places)) for m in (model, changed)
    )
    decoded = logits_through_cache(TorchRuntime(changed), places, tokens, 2)
    assert (decoded - once).norm() < 0.2 * (once - plain).norm()
    output = changed.generate(tokens, max_new_tokens=3, num_beams=2, return_dict_in_generate=True)
    cache = next(own for own in output.values() if isinstance(own, transformers.Cache))
    assert {layer.keys.dtype for layer in cache.layers} == {torch.uint8}
    assert "bytes per token" in coverage.notes[0]


@pytest.mark.parametrize("name", ["t5", "bart", "whisper"])
@torch.no_grad()
def test_a_decoder_with_an_encoder_takes_it_too(name):
    model, inputs = tiny.build(name), tiny.inputs(name)
    before, after = (own(**inputs).logits for own in (model, swap(model, "kv_cache")[0]))
    assert 0 < (after - before).norm() < 0.05 * before.norm()


@pytest.mark.parametrize(
    ("name", "levels"), [("fp8", 253), ("mxfp4", 15), ("nvfp4", 15), ("int4", 16)]
)
@torch.no_grad()
def test_a_simulated_format_has_its_own_levels(name, levels):
    torch.manual_seed(0)
    block = {"fp8": 1000, "mxfp4": 32, "nvfp4": 16, "int4": 128}[name]
    model, eye = torch.nn.Sequential(torch.nn.Linear(1000, 8, bias=False)), torch.eye(1000)
    weights = swap(model, "simulate", format=name)[0](eye).T
    counts = [len(own.unique()) for row in weights for own in row.split(block)]
    assert levels / 3 < max(counts) <= levels
    assert 0.01 < (weights - model[0].weight).norm() / model[0].weight.norm() < 0.15
    x, both = torch.randn(4, 1000), swap(model, "simulate", format=name, activations=True)[0]
    assert 0.01 < (both(x) - x @ weights.T).norm() / model(x).norm() < 0.2
    assert not both(0 * x).any()
