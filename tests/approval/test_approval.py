import hashlib
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers
from support import DEMO, ROOT, SENTENCES, WHISPER, changed, write_rows

import evalkit
from evalkit.approval.combining import combine
from evalkit.approval.record import read_record, write_record
from evalkit.config.policy import is_of_kind

KERNEL = "from shape import SLOPE\n\n\ndef silu(x):\n    return x * (SLOPE * x).sigmoid()\n"
VARIANT = "fast: {swap: custom, kernel: silu.py:silu, replaces: silu}\n"
KEYS = ["task=perplexity", "model=model", "data=text.txt", "window=24", "limit=12"]
KEYS += ["variant=fast/fast.yaml", "budget=50%", "min_speedup=0", "timing.pairs=2", "out=gate"]
POLICY = """\
devices: [cpu, H100]
min_speedup: 0
task: perplexity
model: ../model
data: ../text.txt
limit: 12
checks:
  short: {window: 16, budget: 50%}
  long: {window: 24, budget: 60%, devices: [cpu]}
"""
RECORD = Path("gate/approval.json")


def git(*words):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *who, *map(str, words)], check=True, capture_output=True)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


@pytest.fixture
def project(small_model, no_workers, tmp_path, monkeypatch):
    (tmp_path / "project" / "fast").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    shutil.copytree(small_model[1].partition("=")[2], "model")
    shutil.copy(small_model[2].partition("=")[2], "text.txt")
    files = {"silu.py": KERNEL, "shape.py": "SLOPE = 1.01\n", "fast.yaml": VARIANT}
    for name, text in (files | {"policy.yaml": POLICY}).items():
        Path("fast", name).write_text(text)
    Path(".gitignore").write_text("model/\ngate/*/\n")
    git("init")
    return Path.cwd()


def test_a_kernel_authors_day(cli, project, monkeypatch):
    cli("approve", *KEYS, f"data={project / 'text.txt'}")
    text = RECORD.read_text()
    assert len(text) < 8000 and '"/' not in text and str(project.parent) not in text
    assert not any(sentence[:20] in text for sentence in SENTENCES[:40])
    git("add", ".")
    git("commit", "-m", "Add the kernel")
    git("clone", "-c", "core.autocrlf=true", ".", "../clone")

    monkeypatch.chdir("../clone/fast")
    assert "unchecked: the weights" in cli("verify", ".." / RECORD, code=4).out
    cli("verify", ".." / RECORD, "--allow-unchecked=weights")
    monkeypatch.chdir("..")
    shutil.copytree(project / "model", "model")
    copy = shutil.copy(RECORD, project.parent / "copy.json")
    assert "unchecked" not in cli("verify", copy, "--strict").out

    edit("fast/shape.py", "1.01", "1.02")
    assert "fast/shape.py changed" in cli("verify", RECORD, code=5).out
    cli("approve", *KEYS)
    cli("verify", RECORD, "--strict")
    cli("verify", copy, code=5)


def test_each_kind_of_change_is_named(cli, project):
    cli("approve", *KEYS)
    for file, old, new, said in [
        ("fast/silu.py", "x * (", "x * 1 * (", "fast/silu.py changed"),
        ("fast/silu.py", "def silu", "def silu(", "no longer works"),
        ("fast/fast.yaml", "replaces: silu", "replaces: silu, include: [layers.0]", "include was"),
        ("fast/fast.yaml", "silu}", "silu}\nmore: {swap: int8}", "variant.steps was"),
        ("text.txt", SENTENCES[3], "Another line.", "the data text.txt changed"),
        ("model/config.json", '"silu"', '"gelu"', "model/config.json changed"),
    ]:
        before = Path(file).read_bytes()
        edit(file, old, new)
        found = json.loads(cli("verify", RECORD, "--format=json", code=5).out)
        assert found["verdict"] == "STALE" and said in " ".join(found["stale"])
        Path(file).write_bytes(before)
    edit("fast/fast.yaml", "fast:", "# A comment changes nothing.\nfast:")
    Path("text.txt").unlink()
    assert "unchecked: the data" in cli("verify", RECORD, code=4).out
    Path("fast/silu.py").unlink()
    cli("verify", RECORD, code=5)


def test_an_edited_record_fails_and_a_reformatted_one_does_not(cli, project):
    cli("approve", *KEYS, "budget=0.001%", code=4)
    good = RECORD.read_text()
    RECORD.write_text(json.dumps(json.loads(good), indent=4, sort_keys=True), encoding="utf-16")
    cli("verify", RECORD, code=4)
    for text, said in [
        (good.replace("INCONCLUSIVE", "APPROVED"), "its counts give INCONCLUSIVE"),
        (good.replace("INCONCLUSIVE", "APPROVED", 1), "its checks give INCONCLUSIVE"),
        (good.replace("0.001%", "50%").replace("INCONCLUSIVE", "APPROVED"), "was edited"),
        (good.replace('"limit": 12', '"limit": 13'), "checksum"),
        (good.replace('"format_version": ', '"format_version": 9'), "upgrade evalkit"),
        (good.replace('"method_version": ', '"method_version": 9'), "upgrade evalkit"),
        (good[:900], "damaged"),
        ("[]", "damaged"),
    ]:
        RECORD.write_text(text)
        assert said in cli("verify", RECORD, code=1).err


