"""One side of a job: a runtime, its weights and its swaps. It can be built and dropped again."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from evalkit.data.sample import Sample
from evalkit.job import Job, Variant, refuse_edited
from evalkit.measure.batches import Batch, fullest
from evalkit.measure.building import Builder, Inspect
from evalkit.measure.causality import CausalityCheck
from evalkit.measure.inputs import PreparedBatches
from evalkit.measure.loading import Source
from evalkit.measure.memory import Footprint, GraphPools, MemoryUse, return_freed_memory
from evalkit.measure.runner import Outcome, Runner
from evalkit.measure.sizes import published_bytes, swapped_bytes
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.store.entries import Rounding
from evalkit.swaps.shapes import Limits, watch_shapes, widen
from evalkit.swaps.swap import WHOLE_MODEL, CallCounter, Context, Coverage
from evalkit.tasks.task import Inputs
from evalkit.trials.clock import Clock
from evalkit.usercode.targets import use_imports_of
from evalkit.usercode.tracing import watching_paths
from evalkit.worker.heap import giving_memory_back
from evalkit.worker.protocol import Report


class Side:
    def __init__(
        self,
        job: Job,
        variant: Variant,
        source: Source,
        inputs: PreparedBatches,
        report: Report,
        probe: Batch | None = None,
    ) -> None:
        """Set up an unbuilt side. With `probe`, a causal model is checked on that batch."""
        self.variant, self.source, self.task = variant, source, source.task
        self._job, self._inputs, self._report = job, inputs, report
        self._samples = {sample.id: sample for sample in source.samples}
        self.builder = Builder(job, variant, source, report)
        self.memory = MemoryUse(GraphPools(self.task.setting.device))
        self.causality = CausalityCheck(self.task, probe, variant, source.job.model.has_code)
        clock = Clock(self.task.setting.device, job.timing.cache == "cold")
        # It has no model. Each build gives a runner like it.
        self._blank = Runner(self.task, TorchRuntime(None), clock, report, variant.is_remote)
        self._runner: Runner | None = None
        self.is_warm, self.trial_seconds = False, 0.0
        self.first_call_seconds: float | None = None
        self._shipped_bytes: int | None = None
        # For a baseline, what half precision alone would cost it.
        self.rounding: Rounding | None = None
        # If it is set, `run` notes here which shapes the model has met.
        self.tested_shapes: Limits | None = None

    @property
    def is_built(self) -> bool:
        return self._runner is not None

    @property
    def runner(self) -> Runner:
        assert self._runner is not None
        return self._runner

    @property
    def coverages(self) -> list[Coverage]:
        return self.builder.coverages

    @property
    def on_gpu(self) -> bool:
        return self.task.setting.device.type == "cuda"

    @property
    def rehearsals(self) -> int:
        """Return how many warm-up calls a new shape needs before its time is steady."""
        if self.on_gpu and self.variant.taints_process:
            return 3  # torch.compile records a graph on call two, and then empties the allocator
        if any(step.traits.taints_process for step in self.variant.steps):
            return 2  # around layers that it cannot trace, it compiles again on call two
        # A cache that grows in the first call voids the graphs that were recorded before it.
        return 2 if self.on_gpu and any(coverage.skips_hooks for coverage in self.coverages) else 1

    @property
    def weight_bytes(self) -> int | None:
        is_unpacked = self.builder.unpacking.is_unpacked
        if is_unpacked and self.variant.checkpoint and not self.variant.steps:
            # An engine that runs the format holds them as they are stored.
            return published_bytes(self.task.setting.folder)
        return self._runner.runtime.weight_bytes() if self._runner else self.memory.weight_bytes

    @property
    def shipped_bytes(self) -> int | None:
        if self.variant.runtime:
            return self.weight_bytes
        setting, plain = self.task.setting, self.builder.plain_bytes
        if self._runner:
            self._shipped_bytes = size = published_bytes(setting.folder) or plain
            if not self.variant.is_exact:
                # A user's code may keep its weights where only the allocator sees them.
                model, held = self._runner.runtime.module, self.memory.held_bytes
                held = max(held, self.weight_bytes or 0)
                self._shipped_bytes = swapped_bytes(model, setting.dtype, held, plain, size)
        return self._shipped_bytes

    def build(self, shared: nn.Module | None, inspect: Inspect | None = None) -> None:
        """Build it on `shared` weights, or on its own. `inspect` gets the plain model."""
        needs_footprint = self.variant.has_user_code and not self.memory.held_bytes
        footprint = Footprint(self.task.setting.device, shared) if needs_footprint else None
        freeing = giving_memory_back() if shared is None else contextlib.nullcontext()
        with freeing, self.memory.graphs.claiming():
            self.install(shared, inspect)
        if self.variant.has_user_code or (self._job.backend == "triton" and self.variant.steps):
            # One sample shows whether the kernel is interpreted, and lets the guards probe it.
            prepared = self.prepared(Batch(-1, self.source.samples[:1]))
            with watching_paths():
                self.trial_seconds = self.warm_up(prepared)
        if footprint:
            self.memory.held_bytes = footprint.measure()
        runtime = self.runner.runtime
        if self.causality.batch and runtime.has_logits and not runtime.always_decodes:
            self._report(stage="checking causality")
            # A kept side that fails must not count as built, and so as checked.
            unchecked, self._runner = self.runner, None
            with self.memory.graphs.claiming():
                self._runner = self.causality.check(unchecked, self.prepared(self.causality.batch))

    def install(self, shared: nn.Module | None, inspect: Inspect | None = None) -> None:
        """Load the model and apply the swaps, leaving `build`'s first call to the caller."""
        builder = self.builder
        if step := self.variant.runtime:
            self._runner = replace(self._blank, runtime=builder.start_runtime(step, shared))
            # A runtime may convert its model on the first request.
            sample = self.source.samples[0]
            sample = self.task.shorten(sample) if self.variant.is_gguf else sample
            self.trial_seconds = self._runner.warm_up(self.task.prepare([sample]))
            notes = [*self._runner.runtime.notes]
            builder.coverages = [Coverage({WHOLE_MODEL: CallCounter()}, notes=notes)]
        else:
            plain = self._blank.on_model(model := builder.load() if shared is None else shared)
            if inspect:
                inspect(model)
            builder.note_plain_model(model)
            self.use_imports()
            self.causality.note_plain_model(plain, self.prepared)
            self._runner = self.causality.with_scoring_mode(builder.swap(plain, shared is not None))
        refuse_edited(step for step in self.variant.parts if step.file_hashes)
        if checkpoint := self.variant.checkpoint:
            notes = builder.unpacking.notes
            builder.coverages.insert(0, Coverage({checkpoint.name: CallCounter()}, notes=notes))

    def drop(self) -> None:
        self.memory.weight_bytes, self._shipped_bytes = self.weight_bytes, self.shipped_bytes
        self._runner, self.is_warm = None, False
        self.builder.release()
        return_freed_memory()

    def run(self, batch: Batch, timed: bool, is_only_scored: bool = False) -> Outcome:
        """Run a batch. With `is_only_scored`, neither its time nor its layers' calls are used."""
        samples = [self._samples.get(sample.id, sample) for sample in batch.samples]
        for coverage in self.coverages[: len(self.variant.covered) - len(self.variant.steps)]:
            next(iter(coverage.counters.values())).count()  # a checkpoint's, or a runtime's
        with self.memory.graphs.claiming(), contextlib.ExitStack() as hooks:
            module = self.runner.runtime.module
            if self.tested_shapes is not None and module is not None:
                note = functools.partial(widen, self.tested_shapes)
                hooks.enter_context(watch_shapes(module, note))
            if is_only_scored and self._may_take_shortcuts:
                return self.runner.run_quickly(samples, self.prepared(batch))
            return self.runner.run(samples, self.prepared(batch), timed)

    @property
    def _may_take_shortcuts(self) -> bool:
        """Tell whether its outputs hold on other shapes than a timed batch's, as evalkit's do.

        A lossy baseline's would no longer match those that it has cached.
        """
        job, variant = self._job, self.variant
        is_foreign = variant.taints_process or any(step.traits.packages for step in variant.steps)
        is_foreign |= self.source.job.model.has_code or self.builder.is_quantized
        return job.baseline.is_exact and job.shapes == "all" and not is_foreign

    def warm_up(self, batch: Inputs, tokens: int | None = None) -> float:
        with self.memory.graphs.claiming():
            return self.runner.warm_up(batch, tokens)

    def calibrating(self, samples: list[Sample]) -> Context:
        return self.builder.calibrating(self._blank, samples)

    def use_indexes(self, indexes: tuple[Callable[[], torch.Tensor] | None, ...]) -> None:
        """Set the retrieval indexes that its queries search. None stands for its own."""
        self._blank = replace(self._blank, searched=indexes)

    def index(self) -> torch.Tensor:
        indexes = self._blank.indexes  # all of its runners share this list
        if not (indexes or self.is_built):  # the two sides take turns in memory
            self.build(None)
            self.runner.index()
            self.drop()
        return indexes[0] if indexes else self.runner.index()

    def take_calls(self) -> list[list[int]]:
        """Return the call counts of each swap's modules, and reset them."""
        return [coverage.take_calls() for coverage in self.coverages]

    def peak_bytes(self, batches: list[Batch]) -> int | None:
        """Return its peak memory alone on the largest batch, or None if torch does not hold it."""
        memory = self.memory
        if self.variant.runtime:
            return None
        if memory.working_bytes is None:
            self._report(stage="measuring memory")
            prepared = self.prepared(fullest(batches))
            with memory.graphs.claiming():
                for _ in range(self.rehearsals if self.on_gpu else 0):  # tuning needs memory too
                    self.runner.call(prepared)
                working = self.runner.working_bytes(prepared)
            kept = sum(coverage.kept_bytes() for coverage in self.coverages)
            memory.working_bytes = working + kept + memory.graphs.measure()
        return max(self.weight_bytes or 0, memory.held_bytes) + memory.working_bytes

    def use_imports(self) -> None:
        """Activate this side's user modules, since the other side's may have the same names."""
        use_imports_of([*self._job.scoring_code, *self.variant.user_code])

    def prepared(self, batch: Batch) -> Inputs:
        """Return the batch's inputs. Every call of the model starts here."""
        self.use_imports()
        if batch.samples[-1].pieces > self._job.batch_size:  # more than `timeout` is meant for
            self._report(patient=True)
        return self._inputs.get([self._samples.get(sample.id, sample) for sample in batch.samples])
