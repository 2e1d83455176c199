import re

import pytest
import tiny
import torch
from support import HONEST
from swapping import TORCH, error, swap
from torch import nn

import evalkit
from evalkit import EvalkitError
from evalkit.config.loader import ConfigLoader
from evalkit.config.variants import expand_variants
from evalkit.errors import MisfitError
from evalkit.guards.snapshots import sum_bytes, weight_checksums
from evalkit.runtimes.swapping import apply_variant, weight_bytes
from evalkit.swaps.drop_layers import find_stacks
from evalkit.swaps.swap import Context
from evalkit.swaps.tensors import plain_parts


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


# The most that the logits may move, and the architectures that must refuse the swap.
NO_GELU = {"llama", "qwen2", "qwen3", "mistral", "phi3", "mixtral", "opt", "t5", "bloom"}
NO_PART = {"attention": {"bloom", "t5", "wavlm"}, "mlp": {"mixtral"}}
SWAPS = {
    "int8": (0.2, set()),
    "gelu_tanh": (0.01, NO_GELU),
    "gelu_sigmoid": (0.2, NO_GELU),
    "relu": (2, {"opt", "t5", "bloom"}),
    "drop_layers": (2, set()),
    "int8_weights": (0.1, set()),
    "int4": (0.9, set()),
    "hard_silu": (0.5, set(tiny.ARCHITECTURES) - NO_GELU | {"opt", "t5", "bloom"}),
    "fused_norm": (1e-5, set()),
    "fast_exp": (0.02, {"bloom", "wavlm"}),
    "fp16": (0.02, set()),
    "bf16": (0.1, set()),
    "merge_silence": (0.1, set(tiny.ARCHITECTURES) - {"whisper"}),
    "crop_audio": (1, set(tiny.ARCHITECTURES) - {"whisper"}),
}


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_each_swap_runs_and_leaves_the_baseline_alone_or_refuses_by_name(architecture):
    # Each token takes every expert: one that went to another would move far more than by rounding.
    routing = {"num_experts_per_tok": 4} if architecture == "mixtral" else {}
    model, inputs = tiny.build(architecture, **routing), tiny.inputs(architecture)
    before, weights = model(**inputs).logits, weight_checksums(model)
    for name, (most, refusing) in SWAPS.items():
        if architecture in refusing:
            with pytest.raises(
                EvalkitError, match=f"{name}: it matches nothing: this model has no"
            ):
                swap(model, name)
            continue
        changed, coverage = swap(model, name)
        if (name, architecture) == ("fast_exp", "gemma2"):
            with pytest.raises(EvalkitError, match="soft-capped"):
                changed(**inputs)
            continue
        assert error(changed(**inputs).logits, before) < most, name
        assert any(coverage.take_calls()), name
    assert torch.equal(model(**inputs).logits, before)
    assert weight_checksums(model) == weights


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_an_exact_custom_kernel_changes_nothing_or_is_refused_by_name(architecture):
    model, inputs = tiny.build(architecture), tiny.inputs(architecture)
    before, refusals = model(**inputs).logits, {}
    for op in ("linear", "layernorm", "rmsnorm", "attention"):
        try:
            changed, coverage = swap(model, "custom", kernel=f"{HONEST}:{op}", replaces=op)
            assert error(changed(**inputs).logits, before) < 1e-4, op
            assert any(coverage.take_calls()), op
        except EvalkitError as refusal:
            refusals[op] = str(refusal)
    assert "has no" in refusals.pop("layernorm" if "layernorm" in refusals else "rmsnorm")
    expected = {
        "gemma2": "soft-capped",
        "bloom": "attention interface",
        "wavlm": "attention interface",
    }
    assert list(refusals) == ["attention"] * (architecture in expected)
    assert expected.get(architecture, "") in refusals.get("attention", "")


@pytest.mark.parametrize("name", ["int4", "int8", "int8_weights", "simulate", "torchao", "custom"])
def test_a_swap_is_refused_until_it_leaves_out_experts_of_an_unknown_layout(name):
    model = tiny.build("mixtral")
    for layer in model.model.layers:  # no name gives them away
        layer.mlp.bank = layer.mlp._modules.pop("experts")
        del layer.mlp.bank.is_transposed
    options = {"kernel": f"{HONEST}:linear", "replaces": "linear"} if name == "custom" else {}
    for selected in ({}, {"include": "layers.1"}, {"include": "bank"}, {"exclude": "layers.0"}):
        with pytest.raises(MisfitError, match=r"are 79% of the weights.* exclude=\[.*bank\]"):
            swap(model, name, **options, **selected)
    for selected in ({"exclude": "bank"}, {"include": "self_attn"}):
        assert "not reached: the experts" in swap(model, name, **options, **selected)[1].notes[0]


