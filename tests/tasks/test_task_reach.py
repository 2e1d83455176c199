"""Images, embedders and taggers get all that the other tasks have."""

import json
import runpy
from pathlib import Path

import pytest
import trained
from support import HONEST, changed, run_here

import evalkit

pytestmark = pytest.mark.parametrize("task", ["image", "tagging", "similarity", "retrieval"])


def test_approve_report_and_export(trained_keys, task, cli, no_workers, monkeypatch):
    monkeypatch.setattr("evalkit.shipping.exporting._load_in_new_process", lambda *_: None)
    cli(
        "approve",
        *trained_keys(task),
        "variant=int8+lossless",
        "variant.int8.smoothing=0.5",
        "out=out",
    )
    cli("verify", "out/approval.json")
    cli("report", "out", "--output", "report.html")
    cli("export", "out/approval.json", "--output", "shipped")
    kinds = {"image": "image-classification", "tagging": "ner"}
    pipeline = runpy.run_path("shipped/load.py")["pipeline"](kinds.get(task, "feature-extraction"))
    assert pipeline(trained.picture(0) if task == "image" else "alfa golf")


def test_without_labels(trained_keys, task):
    (row,) = run_here(*trained_keys(task), "variant=int8", "reference=baseline")
    assert (row.verdict, row.baseline) == ("APPROVED", pytest.approx(100)), row.reason


def test_explain(trained_keys, task, cli, no_workers):
    assert "layer" in cli("explain", *trained_keys(task), "variant=int8").out


@pytest.mark.slow
def test_search(trained_keys, task, cli, no_workers):
    cli(
        "search",
        *changed(trained_keys(task), "budget=30pp"),
        "variant=int8",
        "search.minutes=0.2",
        "out=out",
    )
    assert json.loads(next(Path("out").glob("search-*.json")).read_text())["trials"] > 1


@pytest.mark.slow
def test_try(trained_keys, task):
    with evalkit.Workbench(**dict(key.split("=", 1) for key in trained_keys(task))) as bench:
        assert bench.profile()
        found = bench.attempt(f"{HONEST}:linear", replaces="linear")
        assert not found.error and found.kl < 1e-6, found.error
