"""The files that loading a checkpoint reads, and their hashes."""

import json
from fnmatch import fnmatchcase
from pathlib import Path

from evalkit.errors import EvalkitError
from evalkit.files import FileMemo, digest, digest_file
from evalkit.job import Model

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.spm", "*.tiktoken", "*.codes"]
# ProphetNet's vocabulary, and the settings of an embedder's pooling.
_SMALL_FILES += ["*.tokenizer", "[0-9]_*/config.json"]
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]
# transformers loads a PEFT or a language adapter that lies beside the weights.
_ADAPTERS = ["adapter*.safetensors", "adapter*.bin"]


def fingerprint(model: Model, cache_dir: str, with_weights: bool = True) -> str:
    hashes = hash_checkpoint(Path(model.folder), model.has_code, cache_dir, with_weights)
    return digest(list(hashes.items()))


def hash_checkpoint(
    folder: Path, has_code: bool, cache_dir: str, with_weights: bool = True
) -> dict[str, str]:
    """Return the hash of each file that loading the checkpoint reads, by the file's name."""
    patterns = _SMALL_FILES + (_ADAPTERS if with_weights else [])
    files = {path for pattern in patterns for path in folder.glob(pattern)}
    files.update(weight_files(folder) if with_weights else [])
    files.update(folder.rglob("*.py") if has_code else [])
    with FileMemo(cache_dir, f"model {folder.resolve()}") as memo:
        return {
            str(path.relative_to(folder)): memo.get(path.resolve(), digest_file)
            for path in sorted(files)
        }


def weight_files(folder: Path) -> list[Path]:
    """Return the weights in the first format that the folder has. An index may name any shards."""
    for pattern, name in zip(_WEIGHTS, WEIGHT_FILES, strict=True):
        index = folder / f"{name}.index.json"
        shards = [folder / shard for shard in read_shard_names(index)] if index.is_file() else []
        if files := [*folder.glob(pattern), *filter(Path.is_file, shards)]:
            return files
    return []


def is_weight_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _WEIGHTS)


def read_shard_names(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise EvalkitError(f"{index} is damaged: save or download the model again") from None
