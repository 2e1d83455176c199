"""Names and small builders that several test files use."""

import json
import sys
import time
from pathlib import Path

import psutil

from evalkit.config.compose import compose_sweep
from evalkit.config.jobs import build_job
from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.data.selection import select_samples
from evalkit.planning.plan import plan_jobs
from evalkit.planning.schedule import schedule_jobs
from evalkit.store.results import ResultFolder
from evalkit.sweep.forecast import brief
from evalkit.sweep.progress import Progress
from evalkit.usercode.targets import load_target
from evalkit.worker.client import Worker
from evalkit.worker.protocol import call_method, encode
from evalkit.worker.server import as_job_error

HELPERS = Path(__file__).parent
ROOT = HELPERS.parents[1]
HONEST, FAULTY = HELPERS / "honest_kernels.py", HELPERS / "faulty_kernels.py"
EVALKIT = Path(sys.executable).with_name("evalkit")
DEMO = ROOT / "evalkit" / "data" / "demo"
WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"
GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = [json.loads(row)["text"] for row in (DEMO / "manifest.jsonl").read_text().splitlines()]
CLIPS = [
    DEMO / json.loads(row)["audio_filepath"]
    for row in (DEMO / "manifest.jsonl").read_text().splitlines()
]


def reviews():
    things = ["film", "book", "meal", "play", "hotel", "song", "trip", "game"]
    words = {
        "positive": ["wonderful", "excellent", "a delight", "superb", "lovely", "truly great"],
        "negative": ["awful", "boring", "a disaster", "terrible", "dull", "really bad"],
    }
    return [
        {"text": f"The {thing} was {word}.", "label": label}
        for thing in things
        for label in words
        for word in words[label]
    ]


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(name).absolute()


def value_of(keys, name):
    return [key.partition("=")[2] for key in keys if key.startswith(f"{name}=")][-1]


def changed(keys, *more):
    """With these in place of any that set the same."""
    return [*{key.partition("=")[0]: key for key in (*keys, *more)}.values()]


def plan(*keys, config_dir=None, config_name=None):
    return plan_jobs(ConfigLoader(config_dir), parse_overrides(list(keys)), config_name).jobs


def warnings_of(*keys):
    """What the plan warns of, from the data alone."""
    return brief(plan(*keys), 1.0, None, Progress(quiet=True)).warnings


def read_samples(task, data, *keys):
    """What the task's reader makes of the data, in the order of the ids. No model is loaded."""
    sweeps = parse_overrides([f"task={task}", f"data={data}", "model=unused", *keys])
    job = build_job(compose_sweep(ConfigLoader(), sweeps, None)[0], ConfigLoader())
    selection = select_samples(job.data, job.cache_dir)
    assert selection.unused_columns == []
    return sorted(selection.samples, key=lambda sample: sample.id)


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def predict(*keys):
    """The baseline's predictions by id, each with its counts, and the task."""
    from baseline_only import open_source, run_baseline

    source = open_source(*keys)
    return run_baseline(source)[0], source.task


def run_here(*keys):
    """A whole sweep in this process, which saves a worker's start."""
    from evalkit.sweep.in_process import InProcess
    from evalkit.sweep.runner import Sweep

    sweep, progress = Sweep(schedule_jobs(plan(*keys), Path("out")), ""), Progress(quiet=True)
    sweep.run(InProcess(None, progress), progress)
    return sweep.rows()


def results(out):
    return [ResultFolder(path.parent) for path in sorted(Path(out).rglob("job.json"))]


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class SameProcess(Worker):
    """Stands in for a worker."""

    def __init__(self, service, scratch, report, triton_device="", environment=None):
        from evalkit.measure.interpreter import Launches

        Launches.count = Launches.finished = 0  # as in a new process
        self._start = lambda: load_target(service)(report, scratch)
        self._service = None

    def _call(self, log, timeout, method, arguments):
        self._service = self._service or self._start()
        log.touch()
        try:
            answer = call_method(self._service, method, json.loads(encode(arguments)))
        except Exception as error:
            raise as_job_error(error) from error
        return json.loads(encode(answer))

    def stop(self):
        self._service = None