def test_experts_that_lie_end_to_end_in_one_matrix_are_noticed_too():
    model = tiny.build("mixtral")
    for layer in model.model.layers:
        layer.mlp.experts = torch.nn.ParameterDict({"w1": torch.ones(4 * 48, 32)})
    with pytest.raises(MisfitError, match="cannot reach the experts"):
        swap(model, "int8")


def test_int8_reaches_conv1d_and_counts_the_tied_head_once():
    model = tiny.build("gpt2")
    changed, coverage = swap(model, "int8")
    assert len(coverage.counters) == 4 * 4 + 1
    changed(**tiny.inputs("gpt2"))
    assert weight_bytes(model) == sum(4 * weight.numel() for weight in model.parameters())
    share = weight_bytes(changed.transformer.h) / weight_bytes(model.transformer.h)
    assert 0.25 < share < 0.4


def test_modules_that_are_read_but_never_called_show_in_the_coverage():
    changed, coverage = swap(tiny.build("wavlm"), "int8")
    changed(**tiny.inputs("wavlm"))
    idle = [name for name, counter in coverage.counters.items() if not counter.calls]
    assert any(name.endswith("q_proj") for name in idle)


def test_an_activation_that_is_called_as_a_function_is_reported():
    assert "WhisperEncoder calls gelu" in swap(tiny.build("whisper"), "gelu_tanh")[1].notes[0]


def test_globs_aim_a_swap_and_a_typo_is_an_error():
    model = tiny.build("llama")
    _, coverage = swap(model, "int8", include="[mlp]", exclude="[layers.0,down_proj]")
    assert len(coverage.counters) == 3 * 2
    with pytest.raises(EvalkitError, match="include=mpl matches no linear layer"):
        swap(model, "int8", include="mpl")


@pytest.mark.parametrize(("block", "part"), [(0, "block"), (1, "block"), (0, "attention")])
@pytest.mark.parametrize("architecture", [*tiny.CAUSAL, *tiny.SEQ2SEQ])
def test_after_a_drop_cached_and_uncached_decoding_agree(architecture, block, part):
    if part == "attention" and architecture in NO_PART[part]:
        pytest.skip("refused, as another test shows")
    changed, _ = swap(tiny.build(architecture), "drop_layers", layers=[block], part=part)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "output_logits": True}
    tokens = tiny.inputs(architecture)["input_ids"]
    cached, plain = (
        torch.stack(
            changed.generate(tokens, use_cache=c, return_dict_in_generate=True, **options).logits
        )
        for c in (True, False)
    )
    assert error(cached, plain) < 1e-4


@pytest.mark.parametrize("architecture", ["gemma3_text", "t5", "wavlm", "gpt2"])
def test_dropping_the_first_block_equals_making_it_the_identity(architecture):
    model, inputs = tiny.build(architecture), tiny.inputs(architecture)
    dropped = swap(model, "drop_layers", layers=[0])[0](**inputs).logits

    def skip(_, args, output):
        return (args[0], *output[1:]) if isinstance(output, tuple) else args[0]

    for stack in find_stacks(model).values():
        stack[0].register_forward_hook(skip)
    assert error(dropped, model(**inputs).logits) < 1e-5


@pytest.mark.parametrize("part", NO_PART)
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_dropping_a_part_equals_zeroing_its_last_layer(architecture, part):
    model, inputs = tiny.build(architecture), tiny.inputs(architecture)
    if architecture in NO_PART[part]:
        with pytest.raises(EvalkitError, match=r"experts|drop the whole block"):
            swap(model, "drop_layers", layers=[1], part=part)
        return
    for layer in model.modules():
        if getattr(layer, "bias", None) is not None:
            layer.bias.normal_(0, 0.1)
    changed, coverage = swap(model, "drop_layers", layers=[1], part=part)
    dropped = changed(**inputs).logits
    assert all(coverage.take_calls()) and coverage.weights > 0
    assert error(dropped, model(**inputs).logits) > 1e-3
    last = {
        "attention": r"(?<!encoder_)(attn|attention)\.(o_proj|out_proj|c_proj|dense|output.dense|out_lin)$",
        "mlp": r"(down_proj|fc2|mlp.c_proj|dense_4h_to_h|wo|^output.dense|lin2|output_dense)$",
    }
    for stack in find_stacks(model).values():
        (layer,) = (m for name, m in stack[1].named_modules() if re.search(last[part], name))
        layer.register_forward_hook(lambda _, args, output: 0 * output)
    assert error(dropped, model(**inputs).logits) < 1e-5


