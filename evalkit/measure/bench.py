"""Turns jobs into journals, keeping the baseline loaded from one to the next."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from evalkit.errors import EvalkitError
from evalkit.files import digest
from evalkit.job import UNCHANGED, Job, refuse_edited, refuse_shared_files
from evalkit.measure.blocks import BlockPass
from evalkit.measure.contender import Contender, fullest
from evalkit.measure.device import describe_device, hold_device, set_threads
from evalkit.measure.inputs import Inputs
from evalkit.measure.ledger import Ledger, run_baseline
from evalkit.measure.loading import Source, read_source, read_variant_source
from evalkit.measure.memory import free_bytes, return_freed_memory
from evalkit.measure.paired import PairedPass
from evalkit.measure.plan import Batch, count_blocks, plan_looks
from evalkit.measure.residency import choose_residency, estimate_needs
from evalkit.measure.scorer import Scorer
from evalkit.measure.watch import Watch
from evalkit.store.baselines import BaselineCache
from evalkit.store.identity import baseline_id
from evalkit.store.results import ResultFolder
from evalkit.swaps.variant import weight_bytes
from evalkit.usercode.environment import given_environment
from evalkit.usercode.scopes import IMPORTS
from evalkit.usercode.tracing import Trace


@dataclass
class _Kept:
    """What one job leaves for the next."""

    source: Source
    inputs: Inputs
    model: Any = None
    # By the settings that it was warmed up for.
    baseline: tuple[str, Contender] | None = None


class Bench:
    """`report` takes progress as keywords. `model` is the caller's own, if there is one."""

    def __init__(
        self, report: Callable[..., None], scratch: Path | None, model: Any = None
    ) -> None:
        self._report, self._scratch, self._given = report, scratch, model
        self._kept: _Kept | None = None
        # Only a worker that has run no user's code may write baselines.
        self._clean = scratch is not None
        self._trace: Trace | None = None

    def try_variant(self, path: str) -> None:
        """Finds the mistakes that need no measuring, such as a swap that matches nothing."""
        folder, job, kept = self._open(path)
        variant = self._variant(job, kept, None)
        if not job.variant.checkpoint and self._residency(folder, job, kept, variant) == "both":
            variant.build(self._model(kept), lambda model: None)

    def fill_cache(self, path: str, resident: str, longest_batched: float) -> None:
        """Runs the baseline alone, for a variant whose process may not write it, or for several."""
        job, kept = self._open(path)[1:]
        cache, baseline, done = BaselineCache(job, self._clean), self._baseline(job, kept), 0
        with self._hold(job, kept):
            if resident == "one":
                kept.model = kept.baseline = None
                baseline.drop()
            if not baseline.is_built:
                baseline.build(self._model(kept) if resident == "both" else None, lambda _: None)
            batches = [
                b for look in _plan(job, kept.source, resident, longest_batched) for b in look
            ]
            # Workers side by side split the work: each first passes by what another has claimed.
            while batches := [b for b in batches if cache.get(b.samples) is None]:
                others = []
                for batch in batches:
                    with cache.claim(batch.samples) as ours:
                        if not ours:
                            others.append(batch)
                        elif cache.get(batch.samples) is None:
                            predictions = run_baseline(baseline, batch, False).predictions
                            cache.put(batch.samples, [asdict(p) for p in predictions])
                    done += len(batch.samples) * ours
                    self._report(done=done, total=len(kept.source.samples), stage="baseline")
                batches = others
                time.sleep(0.2 * bool(others))

    def measure(self, path: str, needs_cache: bool = False) -> dict[str, Any] | None:
        """With `needs_cache` and a baseline not cached, returns the arguments of `fill_cache`."""
        if not ResultFolder(Path(path)).read_job()[2].has_user_code:
            return self._measure(path, needs_cache)
        self._clean = False
        if is_first := self._trace is None:
            IMPORTS.forget()  # what a module reads as it is imported must be seen
        self._trace = self._trace or Trace()
        with self._trace.recording():
            return self._measure(path, needs_cache, self._trace if is_first else None)

    def _measure(
        self, path: str, needs_cache: bool, fresh_trace: Trace | None = None
    ) -> dict[str, Any] | None:
        folder, job, kept = self._open(path)
        refuse_edited(job.steps)
        _void_if_elsewhere(folder, kept.source.task.setting.device)
        source, cache = kept.source, BaselineCache(job, self._clean)
        scorer = Scorer(job, source.task, source.samples)
        if fresh_trace:
            refuse_shared_files(job, fresh_trace.dependencies().files)
        with self._hold(job, kept):
            self._report(stage="preparing", total=len(source.samples))
            watch = Watch(job.variant.has_user_code or job.baseline.has_user_code)
            variant = self._variant(job, kept, _probe_batch(job, source))
            resident = self._residency(folder, job, kept, variant)
            longest = min(source.task.longest_batched, variant.task.longest_batched)
            looks = _plan(job, source, resident, longest)
            if resident == "one":
                kept.model = kept.baseline = None
                return_freed_memory()
            watch.sides = [self._baseline(job, kept), variant]
            earlier = folder.journal.read().setup.get("choices", ())
            for side, choices in zip(watch.sides, earlier, strict=False):
                side.choices |= choices  # a resumed run goes on with the same kernels
            if resident == "both":
                self._build_both(kept, watch)
            if needs_cache and any(cache.get(b.samples) is None for look in looks for b in look):
                return {"resident": resident, "longest_batched": longest}
            ledger = Ledger(job, watch, scorer, cache, folder.journal, self._report)
            (PairedPass if resident == "both" else BlockPass)(ledger, looks).run()
        return None

    def _open(self, path: str) -> tuple[ResultFolder, Job, _Kept]:
        folder = ResultFolder(Path(path))
        job = folder.read_job()[2]
        set_threads(job.threads)
        old = self._kept
        same_model = old is not None and _model_id(old.source.job) == _model_id(job)
        if (
            old
            and same_model
            and (old.source.job.metric, old.source.job.data) == (job.metric, job.data)
        ):
            return folder, job, old
        model = old.model if old and same_model else self._given
        self._kept = old = None
        self._report(stage="loading the model", patient=True)
        source = read_source(job, self._given)
        inputs = Inputs(source.task, self._scratch, _model_id(job))
        self._kept = _Kept(source, inputs, None if model is None else source.adopt(model))
        return folder, job, self._kept

    def _model(self, kept: _Kept) -> Any:
        if kept.model is None:
            self._report(stage="loading the model", patient=True)
            kept.model = kept.source.load_model()
            self._report(stage="preparing")  # the timeout counts again
        return kept.model

    def _baseline(self, job: Job, kept: _Kept) -> Contender:
        key = digest(baseline_id(job), job.batch_size, job.timing.cache)
        if kept.baseline is None or kept.baseline[0] != key:
            probe = _probe_batch(job, kept.source)
            side = Contender(job, job.baseline, kept.source, kept.inputs, self._report, probe)
            kept.baseline = key, side
        return kept.baseline[1]

    def _variant(self, job: Job, kept: _Kept, probe: Batch | None) -> Contender:
        source, inputs = read_variant_source(job, kept.source), kept.inputs
        if source is not kept.source:
            inputs = Inputs(source.task, self._scratch, _model_id(source.job))
        return Contender(job, job.variant, source, inputs, self._report, probe)

    def _residency(self, folder: ResultFolder, job: Job, kept: _Kept, variant: Contender) -> str:
        if self._given is not None:
            if job.timing.resident == "one":
                raise EvalkitError("timing.resident=one loads the model again: give it by name")
            return "both"
        if (earlier := folder.journal.read()).samples:  # the two kinds have different batches
            return str(earlier.setup["resident"])
        free = free_bytes(kept.source.task.setting.device)
        free += 0 if kept.model is None else weight_bytes(kept.model)
        needs = estimate_needs(job, kept.source, variant.source)
        return choose_residency(job.timing.resident, needs, free)

    def _build_both(self, kept: _Kept, watch: Watch) -> None:
        baseline, variant = watch.sides
        watch.share(model := self._model(kept))
        try:
            if not baseline.is_built:
                baseline.build(model, watch.meet)
            variant.build(None if variant.variant.checkpoint else model, watch.meet)
        finally:
            watch.check()

    def _hold(self, job: Job, kept: _Kept) -> contextlib.AbstractContextManager[None]:
        if not job.timing.enabled:
            return contextlib.nullcontext()
        device = kept.source.task.setting.device
        return hold_device(device, self._report, f"{job.variant.label} on {job.model.name}")


def _model_id(job: Job) -> str:
    return baseline_id(replace(job, baseline=UNCHANGED))


def _void_if_elsewhere(folder: ResultFolder, device: Any) -> None:
    """A launcher may resume a job on a machine of another kind, or with other variables."""
    earlier, now = folder.journal.read(), describe_device(device)
    if not earlier.setup:
        return
    facts = ("device_name", "cpu_flags", "threads", "versions", "float32_precision")
    is_other = any(earlier.setup["machine"].get(fact) != now[fact] for fact in facts)
    if (earlier.samples and is_other) or earlier.dependencies.changed(given_environment()):
        folder.journal.append({"restart": True})


def _probe_batch(job: Job, source: Source) -> Batch:
    """The fullest of all: a leak may need many rows or tokens to show."""
    looks = _plan(job, source, "both", source.task.longest_batched)
    return fullest([batch for look in looks for batch in look])


def _plan(job: Job, source: Source, resident: str, longest_batched: float) -> list[list[Batch]]:
    blocks = count_blocks(job.timing.pairs) if resident == "one" else None
    return plan_looks(source.samples, job.batch_size, longest_batched, blocks)
