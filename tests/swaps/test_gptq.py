"""Calibrated rounding, and the replay of blocks that feeds it."""

import dataclasses
from pathlib import Path

import pytest
import tiny
import torch
from support import changed, plan, run_here
from swapping import error, swap

from evalkit import EvalkitError
from evalkit.planning.preflight import refuse_several_calibrations
from evalkit.swaps import gptq
from evalkit.swaps.linears import is_linear
from evalkit.swaps.replaying import Replay
from evalkit.swaps.swap import Context
from evalkit_kernels.feedback import Curvature, Grid, damped, round_bands, round_columns

OPTIONS = {"bits": 4, "group": 32, "embeddings": False, "include": [], "exclude": []}


def calibrating(inputs, **more):
    return Context("torch", lambda model: model(**inputs), kept=Path("kept"), **more)


def correlated(size):
    mixing = torch.randn(size, size) * torch.logspace(0, -2, size)
    return damped(mixing @ mixing.T, 0.01)


def test_each_side_of_the_feedback_lowers_the_loss_that_it_is_given():
    torch.manual_seed(0)
    weight, inputs, outputs = torch.randn(64, 96), correlated(96), correlated(64)

    def fit(rows):
        return Grid(torch.full((len(rows), 1), -6.0), torch.full((len(rows), 1), 12.0), 96, levels)

    def loss(values):
        return float(((outputs @ (values - weight)) * ((values - weight) @ inputs)).sum())

    levels, columns, rows = torch.linspace(0, 1, 64), Curvature(inputs), Curvature(outputs)
    nearest = round_columns(weight, fit(weight), Curvature(torch.eye(96)))[1]
    assert (nearest - weight).abs().max() <= 6 / 63 + 1e-6
    one_side = round_columns(weight, fit(weight), columns)[1]
    codes = torch.cat([codes for _, codes in round_bands(weight, fit, columns, rows)])
    both_sides = (-6 + 12 * levels[codes.long()])[rows.order.argsort()]
    assert loss(both_sides) < 0.4 * loss(one_side) < 0.08 * loss(nearest)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_replayed_blocks_get_what_they_got_in_the_whole_model(architecture):
    model, inputs = tiny.build(architecture), tiny.inputs(architecture)
    replay, seen = Replay(model), {}
    for block in replay.blocks.values():
        for layer in filter(is_linear, block.modules()):
            layer.register_forward_pre_hook(
                lambda m, x: seen.setdefault(m, []).append(x[0].clone())
            )
    with replay.recording():
        model(**inputs)
        if model.can_generate():  # twice, since each has a cache of its own
            inputs.pop("decoder_input_ids", None)
            for _ in range(2):
                model.generate(**inputs, max_new_tokens=6, min_new_tokens=6, do_sample=False)
    whole = dict(seen)
    seen.clear()
    for name in replay.blocks:
        replay.run(name)
    assert whole and whole.keys() == seen.keys()
    for layer, calls in whole.items():
        torch.testing.assert_close(seen[layer], calls)


@pytest.mark.parametrize(
    "architecture", ["llama", "gpt2", "mixtral", "bert", "whisper", "wav2vec2"]
)
@pytest.mark.parametrize(("bits", "twin"), [(4, "int4"), (8, "int8_weights")])
def test_it_loses_less_than_nearest_rounding_in_the_same_bytes(architecture, bits, twin):
    routing = {"num_experts_per_tok": 4} if architecture == "mixtral" else {}
    model, inputs = tiny.build(architecture, **routing), tiny.inputs(architecture)
    before = model(**inputs).logits
    ours, coverage = swap(model, "gptq", calibrating(inputs), bits=bits, packed="false")
    nearest, same = swap(model, twin, packed="false")
    assert coverage.counters.keys() == same.counters.keys()
    assert error(ours(**inputs).logits, before) < 0.9 * error(nearest(**inputs).logits, before)
    sizes = ([getattr(m, "packed_bytes", 0) for m in side.modules()] for side in (ours, nearest))
    assert next(sizes) == next(sizes)
    assert torch.equal(model(**inputs).logits, before)