def test_a_failure_replaces_an_earlier_approval_and_leaks_no_path(cli, project):
    cli("approve", *KEYS)
    edit("fast/silu.py", "    return", "    raise OSError(__file__)\n    return")
    cli("approve", *KEYS, code=1)
    assert "the job failed" in RECORD.read_text() and str(project) not in RECORD.read_text()
    assert ElementTree.parse("gate/junit.xml").getroot().get("errors") == "2"
    summary = Path("gate/summary.md").read_text()
    assert summary.startswith("### ERROR") and "OSError" in summary and str(project) not in summary
    cli("verify", RECORD, code=1)
    cli("approve", *KEYS, "budgte=1%", code=2)
    assert not Path("gate/junit.xml").exists()


def test_data_outside_the_project_is_found_by_its_name(cli, project, monkeypatch):
    shutil.move("text.txt", "../text.txt")
    cli("approve", *KEYS, "data=../text.txt")
    shutil.copytree(project, deeper := project.parent / "a" / "b")
    monkeypatch.chdir(deeper)
    cli("verify", RECORD, "--strict")
    monkeypatch.setenv("EVALKIT_CACHE", "another-machine")
    cli("verify", RECORD, "--strict", code=4)
    cli("verify", RECORD, "--strict", "--look-in", project.parent)


def test_a_config_that_names_another_model_of_the_same_name_is_stale(cli, project):
    for run in ("one", "two"):
        shutil.copytree("model", f"../{run}/final")
    edit("../two/final/config.json", '"silu"', '"gelu"')
    Path("fast/config.yaml").write_text(f"model: {project.parent}/one/final")
    cli("approve", *(key for key in KEYS if key != "model=model"), "--config-dir=fast")
    cli("verify", RECORD, "--strict")
    edit("fast/config.yaml", "/one/", "/two/")
    cli("verify", RECORD, code=5)


def test_a_policy_needs_every_check_on_every_kind_of_device(cli, project):
    keys = ["variant=fast/fast.yaml", "policy=fast/policy.yaml", "timing.pairs=2", "out=gate"]
    assert "the policy's to set" in cli("approve", *keys, "rule=exact", code=2).err
    Path("fast/config.yaml").write_text("confidence: 0.6")
    assert "the policy's to set" in cli("approve", *keys, "--config-dir=fast", code=2).err
    assert "Short has no result on H100" in cli("approve", *keys, code=4).out
    record = read_record(RECORD)[0]

    def elsewhere(name, **changes):
        machine = {"device": "cuda", "device_name": name}
        checks = [replace(record.checks[0], machine=machine, **changes)]
        write_record(
            Path(name), replace(record, checks=checks, verdict=combine(checks, record.policy)[0])
        )
        return name

    cli("merge", RECORD, elsewhere("NVIDIA A100"), "--output=all.json", code=4)
    other = elsewhere("NVIDIA H100 PCIe", kernel={"fast/silu.py": "0"})
    assert "differ in fast/" in cli("merge", RECORD, other, "--output=x", code=1).err
    cli("merge", RECORD, RECORD, elsewhere("NVIDIA H100 PCIe"), "--output=all.json")
    cli("verify", "all.json", "--policy=fast/policy.yaml", "--output=junit.xml")
    assert len(ElementTree.parse("junit.xml").findall(".//testcase")) == 4
    cli("verify", "all.json", "--device=RTX 3090", code=4)
    edit("fast/policy.yaml", "60%", "70%")
    assert "policy.yaml has changed" in cli("verify", "all.json", code=5).out
    cli("approve", *KEYS)
    assert "not made under" in cli("verify", RECORD, "--policy=fast/policy.yaml", code=5).out


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("checks: {a: {task: sst2}}", "has no budget"),
        ("checks:\n  a: {budget: 1pp}\n  a: {budget: 9pp}", "line 3: a is there twice"),
        ("budget: 1pp\nchecks:\n  a:\n    budget:\n", "budget"),
        ("checks:\n  a:\n    budget: 1pp\n    min_speedup:\n", "min_speedup"),
        ("devices: [cpu]", "must list its checks"),
        ("device_kinds: [cpu]\nchecks: {a: {budget: 1pp}}", "device_kinds is not a key"),
        ("checks: {a: {budget: '1pp,2pp'}}", "exactly one"),
        ("checks: [{budget: 1pp}]", "must list its checks"),
        ("a: &a [*a]", "aliases"),
    ],
)
def test_a_faulty_policy_is_refused(cli, text, said):
    Path("policy.yaml").write_text(text, encoding="utf-16")
    assert said in cli("approve", "variant=int8", "policy=policy.yaml", code=2).err


