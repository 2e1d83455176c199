"""Loads the built-in YAML files and the user's, which win, and composes them with Hydra."""

import contextlib
import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from evalkit.config.yaml_files import explain_yaml, restore_text_values
from evalkit.errors import UsageError, suggest
from evalkit.traits import BUILT_IN

_PRIMARY = "_evalkit_primary"


class ConfigLoader:
    def __init__(self, user_folder: str | None = None) -> None:
        self.user_folder = Path(user_folder).expanduser().resolve() if user_folder else None
        if self.user_folder and not self.user_folder.is_dir():
            raise UsageError(f"--config-dir {user_folder} is not a folder")
        self._folders = [folder for folder in (self.user_folder, BUILT_IN) if folder]
        self._composed: dict[str, dict[str, Any]] = {}

    def user_config(self, name: str | None) -> dict[str, Any]:
        """Return the config of that name: for None the user's config.yaml, and for "" nothing."""
        has_config = self.user_folder and (self.user_folder / "config.yaml").is_file()
        return self.config(name or "config") if name or (has_config and name is None) else {}

    @property
    def search_path(self) -> str:
        folders = json.dumps([f"file://{f}" for f in self._folders], ensure_ascii=False)
        return f"hydra.searchpath={folders}"

    def files(self, group: str) -> dict[str, Path]:
        """Return the YAML files of a group, such as `variant`, by name."""
        paths = {p.stem: p for f in reversed(self._folders) for p in (f / group).glob("*.yaml")}
        return {name: paths[name] for name in sorted(paths) if not name.startswith(".")}

    def is_users(self, group: str, name: str) -> bool:
        return not self.files(group).get(name, Path()).is_relative_to(BUILT_IN)

    def option(self, group: str, name: str) -> dict[str, Any]:
        """Return the composed values of one file of a group, such as the task `asr`."""
        files = self.files(group)
        if name not in files:
            raise UsageError(f"{group}={name} is unknown: {suggest(name, files)}")
        if not self.is_users(group, name):
            values = built_in(f"{group}/{name}")
            if "defaults" not in values:
                return values  # there is nothing to compose, and Hydra takes a tenth of a second
        values = self._compose({group: name}, files[name]).get(group) or {}
        return restore_text_values(values, files[name], group)

    def architectures(self) -> dict[str, list[str]]:
        """Return each basic task's model classes, in the order in which to guess a model's task."""
        plain = ("asr", "classify", "qa", "image", "tagging", "perplexity", "generate")
        return {name: self.option("task", name)["architectures"] for name in plain}

    def config(self, name: str) -> dict[str, Any]:
        """Return a whole composed config, with Hydra's settings under `hydra`."""
        files = self.files("")
        name = name.removesuffix(".yaml")
        if name not in files:
            raise UsageError(f"--config-name {name} was not found: {suggest(name, files)}")
        return restore_text_values(self._compose(name, files[name]), files[name])

    def _compose(self, default: str | dict[str, str], file: Path) -> dict[str, Any]:
        if (key := str(default)) not in self._composed:
            # Only our own primary config lets a search path put the user's folder first.
            ConfigStore.instance().store(_PRIMARY, {"defaults": [default, "_self_"]})
            try:
                with isolated_hydra():
                    config = compose(_PRIMARY, [self.search_path], True)
            except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
                raise UsageError(f"{file} cannot be used: {explain_yaml(error)}") from None
            self._composed[key] = OmegaConf.to_container(config)  # type: ignore[assignment]
        return copy.deepcopy(self._composed[key])


def built_in(path: str) -> dict[str, Any]:
    return yaml.safe_load((BUILT_IN / f"{path}.yaml").read_bytes())


def describe(file: Path) -> str:
    """Return the comment on a file's first line."""
    first = file.read_text(encoding="utf-8-sig", errors="replace").partition("\n")[0]
    return first.lstrip("# ").strip() if first.startswith("#") else ""


@contextlib.contextmanager
def isolated_hydra() -> Iterator[None]:
    """Use a fresh Hydra meanwhile: the caller of `evalkit.run` may be a Hydra application."""
    callers_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize(version_base="1.3", config_path=None, job_name="evalkit"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers_hydra
