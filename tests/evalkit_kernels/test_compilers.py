"""The C kernels, as other compilers build them."""

import os
import shutil
import subprocess
import sys

import pytest

from evalkit_kernels import native

COUNT_THREADS = """
import os, torch
from evalkit_kernels import floats_cpu, native
torch.set_num_threads(1)
assert native.library("floats"), "not built"
layer = floats_cpu.NativeLinear(torch.ones(1024, 1024), None)
for threads in (1, 3):
    torch.set_num_threads(threads)
    torch.ones(1 << 20).exp()
    before = len(os.listdir("/proc/self/task"))
    assert layer(torch.ones(4, 1024)).eq(1024).all()
    print(len(os.listdir("/proc/self/task")) - before)
print(native.library("floats").kmp_get_blocktime())
"""


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_built_by_clang_they_use_torchs_number_of_threads_and_do_not_spin():
    variables = os.environ | {"CC": "clang", "OMP_NUM_THREADS": "5"}
    done = subprocess.run(
        [sys.executable, "-c", COUNT_THREADS], env=variables, capture_output=True, text=True
    )
    if "not built" in done.stderr:
        pytest.skip("this clang has no OpenMP")
    assert done.stdout.split() == ["0", "2", "0"], done.stderr


@pytest.mark.parametrize("command", ["env cc -pthread", ""])
def test_cc_may_hold_a_launcher_and_flags_or_be_empty(command, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", command)
    assert native.build("int8", tmp_path).stat().st_size > 0
