import math
from dataclasses import replace

import numpy as np
import pytest
from gate_inputs import CRITERIA, counts, evidence, judge_guarded
from hypothesis import given
from hypothesis import strategies as st
from populations import WITHIN_REACH
from simulation import simulate

from evalkit import EvalkitError
from evalkit.gate.accuracy import judge_counts, number_inputs
from evalkit.gate.budget import Budget, parse_budget
from evalkit.gate.decision import decide, is_settled
from evalkit.gate.excess import samples_to_prove
from evalkit.gate.metrics import find_metric
from evalkit.gate.speed import at_equal_lengths, estimate_speed, find_busy
from evalkit.gate.whole_set import Scores, judge_scores
from evalkit.scoring.counters import find_counter


def test_a_lossless_variant_needs_about_340_samples_to_prove_one_point():
    needed = int(samples_to_prove(0.01, 0.95))
    assert 335 <= needed <= 345
    same = counts([1] * needed)
    assert judge_guarded(same, same).verdict == "APPROVED"
    short = judge_guarded(same[:300], same[:300])
    assert short.verdict == "INCONCLUSIVE"
    assert short.samples_needed == pytest.approx(needed, abs=3)
    assert short.reason.endswith("Next: give about 350 samples (you have 300 samples)")


def test_a_loss_right_at_the_budget_cannot_be_settled():
    found = judge_guarded(counts([1] * 100), counts([2] * 20 + [1] * 80))
    assert (found.verdict, found.samples_needed) == ("INCONCLUSIVE", None)
    assert "right at the budget" in found.reason


def test_the_rate_is_the_corpus_rate_and_not_a_mean_of_rates():
    assert judge_guarded([[1, 1], [0, 9]], [[1, 1], [0, 9]]).baseline == 10


def test_points_and_percent_are_different_budgets():
    old, new = counts([15] * 10, 200), counts([16] * 10, 200)
    assert judge_guarded(old, new, budget="1pp", rule="exact").verdict == "APPROVED"
    relative = judge_guarded(old, new, budget="1%", rule="exact")
    assert (relative.verdict, relative.loss) == ("REJECTED", pytest.approx(100 / 15))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "1"}, "ambiguous: write 1pp"),
        ({"budget": "1pp", "metric": "perplexity"}, "no percentage points"),
        ({"budget": "-1pp"}, "not a budget"),
        ({"metric": "wre"}, "did you mean wer"),
        ({"confidence": 95}, "between 0.5 and 1"),
        ({"groups": ["a"]}, "one per sample"),
        ({"metric": "bleu"}, "n x 10"),
    ],
)
def test_arguments_that_make_no_sense_are_refused(options, message):
    with pytest.raises(EvalkitError, match=message):
        judge_guarded(counts([1, 2]), counts([1, 2]), **options)


def test_a_share_of_no_errors_and_no_samples_are_refused():
    with pytest.raises(EvalkitError, match="allows nothing"):
        judge_guarded(counts([0] * 9), counts([0] * 9), budget="1%")
    with pytest.raises(EvalkitError, match="no samples"):
        judge_guarded([], [])


def test_nan_is_rejected():
    variant = counts([1] * 999 + [math.nan])
    assert judge_guarded(counts([1] * 1000), variant).verdict == "REJECTED"


def test_a_baseline_at_the_floor_approves_nothing():
    hopeless = counts([20] * 1000)
    assert "baseline itself fails" in judge_guarded(hopeless, hopeless).reason
    assert judge_guarded(hopeless, hopeless, rule="exact").verdict == "INCONCLUSIVE"


def test_a_whole_set_metric_approves_nothing_if_the_baseline_is_no_better_than_blind():
    verdicts = [
        judge_scores(Scores(wer, wer, 0, 1.05), Budget(2, "%"), "wer").verdict for wer in (0.1, 1)
    ]
    assert verdicts == ["APPROVED", "INCONCLUSIVE"]


