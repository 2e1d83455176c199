"""From a model and its GGUF file to each tensor's options, and to a file of any mix."""

from pathlib import Path

import pytest
import tiny
import torch
import transformers
from support import SENTENCES

from evalkit import EvalkitError
from evalkit.quantizing.sensitivity import Sensitivity
from evalkit.quantizing.texts import TextCollector
from evalkit.runtimes.runtime import Generation, LogLikelihood
from evalkit.swaps.experts import unstack_all

pytest.importorskip("llama_cpp")
import gguf
from gguf_files import write_gguf

from evalkit.quantizing import rounding
from evalkit.quantizing.gguf_file import GgufFile
from evalkit.quantizing.matching import match_tensors, read_floats


@pytest.fixture
def model(chat_model):
    return transformers.AutoModelForCausalLM.from_pretrained(chat_model).requires_grad_(False)


@pytest.fixture
def texts(chat_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    windows = torch.tensor(tokenizer("\n\n".join(SENTENCES)).input_ids).unfold(0, 24, 24)
    return [LogLikelihood(window[None], torch.arange(24)) for window in windows]


def round_all(file, model, texts, folder="tensors"):
    return rounding.round_tensors(file, model, lambda: texts, Path(folder), 60, lambda **_: None)


def with_weights_of(path, baseline, model):
    """A copy of the model with the values that the file at `path` stands for."""
    twin = transformers.AutoModelForCausalLM.from_pretrained(model.name_or_path).requires_grad_(
        False
    )
    stored = GgufFile(Path(path)).tensors
    for name, pieces in match_tensors(baseline, twin).items():
        values = torch.tensor(gguf.dequantize(stored[name].data, stored[name].tensor_type)).float()
        for piece in pieces:
            piece.layers[0].weight[piece.rows_in_layer] = values[piece.rows_in_file]
    return twin


def kl(model, other, texts):
    tokens = torch.cat([text.input_ids for text in texts])
    old, new = (side(tokens).logits.log_softmax(dim=2) for side in (model, other))
    return float((old.exp() * (old - new)).sum(dim=2).mean())


def test_the_file_loses_less_than_nearest_rounding_and_its_harms_rank_the_tensors(
    chat_model, model, texts
):
    baseline = GgufFile(write_gguf(chat_model, "f32.gguf"))
    menu, unseen = round_all(baseline, model, texts[::2]), texts[1::2]
    baseline.write(Path("ours.gguf"), dict.fromkeys(menu["tensors"], "Q5_0"), Path("tensors"))
    write_gguf(chat_model, "stock.gguf", "Q5_0")
    ours, stock = (with_weights_of(f"{name}.gguf", baseline, model) for name in ("ours", "stock"))
    assert kl(model, ours, unseen) < 0.4 * kl(model, stock, unseen)
    planned = menu["fixed_bytes"] + sum(options[1]["bytes"] for options in menu["tensors"].values())
    assert planned - 192 <= Path("ours.gguf").stat().st_size <= planned
    pairs = []
    for name, options in menu["tensors"].items():
        baseline.write(Path("one.gguf"), {name: "IQ4_NL"}, Path("tensors"))
        pairs.append(
            [options[0]["harm"], kl(model, with_weights_of("one.gguf", baseline, model), unseen)]
        )
    assert torch.tensor(pairs).log().T.corrcoef()[0, 1] > 0.9


def test_the_metadata_is_the_baselines_even_where_it_is_no_utf8(chat_model, model, texts):
    def edit(writer):
        writer.add_array("odd.texts", [b"\xff\xfe", b"ok"])
        writer.add_key_value(
            "odd.bytes", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT8
        )

    baseline = GgufFile(write_gguf(chat_model, "f16.gguf", "F16", edit))
    menu = round_all(baseline, model, texts[:4])
    baseline.write(Path("new.gguf"), dict.fromkeys(menu["tensors"], "Q5_1"), Path("tensors"))
    old, new = (gguf.GGUFReader(name).fields for name in ("f16.gguf", "new.gguf"))
    for name in old.keys() - {"GGUF.kv_count"}:
        assert [*map(bytes, old[name].parts)] == [*map(bytes, new[name].parts)], name
    assert new["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q5_1


def test_small_passes_and_an_interruption_give_the_same_tensors(
    chat_model, model, texts, monkeypatch
):
    baseline = GgufFile(write_gguf(chat_model, "f16.gguf", "BF16"))
    at_once = round_all(baseline, model, texts[:4], "at_once")
    monkeypatch.setattr(rounding, "_PASS_BYTES", 400_000)
    assert len([*rounding._plan_passes(match_tensors(baseline, model))]) > 4
    assert round_all(baseline, model, texts[:4]) == at_once
    kept, lost = sorted(Path("tensors").iterdir())[:2]
    lost.unlink()
    written = kept.stat().st_mtime_ns
    assert round_all(baseline, model, texts[:4]) == at_once and kept.stat().st_mtime_ns == written


def test_stacked_experts_are_found_and_rounded_and_their_router_is_not(texts):
    model = tiny.build("mixtral", vocab_size=400, intermediate_size=64)
    writer, stacks = gguf.GGUFWriter("moe.gguf", "llama"), model.model.layers[1].mlp.experts
    gate, up = stacks.gate_up_proj.chunk(2, dim=1)
    for name, stack in {"gate": gate, "up": up, "down": stacks.down_proj}.items():
        writer.add_tensor(f"blk.1.ffn_{name}_exps.weight", stack.half().contiguous().numpy())
    writer.add_tensor("blk.1.ffn_gate_inp.weight", model.model.layers[1].mlp.gate.weight.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    unstack_all(model)
    menu = round_all(baseline := GgufFile(Path("moe.gguf")), model, texts[:8])
    assert len(menu["tensors"]) == 3 and all(o[0]["harm"] > 0 for o in menu["tensors"].values())
    baseline.write(Path("new.gguf"), dict.fromkeys(menu["tensors"], "Q8_0"), Path("tensors"))
    new = GgufFile(Path("new.gguf")).tensors["blk.1.ffn_up_exps.weight"]
    values = torch.tensor(gguf.dequantize(new.data, new.tensor_type))
    torch.testing.assert_close(values, up, atol=0.02, rtol=0)
    assert read_floats(baseline.tensors[new.name], slice(None)).shape == (4 * 64, 32)


def test_a_baseline_of_other_weights_or_a_quantized_one_is_refused(chat_model, model):
    with pytest.raises(EvalkitError, match=r"quantized already \(Q8_0\)"):
        match_tensors(GgufFile(write_gguf(chat_model, "q8.gguf", "Q8_0")), model)
    for weight in model.parameters():
        weight *= 1.01
    with pytest.raises(EvalkitError, match="has other weights than the model"):
        match_tensors(GgufFile(write_gguf(chat_model, "f16.gguf", "F16")), model)


def test_texts_come_from_generation_and_a_long_one_keeps_both_ends(model):
    collector, prompt = TextCollector(model), torch.tensor([[5, 6, 7]])
    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    written = collector.generate(Generation(inputs, 1, 4, [], 0))[0]
    collector.log_likelihood(LogLikelihood(torch.arange(5000)[None], torch.tensor([9, 2500, 4000])))
    short, long = collector.texts
    assert short.input_ids.tolist() == [[5, 6, 7, *written[0].tolist()]]
    assert short.places.tolist() == [2, 3, 4, 5, 6]
    assert long.input_ids[0, long.places].tolist() == [9, 4000] and long.input_ids.numel() == 2048


def test_a_huge_input_channel_counts_against_types_with_long_blocks():
    torch.manual_seed(0)
    layer, sums = torch.nn.Linear(256, 8).requires_grad_(False), []
    layer.weight[:, 0] = 0
    for peak in (1, 300):
        inputs = torch.randn(1, 401, 256) * torch.tensor([peak, *[1] * 255])
        sums.append(measured := Sensitivity([layer], is_table=False))
        measured.add(layer, inputs, torch.randn(1, 401, 8))
    even, spiked = ({kind.kind.name for kind in rounding._choose_types(256, [s])} for s in sums)
    assert spiked - even == {"IQ4_NL", "Q5_0", "Q5_1"} and "Q8_0" in even
    assert sums[1].input_rounding[256] > 1000 * sums[0].input_rounding[256]
