"""What the parent may ask of a worker about a candidate. Nothing measured here is a verdict."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pydantic

from evalkit.errors import EvalkitError
from evalkit.job import SIDES, UNCHANGED, Job, Step, Variant
from evalkit.lab import forcing, sites
from evalkit.measure.contender import Contender
from evalkit.measure.device import describe_device, hold_device, set_threads
from evalkit.measure.inputs import Inputs
from evalkit.measure.ledger import run_baseline
from evalkit.measure.loading import read_source
from evalkit.measure.plan import Batch, plan_looks
from evalkit.measure.scorer import Scorer
from evalkit.measure.side import Outcome
from evalkit.measure.watch import Watch
from evalkit.store.identity import baseline_id
from evalkit.swaps.shipping import sign_weights
from evalkit.swaps.smoothing import measure_peaks, save_peaks
from evalkit.swaps.swap import Context
from evalkit.usercode.scopes import IMPORTS
from evalkit.usercode.tracing import Trace

_MAX_RECORDED_BYTES = 1 << 29
_CALIBRATION_SAMPLES = 16
_FIRST_CALL_SECONDS = 1
Steps = list[dict[str, Any]]


class Service:
    def __init__(self, report: Callable[..., None], scratch: Path | None) -> None:
        self._report, self._scratch = report, scratch
        self._lab: Lab | None = None
        self._trace = Trace()
        IMPORTS.forget()  # what a module reads as it is imported must be seen

    def open(self, job: dict[str, Any]) -> None:
        """Comes before every question, as a crash may have ended the worker that knew the job."""
        if self._lab is None:
            self._report(stage="loading the model", patient=True)
            checked = pydantic.TypeAdapter(Job).validate_python(job)
            self._work = f"trials on {checked.model.name}"
            with self._tracing(checked.has_user_code):
                self._lab = Lab(checked, self._report, self._scratch)

    def ask(self, question: str, details: dict[str, Any]) -> Any:
        """An answer that users' code had a part in lists its `dependencies`."""
        assert self._lab is not None
        steps = details.get("steps", [])
        is_users = self._lab.has_user_code or any(step["user_code"] for step in steps)
        with hold_device(self._lab.device, self._report, self._work), self._tracing(is_users):
            answer = getattr(self._lab, question)(**details)
        return answer | ({"dependencies": asdict(self._trace.dependencies())} if is_users else {})

    def _tracing(self, is_users: bool) -> contextlib.AbstractContextManager[None]:
        return self._trace.recording() if is_users else contextlib.nullcontext()


