"""Loads a checkpoint for a job: first its task and samples, and then its weights."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import util
from pathlib import Path
from typing import Any

import torch
import transformers

from evalkit.data.sample import Sample
from evalkit.data.selection import reserve, select_samples, shuffled
from evalkit.data.split import split_samples
from evalkit.errors import EvalkitError, summarize
from evalkit.job import Job, Model
from evalkit.masking import reveal
from evalkit.measure.device import choose_device
from evalkit.measure.inputs import copy_to_device
from evalkit.measure.memory import read_into_memory
from evalkit.runtimes.swapping import call_with_options
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.store.model_files import fingerprint
from evalkit.swaps.backend import AMPERE, has_capability, refuse_old_gpu
from evalkit.tasks.task import Setting, Task
from evalkit.usercode.targets import load_target
from evalkit.worker.protocol import Report


@dataclass(frozen=True)
class Source:
    """Holds a checkpoint without its weights, and the samples as its task takes them."""

    job: Job
    task: Task
    samples: list[Sample]
    # For calibration.
    reserved: list[Sample]
    # The other part, where a search has split the data.
    withheld: list[Sample]
    # How many samples are left out, wholly or in part, because an earlier search used them.
    searched: int = 0

    def load_model(self) -> Any:
        with explained_loading(self.job):
            model = _read_weights(self.job, self.task)
        _refuse_changed(self.job)
        if quantizer_of(self.adopt(model).config):
            # Its library may repack or unpack the weights in the first call.
            setting, batch = self.task.setting, self.task.prepare(self.samples[:1])
            with torch.no_grad():
                inputs = copy_to_device(batch, setting.device, setting.dtype)
                self.task.warm_up(TorchRuntime(model), inputs)
        return model.requires_grad_(False)

    def adopt(self, model: Any) -> Any:
        """Freeze a loaded model, and let the task adapt it."""
        with explained_loading(self.job):
            self.task.adapt(model.eval().requires_grad_(False))
        return model


def quantizer_of(config: Any) -> str | None:
    """Return the name of the library that has quantized a checkpoint, if any."""
    if not (settings := getattr(config, "quantization_config", None)):
        return None
    method = (settings if isinstance(settings, dict) else vars(settings)).get("quant_method")
    return str(getattr(method, "value", method))


def read_source(job: Job, given: Any = None, baseline: Source | None = None) -> Source:
    """Load the task and samples, for the caller's `given` model or to compare with `baseline`."""
    selection = select_samples(job.data, job.cache_dir)
    if selection.fingerprint != job.draw.fingerprint:
        raise EvalkitError(f"{job.data.source} changed during the run: run it again")
    with explained_loading(job):
        if given is not None:
            device, dtype = given.device, given.dtype
        else:
            device = baseline.task.setting.device if baseline else choose_device(job.model.device)
            dtype = choose_dtype(job.model, device)
        load = functools.partial(_read_weights, job) if given is None else lambda _: given
        setting = Setting(
            job.model.folder, job.metric, device, dtype, job.model.has_code, load, job
        )
        task = call_with_options(load_target(job.task.source), setting, job.task.options)
        if not isinstance(task, Task):
            raise EvalkitError(f"{job.task.source} must be a subclass of evalkit.Task")
        if baseline:
            task.match(baseline.task)
        reserved = task.arrange(selection.reserved) if selection.reserved else []
        rows = [replace(row, row_hash=row.sample_hash) for row in selection.samples]
        samples = task.arrange(rows)  # last: the task notes what guessing scores
    if given is None:
        _refuse_changed(job)
    if job.data.is_stream:  # only the task knows its windows
        samples, reserved = reserve(shuffled(samples, job.data.seed), job.data.calibration)
        samples = samples[: job.data.limit]
    withheld: list[Sample] = []
    if job.holdout.part != "all":
        parts = split_samples(samples, job.holdout.search_share, job.data.seed)
        samples, withheld = parts.pop(job.holdout.part)[: job.holdout.most], parts.popitem()[1]
    if _count_left_out(samples, task.leave_out(samples, {*job.holdout.refused})):
        raise EvalkitError(
            "the variant was searched on the policy's own data, and not on this machine: "
            "search on other data, or approve with that search's cache_dir"
        )
    if not (fresh := task.leave_out(samples, {*job.holdout.searched})):
        raise EvalkitError(
            "tries or a search have used every one of these samples: give other data"
        )
    return Source(job, task, fresh, reserved, withheld, _count_left_out(samples, fresh))


