"""Picks the device, sets the process up for steady timing, and describes both."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import filelock
import torch

from evalkit.errors import EvalkitError
from evalkit.files import write_text
from evalkit.guards.snapshots import float32_precision
from evalkit.store.identity import PRECISION_VARIABLES, Machine, default_threads, machine
from evalkit.worker.locks import cpu_name, device_lock
from evalkit.worker.protocol import Report
from evalkit_kernels.graphs import warm_libraries

# While another run has the device, a worker says so this often.
WAITING_SECONDS = 1


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise EvalkitError(f"device={name} is not there, or torch lacks CUDA: use device=cpu")
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)  # Triton launches on the current device, not its tensors'
        warm_libraries(device)  # or the side that came first would be charged for them
    return device


def set_threads(threads: int | None) -> None:
    torch.set_num_threads(threads or default_threads())


@contextlib.contextmanager
def hold_device(device: torch.device, report: Report, work: str) -> Iterator[None]:
    """Keep this user's other timed jobs off the device, and tell them that `work` has it."""
    on_gpu = device.type == "cuda"
    name = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else cpu_name()
    lock = device_lock("timing", name)
    note = Path(lock.lock_file).with_suffix(".holder")
    while not lock.is_locked:
        try:
            lock.acquire(timeout=WAITING_SECONDS)
        except filelock.Timeout:
            holder = "another timed run"
            with contextlib.suppress(OSError):
                holder = note.read_text("utf-8") or holder
            stage = "waiting for the device"
            report(stage=stage, waiting_for=holder, seconds_aside=WAITING_SECONDS)
    try:
        with contextlib.suppress(OSError):
            write_text(note, f"{work} (process {os.getpid()}, in {Path.cwd()})")
        yield
    finally:
        lock.release()


def describe_device(device: torch.device) -> Machine:
    facts: Machine = {"device": device.type, "threads": torch.get_num_threads(), **machine()}
    facts["float32_precision"] = _float32_precision(device)
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return facts | {
            "device_name": properties.name,
            "cuda": torch.version.cuda,
            "clocks": _gpu_clocks(f"GPU-{properties.uuid}"),
        }
    return facts | {"device_name": facts["cpu"]}


def _float32_precision(device: torch.device) -> dict[str, str]:
    """Return each switch that lets float32 matmuls round as TF32 or bfloat16 does."""
    backend = "cuda" if device.type == "cuda" else "mkldnn"
    by_op = {op: float32_precision(backend, op) for op in ("matmul", "conv")}
    environment = machine()["environment"]
    return by_op | {name: environment[name] for name in PRECISION_VARIABLES if name in environment}


def _gpu_clocks(uuid: str) -> str | None:
    query = "--query-gpu=clocks.sm,clocks.max.sm,clocks.mem,power.limit,driver_version"
    try:
        command = ["nvidia-smi", f"--id={uuid}", query, "--format=csv,noheader"]
        return subprocess.check_output(command, text=True, timeout=10).strip()
    except (OSError, subprocess.SubprocessError):
        return None