def test_it_holds_one_blocks_moments_at_a_time_and_resumes_at_the_block_where_it_stopped(
    monkeypatch,
):
    model, inputs, rounded = tiny.build("llama"), tiny.inputs("llama"), []
    watching, round_layer, widths = gptq._watching, gptq._round_layer, []
    monkeypatch.setattr(gptq, "_watching", lambda ls: widths.append(len(ls)) or watching(ls))
    monkeypatch.setattr(gptq, "_round_layer", lambda *a: rounded.append(a[0]) or round_layer(*a))

    def stop(stage):
        if "block 3" in stage:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        swap(model, "gptq", calibrating(inputs, report=stop))
    rounded.clear()
    resumed = swap(model, "gptq", calibrating(inputs))[0]
    assert {name.split(".")[2] for name in rounded} == {"2", "3"} and max(widths) == 7
    elsewhere = dataclasses.replace(calibrating(inputs), kept=Path("new"))
    assert torch.equal(resumed(**inputs).logits, swap(model, "gptq", elsewhere)[0](**inputs).logits)


def test_other_weights_than_were_judged_are_refused():
    model, inputs = tiny.build("llama"), tiny.inputs("llama")
    swap(model, "gptq", judged := calibrating(inputs))
    other = calibrating({"input_ids": inputs["input_ids"].flip(1)}, choices=judged.choices)
    with pytest.raises(EvalkitError, match="other weights here than those that were judged"):
        swap(model, "gptq", dataclasses.replace(other, kept=Path("other")))


def test_a_file_of_weights_serves_only_its_own_model_and_grid():
    model, inputs = tiny.build("llama"), tiny.inputs("llama")
    gptq.save_rounded(model, calibrating(inputs), "w.safetensors", OPTIONS)
    saved, fresh = swap(model, "gptq", weights="w.safetensors", group=32)[0], calibrating(inputs)
    assert torch.equal(
        saved(**inputs).logits, swap(model, "gptq", fresh, group=32)[0](**inputs).logits
    )
    with pytest.raises(EvalkitError, match="rounded with bits=4 group=32"):
        swap(model, "gptq", weights="w.safetensors")
    model.lm_head.weight += 0.05
    with pytest.raises(EvalkitError, match="not rounded from this model's lm_head"):
        swap(model, "gptq", weights="w.safetensors", group=32)
    Path("w.safetensors").write_bytes(Path("w.safetensors").read_bytes()[:-9])
    with pytest.raises(EvalkitError, match="holds no weights of gptq"):
        swap(model, "gptq", weights="w.safetensors", group=32)
    with pytest.raises(EvalkitError, match="no samples here"):
        swap(model, "gptq")


@pytest.mark.parametrize("task", ["whisper", "classify", "generate"])
def test_it_calibrates_through_any_task_on_samples_that_the_verdict_leaves_out(trained_keys, task):
    keys = changed(trained_keys(task), "variant=gptq", "variant.gptq.calibration=4", "limit=4")
    (row,) = run_here(*keys, "early_stop=false")
    assert row.verdict != "ERROR" and row.samples == 4, row.reason


@pytest.mark.parametrize("other", ["data=other.txt", "seed=1", "window=20"])
def test_checks_that_would_calibrate_on_different_samples_are_refused(small_model, other):
    keys = [*small_model, "variant=gptq", "variant.gptq.calibration=2"]
    Path("other.txt").write_text("Another text, for another check. " * 40)
    (first,), (second,) = plan(*keys), plan(*changed(keys, other))
    refuse_several_calibrations([first, first])
    with pytest.raises(EvalkitError, match=r"calibrate anew for each check.*variant.gptq.weights="):
        refuse_several_calibrations([first, second])
