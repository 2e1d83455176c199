"""What tries or a search have used stays out of every verdict, however it is cut or prompted."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT, SENTENCES, SMOL, changed, plan, write_rows

from evalkit.errors import EvalkitError
from evalkit.job import Holdout
from evalkit.measure.loading import read_source
from evalkit.store.history import Attempts, find_searched, note_searched

UNTIMED = ["timing.enabled=false", "min_speedup=0"]
LOOP, GATE = Path("runs/tries"), Path("runs/gate")


def read(keys, **holdout):
    (job,) = plan(*keys)
    return read_source(replace(job, holdout=Holdout(**holdout)))


def practise(*keys):
    """Note a quarter of the samples, as a try does, and return them."""
    source = read(keys, part="search", search_share=0.25)
    note_searched(
        source.job, LOOP, {mark for sample in source.samples for mark in sample.sample_hashes}
    )
    return source.samples


def judged(*keys):
    return read(keys, searched=sorted(find_searched(plan(*keys)[0], GATE)))


def scored_positions(windows):
    positions = set()
    for window in windows:
        end, tokens = int(window.id.rpartition("-")[2]), window.input["tokens"]
        last = range(len(tokens) - len(window.input["targets"]), len(tokens))
        positions |= {end - len(tokens) + place for place in window.input.get("places", last)}
    return positions


@pytest.fixture
def book(small_model):
    return changed(small_model, "limit=null", "window=16")


@pytest.mark.parametrize("cut", ["window=16", "window=7", "window=200", "stride=5", "cache_dir=c"])
@pytest.mark.parametrize("between", ["\n\n", " "])
def test_no_practised_token_is_scored_and_the_others_are(book, cut, between):
    Path("book.txt").write_text(between.join(SENTENCES[:40]))
    book = changed(book, "data=book.txt")
    used = scored_positions(practise(*book))
    every = scored_positions(read(changed(book, cut)).samples)
    scored = scored_positions((source := judged(*changed(book, cut))).samples)
    assert used and not used & scored and source.searched > 0
    assert len(scored) >= 0.98 * len(every - used)


def test_practised_text_is_found_among_other_rows_and_separators(book):
    write_rows("rows.jsonl", [{"text": text} for text in SENTENCES[:40]])
    keys = changed(book, "data=rows.jsonl", "window=120")
    decode = read(keys).task.tokenizer.decode
    practised = [decode(window.input["targets"]) for window in practise(*keys)]
    used = [text for text in SENTENCES[:40] if any(text in window for window in practised)]
    write_rows("more.jsonl", [{"text": text} for text in SENTENCES[49::-1]])
    source = judged(*changed(book, "data=more.jsonl", "window=4000", "separator= "))
    windows = sorted(source.samples, key=lambda window: min(scored_positions([window])))
    scored = decode([token for window in windows for token in window.input["targets"]])
    assert used and not any(text[5:-5] in scored for text in used)
    assert all(text[5:-5] in scored for text in SENTENCES[40:50])


@pytest.mark.parametrize("workload", ["forward", "decode"])
def test_approve_scores_the_rest_of_each_window(book, cli, report, no_workers, workload):
    practise(*book)
    keys = [*changed(book, "window=48", "cache_dir=other"), *UNTIMED, f"workload={workload}"]
    said = cli("approve", *keys, "variant=fused_norm", "budget=20%", f"out={GATE}").out
    assert "used in part is scored on the rest" in " ".join(said.split())
    assert report(GATE)[0]["loss"] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("prompting", ["system=Be brief.", "max_length=60"])
def test_a_practised_conversation_is_left_out_under_any_prompt(chat_model, prompting):
    rows = [{"prompt": f"Say {n}.", "response": SENTENCES[n]} for n in range(40)]
    keys = ["task=chat", f"model={chat_model}", f"data={write_rows('chats.jsonl', rows)}"]
    used = {sample.id for sample in practise(*keys)}
    assert {sample.id for sample in practise(*keys, prompting)} == used
    fresh = {sample.id for sample in judged(*keys, "system=Be kind.").samples}
    assert len(used) == 10 and len(fresh) == 30 and not used & fresh


def test_a_policy_refuses_marks_that_only_a_file_in_the_project_holds(book, cli, no_workers):
    practise(*book, "cache_dir=elsewhere")
    check = ", ".join(key.replace("=", ": ") for key in changed(book, "window=24"))
    Path("policy.yaml").write_text(f"checks: {{a: {{{check}, budget: 20%, min_speedup: 0}}}}")
    keys = ["approve", "variant=fused_norm", "policy=policy.yaml", "timing.enabled=false"]
    assert "that search's cache_dir" in cli(*keys, code=1).err
    assert "left out" in cli(*keys, "cache_dir=elsewhere").out


def test_a_damaged_history_is_named(book):
    practise(*book)
    path = next(LOOP.glob(".evalkit-history/searched-*.json"))
    for rest in ("", "}", ', "entries": [{"number": 1}]}', ', "entries": [], "struck": 3}'):
        path.write_text('{"format_version": 2' + rest)
        with pytest.raises(
            EvalkitError, match=f"{path} is damaged: .* this one file, .* fresh data"
        ):
            judged(*book)
    path.unlink()
    path.with_name("attempts.json").write_text('{"format_version": 2, "entries": [{"number": 1}]}')
    with pytest.raises(EvalkitError, match=r"attempts\.json is damaged"):
        Attempts([judged(*book).job], GATE).next_number()


@pytest.mark.parametrize(
    "keys", [["task=perplexity", "data=text.txt", "window=32"], ["task=chat", "data=chats.jsonl"]]
)
def test_the_history_that_the_last_release_wrote_still_holds(keys):
    shutil.copytree(ROOT / "tests" / "stored" / "format-2-history", ".", dirs_exist_ok=True)
    source = judged(*keys, f"model={SMOL}", "cache_dir=.")
    assert source.searched == 3
    assert Attempts([source.job], GATE).next_number() == 1 + ("task=chat" in keys)