def test_harm_that_lies_in_few_speakers_widens_the_bound():
    old, new = counts([1] * 1200), counts([2] * 120 + [1] * 1080)
    assert judge_guarded(old, new).verdict == "APPROVED"
    assert judge_guarded(old, new, groups=np.arange(1200) // 100).verdict == "INCONCLUSIVE"


@given(st.integers(0, 10**6), st.integers(30, 400))
def test_the_bounds_are_the_budgets_at_which_the_verdict_flips(seed, size):
    rng = np.random.default_rng(seed)
    old = counts(rng.poisson(2, size))
    new = old + counts(rng.poisson(6, size), 0)
    found = judge_guarded(old, new)
    assert found.loss_low < found.loss < found.loss_high
    steps = [(found.loss_high, 1), (found.loss_high, -1), (found.loss_low, 1), (found.loss_low, -1)]
    verdicts = [judge_guarded(old, new, budget=f"{b + s * 1e-3:f}pp").verdict for b, s in steps]
    assert verdicts == ["APPROVED", "INCONCLUSIVE", "INCONCLUSIVE", "REJECTED"]


@pytest.mark.parametrize(
    ("given", "verdict"),
    [
        (evidence(), "APPROVED"),
        (evidence(speedup=1.0), "REJECTED"),
        (evidence(speedup=1.02), "INCONCLUSIVE"),
        (evidence(extra=2), "REJECTED"),
        (evidence(pairs=5), "INCONCLUSIVE"),
        (evidence(finite=False), "REJECTED"),
        (evidence(interpreted=True), "INCONCLUSIVE"),
        (evidence(timing_complete=False), "INCONCLUSIVE"),
        (evidence(planned=401), "INCONCLUSIVE"),
    ],
)
def test_an_approval_needs_both_accuracy_and_speed_on_all_that_was_planned(given, verdict):
    assert decide(given, CRITERIA).verdict == verdict


def test_a_run_stops_early_only_to_reject():
    assert is_settled(evidence(samples=16, extra=14, timing_complete=False), CRITERIA)
    assert not is_settled(evidence(samples=399), CRITERIA)


def test_batches_are_timed_again_only_for_a_variant_that_could_still_pass():
    waiting = evidence(timing_complete=False)
    assert not is_settled(waiting, CRITERIA)
    unproven = replace(CRITERIA, budget="0.1pp")
    assert is_settled(waiting, unproven) and decide(waiting, unproven).verdict == "INCONCLUSIVE"
    assert not is_settled(waiting, replace(unproven, early_stop=False))


def test_one_long_batch_cannot_carry_a_speedup():
    pairs = np.array([[1.0, 1.0]] * 11 + [[30.0, 1.0]])
    speed = estimate_speed(pairs, 0.95)
    assert speed.speedup > 3 and speed.low < 1


def test_a_busy_machine_decides_nothing_about_speed():
    steady = evidence(pairs=16).pairs
    assert len(find_busy(steady, np.array([0.5] + [0.0] * 15))) == 0
    assert find_busy(steady, np.array([0.5, 0.1, 0.5] + [0.0] * 13)).tolist() == [0, 2]
    for speedup in (2.0, 0.5):
        decision = decide(found := evidence(speedup=speedup, busy=2), CRITERIA)
        assert decision.verdict == "INCONCLUSIVE" and "stop other work" in decision.reason
        assert not is_settled(found, CRITERIA)
    assert decide(found, replace(CRITERIA, min_speedup=0)).verdict == "APPROVED"


@pytest.mark.parametrize(("later", "verdict"), [(1.0, "INCONCLUSIVE"), (1.3, "APPROVED")])
def test_a_speedup_that_drifts_must_hold_in_both_halves(later, verdict):
    pairs = np.concatenate([evidence(speedup=own).pairs for own in (2.0, later)])
    assert estimate_speed(pairs, 0.95).low > 1.02
    assert decide(replace(evidence(), pairs=pairs), CRITERIA).verdict == verdict


@pytest.mark.parametrize(
    ("case", "samples", "room"),
    [("whisper-merge8", 1600, 1), ("sst2-int8", 1600, 1.5), ("wikitext-int8", 200, 1),
     ("WER, 1% wholly wrong", 1600, 1.5), ("WER, speaker effects", 1600, 2),
     ("macro F1, even classes", 800, 3), ("BLEU, small changes", 800, 2)],
)  # fmt: skip
def test_at_the_budget_the_gate_is_rarely_wrong_and_with_room_it_approves(case, samples, room):
    """At these sizes it can approve, so a gate that always held back would fail too."""
    population = WITHIN_REACH[case]()
    outcomes = simulate(population, samples, 100)
    assert outcomes["APPROVED"] <= 9  # 5%, and two standard errors
    assert outcomes["REJECTED"] <= 9
    assert simulate(population, samples, 20, room)["APPROVED"] >= 14


def test_early_looks_do_not_reject_for_the_luck_of_a_few_speakers():
    assert simulate(WITHIN_REACH["WER, unequal groups"](), 3200, 100)["REJECTED"] <= 9


def test_with_room_the_gate_usually_approves():
    assert simulate(WITHIN_REACH["whisper-merge8"](), 800, 100, room=1.0)["APPROVED"] >= 88


def hits(right, samples=1000):
    return counts([1] * right + [0] * (samples - right), 1)


@pytest.mark.parametrize("rule", ["confident", "exact"])
def test_a_variant_that_fails_the_task_is_not_approved_by_a_wide_budget(rule):
    def judge(after, budget="10pp"):
        return judge_guarded(hits(72), hits(after), metric="exact_match", budget=budget, rule=rule)

    assert judge(0).verdict == "INCONCLUSIVE" and "tighten budget" in judge(0).reason
    assert judge(60).verdict == "INCONCLUSIVE" and "ignores its input" in judge(60).reason
    assert judge(70, "2pp").verdict == "APPROVED" and not judge(70, "2pp").notes
    silent = judge_guarded(counts([2] * 400), counts([20] * 400), budget="99pp", rule=rule)
    assert silent.verdict == "INCONCLUSIVE"
    trivial_score = judge_scores(Scores(0.8, 0.79, 1.0, 0.5), Budget(40, "pp"), "accuracy")
    assert trivial_score.verdict == "INCONCLUSIVE" and "ignores its input" in trivial_score.reason
    assert judge_scores(Scores(0.15, 0, 1, 0), Budget(20, "pp"), "hits").verdict == "INCONCLUSIVE"


def test_bleu_on_short_answers_approves_nothing_and_nothing_beats_a_perfect_baseline():
    count = find_counter(find_metric("bleu"), [], str, [])
    answers = ["Paris", "New York", "the old red barn by the river", "Rome", "Oslo"] * 4
    before = np.array([count(text, text) for text in answers])
    after = np.array([count(text, text if n % 3 else "no") for n, text in enumerate(answers)])
    same = judge_guarded(before, before, metric="bleu", rule="exact")
    assert same.verdict == "INCONCLUSIVE" and "metric=exact_match" in same.reason
    losses = find_metric("bleu").isolated_losses(before, after)
    assert (losses[::3] > 0).all() and np.count_nonzero(losses) == len(losses[::3])


def judged(before, after, metric="accuracy", budget="5pp", **options):
    known = find_metric(metric)
    return judge_counts(
        before, after, known, parse_budget(budget, known), None, 0.95, "confident", **options
    )


def test_pasted_rows_prove_no_more_than_the_rows_themselves():
    once = counts([1] * 24)
    pasted = np.tile(once, (15, 1))
    found = judged(pasted, pasted, "wer", "1pp", inputs=number_inputs([*range(24)] * 15))
    assert found.verdict == "INCONCLUSIVE" and "336 of 360 samples repeat" in found.notes[0]
    assert found.loss_high == pytest.approx(judged(once, once, "wer", "1pp").loss_high)
    assert judged(pasted, pasted, "wer", "1pp").verdict == "APPROVED"


@pytest.mark.parametrize(
    ("right", "samples", "said"),
    [(15, 24, "too few to show"), (505, 1000, "baseline itself fails"), (625, 1000, "within")],
)
def test_a_baseline_near_chance_is_blamed_only_when_the_data_shows_it(right, samples, said):
    same = counts([1] * right + [0] * (samples - right), words=1)
    assert said in judged(same, same, chance=0.5).reason


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=2, max_size=8))
def test_bounds_stay_within_the_metrics_range(outcomes):
    before, after = (counts(side, words=1) for side in zip(*outcomes, strict=True))
    found = judged(before, after)
    for bound in {found.loss_low, found.loss_high} - {None}:
        assert 0 <= round(found.baseline - bound, 6) <= 100