class Lab:
    def __init__(self, job: Job, report: Callable[..., None], scratch: Path | None) -> None:
        set_threads(job.threads)
        self._job, self._report, self.has_user_code = job, report, job.has_user_code
        self._source = source = read_source(job)
        self.device, self._model = source.task.setting.device, source.load_model()
        self._signature = sign_weights(self._model)
        self._scopes = sites.mark_sites(self._model)
        self._inputs = Inputs(source.task, scratch, baseline_id(job))
        self._scorer = Scorer(job, source.task, source.samples)
        looks = plan_looks(source.samples, job.batch_size, source.task.longest_batched)
        self._batches = [batch for look in looks for batch in look]
        self._one = Batch(-1, source.samples[:1])
        self._baseline = self._contender(job.baseline)
        self._baseline.build(self._model, lambda _: None)
        self._baseline.side.warm_up(self._baseline.prepared(self._one))
        self._outcomes: dict[int, Outcome] = {}
        self._calls: dict[int, list[forcing.Call]] = {}
        self._last: tuple[Steps, Contender] | None = None

    def survey(self) -> dict[str, Any]:
        source, metric = self._source, self._scorer.metric
        if metric.whole_set:
            raise EvalkitError(f"metric={metric.name} has no per-sample counts: use another here")
        outcome = self._baseline_outcome(self._batches[0])
        groups = [{s.group for s in part if s.group} for part in (source.samples, source.withheld)]
        return {
            "scopes": self._scopes,
            "batches": len(self._batches),
            "batch_seconds": outcome.timed.seconds,
            "samples": len(source.samples),
            "marks": sorted({sample.mark for sample in source.samples}),
            "signature": self._signature,
            "withheld": len(source.withheld),
            "shares_groups": bool(groups[0] & groups[1]),
            "metric": [metric.name, metric.higher_is_better],
            "dtype": str(source.task.setting.dtype).removeprefix("torch."),
            "stops_loops": self._job.guards_loops and bool(outcome.predictions[0].longest),
            "machine": describe_device(self.device),
        }

    def calibrate(self, path: str) -> dict[str, Any]:
        def run(_model: Any) -> None:
            plain = self._contender(UNCHANGED)
            plain.build(self._model, lambda _: None)
            for sample in self._source.samples[:_CALIBRATION_SAMPLES]:
                plain.run(Batch(-1, [sample]), False)

        save_peaks(self._model, measure_peaks(self._model, Context(calibrate=run)), path)
        return {}

    def match(self, steps: Steps) -> dict[str, Any]:
        with self._candidate(steps) as (side, _):
            return {"modules": [list(coverage.tallies) for coverage in side.coverages]}

    def probe(
        self, steps: Steps, batches: int, deadline: float | None = None, turn: int = 0
    ) -> dict[str, Any]:
        """Teacher-forced. `deadline` is one batch's seconds. `turn` only tells repeats apart."""
        sums: Counter[str] = Counter()
        by_site: Counter[str] = Counter()
        seconds: list[float] = []
        recorded = 0
        with self._candidate(steps) as (side, watch):
            skipped = any(coverage.skips_hooks for coverage in side.coverages)
            names = [] if skipped else [s for scope in self._scopes.values() for s in scope]
            for batch in self._batches[:batches]:
                calls = self._recorded(batch)
                limit = math.inf if watch.interpreted else deadline or math.inf
                if watch.can_stall and not watch.interpreted:
                    self._rehearse(side, batch)
                elif not seconds:
                    with sites.timing_sites(side.side, names, limit + _FIRST_CALL_SECONDS):
                        side.side.warm_up(side.prepared(self._one))
                with sites.timing_sites(side.side, names, limit) as spent:
                    took, own = forcing.follow(side.side, side.prepared(batch), calls)
                seconds.append(took)
                sums.update(own)
                by_site.update(spent)
                recorded += sum(t.nbytes for call in calls for t in call.logits.values())
                if recorded > _MAX_RECORDED_BYTES:
                    break
            interpreted = watch.interpreted
        if not math.isfinite(sums["kl"] + sums["error"]):
            raise EvalkitError("it gives an output that is not finite")
        return {
            "kl": max(0.0, sums["kl"] / sums["rows"]),
            "top1": 100 * (1 - sums["flips"] / sums["rows"]),
            "output_error": math.sqrt(sums["error"] / max(sums["size"], 1e-300)),
            "seconds": sum(seconds),
            "longest": max(seconds),
            "sites": dict(by_site),
            "interpreted": interpreted,
        }

    def score(self, steps: Steps, start: int, stop: int) -> dict[str, Any]:
        """The task itself, running freely, on those batches."""
        entries: list[dict[str, Any]] = []
        seconds = [0.0, 0.0]
        with self._candidate(steps) as (side, watch):
            for batch in self._batches[start:stop]:
                before = self._baseline_outcome(batch)
                if watch.can_stall and not watch.interpreted:
                    self._rehearse(side, batch)
                after = side.run(batch, True)
                if not after.finite:
                    raise EvalkitError("it gives an output that is not finite")
                entries += map(
                    self._scorer.entry, batch.samples, before.predictions, after.predictions
                )
                seconds = [seconds[0] + before.timed.seconds, seconds[1] + after.timed.seconds]
        return {
            **{name: [e[name]["counts"] for e in entries] for name in SIDES},
            "runaways": sum(e["variant"]["runaway"] > e["baseline"]["runaway"] for e in entries),
            "seconds": seconds,
        }

    def trace(self, steps: Steps) -> dict[str, Any]:
        """The error in the outputs of the very modules that were swapped, on one sample."""
        prepared, plain = self._baseline.prepared(self._one), self._baseline.side
        with self._candidate(steps) as (side, _):
            names = [name for coverage in side.coverages for name in coverage.tallies]
            gone = any(step["options"].get("part") == "block" for step in steps)
            with (
                sites.keeping_outputs(plain.model, names) as old,
                sites.keeping_outputs(plain.model, names * gone, of_inputs=True) as passed_on,
            ):
                calls = forcing.record(plain, prepared)
            if gone:
                return {"entry_error": sites.worst_error(old, passed_on)}
            with sites.keeping_outputs(side.side.model, names) as new:
                forcing.follow(side.side, prepared, calls)
        return {"entry_error": sites.worst_error(old, new)}

    @contextlib.contextmanager
    def _candidate(self, steps: Steps) -> Iterator[tuple[Contender, Watch]]:
        variant = Variant("candidate", tuple(Step(**step) for step in steps))
        watch = Watch(variant.has_user_code)
        if variant.has_user_code:
            watch.share(self._model)
        if self._last is None or self._last[0] != steps:
            self._last = None
            side = self._contender(variant)
            side.build(self._model, watch.meet)
            self._last = steps, side
        watch.sides = [self._last[1]]
        try:
            yield self._last[1], watch
        finally:
            watch.check()

    def _rehearse(self, side: Contender, batch: Batch) -> None:
        tokens = None
        if side.on_gpu and side.variant.has_user_code and side is not self._baseline:
            tokens = 1 + max(own.tokens for own in self._baseline_outcome(batch).predictions)
        for _ in range(side.rehearsals):
            side.rehearse(batch, tokens)

    def _contender(self, variant: Variant) -> Contender:
        return Contender(self._job, variant, self._source, self._inputs, self._report)

    def _baseline_outcome(self, batch: Batch) -> Outcome:
        if batch.index not in self._outcomes:
            if self._baseline.on_gpu:
                self._rehearse(self._baseline, batch)
            outcome = run_baseline(self._baseline, batch, True)
            self._outcomes[batch.index] = replace(
                outcome, timed=replace(outcome.timed, output=None)
            )
        return self._outcomes[batch.index]

    def _recorded(self, batch: Batch) -> list[forcing.Call]:
        if batch.index not in self._calls:
            prepared = self._baseline.prepared(batch)
            self._calls[batch.index] = forcing.record(self._baseline.side, prepared)
        return self._calls[batch.index]
