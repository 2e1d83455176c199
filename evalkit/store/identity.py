"""What makes two results, or two baselines, the same."""

import contextlib
import functools
import os
import platform
from dataclasses import replace
from importlib import metadata, util
from pathlib import Path
from typing import Any, TypedDict

import psutil

from evalkit.files import digest, digest_file
from evalkit.gate.metrics import depth_of
from evalkit.job import UNCHANGED, Job, Variant
from evalkit.tags import CRITERION, LOCAL, MEASUREMENT, RUN, Tag, select_fields
from evalkit.traits import built_in_variants

_LIBRARIES = (
    "torch",
    "transformers",
    "tokenizers",
    "triton",
    "numba",
    "torchao",
    "jiwer",
    "soundfile",
    "soxr",
    "pillow",
    "sacrebleu",
    "lm_eval",
)
PRECISION_VARIABLES = (
    "DNNL_DEFAULT_FPMATH_MODE",
    "NVIDIA_TF32_OVERRIDE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TRITON_F32_DEFAULT",
)
# These keep libraries from some of a CPU's instructions, so that it computes as another kind does.
_INSTRUCTION_LIMITS = (
    "ATEN_CPU_CAPABILITY",
    "DNNL_MAX_CPU_ISA",
    "MKL_ENABLE_INSTRUCTIONS",
    "NUMBA_CPU_FEATURES",
    "NUMBA_CPU_NAME",
    "ONEDNN_MAX_CPU_ISA",
)
# These change which kernels run, and so their results.
_ENVIRONMENT = (
    *PRECISION_VARIABLES,
    *_INSTRUCTION_LIMITS,
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "TRITON_INTERPRET",
)
_CPU_FLAGS = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8", "i8mm")


class Machine(TypedDict, total=False):
    """`machine` gives the first five of these facts, and a worker adds those of its device."""

    cpu: str
    cpu_flags: list[str]
    gpus: list[str | None]
    environment: dict[str, str]
    versions: dict[str, str]
    device: str
    device_name: str
    threads: int
    float32_precision: dict[str, str]
    cuda: str | None
    clocks: str | None


def result_id(job: Job) -> str:
    return f"{measurement_id(job)}-{digest(select_fields(job, lambda tag: CRITERION in tag))[:8]}"


def measurement_id(job: Job) -> str:
    """Return the id that results share, with their measurements, if only their criteria differ."""
    return digest(measured_fields(job), machine(), code_hash())[:10]


def measured_fields(job: Job, without: Tag = LOCAL) -> dict[str, Any]:
    """Return the fields that decide a measurement, with `auto` spelled out where that is known."""
    job = replace(job, threads=job.threads or default_threads(), stop_loops=job.guards_loops)
    selected = select_fields(job, lambda tag: MEASUREMENT in tag and not tag & without)
    if job.data.is_stream and RUN not in without:  # it draws windows, which no fingerprint covers
        selected["data"]["limit"] = job.data.limit
    return selected


def baseline_id(job: Job) -> str:
    """Return a hash of everything but the samples that decides the baseline's predictions."""
    plain = replace(job, model=job.weights_of(job.baseline), stop_loops=job.guards_loops)
    swaps: list[Any] = [job.backend, job.draw.calibration_fingerprint]
    if job.baseline.calibration and job.data.is_stream:  # the task cuts those windows, much later
        swaps += [job.draw.fingerprint, job.data.seed, job.data.calibration]
    return digest(
        measured_fields(replace(plain, variant=UNCHANGED, baseline=UNCHANGED), without=RUN),
        # The rest are fields of the run that reach some baselines. These tasks score their own.
        (job.data.is_harness or job.task.user_code_hash) and job.metric,
        [depth_of(job.metric), job.loops_can_cost_more],
        job.baseline.parts and [variant_content(job.baseline), swaps],
        [job.has_server, job.needs_weights, job.baseline.is_remote and job.run_id],
        code_hash(),
        _kind_of_device(job),
    )


@functools.cache
def code_hash() -> str:
    """Hash every source file of evalkit and its kernels, so that none can be forgotten."""
    kernels = util.find_spec("evalkit_kernels")
    assert kernels is not None and kernels.origin is not None
    folders = Path(__file__).parents[1], Path(kernels.origin).parent
    return digest(
        [
            (file.relative_to(folder).as_posix(), digest_file(file))
            for folder in folders
            for file in sorted(folder.rglob("*"))
            if file.suffix in (".py", ".c", ".h", ".json")
        ]
    )


def _kind_of_device(job: Job) -> list[Any]:
    """Describe the device without saying which of equal GPUs it is, so they share a baseline."""
    facts, device = machine(), job.model.device
    environment, gpus = dict[str, Any](facts["environment"]), sorted(set(facts["gpus"]), key=str)
    if len(gpus) == 1:
        device = device.partition(":")[0]
        environment["CUDA_VISIBLE_DEVICES"] = environment.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if job.threads:
        environment.pop("OMP_NUM_THREADS", None)
    return [device, {**facts, "environment": environment, "gpus": gpus}]


def variant_content(variant: Variant) -> list[Any]:
    """Return what identifies a variant under any label: its swaps, options and file hashes."""
    steps = [(s.swap, s.options, s.user_code_hash, s.file_hashes) for s in variant.parts]
    return [steps, variant.checkpoint and variant.checkpoint.fingerprint]


@functools.cache
def machine() -> Machine:
    cpu = _read_proc_fields(Path("/proc/cpuinfo"))
    flags = (cpu.get("flags") or cpu.get("Features", "")).split()
    versions = {"python": platform.python_version()}
    runtimes = (name for entry in built_in_variants().values() for name in entry.traits.packages)
    for name in ("kernel-evalkit", *_LIBRARIES, *runtimes):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    gpus = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    return {
        "cpu": cpu.get("model name") or platform.processor() or platform.machine(),
        "cpu_flags": [flag for flag in _CPU_FLAGS if flag in flags],
        "gpus": [_read_proc_fields(path).get("Model") for path in gpus],
        "environment": {name: os.environ[name] for name in _ENVIRONMENT if name in os.environ},
        "versions": versions,
    }


def instruction_limits(facts: Machine) -> dict[str, str]:
    """Return the machine's environment variables that cap the CPU's instruction set."""
    variables = facts.get("environment", {})
    return {name: variables[name].upper() for name in _INSTRUCTION_LIMITS if name in variables}


def default_threads() -> int:
    asked, physical = os.environ.get("OMP_NUM_THREADS", ""), psutil.cpu_count(logical=False) or 1
    # A small virtual machine's cores often show as one core's two threads.
    return max(1, int(asked) if asked.isdigit() else min(available_cores(), max(physical, 2)))


def available_cores() -> int:
    """Return how many cores this process may use: its affinity, capped by a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cgroup = Path("/sys/fs/cgroup")
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if quota > 0:
                return max(1, min(cores or 1, quota // period))
    return cores or 1


def _read_proc_fields(path: Path) -> dict[str, str]:
    try:
        lines = [line.partition(":") for line in path.read_text().splitlines()]
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in lines}
