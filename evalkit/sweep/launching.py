"""Hands a sweep's result folders to one of Hydra's launchers. Rows come from the folders alone."""

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import HydraContext

from evalkit.errors import summarize
from evalkit.job import Job
from evalkit.planning.launchers import Launcher
from evalkit.store.identity import code_hash
from evalkit.store.results import ResultFolder
from evalkit.sweep.launched_job import LaunchedJob, release_worker
from evalkit.worker.device_slots import list_slots

# Launchers set these to 1 in their workers, which would change every timing.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def launch(
    launcher: Launcher, jobs: dict[Path, Job], out: Path, ended: Callable[[Path, str | None], None]
) -> None:
    """Run the jobs, and call `ended` once for each: with a reason, if no worker wrote its row."""
    pending = dict(jobs)
    reasons: dict[Path, str] = {}
    for path in pending:  # its return says that the job has ended
        ResultFolder(path).result.unlink(missing_ok=True)
    # When one worker dies, a launcher drops the other jobs too, so all get another start.
    for start in itertools.count():
        if not (batch := {p: job for p, job in pending.items() if p not in reasons}):
            break
        lost = "it gave no row"
        with _watching(pending, ended), _waiting_for_the_queue(launcher, out):
            try:
                reasons |= _launch_once(launcher, batch, out)
            except Exception as error:
                lost = summarize(error)
        if start and batch.keys() <= pending.keys():  # it ended no job
            break
    for path in pending:
        with ResultFolder(path).measuring_lock():  # one that is still running may yet end well
            why = f"its worker was lost or never started ({lost}): the same command resumes it"
            ended(path, None if ResultFolder(path).result.exists() else reasons.get(path, why))


@contextlib.contextmanager
def _waiting_for_the_queue(launcher: Launcher, out: Path) -> Iterator[None]:
    """Wait on exit for submitit's jobs, as its launcher raises at the first lost one."""
    queue, children = out / ".launcher" / ".submitit", psutil.Process().children
    earlier = {*queue.glob("*/*_submitted.pkl")}, {*children()}
    yield
    if launcher.kind == "local":
        started = {child: child.as_dict(["cmdline"]) for child in {*children()} - earlier[1]}
        psutil.wait_procs([child for child in started if "submitit" in str(started[child])])
    elif launcher.kind == "slurm":
        from submitit import SlurmJob

        for path in {*queue.glob("*/*_submitted.pkl")} - earlier[0]:
            SlurmJob(queue / "%j", path.parent.name).wait()


def _launch_once(launcher: Launcher, jobs: dict[Path, Job], out: Path) -> dict[Path, str]:
    """Launch the jobs, and return the reason for each that raised or could not begin."""
    from hydra._internal.callbacks import Callbacks

    exclusive = any(job.timing.enabled for job in jobs.values())
    variables = {name: os.environ.get(name) for name in _THREAD_VARIABLES}
    if launcher.kind == "local":  # submitit would hide the GPUs
        variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    folders = [str(path.absolute()) for path in jobs]
    launched = LaunchedJob(
        folders, str(Path.cwd()), variables, code_hash(), exclusive, launcher.kind == "joblib"
    )
    defaults = _default_settings(launcher, list(jobs.values()), exclusive)
    with launcher.composed(out, defaults) as config, _cleaning_up(launcher):
        context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
        plugin = Plugins.instance().instantiate_launcher(context, launched, config)
        returns = plugin.launch([[f"folder={n}"] for n in range(len(jobs))], 0)
    reasons = [
        r._return_value if r.status is JobStatus.COMPLETED else summarize(r._return_value)
        for r in returns
    ]
    return {path: reason for path, reason in zip(jobs, reasons, strict=True) if reason}


def _default_settings(launcher: Launcher, jobs: list[Job], exclusive: bool) -> dict[str, Any]:
    threads = max(job.threads or 0 for job in jobs)
    gpus = int(any(job.model.device.startswith("cuda") for job in jobs))
    if launcher.kind == "joblib":
        slots = min(len(list_slots(job, exclusive)) for job in jobs)
        return {"n_jobs": min(slots, len(jobs)), "batch_size": "1"}
    wanted: dict[str, dict[str, Any]] = {
        "slurm": {"cpus_per_task": threads, "gpus_per_node": gpus},
        "ray": {"ray.remote.num_cpus": threads, "ray.remote.num_gpus": gpus},
    }
    # Its jobs all start at once and wait for a slot, on the clock of their time limit.
    wanted["local"] = {"timeout_min": 7 * 24 * 60}
    given = {key: value for key, value in wanted.get(launcher.kind, {}).items() if value}
    # Lost jobs get their second start from `launch`, as under any other launcher.
    return given | ({"ray.remote.max_retries": 0} if launcher.kind == "ray" else {})


@contextlib.contextmanager
def _cleaning_up(launcher: Launcher) -> Iterator[None]:
    """Stop, on exit, all that the launcher has started on this machine."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    had_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    callers_config = HydraConfig.instance().cfg
    try:
        yield
    finally:
        HydraConfig.instance().cfg = callers_config
        release_worker()
        if launcher.kind == "ray" and "ray" in sys.modules and not had_ray:
            sys.modules["ray"].shutdown()
        loky = sys.modules.get("joblib.externals.loky.reusable_executor")
        if launcher.kind == "joblib" and loky and loky._executor:
            loky._executor.shutdown(kill_workers=True)


@contextlib.contextmanager
def _watching(
    pending: dict[Path, Job], ended: Callable[[Path, str | None], None]
) -> Iterator[None]:
    """Take each folder out of `pending` as its row appears, and call `ended` for it."""
    over = threading.Event()

    def look() -> None:
        for path in [path for path in pending if ResultFolder(path).result.exists()]:
            del pending[path]
            ended(path, None)

    def watch() -> None:
        while not over.wait(2):
            look()

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
        look()
