"""Our CPU kernels in processes of their own: their threads, their cache, and other CPUs' code."""

import os
import subprocess
import sys

import pytest
from support import ROOT

from evalkit_kernels.cpu import library

COUNT_THREADS = """
import os, torch
from evalkit_kernels import floats_cpu
layer = floats_cpu.NativeLinear(torch.ones(1024, 1024), None)
layer(torch.ones(1024))
for threads in (1, 3):
    torch.set_num_threads(threads)
    torch.ones(1 << 20).exp()
    before = len(os.listdir("/proc/self/task"))
    assert layer(torch.ones(4, 1024)).eq(1024).all()
    print(len(os.listdir("/proc/self/task")) - before)
"""


def test_they_start_no_thread_and_need_neither_a_compiler_nor_a_folder_for_their_cache():
    nowhere = {"PATH": "/nowhere", "NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}
    variables = os.environ | nowhere | {"OMP_NUM_THREADS": "5"}
    done = subprocess.run(
        [sys.executable, "-c", COUNT_THREADS], env=variables, capture_output=True, text=True
    )
    assert done.stdout.split() == ["0", "0"], done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "features"), [("haswell", "+avx2,+fma"), ("x86-64", "+sse2")], ids=["avx2", "sse2"]
)
def test_the_code_of_an_older_cpu_passes_the_same_tests(cpu, features, tmp_path):
    if not library("vectors").MULTIPLIES_BYTES:
        pytest.skip("it needs AVX2")
    older = {
        "NUMBA_CPU_NAME": cpu,
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    files = [f"tests/evalkit_kernels/test_{name}_cpu.py" for name in ("floats", "int8")]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *files, "tests/swaps/test_whisper_steps.py"],
        env=os.environ | older,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
