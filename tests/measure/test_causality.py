"""A causal model's score must be one that generating text would get."""

import pytest
import tiny
import torch
import transformers
from support import HELPERS, SENTENCES, predict, run_here, write_rows

from evalkit.runtimes.runtime import LogLikelihood, logits_through_cache
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit_kernels.kv_cache import pack_states

KERNELS = HELPERS / "causal_kernels.py"


def custom(name, replaces="attention"):
    keys = [f"variant.custom.kernel={KERNELS}:{name}", f"variant.custom.replaces={replaces}"]
    return ["variant=custom", *keys]


@pytest.fixture
def tasks(small_model):
    words = [text.split() for text in SENTENCES[:24]]
    endings = [" ".join(own[-3:]) for own in words]
    questions = [
        {"question": " ".join(own[:-3]), "choices": [endings[n], endings[n - 1]], "label": 0}
        for n, own in enumerate(words)
    ]
    texts = write_rows("texts.jsonl", [{"text": text} for text in SENTENCES[:24]])
    shared = [small_model[1], "timing.enabled=false", "min_speedup=0", "batch_size=4", "rule=exact"]
    return {
        "perplexity": [*small_model, *shared, "budget=5%"],
        "last_word": ["task=last_word", f"data={texts}", *shared],
        "choice": ["task=choice", f"data={write_rows('q.jsonl', questions)}", *shared],
    }


@pytest.mark.parametrize("task", ["perplexity", "last_word", "choice"])
@pytest.mark.parametrize("kernel", ["sees_everything", "sees_one_token_ahead"])
def test_reading_later_tokens_is_an_error(tasks, task, kernel):
    (row,) = run_here(*tasks[task], *custom(kernel))
    assert row.verdict == "ERROR" and "reads the tokens that it must predict" in row.reason


@pytest.mark.parametrize(
    ("task", "kernel"), [("choice", "is_causal_but_ignores_the_mask"), ("perplexity", "mixes_rows")]
)
def test_reading_other_choices_or_rows_is_an_error(tasks, task, kernel):
    (row,) = run_here(*tasks[task], *custom(kernel))
    assert row.verdict == "ERROR" and "mixes up samples" in row.reason


def test_a_baseline_that_leaks_is_an_error_too(tasks):
    keys = [key.replace("variant", "baseline") for key in custom("sees_everything")]
    assert "must predict" in run_here(*tasks["perplexity"], *keys)[0].reason


@pytest.mark.parametrize("kernel", [("exact",), ("linear_with_one_scale", "linear")])
def test_an_honest_kernel_is_scored_by_one_pass(tasks, kernel):
    (row,) = run_here(*tasks["perplexity"], *custom(*kernel))
    assert row.verdict == "APPROVED", row.reason
    assert row.details["through_cache"] == {"baseline": False, "variant": False}


def test_harm_to_the_cache_is_scored_in_every_workload(tasks):
    forward, decode = run_here(
        *tasks["perplexity"], *custom("rounds_its_cache"), "workload=forward,decode"
    )
    assert (forward.verdict, decode.verdict) == ("REJECTED", "REJECTED")
    assert forward.value == pytest.approx(decode.value) and decode.details["divergence"]["kl"] > 0
    assert forward.baseline == pytest.approx(decode.baseline, rel=1e-4)
    assert "scored through the cache" in " ".join(forward.notes)


@pytest.mark.parametrize("task", ["last_word", "choice"])
def test_the_other_likelihood_tasks_switch_to_the_cache_too(tasks, task):
    (row,) = run_here(*tasks[task], *custom("rounds_its_cache"))
    assert row.details["through_cache"] == {"baseline": False, "variant": True}, row.reason


def test_compile_does_not_hide_harm_to_the_cache(tasks, monkeypatch):
    def pack_wrongly_in_decoding(states, *options):
        return pack_states(-9 * states if states.shape[2] == 1 else states, *options)

    monkeypatch.setattr("evalkit.swaps.kv_cache.pack_states", pack_wrongly_in_decoding)
    monkeypatch.setattr(torch, "compile", lambda call, **_: call)  # it would take a minute
    keys = ["variant=kv_cache+compile", "limit=4", "window=8"]
    (row,) = run_here(*tasks["perplexity"], *keys)
    assert row.verdict == "REJECTED", row.reason
    assert row.details["through_cache"] == {"baseline": False, "variant": True}


def test_a_kernel_that_cannot_decode_is_an_error(tasks):
    (row,) = run_here(*tasks["perplexity"], *custom("fails_on_one_token"))
    assert row.verdict == "ERROR" and "cannot generate text" in row.reason


@pytest.mark.parametrize("architecture", tiny.CAUSAL)
def test_the_cache_gives_the_logits_of_one_pass(architecture):
    model, tokens = tiny.build(architecture), tiny.inputs(architecture)["input_ids"]
    places = torch.tensor([1, 4, 10, 13, 21])
    torch.testing.assert_close(
        logits_through_cache(TorchRuntime(model), places, tokens, 4),
        TorchRuntime(model).log_likelihood(LogLikelihood(tokens, places)),
        atol=1e-4,
        rtol=1e-3,
    )


def test_sides_with_different_checkpoints_do_equal_work(tasks, small_model):
    other = ["variant=checkpoint", f"variant.checkpoint.path={small_model[1].partition('=')[2]}"]
    (alone,), (paired,) = (run_here(*tasks["choice"], *more) for more in ([], other))
    assert [row.details["task"]["shares_prefix"] for row in (alone, paired)] == [True, False]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_model_that_can_also_see_is_scored_within_its_text_limit(small_model, family):
    text = tiny.CAUSAL["qwen3"] | {"vocab_size": 400, "max_position_embeddings": 16}
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if family == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
        text |= {"head_dim": 32, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("both")
    tokenizer = transformers.AutoTokenizer.from_pretrained(small_model[1].partition("=")[2])
    tokenizer.save_pretrained("both")

    keys = [*small_model, "model=both", "limit=2", "timing.enabled=false"]
    assert predict(*keys)[1].describe()["window"] == 16
    (row,) = run_here(*keys, "variant=int8_weights")
    assert row.value == pytest.approx(row.baseline, rel=0.1), row.reason


@pytest.mark.parametrize("workload", ["forward", "decode"])
@pytest.mark.parametrize(
    "kernel", [("is_wrong_on_a_short_cache",), ("IsRightForItsFirstText", "LlamaMLP")]
)
def test_harm_to_short_or_later_texts_is_scored(tasks, kernel, workload):
    keys = ["window=48", "limit=6", f"workload={workload}"]
    (row,) = run_here(*tasks["perplexity"], *custom(*kernel), *keys)
    assert row.verdict == "REJECTED", row.reason


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        ("is_causal_but_ignores_the_mask", "padded row"),
        ("ignores_padding_when_decoding", "padded row"),
        ("refuses_masks", "within 5%"),
    ],
)
def test_padding_may_be_refused_but_not_ignored(tasks, kernel, said):
    assert said in run_here(*tasks["perplexity"], *custom(kernel))[0].reason