@pytest.mark.parametrize(
    "name", ["int8", "int8_weights", "int4", "hard_silu", "fused_norm", "fast_exp"]
)
def test_the_triton_back_end_gives_what_the_torch_one_does(name):
    pytest.importorskip("triton")
    model, inputs = tiny.build("llama", num_hidden_layers=1), tiny.inputs("llama")
    options = {"packed": "false"} if name in ("int8_weights", "int4") else {}
    expected = swap(model, name, **options)[0](**inputs).logits
    device = "cuda" if torch.cuda.is_available() else "cpu"
    changed, coverage = swap(model.to(device), name, Context("triton"))
    result = changed(**{key: value.to(device) for key, value in inputs.items()}).logits.cpu()
    assert error(result, expected) < (0.05 if name == "int8" else 1e-4)  # int8 may have 7 bits
    assert "Triton" in coverage.notes[-1]


@pytest.mark.parametrize(
    ("name", "share"),
    [("int8_weights", 1 / 4), ("int4", 1 / 8), ("bf16", 1 / 2), ("torchao", 1 / 4)],
)
def test_a_variant_stores_what_its_name_says(name, share):
    model = tiny.build("gpt2", hidden_size=256, num_hidden_layers=1)
    changed, _ = swap(model, name)
    assert error(changed(**tiny.inputs("gpt2")).logits, model(**tiny.inputs("gpt2")).logits) < 0.2
    stored = weight_bytes(changed.transformer.h) / weight_bytes(model.transformer.h)
    assert share <= stored < share + 0.03


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int8", "drop_layers", "hard_silu", "torchao"])
def test_compiling_on_top_of_another_swap_settles(name):
    graphs, inputs = [], tiny.inputs("llama")
    plain, coverage = swap(tiny.build("llama", num_hidden_layers=2), name)
    (compiling,) = expand_variants(ConfigLoader(), [["compile"]], {}, {})
    expected = plain(**inputs).logits
    coverage.take_calls()
    torch.compiler.reset()
    changed = apply_variant(plain, compiling, TORCH)[0]
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        for _ in range(2):  # as a side rehearses it
            changed(**inputs)
        first = len(graphs)
        results = [changed(**inputs).logits for _ in range(3)]
    assert 0 < first == len(graphs)
    assert error(results[-1], expected) < 1e-4 and all(coverage.take_calls())


def test_smoothing_tames_an_outlier_channel():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(200, 64)
    x[:, 3] *= 300
    model[0].weight[:, 3] /= 300
    context = Context("torch", lambda own: own(x[100:]))
    plain, smooth = (swap(model, "int8", context, smoothing=s)[0] for s in ("null", 0.5))
    assert error(smooth(x[:100]), model(x[:100])) < error(plain(x[:100]), model(x[:100])) / 5


def test_torchao_says_which_layers_it_left_alone_and_names_an_unknown_config():
    model = tiny.build("llama")
    options = {"config": "Int4WeightOnlyConfig", "arguments": "{group_size:256}"}
    with pytest.raises(EvalkitError, match="matches nothing"):
        swap(model, "torchao", **options)
    with pytest.raises(EvalkitError, match="did you mean Int8WeightOnlyConfig"):
        swap(model, "torchao", config="Int8WeightOnly")


@pytest.mark.parametrize("name", ["merge_silence", "crop_audio"])
def test_a_shortened_clip_does_not_depend_on_its_batch(name):
    changed, inputs = swap(tiny.build("whisper"), name, margin=0.2)[0], tiny.inputs("whisper")
    alone = changed(**{key: value[:1] for key, value in inputs.items()}).logits
    assert error(changed(**inputs).logits[:1], alone) < 1e-5


def test_merging_with_a_stride_of_one_is_exact():
    model, inputs = tiny.build("whisper"), tiny.inputs("whisper")
    exact = swap(model, "merge_silence", stride=1, margin=0.2)[0]
    assert error(exact(**inputs).logits, model(**inputs).logits) < 1e-5


def test_a_class_is_replaced_by_a_function_or_by_a_module(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\n"
        "def twice(module, x):\n    return 2 * module(x)\n"
        "class Twice(nn.Module):\n"
        "    def __init__(self, old):\n        super().__init__()\n        self.old = old\n"
        "    def forward(self, x):\n        return 2 * self.old(x)\n"
    )
    model, inputs = tiny.build("llama"), tiny.inputs("llama")
    results = []
    for name in ("twice", "Twice"):
        changed, coverage = swap(model, "custom", kernel=f"mine.py:{name}", replaces="LlamaMLP")
        results.append(changed(**inputs).logits)
        assert coverage.take_calls() == [1] * 4
    for layer in model.model.layers:
        layer.mlp.down_proj.weight = nn.Parameter(2 * layer.mlp.down_proj.weight)
    assert max(error(result, model(**inputs).logits) for result in results) < 1e-5