def test_a_kind_of_device_matches_whole_words():
    gpu = {"device": "cuda", "device_name": "NVIDIA RTX A1000", "cpu_flags": ["avx2"]}
    kinds = ["cuda", "rtx a1000", "A100", "cpu", "avx2"]
    assert [is_of_kind(gpu, kind) for kind in kinds] == [True, True, False, False, False]


def test_the_workflow_in_the_docs_passes_actionlint():
    if not (program := shutil.which("actionlint")):
        pytest.skip("actionlint is not installed")
    workflow = (ROOT / "docs" / "approvals.md").read_text().split("```yaml\n# .github")[1]
    Path("workflow.yml").write_text("#" + workflow.partition("```")[0])
    done = subprocess.run([program, "workflow.yml"], capture_output=True, text=True)
    assert done.returncode == 0 and "evalkit verify" in workflow, done.stdout


def test_an_older_method_s_record_is_stale_only_if_it_would_now_be_judged_otherwise(cli, project):
    cli("approve", *changed(KEYS, "variant=int8"))
    record = read_record(RECORD)[0]
    older = replace(record.checks[0], method_version=1)
    write_record(RECORD, replace(record, checks=[older]))
    cli("verify", RECORD)
    wider = older.figures | {"loss_high": older.figures["loss_high"] + 1}
    write_record(RECORD, replace(record, checks=[replace(older, figures=wider)]))
    cli("verify", RECORD)
    older = replace(older, figures=older.figures | {"loss_high": 0.0})
    write_record(RECORD, replace(record, checks=[older]))
    assert "method has changed" in cli("verify", RECORD, code=5).out
    assert "is stale" in cli("merge", RECORD, "--output", "both.json", code=1).err


UNDER_POLICY = ["policy=policy.yaml", "timing.enabled=false", "out=gate"]


def test_a_task_of_the_users_cannot_loosen_a_policy(cli, project):
    Path("policy.yaml").write_text(
        "checks: {a: {task: perplexity, model: model, data: text.txt, budget: 50%, min_speedup: 0}}"
    )
    Path("fast/task").mkdir()
    task = (ROOT / "conf" / "task" / "perplexity.yaml").read_text()
    Path("fast/task/perplexity.yaml").write_text(task.replace("window: 1024", "window: 24"))
    keys = ["variant=fast/fast.yaml", *UNDER_POLICY, "--config-dir=fast"]
    assert "changes the task" in cli("approve", *keys, code=2).err
    edit("policy.yaml", "min_speedup", "config_dir: fast, limit: 12, min_speedup")
    cli("approve", *keys)
    cli("verify", RECORD, "--strict")


def test_calibration_cannot_shrink_a_policys_test_set(cli, sentiment, no_workers):
    check = dict(key.split("=") for key in sentiment[:4]) | {"min_speedup": 0}
    Path("policy.yaml").write_text(json.dumps({"checks": {"a": check}}))
    keys = ["variant=int8", "variant.int8.smoothing=0.5", *UNDER_POLICY]
    assert (
        "calibration=40 takes" in cli("approve", *keys, "variant.int8.calibration=40", code=2).err
    )
    cli("approve", *keys)


def test_an_approve_that_fails_at_once_leaves_no_approval(cli, project):
    cli("approve", *KEYS)
    earlier = RECORD.read_text()
    cli("approve", *KEYS, "data=gone.txt", code=1)
    assert not RECORD.exists() and Path("gate/approval.json.previous").read_text() == earlier


def as_lfs_pointer(path, content=None):
    oid = hashlib.sha256(content or Path(path).read_bytes()).hexdigest()
    Path(path).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize 9\n")


@pytest.mark.parametrize(("name", "kind"), [("model", "weights"), ("text.txt", "data")])
def test_what_is_absent_fails_until_it_is_found_or_waived_by_name(cli, project, name, kind):
    cli("approve", *KEYS)
    Path("../store").mkdir()
    shutil.move(name, "../store")
    assert f"--allow-unchecked {kind}" in " ".join(cli("verify", RECORD, code=4).out.split())
    other = "data" if kind == "weights" else "weights"
    cli("verify", RECORD, "--allow-unchecked", other, code=4)
    assert "unchecked: the" in cli("verify", RECORD, "--allow-unchecked", kind).out
    assert "unchecked" not in cli("verify", RECORD, "--look-in=../store").out
    cli("verify", RECORD, "--allow-unchecked=code", code=2)


