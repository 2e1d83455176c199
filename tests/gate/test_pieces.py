"""Long recordings in pieces, references that a model wrote, and the words of an undecided row."""

import json
from dataclasses import replace

import jiwer
import numpy as np
import pytest
import recorded
from hypothesis import given
from hypothesis import strategies as st
from support import write_rows

from evalkit.approval.evidence import judge_evidence, pack_evidence
from evalkit.gate.decision import Criteria, Evidence, decide
from evalkit.gate.metrics import METRICS
from evalkit.gate.stand_ins import VISIBLE_SHARE, StandIn
from evalkit.gate.units import SECOND, Units
from evalkit.scoring.edits import align_characters, divide_transcript, split_errors

CRITERIA = Criteria("1pp", 0, "confident", 0.95, True)
WORDS = st.lists(st.sampled_from("abcdefg"), max_size=400).map(" ".join)


def recordings(count, pieces, extra_errors=0.0, groups=None, **more):
    """Each piece has 70 words, 5 errors of the baseline, and 25 s."""
    table = [[[5, 5 + extra_errors, 70]] * pieces] * count
    sums = np.array(table).sum(axis=1)
    return Evidence(
        METRICS["wer"], sums[:, [0, 2]], sums[:, [1, 2]], groups or [*range(count)], count, True,
        np.empty((0, 2)), True, pieces=table, units=Units(SECOND, 25 * pieces, "speaker"), **more,
    )  # fmt: skip


def stand_in(count, errors=40, baseline_errors=100, disagreements=100, size_ratio=None):
    return StandIn([*range(count)], errors, baseline_errors, disagreements, size_ratio)


@given(WORDS, WORDS, st.integers(1, 9))
def test_pieces_sum_to_the_whole(reference, prediction, most):
    whole = jiwer.process_words(reference, prediction)
    pieces = np.array(split_errors(whole, most))
    errors = whole.substitutions + whole.deletions + whole.insertions
    assert pieces.sum(axis=0).tolist() == [errors, len(reference.split())]
    assert len(pieces) <= most and np.ptp(pieces[:, 1]) <= 1


def test_an_error_stays_in_the_piece_where_it_falls():
    words = [f"w{number}" for number in range(210)]
    skipped = " ".join(words[:80] + words[130:] + ["more"])
    pieces = split_errors(jiwer.process_words(" ".join(words), skipped), 9)
    assert pieces == [[0, 70], [50, 70], [1, 70]]


def test_a_piece_of_chinese_has_fewer_characters_than_one_of_english():
    counts = [
        len(split_errors(align_characters(text, text), 99)) for text in ("天" * 750, "a" * 750)
    ]
    assert counts == [6, 2]


@given(WORDS, st.lists(WORDS, min_size=1, max_size=4))
def test_dividing_a_transcript_loses_no_word(transcript, heard):
    shares = divide_transcript(transcript, heard)
    assert len(shares) == len(heard) and " ".join(shares).split() == transcript.split()


def test_a_transcript_is_divided_where_its_parts_were_heard_despite_errors_and_silence():
    transcript = "Hello there, Mr. Smith!\nIt's 今天 a fine day. Good-bye"
    heard = ["hello their mister smith", "", "its 今天 a day", "goodbye"]
    shares = ["Hello there, Mr. Smith!", "", "It's 今天 a fine day.", "Good-bye"]
    assert divide_transcript(transcript, heard) == shares


def test_three_hours_of_five_speakers_get_both_answers():
    evidence = recordings(5, 86)
    sampled, fixed = (decide(evidence, replace(CRITERIA, groups=g)) for g in ("sampled", "fixed"))
    assert (sampled.verdict, fixed.verdict) == ("INCONCLUSIVE", "APPROVED")
    assert "for these 5 speakers the loss is at most 0.79pp, within 1pp, but" in sampled.reason
    assert "groups=fixed to approve it" in sampled.reason and "give 12 speakers" in sampled.reason
    assert "ruins under 45.1% of recordings" in fixed.notes[0]
    unsplit = replace(evidence, pieces=None)
    assert decide(unsplit, replace(CRITERIA, groups="fixed")).verdict == "INCONCLUSIVE"


def test_every_obstacle_is_named_in_the_users_unit_and_none_is_answered_by_rule_exact():
    evidence = recordings(5, 3, stand_in=stand_in(5, errors=95), inconclusive_reason="it loops")
    reason = decide(evidence, replace(CRITERIA, min_speedup=1)).reason
    for obstacle in ("it loops", "not clearly better", "12 speakers", "6 timed batches"):
        assert obstacle in reason
    assert "about 2.4 hours of audio (you have 6 minutes)" in reason
    assert "rule=exact" not in reason and reason.count("Next:") == 1


def test_advice_that_would_reject_also_says_what_an_approval_takes():
    reason = decide(recordings(20, 2, extra_errors=2), replace(CRITERIA, groups="fixed")).reason
    assert "(you have 17 minutes), to reject it; if it is harmless, approval takes" in reason
    assert reason.endswith("about 2.4 hours of audio")


