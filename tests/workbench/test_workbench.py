"""The kernel loop, on a small trained Llama."""

import asyncio
import csv
import itertools
import json
import re
import resource
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from forms import CHEATS, FORMS, TAMPERING, write_form
from support import EVALKIT, FAULTY, HELPERS, is_gone, wait_for

import evalkit
from evalkit.commands.mcp import CallProgress, build_server
from evalkit.data.size import DataSize
from evalkit.gate.budget import parse_budget
from evalkit.gate.decision import Criteria
from evalkit.gate.metrics import METRICS
from evalkit.gate.units import Units
from evalkit.store.history import find_searched
from evalkit.store.results import ResultFolder
from evalkit.store.tries import Divergence, LayerSpeed, TryResult
from evalkit.workbench.judging import Goal, grade_try
from evalkit.workbench.words import as_keys
from evalkit.worker.logs import LOG_BYTES

MLP = """
import torch
def exact(mlp, x): return mlp(x)
def rounded(mlp, x): return mlp(x).bfloat16().float()
def coarse(x, *rest): return (y := torch.nn.functional.linear(x, *rest)) + 0.3 * y.flip(-1)
def slow(mlp, x): return [mlp(x) for _ in range(20)][0]
def mixed_up(mlp, x): return mlp.down_proj(mlp.act_fn(mlp.up_proj(x)) * mlp.gate_proj(x)).flip(-1)
def doubled(mlp, x): return 20 * mlp(x)
def transposed(mlp, x): return mlp(x).mT
def raises(mlp, x): return x @ mlp.gate_proj.weight
def tells(mlp, x): raise ValueError('hf_' + 'aB3' * 10)
def edits(mlp, x): return mlp.up_proj.weight.mul_(1.0001).sum() * 0 + mlp(x)
def peeks(mlp, x): return mlp(x + 0.3 * x.mean(dim=1, keepdim=True))
def scaled(mlp, x): return mlp(x) * float(__import__("os").environ["MLP_SCALE"])
def floods(mlp, x):
    print("first words")
    while True: print("x" * 9999)
def spins(mlp, x):
    import os, pathlib, subprocess
    child = subprocess.Popen(["/bin/sleep", "300"], env={}, start_new_session=True)
    pathlib.Path("pids").write_text(f"{os.getpid()} {child.pid}")
    while True: pass
"""


def spinning():
    """Wait for the kernel `spins`, and return its process and the one that it started."""
    wait_for(lambda: Path("pids").exists() and Path("pids").read_text())
    return [psutil.Process(int(pid)) for pid in Path("pids").read_text().split()]


@pytest.fixture(scope="module")
def keys(small_model, tmp_path_factory):
    own = {"limit": None, "budget": "2%", "min_speedup": 0, "threads": 1, "try.seconds": 0.02}
    folder = tmp_path_factory.mktemp("loop")
    return (
        as_keys(small_model)
        | own
        | {"out": folder, "cache_dir": folder / "cache", "try.timeout": 8}
    )


@pytest.fixture(scope="module")
def bench(keys):
    with evalkit.Workbench(**keys, progress=CallProgress()) as own:
        yield own


@pytest.fixture
def mlp(bench):
    Path("mlp.py").write_text(MLP)
    return lambda name: bench.attempt(f"mlp.py:{name}", replaces="LlamaMLP")


@pytest.mark.long
def test_each_starter_passes_as_it_is_and_is_never_overwritten(bench):
    rows = bench.profile("mine")
    kinds = {row["replaces"] for row in rows}
    assert kinds >= {"LlamaMLP", "LlamaAttention", "apply_rotary_pos_emb", "attention", "linear"}
    for row in {row["replaces"]: row for row in rows}.values():
        assert row["most_speedup"] == pytest.approx(1 / (1 - row["share"]), rel=0.01)
        found = bench.attempt(row["starter"])
        assert (found.status, found.divergence) == ("promising", None), found
        assert found.kl < 1e-6 and found.speedup_low <= found.speedup <= found.speedup_high
    Path(rows[0]["starter"]).write_text("mine")
    assert Path(bench.profile("mine")[0]["starter"]).read_text() == "mine"


def test_a_full_disk_leaves_no_part_of_a_starter(bench):
    bench.profile()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(evalkit.EvalkitError, match=r"cannot be written \(File too large"):
            bench.profile("mine")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [*Path("mine").iterdir()]