def _count_left_out(samples: list[Sample], fresh: list[Sample]) -> int:
    """Count the samples that were left out, wholly or in part."""
    untouched = {(sample.id, sample.digest) for sample in fresh}
    return sum((sample.id, sample.digest) not in untouched for sample in samples)


def load_and_report(source: Source, report: Report) -> Any:
    """Load the model, with the parent's timeout lifted meanwhile."""
    report(stage="loading the model", patient=True)
    model = source.load_model()
    report(stage="preparing")
    return model


def read_checkpoint_source(job: Job, baseline: Source) -> Source:
    """Load the source of the job's `model`, and raise unless its samples match the baseline's."""
    try:
        source = read_source(job, baseline=baseline)
        got, expected = ([(s.id, s.digest) for s in side.samples] for side in (source, baseline))
        if got != expected:
            raise EvalkitError(
                "its tokenizer or its context length cuts the data into other samples than the "
                "baseline's: lower window, or use task=last_word, choice or generate"
            )
    except EvalkitError as error:
        raise EvalkitError(f"checkpoint {job.model.name}: {error}") from error
    return source


def _refuse_changed(job: Job) -> None:
    """Raise if the model's files have changed, as results would go under their old hash."""
    if fingerprint(job.model, job.cache_dir, job.needs_weights) != job.model.fingerprint:
        raise EvalkitError(f"a file in {job.model.folder} changed during the run: run it again")


@contextlib.contextmanager
def explained_loading(job: Job, use: str = "") -> Iterator[None]:
    """Turn an error raised while loading the model into an EvalkitError with a remedy."""
    try:
        yield
    except (EvalkitError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if isinstance(error, ValueError) and not job.model.has_code and _has_auto_map(job.model):
            raise EvalkitError(
                f"{job.model.name} needs its own Python code: read it, and then allow it with "
                "trust_remote_code=true"
            ) from error
        use = use or f"task={job.task.name}"
        remedy = "check that its files are whole"
        if job.model.model_args:
            remedy += ", and model_args"
        raise EvalkitError(
            f"{job.model.name} cannot be loaded for {use} ({summarize(error)}): "
            + ("install what it needs" if isinstance(error, ImportError) else remedy)
        ) from error


def _has_auto_map(model: Model) -> bool:
    return any(
        b'"auto_map"' in path.read_bytes() for path in Path(model.folder).glob("*config.json")
    )


def read_config(model: Model) -> Any:
    return transformers.AutoConfig.from_pretrained(model.folder, trust_remote_code=model.has_code)


def choose_dtype(model: Model, device: torch.device) -> torch.dtype:
    if model.dtype == "bfloat16":
        refuse_old_gpu(device, AMPERE, "dtype=bfloat16", "set dtype=float16 or float32")
    if model.dtype != "auto":
        return getattr(torch, model.dtype)
    if device.type == "cpu":
        # Half precision is slow on most CPUs, and any variant would seem fast beside it.
        return torch.float32
    dtype = read_config(model).dtype or torch.float32
    # An older card only emulates bfloat16, which would flatter any variant in the same way.
    return dtype if dtype != torch.bfloat16 or has_capability(device, AMPERE) else torch.float16


def _read_weights(job: Job, task: Task) -> Any:
    spec, device = job.model, task.setting.device
    # Quantized weights often cannot be moved once they are loaded.
    placed = quantizer_of(read_config(spec)) and util.find_spec("accelerate")
    model, report = task.model_class.from_pretrained(
        spec.folder,
        dtype=task.setting.dtype,
        attn_implementation=spec.attention,
        trust_remote_code=spec.has_code,
        output_loading_info=True,
        **({"device_map": device} if placed else {}),
        **reveal(spec.model_args),
    )
    missing = [key for key in report["missing_keys"] if not key.endswith(task.unused_weights)]
    missing += [entry[0] for entry in report["mismatched_keys"]]
    if missing:
        raise EvalkitError(
            f"{spec.name} lacks {len(missing)} weights, such as {min(missing)}, which would be "
            f"random: use a checkpoint that was trained for task={job.task.name}"
        )
    if device.type == "cpu":
        read_into_memory(model)
    return model if placed else model.to(device)
