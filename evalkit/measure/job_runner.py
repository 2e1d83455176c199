"""What the parent may ask of a worker about a job: to check it, or to measure it into a journal."""

import contextlib
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict

from evalkit.errors import EvalkitError
from evalkit.job import Job, Step, refuse_edited, refuse_shared_files
from evalkit.measure.batches import Batch
from evalkit.measure.blocks import BlockPass
from evalkit.measure.device import describe_device, hold_device
from evalkit.measure.forecasting import forecast_run
from evalkit.measure.loading import load_and_report
from evalkit.measure.memory import free_bytes
from evalkit.measure.monitor import Monitor
from evalkit.measure.paired import PairedPass
from evalkit.measure.recorder import Recorder, run_baseline
from evalkit.measure.references import find_references
from evalkit.measure.residency import choose_residency, estimate_needs
from evalkit.measure.rounding import measure_rounding
from evalkit.measure.scorer import Scorer
from evalkit.measure.session import Session
from evalkit.measure.shapes import probe_shapes
from evalkit.measure.side import Side
from evalkit.measure.unswapped import predict_unswapped
from evalkit.runtimes.swapping import check_options, weight_bytes
from evalkit.store.baselines import BaselineCache
from evalkit.store.results import ResultFolder
from evalkit.usercode.environment import given_environment
from evalkit.usercode.scopes import IMPORTS
from evalkit.usercode.targets import load_target
from evalkit.usercode.tracing import Trace
from evalkit.worker.forecast import Forecast
from evalkit.worker.protocol import Report


class FillCacheArguments(TypedDict):
    resident: str
    longest: float