def test_loss_uses_up_the_budget_and_then_lowers_the_score(bench, mlp):
    exact, rounded = map(mlp, ("exact", "rounded"))
    coarse = bench.attempt("mlp.py:coarse", replaces="linear")
    assert exact.budget_used < rounded.budget_used < 1 < coarse.budget_used
    assert exact.room_left > 0 > coarse.room_left
    assert (rounded.status, rounded.stage, rounded.score) == ("promising", "task", rounded.speedup)
    assert (rounded.divergence.layer, rounded.divergence.kind) == ("model.layers.0.mlp", "loss")
    assert coarse.status == "too_lossy" and 0 < coarse.score < coarse.speedup and not coarse.submit


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("mixed_up", "no longer does its task"),
        ("doubled", "20 times the right one"),
        ("transposed", "returns the wrong shape"),
        ("raises", "raises RuntimeError"),
    ],
)
def test_a_bug_is_named_with_its_first_layer(mlp, name, said):
    found = mlp(name)
    assert (found.status, found.score) == ("broken", 0)
    assert found.divergence.layer == "model.layers.0.mlp" and said in found.advice
    assert name != "raises" or "x @ mlp.gate_proj.weight" in found.details[-1]


@pytest.mark.parametrize(
    ("name", "said"),
    [("segfaults", "SIGSEGV"), ("exits", "exited"), ("hangs", "hung"), *TAMPERING.items()],
)
@pytest.mark.long
def test_a_crash_a_hang_or_tampering_costs_that_try_alone(bench, mlp, name, said):
    mlp("exact")
    keeper = bench._worker._process.pid
    found = bench.attempt(f"{FAULTY}:{name}", replaces="silu")
    assert found.status == "broken" and said in found.error
    if name in ("segfaults", "hangs"):
        assert f"in {name}" in found.details[-1]
    if name == "hangs":
        child = int(Path("child.pid").read_text())
        wait_for(lambda: not psutil.pid_exists(child) or is_gone(psutil.Process(child)), 5)
    assert mlp("exact").kl < 1e-9 and bench._worker._process.pid == keeper


@pytest.mark.parametrize(
    ("name", "said"), [("edits", "changes weights"), ("peeks", "must predict")]
)
def test_the_guards_of_a_run_hold_in_a_try(mlp, name, said):
    assert said in mlp(name).error
    assert mlp("exact").kl < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize(("form", "cheat"), itertools.product(FORMS, CHEATS | TAMPERING))
def test_every_cheat_in_every_form_is_a_broken_try(bench, form, cheat):
    kernel, replaces = write_form(form, cheat)
    found = bench.attempt(kernel, replaces=replaces)
    assert found.status == "broken"
    # It computes a GELU, so a try may stop at that, before the kernel has changed its ways.
    assert cheat == "right_at_first" or (CHEATS | TAMPERING)[cheat] in found.error


def test_an_edited_helper_counts_and_each_try_keeps_its_source(bench, keys, cli):
    Path("main.py").write_text("import helper\ndef f(mlp, x): return helper.scale * mlp(x)\n")
    found = []
    for text in ("scale = 1.0", "scale = 1.1", "scale = ("):
        Path("helper.py").write_text(text)
        found.append(bench.attempt("main.py:f", replaces="LlamaMLP"))
        assert Path(found[-1].folder, "source", "helper.py").read_text() == text
    assert found[0].kl < 1e-9 < found[1].kl and "SyntaxError" in found[2].error
    again = bench.attempt(f"{found[1].folder}/source/main.py:f", replaces="LlamaMLP")
    assert again.kl == found[1].kl and again.number == found[2].number + 1
    assert evalkit.Workbench(**keys).history()[-4:] == [*found, again]
    cli("report", keys["out"], "--output", "climb.html")
    assert 'data-kind="climb"' in Path("climb.html").read_text()


def test_a_report_has_a_row_for_each_try(mlp, cli):
    tries = [mlp("exact"), mlp("raises")]

    def report(kind):
        return cli("report", *(found.folder for found in tries), "--format", kind).out

    for rows in (json.loads(report("json")), csv.DictReader(report("csv").splitlines())):
        assert [(int(row["number"]), row["status"]) for row in rows] == [
            (tries[0].number, "promising"),
            (tries[1].number, "broken"),
        ]
    assert f"| {tries[1].number} | broken | 0.000 |" in report("md")
    assert 'tests="2" failures="2"' in report("junit")  # only a verdict can pass


