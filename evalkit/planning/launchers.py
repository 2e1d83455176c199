"""Chooses one of Hydra's launchers, and fits the jobs to the machines that it will use."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import util
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from evalkit.config.loader import ConfigLoader, isolated_hydra
from evalkit.config.yaml_files import explain_yaml
from evalkit.errors import UsageError, describe_extra, suggest
from evalkit.files import digest
from evalkit.job import Job
from evalkit.store.identity import available_cores, measurement_id
from evalkit.worker.device_slots import list_slots

CHOICE, PREFIX = "hydra/launcher", "hydra.launcher."
_PRIMARY = "_evalkit_launch"
_EXTRAS = {"joblib": "joblib", "submitit_local": "slurm", "submitit_slurm": "slurm", "ray": "ray"}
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
        """Tag a cluster's jobs, whose results are not this machine's, or split the local cores."""
        if self.kind not in ("joblib", "local"):
            with self.composed(Path()) as config:
                options = OmegaConf.to_container(config.hydra.launcher)
            assert isinstance(options, dict)
            cluster = digest(self.kind, [options.get(key) for key in _PLACEMENT])[:10]
            return [replace(job, cluster=cluster) for job in jobs]
        on_gpu = next(iter(list_slots(jobs[0], True))).startswith("gpu")
        if on_gpu or "OMP_NUM_THREADS" in os.environ or any(j.timing.enabled for j in jobs):
            return jobs
        asked = self.settings.get("n_jobs", -1)
        measured = len({measurement_id(job) for job in jobs})
        parallel = asked if isinstance(asked, int) and asked > 0 else measured
        share = max(1, available_cores() // parallel)
        return [replace(job, threads=job.threads or share) for job in jobs]

    @contextlib.contextmanager
    def composed(self, out: Path, defaults: dict[str, Any] | None = None) -> Iterator[Any]:
        """Yield Hydra's config for this launcher. `defaults` replace Hydra's default values."""
        place = str(out.absolute() / ".launcher").replace("${", r"\${")
        hydra = {"sweep": {"dir": place}, "output_subdir": None, "job": {"chdir": False}}
        ConfigStore.instance().store(_PRIMARY, {"folder": 0, "hydra": hydra})
        quiet = ["hydra/hydra_logging=none", "hydra/job_logging=none"]
        overrides = [self.search_path, f"{CHOICE}={self.name}", *quiet]
        with isolated_hydra():
            try:
                config = compose(_PRIMARY, overrides, return_hydra_config=True)
                for key, value in (defaults or {}).items():
                    if OmegaConf.select(config.hydra.launcher, key) in (None, -1, "auto", 60):
                        OmegaConf.update(config.hydra.launcher, key, value, force_add=True)
                for key, value in self.settings.items():
                    valid = [name for name in config.hydra.launcher if name != "_target_"]
                    if key.partition(".")[0] not in valid:
                        raise UsageError(f"{PREFIX}{key} is not a key: {suggest(key, valid)}")
                    with open_dict(config):
                        OmegaConf.update(config.hydra.launcher, key, value, force_add=True)
            except (HydraException, OmegaConfBaseException) as error:
                raise UsageError(f"{CHOICE}={self.name}: {explain_yaml(error)}") from None
            yield config


def choose_launcher(keys: dict[str, Any], loader: ConfigLoader) -> Launcher | None:
    """Return the launcher, or None for Hydra's basic one, whose jobs run from this process."""
    for key in keys:
        if key != CHOICE and not key.startswith(PREFIX):
            raise UsageError(f"{key} is not a key: of Hydra's, there are {CHOICE} and {PREFIX}*")
    name = str(keys.get(CHOICE, "basic"))
    settings = {key.removeprefix(PREFIX): value for key, value in keys.items() if key != CHOICE}
    if name == "basic":
        if settings:
            key = next(iter(settings))
            raise UsageError(f"{PREFIX}{key} needs a launcher, as in {CHOICE}=joblib")
        return None
    if name in _EXTRAS:
        plugin = f"hydra_plugins.hydra_{name.partition('_')[0]}_launcher"
        if not (util.find_spec("hydra_plugins") and util.find_spec(plugin)):
            raise UsageError(describe_extra(f"{CHOICE}={name}", _EXTRAS[name]))
    elif name not in (files := loader.files(CHOICE)):
        advice = suggest(name, ["basic", *_EXTRAS, *files])
        raise UsageError(f"{CHOICE}={name} is unknown: {advice}")
    launcher = Launcher(name, settings, loader.search_path)
    with launcher.composed(Path()) as config:
        kind = config.hydra.launcher._target_.rpartition(".")[2].removesuffix("Launcher").lower()
    return replace(launcher, kind=kind)
