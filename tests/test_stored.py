"""Files that earlier versions really wrote. Each `-project` folder is one version's own output."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from support import ROOT, plan

import evalkit

STORED = ROOT / "tests" / "stored"
FIGURES = ("verdict", "samples", "baseline", "value", "loss_high", "speedup", "speedup_low")


@pytest.fixture(params=[1, 2])
def project(request):
    return Path(shutil.copytree(STORED / f"format-{request.param}-project", "project")).absolute()


def test_every_result_opens_whole_and_is_judged_alike_from_its_journal(report, project):
    folders = [path.parent for path in project.rglob("result.json")]
    assert len(folders) == 4
    for folder in folders:
        (row,) = report(folder)
        (again,) = report(folder, f"--budget={row['budget']:g}{row['loss_unit']}")
        assert row["verdict"] == "APPROVED" and row["details"]["coverage"]
        assert [again[key] for key in FIGURES] == pytest.approx([row[key] for key in FIGURES])
        assert report(folder, f"--budget=1{row['loss_unit']}")[0]["verdict"] == "INCONCLUSIVE"


def test_a_search_shows_its_ladder_and_its_winner_can_be_used(cli, project):
    cli("report", project, "--output=report.html")
    assert "blocks 3" in Path("report.html").read_text("utf-8")
    (job,) = plan(f"variant={project / 'search' / 'winner.yaml'}", "limit=2")
    assert [step.swap.rpartition(":")[2] for step in job.variant.steps] == ["drop_layers"] * 2


@pytest.mark.parametrize(
    ("folder", "record", "why"),
    [
        ("format-1-project", "classify", None),
        ("format-1-project", "custom", "the tracking of your code has changed"),
        ("format-1-project", "decode", "the task Perplexity has changed"),
        ("format-1-checkpoint", "smoothed", None),
        ("format-1-approval", ".", "the task Perplexity has changed"),
        *[("format-2-project", record, None) for record in ("classify", "decode")],
        ("format-2-project", "custom", "never probed its kernel on other shapes"),
        *[("format-2-shipping", record, None) for record in ("decode", "shipped")],
        ("format-2-shipping", "custom", "never probed its kernel on other shapes"),
    ],
)
def test_a_record_is_stale_only_if_a_part_that_it_used_was_mended(cli, folder, record, why):
    words = [STORED / folder / record / "approval.json", "--project", STORED / folder]
    words.append("--allow-unchecked=weights")
    found = json.loads(cli("verify", *words, "--format=json", code=5 if why else 0).out)
    assert found["checks"][0]["verdict"] == "APPROVED"
    assert why in found["stale"][0] if why else found["stale"] == []


def test_a_checkpoint_that_format_1_stored_as_a_swap_opens_whole(report):
    (row,) = report(STORED / "format-1-checkpoint")
    (again,) = report(STORED / "format-1-checkpoint", "--budget=10pp")
    assert [again[key] for key in FIGURES] == pytest.approx([row[key] for key in FIGURES])
    assert again["details"]["coverage"] == row["details"]["coverage"]
    assert [part["swap"] for part in row["details"]["coverage"]] == ["checkpoint", "int8"]


def test_the_first_result_of_format_1_can_be_judged_again(report):
    (row,) = report(STORED / "format-1")
    (again,) = report(STORED / "format-1", "--budget=10pp")
    assert (row["verdict"], row["samples"], row["baseline"]) == ("APPROVED", 96, 100)
    assert [again[key] for key in FIGURES] == pytest.approx([row[key] for key in FIGURES])


def test_a_winner_of_format_1_is_refused_by_a_model_of_another_name():
    winner = STORED / "format-1-project" / "search" / "winner.yaml"
    model = tiny.build("distilbert", n_layers=6)
    with pytest.raises(evalkit.EvalkitError, match="judged on classifier"):
        evalkit.apply(model, winner)
    model.name_or_path = "models/classifier"
    assert len(evalkit.apply(model, winner).distilbert.transformer.layer) == 1


@pytest.fixture
def released(monkeypatch):
    """A project with its model, and what the release of format 2 wrote there, on this CPU."""
    monkeypatch.chdir(shutil.copytree(STORED / "format-2-shipping", "project"))
    judged = json.loads(Path("decode/approval.json").read_text())["checks"][0]["machine"]
    monkeypatch.setattr("evalkit.shipping.applying.machine", lambda: judged)
    monkeypatch.setattr("evalkit.shipping.exporting._load_in_new_process", lambda *_: None)
    return transformers.AutoModelForCausalLM.from_pretrained("llama")


def test_results_a_search_and_tries_of_format_2_are_reported_whole(released, cli, report):
    for folder in (path.parent for path in Path().rglob("result.json")):
        stored, (row,) = json.loads((folder / "result.json").read_text()), report(folder)
        assert [row[key] for key in FIGURES] == [stored[key] for key in FIGURES]
        (again,) = report(folder, f"--budget={row['budget']:g}%")
        assert (again["verdict"], again["value"]) == ("APPROVED", pytest.approx(row["value"]))
    assert "0.989  0.99x" in cli("report", "tries").out
    cli("report", "search", "--output=report.html")
    assert "The winner is saved as winner.yaml" in Path("report.html").read_text("utf-8")


def test_a_loop_of_format_2_goes_on_in_its_folder(released):
    keys = {"task": "perplexity", "model": "llama", "data": "text.txt", "window": 24, "limit": 24}
    with evalkit.Workbench(**keys, budget="50%", out="tries") as bench:
        assert [(found.number, found.score) for found in bench.history()] == [
            (1, pytest.approx(0.989, abs=1e-3))
        ]
    with evalkit.Workbench(**keys, budget="40%", out="tries") as bench:
        assert bench.history() == []


def test_a_winner_of_format_2_is_applied_exported_and_approved(released, cli, report, no_workers):
    winner = Path("search/winner.yaml")
    with pytest.raises(evalkit.EvalkitError, match="judged in float32"):
        evalkit.apply(transformers.AutoModelForCausalLM.from_pretrained("llama").half(), winner)
    assert len(evalkit.apply(released, winner).model.layers) == 2
    assert "!" not in cli("export", winner, "--output=new").out
    keys = ["task=perplexity", "model=llama", "data=text.txt", "window=24", "limit=24"]
    keys += ["budget=900%", "min_speedup=0", "timing.enabled=false"]
    cli("approve", *keys, f"variant={winner}", "out=gate")
    assert report("gate")[0]["samples"] == report("search")[0]["samples"] == 18
    Path("policy.yaml").write_text("checks: {a: {budget: 1pp}}")
    assert "not made under the policy" in cli("export", winner, "--output=again", code=1).err


def test_a_winner_of_format_2_with_a_kernel_must_be_approved_before_it_ships(released):
    winner, custom = Path("search/winner.yaml"), "custom: {kernel: silu.py:silu, replaces: silu}"
    winner.write_text(winner.read_text().replace("lossless: {swap: lossless}", custom))
    with pytest.raises(evalkit.EvalkitError, match="never probed"):
        evalkit.apply(released, winner)


def test_a_record_of_format_2_is_exported_as_it_was_then(released, cli):
    cli("export", "decode/approval.json", "--output=new")
    shutil.unpack_archive("shipped/code.tar.xz", "shipped")  # that release's own swaps and kernels
    old, new = (runpy.run_path(f"{folder}/load.py")["load"] for folder in ("shipped", "new"))
    tokens = torch.arange(3, 23)[None]
    # The old self-test is of one kind of CPU.
    assert torch.equal(old("llama", check=False)(tokens).logits, new()(tokens).logits)
    assert "prompt_tokens" not in Path("new/generation_config.json").read_text()
