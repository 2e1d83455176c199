"""Hashes what a user's code read while it ran, and tells whether any of it has changed since."""

import glob
import hashlib
import os
import re
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from evalkit.files import digest, digest_file

ABSENT = "absent"
_LARGE_BYTES = 1 << 26
_HASH_ROUNDS = 10_000
# Every result records their versions.
_LIBRARIES = {"torch", "triton", "transformers", "numpy", "scipy", "safetensors", "evalkit"}
# These describe a machine or a shell, or are set for each worker, and so differ everywhere.
AMBIENT = re.compile(
    r"_|HOME|HOSTNAME|LANG|LC_\w+|LOGNAME|(OLD)?PWD|(LD_LIBRARY_|PYTHON)?PATH|SHELL|SHLVL|TERM|"
    r"TE?MP(DIR)?|USER|XDG_\w+|EVALKIT_\w+|CUDA_VISIBLE_DEVICES|OMP_NUM_THREADS|TRITON_INTERPRET|"
    r"HF_HUB_DISABLE_PROGRESS_BARS|TOKENIZERS_PARALLELISM"
)
_LIBRARY_FOLDERS = (f"{sysconfig.get_path('stdlib')}/", f"{Path(__file__).parents[1]}/")


@dataclass(frozen=True)
class Dependencies:
    # A hash for each absolute path. A pattern, such as `tables/*`, stands for the names that match.
    files: dict[str, str] = field(default_factory=dict)
    # A hash of each environment variable's value, and never the value.
    variables: dict[str, str] = field(default_factory=dict)

    def changed(self, environment: Mapping[str, str] = os.environ) -> list[str]:
        files = [path for path, then in self.files.items() if hash_file(Path(path)) != then]
        variables = self.variables.items()
        return files + [f"${n}" for n, then in variables if hash_variable(n, environment) != then]


def hash_variable(name: str, environment: Mapping[str, str]) -> str:
    """Hash a variable, salted and slowly as it may be secret. `NAME*` covers all that start so."""
    given = environment.get(name)
    if name.endswith("*"):
        names = [n for n in environment if n.startswith(name[:-1]) and not AMBIENT.fullmatch(n)]
        given = "\0".join(f"{n}={environment[n]}" for n in sorted(names)) or None
    if given is None:
        return ABSENT
    value, salt = os.fsencode(given), os.fsencode(name)
    return hashlib.pbkdf2_hmac("sha256", value, salt, _HASH_ROUNDS, dklen=16).hex()


def hash_file(path: Path) -> str:
    """Hash a file, or the names that a pattern matches, alike in any checkout or installation."""
    try:
        if glob.has_magic(str(path)) and not path.exists():
            matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (an absolute pattern)
            return digest(sorted(Path(m).name for m in matches if "__pycache__" not in m))
        if path.stat().st_size > _LARGE_BYTES:
            return digest_file(path)
        content = path.read_bytes()
    except OSError:
        return ABSENT
    if b"\0" not in content:  # git may change a text's line endings
        content = content.replace(b"\r\n", b"\n")
    if path.name == "RECORD":  # less what depends on where and how it was installed
        lines, local = content.split(b"\n"), (b"../", b".pyc,", b".dist-info/")
        content = b"\n".join(sorted(line for line in lines if not any(w in line for w in local)))
    return xxhash.xxh3_128_hexdigest(content)


def file_of(module: Any) -> str:
    """Return a module's file or "", from its fields: asking a lazy module may import anything."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else ""


def installed_package(path: Path) -> Path | None:
    places = ("site-packages", "dist-packages")
    return next((inner for inner in (path, *path.parents) if inner.parent.name in places), None)


def is_library(file: str) -> bool:
    """Tell whether the file is part of Python, of evalkit, or of a library that all kernels use."""
    if package := installed_package(Path(file)):
        return package.name in _LIBRARIES
    return file.startswith(_LIBRARY_FOLDERS)