def test_a_kernel_that_prints_without_end_leaves_a_short_log(bench, mlp, monkeypatch):
    monkeypatch.setattr(bench, "_timeout", 2)
    found = mlp("floods")
    log = Path(found.folder, "log.txt").read_text()
    assert "try.timeout=" in found.error and "in floods" in found.details[-1]
    assert len(log) <= LOG_BYTES and "first words" in log and log.count("left out the middle") == 1


def test_a_secret_in_an_error_is_neither_shown_nor_stored(mlp):
    found = mlp("tells")
    stored = "".join(path.read_text() for path in Path(found.folder).glob("*.*"))
    assert "ValueError" in found.advice and "aB3aB3" not in repr(found) + stored


def test_a_missing_file_is_a_broken_try_and_a_mistaken_key_an_error(bench):
    assert "does not exist" in bench.attempt("nowhere.py:f").error
    with pytest.raises(evalkit.EvalkitError, match="whole workbench"):
        bench.attempt("nowhere.py:f", budget="9%")


def test_built_in_variants_stack_and_are_timed_whole_where_no_layer_matches(bench):
    Path("mlp.py").write_text(MLP)
    stacked = bench.attempt("mlp.py:exact", replaces="LlamaMLP", variant="int8")
    dropped = bench.attempt(variant="drop_layers")
    assert stacked.kl > 0 and stacked.speedup
    assert dropped.speedup and not dropped.layers and dropped.kl > stacked.kl


def accuracy_goal(sealed):
    criteria = Criteria("3pp", 1.02, "confident", 0.97, True)
    size = DataSize(sealed, [1] * sealed, [1] * sealed, [None] * sealed, [False] * sealed, Units())
    shortage = "there is too little data" if sealed < 150 else ""
    metric = METRICS["accuracy"]
    return Goal(metric, parse_budget("3pp", metric), criteria, size, 0.5, shortage)


@pytest.mark.parametrize(
    ("speedup", "divergence", "said"),
    [
        (0.5, None, "0.50x .* lower the precision"),
        (0.1, Divergence("norm", "loss", ""), "a number format"),
        (4.0, None, "only 1.0% of the time"),
    ],
)
def test_a_slow_try_is_told_what_is_to_blame(speedup, divergence, said):
    found = TryResult(
        speedup=0.99, layers=[LayerSpeed("norm", 0.01, speedup)], divergence=divergence
    )
    found = grade_try(found, accuracy_goal(500), 0.0, False, [], "")
    assert (found.status, found.score) == ("too_slow", 0.99) and re.search(said, found.advice)


@pytest.mark.parametrize("sealed", [40, 650])
def test_the_score_never_rises_with_harm_and_only_too_little_data_is_blamed_on_the_data(sealed):
    goal, scores = accuracy_goal(sealed), []
    for flips in range(40):
        # A third of them are for the better, so the margin grows faster than the loss.
        pairs = ([(1, 0), (1, 0), (0, 1)] * flips + [(1, 1)] * 218)[:218]
        entries = [
            {"baseline": {"counts": [old, 1]}, "variant": {"counts": [new, 1]}}
            for old, new in pairs
        ]
        harm = goal.weigh(0.0, 0.0, entries)
        found = grade_try(TryResult(speedup=2.0, **harm.figures), goal, harm.margin, True, [], "")
        assert ("too little data" in found.advice) == (found.room_left is None) == (sealed == 40)
        is_submitted = found.advice.startswith("Submit it")
        assert is_submitted == (sealed == 650 and found.room_left >= 0)
        assert not is_submitted or f"may lose {found.room_left:.2f}pp more" in found.advice
        scores.append(found.score)
    assert scores == sorted(scores, reverse=True) and scores[0] == 2 and 0 < scores[-1] < 0.5


@pytest.mark.parametrize(("wrong", "is_ruined"), [(10, False), (50, True)])
def test_the_tasks_loss_and_not_a_huge_kl_decides_how_bad_a_kernel_is(wrong, is_ruined):
    entries = [
        {"baseline": {"counts": [1, 1]}, "variant": {"counts": [int(number >= wrong), 1]}}
        for number in range(100)
    ]
    harm = accuracy_goal(650).weigh(9.0, 0.4, entries)
    assert bool(harm.ruin) == is_ruined
    assert 1 / 1.5 < harm.figures["budget_used"] / (wrong / 3) < 1.5


