"""No choice of baseline, labels or checkpoint may hide a leak or a loss."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import trained
import transformers
import yaml
from support import changed, plan, run_here, value_of, write_rows

from evalkit.scoring.mixed_labels import describe_mixed_labels
from evalkit.store.identity import baseline_id

QUICK = ["timing.enabled=false", "min_speedup=0"]
KERNELS = """\
import torch.nn.functional as F
def sharper(x, weight, bias):
    return 8 * F.linear(x, weight, bias)
def blunter(x, weight, bias):
    return F.linear(x, weight, bias) / 8
def exact(x, weight, bias):
    return F.linear(x, weight, bias)
def drops_the_last_two(x, weight, bias):
    logits = F.linear(x, weight, bias)
    # Each row is off by the same share, so that no shape stands out.
    logits[:, -2:] = -100 * logits.norm(dim=-1, keepdim=True)
    return logits
"""


def custom(name, include):
    Path("k.py").write_text(KERNELS)
    options = f"kernel=k.py:{name}", "replaces=linear", f"include={include}"
    return [f"variant.custom.{option}" for option in options]


@pytest.fixture
def blunted(trained_keys):
    """The keys of a model whose logits are an eighth of those of the model in `sharp`."""
    keys = changed(trained_keys("perplexity"), *QUICK, "limit=16", "rule=exact")
    shutil.copytree(value_of(keys, "model"), "sharp")
    model = transformers.AutoModelForCausalLM.from_pretrained(shutil.copytree("sharp", "blunt"))
    model.model.norm.weight.data /= 8
    model.save_pretrained("blunt")
    return changed(keys, "model=blunt")


@pytest.mark.parametrize(
    "sides",
    [
        "variant=custom baseline=lossless",
        "variant=custom baseline=int8_weights",
        "variant=custom baseline=int8_weights timing.resident=one",
        "variant=custom baseline=checkpoint baseline.checkpoint.path=sharp",
        "variant=checkpoint+custom variant.checkpoint.path=blunt model=sharp",
    ],
)
def test_an_implausible_gain_is_doubted_beside_any_baseline(blunted, sides):
    (row,) = run_here(*changed(blunted, *sides.split()), *custom("sharper", "lm_head"))
    assert row.verdict == "INCONCLUSIVE" and "too much to believe" in row.reason, row.reason


@pytest.mark.parametrize(
    "sides",
    [
        "variant=custom model=sharp baseline=custom baseline.custom.kernel=k.py:blunter "
        "baseline.custom.replaces=linear baseline.custom.include=lm_head",
        "variant=checkpoint+custom variant.checkpoint.path=sharp",
    ],
)
def test_an_honest_kernel_may_beat_a_worse_baseline(blunted, sides):
    (row,) = run_here(*changed(blunted, *sides.split()), *custom("exact", "lm_head"))
    assert row.verdict == "APPROVED" and row.loss < -5, row.reason


def test_a_calibrated_baselines_cache_follows_its_windows(small_model):
    (job,) = plan(*small_model, "baseline=int8", "baseline.int8.smoothing=0.5")
    changes = [{}, {"seed": 1}, {"calibration": 3}]
    jobs = [replace(job, data=replace(job.data, **change)) for change in changes]
    jobs.append(replace(job, draw=replace(job.draw, fingerprint="another text")))
    assert len({baseline_id(job) for job in jobs}) == len(jobs)


def test_a_kernel_that_loses_two_swapped_classes_is_not_approved(trained_keys):
    keys, count = changed(trained_keys("image"), *QUICK), len(trained.CUES)
    source = Path(value_of(keys, "data"))
    numbers = dict(zip(trained.CUES, [*range(count - 2), count - 1, count - 2], strict=True))
    rows = [json.loads(line) for line in source.read_text().splitlines()]
    rows = [
        {"id": n, "image": str(source.parent / row["image"]), "label": numbers[row["label"]]}
        for n, row in enumerate(rows)
    ]
    keys = [*keys, "variant=custom", *custom("drops_the_last_two", "classifier")]
    (named,) = run_here(*keys)
    (row,) = run_here(*changed(keys, f"data={write_rows('numbers.jsonl', rows)}"))
    assert named.loss > 15 and row.loss <= 0 and row.verdict == "INCONCLUSIVE", row.reason
    assert f"{count - 2} ({trained.CUES[-2]}) as {count - 1} ({trained.CUES[-1]})" in row.reason
    assert "labels=[...]" in row.reason


def test_compare_sees_swapped_labels_too(cli):
    rows = [{"id": n, "reference": "012354"[n % 6], "prediction": str(n % 6)} for n in range(900)]
    files = write_rows("a.jsonl", rows), write_rows("b.jsonl", rows)
    said = cli("compare", *files, "--metric=accuracy", "--format=json", code=4).out
    assert "'4' as '5', '5' as '4'" in json.loads(said)["reason"]


@pytest.mark.parametrize(
    ("written", "form"),
    [("abdc", "{}"), ("bcad", "{}"), ("abce", "{}"), ("bacd", "{} at 1: Ann")],
    ids=["swapped", "rotated", "skipping one", "entities"],
)
def test_labels_are_mixed_up_in_any_order_and_despite_errors(written, form):
    truth = np.arange(400) % 4
    said = np.where(np.arange(400) % 13, truth, (truth + 1) % 4)
    pair = [
        [form.format(names[n]) for n in row] for names, row in ((written, truth), ("abcd", said))
    ]
    if form != "{}":
        pair = [[[entity] for entity in side] for side in pair]
    message = describe_mixed_labels(*pair, list("abcde"))
    assert message.count(") as ") == sum(a != b for a, b in zip(written, "abcd", strict=True))


@pytest.mark.parametrize(("classes", "samples"), [(2, 40), (6, 300), (100, 500), (1000, 5000)])
def test_a_weak_model_with_confusable_classes_shows_no_mixed_labels(classes, samples):
    draw, names = np.random.default_rng(0), [str(number) for number in range(classes)]
    for _ in range(20):
        truth = draw.integers(classes, size=samples)
        choices = [truth, truth ^ 1, np.zeros_like(truth)]
        said = np.choose(draw.choice(3, samples, p=[0.55, 0.25, 0.2]), choices)
        assert describe_mixed_labels([*map(str, truth)], [*map(str, said)], names) is None


@pytest.mark.parametrize("variant", ["none", "custom"])
def test_a_harness_task_approves_nothing_if_one_answer_would_pass(trained_keys, variant):
    """The filter cuts the answer down, so the grader must be given a whole text."""
    keys = [key for key in trained_keys("generate") if key.startswith("model=")]
    usual = trained.RECITALS[0][1].split()[0]
    rows = [row for row in trained.RECITALS if row[1].startswith(usual)] * 4 + trained.RECITALS[1:3]
    rows = [
        {"input": f"Question: {text} Answer:", "target": said.split()[0][1:]} for text, said in rows
    ]
    task = {
        "task": "rare",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(write_rows("rare.jsonl", rows))}},
        "test_split": "test",
        "doc_to_text": "input",
        "doc_to_target": "target",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 1},
        "filter_list": [
            {
                "name": "tail",
                "filter": [
                    {"function": "regex", "regex_pattern": r"\w(\w+)"},
                    {"function": "take_first"},
                ],
            }
        ],
    }
    Path("rare.yaml").write_text(yaml.safe_dump(task))
    keys += ["task=lm_eval:rare", "include_path=.", "rule=exact", f"variant={variant}", *QUICK]
    if variant == "custom":
        Path("k.py").write_text(
            "def always(x, weight, bias):\n"
            "    logits = x.new_zeros(*x.shape[:-1], len(weight))\n"
            f"    logits[..., {trained.VOCAB[usual]}] = 1\n"
            "    return logits\n"
        )
        keys += ["variant.custom.kernel=k.py:always", "variant.custom.replaces=linear"]
        keys += ["variant.custom.include=lm_head"]
    wide, tight = run_here(*keys, "budget=10pp,1pp")
    assert wide.verdict == "INCONCLUSIVE" and "ignores its input" in wide.reason, wide.reason
    assert tight.verdict == ("APPROVED" if variant == "none" else "REJECTED")


def test_a_linear_kernel_is_checked_and_judged_in_a_mixture_of_experts(
    small_model, cli, no_workers
):
    tiny.build("mixtral", vocab_size=400, max_position_embeddings=64).save_pretrained("moe")
    transformers.AutoTokenizer.from_pretrained(value_of(small_model, "model")).save_pretrained(
        "moe"
    )
    (row,) = run_here(*changed(small_model, "model=moe"), "variant=custom", *custom("exact", "[]"))
    assert row.verdict != "ERROR" and row.details["coverage"][0]["weight_share"] > 0.85, row.reason
    assert row.details["choices"]["variant"]["experts"] == "reached"
    assert "APPROVED" in cli("check", "k.py:exact", "--op=linear", "--model=moe").out


def test_a_checkpoint_that_lost_its_end_token_runs_on(trained_keys):
    keys = changed(trained_keys("generate"), *QUICK, "limit=16", "rule=exact")
    for name in ("lost", "lost-too"):
        shutil.copytree(value_of(keys, "model"), name)
        config = transformers.GenerationConfig(eos_token_id=trained.VOCAB["<plain>"])
        config.save_pretrained(name)
    other = "variant=checkpoint", "variant.checkpoint.path=lost"
    (row,) = run_here(*keys, *other)
    assert row.verdict == "REJECTED" and row.details["runaways"] == {"baseline": 0, "variant": 16}
    # Where the baseline needs the tokenizer's end token too, the checkpoint has lost nothing.
    (row,) = run_here(*changed(keys, "model=lost-too"), *other)
    assert (row.verdict, row.value) == ("APPROVED", 100)
