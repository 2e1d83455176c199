"""The locks by which one user's runs on a machine take turns on its devices."""

import os
import tempfile
from pathlib import Path
from typing import Literal

import filelock


def device_lock(purpose: Literal["timing", "job"], device: str) -> filelock.BaseFileLock:
    """Return a device's lock: `timing` for a measuring worker, `job` for a launcher around it."""
    prefix = "job-" if purpose == "job" else ""
    name = f"evalkit-{os.getuid()}-{prefix}{device}.lock"
    return filelock.FileLock(Path(tempfile.gettempdir(), name))


def cpu_name() -> str:
    """Return a lock name for this process's cores, which differs if it is pinned elsewhere."""
    return f"cpu{min(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else 0}"