@pytest.mark.parametrize(
    ("gain", "same_weights", "verdict"),
    [(0.01, True, "APPROVED"), (0.5, True, "INCONCLUSIVE"), (0.5, False, "APPROVED")],
)
def test_a_kernel_cannot_make_a_model_much_better(gain, same_weights, verdict):
    before = counts([100.0] * 400)
    found = replace(
        evidence(same_weights=same_weights),
        metric=find_metric("perplexity"),
        baseline=before,
        variant=before - [20 * gain, 0],
    )
    decision = decide(found, replace(CRITERIA, budget="2%"))
    assert decision.verdict == verdict
    assert ("too much to believe" in decision.reason) == (verdict != "APPROVED")


def test_a_second_index_that_is_better_but_noisier_must_be_proven_too():
    noisy = counts([0, 2] * 50 + [0] * 285 + [19] * 15)
    assert noisy[:, 0].sum() < 400 and decide(evidence(), CRITERIA).verdict == "APPROVED"
    decision = decide(evidence(second_index=noisy.tolist()), CRITERIA)
    assert decision.verdict == "INCONCLUSIVE" and "with the other index" in decision.reason


def test_saying_less_is_not_speed_and_saying_more_is_paid_for():
    pairs, first_token = np.array([[11.0, 6.0]]), np.array([1.0])
    assert at_equal_lengths(pairs, first_token, np.array([[20, 10]])).tolist() == [[6, 6]]
    assert at_equal_lengths(pairs, first_token, np.array([[20, 40]])).tolist() == [[11, 6]]
