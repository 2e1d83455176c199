"""Reads which samples a variant's files were calibrated on, as the files themselves say."""

import contextlib
from importlib import util
from pathlib import Path

from safetensors import SafetensorError, safe_open

from evalkit.job import Variant

GGUF_KEY = "evalkit.calibrated_on"
# evalkit writes that key second, and reading all of a file's keys takes seconds.
_GGUF_START = 256


def calibrated_on(variant: Variant) -> set[str]:
    """Return those samples' hashes. A damaged file has none here, and fails when it is loaded."""
    paths = (Path(step.options[option]) for step in variant.parts for option in step.file_hashes)
    return {sample_hash for path in paths for sample_hash in _read_hashes(path).split()}


def _read_hashes(path: Path) -> str:
    with contextlib.suppress(SafetensorError, OSError, ValueError, KeyError, IndexError):
        if path.suffix == ".safetensors":
            with safe_open(path, "np") as file:
                return (file.metadata() or {})["calibrated_on"]
        with path.open("rb") as start:
            has_key = GGUF_KEY.encode() in start.read(_GGUF_START)
        if has_key and util.find_spec("gguf"):
            import gguf

            return gguf.GGUFReader(path).fields[GGUF_KEY].contents()
    return ""
