"""Writes a user's kernel file, and records what it reads."""

from pathlib import Path

from support import write_files

from evalkit.usercode.targets import load_target
from evalkit.usercode.tracing import Trace, watching_paths

START = "import ctypes, glob, importlib, json, os, subprocess, sys\nfrom pathlib import Path\nHERE = os.path.dirname(__file__)\n"


def trace(code, call=""):
    """Imports `k/k.py`, and calls its function once, as a job does."""
    write_files({"k/k.py": f"{START}{code}\ndef f():\n    {call or 'pass'}\n# {Path.cwd()}"})
    with (recorder := Trace()).recording():
        function = load_target(f"{Path('k/k.py').absolute()}:f")
        with watching_paths():
            function()
    return recorder.dependencies()
