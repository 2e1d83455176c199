"""Sampling: the distribution that is drawn from, and the noise that two sides share."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from lm_eval_files import write_tasks
from scipy import stats
from server_stand_in import StandIn
from support import SENTENCES, changed, predict, run_here, value_of, write_rows

import evalkit
from evalkit.runtimes.sampling import Sampling

LOGITS = 2 * torch.randn(1, 60, generator=torch.Generator().manual_seed(0))
DRAWS = 20_000


def expected_chances(sampling):
    warpers = [transformers.TopKLogitsWarper(sampling.top_k or 60)]
    warpers += [
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    warpers.insert(
        3 * sampling.filters_first, transformers.TemperatureLogitsWarper(sampling.temperature)
    )
    return transformers.LogitsProcessorList(warpers)(None, LOGITS).double().softmax(dim=1)[0]


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0.7),
        Sampling(1.5, top_k=7),
        Sampling(0.7, top_p=0.9),
        Sampling(1.3, top_k=12, top_p=0.8, min_p=0.2),
        Sampling(0.6, top_p=0.9, min_p=0.02, filters_first=True),
    ],
    ids=str,
)
def test_it_draws_from_the_distribution_that_transformers_does(sampling):
    drawn = sampling.draw(LOGITS.expand(DRAWS, -1), range(DRAWS), 3).bincount(minlength=60)
    expected = DRAWS * expected_chances(sampling)
    assert not drawn[expected == 0].any()
    common = expected > 5
    assert ((drawn - expected).square() / expected)[common].sum() < stats.chi2.ppf(
        0.999, common.sum()
    )


def test_sides_part_only_where_they_differ_and_steps_are_independent():
    sampling, rows = Sampling(1.0), LOGITS.expand(DRAWS, -1)
    near = rows + 0.05 * torch.randn(60, generator=torch.Generator().manual_seed(1))
    first, second, later = (
        sampling.draw(x, range(DRAWS), n) for x, n in ((rows, 0), (near, 0), (rows, 1))
    )
    assert (first == second).double().mean() > 0.96
    by_chance = float(expected_chances(sampling).square().sum())
    assert float((first == later).double().mean()) == pytest.approx(by_chance, abs=0.01)


@pytest.fixture
def keys(small_model):
    rows = [{"input": text[:20], "reference": text[20:]} for text in SENTENCES[:24]]
    usual = ["task=generate", small_model[1], f"data={write_rows('rows.jsonl', rows)}", "metric=f1"]
    usual += ["max_new_tokens=10", "temperature=0.7", "min_speedup=0", "timing.pairs=1"]
    return lambda *more: changed(usual, *more)


def texts(keys):
    return {name: said["value"] for name, said in predict(*keys)[0].items()}


def test_a_text_follows_from_the_seed_the_prompt_and_the_repeat_alone(keys):
    once, repeated = texts(keys()), texts(keys("repeats=2", "batch_size=5"))
    assert len(repeated) == 48 and once == {name: repeated[name] for name in once}
    for other in (texts(keys("seed=1")), texts(keys("temperature=0"))):
        assert sum(once[name] == other[name] for name in once) < 6
    assert sum(once[name] == repeated[f"{name}, repeat 2"] for name in once) < 6


def test_an_unchanged_model_changes_no_output_and_repeats_are_one_observation(keys):
    once, repeated = run_here(*keys("repeats=1,4", "top_p=0.9", "reference=baseline", "budget=5pp"))
    assert (once.samples, repeated.samples, repeated.loss, repeated.notes) == (24, 96, 0, [])
    assert repeated.loss_high == pytest.approx(once.loss_high)


def test_cached_predictions_follow_the_seed(keys):
    for seed in (0, 1):
        (row,) = run_here(*keys(f"seed={seed}", "timing.enabled=false"))
        assert row.details["changed"] == 0


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["temperature=null", "top_p=0.9"], "top_p is for sampling: set a temperature"),
        (["temperature=null", "repeats=4"], "repeats is for sampling"),
        (["temperature=-1"], "temperature=-1: input should be greater"),
        (["beams=2"], "a beam search cannot sample"),
        (["variant=ctranslate2", "reference=baseline"], "ctranslate2 samples by its own noise"),
    ],
)
def test_keys_that_do_not_fit_are_refused(keys, more, said):
    (row,) = run_here(*keys(*more))
    assert row.verdict == "ERROR" and said in row.reason


def test_a_server_gets_the_settings_and_a_seed_for_each_repeat(keys):
    with StandIn(value_of(keys(), "model")) as server:
        run_here(
            *keys("variant=server", f"variant.server.url={server.url}", "top_p=0.9", "repeats=2")
        )
        server.shutdown()
    settings = {
        (body["temperature"], body["top_p"], body["top_k"], body["min_p"])
        for body in server.requests
    }
    assert settings == {(0.7, 0.9, -1, 0)} and len({body["seed"] for body in server.requests}) == 48


def test_ctranslate2_samples_and_may_be_the_baseline(trained_keys):
    pytest.importorskip("ctranslate2")
    keys = changed(trained_keys("generate"), "baseline=ctranslate2", "temperature=2", "limit=24")
    for row in run_here(*keys, "variant=ctranslate2,none"):
        assert row.verdict != "ERROR" and row.baseline < 70, row.reason


def test_a_harness_task_gets_the_sampling_and_the_votes_that_it_asks_for(small_model):
    task = yaml.safe_load((write_tasks(Path("tasks")) / "write.yaml").read_text())
    task["generation_kwargs"] |= {"do_sample": True, "temperature": 0.9}
    votes = [
        {"function": "regex", "regex_pattern": r"(\w)"},
        {"function": "majority_vote"},
        {"function": "take_first"},
    ]
    voting = task | {
        "task": "vote",
        "repeats": 5,
        "filter_list": [{"name": "vote", "filter": votes}],
    }
    for settings in (task, voting):
        Path(f"tasks/{settings['task']}.yaml").write_text(yaml.safe_dump(settings))
    keys = [small_model[1], "include_path=tasks"]
    sampled, source = predict("task=lm_eval:write", *keys)
    greedy = predict("task=lm_eval:write", *keys, "temperature=0")[0]
    assert source.describe()["decoding"]["temperature"] == 0.9
    assert sum(sampled[name]["value"] == greedy[name]["value"] for name in greedy) < 8
    voted = predict("task=lm_eval:vote", *keys)[0].values()
    # The text that is kept is the first vote, which the others may outvote.
    assert any(said["value"] != said["text"].strip()[:1] for said in voted)
    assert sum(said["tokens"] for said in voted) > 4 * sum(
        said["tokens"] for said in sampled.values()
    )


def test_apply_and_export_keep_the_sampling_that_was_approved(
    trained_keys, cli, no_workers, monkeypatch
):
    monkeypatch.setattr("evalkit.shipping.exporting._load_in_new_process", lambda *_: None)
    shutil.copytree(value_of(trained_keys("generate"), "model"), "model")
    transformers.GenerationConfig(
        do_sample=True, top_k=5, typical_p=0.5, eos_token_id=20
    ).save_pretrained("model")
    keys = changed(trained_keys("generate"), "model=model", "temperature=0.2", "top_p=0.9")
    cli("approve", *keys, "variant=int8_weights", "out=gate")
    model = evalkit.apply(
        transformers.AutoModelForCausalLM.from_pretrained("model"), "gate/approval.json"
    )
    judged = {"do_sample": True, "temperature": 0.2, "top_p": 0.9, "top_k": 0, "typical_p": 1}
    assert {name: getattr(model.generation_config, name) for name in judged} == judged
    assert model.generate(torch.tensor([[1, 2]]), max_new_tokens=2).shape[1] > 2
    cli("export", "gate/approval.json", "--output", "shipped")
    assert (
        judged.items() <= json.loads(Path("shipped/export.json").read_bytes())["decoding"].items()
    )
