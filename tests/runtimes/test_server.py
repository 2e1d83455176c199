"""A server as the variant or the baseline. The server here is a stand-in on this machine."""

import json
import shutil
from pathlib import Path

import pytest
from server_stand_in import StandIn
from support import changed, run_here, value_of

from evalkit.runtimes.completions import Client


@pytest.fixture
def server(trained_keys, monkeypatch):
    monkeypatch.setattr("evalkit.runtimes.completions.WAITS", (0.05, 0, 0))
    with StandIn(value_of(trained_keys("generate"), "model")) as own:
        yield own
        own.shutdown()


@pytest.fixture
def other(trained_keys):
    with StandIn(value_of(trained_keys("generate"), "model")) as second:
        yield second
        second.shutdown()


@pytest.fixture
def keys(trained_keys, server):
    own = "variant=server", f"variant.server.url={server.url}"
    return lambda task="generate", *more: changed(trained_keys(task), *own, "limit=24", *more)


@pytest.mark.parametrize("task", ["generate", "perplexity", "choice", "last_word"])
def test_it_scores_as_torch_does(keys, server, task):
    (row,) = run_here(*keys(task))
    assert row.value == pytest.approx(row.baseline, rel=1e-4), row.reason
    assert row.details["changed"] == 0 or task == "perplexity"
    assert all(own["temperature"] == 0 and not own["cache_prompt"] for own in server.requests)
    assert len({own["cache_salt"] for own in server.requests}) == len(server.requests)
    assert bool(row.details["latency"]["variant"]["per_token"]) == (task == "generate")


def test_stop_strings_and_runaways_are_torchs(keys):
    (row,) = run_here(*keys("generate", "stop=[echo]", "max_new_tokens=6", "metric=f1"))
    runaways = row.details["runaways"]
    assert row.details["changed"] == 0 and 0 < runaways["variant"] == runaways["baseline"] < 24


@pytest.mark.parametrize("fault", [429, 503, "cut", "abort", "slow"])
def test_a_passing_fault_is_tried_again_and_its_batch_is_timed_again(keys, server, fault):
    timeout = 1.5 if fault == "slow" else 60
    own = keys("generate", "batch_size=1", "limit=6", f"variant.server.timeout={timeout}")
    server.fault = lambda number: fault if number == 9 else None
    (row,) = run_here(*own, "stop=[]")
    assert row.details["changed"] == 0, row.reason
    first, *again = (own["prompt"] for own in server.requests[8:11])
    assert again == [first, first]


@pytest.mark.parametrize(
    ("task", "fault", "message"),
    [
        ("generate", 429, "failed 4 times (HTTP 429"),
        ("generate", "cut", "cut short"),
        ("generate", 404, "check its url"),
        ("generate", "cached", "reuses cached prompts"),
        ("choice", "no echo", "gives no log-probabilities of a prompt"),
    ],
)
def test_a_lasting_fault_is_an_error(keys, server, task, fault, message):
    server.fault = lambda number: fault if number > 12 or task == "choice" else None
    (row,) = run_here(*keys(task))
    assert row.verdict == "ERROR" and message in row.reason


def stream(*pieces, reason="stop", **last):
    events = [{"choices": [{"text": piece}]} for piece in pieces]
    events.append({"choices": [{"text": "", "finish_reason": reason}]} | last)
    lines = (json.dumps(event, ensure_ascii=False) for event in events)
    return "".join(f"data: {line}\r\n\r\n" for line in lines).encode(errors="surrogateescape")


UNPARSED = {"code": 500, "message": "Failed to parse input at pos 0: a\ufffd"}


@pytest.mark.parametrize(
    ("sent", "text"),
    [
        (stream("a", "\u2028\u2029\x85", "b"), "a\u2028\u2029\x85b"),
        (stream("a", "\udcbf", "b"), "a\ufffdb"),
        (stream("a", error=UNPARSED), "a\ufffd"),
    ],
    ids=["separators", "a stray byte", "llama.cpp's error"],
)
def test_odd_characters_are_part_of_the_reply(server, sent, text):
    server.script = lambda body: sent
    reply = Client(server.url, None, 9).complete([1], {"max_tokens": 9}, int, lambda _: False)
    assert (reply.text, reply.at_limit, len(server.requests)) == (text, False, 1)


