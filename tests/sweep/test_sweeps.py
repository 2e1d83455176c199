"""Sweeps survive their variants, their machine and their user."""

import csv
import io
import json
import resource
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support import EVALKIT, FAULTY, is_gone, results, reviews, run_here, wait_for, write_rows

from evalkit.errors import Blame, JobError
from evalkit.measure.recorder import Recorder
from evalkit.worker.client import Worker


def custom(*names, replaces="activation"):
    kernels = ",".join(f"{FAULTY}:{name}" for name in names)
    return [f"variant.custom.kernel={kernels}", f"variant.custom.replaces={replaces}"]


def journal_lines(out):
    lines = [
        line
        for path in Path(out).glob("*/journal.jsonl")
        for line in path.read_text().splitlines(True)
    ]
    return [line for line in lines if line.endswith("\n")]


FAILURES = {
    "segfaults": "SIGSEGV",
    "hangs": "it hung",
    "patches_the_reference": "patches the reference",
}
MORE_FAILURES = {"exits": "exited the process", "is_killed": "out of memory"}


@pytest.mark.parametrize("reasons", [FAILURES, pytest.param(MORE_FAILURES, marks=pytest.mark.slow)])
@pytest.mark.long
def test_each_way_of_failing_is_one_error_row_and_the_sweep_goes_on(
    cli, report, sentiment, reasons
):
    cli(
        "run",
        *sentiment,
        "variant=custom,gelu_tanh",
        *custom(*reasons),
        "timeout=6",
        "min_speedup=0",
        "out=o",
        code=1,
    )
    rows = {row["variant"]: row for row in report("o", code=1)}
    assert rows.pop("gelu_tanh")["verdict"] == "APPROVED"
    for name, reason in reasons.items():
        (row,) = (row for label, row in rows.items() if f":{name}," in label)
        assert (row["verdict"], row["speedup"]) == ("ERROR", None)
        assert reason in row["reason"]
    for child in (int(path.read_text()) for path in Path().glob("child.pid")):
        assert not psutil.pid_exists(child) or is_gone(psutil.Process(child))


@pytest.mark.parametrize(
    ("name", "replaces", "verdict", "reason"),
    [
        ("not_a_number", "activation", "REJECTED", "not finite"),
        ("raises", "activation", "ERROR", "ValueError: no good"),
        ("runs_out_of_memory", "activation", "ERROR", "out of memory"),
        ("remembers_by_content", "activation", "ERROR", "remembers answers"),
        ("uninitialized", "activation", "ERROR", "uninitialized"),
        ("zeroes_its_input", "activation", "ERROR", "changes its input"),
        ("lazy", "activation", "ERROR", "lazy"),
        ("rounds_the_weight_in_place", "linear", "ERROR", "weights that the baseline shares"),
        ("edits_shared_weights", "null", "ERROR", "weights that the baseline shares"),
    ],
)
def test_the_guards_hold_in_a_run(sentiment, report, name, replaces, verdict, reason):
    (row,) = run_here(*sentiment, "variant=custom", *custom(name, replaces=replaces))
    assert row.verdict == verdict and reason in row.reason
    assert report("out", code=int(verdict == "ERROR"))[0]["verdict"] == verdict


def test_a_kernel_that_is_right_only_at_first_is_named_in_a_run(sentiment):
    Path("mine.py").write_text(FAULTY.read_text() + "# a copy, with a counter of its own\n")
    (row,) = run_here(
        *sentiment,
        "variant=custom",
        "variant.custom.kernel=mine.py:right_at_first",
        "variant.custom.replaces=gelu",
    )
    assert row.verdict == "ERROR" and "only in its first calls" in row.reason


@pytest.mark.slow
def test_a_kernel_that_fails_late_cannot_get_through_in_several_runs(cli, report, sentiment):
    for _ in range(2):
        cli("run", *sentiment, "variant=custom", *custom("fails_late"), "out=o", code=1)
        (row,) = report("o", code=1)
        assert "worn out" in row["reason"] and 0 < row["samples"] < 96


def interrupt_after_one_look(monkeypatch, *keys):
    commit = Recorder.commit

    def once(*arguments):
        commit(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "commit", once)
        run_here(*keys)


def test_a_resumed_run_that_cannot_load_keeps_what_was_measured(sentiment, monkeypatch):
    interrupt_after_one_look(monkeypatch, *sentiment)
    with monkeypatch.context() as patch:
        patch.setattr("evalkit.measure.loading._read_weights", lambda *_: bytearray(1 << 60))
        assert "out of memory" in run_here(*sentiment)[0].reason
    assert len(results("out")[0].journal.read().samples) == 16


def test_a_failure_before_the_first_look_is_still_noted(sentiment, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "run_variant", lambda *_: 1 / 0)
        assert run_here(*sentiment)[0].verdict == "ERROR"
    assert "an earlier run failed" in " ".join(run_here(*sentiment)[0].notes)


def test_a_worker_that_is_stopped_from_outside_is_no_fault_of_a_job():
    Path("mine.py").write_text(
        "import os\nclass Service:\n"
        "    def __init__(self, *_): pass\n"
        "    def pid(self): return os.getpid()\n"
        "    def stop(self): os.kill(os.getpid(), 15)\n"
    )
    worker = Worker("mine.py:Service", Path.cwd() / "scratch", lambda **_: None)
    idle = psutil.Process(worker.remote(Path("log"), 60).pid())
    idle.kill()
    wait_for(lambda: is_gone(idle))
    with pytest.raises(JobError, match="stopped by SIGTERM") as stopped:
        worker.remote(Path("log"), 60).stop()
    assert stopped.value.blame is Blame.OUTSIDE


