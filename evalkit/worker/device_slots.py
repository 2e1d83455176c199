"""Shares one machine's devices among the jobs that a launcher starts on it."""

import contextlib
import itertools
import os
import shutil
import subprocess
import time
from collections.abc import Iterator

import filelock

from evalkit.errors import EvalkitError, summarize
from evalkit.files import digest
from evalkit.job import Job
from evalkit.store.identity import available_cores, default_threads
from evalkit.worker.locks import cpu_name, device_lock

# A lock's name, and the variables that send a worker to its device.
Slots = dict[str, dict[str, str]]


def list_slots(job: Job, exclusive: bool) -> Slots:
    """List each GPU or share of the CPU, free or not. An `exclusive` job takes the whole CPU."""
    gpus = [] if job.model.device == "cpu" else _list_gpus()
    asked = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = [*map(str, range(len(gpus)))] if asked is None else asked.split(",")
    visible = [name for name in visible if gpus and name.strip() and not name.startswith("-")]
    if visible and ":" in job.model.device:
        number = int(job.model.device.partition(":")[2]) % len(visible)
        return {f"gpu-{digest(gpus, visible[number])[:12]}": {}}
    if visible:  # a scheduler may call each job's own GPU number 0, but then lists only that one
        return {f"gpu-{digest(gpus, n)[:12]}": {"CUDA_VISIBLE_DEVICES": n} for n in visible}
    # An exclusive job has its device from start to end: loading a model disturbs a clock too.
    count = 1 if exclusive else max(1, available_cores() // (job.threads or default_threads()))
    return {f"{cpu_name()}-{number}": {} for number in range(count)}


@contextlib.contextmanager
def take_slot(slots: Slots) -> Iterator[dict[str, str]]:
    """Wait for a free slot, hold it, and give the variables that send a worker there."""
    for turn, name in enumerate(itertools.cycle(slots), 1):
        try:
            held = device_lock("job", name).acquire(timeout=0)
        except filelock.Timeout:
            if turn % len(slots) == 0:
                time.sleep(0.5)
            continue
        with held:
            yield slots[name]
        return


def _list_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=30).split()
    except (OSError, subprocess.SubprocessError) as error:
        raise EvalkitError(
            f"nvidia-smi failed ({summarize(error)}): mend the driver, or set device=cpu"
        ) from None
