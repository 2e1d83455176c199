"""Untimed generation does less work, and writes the same tokens."""

import pytest
import tiny
import torch
from support import changed, run_here
from swapping import swap

from evalkit.runtimes import torch_model
from evalkit.runtimes.runtime import Generation
from evalkit.runtimes.torch_model import TorchRuntime

END = 2


def request():
    """Prompts of several lengths that begin alike. Two are equal, and some stop at a string."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(3, 99, (6, 24), generator=generator)
    mask = torch.arange(24) >= torch.tensor([0, 5, 9, 9, 12, 2])[:, None]
    for row, is_real in zip(tokens, mask, strict=True):
        row[is_real.nonzero()[:8, 0]] = torch.arange(10, 18)
    tokens[3] = tokens[2]
    inputs = {"input_ids": tokens * mask, "attention_mask": mask.long()}
    return Generation(inputs, 1, 16, [END], END, lambda written: written[-1] % 7 == 0)


@torch.inference_mode()
def generate(model, takes_shortcuts):
    runtime, work = TorchRuntime(model), []
    runtime.takes_shortcuts = takes_shortcuts
    embeddings = model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, given, __: work.append(given[0].numel())):
        return runtime.generate(request())[0].tolist(), work


@pytest.mark.parametrize("architecture", [*tiny.CAUSAL, *tiny.SEQ2SEQ])
def test_every_architecture_writes_the_same_and_is_left_as_it_was(architecture):
    model = tiny.build(architecture)
    before = [dict(vars(layer)) for layer in model.modules()]
    assert generate(model, True)[0] == generate(model, False)[0]
    assert [vars(layer).keys() for layer in model.modules()] == [old.keys() for old in before]


@pytest.mark.parametrize("variant", ["lossless", "kv_cache", "preallocated_cache", "drop_layers"])
def test_swaps_write_the_same_and_stay_in_place(variant):
    model = swap(tiny.build("llama"), variant)[0]
    plain = generate(model, False)
    assert generate(model, True)[0] == plain[0] and generate(model, False) == plain


def test_no_work_goes_to_padding_a_shared_prefix_or_a_finished_row():
    rows, work = generate(tiny.build("llama"), True)
    lengths = [row.index(END) if END in row else len(row) for row in rows]
    assert len({*lengths}) > 2
    assert work[:6] == [8, 16, 11, 7, 4, 14]
    # A row takes one more step after its last token, in which it is seen to have ended.
    assert sum(work[6:]) <= sum(lengths) < (len(work) - 6) * len(rows)


@pytest.mark.parametrize(
    ("more", "calls"),
    [([], 2 * 10), (["timing.pairs=12"], 0), (["baseline=int8"], 0), (["shapes=tested"], 0)],
)
def test_timed_batches_and_lossy_baselines_take_none(
    trained_keys, monkeypatch, tmp_path, more, calls
):
    taken, usual = [], torch_model.taking_shortcuts
    monkeypatch.setattr(
        torch_model, "taking_shortcuts", lambda model: taken.append(1) or usual(model)
    )
    keys = changed(trained_keys("generate"), "variant=int8_weights", f"cache_dir={tmp_path}", *more)
    assert (run_here(*keys)[0].verdict, len(taken)) == ("APPROVED", calls)
