"""Reads an embedder's sentence-transformers files, and refuses settings not listed here."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from evalkit.errors import EvalkitError

_ANY = None
# For each file: its settings by glob, with the values that evalkit follows. The first match counts.
_Supported = dict[str, tuple[Any, ...] | None]
_MODEL: _Supported = {
    "model_type": ("SentenceTransformer",),
    "similarity_fn_name": ("cosine", "dot", "euclidean"),
    **dict.fromkeys(("__version__*", "requirements*", "prompts.*"), _ANY),
    **dict.fromkeys(("default_prompt_name", "truncate_dim"), _ANY),
}
_TRANSFORMER: _Supported = {
    "transformer_task": ("feature-extraction",),
    "module_output_name": ("token_embeddings",),
    "modality_config.text.method": ("forward",),
    "modality_config.text.method_output_name": ("last_hidden_state",),
    "modality_config.message.method": ("forward",),
    "modality_config.message.method_output_name": ("last_hidden_state",),
    "modality_config.message.format": ("flat", "structured"),
    "processing_kwargs.text.max_length": _ANY,
    "processing_kwargs.*.max_length": (),
    "processing_kwargs.*.padding": (True, "longest"),
    "processing_kwargs.*.truncation": (True, "longest_first"),
    "processing_kwargs.chat_template.restore_suffix": (True,),
    "processing_kwargs.chat_template.*": _ANY,
    **dict.fromkeys(("max_seq_length", "query_length", "document_length", "do_lower_case"), _ANY),
    # These leave a text's vector as it is when the text is embedded alone.
    **dict.fromkeys(("unpad_inputs", "*.padding_side", "*.trust_remote_code"), _ANY),
}
_POOLING: _Supported = {"*embedding_dimension": _ANY, "pooling_mode*": _ANY, "include_prompt": _ANY}
_NORMALIZE: _Supported = {"module_*put_name": ("sentence_embedding",)}
_ORDER = ["Transformer", "Pooling", "Normalize"]


@dataclass(frozen=True)
class EmbedderFiles:
    """Holds each file's settings, as sentence-transformers names them. An absent file has none."""

    model: dict[str, Any]
    transformer: dict[str, Any]
    pooling: dict[str, Any]
    normalizes: bool


def read_embedder_files(folder: Path) -> EmbedderFiles:
    paths = _read_modules(folder / "modules.json")
    if "Normalize" in paths:
        _read_settings(folder / paths["Normalize"] / "config.json", _NORMALIZE)
    # Early versions named this file for the architecture, as in sentence_roberta_config.json.
    usual = folder / "sentence_bert_config.json"
    actual = usual if usual.is_file() else min(folder.glob("sentence_*_config.json"), default=usual)
    return EmbedderFiles(
        _read_settings(folder / "config_sentence_transformers.json", _MODEL),
        _read_settings(actual, _TRANSFORMER),
        _read_settings(folder / paths.get("Pooling", "1_Pooling") / "config.json", _POOLING),
        "Normalize" in paths,
    )


def _read_modules(path: Path) -> dict[str, str]:
    """Return each module's folder, by its class."""
    paths, expected = {}, iter(_ORDER)
    for module in _read_json(path):
        package, _, name = module["type"].rpartition(".")
        is_foreign = package.partition(".")[0] != "sentence_transformers"
        is_elsewhere = name == "Transformer" and Path(module["path"]) != Path()
        if name not in expected or is_foreign or is_elsewhere:
            raise EvalkitError(
                f"this embedder has a {name} module ({module['type']} in {module['path'] or '.'}), "
                "which evalkit cannot run: it runs the library's Transformer from the model's "
                "folder, then Pooling and Normalize"
            )
        paths[name] = module["path"]
    return paths


def _read_settings(path: Path, supported: _Supported) -> dict[str, Any]:
    settings = _read_json(path)
    for name, value in _flatten(settings):
        allowed = next((supported[glob] for glob in supported if fnmatchcase(name, glob)), ())
        if allowed is not _ANY and value not in allowed:
            raise EvalkitError(
                f"{path} sets {name} to {json.dumps(value)}, which evalkit does not follow: "
                "if your service does without it, remove it from a copy of the model"
            )
    return settings


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the settings that have a value, by their dotted names."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
