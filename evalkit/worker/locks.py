"""The locks by which one user's runs on a machine take turns on its devices."""

import os
import tempfile
from pathlib import Path
from typing import Literal

import filelock


def device_lock(purpose: Literal["timing", "job"], device: str) -> filelock.BaseFileLock:
    """A worker holds `timing` while it measures. A launcher holds `job` around that worker."""
    name = f"evalkit-{os.getuid()}-{'job-' * (purpose == 'job')}{device}.lock"
    return filelock.FileLock(Path(tempfile.gettempdir(), name))


def cpu_name() -> str:
    """Processes that are pinned to other cores have another CPU."""
    return f"cpu{min(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else 0}"