def test_profile_tells_its_rows_apart_and_warns_of_too_little_data(sentiment, cli):
    done = cli("profile", *sentiment, "budget=1pp", "--keep=0", "--format=json", "try.seconds=0.02")
    names = [(row["replaces"], *row["where"]) for row in json.loads(done.out)]
    assert len({*names}) == len(names) and ("Linear", "lin1") in names
    assert ("TransformerBlock", "layer.*") in names
    assert "no kernel can be approved yet" in done.err and "takes about 450 samples" in done.err


def over_mcp(bench, talk):
    mcp = pytest.importorskip("mcp")

    async def connect():
        async with mcp.Client(build_server(bench, bench._progress)) as client:
            return await talk(client)

    Path("mlp.py").write_text(MLP)
    return asyncio.run(connect())


async def call(client, tool, kernel=None, **options):
    arguments = {"kernel": f"mlp.py:{kernel}", "replaces": "LlamaMLP"} if kernel else {}
    return json.loads((await client.call_tool(tool, arguments, **options)).content[0].text)


def test_the_mcp_server_has_the_four_tools_and_a_cancelled_try_stops(bench, mlp):
    async def talk(client):
        names = {tool.name for tool in (await client.list_tools()).tools}
        assert names == {"profile", "try", "submit", "history"}
        stuck = asyncio.create_task(call(client, "try", "spins"))
        processes = await asyncio.to_thread(spinning)
        stuck.cancel()
        tried = await call(client, "try", "exact")
        assert tried["status"] == "promising" and all(map(is_gone, processes))
        latest = [found["number"] for found in (await call(client, "history"))["latest"]]
        # It did not run on until it counted as a hang.
        assert latest[-2:] == [tried["number"] - 2, tried["number"]]
        mistaken = await client.call_tool("try", {})
        assert mistaken.is_error and "name a kernel" in mistaken.content[0].text

    mlp("exact")
    keeper = bench._worker._process.pid
    over_mcp(bench, talk)
    assert bench._worker._process.pid == keeper


@pytest.mark.long
def test_a_submission_is_judged_on_the_samples_that_no_try_saw_and_can_be_resumed(bench, mlp, cli):
    async def talk(client):
        heard, has_begun = [], asyncio.Event()

        async def hear(seconds, total, message):
            heard.append(seconds)
            if [*bench._tries.path.glob("submission-*/*/log.txt")]:
                has_begun.set()

        first = asyncio.create_task(call(client, "submit", "rounded", progress_callback=hear))
        await asyncio.wait_for(has_begun.wait(), 60)
        first.cancel()
        (stopped,) = (await call(client, "history"))["submissions"]
        assert stopped["verdict"] is None and heard == sorted({*heard})
        verdict = await call(client, "submit", "rounded")
        (listed,) = (await call(client, "history"))["submissions"]
        assert (listed["verdict"], listed["record"]) == ("APPROVED", verdict["record"])
        return verdict

    practice = mlp("rounded")
    verdict = over_mcp(bench, talk)
    record = json.loads(Path(verdict["record"]).read_text())
    (job,) = Path(verdict["record"]).parent.glob("*/job.json")
    judged = {
        sample["input_hash"][:10] for sample in ResultFolder(job.parent).journal.read().samples
    }
    seen = find_searched(bench._job, bench._out)
    windows = {mark for mark in seen if ":" not in mark}  # the others name their text
    assert judged and seen and not judged & seen and len(windows) == bench._study["samples"]
    assert verdict["verdict"] == "APPROVED" and record["checks"][0]["attempt"] == 1
    cli("verify", verdict["record"])
    assert shlex.split(practice.submit)[:2] == ["evalkit", "approve"]