def test_a_burst_over_several_pieces_counts_as_one_failure_that_may_recur():
    def bound(places):
        evidence = recordings(60, 12)
        table = np.array(evidence.pieces)
        table[*places, 1] = 70
        sums = table.sum(axis=1)[:, [1, 2]]
        return decide(replace(evidence, variant=sums, pieces=table.tolist()), CRITERIA).loss_high

    assert bound(([0, 0, 0], [0, 1, 2])) > 1.4 * bound(([0, 1, 2], [0, 0, 0]))


@pytest.mark.parametrize(
    "population",
    [*recorded.BURSTS.values(), lambda: recorded.real("noisy", "int4", "base")],
)
def test_bursts_and_model_labels_are_seldom_approved_at_their_true_loss(population):
    assert recorded.simulate_hours(population(), 6, 100)["APPROVED"] <= 9


def test_model_labels_never_make_a_gain_count_for_more():
    evidence = recordings(60, 12, extra_errors=-0.1)
    labelled = replace(evidence, stand_in=stand_in(60))
    assert decide(labelled, CRITERIA).loss_high == decide(evidence, CRITERIA).loss_high


def test_an_exact_approval_says_how_far_the_loss_may_be_elsewhere():
    found = decide(recordings(2, 4), replace(CRITERIA, rule="exact", groups="fixed"))
    assert found.verdict == "APPROVED" and f"may be {found.loss_high:.2f}pp" in found.notes[0]


def test_copies_of_a_recording_prove_no_more():
    once, twice = recordings(40, 5), recordings(80, 5, inputs=[*range(40)] * 2)
    highs = [decide(e, replace(CRITERIA, groups="fixed")).loss_high for e in (once, twice)]
    assert highs[0] == pytest.approx(highs[1])


def test_one_bad_recording_widens_the_bound_even_for_fixed_speakers():
    even = recordings(20, 40, extra_errors=0.2)
    pieces = [[[5, 9, 70]] * 40] + [[[5, 5, 70]] * 40] * 19
    bunched = replace(even, pieces=pieces, variant=np.array(pieces).sum(axis=1)[:, 1:])
    even, bunched = (decide(e, replace(CRITERIA, groups="fixed")) for e in (even, bunched))
    assert even.loss == pytest.approx(bunched.loss) and bunched.loss_high > even.loss_high + 0.25


@pytest.mark.parametrize("rule", ["confident", "exact"])
def test_a_loss_counts_for_more_against_a_models_transcripts(rule):
    true = recordings(200, 100, extra_errors=0.7 * (1 + VISIBLE_SHARE) / 2)
    labelled = replace(true, stand_in=stand_in(200))
    true, labelled = (decide(e, replace(CRITERIA, rule=rule)) for e in (true, labelled))
    assert true.verdict == "APPROVED" != labelled.verdict
    assert labelled.loss == true.loss and labelled.loss_high > true.loss / VISIBLE_SHARE


def test_a_reference_models_own_errors_do_not_widen_a_budget_in_percent():
    highs = {
        (budget, edits): decide(
            recordings(200, 100, extra_errors=0.2, stand_in=stand_in(200, disagreements=edits)),
            replace(CRITERIA, budget=budget),
        ).loss_high
        for budget in ("1pp", "10%")
        for edits in (100, 140)
    }
    assert highs["1pp", 140] == highs["1pp", 100]
    assert highs["10%", 140] == pytest.approx(1.4 * highs["10%", 100], rel=0.05)


@pytest.mark.parametrize(
    ("found", "verdict"),
    [
        (stand_in(90), "APPROVED"),
        (stand_in(90, errors=100, size_ratio=9), "INCONCLUSIVE"),
        (stand_in(90, 0, 0, size_ratio=2), "APPROVED"),
        (stand_in(90, 19, 2, size_ratio=2), "INCONCLUSIVE"),
        (stand_in(90, 0, 0, size_ratio=1), "INCONCLUSIVE"),
        (stand_in(90, 0, 5, size_ratio=None), "INCONCLUSIVE"),
    ],
)
def test_a_reference_model_must_be_shown_to_be_better_also_in_a_record(found, verdict):
    packed = json.loads(json.dumps(pack_evidence(recordings(100, 9, stand_in=found), "wer")))
    assert judge_evidence(packed, CRITERIA, 1.0)[0] == verdict


def test_compare_splits_long_rows(cli):
    rng = np.random.default_rng(0)
    texts = [[f"w{n}" for n in rng.integers(5000, size=2100)] for _ in range(20)]
    for name, skipped in (("old", 0), ("new", 1)):
        said = [" ".join(words[skipped:-40]) for words in texts]
        rows = zip(range(20), map(" ".join, texts), said, strict=True)
        write_rows(
            f"{name}.jsonl", [{"id": n, "reference": r, "prediction": p} for n, r, p in rows]
        )
    done = cli("compare", "old.jsonl", "new.jsonl", "--metric=wer", "--stop-loops", "--format=json")
    found = json.loads(done.out)
    assert found["value"] == pytest.approx(100 * jiwer.wer([*map(" ".join, texts)], said))
    assert found["loss"] < found["loss_high"] < 1 and found["samples"] == 20
