"""`search.goal=size`, for a GGUF file and for a torch model."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import SENTENCES, SameProcess, changed, write_rows

from evalkit.files import read_json
from evalkit.search.knapsack import Frontier

CHATS = [{"prompt": text[:18], "response": text[18:].strip()} for text in SENTENCES]


class Counted(SameProcess):
    asked = []  # noqa: RUF012

    def _call(self, log, timeout, method, arguments):
        self.asked.append(method)
        return super()._call(log, timeout, method, arguments)


@pytest.fixture
def keys(chat_model, no_workers, monkeypatch):
    monkeypatch.setattr("evalkit.search.trials.Worker", Counted)
    data = write_rows("chats.jsonl", CHATS)
    return ["task=chat", f"model={chat_model}", f"data={data}", "timing.pairs=1", "out=out"]


@pytest.fixture
def gguf_keys(keys, chat_model):
    pytest.importorskip("llama_cpp")
    from gguf_files import write_gguf

    write_gguf(chat_model, "f16.gguf", "F16")
    return [*keys, "baseline=f16.gguf", "search.goal=size"]


def newest_summary():
    return read_json(max(Path("out").glob("search-*.json"), key=lambda p: p.stat().st_mtime_ns))


def test_the_frontier_is_what_trying_every_mix_gives():
    draw = np.random.default_rng(0)
    tensors = {
        f"t{n}": [
            {"type": kind, "bytes": int(draw.integers(1, 60)), "harm": float(draw.random())}
            for kind in "abc"
        ]
        for n in range(6)
    }
    frontier = Frontier({"fixed_bytes": 7, "tensors": tensors})
    mixes = [
        (7 + sum(o["bytes"] for o in mix), sum(o["harm"] for o in mix))
        for mix in itertools.product(*tensors.values())
    ]
    for limit in range(frontier.sizes[0], 360, 5):
        best = np.flatnonzero(frontier.sizes <= limit)[-1]
        chosen = [tensors[name]["abc".index(kind)] for name, kind in frontier.types(best).items()]
        assert 7 + sum(option["bytes"] for option in chosen) == frontier.sizes[best]
        least = min(harm for size, harm in mixes if size <= limit)
        assert sum(option["harm"] for option in chosen) == pytest.approx(least)


def test_the_winner_is_a_file_that_its_record_pins_and_other_limits_measure_nothing(
    cli, gguf_keys, report
):
    assert "Winner: out/winner.gguf" in cli("search", *gguf_keys, "budget=0.05nats").out
    winner, summary = Path("out/winner.gguf"), newest_summary()
    (row,) = report("out")
    assert row["verdict"] == "APPROVED" and "held out" in row["data"]
    assert row["size"] == winner.stat().st_size < 0.6 * Path("f16.gguf").stat().st_size
    assert not [*Path("out").glob(".*.gguf")]
    assert "APPROVED" in cli("verify", "out").out
    Counted.asked.clear()
    assert "Winner: out/winner.gguf" in cli("search", *gguf_keys, "budget=0.05nats").out
    limit = summary["sizes"][0]["size"] + 9000
    cli("search", *gguf_keys, "budget=0.2nats", f"max_size={limit}B")
    assert limit - 3000 < Path("out/winner-2.gguf").stat().st_size <= limit
    cli("search", *gguf_keys, "budget=0.3nats")
    assert "0.05nats" in cli("verify", "out").out  # the same file has not cost the first its record
    assert newest_summary()["winning_size"] <= summary["sizes"][0]["size"]
    assert "raise max_size" in cli("search", *gguf_keys, "max_size=1kB").out
    assert not Counted.asked
    shutil.copyfile("out/winner-2.gguf", winner)
    assert "STALE" in cli("verify", "out", code=5).out


def test_a_torch_model_gets_gptq_at_both_widths(cli, keys, report):
    assert (
        "Winner: out/winner.yaml" in cli("search", *keys, "search.goal=size", "budget=0.05nats").out
    )
    summary, (row,) = newest_summary(), report("out")
    assert row["verdict"] == "APPROVED"
    assert row["size"] in [mix["size"] for mix in summary["sizes"]]


def test_approving_the_winner_again_leaves_out_what_it_was_calibrated_on(cli, gguf_keys, report):
    cli("search", *gguf_keys, "budget=0.05nats")
    elsewhere = "out=again", "cache_dir=new", "min_speedup=0"
    keys = changed(gguf_keys[:-1], "variant=out/winner.gguf", *elsewhere)
    cli("approve", *keys, "budget=0.05nats", "early_stop=false")
    assert report("again")[0]["samples"] == len(CHATS) - newest_summary()["samples"]


def test_the_goal_of_speed_stays_within_max_size_and_max_memory(cli, keys, report):
    keys = [*keys, "variant=int8_weights,gptq", "budget=0.2nats", "min_speedup=0"]
    assert "Winner" in cli("search", *keys, "max_size=0.2MB").out
    assert report("out")[0]["size"] <= 200_000 and "gptq" in Path("out/winner.yaml").read_text()
    assert "Winner" in cli("search", *changed(keys, "out=lean"), "max_memory=0.6").out
    assert report("lean")[0]["memory"] <= 0.6
    assert "the leanest mix that was found takes" in cli("search", *keys, "max_size=1kB").out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["search.goal=sise"], "search.goal=sise is unknown"),
        (["search.goal=speed"], "set search.goal=size"),
        (["variant=int4"], "give no variant"),
        (["baseline=none", "variant=int4"], "search.goal=size takes only gptq"),
    ],
)
def test_keys_that_do_not_fit_the_goal_are_refused(cli, gguf_keys, words, cause):
    assert cause in cli("search", *changed(gguf_keys, *words), code=2).err
    assert not Path("out").exists()


def test_no_check_of_a_suite_is_confirmed_on_the_searched_samples(cli, gguf_keys, report):
    checks = {"drift": {"budget": "0.1nats"}, "flips": {"metric": "flips", "budget": "30pp"}}
    Path("suite.yaml").write_text(
        json.dumps({"task": "chat", "data": "chats.jsonl", "checks": checks})
    )
    keys = [key for key in gguf_keys if not key.startswith(("task=", "data="))]
    assert "Winner" in cli("search", *keys, "suite=suite.yaml", "early_stop=false").out
    counts = {row["samples"] for row in report("out") if row["task"] == "chat"}
    assert counts == {len(CHATS) - newest_summary()["samples"]}
