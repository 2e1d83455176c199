"""Decoding by replayed graphs gives the logits that plain decoding does."""

import copy

import pytest
import tiny
import torch
from card import DEVICE, cases, needs
from swapping import error, swap

from evalkit import EvalkitError
from evalkit.swaps.cuda_graphs import graph_steps
from evalkit.swaps.swap import Context

GENERATING = [*tiny.CAUSAL, *tiny.SEQ2SEQ]


@pytest.fixture(autouse=True)
def short_caches(graphs, monkeypatch):
    monkeypatch.setattr("evalkit.swaps.cuda_graphs._GROWTH", 8)


def generate(model, rows=2, width=5, **changes):
    tokens = tiny.inputs("llama")["input_ids"][:rows, :width].to(DEVICE)
    mask = torch.ones_like(tokens)
    mask[0, :2] = 0
    options = {"min_new_tokens": 14, "max_new_tokens": 14, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(input_ids=tokens, attention_mask=mask, **options | changes)


def assert_same(changed, model, **options):
    new, old = (torch.stack(generate(own, **options).logits) for own in (changed, model))
    assert error(new, old) < 1e-4


@pytest.mark.parametrize("name", cases(GENERATING, ["llama", "gemma3_text", "gpt2", "t5", "bart"]))
def test_every_step_is_the_same_whatever_came_before(name):
    model = tiny.build(name).to(DEVICE)
    try:
        changed, coverage = swap(model, "cuda_graphs")
        assert_same(changed, model)
    except EvalkitError as refusal:
        assert name in ("mixtral", "opt", "bloom"), refusal
        return
    assert coverage.take_calls() == [13] and coverage.kept_bytes() > 0
    with torch.inference_mode():
        assert_same(changed, model, rows=1, width=11)
    assert_same(changed, model, width=4)
    if name != "mixtral":  # under beams, its experts read their sizes on the host
        assert_same(changed, model, num_beams=2)
    assert_same(copy.deepcopy(changed), model)


@needs()
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text", "phi3", "gpt2", "t5"])
def test_lossless_changes_only_rounding(name):
    model = tiny.build(name).to(DEVICE)
    changed, coverage = swap(model, "lossless", Context("auto"))
    assert_same(changed, model)
    assert ("quick_ops" in coverage.notes[0]) == (name != "gpt2")


def test_a_returned_cache_outlives_the_next_call():
    changed = swap(tiny.build("llama").to(DEVICE), "cuda_graphs")[0]
    *_, cache = generate(changed).values()
    before = cache.layers[0].keys.clone()
    generate(changed, width=4)
    assert torch.equal(cache.layers[0].keys, before)


def test_a_model_that_does_not_generate_is_refused():
    with pytest.raises(EvalkitError, match="does not generate"):
        graph_steps(tiny.build("wav2vec2"))


def test_lossless_leaves_graphs_out_for_dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny.build("llama", rope_parameters=rope).to(DEVICE)
    changed, coverage = swap(model, "lossless", Context())
    assert "cuda_graphs" not in coverage.notes[0]
    assert_same(changed, model)
    with pytest.raises(EvalkitError, match="dynamic RoPE"):
        swap(model, "cuda_graphs")


def test_it_is_refused_once_the_experts_are_swapped():
    changed = swap(tiny.build("mixtral").to(DEVICE), "int8_weights")[0]
    with pytest.raises(EvalkitError, match="experts are chosen on the host"):
        swap(changed, "cuda_graphs")


def test_a_step_that_reads_values_on_the_host_is_refused():
    changed = swap(tiny.build("llama").to(DEVICE), "cuda_graphs")[0]
    changed.lm_head.register_forward_hook(lambda _, args, out: out * (float(out.max()) > -1e9))
    with pytest.raises(EvalkitError, match="cannot be recorded"):
        generate(changed)
    assert torch.rand(3, device=DEVICE).sum() < 3  # the process can go on
