"""Makes one side's runtime: it applies the swaps to the weights, or starts another engine."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from evalkit.data.sample import Sample, sample_hashes_of
from evalkit.files import digest
from evalkit.guards.probes import Guarded
from evalkit.job import UNCHANGED, Job, Step, Variant
from evalkit.masking import scrub
from evalkit.measure.loading import Source, load_and_report, quantizer_of
from evalkit.measure.runner import Runner
from evalkit.measure.unpacking import Unpacking, find_unpacking
from evalkit.runtimes.runtime import Host, Runtime
from evalkit.runtimes.swapping import (
    apply_variant,
    call_with_options,
    copy_sharing_weights,
    sign_weights,
    weight_bytes,
)
from evalkit.store.entries import CoverageEntry
from evalkit.store.identity import baseline_id
from evalkit.swaps.experts import EXPERTS, stacked_layers
from evalkit.swaps.linears import marking_called
from evalkit.swaps.loops import LoopGuard, find_generating, find_guard
from evalkit.swaps.swap import Context, Coverage, Kernel
from evalkit.trials.sites import mark_sites
from evalkit.usercode.targets import load_target
from evalkit.usercode.tracing import watching_paths
from evalkit.worker.protocol import Report

Inspect = Callable[[nn.Module], None]


class Builder:
    """Builds a side, and keeps what it learns, which outlives the model when sides take turns."""

    def __init__(self, job: Job, variant: Variant, source: Source, report: Report) -> None:
        self._job, self._variant, self._source, self._report = job, variant, source, report
        self.coverages: list[Coverage] = []
        self.guards: list[Guarded] = []
        # Every later build replays these, so that all blocks run the same kernels.
        self.choices: dict[str, str] = {}
        # These describe the plain weights.
        self.signature: list[str] = []
        self.unpacking, self.plain_bytes, self._parameters = Unpacking(), 0, 0
        self.is_quantized = False
        # It is None where that is not known.
        self.parameter_count: int | None = None
        self.obstacles: list[str] = []

    def start_runtime(self, step: Step, shared: nn.Module | None) -> Runtime:
        """Start an engine other than torch, which may convert the `shared` weights."""
        job, setting = replace(self._source.job, baseline=UNCHANGED), self._source.task.setting
        stem = str(Path(job.cache_dir, "converted", baseline_id(job)))
        load = self.load if shared is None else functools.partial(copy_sharing_weights, shared)
        threads = torch.get_num_threads()
        shares = not self._job.needs_weights
        host = Host(setting.device, threads, load, stem, setting.folder, setting.load, shares)
        runtime = call_with_options(load_target(step.swap), host, step.options)
        self.parameter_count, self.obstacles = runtime.parameter_count, [*runtime.obstacles]
        return runtime

    def load(self) -> nn.Module:
        return load_and_report(self._source, self._report)

    def note_plain_model(self, model: nn.Module) -> None:
        """Record the model's quantization, signature and size before any swap."""
        self.unpacking = find_unpacking(model, self._source.task.setting.folder)
        self.signature = self.signature or sign_weights(model)
        self.is_quantized = bool(quantizer_of(model.config))
        self._parameters = sum(weight.numel() for weight in model.parameters())
        # A quantized checkpoint may pack several weights into one value.
        self.parameter_count = None if self.is_quantized else self._parameters
        self.plain_bytes = weight_bytes(model)

    def swap(self, plain: Runner, is_shared: bool) -> Runner:
        """Return a runner like the plain one, with the swaps and the loop guard in its model."""
        model, steps, task = plain.runtime.module, self._variant.steps, self._source.task
        # A user's task does not say whether it generates.
        may_loop = task.decodes or bool(self._job.task.user_code_hash)
        watches_loops = may_loop and (self._job.guards_loops or self._job.loops_can_cost_more)
        if is_shared and (steps or watches_loops):
            model = copy_sharing_weights(model)
        elif steps:
            with marking_called(model):
                plain.warm_up(task.prepare(self._source.samples[:1]))
        if steps:
            mark_sites(model)  # the shape probe follows each block through the swaps
        if stacked_layers(model):
            self.choices[EXPERTS] = "reached"
        context = self.calibrating(plain, self._source.reserved)
        with watching_paths():
            model, self.coverages = apply_variant(model, self._variant, context)
        guard, generating = find_guard(model), find_generating(model)
        if guard is None and generating is not None and watches_loops:
            guard = LoopGuard(generating)
            guard.stops = self._job.guards_loops
        return replace(plain.on_model(model), guard=guard)

    def calibrating(self, like: Runner, samples: list[Sample]) -> Context:
        """Return the context for its swaps, in which they calibrate on these samples."""
        job = replace(self._source.job, baseline=UNCHANGED)
        key = digest(baseline_id(job), [sample.digest for sample in samples])
        return Context(
            self._job.backend,
            functools.partial(_run_calibration, like, samples),
            self.choices,
            self._guard_kernel,
            Path(job.cache_dir, "calibrated", key),
            sample_hashes_of(samples),
            lambda stage: self._report(stage=stage, patient=True),
        )

    def release(self) -> None:
        """Let go of everything that holds the model."""
        self.guards = []
        for coverage in self.coverages:
            coverage.model, coverage.kept_bytes = None, int  # int() is 0

    def describe_coverage(self) -> list[CoverageEntry]:
        return [
            {
                "modules": list(coverage.counters),
                "weight_share": coverage.weights and coverage.weights / self._parameters,
                "notes": [*map(scrub, coverage.notes)],
            }
            for coverage in self.coverages
        ]

    def _guard_kernel(self, kernel: Kernel, in_place: bool = False) -> Kernel:
        """Wrap the kernel in the probes that catch cheats, and keep the wrapper in `guards`."""
        self.guards.append(Guarded(kernel, in_place))
        return self.guards[-1]


def _run_calibration(like: Runner, samples: list[Sample], model: nn.Module) -> None:
    """Run the model on the samples one by one, since padding would count as data."""
    for sample in samples:
        like.on_model(model).probe(like.task.ask, like.task.prepare([sample]))
