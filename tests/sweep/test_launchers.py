"""Each launcher really starts. benchmarks/launchers.py does the same with larger sweeps."""

import os
import shutil
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import submitit
from support import EVALKIT, plan, results

from evalkit import EvalkitError
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.planning.launchers import Launcher
from evalkit.planning.plan import plan_jobs
from evalkit.store import identity
from evalkit.sweep.launched_job import LaunchedJob
from evalkit.sweep.launching import _waiting_for_the_queue
from evalkit.worker import device_slots

# Ray probes outside addresses to learn its own, so it gets a network with nothing on it.
LOOPBACK_ONLY = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


@pytest.fixture
def keys(small_model):
    return [*small_model, "threads=1", "timing.enabled=false", "min_speedup=0", "budget=50%"]


def counts(out):
    return {
        folder.read_job()[2].variant.label: [
            s["variant"]["counts"] for s in folder.journal.read().samples
        ]
        for folder in results(out)
    }


@pytest.fixture
def basic(cli, keys, request):
    def run(variants):
        request.getfixturevalue("no_workers")
        cli("run", *keys, variants, "out=basic", "cache_dir=own")
        return counts("basic")

    return run


@pytest.mark.long
def test_joblib_gives_the_same_counts_and_survives_a_killed_worker(keys, basic, report):
    variants = "variant=int8,int4,int8_weights,relu,hard_silu,drop_layers"
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    process = psutil.Popen([EVALKIT, "run", *keys, variants, *launcher, "out=out"])
    while not (workers := [c for c in process.children() if c.children()]):
        assert process.poll() is None
        time.sleep(0.1)
    workers[0].kill()
    assert process.wait(300) == 0
    assert counts("out") == basic(variants) and len(report("out")) == 6


def test_submitit_gives_the_same_counts(cli, keys, basic):
    cli("run", *keys, "variant=int8", "hydra/launcher=submitit_local", "out=out")
    assert counts("out") == basic("variant=int8") and list(Path("out").rglob("*_result.pkl"))


def test_submitit_waits_for_the_other_jobs_when_one_is_lost():
    launcher = Launcher("submitit_local", {}, "", "local")
    with _waiting_for_the_queue(launcher, Path("out")):
        unrelated = subprocess.Popen(["sleep", "60"])
        submitit.LocalExecutor("queue").submit(os.system, "sleep 1; touch done")
    assert Path("done").exists() and unrelated.poll() is None
    unrelated.kill()


def test_a_failed_nvidia_smi_is_not_taken_for_no_gpu(keys, monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\nexit 9\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    with pytest.raises(EvalkitError, match="nvidia-smi failed"):
        device_slots.list_slots(plan(*keys)[0], True)
    assert device_slots.list_slots(plan(*keys, "device=cpu")[0], True)


@pytest.mark.slow
def test_ray_gives_the_same_counts(keys, basic):
    if not shutil.which("unshare") or subprocess.run([*LOOPBACK_ONLY, "true"]).returncode:
        pytest.skip("no network namespace can be made here")
    words = ["run", *keys, "variant=int8", "hydra/launcher=ray", "out=out"]
    words += [
        "hydra.launcher.ray.init.num_cpus=1",
        "hydra.launcher.ray.init.include_dashboard=false",
    ]
    subprocess.run(
        [*LOOPBACK_ONLY, "env", "-u", "TMPDIR", EVALKIT, *words], check=True, timeout=300
    )
    assert counts("out") == basic("variant=int8")


def test_a_lost_job_is_a_row_that_a_second_run_resumes(cli, keys, no_workers, monkeypatch):
    words = [
        "run",
        *keys,
        "variant=int8,relu",
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=1",
        "out=out",
    ]
    run = LaunchedJob.__call__
    with monkeypatch.context() as patch:
        patch.setattr(
            LaunchedJob,
            "__call__",
            lambda e, c: None if "int8" in e.folders[c.folder] else run(e, c),
        )
        table = cli(*words, code=1).out
    assert table.count("worker was lost") == 1 and "APPROVED" in table
    assert "Launching 1" in cli(*words).err


def test_two_budgets_share_one_measurement(cli, keys, no_workers, report):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=1"]
    said = cli("run", *keys, "variant=int8", "budget=50%,60%", *launcher, "out=out").err
    assert said.count("Launching") == 1 and "Launching 1" in said
    assert sorted((r["budget"], r["samples"]) for r in report("out")) == [(50, 12), (60, 12)]


def test_a_worker_that_cannot_see_the_files_says_so(keys):
    from evalkit.store.results import ResultFolder, Share

    (job,) = plan(*keys, f"data={shutil.copy(keys[2].partition('=')[2], 'text.txt')}")
    launched = LaunchedJob(
        [str(Path("out/job").absolute())], ".", {}, identity.code_hash(), False, False
    )
    assert "put out= in a folder" in launched(SimpleNamespace(folder=0))
    ResultFolder(Path("out/job")).start(job, "", Share())
    Path("text.txt").unlink()
    assert "cannot see" in (said := launched(SimpleNamespace(folder=0))) and "text.txt" in said


def test_a_timed_job_has_a_device_to_itself_and_untimed_ones_share_the_cores(keys, monkeypatch):
    (job,) = plan(*keys)
    monkeypatch.setattr(device_slots, "available_cores", lambda: 4)
    monkeypatch.setattr(device_slots, "_list_gpus", list)
    assert [len(device_slots.list_slots(job, exclusive)) for exclusive in (True, False)] == [1, 4]
    monkeypatch.setattr(device_slots, "_list_gpus", lambda: ["GPU-a", "GPU-b", "GPU-c"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    found = device_slots.list_slots(job, True)
    with device_slots.take_slot(found) as first, device_slots.take_slot(found) as second:
        assert [first["CUDA_VISIBLE_DEVICES"], second["CUDA_VISIBLE_DEVICES"]] == ["0", "2"]


def test_equal_gpus_share_a_baseline_and_other_partitions_do_not_share_a_result(keys, monkeypatch):
    def on(*more):
        return plan(*keys, *more)[0]

    slurm = "hydra/launcher=submitit_slurm"
    jobs = [on(), *(on(slurm, f"hydra.launcher.partition={name}") for name in "aab")]
    assert len({identity.result_id(job) for job in jobs}) == 3
    for gpus, kinds in ((["H100", "H100"], 1), (["H100", "A100"], 2)):
        monkeypatch.setitem(identity.machine(), "gpus", gpus)
        assert len({identity.baseline_id(on(f"device=cuda:{n}")) for n in "01"}) == kinds


def test_a_launcher_may_be_chosen_in_a_config_and_its_keys_are_checked(cli, keys):
    Path("mine").mkdir()
    Path("mine/night.yaml").write_text(
        "defaults: [{override hydra/launcher: joblib}]\nhydra: {launcher: {n_jobs: 3}}"
    )
    launcher = plan_jobs(ConfigLoader("mine"), parse_overrides(keys), "night").launcher
    assert (launcher.kind, launcher.settings["n_jobs"]) == ("joblib", 3)
    assert "did you mean joblib" in cli("run", *keys, "hydra/launcher=jolib", code=2).err
    assert (
        "did you mean n_jobs"
        in cli("run", *keys, "hydra/launcher=joblib", "hydra.launcher.njobs=2", code=2).err
    )