def test_two_budgets_in_one_sweep_share_their_measurements_even_when_resumed(
    sentiment, monkeypatch
):
    keys = [*sentiment, "budget=10pp,1pp", "early_stop=false", "min_speedup=0"]
    interrupt_after_one_look(monkeypatch, *keys)
    loose, tight = run_here(*keys)
    assert (loose.verdict, tight.verdict) == ("APPROVED", "INCONCLUSIVE")
    assert loose.speedup == tight.speedup


@pytest.mark.parametrize(
    "how", [pytest.param("ctrl-c", marks=pytest.mark.slow), "kill -9", "full disk"]
)
def test_a_stopped_run_leaves_no_process_and_goes_on_where_it_was(
    cli, no_workers, report, sentiment, how
):
    data = write_rows(
        "many.jsonl", [row | {"text": f"{row['text']} {n}"} for n in range(4) for row in reviews()]
    )
    words = [
        "run",
        "task=sst2",
        f"data={data}",
        "variant=gelu_tanh",
        "min_speedup=0",
        "batch_size=1",
        sentiment[1],
        "out=o",
    ]

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    process = subprocess.Popen(
        [EVALKIT, *words],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=limit_files if how == "full disk" else None,
    )
    wait_for(lambda: len(journal_lines("o")) >= 2)
    family = psutil.Process(process.pid).children(recursive=True)
    if how != "full disk":
        process.send_signal(signal.SIGINT if how == "ctrl-c" else signal.SIGKILL)
    output = process.communicate(timeout=90)[0]
    assert how != "full disk" or "disk is full" in output
    wait_for(lambda: all(map(is_gone, family)), 10)
    kept = journal_lines("o")
    (stopped,) = report("o", "--budget=50pp", code=int(how == "full disk"))
    assert stopped["verdict"] != "APPROVED" and 0 < stopped["samples"] < 384
    cli(*words)
    assert journal_lines("o")[: len(kept)] == kept
    ids = [
        sample["id"]
        for line in journal_lines("o")
        for sample in json.loads(line).get("samples", [])
    ]
    assert len(ids) == len(set(ids)) == 384
    assert report("o")[0]["verdict"] == "APPROVED"


@pytest.mark.slow
def test_two_runs_share_a_cache_and_a_damaged_or_wrong_entry_is_not_trusted(
    cli, no_workers, report, sentiment
):
    keys = ["run", *sentiment, "cache_dir=cache", "min_speedup=0"]
    runs = [
        subprocess.Popen([EVALKIT, *keys, "timing.enabled=false", f"out={out}"]) for out in "ab"
    ]
    assert [run.wait() for run in runs] == [0, 0]
    entries = sorted(Path("cache/baselines").glob("*/*.json"))
    assert len(entries) == 12
    entries[0].write_text("{")
    for path in entries[1:]:
        stored = json.loads(path.read_text())
        stored["predictions"][0]["value"] = "tampered"
        path.write_text(json.dumps(stored))
    cli(*keys, "timing.enabled=false", "out=c")
    assert report("c")[0]["baseline"] == report("a")[0]["baseline"] == 100


def test_a_live_baseline_that_differs_from_the_cache_is_an_error(cli, no_workers, sentiment):
    from evalkit.files import digest

    cli("run", *sentiment, "cache_dir=cache", "timing.enabled=false", "out=a")
    for path in Path("cache/baselines").glob("*/*.json"):
        stored = json.loads(path.read_text())
        stored["predictions"][0]["value"] = "another model's"
        path.write_text(json.dumps(stored | {"digest": digest(stored["predictions"])}))
    assert (
        "differs from its cached outputs"
        in cli("run", *sentiment, "cache_dir=cache", "out=b", code=1).out
    )


def test_judging_again_uses_stored_counts_and_never_approves_a_stopped_run(sentiment, report):
    run_here(
        *sentiment,
        "variant=gelu_tanh,drop_layers",
        "variant.drop_layers.layers=[1,2,3,4,5]",
        "min_speedup=0",
        "timing.cache=cold",
    )
    assert [row["verdict"] for row in report("out")] == ["REJECTED", "APPROVED"]
    assert [row["verdict"] for row in report("out", "--budget=0.5pp")] == [
        "REJECTED",
        "INCONCLUSIVE",
    ]
    stopped = report("out", "--budget=99pp")[0]
    assert stopped["verdict"] == "INCONCLUSIVE" and "to resume" in stopped["notes"][-1]


def test_a_finished_sweep_measures_nothing_again_and_a_changed_one_adds_a_result(sentiment, report):
    first, lines = run_here(*sentiment, "limit=16"), journal_lines("out")
    assert run_here(*sentiment, "limit=16") == first and journal_lines("out") == lines
    run_here(*sentiment, "limit=17")
    assert len(report("out")) == 2


def test_a_samples_name_stays_text(cli, sentiment):
    hostile = "=HYPERLINK(1) [red]|<b>\x1b[2J"
    data = write_rows(
        "=a|b.jsonl", [row | {"id": f"{hostile}{n}"} for n, row in enumerate(reviews())]
    )
    run_here(
        *sentiment,
        f"data={data}",
        "variant=drop_layers",
        "variant.drop_layers.layers=[1,2,3,4,5]",
        "timing.enabled=false",
    )
    table = cli("report", "out", "--details").out
    assert "[red]|<b>\\x1b[2J" in table and "\x1b" not in table
    assert r"\[red\]\|\<b\>" in cli("report", "out", "--details", "--format=md").out
    (row,) = csv.DictReader(io.StringIO(cli("report", "out", "--format=csv").out))
    assert row["data"] == "'=a|b.jsonl"