def test_a_class_that_is_called_with_keywords_is_guarded_too(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def f(module, hidden_states, **options):\n    return module(hidden_states.mul_(2), **options)\n"
    )
    changed, _ = swap(tiny.build("llama"), "custom", kernel="mine.py:f", replaces="LlamaAttention")
    with pytest.raises(EvalkitError, match=r"changes its input \(argument hidden_states"):
        changed(**tiny.inputs("llama"))


def test_a_model_function_gets_the_coverage_of_what_it_changed(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\n"
        "def one_relu(model):\n    model.model.layers[1].mlp.act_fn = nn.ReLU()\n    return model\n"
        "def nothing(model):\n    return model\n"
    )
    model = tiny.build("llama")
    _, coverage = swap(model, "custom", kernel="mine.py:one_relu")
    assert list(coverage.counters) == ["model.layers.1.mlp.act_fn"]
    with pytest.raises(EvalkitError, match="matches nothing"):
        swap(model, "custom", kernel="mine.py:nothing")
    with pytest.raises(EvalkitError, match="replaces=activation"):
        swap(model, "custom", kernel=f"{HONEST}:gelu")
    with pytest.raises(EvalkitError, match=r"must take \(x, weight, bias\)"):
        swap(model, "custom", kernel=f"{HONEST}:gelu", replaces="linear")


def test_suppressing_by_index_gives_the_same_scores():
    model = tiny.build("llama")
    model.generation_config.update(suppress_tokens=[5, 7, 500], begin_suppress_tokens=[9])
    options = {"max_new_tokens": 3, "output_scores": True, "return_dict_in_generate": True}
    before = torch.stack(model.generate(**tiny.inputs("llama"), **options).scores)
    evalkit.apply(model, "quick_suppress")
    after = torch.stack(model.generate(**tiny.inputs("llama"), **options).scores)
    assert torch.equal(before, after) and after[:, 0].isinf().sum(dim=1).tolist() == [3, 2, 2]


def test_a_copy_does_not_decode_with_the_originals_compiled_call():
    model = tiny.build("llama")
    model.get_compiled_call(None)
    changed, coverage = swap(model, "relu")
    with torch.compiler.set_stance("force_eager"):
        changed.get_compiled_call(None)(**tiny.inputs("llama"))
    assert all(coverage.take_calls())


def test_gemmas_norm_keeps_its_offset_in_bfloat16():
    model = tiny.build("gemma2").bfloat16()
    model.model.norm.weight.fill_(20)
    changed, _ = swap(model, "fused_norm")
    x = torch.randn(3, 32).bfloat16()
    assert error(changed.model.norm(x).float(), model.model.norm(x).float()) < 0.01


@pytest.mark.parametrize("pack", ["to_mkldnn()", "to_sparse_csr()", "to_sparse()"])
def test_a_kernel_may_keep_an_opaque_weight_on_its_module(tmp_path, pack):
    (file := tmp_path / "packs.py").write_text(
        "import torch\n"
        "class Packed(torch.nn.Module):\n"
        "    def __init__(self, layer):\n"
        "        super().__init__()\n"
        f"        self.register_buffer('packed', layer.weight.{pack})\n"
        "    def forward(self, x):\n"
        "        return x @ self.packed.to_dense().T\n"
        "def pack(model):\n"
        "    model.lm_head = Packed(model.lm_head)\n"
        "    return model\n"
    )
    model, inputs = tiny.build("llama"), tiny.inputs("llama")
    changed, _ = swap(model, "custom", kernel=f"{file}:pack")
    assert error(changed(**inputs).logits, model(**inputs).logits) < 1e-5
    assert weight_bytes(changed) >= weight_bytes(model)
    assert weight_checksums(changed) == weight_checksums(changed) != weight_checksums(model)


def test_the_checksum_sees_an_edit_inside_a_tensor_subclass():
    changed, _ = swap(tiny.build("llama"), "torchao", config="Int8WeightOnlyConfig")
    before = weight_checksums(changed)
    next(plain_parts(changed.lm_head.weight))[0, 0] ^= 1
    assert weight_checksums(changed) != before


def test_a_gpus_checksum_sees_two_bytes_trade_places():
    raw = torch.arange(10_000).to(torch.uint8)
    traded = raw.clone()
    traded[[3, 4]] = raw[[4, 3]]
    assert not torch.equal(sum_bytes(raw), sum_bytes(traded))
