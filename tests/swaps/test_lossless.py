import pytest
import tiny
import torch
import torch.nn.functional as F
from support import HONEST, plan
from swapping import WIDE, error, prefer_our_kernels, swap

import evalkit
from evalkit.guards.snapshots import weight_checksums
from evalkit.runtimes.swapping import copy_sharing_weights, weight_bytes
from evalkit.swaps import choosing
from evalkit.swaps.lossless import lossless as add_lossless
from evalkit.swaps.swap import Context
from evalkit_kernels import floats_cpu


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def prefer(monkeypatch):
    return prefer_our_kernels(monkeypatch)


def lossless(model, name="lossless", choices=None):
    return swap(model, name, Context(choices={} if choices is None else choices))


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_it_changes_nothing_but_rounding_and_leaves_the_baseline_alone(architecture):
    is_wide = architecture in tiny.CAUSAL.keys() - {"bloom", "opt", "gpt2"}
    model, inputs = tiny.build(architecture, **WIDE if is_wide else {}), tiny.inputs(architecture)
    before, weights = model(**inputs).logits, weight_checksums(model)
    changed, coverage = lossless(model)
    kept = inputs.get("attention_mask", torch.ones(before.shape[:2])).bool()
    assert error(changed(**inputs).logits[kept], before[kept]) < 2e-5
    assert coverage.take_calls() == [1] and "packed_linears" in coverage.notes[0]
    assert torch.equal(model(**inputs).logits, before) and weight_checksums(model) == weights


def test_every_kernel_of_a_llama_runs(monkeypatch):
    model, used = tiny.build("llama", **WIDE).bfloat16().float(), set()
    for name in ("attention", "rotate", "rmsnorm"):
        kernel = getattr(floats_cpu, name)
        monkeypatch.setattr(floats_cpu, name, lambda *a, f=kernel, **k: used.add(f) or f(*a, **k))
    changed, inputs = lossless(model, choices=(choices := {}))[0], tiny.inputs("llama")
    assert not used and weight_bytes(changed) == weight_bytes(model)
    assert error(changed(**inputs).logits[1], model(**inputs).logits[1]) < 2e-5
    assert len(used) == 3 and {"halved", "fused"} <= set(choices.values())
    assert weight_bytes(changed) > 1.3 * weight_bytes(model)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2", "t5", "bart", "whisper"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}])
def test_generate_gives_the_same_tokens_as_rows_end(architecture, options):
    model = tiny.build(
        architecture, **{"init_std": 0.3} if architecture in ("bart", "whisper") else {}
    )
    inputs = {"input_ids": torch.randint(3, 99, (6, 5)), "attention_mask": torch.ones(6, 5).long()}
    inputs["attention_mask"][0, :2] = 0
    if architecture == "whisper":
        inputs, options = (
            {"input_features": 3 * torch.randn(6, 8, 400)},
            options | {"force_unique_generate_call": True},
        )
    changed, sizes = lossless(model)[0], set()
    changed.get_output_embeddings().register_forward_pre_hook(lambda _, x: sizes.add(len(x[0])))

    def generate(side, ends):
        torch.manual_seed(1)
        return side.generate(
            **inputs, **options, max_new_tokens=70, eos_token_id=ends, pad_token_id=0
        )

    said = generate(model, [99])  # no such token, so no row ends before its end is picked
    ends = [int(said[1, 7]), int(said[4, 12])]
    assert torch.equal(generate(changed, ends), generate(model, ends))
    if architecture in ("llama", "gemma3_text"):  # the others' rows may all say the same
        assert (len(sizes) > 1) == ("num_beams" not in options)


def test_a_cache_that_is_handed_back_is_whole_and_can_be_cut():
    model, prompt = tiny.build("llama"), torch.randint(3, 99, (2, 5))
    options = {"max_new_tokens": 9, "return_dict_in_generate": True, "eos_token_id": 98}
    logits = []
    for side in (model, lossless(model)[0]):
        cache = next(v for v in side.generate(prompt, **options).values() if hasattr(v, "crop"))
        cache.crop(-4)
        logits.append(side(prompt[:, :1], past_key_values=cache).logits)
    assert error(*logits) < 2e-5