@pytest.mark.parametrize("name", ["model/model.safetensors", "model/tokenizer.json", "text.txt"])
def test_a_git_lfs_pointer_is_checked_by_its_hash(cli, project, name):
    cli("approve", *KEYS)
    as_lfs_pointer(name)
    assert "unchecked" not in cli("verify", RECORD).out
    as_lfs_pointer(name, b"other")
    assert f"{name} changed" in cli("verify", RECORD, code=5).out


def test_clips_in_git_lfs_are_checked_by_their_hashes(cli, no_workers):
    clips = [shutil.copy(DEMO / f"00{n}.opus", ".") for n in range(2)]
    write_rows("m.jsonl", [{"audio": c, "text": t} for c, t in zip(clips, SENTENCES, strict=False)])
    keys = [f"model={WHISPER}", "data=m.jsonl", "language=en", "variant=quick_suppress"]
    cli("approve", *keys, "rule=exact", "min_speedup=0", "timing.enabled=false", "out=gate")
    as_lfs_pointer(clips[0])
    assert "unchecked" not in cli("verify", RECORD).out
    as_lfs_pointer(clips[1], b"other")
    cli("verify", RECORD, code=5)
    as_lfs_pointer("m.jsonl")
    cli("verify", RECORD, code=4)


def test_a_built_library_cannot_be_waived(cli, project):
    Path("build").mkdir()
    Path("build/libk.so").write_bytes(b"\0")
    edit("fast/silu.py", "from shape", 'DEPENDS_ON = ["../build/libk.so"]\nfrom shape')
    cli("approve", *KEYS)
    shutil.move("build", "../build")
    said = cli("verify", RECORD, "--allow-unchecked=weights,data", code=4).out
    assert "build/libk.so is not here" in said
    cli("verify", RECORD, "--look-in=../build")
    shutil.move("../build", "build")
    Path("build/libk.so").write_bytes(b"\0 another machine's")
    cli("approve", *KEYS, "out=other")
    cli("merge", RECORD, "other/approval.json", "--output=all.json")
    Path("build/libk.so").write_bytes(b"\0 neither's")
    cli("verify", "all.json", code=5)


def test_the_projects_policy_is_demanded(cli, project):
    policy = "checks: {a: {task: perplexity, model: model, data: text.txt, window: 24, budget: %s}}"
    Path("policy.yaml").write_text("min_speedup: 0\n" + policy % "1%")
    Path("loose.yaml").write_text("min_speedup: 0\n" + policy % "50%")
    for keys in (
        [*KEYS, "policy=none"],
        ["variant=fast/fast.yaml", *UNDER_POLICY, "policy=loose.yaml"],
    ):
        cli("approve", *keys)
        assert "not made under the policy policy.yaml" in cli("verify", RECORD, code=5).out
        cli("merge", RECORD, "--output=all.json", code=1)
    cli("verify", RECORD, "--policy=loose.yaml")


@pytest.mark.parametrize("file", ["silu.py", "shape.py"])
def test_merge_and_report_do_not_approve_a_kernel_that_has_changed(cli, project, report, file):
    cli("approve", *KEYS)
    assert report("gate")[0]["verdict"] == "APPROVED"
    Path("fast", file).write_text(Path("fast", file).read_text() + "EDITED = 1\n")
    assert f"{file} changed" in cli("merge", RECORD, "--output=all.json", code=1).err
    (row,) = report("gate")
    assert (row["verdict"], row["details"]["stale"]) == ("INCONCLUSIVE", [file])
    assert not Path("all.json").exists() and not row["frontier"]


def test_an_option_that_starts_like_out_is_recorded(project, cli):
    Path("mine/task").mkdir(parents=True)
    Path("mine/own.py").write_text(
        "from evalkit.tasks.perplexity import Perplexity\n"
        "def make(setting, output_dim, **options):\n    return Perplexity(setting, **options)\n"
    )
    Path("mine/task/own.yaml").write_text(
        "defaults: [perplexity]\nsource: mine/own.py:make\noutput_dim: 4"
    )
    cli("approve", "--config-dir=mine", "task=own", *KEYS[1:], "output_dim=8")
    assert "APPROVED" in cli("verify", "gate").out


def test_an_applied_kernel_serves_threads_that_start_later(project, cli):
    cli("approve", *KEYS)
    model = evalkit.apply(transformers.AutoModelForCausalLM.from_pretrained("model"), RECORD)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(model, torch.tensor([[5, 6, 7]])).result().logits.isfinite().all()


def test_a_record_of_torchao_pins_its_version(project, cli):
    pytest.importorskip("torchao")
    cli("approve", *changed(KEYS, "variant=torchao"))
    assert any("torchao" in name for name in read_record(RECORD)[0].checks[0].kernel)
