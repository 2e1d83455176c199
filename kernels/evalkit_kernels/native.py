"""Builds the C files in `c/` for this very CPU, and loads them. Each takes about a second."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

SOURCES = Path(__file__).with_name("c")
_FLAGS = "-O3 -march=native -ffp-contract=fast -fno-math-errno -fno-trapping-math -fopenmp"
# Each function's arguments, as pointers, sizes and floats.
_SIGNATURES = {
    "int8": {"quantize": "pnnfpp", "finish": "pnnpppp", "linear": "pnnfppnp"},
    "floats": {
        "linear": "pnnppnpn",
        "rescore": "pnnppnpf",
        "rmsnorm": "pnnpfp",
        "gelu_tanh": "pnp",
        "rotate": "pnnnppnp",
    },
    "attention": {"attention": "pfp"},
}
_TYPES = {"p": ctypes.c_void_p, "n": ctypes.c_long, "f": ctypes.c_float}
loaded: set[str] = set()


def library(name: str) -> Any:
    """Return a C library, or None if it cannot be built.

    Ask for it before each call, so that it has torch's number of threads.
    """
    if dll := _load(name):
        # clang links another OpenMP runtime than torch's, which would take every core.
        dll.omp_set_num_threads(torch.get_num_threads())
    return dll


@functools.cache
def _load(name: str) -> Any:
    """Load the build that an exported model brings for this kind of CPU, or else make one."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            shipped = SOURCES / _file_name(name)
            dll = ctypes.CDLL(str(shipped if shipped.exists() else build(name, Path(folder))))
    except (OSError, subprocess.SubprocessError):
        return None
    for function, letters in _SIGNATURES[name].items():
        if hasattr(dll, function):
            getattr(dll, function).argtypes = [_TYPES[letter] for letter in letters]
    if hasattr(dll, "kmp_set_defaults") and not hasattr(ctypes.CDLL(None), "kmp_set_defaults"):
        # It is not torch's runtime, and its idle threads would spin on torch's cores for 200 ms.
        dll.kmp_set_defaults(b"KMP_BLOCKTIME=0")
    loaded.add(name)
    return dll


def build(name: str, folder: Path) -> Path:
    built = folder / _file_name(name)
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS.split(), "-shared", "-fPIC"]
    command += [str(SOURCES / f"{name}.c"), "-o", str(built), "-lm"]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    return built


def _file_name(name: str) -> str:
    """Name a build by the CPU's instructions, as one for other instructions would crash."""
    lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    flags = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{name}-{hashlib.sha256(flags.encode()).hexdigest()[:12]}.so"
