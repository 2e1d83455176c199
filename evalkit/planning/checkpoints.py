"""Finds a model, and checks that it fits the task, without torch."""

import contextlib
import json
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from evalkit.errors import EvalkitError
from evalkit.files import lfs_hash
from evalkit.job import Job, Model
from evalkit.planning.hub_model import HubModel
from evalkit.store.model_files import fingerprint, weight_files


def resolve_model(job: Job, with_weights: bool = True) -> Model:
    """Find or download the job's model, check it, and fill in its folder and fingerprint."""
    model, with_weights = job.model, with_weights and job.needs_weights
    folder = Path(model.name).expanduser()
    hub = None if folder.exists() else HubModel(model.name, model.revision)
    folder = hub.folder if hub else folder
    _check_architecture(job, folder)
    modules = _remote_code_modules(model.name, folder) if model.trust_remote_code else []
    if hub:
        hub.fetch_code(modules)
    if hub and with_weights:
        hub.fetch_weights()
    weights = weight_files(folder)
    if with_weights and not weights:
        raise EvalkitError(
            f"the model {model.name} has no model.safetensors or pytorch_model.bin: "
            "give a folder that save_pretrained wrote"
        )
    for path in weights:
        if with_weights and lfs_hash(path):
            raise EvalkitError(f"{path} is only a Git LFS pointer: run `git lfs pull`")
    model = replace(model, folder=str(folder.resolve()), has_code=bool(modules))
    return replace(model, fingerprint=fingerprint(model, job.cache_dir, with_weights))


def _remote_code_modules(name: str, folder: Path) -> list[str]:
    """Return the modules that the model's configs name. They must lie beside them, to be hashed."""
    named: list[str] = []
    for path in folder.glob("*config.json"):
        with contextlib.suppress(ValueError, AttributeError):
            for entry in json.loads(path.read_bytes()).get("auto_map", {}).values():
                named += map(str, filter(None, entry if isinstance(entry, list) else [entry]))
    for target in named:
        if "--" in target:
            raise EvalkitError(
                f"{name} takes its code from another repository ({target}), which cannot be "
                "hashed with it: copy that code into its folder, and name it in auto_map"
            )
    return [target.partition(".")[0] for target in named]


def guess_task(name: str, architectures: dict[str, list[str]]) -> str:
    folder = Path(name).expanduser()
    if not folder.exists():
        folder = HubModel(name, None).folder
    kinds = _read_architectures(name, folder)
    for task, wanted in architectures.items():
        if _matches_any_glob(kinds, wanted):
            return task
    raise EvalkitError(f"no built-in task is known to fit {name}: name one with --task")


def _check_architecture(job: Job, folder: Path) -> None:
    name, wanted = job.model.name, job.task.architectures
    kinds = _read_architectures(name, folder)
    if kinds and not _matches_any_glob(kinds, wanted):
        raise EvalkitError(
            f"the model {name} is a {kinds[0]}, and task={job.task.name} takes "
            f"{' or '.join(wanted)}: choose another model or task (see `evalkit list`)"
        )


def _read_architectures(name: str, folder: Path) -> list[str]:
    path = folder / "config.json"
    if not path.is_file():
        raise EvalkitError(f"the model {name} has no config.json: give the folder of a checkpoint")
    try:
        config = json.loads(path.read_bytes())
        kinds = [str(kind) for kind in config.get("architectures") or []]
    except (ValueError, AttributeError, TypeError):
        raise EvalkitError(f"{path} is damaged: it is not a JSON object") from None
    if "text_config" in config and not config.get("is_encoder_decoder"):
        # A causal model that can also see or hear, such as Gemma 3.
        kinds += [kind.replace("ForConditionalGeneration", "ForCausalLM") for kind in kinds]
    return kinds


def _matches_any_glob(kinds: list[str], wanted: list[str]) -> bool:
    return any(fnmatchcase(kind, glob) for kind in kinds for glob in wanted)
