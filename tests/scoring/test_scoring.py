import random

import numpy as np
import pytest
import sacrebleu
from support import SENTENCES

from evalkit.gate.metrics import find_metric
from evalkit.scoring.counters import find_counter
from evalkit.scoring.normalizers import normalize_answer, normalize_general, normalize_squad


def score(metric, references, predictions, normalize=str, classes=()):
    count = find_counter(find_metric(metric), references, normalize, list(classes))
    return find_metric(metric).score(np.array(list(map(count, references, predictions))))


def test_insertions_in_a_silent_clip_count():
    assert score("wer", ["", "a b c d"], ["oh no", "a b c d"]) == 50


def test_wer_is_not_clipped():
    assert score("wer", ["a"], ["a b b b"]) == 300


def test_the_general_normalizer_keeps_vowel_signs_and_drops_punctuation():
    assert score("wer", ["दिन"], ["दान"], normalize_general) == 100
    assert normalize_general("It’s—FINE, isn't it?") == "it's fine isn't it"


def test_chinese_is_scored_by_character():
    assert score("cer", ["今天天气，很好"], ["今天天气很坏"], normalize_general) == pytest.approx(
        100 / 6
    )


def test_squad_scores_take_the_best_reference():
    references, predictions = (
        [["The Eiffel Tower", "a mast"], ["red car"]],
        ["eiffel tower!", "car"],
    )
    assert score("exact_match", references, predictions, normalize_squad) == 50
    assert score("f1", references, predictions, normalize_squad) == pytest.approx(
        100 * (1 + 2 / 3) / 2
    )


def test_macro_f1_weighs_the_classes_that_occur_equally():
    assert score("macro_f1", "aaab", "aabb", classes="abc") == pytest.approx(
        100 * (4 / 5 + 2 / 3) / 2
    )


@pytest.mark.parametrize("kept", [0.9, 0.5, 0.15])
@pytest.mark.parametrize("size", [3, 60])
def test_bleu_and_chrf_equal_sacrebleu(kept, size):
    rng, references = random.Random(0), SENTENCES[:size]
    said = [" ".join(w if rng.random() < kept else "x" for w in r.split()[1:]) for r in references]
    for name, theirs in (("bleu", sacrebleu.corpus_bleu), ("chrf", sacrebleu.corpus_chrf)):
        assert score(name, references, said) == pytest.approx(theirs(said, [references]).score)


@pytest.mark.parametrize(
    ("metric", "normalize", "reference", "prediction", "right"),
    [
        ("f1", normalize_answer, "2.5", "25", 0),
        ("f1", normalize_answer, "-3", "3", 0),
        ("f1", normalize_answer, "The 1,000 miles.", "1000 miles", 100),
        ("f1", normalize_answer, "A", "B", 0),
        ("f1", normalize_squad, "2.5", "25", 100),
        ("f1", normalize_answer, "北京大学。", "北京大学", 100),
        ("f1", normalize_answer, "北京大学", "南京大学", 75),
        ("wer", normalize_general, "yes <COMMA> we can [NOISE]", "Yes, we can", 0),
        ("wer", normalize_general, "İstanbul ışık ΟΔΟΣ", "istanbul IŞIK οδος", 0),
        ("wer", normalize_general, "a < b and c > d", "a d", 60),
    ],
)
def test_what_counts_as_the_same_text(metric, normalize, reference, prediction, right):
    assert score(metric, [reference], [prediction], normalize) == pytest.approx(right)


@pytest.mark.parametrize("text", ["วันนี้อากาศดีมากเราไปเดินเล่นกัน", "きょうはとてもいいてんきですね"])
def test_bleu_splits_a_script_without_spaces_into_characters(text):
    theirs = sacrebleu.corpus_bleu([text[:-2]], [[text]], tokenize="char").score
    assert 50 < score("bleu", [text], [text[:-2]]) == pytest.approx(theirs)


def test_macro_f1_keeps_two_numbers_for_a_sample_however_many_classes_there_are():
    count = find_counter(find_metric("macro_f1"), [], str, [str(n) for n in range(1000)])
    assert count("7", "999") == [7, 999]


def test_two_sides_share_the_length_of_several_references():
    count = find_counter(find_metric("wer"), [], str, [])
    assert [count(["a b c d", "x y"], said) for said in ("a b c", "x y")] == [[1, 4], [0, 4]]


def test_bleu_with_no_labels_splits_the_baselines_script():
    pair = "今天天气很好我们去公园", "今天天气很好我们去学校"
    unlabelled, labelled = (
        find_counter(find_metric("bleu"), [own], str, []) for own in (None, pair[0])
    )
    assert unlabelled(*pair) == labelled(*pair) and labelled(*pair)[0] == 9