class JobRunner:
    def __init__(self, report: Report, scratch: Path | None, model: Any = None) -> None:
        self._report, self._session = report, Session(report, scratch, model)
        # Only a worker that has run no user's code may write baselines.
        self._may_write_cache = scratch is not None
        self._trace: Trace | None = None

    def try_variant(self, *, path: Path) -> None:
        """Build the variant, to find mistakes such as a swap that matches nothing."""
        folder, job = self._open(path)
        variant = self._session.side(job.variant, checked=False)
        if job.swaps_one_model and self._find_residency(folder, variant) == "both":
            self._session.build(variant)

    def find_wrong_option(self, *, steps: list[Step]) -> str | None:
        """Say what is wrong with these built-in steps' options, which needs no model."""
        for step in steps:
            try:
                check_options(load_target(step.swap), step.options)
            except EvalkitError as error:
                return f"{step.name}: {error}"
        return None

    def forecast(self, *, job: Job, is_thorough: bool) -> Forecast:
        """Load a job's baseline, which finds many mistakes, and try it briefly."""
        device = self._session.open(job).task.setting.device
        with hold_device(device, self._report, job.model.name):
            return forecast_run(self._session, is_thorough)

    def fill_cache(self, *, path: Path, resident: str, longest: float) -> None:
        """Run the baseline alone, for a variant that may not write the cache, or for several."""
        job, session = self._open(path)[1], self._session
        cache, done = BaselineCache(job, self._may_write_cache), 0
        with self._hold_device(job):
            if resident == "one":
                session.unload()
                (baseline := session.baseline()).build(None)
            else:
                session.build(baseline := session.baseline())
            batches = [batch for look in session.plan(resident, longest) for batch in look]
            # Workers side by side split the work: each first passes by what another has claimed.
            while batches := [b for b in batches if cache.get(b.samples) is None]:
                left_to_others = []
                for batch in batches:
                    with cache.claim(batch.samples) as is_claimed:
                        if not is_claimed:
                            left_to_others.append(batch)
                        elif cache.get(batch.samples) is None:
                            predictions = run_baseline(baseline, batch, False).predictions
                            cache.put(batch.samples, [asdict(p) for p in predictions])
                    done += len(batch.samples) if is_claimed else 0
                    self._report(done=done, total=len(session.source.samples), stage="baseline")
                batches = left_to_others
                if left_to_others:
                    time.sleep(0.2)
            if resident == "one":
                session.unload()

    def measure(self, *, path: Path, needs_cache: bool = False) -> FillCacheArguments | None:
        """Measure the job, or return `fill_cache`'s arguments if it `needs_cache` and has none."""
        if not ResultFolder(path).read_job()[2].has_user_code:
            return self._measure(path, needs_cache)
        self._may_write_cache = False
        if is_first := self._trace is None:
            IMPORTS.forget()  # what a module reads as it is imported must be seen
        self._trace = self._trace or Trace()
        with self._trace.recording():
            return self._measure(path, needs_cache, self._trace if is_first else None)

    def _measure(
        self, path: Path, needs_cache: bool, fresh_trace: Trace | None = None
    ) -> FillCacheArguments | None:
        (folder, job), session = self._open(path), self._session
        refuse_edited(job.steps)
        source, cache = session.source, BaselineCache(job, self._may_write_cache)
        _restart_if_environment_changed(folder, source.task.setting.device)
        scorer = Scorer(job, source.task, source.samples)
        if fresh_trace:
            refuse_shared_files(job, fresh_trace.dependencies().files)
        with self._hold_device(job):
            self._report(stage="preparing", total=len(source.samples))
            scorer.references = find_references(job, source, self._report)
            monitor = Monitor(job.variant.has_user_code or job.baseline.has_user_code)
            variant = session.side(job.variant)
            resident = self._find_residency(folder, variant)
            longest = min(source.task.longest_batched, variant.task.longest_batched)
            looks = session.plan(resident, longest)
            if resident == "one":
                session.unload()
            batches = [batch for look in looks for batch in look]
            lacks_cache = needs_cache and any(cache.get(b.samples) is None for b in batches)
            if not lacks_cache:  # first, so that no more than two models are in memory
                scorer.unswapped = predict_unswapped(
                    session, looks, resident == "both", self._may_write_cache, monitor.watch_classes
                )
            monitor.sides = [session.baseline(), variant]
            earlier = folder.journal.read().setup.get("choices", ())
            for side, choices in zip(monitor.sides, earlier, strict=False):
                side.builder.choices |= choices  # a resumed run goes on with the same kernels
            if resident == "both":
                if job.needs_weights:
                    monitor.watch_weights(session.model())
                try:
                    for side in monitor.sides:
                        session.build(side, monitor.watch_classes)
                finally:
                    monitor.check()
                monitor.refuse_same_served_model()
                if job.metric == "kl" and not (baseline := session.baseline()).rounding:
                    baseline.rounding = measure_rounding(baseline)
            if lacks_cache:
                return {"resident": resident, "longest": longest}
            share = folder.read_share().part
            stores = cache, session.extracts(), folder.journal
            recorder = Recorder(job, monitor, scorer, *stores, self._report, share)
            (PairedPass if resident == "both" else BlockPass)(recorder, looks).run()
            if recorder.needs_probe():
                self._probe_shapes(recorder, batches)
        return None

    def _probe_shapes(self, recorder: Recorder, batches: list[Batch]) -> None:
        """Probe other shapes last, so that what a kernel tunes or keeps for them is never timed."""
        session, side, monitor = self._session, recorder.variant, recorder.monitor
        is_alone = not side.is_built

        def load_plain() -> Any:
            monitor.check()
            if not session.job.needs_weights:
                return recorder.baseline.runner
            has_checkpoint = side.source is not session.source and bool(side.variant.parts)
            if is_alone or has_checkpoint:
                side.drop()
                source = side.source if has_checkpoint else session.source
                return load_and_report(source, self._report)
            return session.model()

        self._report(stage="probing shapes")
        if is_alone:
            side.build(None, monitor.watch_classes)
        report = probe_shapes(
            side,
            batches,
            load_plain,
            is_interpreted=monitor.interpreted and not monitor.simulated,
            run_seconds=sum(entry["variant_seconds"] for entry in recorder.stored.batches.values()),
        )
        recorder.commit_shape_report(report)

    def _open(self, path: Path) -> tuple[ResultFolder, Job]:
        folder = ResultFolder(path)
        self._session.open(job := folder.read_job()[2])
        return folder, job

    def _find_residency(self, folder: ResultFolder, variant: Side) -> str:
        """Return "both" if the two sides stay in memory together, or "one" if they take turns."""
        job, source, model = self._session.job, self._session.source, self._session.loaded
        if self._session.given is not None:
            if job.timing.resident == "one" or job.baseline.checkpoint:
                raise EvalkitError("these keys load the model again: give it by name")
            return "both"
        if not job.needs_weights:
            return "both"
        if (earlier := folder.journal.read()).samples:  # the two kinds have different batches
            return earlier.setup["resident"]
        free = free_bytes(source.task.setting.device)
        if model is not None:
            free += weight_bytes(model)
        needs = estimate_needs(job, source, variant.source)
        return choose_residency(job.timing.resident, needs, free)

    def _hold_device(self, job: Job) -> contextlib.AbstractContextManager[None]:
        if not job.timing.enabled:
            return contextlib.nullcontext()
        device = self._session.source.task.setting.device
        return hold_device(device, self._report, f"{job.variant.label} on {job.model.name}")


def _restart_if_environment_changed(folder: ResultFolder, device: Any) -> None:
    earlier, now = folder.journal.read(), describe_device(device)
    if not earlier.setup:
        return
    facts = ("device_name", "cpu_flags", "threads", "versions", "float32_precision")
    is_other = any(earlier.setup["machine"].get(fact) != now.get(fact) for fact in facts)
    if (earlier.samples and is_other) or earlier.dependencies.changed(given_environment()):
        folder.journal.append({"restart": True})
