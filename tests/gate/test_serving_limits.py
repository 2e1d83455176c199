"""The limits on size and on length, and the repeats of a prompt."""

import numpy as np
import pytest
from sampled import CASES, simulate_sampling
from support import changed, plan, run_here, value_of

import evalkit
from evalkit.errors import UsageError
from evalkit.gate.lengths import judge_length, with_length_change
from evalkit.gate.sizes import judge_size
from evalkit.gate.verdict import Judgement, Verdict

APPROVED = Judgement(Verdict.APPROVED, "fine")


def judge_lengths(before, after, inputs=None, rule="confident"):
    measured = with_length_change(APPROVED, np.transpose([before, after]).tolist(), inputs, 0.95)
    return judge_length(measured, "10%", rule)


@pytest.mark.parametrize(
    ("ratio", "said"),
    [(1.25, "more than"), (0.8, "less than"), (0, "100.0% less"), (1.09, "fine"), (0.91, "fine")],
)
def test_a_length_that_is_shown_to_be_over_the_limit_is_rejected(ratio, said):
    before, noise = np.random.default_rng(0).lognormal([[5], [0]], [[0.6], [0.05]], (2, 200))
    judgement = judge_lengths(before, before * noise * ratio)
    assert said in judgement.reason and (judgement.verdict == "APPROVED") == (said == "fine")
    assert (
        judgement.length_change_low - 0.3 < 100 * (ratio - 1) < judgement.length_change_high + 0.3
    )


def test_one_long_answer_shows_nothing_however_often_it_is_repeated():
    before, after = np.full(400, 100), np.where(np.arange(400) < 40, 400, 100)
    assert judge_lengths(before, after).verdict == "REJECTED"
    judgement = judge_lengths(before, after, (np.arange(400) // 40).tolist())
    assert judgement.verdict == "APPROVED" and "30% more" in judgement.notes[0]
    assert (
        judge_lengths(before, after, (np.arange(400) // 40).tolist(), "exact").verdict == "REJECTED"
    )


def test_a_steady_drift_over_the_budget_is_rejected_on_few_samples():
    drift = 512 * np.random.default_rng(0).normal(0.05, 0.005, 30)
    baseline, variant = (np.stack([kl, np.full(30, 512)], axis=1) for kl in (0 * drift, drift))
    judgement = evalkit.judge(baseline, variant, metric="kl", budget="0.02nats")
    assert judgement.verdict == "REJECTED" and 0.04 < judgement.loss_low < 0.05


def test_repeats_keep_the_error_rate_which_independent_samples_would_not():
    case = CASES["a few prompts wholly, shared noise"]
    assert simulate_sampling(case, 200, 16, 100)[Verdict.APPROVED] <= 5
    assert simulate_sampling(case, 200, 16, 100, are_independent=True)[Verdict.APPROVED] > 12


@pytest.mark.parametrize(
    ("size", "limit", "verdict", "said"),
    [
        (100_000_000, "100MB", "APPROVED", "it takes 100 MB, within 100MB"),
        (100_000_001, "100MB", "REJECTED", "100,000,001 bytes, over"),
        (4 << 30, "4 GiB", "APPROVED", "4.29 GB"),
        (None, "1GB", "INCONCLUSIVE", "unknown"),
    ],
)
def test_a_size_is_judged_to_the_byte(size, limit, verdict, said):
    assert judge_size(size, limit)[0] == verdict and said in judge_size(size, limit)[1]


@pytest.mark.parametrize(
    "key", ["max_size=100", "max_size=big", "max_size=0MB", "max_length_change=0.1"]
)
def test_a_limit_without_its_unit_is_refused(small_model, key):
    with pytest.raises(UsageError, match=f"{key} is no"):
        plan(*small_model, key)


def test_only_a_row_that_is_asked_only_to_be_small_needs_no_speedup(small_model):
    asked = [], ["max_size=1GB"], ["max_size=1GB", "min_speedup=1.5"]
    assert [plan(*small_model, *keys)[0].criteria.min_speedup for keys in asked] == [1.02, 0, 1.5]


@pytest.mark.parametrize("resident", ["both", "one"])
def test_a_size_is_what_would_ship_and_not_what_memory_holds(small_model, tmp_path, resident):
    import transformers

    for auto in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
        part = auto.from_pretrained(value_of(small_model, "model"))
        (part.bfloat16() if hasattr(part, "bfloat16") else part).save_pretrained("half")
    published = (tmp_path / "half" / "model.safetensors").stat().st_size
    keys = (
        "model=half",
        "variant=lossless,bf16,int8_weights",
        "budget=50%",
        f"timing.resident={resident}",
    )
    rows = run_here(
        *changed(small_model, *keys, f"max_size={0.8 * published:.0f}B", "timing.enabled=false")
    )
    assert [row.baseline_size for row in rows] == [published] * 3
    assert [row.size / published for row in rows] == pytest.approx([1, 1, 0.58], abs=0.04)
    assert [row.bits_per_weight for row in rows] == pytest.approx([16, 16, 9.3], abs=0.6)
    assert [row.verdict for row in rows] == ["REJECTED", "REJECTED", "APPROVED"], rows[2].reason
