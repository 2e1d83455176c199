"""Finds a model's files, checks that it fits the task, and hashes it, all without torch."""

import contextlib
import json
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from evalkit.errors import EvalkitError
from evalkit.files import FileMemo, digest, digest_file, lfs_hash
from evalkit.job import Job, Model
from evalkit.sweep.hub_model import WEIGHT_FILES, HubModel, read_shard_names

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.spm", "*.tiktoken", "*.codes"]
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]
# transformers loads a PEFT or a language adapter that lies beside the weights.
_ADAPTERS = ["adapter*.safetensors", "adapter*.bin"]


def resolve_model(job: Job, with_weights: bool = True) -> Model:
    model = job.model
    folder = Path(model.name).expanduser()
    hub = None if folder.exists() else HubModel(model.name, model.revision)
    folder = hub.folder if hub else folder
    _check_architecture(job, folder)
    modules = _own_modules(model.name, folder) if model.trust_remote_code else []
    if hub:
        hub.fetch_code(modules)
    if hub and with_weights:
        hub.fetch_weights()
    if with_weights and not _weight_files(folder):
        raise EvalkitError(
            f"the model {model.name} has no model.safetensors or pytorch_model.bin: "
            "give a folder that save_pretrained wrote"
        )
    for path in (path for path in _weight_files(folder) if with_weights and lfs_hash(path)):
        raise EvalkitError(f"{path} is only a Git LFS pointer: run `git lfs pull`")
    hashes = list(hash_checkpoint(folder, bool(modules), job.cache_dir, with_weights).items())
    place = str(folder.resolve())
    return replace(model, folder=place, fingerprint=digest(hashes), has_code=bool(modules))


def hash_checkpoint(
    folder: Path, has_code: bool, cache_dir: str, with_weights: bool = True
) -> dict[str, str]:
    """Each file that loading it reads, by its name."""
    patterns = _SMALL_FILES + (_ADAPTERS if with_weights else [])
    files = {path for pattern in patterns for path in folder.glob(pattern)}
    files.update(_weight_files(folder) if with_weights else [])
    files.update(folder.rglob("*.py") if has_code else [])
    with FileMemo(cache_dir, f"model {folder.resolve()}") as memo:
        return {
            str(path.relative_to(folder)): memo.get(path.resolve(), digest_file)
            for path in sorted(files)
        }


def _weight_files(folder: Path) -> list[Path]:
    """Those of the first format that the folder has. An index may give its shards any name."""
    for pattern, name in zip(_WEIGHTS, WEIGHT_FILES, strict=True):
        index = folder / f"{name}.index.json"
        shards = [folder / shard for shard in read_shard_names(index)] if index.is_file() else []
        if files := [*folder.glob(pattern), *filter(Path.is_file, shards)]:
            return files
    return []


def is_weight_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _WEIGHTS)


def _own_modules(name: str, folder: Path) -> list[str]:
    """The modules that its configs name. They must lie beside them, to be hashed."""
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
    found = _read_architectures(name, folder)
    for task, wanted in architectures.items():
        if _fits(found, wanted):
            return task
    raise EvalkitError(f"no built-in task is known to fit {name}: name one with --task")


def _check_architecture(job: Job, folder: Path) -> None:
    name, wanted = job.model.name, job.task.architectures
    found = _read_architectures(name, folder)
    if found and not _fits(found, wanted):
        raise EvalkitError(
            f"the model {name} is a {found[0]}, and task={job.task.name} takes "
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


def _fits(found: list[str], wanted: list[str]) -> bool:
    return any(fnmatchcase(kind, glob) for kind in found for glob in wanted)
