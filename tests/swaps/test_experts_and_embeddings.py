from dataclasses import replace

import pytest
import tiny
import torch
import transformers
from swapping import error, swap

from evalkit import EvalkitError
from evalkit.config.loader import ConfigLoader
from evalkit.config.variants import expand_variants
from evalkit.job import Provenance
from evalkit.runtimes.swapping import copy_sharing_weights, sign_weights, weight_bytes
from evalkit.shipping.applying import fit_recipe
from evalkit.shipping.recipes import Recipe
from evalkit.swaps.experts import EXPERTS, unstack_all

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 0, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32},
    "olmoe": {"num_experts": 4, "eos_token_id": 2},
    "granitemoe": {"num_local_experts": 4},
    # Its stacks are transposed, and have biases and a gate of their own.
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
}
TOKENS = torch.randint(3, 99, (2, 11), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def build(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | MIXTURES[name])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for key, weight in model.named_parameters():
        weight += 0.1 * torch.randn_like(weight) * key.endswith("bias")
    return model


@pytest.mark.parametrize("name", MIXTURES)
def test_unstacked_experts_compute_what_the_stacks_do(name):
    model = build(name)
    unstack_all(twin := copy_sharing_weights(model))
    assert [max(w.ndim for w in side.parameters()) for side in (model, twin)] == [3, 2]
    assert weight_bytes(twin) == weight_bytes(model)
    torch.testing.assert_close(twin(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "share"), [("int8_weights", 0.35), ("int4", 0.25)])
def test_even_experts_that_no_token_reaches_take_less_room(name, share):
    model = build("mixtral")
    changed, coverage = swap(model, name)
    changed(TOKENS[:1, :1])
    assert "model.layers.1.mlp.experts.3.down_proj" in coverage.counters
    assert 0 in coverage.take_calls()
    assert weight_bytes(changed) < share * weight_bytes(model)


@pytest.mark.parametrize("name", ["int8_weights", "int4", "simulate"])
def test_globs_choose_among_the_experts_layers(name):
    model = build("qwen3_moe")
    changed, coverage = swap(model, name, include="experts", exclude="[down_proj,layers.0]")
    assert [*coverage.counters] == [
        f"model.layers.1.mlp.experts.{n}.gate_up_proj" for n in range(4)
    ]
    assert 0 < error(changed(TOKENS).logits, model(TOKENS).logits) < 0.3


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "bart", "t5", "whisper"])
@pytest.mark.parametrize(
    ("name", "most"), [("int8_weights", 0.1), ("int4", 0.9), ("simulate", 0.5)]
)
def test_embeddings_are_quantized_when_asked_and_their_floats_go(architecture, name, most):
    model, inputs = tiny.build(architecture), tiny.inputs(architecture)
    table = model.get_input_embeddings().weight.data_ptr()
    changed, coverage = swap(model, name, embeddings="true")
    assert 0 < error(changed(**inputs).logits, model(**inputs).logits) < most
    assert table not in {weight.data_ptr() for weight in changed.parameters()}
    assert len(coverage.counters) > len(swap(model, name)[1].counters)


def test_an_embedding_that_does_more_than_look_up_is_refused():
    model = tiny.build("llama")
    model.model.embed_tokens.register_forward_hook(lambda _, __, rows: rows + 1)
    with pytest.raises(EvalkitError, match="embed_tokens does more than look rows up"):
        swap(model, "int4", embeddings="true")


def test_what_was_judged_before_swaps_reached_experts_does_not_ship():
    model, (variant,) = build("mixtral"), expand_variants(ConfigLoader(), [["int8"]], {}, {})

    def recipe(choices):
        return Recipe(
            replace(variant, provenances=(Provenance("", sign_weights(model), [], choices),))
        )

    assert (
        fit_recipe(model, [recipe({EXPERTS: "reached"})], None).variant
        == recipe({EXPERTS: "reached"}).variant
    )
    with pytest.raises(EvalkitError, match="when no swap reached this model's experts"):
        fit_recipe(model, [recipe({})], None, stop_loops=False)
