import pytest
import tiny
import torch
import transformers
from swapping import error, swap

import evalkit
from evalkit.swaps.merging import _merge
from evalkit.swaps.swap import CallCounter


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def vit():
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
    config = transformers.ViTConfig(**sizes, image_size=16, intermediate_size=48, num_labels=9)
    config.initializer_range = 0.3
    return transformers.ViTForImageClassification(config).eval()


def test_positions_that_are_the_same_merge_with_no_loss_so_their_sizes_must_count():
    model, tiles = vit(), torch.randn(2, 3, 4, 4)
    model.vit.embeddings.position_embeddings.zero_()
    pixels = tiles.repeat(1, 1, 4, 4)
    pixels[..., :4, :4] = 3
    changed, lengths = swap(model, "merge_tokens", share=0.4)[0], []
    changed.vit.layernorm.register_forward_hook(lambda *call: lengths.append(call[2].shape[1]))
    assert error(changed(pixels).logits, model(pixels).logits) < 1e-5
    assert lengths == [1 + 4]


@pytest.mark.parametrize("length", [2, 9, 40])
def test_in_audio_only_neighbours_merge_and_their_sum_is_kept(length):
    hidden = torch.cat([torch.randn(3, length, 8), 1e-3 * torch.eye(length).expand(3, -1, -1)], 2)
    merged, bias = _merge(0.5, CallCounter(), *_merge(0.5, CallCounter(), hidden, None, 0), 0)
    assert merged.shape[1] == -(-length // 4)
    torch.testing.assert_close((merged * bias.exp().view(3, -1, 1)).sum(dim=1), hidden.sum(dim=1))
    owners = merged[..., 8:].argmax(dim=1)
    assert set(owners.diff().flatten().tolist()) <= {0, 1}


@pytest.mark.parametrize(
    "variant", ["merge_tokens", "merge_tokens+merge_silence", "merge_silence+merge_tokens"]
)
def test_no_clip_depends_on_its_batch_and_by_default_half_are_left(variant):
    model, inputs = evalkit.apply(tiny.build("whisper"), variant), tiny.inputs("whisper")
    together = model(**inputs)
    alone = model(**{name: tensor[:1] for name, tensor in inputs.items()})
    assert error(alone.logits, together.logits[:1]) < 1e-5
    whole = 200 if variant == "merge_tokens" else 125 + 11
    assert together.encoder_last_hidden_state.shape[1] == pytest.approx(whole / 2, abs=3)


def test_word_times_and_other_models_are_refused():
    encoder = swap(tiny.build("whisper"), "merge_tokens")[0].get_encoder()
    with pytest.raises(evalkit.EvalkitError, match="loses the words' times"):
        encoder(tiny.inputs("whisper")["input_features"], output_attentions=True)
    with pytest.raises(evalkit.EvalkitError, match="no block of a Whisper encoder or a ViT"):
        swap(tiny.build("bert"), "merge_tokens")