def test_it_takes_what_lossy_swaps_leave_wherever_it_is_written():
    model, inputs = tiny.build("llama", **WIDE), tiny.inputs("llama")
    for lossy in ("int8_weights", "fast_exp", "drop_layers", "torchao"):
        alone, both = (
            evalkit.apply(copy_sharing_weights(model), name)(**inputs).logits[1]
            for name in (lossy, f"lossless+{lossy}")
        )
        assert error(both, alone) < error(alone, model(**inputs).logits[1]) / 2
    (job,) = plan("variant=lossless+int8+compile", "limit=2")
    assert [step.name for step in job.variant.steps] == ["int8", "lossless", "compile"]


@pytest.mark.parametrize("op", ["linear", "rmsnorm", "attention"])
def test_it_leaves_a_users_kernel_in_place(op):
    changed, coverage = swap(
        tiny.build("llama", **WIDE), "custom", kernel=f"{HONEST}:{op}", replaces=op
    )

    add_lossless(changed, Context())
    changed(**tiny.inputs("llama"))
    assert all(coverage.take_calls())


def test_a_norm_whose_weight_is_only_for_show_takes_any_width():
    class WeightlessRMSNorm(torch.nn.Module):
        weight, eps = torch.ones(8), 1e-6

        def forward(self, x):
            return F.rms_norm(x, x.shape[-1:], eps=self.eps)

    model, x = torch.nn.Sequential(torch.nn.Linear(4, 5), WeightlessRMSNorm()), torch.randn(3, 4)
    torch.testing.assert_close(lossless(model, "quick_ops")[0](x), model(x))


def test_a_piece_that_does_not_help_is_left_out(prefer):
    prefer.reverse()
    model = tiny.build("bert")
    changed, coverage = lossless(model)
    assert coverage.notes == ["kept: nothing, as no piece helps here"]
    assert [type(layer) for layer in changed.modules()] == [
        type(layer) for layer in model.modules()
    ]


def test_choices_are_replayed_without_timing_or_refused(monkeypatch):
    model, choices = tiny.build("llama"), {}
    lossless(model, choices=choices)
    monkeypatch.setattr(choosing, "_timed", {})
    monkeypatch.setattr(choosing, "_fastest", lambda _: pytest.fail("it timed"))
    assert "fused_projections" in lossless(model, choices=dict(choices))[1].notes[0]
    monkeypatch.setattr("evalkit.swaps.packed.has_onednn", lambda _: False)
    with pytest.raises(evalkit.EvalkitError, match=r"onednn was chosen .* cannot run here"):
        lossless(model, choices=choices)


def test_the_timer_keeps_torch_unless_another_way_is_clearly_faster(monkeypatch):
    monkeypatch.undo()
    clock = [0.0]
    monkeypatch.setattr(choosing.time, "perf_counter", lambda: clock[0])

    def ways(**seconds):
        return {n: lambda s=s: lambda: clock.append(clock.pop() + s) for n, s in seconds.items()}

    assert choosing._fastest(ways(torch=1, native=0.97)) == "torch"
    assert choosing._fastest(ways(torch=1, native=0.5, onednn=0.49)) == "native"


def test_the_shortlist_is_exact_and_the_rest_is_int8():
    model, inputs = tiny.build("llama"), tiny.inputs("llama")
    exact, rough = (
        model(**inputs).logits,
        swap(model, "int8", include="lm_head")[0](**inputs).logits,
    )
    found = swap(model, "shortlist", margin=1)[0](**inputs).logits
    near = rough >= rough.amax(dim=-1, keepdim=True) - 1
    assert 0.01 < near.float().mean() < 0.5
    torch.testing.assert_close(found, torch.where(near, exact, rough))
