import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from support import ROOT, SENTENCES, WHISPER, SameProcess, plan, results, value_of

import evalkit
from evalkit.config.variant_files import render_variant_file
from evalkit.data.sample import Sample
from evalkit.data.split import split_samples
from evalkit.files import default_cache_dir, read_json
from evalkit.gate.accuracy import judge
from evalkit.gate.decision import Criteria
from evalkit.gate.metrics import find_metric
from evalkit.job import STOP_LOOPS, Provenance, Variant
from evalkit.measure.trial_runner import TrialRunner
from evalkit.search.climb import Candidate, Climb, drop_near_duplicates
from evalkit.search.race import Race, confirmation_criteria
from evalkit.search.schedule import Schedule
from evalkit.shipping.applying import fit_recipe
from evalkit.shipping.recipes import Recipe
from evalkit.swaps.loops import find_guard, stop_loops

FRAGILE = "model.layers.0"


@pytest.fixture(scope="module")
def fragile(small_model, tmp_path_factory):
    """The same function, but with one huge channel in one block, which ruins int8 there."""
    source, folder = small_model[1].partition("=")[2], tmp_path_factory.mktemp("fragile")
    shutil.copytree(source, folder, dirs_exist_ok=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    block = model.get_submodule(FRAGILE)
    for norm in (block.input_layernorm, block.post_attention_layernorm):
        norm.weight[0] *= 400
    readers = [getattr(block.self_attn, f"{name}_proj") for name in "qkv"]
    for layer in (*readers, block.mlp.gate_proj, block.mlp.up_proj):
        layer.weight[:, 0] /= 400
    model.save_pretrained(folder)
    return [*small_model, f"model={folder}", "limit=null"]


class Metered(SameProcess):
    """A clock that cannot flake: each block takes a second, or half of one with int8."""

    asked = []  # noqa: RUF012

    def _call(self, log, timeout, method, arguments):
        answer = super()._call(log, timeout, method, arguments)
        if method == "open":
            return answer
        details = arguments["arguments"]
        self.asked.append(arguments["method"])
        steps = details.get("steps", [])
        globs = tuple(f"{g}." for step in steps for g in step["options"].get("include", []))
        gain = self.gain(details)
        if "sites" in answer:
            sites = {s: 1 - gain * f"{s}.".startswith(globs) for s in answer["sites"]}
            answer |= {"sites": sites, "seconds": sum(sites.values()), "longest": 100}
        elif "runaways" in answer:
            answer["seconds"] = [1, 1 - gain * bool(globs)]
        return answer

    def gain(self, details):
        return 0.5


@pytest.fixture
def search(cli, no_workers, monkeypatch, fragile):
    monkeypatch.setattr("evalkit.search.trials.Worker", Metered)
    keys = ["variant=int8", "min_speedup=0", "batch_size=4", "timing.pairs=1", "out=out"]
    return lambda *more: cli("search", *fragile, *keys, *more).out


def explain(cli, *keys):
    return json.loads(cli("explain", *keys, "out=out", "--format=json").out)


def test_explain_ranks_a_fragile_block_first(cli, no_workers, fragile):
    first, *others = explain(cli, *fragile, "variant=int8", "budget=1%")["blocks"]
    assert (first["block"], first["harmful"]) == (FRAGILE, True)
    assert len(others) == 4 and not any(row["harmful"] for row in others)
    assert first["kl"] > 10 * others[0]["kl"]
    assert FRAGILE in cli("report", "out").out


def test_explain_shows_an_error_that_the_next_norm_cancels_as_harmless(
    cli, no_workers, small_model
):
    Path("loud.py").write_text("def loud(block, *a, **k):\n    return 3 * block(*a, **k)\n")
    keys = ["variant.custom.kernel=loud.py:loud", "variant.custom.replaces=LlamaDecoderLayer"]
    rows = {r["block"]: r for r in explain(cli, *small_model, "variant=custom", *keys)["blocks"]}
    last, first = rows["model.layers.3"], rows["model.layers.0"]
    assert last["entry_error"] == pytest.approx(2) == first["entry_error"]
    assert last["output_error"] < 1e-3 and not last["passes_tolerance"] and not last["harmful"]
    assert first["harmful"]


def test_a_model_that_fails_to_load_on_resuming_is_blamed_on_no_candidate(
    cli, no_workers, small_model, monkeypatch
):
    explain(cli, *small_model, "variant=relu", "limit=2")
    with monkeypatch.context() as patch:
        patch.setattr("evalkit.measure.loading._read_weights", lambda *_: 1 / 0)
        words = ["explain", *small_model, "variant=hard_silu", "limit=2", "out=out"]
        assert "cannot be loaded" in cli(*words, code=1).err
    assert "ERROR" not in cli(*words).out


def test_search_spares_the_fragile_block_and_its_winner_is_usable(search, cli, report, fragile):
    keys = ["budget=2%", "variant.int8.smoothing=null"]
    assert "Winner: out/winner.yaml" in search(*keys)
    (row,) = report("out")
    assert row["verdict"] == "APPROVED" and "held out" in row["data"]
    assert row["confidence"] == 0.975
    (folder,) = results("out")
    swapped = folder.journal.read().setup["coverage"][0]["modules"]
    assert any("layers.3" in n for n in swapped) and not any(FRAGILE in n for n in swapped)
    Metered.asked.clear()
    assert "Winner: out/winner.yaml" in search(*keys) and not Metered.asked
    cli("approve", *fragile, "variant=out/winner.yaml", "min_speedup=0", "budget=2%", "out=gate")
    assert report("gate")[0]["samples"] == row["samples"]
    assert "left out, as tries or a search have used them" in cli("verify", "gate").out
    shutil.rmtree(Path(os.environ["EVALKIT_CACHE"], "history"))  # the winner's file knows them too
    cli("approve", *fragile, "variant=out/winner.yaml", "min_speedup=0", "budget=2%", "out=far")
    assert report("far")[0]["samples"] == row["samples"]
    with pytest.raises(evalkit.EvalkitError, match="has other weights"):
        evalkit.apply(tiny.build("llama"), "out/winner.yaml")


def test_a_looser_budget_gives_a_faster_mix_and_a_hopeless_one_no_winner(search, report):
    assert "no winner" in search("budget=0.0001%", "variant.int8.smoothing=null")
    assert not list(Path("out").glob("winner*"))
    said = search("budget=200%", "variant.int8.smoothing=null")
    assert "2.00x [2.00, 2.00] as fast as lossless" in " ".join(said.split())
    (row,) = report("out", "--filter=verdict=APPROVED")
    assert row["details"]["coverage"][0]["matched"] == 4 * 7 + 1


@pytest.mark.parametrize(
    "gain",
    [
        lambda _, details: 0 if details["turn"] else 0.5,  # one lucky timing
        lambda _, details: 0.5 if "batches" in details else 0,  # only under teacher forcing
    ],
)
def test_a_loss_that_buys_no_measured_speed_leaves_lossless_the_winner(search, monkeypatch, gain):
    monkeypatch.setattr(Metered, "gain", lambda self, own: gain(self, {"turn": 0} | own))
    assert "it is lossless" in " ".join(
        search("budget=200%", "variant.int8.smoothing=null").split()
    )
    (job,) = plan("variant=out/winner.yaml", "limit=2")
    assert [step.name for step in job.variant.steps] == ["lossless"]


def test_falling_back_on_lossless_does_not_forget_the_attempts(search, monkeypatch):
    def attempts():
        return read_json(Path(default_cache_dir(), "history", "attempts.json"))["entries"]

    assert "no winner" in search("budget=0.5%")
    failed = attempts()
    assert {attempt["number"] for attempt in failed} == {1}  # all its finalists are one attempt
    shutil.rmtree("out")
    with monkeypatch.context() as patch:
        patch.setattr(Metered, "gain", lambda *_: 0)
        assert "it is lossless" in " ".join(search("budget=200%").split())
    assert attempts()[0] == failed[0]
    shutil.rmtree("out")
    assert "it is lossless" not in " ".join(search("budget=200%").split())
    assert all(attempt["ended_for"] for attempt in attempts())  # but not for 0.5%


def test_no_search_is_confirmed_on_what_an_earlier_one_tuned_on(search):
    search("budget=200%", "variant.int8.smoothing=null")
    (first,) = ({s["id"] for s in own.journal.read().samples} for own in results("out"))
    shutil.rmtree("out")
    search("budget=200%", "variant.int8.smoothing=null", "search.share=0.1")
    second = {s["id"] for s in results("out")[0].journal.read().samples}
    assert second and second <= first


def test_a_search_calibrates_on_as_many_samples_as_it_is_told(search):
    search("budget=200%", "variant.int8.smoothing=0.5", "variant.int8.calibration=2")
    trials = map(json.loads, next(Path("out").glob("*/trials.jsonl")).read_text().splitlines())
    assert [own["asked"]["count"] for own in trials if own.get("question") == "calibrate"] == [2]


def test_a_short_search_calibrates_on_less_and_names_what_it_left_untried(search, cli, fragile):
    keys = ["variant=int8", "variant.int8.smoothing=0.5", "min_speedup=0", "budget=200%"]
    said = cli("search", *fragile, *keys, "search.minutes=0.00001", "out=out").err
    trials = map(json.loads, next(Path("out").glob("*/trials.jsonl")).read_text().splitlines())
    assert [own["asked"]["count"] for own in trials if own.get("question") == "calibrate"] == [1]
    assert "no time to try int8 in full: raise search.minutes" in said


def test_a_step_whose_gain_a_later_one_undid_is_not_in_the_winner(search, monkeypatch):
    class Overlapping(Metered):
        """bf16 saves a fifth of the time alone, and costs a tenth beside int8."""

        def _call(self, log, timeout, method, arguments):
            answer = super()._call(log, timeout, method, arguments)
            names = {step["name"] for step in arguments.get("arguments", {}).get("steps", [])}
            if "bf16" in names and "sites" in answer:
                factor = 1.1 if "int8" in names else 0.8
                answer["sites"] = {site: own * factor for site, own in answer["sites"].items()}
                answer["seconds"] *= factor
            return answer

    monkeypatch.setattr("evalkit.search.trials.Worker", Overlapping)
    assert "+bf16" in search("variant=bf16,int8", "budget=200%", "variant.int8.smoothing=null")
    (job,) = plan("variant=out/winner.yaml", "limit=2")
    assert [step.name for step in job.variant.steps] == ["int8", "lossless"]


def test_a_winner_is_exported_as_approved_until_it_is_edited(search, cli, monkeypatch, fragile):
    monkeypatch.setattr("evalkit.shipping.exporting._load_in_new_process", lambda *_: None)
    search("budget=200%", "variant.int8.smoothing=0.5")
    Path("first").mkdir()
    assert "!" not in cli("export", "out/winner.yaml", "--output=first").out
    assert Path("first/variant.yaml").exists() and list(Path("first").glob("peaks-*"))
    winner = Path("out/winner.yaml")
    winner.write_text(winner.read_text().replace("smoothing: 0.5", "smoothing: 0.9"))
    assert "STALE" in cli("export", winner, "--output=second", code=1).err
    model = transformers.AutoModelForCausalLM.from_pretrained(value_of(fragile, "model"))
    with pytest.raises(evalkit.EvalkitError, match=r"STALE.*smoothing was 0\.5"):
        evalkit.apply(model, winner)


def test_a_search_writes_an_ordinary_record_that_moves_with_its_winner(search, cli):
    search("budget=200%", "variant.int8.smoothing=0.5")
    (check,) = json.loads(cli("verify", "out/approval.json", "--format=json").out)["checks"]
    assert (check["attempt"], check["confidence"]) == (1, 0.975)
    search("budget=300%", "variant.int8.smoothing=0.5")
    assert "300%" in cli("verify", "out/winner-2.yaml").out
    shutil.move("out", "kept")
    assert "200%" in cli("verify", "kept/winner.yaml").out
    Path("kept/approval.json").unlink()
    assert "not beside it" in cli("export", "kept/winner.yaml", "--output=shipped", code=1).err


@pytest.mark.parametrize("file", ["helper.py", "k.py"])
def test_a_winner_whose_kernel_or_helper_was_edited_is_refused(search, cli, fragile, file):
    Path("helper.py").write_text("SLOPE = 1.001\n")
    kernel = "from helper import SLOPE\ndef silu(x):\n    return x * (SLOPE * x).sigmoid()\n"
    Path("k.py").write_text(kernel)
    keys = ["variant.custom.kernel=k.py:silu", "variant.custom.replaces=silu"]
    search("budget=200%", "variant=custom", *keys)
    load = transformers.AutoModelForCausalLM.from_pretrained
    evalkit.apply(load(value_of(fragile, "model")), "out/winner.yaml")
    Path(file).write_text(Path(file).read_text() + "SLOPE = 5\n")
    with pytest.raises(evalkit.EvalkitError, match=f"STALE .{file} changed"):
        evalkit.apply(load(value_of(fragile, "model")), "out/winner.yaml")
    assert f"{file} changed" in cli("export", "out/winner.yaml", "--output=shipped", code=1).err


def test_a_search_follows_the_projects_policy(search, cli, fragile):
    check = dict(key.split("=") for key in fragile) | {"min_speedup": 0, "batch_size": 4}
    checks = {"tuned": {"budget": "200%"}, "kl": {"metric": "kl", "budget": "0.5nats"}}
    Path("policy.yaml").write_text(json.dumps(check | {"checks": checks}))
    keys = ["variant=int8", "variant.int8.smoothing=null", "timing.pairs=1"]
    assert "policy=none" in cli("search", *fragile, *keys, "out=out", code=2).err
    said = cli("search", *keys, "out=gate").out
    assert "Its record: gate/approval.json" in said
    found = json.loads(cli("verify", "gate", "--format=json").out)
    assert [check["name"] for check in found["checks"]] == ["tuned", "kl"]
    search("budget=200%", "policy=none")
    assert "not made under the policy" in cli("verify", "out", code=5).out


def test_a_winner_with_the_loop_guard_is_read_back_as_it_was_judged():
    (job,) = plan("variant=int8+lossless", "limit=2")
    judged = Variant("", (*job.variant.steps, STOP_LOOPS))
    Path("winner.yaml").write_text(render_variant_file(judged.steps, Path()))
    assert plan("variant=winner.yaml", "limit=2")[0].variant.content == judged.content


def test_a_search_goes_on_from_the_plain_model_if_lossless_fails(search, monkeypatch):
    monkeypatch.setattr("evalkit.swaps.lossless.packed_linears", lambda *_: 1 / 0)
    said = search("budget=200%", "variant.int8.smoothing=null")
    assert "! lossless: it raised ZeroDivisionError" in said and "Winner" in said


def test_apply_in_a_fresh_process_gives_the_outputs_that_were_approved(search, fragile):
    search("budget=2%", "variant.int8.smoothing=0.5")
    approved = results("out")[0].journal.read().samples[0]
    start, end = map(int, approved["id"].split()[1].split("-"))
    folder, text = (key.partition("=")[2] for key in (fragile[-2], fragile[2]))
    shutil.move("out", "elsewhere")
    script = f"""
import evalkit, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({folder!r})
tokens = transformers.AutoTokenizer.from_pretrained({folder!r})(open({text!r}).read()).input_ids
evalkit.apply(model, "elsewhere/winner.yaml")
logits = model(torch.tensor([tokens[max(0, {end} - 25) : {end} - 1]])).logits[0, {start - end}:]
print(torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[{start}:{end}]), reduction="sum").item())
"""
    loss = float(subprocess.check_output([sys.executable, "-c", script]))
    variant, baseline = (approved[side]["counts"][0] for side in ("variant", "baseline"))
    assert abs(loss - variant) < abs(baseline - variant) / 20
    assert list(Path("elsewhere").glob("peaks-*.safetensors"))


def test_apply_leaves_the_model_alone_if_the_variant_does_not_fit(small_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(small_model[1].partition("=")[2])
    with pytest.raises(evalkit.EvalkitError, match="no Whisper encoder"):
        evalkit.apply(model, "int8+merge_silence")
    assert type(model.lm_head) is torch.nn.Linear


def test_the_split_keeps_groups_and_repeated_samples_on_one_side():
    samples = [Sample(str(n), {}, "", f"g{n % 20}", 1, str(n % 190)) for n in range(200)]
    parts = split_samples(samples, 0.25, 0)
    for name in ("group", "digest"):
        searched, held = ({getattr(s, name) for s in part} for part in parts.values())
        assert searched and held and not searched & held
    assert 40 <= len(parts["search"]) <= 60


def test_the_split_keeps_together_what_is_the_same_to_the_model():
    samples = [Sample(str(n), {}, "", None, 1, str(n), same_as=f"s{n % 40}") for n in range(200)]
    searched, held = ({s.same_as for s in own} for own in split_samples(samples, 0.25, 0).values())
    assert (len(searched), len(held)) == (10, 30)


def test_fifty_candidates_just_over_the_budget_are_approved_in_at_most_5_percent_of_searches():
    random, criteria = np.random.default_rng(0), Criteria("3pp", 0, "confident", 0.95, True)
    runs, approved, lucky = 150, 0, 0

    def draw(count):
        """4.1% break and 1% heal: a true loss of 3.1pp."""
        kinds = random.choice(4, count, p=[0.859, 0.041, 0.01, 0.09])
        sides = kinds < 2, kinds % 2 == 0
        return [np.stack([right, np.ones(count)], axis=1) for right in sides]

    def score(candidate, start, stop):
        before, after = draw(200 * (stop - start))
        return {"baseline": [*before], "variant": [*after], "runaways": 0, "seconds": [2, 1]}

    level = confirmation_criteria(criteria).confidence
    for _ in range(runs):
        race = Race([0.06] * 50, score, 1, 600, find_metric("accuracy"), criteria)
        finalists = race.run()
        assert 1 <= len(finalists) <= 2
        verdicts = [
            judge(*draw(600), metric="accuracy", budget="3pp", confidence=level) for _ in finalists
        ]
        approved += any(found.verdict == "APPROVED" for found in verdicts)
        lucky += any(placing.loss <= 3 for placing in race.scores.values())
    assert approved <= 0.05 * runs and lucky > 0.5 * runs


def test_a_winner_of_format_1_still_loads():
    (job,) = plan(f"variant={ROOT / 'tests/stored/format-1-trials/winner.yaml'}", "limit=2")
    assert job.variant.steps[0].options["layers"]


def test_a_rung_that_is_barely_faster_and_far_more_harmful_does_not_hide_the_one_below():
    figures = [(0.007, 1.4), (0.0071, 1.5), (0.04, 2.0), (0.08, 2.02), (0.2, 2.4)]
    kept = drop_near_duplicates([Candidate({}, None, kl, speedup) for kl, speedup in figures])
    assert [candidate.speedup for candidate in kept] == [1.5, 2.0, 2.4]


def test_a_winners_file_cannot_pick_what_a_policy_leaves_out(search, cli, fragile):
    search("budget=2%", "variant.int8.smoothing=null")
    shutil.rmtree(Path(os.environ["EVALKIT_CACHE"], "history"))
    check = dict(key.split("=") for key in fragile) | {"budget": "2%", "min_speedup": 0}
    Path("policy.yaml").write_text(json.dumps({"checks": {"a": check}}))
    keys = ["variant=out/winner.yaml", "policy=policy.yaml", "timing.enabled=false", "out=gate"]
    assert "searched on the policy's own data" in cli("approve", *keys, code=1).err
    Path("other.txt").write_text("\n".join(text[:-1] for text in SENTENCES[:40]))
    Path("policy.yaml").write_text(json.dumps({"checks": {"a": check | {"data": "other.txt"}}}))
    cli("approve", *keys)


def test_a_model_that_decodes_under_the_loop_guard_is_calibrated():
    (job,) = plan(f"model={WHISPER}", "data=demo", "limit=1", "language=en")
    runner = TrialRunner(lambda **_: None, None)
    runner._load(job)
    (smoothed,) = plan("variant=int8", "variant.int8.smoothing=0.5", "limit=2")
    runner.calibrate(steps=smoothed.variant.steps, path="peaks.safetensors", count=1)
    assert "proj_out" in load_file("peaks.safetensors")


def test_a_winner_that_was_judged_without_the_loop_guard_ships_without_it():
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    variant = plan("variant=int8", "limit=2")[0].variant
    judged = replace(
        variant, provenances=(Provenance("whisper-tiny", [], [], content=variant.content),)
    )
    fitted = [fit_recipe(model, [Recipe(own)], None).variant for own in (judged, variant)]
    assert [own.stops_loops for own in fitted] == [False, True]


def test_the_loop_guard_finds_a_wrapped_model():
    wrapper = torch.nn.Sequential(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER))
    stop_loops(wrapper)
    assert find_guard(wrapper[0]).stops


def schedule(minutes, batches, budget="1pp"):
    (job,) = plan("variant=int8", f"budget={budget}", "limit=2")
    survey = {"metric": ("wer",), "batch_seconds": 2.0, "untimed_seconds": 1.0, "is_cut": False}
    survey |= {"withheld_batches": batches, "withheld": 8 * batches, "withheld_pieces": 8 * batches}
    return Schedule(job, survey, 60 * minutes).with_affordable_holdout()


def test_a_second_confirmation_is_quicker_unless_it_needs_the_baselines_logits():
    words = schedule(20, 250)
    drift = replace(words, survey=words.survey | {"metric": ("kl",)})
    assert words.confirming(is_first=False) < words.confirming()
    assert drift.confirming(is_first=False) == drift.confirming() == words.confirming()


def test_a_large_holdout_is_cut_to_the_time_but_never_under_what_a_proof_needs():
    small, large, hurried = schedule(20, 250), schedule(20, 10_000), schedule(2, 10_000)
    assert not small.survey["is_cut"] and small.tuning() + small.confirming() <= 1200
    assert large.survey["is_cut"] and 2000 < large.survey["withheld"] < 4000
    assert large.is_possible and large.tuning() + large.confirming() <= 1200
    assert hurried.survey["withheld"] == 2000 and not hurried.is_possible
    assert schedule(hurried.minutes_needed, 10_000).is_possible
    assert schedule(20, 10_000, "0.1pp").survey["withheld"] > 12_000


def test_a_cut_holdout_is_what_the_winner_is_judged_on(search, monkeypatch, cli):
    def cut(schedule):
        return replace(schedule, survey=schedule.survey | {"withheld": 7, "is_cut": True})

    monkeypatch.setattr(Schedule, "with_affordable_holdout", cut)
    search("budget=500%", "rule=exact")
    assert read_json(Path("out/approval.json"))["checks"][0]["figures"]["samples"] == 7
    cli("verify", "out/approval.json")


def test_a_finalist_that_there_is_no_time_for_waits_for_the_next_command(search, monkeypatch):
    with monkeypatch.context() as late:
        late.setattr("evalkit.search.search.OVERRUN", 0)
        search("budget=0.001%")
    assert len(results("out")) == 1
    search("budget=0.001%")
    assert len(results("out")) > 1


def test_a_likely_move_that_the_first_pass_had_no_time_for_is_still_tried(search, monkeypatch):
    take = Climb._take_harmless
    monkeypatch.setattr(Climb, "_take_harmless", lambda self, moves, _: take(self, moves, 0))
    assert "as fast as lossless" in " ".join(search("budget=200%").split())
