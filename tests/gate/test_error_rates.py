"""The promised error rate holds over few groups, whole sweeps and repeated attempts."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers
import yaml
from early_stopping import LLM, questions, simulate_early, simulate_suite
from gate_inputs import CRITERIA, counts, evidence, judge_guarded
from many_tries import TRIES, Tries
from populations import BURSTS, LOOPS, WITHIN_REACH, skewed_speakers
from scipy.stats import beta
from simulation import simulate
from support import DEMO, plan, reviews, run_here, write_rows

import evalkit
from evalkit import Verdict
from evalkit.gate.sharing import share_of_attempt, share_of_sweep
from evalkit.store.history import _covers, _demand_of
from evalkit.store.journal import Journal
from evalkit.traits import BUILT_IN

QUICK = ["timing.enabled=false", "min_speedup=0"]
RUINOUS = "variant.drop_layers.layers=[1,2,3,4,5]"
ONE_MISTAKE = ["variant=custom", "variant.custom.kernel=mistake.py:flip"]
# It turns round the answer for one review, whichever batch holds that.
_MISTAKE = """
import torch, transformers
def flip(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    wanted = torch.tensor(tokenizer("The film was dull.").input_ids)
    def hook(_, args, kwargs, output):
        rows = [torch.equal(row[: len(wanted)], wanted) for row in kwargs["input_ids"].cpu()]
        output.logits = output.logits * (1 - 2 * output.logits.new_tensor(rows))[:, None]
        return output
    model.register_forward_hook(hook, with_kwargs=True)
"""


def by_speaker(speakers, harmed):
    old, new = (
        counts([1] * 1000 * speakers),
        counts([1] * (1000 * speakers - harmed) + [2] * harmed),
    )
    return judge_guarded(old, new, groups=np.arange(1000 * speakers) // 1000)


def test_fewer_speakers_never_prove_more():
    found = [by_speaker(speakers, 300) for speakers in (1, 2, 3, 9, 10, 11, 14, 20, 40)]
    assert all("groups=None" in judgement.reason for judgement in found[1:6])
    assert [judgement.loss_high for judgement in found[:6]] == [None] * 6
    assert found[6].loss_high > found[7].loss_high > found[8].loss_high
    assert found[8].verdict == "APPROVED"


@pytest.mark.parametrize("speakers", [1, 2, 3])
def test_a_ruined_model_is_rejected_however_few_the_speakers(speakers):
    groups = np.arange(96) % speakers
    assert judge_guarded(counts([1] * 96), counts([15] * 96), groups=groups).verdict == "REJECTED"


def test_fixed_groups_are_all_that_matter(sentiment):
    write_rows("g.jsonl", [row | {"group": n % 3} for n, row in enumerate(reviews())])
    rows = run_here(*sentiment, *QUICK, "data=g.jsonl", "variant=int8", "groups=sampled,fixed")
    assert [row.verdict for row in rows] == ["INCONCLUSIVE", "APPROVED"]


@pytest.mark.parametrize("speakers", [5, 20])
def test_skewed_speakers_are_rarely_approved_at_the_budget(speakers):
    """With 20 speakers the rate is about 4%. One of 8% would pass about once in 100 seeds."""
    assert simulate(skewed_speakers([1.0] * speakers), 800, 1000)["APPROVED"] <= 0.06 * 1000


@pytest.mark.parametrize("case", LOOPS)
def test_rare_loops_are_rarely_approved_at_the_budget(case):
    assert simulate(LOOPS[case](), 200, 500)["APPROVED"] <= 0.05 * 500


@pytest.mark.parametrize("case", ["WER, the same with 5% long recordings", "KL, 1% broken"])
def test_a_missed_failure_may_be_one_of_a_few_long_samples(case):
    assert simulate(WITHIN_REACH[case](), 800, 200)["APPROVED"] <= 0.05 * 200


def test_sweeps_and_attempts_share_the_error_rate():
    tries = Tries(WITHIN_REACH["wikitext-int8"]())
    ways = (lambda: tries.sweep(50), lambda: tries.attempts(50), lambda: tries.loop(200))
    for found in ([way() for _ in range(20)] for way in ways):
        assert sum(draw["alone"] for draw in found) >= 12
        assert sum(draw["shared"] for draw in found) <= 3
    assert sum(tries.loop(300, uses_verdicts=True)["shared"] for _ in range(20)) <= 3
    assert sum(share_of_attempt(number, None) for number in range(1, 10**5)) < 1


@pytest.mark.parametrize(
    "way",
    [
        "a sweep of 50, then approve",
        "a sweep of 25, beside 25 harmless",
        "50 single runs, then approve",
    ],
)
def test_exploring_with_run_rarely_ends_in_a_wrong_approval(way):
    tries = Tries(BURSTS["2% wholly wrong"]())
    found = [TRIES[way](tries) for _ in range(40)]
    assert sum(draw["alone"] for draw in found) >= 16
    assert sum(draw["shared"] for draw in found) <= 0.05 * 40


@pytest.mark.parametrize("rate", [0.03, 0.0015, 1e-5])
@pytest.mark.parametrize("samples", [300, 900, 5000])
def test_the_bound_is_never_under_the_exact_binomial_one_and_is_near_it(rate, samples):
    def bounds(errors):
        before, after = np.ones((samples, 2)), np.ones((samples, 2))
        after[:errors, 0] = 0
        found = judge_guarded(before, after, metric="exact_match", confidence=1 - rate)
        return found.loss_high / 100 / beta.ppf(1 - rate, errors + 1, samples - errors)

    ratios = [bounds(errors) for errors in (0, 1, 2, 5, 10, 30)]
    assert min(ratios) >= 1 and max(ratios) < 1.3


def test_after_a_sweep_of_20_a_variant_that_changes_nothing_proves_1pp_on_900(approve, sentiment):
    rows = [row | {"text": f"{row['text']} {n}"} for n in range(10) for row in reviews()]
    keys = [f"data={write_rows('900.jsonl', rows[:900])}", "budget=1pp", "batch_size=64"]
    Path("k.py").write_text(
        "import torch\n"
        + "".join(f"def k{n}(x): return torch.nn.functional.gelu(x)\n" for n in range(21))
    )
    keys += ["variant=custom", "variant.custom.replaces=gelu"]
    kernels = ",".join(f"k.py:k{n}" for n in range(20))
    run_here(*sentiment, *QUICK, *keys, "limit=8", f"variant.custom.kernel={kernels}")
    attempt, confidence = approve(*keys, "variant.custom.kernel=k.py:k20", code=0)
    assert (attempt, confidence) == (1, pytest.approx(1 - 0.03 / 21))


def test_a_sweeps_rows_share_the_rate_among_those_that_have_not_passed():
    good, bad = evidence(samples=4000, planned=4000), evidence(extra=2)
    barely = evidence(samples=345, planned=345)

    def share(results, criteria, size):
        return share_of_sweep([(result, criteria) for result in results], size)

    assert share([good, good, bad, bad], CRITERIA, 4) == 1 / 2
    assert share([good, barely, bad, bad], CRITERIA, 4) == 1 / 3
    assert share([barely] * 4, CRITERIA, 4) == 1 / 4
    assert share([barely, good, good, good], CRITERIA, 4) == 1
    assert share([good], replace(CRITERIA, budget="2pp"), 10) == 1 / 9


def test_each_row_of_a_sweep_states_its_confidence_here_and_in_reports(sentiment, cli, report):
    keys = [*sentiment, *QUICK, "budget=4pp", "variant.drop_layers.layers=[1,2,3,4,5]"]
    (alone,) = run_here(*keys[:-1], "variant=int8")
    shared, ruined = run_here(*keys, "variant=int8,drop_layers")
    assert (alone.verdict, alone.confidence, ruined.verdict) == ("APPROVED", 0.95, "REJECTED")
    assert (shared.verdict, shared.confidence) == ("INCONCLUSIVE", 0.975)
    assert "raised, up to 97.5%" in cli("report", "out").out
    for flags in ([], ["--budget=4.1pp"]):
        (row,) = report("out", "--filter=variant=int8", *flags)
        assert (row["verdict"], row["confidence"]) == ("INCONCLUSIVE", 0.975)
    # Once it has passed, one row is left to share the rate.
    (row,) = report("out", "--filter=variant=int8", "--budget=6pp")
    assert (row["verdict"], row["confidence"]) == ("APPROVED", 0.95)


@pytest.fixture
def approve(cli, sentiment, no_workers):
    Path("mistake.py").write_text(_MISTAKE)

    def run(*keys, code=4):
        cli("approve", *sentiment, *QUICK, "budget=4pp", "out=gate", *keys, code=code)
        (check,) = json.loads(Path("gate/approval.json").read_text())["checks"]
        cli("verify", "gate", code=code)
        return check["attempt"], check["figures"]["confidence"]

    return run


def test_approve_counts_its_attempts_until_one_passes(approve):
    assert approve("variant=int8") == (1, 0.97)
    assert approve("variant=int8", "budget=4.1pp") == (1, 0.97)
    approve("variant=drop_layers", "variant.drop_layers.layers=[1,2,3,4,5]", code=3)
    approve("variant=int4", "budget=60pp")  # it could have approved nothing
    assert approve("variant=gelu_tanh") == (2, 0.9925)
    write_rows("renamed.jsonl", reviews()[::-1])
    assert approve("variant=gelu_sigmoid", "data=renamed.jsonl", "seed=1", "limit=80")[0] == 3
    assert approve(*ONE_MISTAKE, "budget=25pp", code=0)[0] == 4
    assert approve("variant=gelu_tanh", "budget=25pp", code=0) == (1, 0.97)


@pytest.mark.parametrize(
    "looser",
    ["groups=fixed", "shapes=tested", "max_memory=null", "max_size=2GB", "max_length_change=20%"],
)
def test_an_approval_that_asks_less_in_any_way_ends_no_stricter_count(sentiment, looser):
    strict, easy = (
        plan(*sentiment, "max_memory=0.5", "max_size=1GB", "min_speedup=1.02", *more)[0]
        for more in ([], [looser])
    )
    assert _covers([_demand_of(strict)], [_demand_of(easy)])
    assert not _covers([_demand_of(easy)], [_demand_of(strict)])


def test_an_approval_at_a_looser_budget_leaves_the_stricter_attempts(approve):
    assert approve(*ONE_MISTAKE)[0] == 1
    assert approve(*ONE_MISTAKE, "budget=25pp", code=0)[0] == 1
    assert approve("variant=gelu_tanh")[0] == 2


def test_rows_with_other_data_or_criteria_share_the_rate_too(sentiment):
    keys = [*sentiment, *QUICK, "variant=int8", "budget=1pp,2pp"]
    files = [write_rows(f"{n}.jsonl", reviews()[n::2]) for n in range(2)]
    rows = run_here(*keys, f"data={files[0]},{files[1]}")
    assert [row.confidence for row in rows] == [pytest.approx(1 - 0.05 / 4)] * 4


@pytest.mark.parametrize("harmless", ["lossless", "fused_norm"])
def test_approving_a_harmless_variant_leaves_the_attempts_as_they_were(approve, harmless):
    assert approve("variant=int8")[0] == 1
    assert approve(f"variant={harmless}", "budget=25pp", code=0)[0] == 2
    assert approve("variant=gelu_tanh")[0] == 2


def test_attempts_and_their_end_outlive_the_cache(approve, cli, sentiment):
    cli("approve", *sentiment, *QUICK, "budget=4pp", "variant=int8", "out=runs/first", code=4)
    assert approve("variant=gelu_tanh", "cache_dir=second")[0] == 2
    approve(*ONE_MISTAKE, "budget=25pp", "cache_dir=third", code=0)
    assert approve("variant=gelu_sigmoid", "budget=25pp", code=0)[0] == 1


def test_approve_allows_for_a_sweep_on_a_model_object(approve, sentiment):
    keys = dict(key.split("=") for key in [*sentiment, *QUICK, "budget=4pp"])
    keys["model"] = transformers.AutoModelForSequenceClassification.from_pretrained(keys["model"])
    evalkit.run(**keys, variant="int8,gelu_tanh")
    assert approve("variant=int8") == (1, 0.985)


def test_approve_allows_for_each_variant_that_run_has_shown(approve, sentiment):
    keys = [*sentiment, *QUICK, "budget=4pp"]
    run_here(*keys, "variant=int8,gelu_tanh,drop_layers", RUINOUS)
    assert approve("variant=int8") == (1, 0.985)
    run_here(*keys, "variant=gelu_tanh", "limit=40", "seed=3", "metric=macro_f1")
    assert approve("variant=int8") == (1, 0.985)
    write_rows("renamed.jsonl", reviews()[::-1])
    (alone,) = run_here(*keys, "variant=gelu_sigmoid", "data=renamed.jsonl", "limit=60")
    assert alone.confidence == 0.95
    assert approve("variant=int8", "cache_dir=other") == (1, 0.99)
    approve(*ONE_MISTAKE, "budget=25pp", code=0)
    assert approve("variant=int8") == (1, 0.99)


def test_a_run_whose_cache_cannot_be_written_is_still_a_rival(approve, sentiment):
    Path("blocked").write_text("a file, where the cache would be")
    (row,) = run_here(*sentiment, *QUICK, "variant=gelu_tanh", "cache_dir=blocked")
    assert row.verdict == "APPROVED" and approve("variant=int8") == (1, 0.985)


def test_an_interrupted_row_is_a_rival(approve, sentiment, monkeypatch):
    def interrupt(journal, entry, append=Journal.append):
        append(journal, entry)
        if "samples" in entry:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "append", interrupt)
        run_here(*sentiment, *QUICK, "variant=gelu_tanh")
    assert approve("variant=int8") == (1, 0.985)


def test_a_stopped_approval_uses_an_attempt_up_unless_it_is_resumed(approve, monkeypatch):
    def stop(*keys, after="samples"):
        def interrupt(journal, entry, append=Journal.append):
            append(journal, entry)
            if after in entry:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(AssertionError, match="Interrupted"):
            patch.setattr(Journal, "append", interrupt)
            approve(*keys)

    stop("variant=gelu_sigmoid", after="setup")  # it has shown nothing
    stop("variant=int8")
    assert approve("variant=gelu_tanh")[0] == 2
    assert approve("variant=int8") == (1, 0.97)
    stop("variant=gelu_sigmoid")
    shutil.rmtree("gate")  # so it is not resumed, and its helpers may have changed
    assert approve("variant=gelu_sigmoid")[0] == 4


def test_the_variants_of_a_suite_are_rivals_once_each(approve, sentiment):
    check = dict(key.split("=") for key in [*sentiment, "min_speedup=0"])
    checks = {"plain": check, "macro": check | {"metric": "macro_f1"}}
    Path("both.yaml").write_text(json.dumps({"checks": checks}))
    run_here("suite=both.yaml", "timing.enabled=false", "variant=int8,gelu_tanh")
    assert approve("variant=int8") == (1, 0.985)


def test_runs_on_other_samples_cost_an_approval_nothing(approve, sentiment):
    write_rows("other.jsonl", [row | {"text": f"{row['text']} Yes."} for row in reviews()])
    run_here(*sentiment, *QUICK, "variant=int8,gelu_tanh", "data=other.jsonl")
    assert approve("variant=int8") == (1, 0.97)


def test_a_rejection_rules_a_rival_out_only_where_it_still_holds(approve, sentiment):
    (row,) = run_here(*sentiment, *QUICK, *ONE_MISTAKE, "budget=0.5pp", "rule=exact")
    assert row.verdict == "REJECTED"
    assert approve("variant=int8") == (1, 0.985)


def test_each_edit_of_a_kernels_helper_is_a_rival(approve, sentiment):
    Path("k.py").write_text(
        "import scale\ndef gelu(x): return scale.BY * x * (1.702 * x).sigmoid()\n"
    )
    keys = ["variant=custom", "variant.custom.kernel=k.py:gelu", "variant.custom.replaces=gelu"]
    for by in ("1", "1.01", "1.001"):
        Path("scale.py").write_text(f"BY = {by}\n")
        run_here(*sentiment, *QUICK, *keys)
    assert approve(*keys) == (1, 0.99)


def test_the_luckiest_seed_of_a_partial_draw_has_the_others_as_rivals(approve, sentiment):
    run_here(*sentiment, *QUICK, "variant=int8", "limit=80", "seed=0,1,2")
    assert approve("variant=int8", "limit=80", "seed=1") == (1, 0.99)
    assert approve("variant=int8", "seed=1") == (1, 0.97)


def test_no_progress_line_gives_a_verdict_that_the_table_changes(cli, sentiment, no_workers):
    Path("mistake.py").write_text(_MISTAKE)
    # The first row passes only once the second has.
    said = cli("run", *sentiment, *QUICK, "budget=6pp", "variant=custom,none", ONE_MISTAKE[1])
    assert said.out.count("APPROVED") == 2 and "INCONCLUSIVE" not in said.out + said.err
    assert said.err.count(": measured") == 2


def test_another_draw_of_the_same_file_is_another_attempt(approve, monkeypatch):
    monkeypatch.setattr("evalkit.store.history._SKETCH", 1)  # as if the draws had nothing in common
    keys = ["variant=gelu_tanh", "limit=80", "budget=5pp"]
    assert [approve(*keys, f"seed={seed}")[0] for seed in (0, 1, 2)] == [1, 2, 3]


def test_a_small_draw_may_grow_but_another_seed_is_another_attempt(approve):
    draws = [("limit=40", "seed=0"), ("limit=48", "seed=0"), ("limit=48", "seed=1")]
    assert [approve("variant=gelu_tanh", *draw)[0] for draw in draws] == [1, 1, 2]


def test_timing_a_borderline_kernel_afresh_is_another_attempt(approve, monkeypatch):
    monkeypatch.setattr("evalkit.gate.speed._judge_bounds", lambda *_: (Verdict.INCONCLUSIVE, ""))
    keys = ["variant=gelu_tanh", "budget=20pp", "timing.enabled=true", "min_speedup=1"]
    numbers = [approve(*keys)[0], approve(*keys)[0]]
    shutil.rmtree("gate")
    assert [*numbers, approve(*keys)[0]] == [1, 1, 2]


def test_a_sweep_of_seeds_shares_the_rate_too(sentiment):
    rows = run_here(*sentiment, *QUICK, "variant=int8", "limit=30", "seed=0,1")
    assert [row.confidence for row in rows] == [0.975, 0.975]


def test_only_the_demos_own_voices_are_fixed():
    Path("a.jsonl").write_text(json.dumps({"audio": str(DEMO / "000.opus"), "text": "a"}))
    found = [plan(*keys, config_name="demo")[0] for keys in ([], ["data=a.jsonl"])]
    assert [job.criteria.groups for job in found] == ["fixed", "sampled"]


def test_declared_attempts_split_the_rate_evenly_and_run_out(approve, cli, sentiment):
    assert approve("variant=int8", "attempts=2") == (1, 0.975)
    assert approve("variant=gelu_tanh", "attempts=2") == (2, 0.975)
    keys = [*sentiment, *QUICK, "variant=fused_norm", "attempts=2"]
    assert "raise attempts" in cli("approve", *keys, "out=gate", code=1).err
    assert not Path("gate/approval.json").exists()
    assert "a key of `evalkit approve`" in cli("run", *keys, code=2).err


@pytest.mark.parametrize("resident", ["both", "one"])
def test_pairs_from_a_busy_machine_are_timed_again(sentiment, monkeypatch, resident):
    keys = [*sentiment, "variant=gelu_tanh", "min_speedup=0.001", f"timing.resident={resident}"]
    ticks = iter(range(10**6))
    monkeypatch.setattr("evalkit.trials.clock._queued_seconds", lambda: next(ticks))
    (busy,) = run_here(*keys)
    assert busy.verdict == "INCONCLUSIVE" and "the machine was busy" in busy.reason
    monkeypatch.setattr("evalkit.trials.clock._queued_seconds", lambda: 0)
    (quiet,) = run_here(*keys)
    assert (quiet.verdict, quiet.id, quiet.samples) == ("APPROVED", busy.id, 96)
    assert quiet.speedup != busy.speedup


def test_a_kernel_that_failed_midway_does_not_pass_on_a_second_run(sentiment, monkeypatch):
    Path("k.py").write_text(
        "import sys\n"
        "def flaky(model):\n"
        "    def hook(*_):\n"
        "        assert next(sys.flaky_calls) != 8\n"
        "    model.classifier.register_forward_hook(hook)\n"
    )
    monkeypatch.setattr("sys.flaky_calls", iter(range(10**6)), raising=False)
    keys = [*sentiment, *QUICK, "variant=custom", "variant.custom.kernel=k.py:flaky"]
    assert run_here(*keys)[0].verdict == "ERROR"
    (row,) = run_here(*keys)
    assert (row.verdict, row.loss) == ("INCONCLUSIVE", 0) and "failed midway" in row.reason


@pytest.mark.parametrize("case", ["exact match", "KL, 1% broken"])
def test_early_approval_keeps_its_error_rate(case):
    assert simulate_early(WITHIN_REACH[case](), 1600, 200)[0][Verdict.APPROVED] <= 0.06 * 200


def test_a_harmless_variant_is_approved_on_a_fraction_of_a_large_set():
    outcomes, used = simulate_early(questions(0.65, 0.03, 0), 14_000, 20, room=2)
    assert outcomes == {Verdict.APPROVED: 20} and used < 0.2


def test_early_approval_waits_for_all_samples_where_a_loop_is_unguarded():
    used = [
        simulate_early(LOOPS[case](), 6400, 3, room=20)[1]
        for case in ("rare loops, guarded", "rare loops, stop_loops=false")
    ]
    assert used[0] < 0.1 and used[1] == 1


def test_the_shipped_budgets_can_be_proven_on_their_sets():
    checks = yaml.safe_load((BUILT_IN / "suite" / "llm.yaml").read_bytes())["checks"]
    assert all(checks[name]["budget"] == f"{figures[-1]}pp" for name, figures in LLM.items())
    assert simulate_suite("a harmless variant, at recovery=98%", 20)[Verdict.APPROVED] >= 17
