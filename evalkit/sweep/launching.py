"""Hands a sweep's result folders to one of Hydra's launchers. Rows come from the folders alone."""

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import util
from pathlib import Path
from typing import Any

import psutil
from hydra import compose
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from evalkit.config.library import Library, own_hydra
from evalkit.config.yaml_files import explain_yaml
from evalkit.errors import UsageError, describe_extra, suggest, summarize
from evalkit.files import digest
from evalkit.job import Job
from evalkit.store.identity import available_cores, code_hash, measurement_id
from evalkit.store.results import ResultFolder
from evalkit.sweep.device_slots import find_slots
from evalkit.sweep.launched_job import LaunchedJob, release_worker

CHOICE, PREFIX = "hydra/launcher", "hydra.launcher."
_PRIMARY = "_evalkit_launch"
_EXTRAS = {"joblib": "joblib", "submitit_local": "slurm", "submitit_slurm": "slurm", "ray": "ray"}
# Launchers set these to 1 in their workers, which would change every timing.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# Settings that decide which machines a job may land on.
_PLACEMENT = ("partition", "constraint", "gres", "gpus_per_node", "cpus_per_task", "ray")


@dataclass(frozen=True)
class Launcher:
    name: str
    settings: dict[str, Any]
    search_path: str
    # joblib, local, slurm or ray, by its class: the user's own YAML may give it another name.
    kind: str = ""

    def fit(self, jobs: list[Job]) -> list[Job]:
        """A cluster's results are not this machine's. Jobs side by side share the cores."""
        if self.kind not in ("joblib", "local"):
            with self._composed(Path()) as config:
                own = OmegaConf.to_container(config.hydra.launcher)
            assert isinstance(own, dict)
            cluster = digest(self.kind, [own.get(key) for key in _PLACEMENT])[:10]
            return [replace(job, cluster=cluster) for job in jobs]
        on_gpu = next(iter(find_slots(jobs[0], True))).startswith("gpu")
        if on_gpu or "OMP_NUM_THREADS" in os.environ or any(j.timing.enabled for j in jobs):
            return jobs
        asked = self.settings.get("n_jobs", -1)
        measured = len({measurement_id(job) for job in jobs})
        beside = asked if isinstance(asked, int) and asked > 0 else measured
        share = max(1, available_cores() // beside)
        return [replace(job, threads=job.threads or share) for job in jobs]

    def launch(
        self, jobs: dict[Path, Job], out: Path, ended: Callable[[Path, str | None], None]
    ) -> None:
        """Calls `ended` once for each folder: with a reason, if no worker wrote its row."""
        pending = dict(jobs)
        reasons: dict[Path, str] = {}
        for path in pending:  # its return says that the job has ended
            ResultFolder(path).result.unlink(missing_ok=True)
        # When one worker dies, a launcher drops the other jobs too, so all get another start.
        for start in itertools.count():
            if not (batch := {p: job for p, job in pending.items() if p not in reasons}):
                break
            lost = "it gave no row"
            with _watching(pending, ended), self._waiting_for_the_queue(out):
                try:
                    reasons |= self._launch_once(batch, out)
                except Exception as error:
                    lost = summarize(error)
            if start and batch.keys() <= pending.keys():  # it ended no job
                break
        for path in pending:
            with ResultFolder(path).working():  # one that is still running may yet end well
                why = f"its worker was lost or never started ({lost}): the same command resumes it"
                ended(path, None if ResultFolder(path).result.exists() else reasons.get(path, why))

    @contextlib.contextmanager
    def _waiting_for_the_queue(self, out: Path) -> Iterator[None]:
        """submitit's launcher raises at the first lost job, while the others may still run."""
        queue, children = out / ".launcher" / ".submitit", psutil.Process().children
        earlier = {*queue.glob("*/*_submitted.pkl")}, {*children()}
        yield
        if self.kind == "local":
            started = {child: child.as_dict(["cmdline"]) for child in {*children()} - earlier[1]}
            psutil.wait_procs([child for child in started if "submitit" in str(started[child])])
        elif self.kind == "slurm":
            from submitit import SlurmJob

            for path in {*queue.glob("*/*_submitted.pkl")} - earlier[0]:
                SlurmJob(queue / "%j", path.parent.name).wait()

    def _launch_once(self, jobs: dict[Path, Job], out: Path) -> dict[Path, str]:
        from hydra._internal.callbacks import Callbacks

        exclusive = any(job.timing.enabled for job in jobs.values())
        names = [*_THREAD_VARIABLES, *["CUDA_VISIBLE_DEVICES"] * (self.kind == "local")]
        variables = {name: os.environ.get(name) for name in names}  # submitit would hide the GPUs
        folders = [str(path.absolute()) for path in jobs]
        launched = LaunchedJob(
            folders, str(Path.cwd()), variables, code_hash(), exclusive, self.kind == "joblib"
        )
        defaults = self._defaults(list(jobs.values()), exclusive)
        with self._composed(out, defaults) as config, self._tidy():
            context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
            launcher = Plugins.instance().instantiate_launcher(context, launched, config)
            returns = launcher.launch([[f"folder={n}"] for n in range(len(jobs))], 0)
        said = [
            r._return_value if r.status is JobStatus.COMPLETED else summarize(r._return_value)
            for r in returns
        ]
        return {path: reason for path, reason in zip(jobs, said, strict=True) if reason}

    def _defaults(self, jobs: list[Job], exclusive: bool) -> dict[str, Any]:
        threads = max(job.threads or 0 for job in jobs)
        gpus = int(any(job.model.device.startswith("cuda") for job in jobs))
        if self.kind == "joblib":
            slots = min(len(find_slots(job, exclusive)) for job in jobs)
            return {"n_jobs": min(slots, len(jobs)), "batch_size": "1"}
        wanted: dict[str, dict[str, Any]] = {
            "slurm": {"cpus_per_task": threads, "gpus_per_node": gpus},
            "ray": {"ray.remote.num_cpus": threads, "ray.remote.num_gpus": gpus},
        }
        # Its jobs all start at once and wait for a slot, on the clock of their time limit.
        wanted["local"] = {"timeout_min": 7 * 24 * 60}
        given = {key: value for key, value in wanted.get(self.kind, {}).items() if value}
        # Lost jobs get their second start from `launch`, as under any other launcher.
        return given | ({"ray.remote.max_retries": 0} if self.kind == "ray" else {})

    @contextlib.contextmanager
    def _composed(self, out: Path, defaults: dict[str, Any] | None = None) -> Iterator[Any]:
        place = str(out.absolute() / ".launcher").replace("${", r"\${")
        own = {"sweep": {"dir": place}, "output_subdir": None, "job": {"chdir": False}}
        ConfigStore.instance().store(_PRIMARY, {"folder": 0, "hydra": own})
        quiet = ["hydra/hydra_logging=none", "hydra/job_logging=none"]
        with own_hydra():
            try:
                config = compose(
                    _PRIMARY, [self.search_path, f"{CHOICE}={self.name}", *quiet], True
                )
                for key, value in (defaults or {}).items():
                    if OmegaConf.select(config.hydra.launcher, key) in (None, -1, "auto", 60):
                        OmegaConf.update(config.hydra.launcher, key, value, force_add=True)
                for key, value in self.settings.items():
                    known = [name for name in config.hydra.launcher if name != "_target_"]
                    if key.partition(".")[0] not in known:
                        raise UsageError(f"{PREFIX}{key} is not a key: {suggest(key, known)}")
                    with open_dict(config):
                        OmegaConf.update(config.hydra.launcher, key, value, force_add=True)
            except (HydraException, OmegaConfBaseException) as error:
                raise UsageError(f"{CHOICE}={self.name}: {explain_yaml(error)}") from None
            yield config

    @contextlib.contextmanager
    def _tidy(self) -> Iterator[None]:
        """Nothing that the launcher starts on this machine outlives the sweep."""
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        had_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        theirs = HydraConfig.instance().cfg
        try:
            yield
        finally:
            HydraConfig.instance().cfg = theirs
            release_worker()
            if self.kind == "ray" and "ray" in sys.modules and not had_ray:
                sys.modules["ray"].shutdown()
            loky = sys.modules.get("joblib.externals.loky.reusable_executor")
            if self.kind == "joblib" and loky and loky._executor:
                loky._executor.shutdown(kill_workers=True)


def choose_launcher(keys: dict[str, Any], library: Library) -> Launcher | None:
    """None for Hydra's basic one: the jobs then run from this process."""
    for key in keys:
        if key != CHOICE and not key.startswith(PREFIX):
            raise UsageError(f"{key} is not a key: of Hydra's, there are {CHOICE} and {PREFIX}*")
    name = str(keys.get(CHOICE, "basic"))
    settings = {key.removeprefix(PREFIX): value for key, value in keys.items() if key != CHOICE}
    if name == "basic":
        for key in settings:
            raise UsageError(f"{PREFIX}{key} needs a launcher, as in {CHOICE}=joblib")
        return None
    if name in _EXTRAS:
        plugin = f"hydra_plugins.hydra_{name.partition('_')[0]}_launcher"
        if not (util.find_spec("hydra_plugins") and util.find_spec(plugin)):
            raise UsageError(describe_extra(f"{CHOICE}={name}", _EXTRAS[name]))
    elif name not in (own := library.files(CHOICE)):
        raise UsageError(f"{CHOICE}={name} is unknown: {suggest(name, ['basic', *_EXTRAS, *own])}")
    launcher = Launcher(name, settings, library.search_path)
    with launcher._composed(Path()) as config:
        kind = config.hydra.launcher._target_.rpartition(".")[2].removesuffix("Launcher").lower()
    return replace(launcher, kind=kind)


@contextlib.contextmanager
def _watching(
    pending: dict[Path, Job], ended: Callable[[Path, str | None], None]
) -> Iterator[None]:
    """Takes each folder out of `pending` as its row appears."""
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