@pytest.mark.parametrize(
    ("sent", "runaways"),
    [
        (stream(*[""] * 16, reason="length"), 1),
        (stream("", reason="length", usage={"completion_tokens": 16}), 1),
        (stream(error=UNPARSED), 0),
        (stream("HALF").replace(b"HALF", b"\\ud83d"), 0),
    ],
    ids=["pieces", "usage", "no text", "half a character"],
)
def test_one_bad_reply_leaves_the_others_of_its_batch_alone(keys, server, sent, runaways):
    own = keys("generate", "limit=8", "batch_size=8", "max_new_tokens=16", "early_stop=false")
    run_here(*own)
    chosen = server.requests[-1]["prompt"]
    server.script = lambda body: body["prompt"] == chosen and body["max_tokens"] == 16 and sent
    (row,) = run_here(*own)
    assert row.details["runaways"] == {"baseline": 0, "variant": runaways}, row.reason
    assert row.details["changed"] == 1 / 8


@pytest.mark.parametrize("usage", [{"completion_tokens": 2}, None])
def test_a_full_context_is_an_error_and_no_loss(keys, server, usage):
    server.script = lambda body: stream("alfa", " bravo", reason="length", usage=usage)
    (row,) = run_here(*keys("generate", "max_new_tokens=16"))
    assert row.verdict == "ERROR" and "context was full" in row.reason
    server.context = 2
    assert "too short a context" in run_here(*keys())[0].reason


def test_a_window_as_long_as_the_context_is_shortened_for_both_sides(keys, server):
    shutil.copytree(value_of(keys("perplexity"), "model"), "short")
    config, server.context = json.loads(Path("short/config.json").read_text()), 16
    Path("short/config.json").write_text(json.dumps(config | {"max_position_embeddings": 16}))
    plain, row = run_here(*keys("perplexity", "model=short", "limit=4", "variant=none,server"))
    assert row.value == pytest.approx(row.baseline, rel=1e-4), row.reason
    assert max(len(body["prompt"]) for body in server.requests) == server.context - 1
    assert plain.baseline != row.baseline


def test_a_dead_server_is_an_error_even_after_an_approval(keys, server):
    assert run_here(*keys("generate", "limit=48"))[0].verdict == "APPROVED"
    server.shutdown()
    server.server_close()
    (row,) = run_here(*keys("generate", "limit=48"))
    assert row.verdict == "ERROR" and "check that it runs" in row.reason


def test_kl_is_refused(keys):
    (row,) = run_here(*keys("perplexity", "metric=kl", "budget=0.1nats"))
    assert row.verdict == "ERROR" and "needs logits" in row.reason


def test_its_key_comes_from_its_own_variable_and_is_never_stored(keys, server, monkeypatch, cli):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another")
    run_here(*keys("generate", "limit=2"))
    assert server.keys == {None}
    monkeypatch.setenv("EVALKIT_API_KEY", "opensesame")
    server.fault = lambda number: 401
    said = cli("run", *keys(), "out=out", code=1)
    stored = "".join(path.read_text() for path in Path("out").rglob("*") if path.is_file())
    assert "Bearer opensesame" in server.keys and "set EVALKIT_API_KEY" in stored
    assert "opensesame" not in stored + said.out + said.err


def test_two_servers_need_no_weights_and_a_record_pins_the_named_file(
    keys, server, other, cli, no_workers
):
    shutil.copytree(value_of(keys(), "model"), "bare", ignore=lambda *_: ["model.safetensors"])
    Path("q4.gguf").write_text("one")
    own = "model=bare", "baseline=server", f"baseline.server.url={other.url}", "limit=48"
    server.models = [{"id": "/models/q4.gguf"}]
    cli("approve", *keys("generate", *own), "variant.server.path=q4.gguf", "out=out")
    assert "no path pins" in cli("verify", "out/approval.json", code=4).out  # the baseline's
    Path("q4.gguf").write_text("two")
    assert "q4.gguf changed" in cli("verify", "out/approval.json", code=5).out