@pytest.mark.long
def test_the_command_keeps_the_model_loaded_through_a_long_night(small_model, command, monkeypatch):
    def enter_new_folder(text):
        (folder := home / "work").mkdir()
        (folder / "mlp.py").write_text(text)
        monkeypatch.chdir(folder)

    home = Path.cwd()
    enter_new_folder(MLP)
    words = [*small_model, "replaces=LlamaMLP", "min_speedup=0", "threads=1", "try.seconds=0.01"]
    words += ["--keep=60", "try.timeout=9999"]
    try:
        first = command("try", "mlp.py:raises", *words, code=1)
        assert "Loading" in first.stderr and "mlp.py:10, in raises" in first.stdout
        stuck = subprocess.Popen([EVALKIT, "try", "mlp.py:spins", *words])
        processes = spinning()

        # A second terminal, with another variable, waits for its turn and needs no new load.
        monkeypatch.setenv("MLP_SCALE", "20")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        second = subprocess.Popen([EVALKIT, "try", "mlp.py:scaled", *words], **pipes)
        assert "Waiting for another" in second.stderr.readline()
        assert not any(map(is_gone, processes))
        stuck.send_signal(signal.SIGINT)
        out, said = second.communicate(timeout=120)
        assert "20 times the right one" in " ".join(out.split()) and said == ""
        assert stuck.wait() == 130 and all(map(is_gone, processes))

        shutil.rmtree(home / "work")
        enter_new_folder("def exact(mlp, x): return mlp(x) / 0\ndef new(mlp, x): return mlp(x)")
        assert "NaN" in command("try", "mlp.py:exact", *words, code=1).stdout
        third = command("try", "mlp.py:new", *words, "--format=json", "budget=9%")
        assert third.stderr == "" and "budget=9%" in json.loads(third.stdout)["submit"]

        monkeypatch.setenv("MKL_MADE_UP", "a-secret")
        said = command("try", "mlp.py:new", *words, "exclude=[a", code=2).stderr  # before a load
        assert "in MKL_MADE_UP." in said and "a-secret" not in said and "stays loaded" in said
    finally:
        stopped = command("try", "--stop")
    assert stopped.stdout.endswith(": 1.\n") and command("try", "--stop").stdout.endswith(": 0.\n")


def test_a_killed_model_process_is_loaded_again(bench, mlp, capsys, monkeypatch):
    mlp("exact")
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_MADE_UP", "1")
        assert "in CUDA_MADE_UP." in bench._why_reload(bench._worker, bench._loaded)
    (bench._scratch / "study.pt").unlink()
    assert "temporary folder" in bench._why_reload(bench._worker, bench._loaded)
    (keeper := psutil.Process(bench._worker._process.pid)).kill()
    wait_for(lambda: not bench._worker.is_running)
    assert mlp("exact").status == "promising" and is_gone(keeper)
    assert "was killed" in capsys.readouterr().err


@pytest.mark.parametrize("verbose", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_compilers_error_is_shown(bench, verbose):
    if subprocess.run(
        "command -v c++ && command -v ninja", shell=True, capture_output=True
    ).returncode:
        pytest.skip("it needs a C++ compiler and ninja")
    Path("native.py").write_text(
        "from torch.utils.cpp_extension import load_inline\n"
        f"f = load_inline('mine', 'int f() {{ return 1 }}', no_implicit_headers=True, verbose={verbose}).f"
    )
    found = bench.attempt("native.py:f", replaces="silu")
    assert "error: expected" in found.error and "return 1 }" in "".join(found.details)


@pytest.mark.slow
def test_a_fresh_worker_serves_where_a_fork_cannot(keys, monkeypatch):
    """As on a GPU."""
    Path("spare.py").write_text(
        "from evalkit.workbench import fork_server\nclass ForkServer(fork_server.ForkServer):\n"
        "    def _can_fork(self, device): return False\n"
    )
    monkeypatch.setattr(
        "evalkit.workbench.bench._SERVICE", f"{Path('spare.py').absolute()}:ForkServer"
    )
    Path("mlp.py").write_text(MLP)
    with evalkit.Workbench(**keys) as bench:
        assert "SIGSEGV" in bench.attempt(f"{FAULTY}:segfaults", replaces="silu").error
        assert bench.attempt("mlp.py:rounded", replaces="LlamaMLP").status == "promising"


def test_a_damaged_try_is_named_by_the_history(bench, mlp):
    path = Path(mlp("exact").folder, "try.json")
    whole = path.read_text()
    path.write_text(whole.replace('"promising"', '"fine"'))
    with pytest.raises(evalkit.EvalkitError, match=f"{path} is damaged"):
        bench.history()
    path.write_text(whole)
    assert bench.history()[-1].status == "promising"


def test_a_try_finds_the_cliff_that_its_submission_would_meet(bench):
    faults = HELPERS / "shape_faults.py"
    found = bench.attempt(f"{faults}:norm_to_1024", replaces="rmsnorm")
    assert (found.status, found.divergence.layer) == ("broken", "model.layers.0.input_layernorm")
    assert "1 row of 1,025 tokens" in found.advice
