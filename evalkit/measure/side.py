"""One side of a job: a runtime, its weights and its swaps. It can be built and dropped again."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from evalkit.guards.probes import Guarded
from evalkit.job import UNCHANGED, Job, Variant, refuse_edited
from evalkit.masking import scrub
from evalkit.measure.causality import CacheCheck, refuse_leaks
from evalkit.measure.clock import Clock
from evalkit.measure.events import Report
from evalkit.measure.inputs import PreparedBatches
from evalkit.measure.loading import Source, load_and_report
from evalkit.measure.memory import Footprint, GraphPools, giving_memory_back, return_freed_memory
from evalkit.measure.plan import Batch
from evalkit.measure.runner import Outcome, Runner
from evalkit.measure.sites import mark_sites
from evalkit.measure.unpacking import Unpacking, find_unpacking
from evalkit.runtimes.runtime import Host, Runtime
from evalkit.runtimes.swapping import (
    apply_variant,
    call_with_options,
    copy_sharing_weights,
    sign_weights,
)
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.store.entries import CoverageEntry
from evalkit.store.identity import baseline_id
from evalkit.store.model_files import weight_files
from evalkit.swaps.linears import marking_called
from evalkit.swaps.loops import LoopGuard, find_generating, find_guard
from evalkit.swaps.shapes import Limits, watch_shapes, widen
from evalkit.swaps.swap import WHOLE_MODEL, Context, Coverage, Kernel, Tally
from evalkit.tasks.causal import CausalTask
from evalkit.tasks.generate import Generate
from evalkit.tasks.task import Inputs
from evalkit.usercode.targets import load_target, use_imports_of
from evalkit.usercode.tracing import watching_paths

_MORE_WARM_UPS, _SHORT_CALL_SECONDS = 6, 0.3
_TIMED_STEPS = 8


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
        """With `probe`, a causal model is checked on that batch before it is trusted."""
        self.variant, self.source, self.task = variant, source, source.task
        self.signature: list[str] = []
        self.coverages: list[Coverage] = []
        self.guards: list[Guarded] = []
        self.first_call_seconds: float | None = None
        self._backend, self._inputs, self._report = job.backend, inputs, report
        self._clock = Clock(self.task.setting.device, job.timing.cache == "cold")
        self._samples = {sample.id: sample for sample in source.samples}
        self._user_code = [*job.judges, *variant.user_code]
        self._probe = probe if isinstance(self.task, CausalTask) else None
        self._cache_check: CacheCheck | None = None
        self.through_cache = bool(self._probe and self.task.workload)
        self._short_prompt = False
        # A user's task does not say whether it generates.
        may_loop = self.task.decodes or bool(job.task.user_code_hash)
        self._stops_loops = may_loop and job.guards_loops
        self._watches_loops = self._stops_loops or (may_loop and job.loops_can_cost_more)
        self._runner: Runner | None = None
        self._warm = False
        self.unpacking = Unpacking()
        self._trial_seconds = 0.0
        self._weights = self._held_bytes = 0
        self._weight_bytes: int | None = None
        self._working_bytes: int | None = None
        self._graphs = GraphPools(self.task.setting.device)
        # They outlive a build, so that every block runs the same kernels.
        self.choices: dict[str, str] = {}
        # If it is set, `run` notes here which shapes the model has met.
        self.tested_shapes: Limits | None = None
        self._indexes: list[torch.Tensor] = []
        # Each gives an index that this side must search. None stands for its own.
        self.searched: tuple[Callable[[], torch.Tensor] | None, ...] = (None,)

    @property
    def is_built(self) -> bool:
        return self._runner is not None

    def build(self, shared: nn.Module | None, inspect: Callable[[nn.Module], None]) -> None:
        """Builds it on `shared` weights, or loads its own. `inspect` gets the plain model."""
        hidden = self.variant.has_user_code and not self._held_bytes
        footprint = Footprint(self.task.setting.device, shared) if hidden else None
        freeing = giving_memory_back() if shared is None else contextlib.nullcontext()
        with freeing, self._graphs.claiming():
            self._build(shared, inspect)
        if self.variant.has_user_code or (self._backend == "triton" and self.variant.steps):
            # One sample shows whether the kernel is interpreted, and lets the guards probe it.
            prepared = self.prepared(Batch(-1, self.source.samples[:1]))
            with watching_paths(), self._graphs.claiming():
                self._trial_seconds = self.runner.warm_up(prepared)
        if footprint:
            self._held_bytes = footprint.measure()
        if self._probe and self.runner.runtime.has_logits:
            with self._graphs.claiming():
                self._check_causality(self.prepared(self._probe))
            self._probe = None

    def install(self, shared: nn.Module) -> None:
        """Builds it without a first call, for a caller that makes that call itself."""
        self._build(shared, lambda _: None)

    def drop(self) -> None:
        self._weight_bytes = self.weight_bytes if self._runner else self._weight_bytes
        self._runner, self._warm, self.guards = None, False, []
        for coverage in self.coverages:
            coverage.model, coverage.kept_bytes = None, int
        return_freed_memory()

    @property
    def runner(self) -> Runner:
        assert self._runner is not None
        return self._runner

    def run(self, batch: Batch, timed: bool) -> Outcome:
        samples = [self._samples[sample.id] for sample in batch.samples]
        for coverage in self.coverages[: len(self.variant.covered) - len(self.variant.steps)]:
            next(iter(coverage.tallies.values())).count()  # a checkpoint's, or a runtime's
        with self._graphs.claiming(), contextlib.ExitStack() as hooks:
            module = self.runner.runtime.module
            if self.tested_shapes is not None and module is not None:
                note = functools.partial(widen, self.tested_shapes)
                hooks.enter_context(watch_shapes(module, note))
            return self.runner.run(samples, self.prepared(batch), timed)

    def index(self) -> torch.Tensor:
        if not (self._indexes or self.is_built):  # the two sides take turns in memory
            self.build(None, lambda _: None)
            self.runner.index()
            self.drop()
        return self._indexes[0] if self._indexes else self.runner.index()

    def warm_up(self, batches: list[Batch]) -> None:
        """On the fullest, so that the allocator has grown before any timing."""
        if not self._warm:
            self._report(stage="warming up")
            seconds = self._warm_up(fullest(batches))
            self.first_call_seconds = self.first_call_seconds or seconds + self._trial_seconds
            # Short calls feel a one-off cost, such as int8 choosing its back end by shape.
            for batch in batches[: _MORE_WARM_UPS * (seconds < _SHORT_CALL_SECONDS)]:
                self._warm_up(batch)
            self._warm = True

    def rehearse(self, batch: Batch, tokens: int | None = None) -> float:
        """Lets it compile, tune and plan for a batch's shapes. `tokens` is its longest output.

        On a GPU each step of decoding is a new shape, for which cuDNN may build a plan.
        """
        if not self.on_gpu:
            return self._warm_up(batch)
        prepared = self.prepared(batch)
        with self._graphs.claiming():
            if not (self.variant.has_user_code or self.variant.is_remote):
                return self.runner.call(prepared).seconds
            # It might remember the answer, so it gets other values.
            return self.runner.warm_up(prepared, tokens)

    def estimate_seconds(self, batch: Batch) -> float:
        """Of scoring it. What takes a step for each token is worked out from a few steps."""
        task, runner, prepared = self.task, self.runner, self.prepared(batch)
        if self.on_gpu:  # its first call is mostly set-up
            runner.warm_up(prepared)
        if isinstance(task, Generate):
            one = self.prepared(Batch(-1, batch.samples[:1]))
            first, more = (runner.warm_up(one, tokens) for tokens in (1, 1 + _TIMED_STEPS))
            steps = task.describe()["decoding"]["max_new_tokens"]
            return first * len(batch.samples) + max(0.0, more - first) * steps / _TIMED_STEPS
        if task.workload:
            width = prepared["input_ids"].shape[1]
            steps = task.workload.request(prepared["input_ids"]).steps
            return (
                runner.call(prepared).seconds * (width - task.workload.prompt_length(width)) / steps
            )
        return runner.call(prepared).seconds

    def take_calls(self) -> list[list[int]]:
        return [coverage.take_calls() for coverage in self.coverages]

    def peak_bytes(self, batches: list[Batch]) -> int | None:
        """What it would need alone, on the fullest of these. Only torch's memory can be seen."""
        if self.variant.runtime:
            return None
        if self._working_bytes is None:
            self._report(stage="measuring memory")
            prepared = self.prepared(fullest(batches))
            with self._graphs.claiming():
                for _ in range(self.rehearsals * self.on_gpu):  # tuning needs memory of its own
                    self.runner.call(prepared)
                self._working_bytes = self.runner.working_bytes(prepared)
            self._working_bytes += sum(coverage.kept_bytes() for coverage in self.coverages)
            self._working_bytes += self._graphs.measure()
        return max(self.weight_bytes or 0, self._held_bytes) + self._working_bytes

    @property
    def rehearsals(self) -> int:
        """How many calls it takes before a shape costs nothing extra."""
        if self.on_gpu and self.variant.marks_its_process:
            return 3  # torch.compile records a graph on call two, and then empties the allocator
        if any(step.traits.marks_process for step in self.variant.steps):
            return 2  # around layers that it cannot trace, it compiles again on call two
        # A cache that grows in the first call voids the graphs that were recorded before it.
        return 2 if self.on_gpu and any(own.skips_hooks for own in self.coverages) else 1

    @property
    def on_gpu(self) -> bool:
        return self.task.setting.device.type == "cuda"

    @property
    def weight_bytes(self) -> int | None:
        if self.unpacking.is_unpacked and self.variant.checkpoint and not self.variant.steps:
            # An engine that runs the format holds them as they are stored.
            return sum(file.stat().st_size for file in weight_files(Path(self.task.setting.folder)))
        return self._runner.runtime.weight_bytes() if self._runner else self._weight_bytes

    def describe_coverage(self) -> list[CoverageEntry]:
        return [
            {
                "modules": list(coverage.tallies),
                "weight_share": coverage.weights and coverage.weights / self._weights,
                "notes": [*map(scrub, coverage.notes)],
            }
            for coverage in self.coverages
        ]

    def _build(self, shared: nn.Module | None, inspect: Callable[[nn.Module], None]) -> None:
        if step := self.variant.runtime:
            job = replace(self.source.job, baseline=UNCHANGED)
            stem = str(Path(job.cache_dir, "converted", baseline_id(job)))
            load = self._load if shared is None else functools.partial(copy_sharing_weights, shared)
            own = self.task.setting
            host = Host(own.device, torch.get_num_threads(), load, stem, own.folder, own.load)
            runtime = call_with_options(load_target(step.swap), host, step.options)
            self._runner = self._runner_on(runtime)
            # A runtime may convert its model on the first request.
            self._trial_seconds = self._runner.warm_up(self.task.prepare(self.source.samples[:1]))
            self.coverages = [Coverage({WHOLE_MODEL: Tally()}, notes=[*runtime.notes])]
        else:
            self._swap(self._load() if shared is None else shared, shared is not None, inspect)
        refuse_edited(step for step in self.variant.parts if step.file_hashes)
        if other := self.variant.checkpoint:
            self.coverages.insert(0, Coverage({other.name: Tally()}, notes=self.unpacking.notes))

    def _load(self) -> nn.Module:
        return load_and_report(self.source, self._report)

    def _swap(
        self, model: nn.Module, is_shared: bool, inspect: Callable[[nn.Module], None]
    ) -> None:
        inspect(model)
        self.unpacking = find_unpacking(model, self.task.setting.folder)
        self.use_own_imports()
        is_exact = self._is_built_in and {s.traits.exact for s in self.variant.steps} == {True}
        plain = self._runner_on(TorchRuntime(model))
        if self._probe and not is_exact:
            assert isinstance(self.task, CausalTask)
            check = functools.partial(CacheCheck.of, self.task, self.variant.has_user_code)
            self._cache_check = plain.probe(check, self.prepared(self._probe))
        self.signature = self.signature or sign_weights(model)
        self._weights = sum(weight.numel() for weight in model.parameters())
        if is_shared and (self.variant.steps or self._watches_loops):
            model = copy_sharing_weights(model)
        elif self.variant.steps:
            with marking_called(model):
                plain.warm_up(self.task.prepare(self.source.samples[:1]))
        if self.variant.steps:
            mark_sites(model)  # the shape probe follows each block through the swaps
        with watching_paths():
            context = Context(self._backend, self.calibrate, self.choices, self._guard_kernel)
            model, self.coverages = apply_variant(model, self.variant, context)
        runner = replace(self._runner_on(TorchRuntime(model)), guard=self._guard(model))
        self._runner = self._as_scored(runner)

    def _guard_kernel(self, kernel: Kernel, in_place: bool = False) -> Kernel:
        self.guards.append(Guarded(kernel, in_place))
        return self.guards[-1]

    def _guard(self, model: nn.Module) -> LoopGuard | None:
        guard, inner = find_guard(model), find_generating(model)
        if guard is None and inner is not None and self._watches_loops:
            guard = LoopGuard(inner)
            guard.stops = self._stops_loops
        return guard

    def _as_scored(self, runner: Runner) -> Runner:
        return replace(runner, through_cache=self.through_cache, short_prompt=self._short_prompt)

    @property
    def _is_built_in(self) -> bool:
        return not (
            self.variant.has_user_code or self.source.job.model.has_code or self.variant.checkpoint
        )

    def _check_causality(self, batch: Inputs) -> None:
        assert isinstance(self.task, CausalTask)
        self._report(stage="checking causality")
        try:
            self.runner.probe(functools.partial(refuse_leaks, self.task), batch)
            if check := self._cache_check:
                harmed = self.runner.probe(
                    lambda own, _: check.harmed_prompt(own, self._is_built_in), {}
                )
                self.runner.probe(lambda own, _: check.refuse_heeding_padding(own), {})
                self.through_cache |= harmed is not None
                self._short_prompt, self._cache_check = harmed == "short", None
                self._runner = self._as_scored(self.runner)
        except BaseException:
            self._runner = None  # a kept side must not count as built, and so as checked
            raise

    def calibrate(self, model: nn.Module) -> None:
        for sample in self.source.reserved:  # one by one, as padding would count as data
            self._runner_on(TorchRuntime(model)).probe(self.task.ask, self.task.prepare([sample]))

    def _runner_on(self, runtime: Runtime) -> Runner:
        return Runner(
            self.task,
            runtime,
            self._clock,
            self._report,
            indexes=self._indexes,
            searched=self.searched,
            is_remote=self.variant.is_remote,
        )

    def _warm_up(self, batch: Batch) -> float:
        with self._graphs.claiming():
            return self.runner.warm_up(self.prepared(batch))

    def use_own_imports(self) -> None:
        use_imports_of(self._user_code)

    def prepared(self, batch: Batch) -> Inputs:
        """Every call of the model starts here."""
        self.use_own_imports()
        return self._inputs.get([self._samples[sample.id] for sample in batch.samples])


def fullest(batches: list[Batch]) -> Batch:
    return max(batches, key=lambda batch: len(batch.samples) * batch.samples[-1].length)