def beside(url, *more):
    return "generate", "limit=2", "baseline=server", f"baseline.server.url={url}", *more


@pytest.mark.parametrize(
    ("listed", "name", "is_served"),
    [
        ([{"id": "f16.gguf"}], None, False),
        ([{"id": "f16.gguf"}], "q4.gguf", False),
        ([{"id": "old/q4.gguf"}], None, False),
        ([{"id": "q4.gguf", "root": "/models/f16.gguf"}], None, False),
        ([{"id": "a"}, {"id": "b"}], "q4.gguf", False),
        ([{"id": "copy/q4.gguf"}], None, True),
        ([{"id": "Q4"}], None, True),
        ([{"id": "a"}, {"id": "alias", "root": "/models/q4.gguf"}], "alias", True),
    ],
    ids=str,
)
def test_the_pinned_file_must_be_the_one_that_the_server_names(
    keys, server, listed, name, is_served
):
    for path, content in (("q4.gguf", "one"), ("copy/q4.gguf", "one"), ("old/q4.gguf", "two")):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(content)
    server.models = listed
    options = "variant.server.path=q4.gguf", f"variant.server.name={name or 'null'}"
    (row,) = run_here(*keys("generate", "limit=2", *options))
    assert (row.verdict != "ERROR") == is_served == ("path pins q4.gguf" not in row.reason)


def test_one_server_and_model_cannot_be_both_sides(keys, server):
    respelled = server.url.replace("127.0.0.1", "localhost") + "/"
    names = "baseline.server.name=a", "variant.server.name=b"
    for words in (beside(respelled), beside(server.url, *names)):
        (row,) = run_here(*keys(*words))
        assert row.verdict == "ERROR" and "both sides are tiny" in row.reason
    server.models = [{"id": "a"}, {"id": "b"}]
    assert run_here(*keys(*beside(server.url, *names)))[0].loss == 0


def test_a_key_goes_only_to_the_server_that_it_was_set_for(keys, server, other, monkeypatch):
    monkeypatch.setenv("EVALKIT_API_KEY", "for-one-of-them")
    run_here(*keys(*beside(other.url)))
    monkeypatch.setenv("EVALKIT_VARIANT_API_KEY", "the-variants")
    run_here(*keys("generate", "limit=2", f"variant.server.url={server.url},{other.url}"))
    assert server.keys == other.keys == {None}
    server.keys.clear()
    run_here(*keys(*beside(other.url)))
    assert (server.keys, other.keys) == ({"Bearer the-variants"}, {None})
    monkeypatch.setenv("EVALKIT_BASELINE_API_KEY", "the-baselines")
    run_here(*keys(*beside(other.url)))
    assert (server.keys, other.keys) == ({"Bearer the-variants"}, {None, "Bearer the-baselines"})


def test_a_proxy_gets_no_loopback_request_and_no_key_in_clear(keys, server, other, monkeypatch):
    """`other` plays the proxy, so the made-up host is never looked up."""
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", other.url.removesuffix("/v1"))
    assert run_here(*keys("generate", "limit=2"))[0].loss == 0
    far = "variant.server.url=http://{}server.invalid/v1"
    (with_login,) = run_here(*keys("generate", "limit=2", far.format("me:opensesame@")))
    monkeypatch.setenv("EVALKIT_API_KEY", "opensesame")
    (with_key,) = run_here(*keys("generate", "limit=2", far.format("")))
    assert all("in clear" in row.reason for row in (with_login, with_key)) and not other.keys
    monkeypatch.delenv("EVALKIT_API_KEY")
    assert run_here(*keys("generate", "limit=2", far.format("")))[0].loss == 0 and other.requests


def test_a_stopped_run_does_not_promise_to_resume(keys, report):
    run_here(*keys("generate", "stop=[]"))
    (journal,) = Path("out").glob("*/*.jsonl")
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    (row,) = report("out", "--budget=1pp")
    assert "again" in row["notes"][-1] and "resume" not in f"{row['reason']} {row['notes']}"
