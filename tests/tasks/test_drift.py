"""The KL from an extract of the baseline's logits, and how it is spread over the tokens."""

import numpy as np
import pytest
import torch
from support import changed, run_here

from evalkit.gate.spread import count_spread, summarize_spreads
from evalkit.report.wording import facts, figure_lines
from evalkit.tasks.drift import extract_logits, measure_drift

ROWS, WIDTH = 1500, 6000
GENERATOR = torch.Generator().manual_seed(0)
# As in a real model, about a fifth of the probability lies beyond the 128 likeliest tokens.
BASELINE = 2.6 * torch.randn(ROWS, WIDTH, generator=GENERATOR)
NOISE = torch.randn(ROWS, WIDTH, generator=GENERATOR)


def drift_of(variant, baseline=BASELINE):
    extract = extract_logits(baseline, baseline.logsumexp(dim=1))
    return measure_drift(extract, variant, variant.logsumexp(dim=1))


def exact_kl(variant):
    old, new = (logits.double().log_softmax(dim=1) for logits in (BASELINE, variant))
    return (old.exp() * (old - new)).sum(dim=1)


@pytest.mark.parametrize(
    "change",
    [
        lambda: BASELINE + 0.1 * NOISE,
        lambda: BASELINE + NOISE * (BASELINE < 4),
        lambda: BASELINE.scatter(1, BASELINE.argmin(1, True), BASELINE.logsumexp(1, True) - 3),
        lambda: BASELINE - 5 * (torch.arange(WIDTH) % 64 == 0),
    ],
    ids=["rounding", "only unlikely tokens", "an impossible token", "one lane of a kernel"],
)
def test_the_mean_is_the_exact_kl_wherever_the_harm_lies(change):
    variant = change()
    assert float(drift_of(variant).kl.mean()) == pytest.approx(
        float(exact_kl(variant).mean()), rel=0.03
    )


@pytest.mark.parametrize("size", [0.003, 0.3])
def test_single_tokens_are_near_their_exact_kl(size):
    variant = BASELINE + size * NOISE
    errors = (drift_of(variant).steady_kl / exact_kl(variant) - 1).abs()
    assert errors.median() < 0.08


def test_equal_logits_give_zero_and_a_token_that_is_ruled_out_infinity():
    masked = BASELINE.where(torch.arange(WIDTH) < 100, -torch.inf)
    for logits in (BASELINE, masked):
        same = drift_of(logits, logits)
        assert not same.kl.any() and same.steady_kl.max() < 1e-6
    assert drift_of(masked).kl.isposinf().all()


def test_quantiles_and_positions_add_up_over_batches():
    rng = np.random.default_rng(0)
    kl, positions = rng.lognormal(-5, 2, 9000), rng.integers(0, 200, 9000)
    spreads = [
        count_spread(part, part, places, [{"kl": part.max()}])
        for part, places in zip(np.split(kl, 9), np.split(positions, 9), strict=True)
    ]
    summary = summarize_spreads(spreads)
    assert [summary["median"], summary["p99"]] == pytest.approx(
        np.quantile(kl, [0.5, 0.99]), rel=0.03
    )
    assert summary["max"] == kl.max()
    assert [(s["first"], s["last"]) for s in summary["by_position"]] == [
        (0, 31),
        (32, 63),
        (64, 127),
        (128, 255),
    ]
    assert summary["by_position"][1]["kl"] == pytest.approx(
        kl[(positions >= 32) & (positions < 64)].mean()
    )


def test_a_row_shows_the_spread_the_worst_tokens_and_what_half_precision_costs(small_model):
    (row,) = run_here(
        *changed(small_model, "metric=kl", "variant=int4", "budget=1nats", "window=48")
    )
    drift = row.details["divergence"]
    assert 0 < drift["rounding"]["kl"] < drift["median"] < row.value < drift["p99"] <= drift["max"]
    assert sum(s["kl"] * s["tokens"] for s in drift["by_position"]) == pytest.approx(
        row.value * drift["tokens"]
    )
    assert figure_lines(row)[0].startswith("KL median")
    shown = "\n".join(facts(row))
    assert "bfloat16 alone gives" in shown and repr(drift["worst_tokens"][0]["context"]) in shown
