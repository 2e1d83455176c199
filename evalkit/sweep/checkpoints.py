"""Finds a model's files, checks that it fits the task, and hashes it, all without torch."""

import contextlib
import json
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from evalkit.errors import EvalkitError, summarize
from evalkit.files import FileMemo, digest, digest_file
from evalkit.job import Job, Model

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.spm", "*.tiktoken"]
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]
# Copies of the weights in another precision, which transformers does not load.
_SPARE = ["*/*", "*.fp16*", "*.fp32*"]


def resolve_model(job: Job, with_weights: bool = True) -> Model:
    model = job.model
    folder = Path(model.name).expanduser()
    local = folder.exists()
    if not local:
        folder = _download(model, _SMALL_FILES)
    _check_architecture(job, folder)
    has_code = model.trust_remote_code and _names_code(model.name, folder)
    if has_code and not local:
        folder = _download(model, ["*.py"])
    if with_weights:
        for pattern in _WEIGHTS:
            if not local and not _has_all(folder, pattern):
                folder = _download(model, [*_SMALL_FILES, pattern])
            if any(folder.glob(pattern)):
                break
        else:
            raise EvalkitError(
                f"the model {model.name} has no model.safetensors or pytorch_model.bin: "
                "give a folder that save_pretrained wrote"
            )
    hashes = list(hash_checkpoint(folder, has_code, job.cache_dir, with_weights).items())
    place = str(folder.resolve())
    return replace(model, folder=place, fingerprint=digest(hashes), has_code=has_code)


def hash_checkpoint(
    folder: Path, has_code: bool, cache_dir: str, with_weights: bool = True
) -> dict[str, str]:
    """Each file that loading it reads, by its name."""
    weights = [pattern for pattern in _WEIGHTS if with_weights and any(folder.glob(pattern))][:1]
    files = sorted({path for pattern in _SMALL_FILES + weights for path in folder.glob(pattern)})
    files += sorted(folder.rglob("*.py")) if has_code else []
    with FileMemo(cache_dir, f"model {folder.resolve()}") as memo:
        return {str(p.relative_to(folder)): memo.get(p.resolve(), digest_file) for p in files}


def is_weight_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _WEIGHTS)


def _names_code(name: str, folder: Path) -> bool:
    """Do its configs name classes of its own? They must lie beside them, to be hashed."""
    named: list[str] = []
    for path in folder.glob("*config.json"):
        with contextlib.suppress(ValueError, AttributeError):
            named += map(str, json.loads(path.read_bytes()).get("auto_map", {}).values())
    for target in named:
        if "--" in target:
            raise EvalkitError(
                f"{name} takes its code from another repository ({target}), which cannot be "
                "hashed with it: copy that code into its folder, and name it in auto_map"
            )
    return bool(named)


def guess_task(name: str, architectures: dict[str, list[str]]) -> str:
    folder = Path(name).expanduser()
    if not folder.exists():
        folder = _download(Model(name, None, "auto", "auto", None), _SMALL_FILES)
    found = _read_architectures(name, folder)
    for task, wanted in architectures.items():
        if _fits(found, wanted):
            return task
    raise EvalkitError(f"no built-in task is known to fit {name}: name one with --task")


def _has_all(folder: Path, pattern: str) -> bool:
    """Only a single file is known to be whole without asking the Hub."""
    return (folder / pattern.replace("*", "")).is_file()


def _download(model: Model, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars, logging

    logging.set_verbosity_error()
    (disable_progress_bars if patterns is _SMALL_FILES else enable_progress_bars)()
    try:
        options = {"allow_patterns": patterns, "ignore_patterns": _SPARE}
        return Path(snapshot_download(model.name, revision=model.revision, **options))  # type: ignore[call-overload]
    except HFValidationError:
        raise EvalkitError(
            f"the model {model.name} does not exist: give a folder or a Hub id"
        ) from None
    except Exception as error:
        at = f" at revision {model.revision}" if model.revision else ""
        raise EvalkitError(
            f"the model {model.name} is not a folder, and the Hub did not give it{at} "
            f"({summarize(error).partition(':')[0]}): check the name, your login and the network"
        ) from None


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
        return [str(kind) for kind in json.loads(path.read_bytes()).get("architectures") or []]
    except (ValueError, AttributeError, TypeError):
        raise EvalkitError(f"{path} is damaged: it is not a JSON object") from None


def _fits(found: list[str], wanted: list[str]) -> bool:
    return any(fnmatchcase(kind, glob) for kind in found for glob in wanted)
