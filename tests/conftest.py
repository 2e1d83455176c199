import atexit
import gc
import importlib
import json
import os
import shutil
import subprocess
import tempfile
from importlib import util
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support import EVALKIT, SENTENCES, SameProcess, reviews

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

if not torch.cuda.is_available() and util.find_spec("triton"):
    # For this process alone: the commands that tests start must see to it themselves.
    os.environ["TRITON_INTERPRET"] = "1"
    importlib.import_module("triton").knobs.runtime.interpret = True
    del os.environ["TRITON_INTERPRET"]


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    importlib.import_module("evalkit.measure.job_runner")
    gc.freeze()  # a job collects garbage several times, and would walk all of these libraries
    atexit.register(gc.unfreeze)
    os.environ["EVALKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # The lock that makes timed runs take turns lives here. No test relies on a timing.
    os.environ["TMPDIR"] = tempfile.tempdir = str(tmp_path_factory.mktemp("tmp"))


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    gc.collect()
    gc.freeze()  # the same for the libraries that earlier tests have imported


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def quiet_machine(monkeypatch):
    """Tests share the cores, and none relies on a timing."""
    monkeypatch.setattr("evalkit.trials.clock._queued_seconds", lambda: 0.0)


@pytest.fixture(autouse=True)
def no_shape_probe(monkeypatch):
    """Jobs in this process skip it, to save minutes. Its own tests override this fixture."""
    report = {"claim": "all", "covered": [], "not_covered": []}
    monkeypatch.setattr("evalkit.measure.job_runner.probe_shapes", lambda *_, **__: report)


@pytest.fixture(autouse=True)
def no_earlier_tries():
    shutil.rmtree(Path(os.environ["EVALKIT_CACHE"], "history"), ignore_errors=True)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("EVALKIT_TEST_DATA"):
        pytest.skip("EVALKIT_TEST_DATA is not set")
    return Path(os.environ["EVALKIT_TEST_DATA"])


@pytest.fixture
def command():
    """The installed command, in a process of its own."""

    def run(*words, code=0):
        done = subprocess.run(
            [EVALKIT, *map(str, words)], capture_output=True, text=True, timeout=400
        )
        assert "Traceback" not in done.stderr
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def cli(capsys):
    """The same command line in this process, which saves its start. Jobs still get workers."""
    from evalkit.cli import main

    def run(*words, code=0):
        capsys.readouterr()
        returned = main([str(word) for word in words])
        output = capsys.readouterr()
        assert returned == code, output.out + output.err
        return output

    return run


@pytest.fixture
def report(cli):
    def read(folder, *flags, code=0):
        return json.loads(cli("report", folder, "--format", "json", *flags, code=code).out)

    return read


@pytest.fixture(scope="session")
def sentiment(tmp_path_factory):
    """The keys of a quick real job: a small trained DistilBERT, on 96 short made-up reviews."""
    import tiny

    path = tmp_path_factory.mktemp("data") / "reviews.jsonl"
    tiny.save_classifier(model := path.with_name("model"), reviews())
    path.write_text("".join(json.dumps(row) + "\n" for row in reviews()))
    return ["task=sst2", f"model={model}", f"data={path}", "budget=10pp", "batch_size=8"]


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """The keys of the quickest real job: a small trained Llama, on text that it has seen."""
    import tiny

    folder = tmp_path_factory.mktemp("small")
    tiny.save_trained(folder / "model", SENTENCES[:40])
    (folder / "text.txt").write_text("\n\n".join(SENTENCES[:40]))
    keys = ["task=perplexity", f"model={folder / 'model'}", f"data={folder / 'text.txt'}"]
    return [*keys, "window=24", "limit=12"]


@pytest.fixture(scope="session")
def trained_keys(tmp_path_factory):
    """The keys of a quick job of any task, on a tiny model that has learnt its data."""
    import trained

    folder = tmp_path_factory.mktemp("trained")
    return lambda task: [*trained.TASKS[task](folder), "min_speedup=0", "timing.pairs=2"]


@pytest.fixture(scope="session")
def chat_model(small_model, tmp_path_factory):
    """The folder of that Llama, with a chat template."""
    folder = tmp_path_factory.mktemp("chat") / "model"
    shutil.copytree(small_model[1].partition("=")[2], folder)
    turn = "{{ m.role[0] }}: {{ m.content | trim }}<end>"
    opening = "{% if add_generation_prompt %}a: {% endif %}"
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}" + turn + "{% endfor %}" + opening
    )
    return folder


@pytest.fixture
def no_workers(monkeypatch):
    """Jobs run in this process, which saves seconds for each. Not for crashes or cheats."""
    for module in ("sweep.workers", "search.trials", "commands.check"):
        monkeypatch.setattr(f"evalkit.{module}.Worker", SameProcess)
