"""Files that earlier versions really wrote. Each `-project` folder is one version's own output."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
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
        *[("format-2-project", record, None) for record in ("classify", "custom", "decode")],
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
