"""What the parent may ask of a worker about a candidate. Nothing measured here is a verdict."""

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from evalkit.data.sample import sample_hashes_of
from evalkit.data.size import measure_size
from evalkit.errors import EvalkitError
from evalkit.job import UNCHANGED, Job, Step, Variant
from evalkit.measure import teacher_forcing
from evalkit.measure.batches import Batch, usual_batch
from evalkit.measure.device import hold_device
from evalkit.measure.monitor import Monitor
from evalkit.measure.recorder import run_baseline
from evalkit.measure.references import find_references
from evalkit.measure.runner import Outcome
from evalkit.measure.scorer import Scorer
from evalkit.measure.session import Session
from evalkit.measure.side import Side
from evalkit.measure.warming import rehearse
from evalkit.quantizing.texts import ENOUGH_TOKENS, TextCollector
from evalkit.runtimes.runtime import LogLikelihood
from evalkit.runtimes.swapping import context_of, copy_sharing_weights, save_calibration
from evalkit.store.entries import SampleEntry, pieces_of
from evalkit.swaps.experts import unstack_all
from evalkit.tasks.task import Task
from evalkit.trials import sites
from evalkit.trials.capture import keeping_outputs
from evalkit.trials.comparing import worst_error
from evalkit.usercode.scopes import IMPORTS
from evalkit.usercode.tracing import Trace
from evalkit.worker.answers import Answer, Menu, Probe, Score, Survey
from evalkit.worker.protocol import Arguments, Report, call_method

_MAX_RECORDED_BYTES = 1 << 29
_FIRST_CALL_SECONDS = 1
NOT_FINITE = "it gives an output that is not finite"
Steps = tuple[Step, ...]


class TrialRunner:
    def __init__(self, report: Report, scratch: Path | None) -> None:
        self._report, self._session, self._is_open = report, Session(report, scratch), False
        self._outcomes: dict[int, Outcome] = {}
        self._calls: dict[int, list[teacher_forcing.ForwardPass]] = {}
        # The last two, as they may be timed in turns.
        self._built: list[tuple[Steps, Side]] = []
        self._trace = Trace()
        IMPORTS.forget()  # what a module reads as it is imported must be seen

    def open(self, *, job: Job) -> None:
        """Load the job. It precedes every question, as a crash may have ended the last worker."""
        if not self._is_open:
            self._load(job)
            self._find_references()
            with self._recording_dependencies(self._job.has_user_code):
                self._session.build(self._baseline)
                self._baseline.runner.warm_up(self._baseline.prepared(self._one_sample))
            self._is_open = True

    def _load(self, job: Job) -> None:
        self._job, session = job, self._session
        with self._recording_dependencies(job.has_user_code):
            self._source = source = session.open(job)
            self._scopes = sites.mark_sites(session.model())
            self._scorer = Scorer(job, source.task, source.samples)
            self._batches = [batch for look in session.plan() for batch in look]
            self._one_sample = Batch(-1, source.task.windows(source.samples[0])[:1])
            self._probed = _in_windows(source.task, self._batches)
            self._baseline = session.baseline(checked=False)

    def _find_references(self) -> None:
        self._scorer.references = find_references(self._job, self._source, self._report)

    def run_trial(self, *, method: str, arguments: Arguments) -> Answer:
        """Call the method of that name, and add `dependencies` if users' code took part."""
        has_kernel = any(step["user_code"] for step in arguments.get("steps", []))
        has_user_code = self._job.has_user_code or has_kernel
        device, work = self._source.task.setting.device, f"trials on {self._job.model.name}"
        with hold_device(device, self._report, work), self._recording_dependencies(has_user_code):
            answer = call_method(self, method, arguments)
        return answer | (
            {"dependencies": asdict(self._trace.dependencies())} if has_user_code else {}
        )

    def survey(self) -> Survey:
        """Describe the model's blocks, the data and the metric, and time one baseline batch."""
        source, metric = self._source, self._scorer.metric
        if metric.whole_set:
            raise EvalkitError(f"metric={metric.name} has no per-sample counts: use another here")
        outcome = self._baseline_outcome(usual := usual_batch(self._batches))
        seconds = untimed = outcome.timed.seconds
        if source.task.decodes:
            del self._outcomes[usual.index]
            run_baseline(self._baseline, self._one_sample, False)  # it chooses its shortcuts
            untimed = self._baseline_outcome(usual, timed=False).timed.seconds
        window = source.task.windows(usual.samples[0])[0].length / max(usual.samples[0].length, 1)
        pieces = [sum(s.pieces for s in part) for part in (usual.samples, source.samples)]
        to_mean = (
            pieces[1] / pieces[0] / len(self._batches) if pieces[0] > len(usual.samples) else 1
        )
        groups = [
            {s.group_or_recording for s in part} - {None}
            for part in (source.samples, source.withheld)
        ]
        tensors, embeddings = sites.group_layers(model := self._session.model())
        return {
            "scopes": self._scopes,
            "tensors": tensors,
            "embeddings": embeddings,
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "batches": len(self._batches),
            "batch_seconds": to_mean * seconds,
            "untimed_seconds": to_mean * untimed,
            "probed_batches": len(self._probed),
            "probed_seconds": seconds * (window if self._probed != self._batches else 1),
            "samples": len(source.samples),
            "pieces": pieces[1],
            "sample_hashes": sample_hashes_of(source.samples),
            "withheld": len(source.withheld),
            "withheld_pieces": sum(sample.pieces for sample in source.withheld),
            "withheld_batches": len(source.withheld) * len(self._batches) / len(source.samples),
            "is_cut": False,
            "visible": measure_size(self._job, source.samples).mean_visible,
            "shares_groups": bool(groups[0] & groups[1]),
            "metric": metric.stored,
            "stops_loops": self._job.guards_loops and bool(outcome.predictions[0].longest),
        }

    def calibrate(self, *, steps: Steps, path: str, count: int) -> Answer:
        """Calibrate on the last `count` pieces, as probes take the first, and write to `path`."""
        last = self._source.samples[::-1]
        pieces = itertools.accumulate(sample.pieces for sample in last)
        last = last[: 1 + sum(filled < count for filled in pieces)]
        self._session.build(plain := self._session.side(UNCHANGED, checked=False))
        model = plain.runner.runtime.module  # under the loop guard, a copy of the session's
        context = plain.calibrating(last[::-1])
        save_calibration(model, steps[0], context_of(Variant("", steps), 0, context), path)
        return {}

    def round_tensors(self, *, folder: str, batches: int, seconds: float) -> Menu:
        """Round the baseline's GGUF file to every type, on the samples after those batches."""
        from evalkit.quantizing.gguf_file import GgufFile
        from evalkit.quantizing.rounding import round_tensors

        unstack_all(model := copy_sharing_weights(self._session.model()))
        runner = replace(self._baseline.runner, runtime=(collector := TextCollector(model)))

        def collect() -> list[LogLikelihood]:
            self._report(stage="collecting texts")
            for batch in self._batches[batches:] or self._batches:
                for sample in batch.samples if collector.tokens < ENOUGH_TOKENS else ():
                    runner.probe(runner.task.ask, runner.task.prepare([sample]))
            return collector.texts

        path = Path(self._job.baseline.parts[0].options["path"])
        file = GgufFile(path, sample_hashes_of(self._source.samples))
        return round_tensors(file, model, collect, Path(folder), seconds, self._report)

    def match(self, *, steps: Steps) -> Answer:
        """Build the candidate, and return the names of the modules that each swap matched."""
        with self._candidate(steps) as (side, _):
            return {"modules": [list(coverage.counters) for coverage in side.coverages]}

    def probe(
        self,
        *,
        steps: Steps,
        batches: int,
        deadline: float | None = None,
        turn: Any = 0,
        with_memory: bool = False,
    ) -> Probe:
        """Compare with the baseline, teacher-forced, giving each batch `deadline` seconds."""
        # `turn` only tells repeats apart.
        sums: Counter[str] = Counter()
        by_site: Counter[str] = Counter()
        seconds: list[float] = []
        recorded = 0
        with self._candidate(steps) as (side, monitor):
            skipped = any(coverage.skips_hooks for coverage in side.coverages)
            names = [] if skipped else [s for scope in self._scopes.values() for s in scope]
            model, clock = side.runner.runtime.module, side.runner.clock
            timing = functools.partial(sites.timing_sites, model, clock, names)
            for batch in self._probed[:batches]:
                calls = self._baseline_logits(batch)
                limit = math.inf if monitor.interpreted else deadline or math.inf
                if monitor.can_stall and not monitor.interpreted:
                    self._rehearse(side, batch)
                elif not seconds:
                    with timing(limit + _FIRST_CALL_SECONDS):
                        side.runner.warm_up(side.prepared(self._one_sample))
                with timing(limit) as spent:
                    took, added = teacher_forcing.follow(side.runner, side.prepared(batch), calls)
                seconds.append(took)
                sums.update(added)
                by_site.update(spent)
                recorded += sum(t.nbytes for call in calls for t in call.logits.values())
                if recorded > _MAX_RECORDED_BYTES:
                    break
            interpreted, size, memory = monitor.interpreted, side.shipped_bytes, None
            if with_memory:
                before, after = (s.peak_bytes(self._batches) for s in (self._baseline, side))
                memory = after / before if before and after else None
        if not math.isfinite(kl := mean_kl(sums)):
            raise EvalkitError(NOT_FINITE)
        return {
            "kl": max(0.0, kl),
            "top1": 100 * sums["agreeing"] / sums["tokens"],
            "output_error": math.sqrt(sums["error"] / max(sums["size"], 1e-300)),
            "seconds": sum(seconds),
            "longest": max(seconds),
            "sites": dict(by_site),
            "interpreted": interpreted,
            "size": size or 0,
            "memory": memory,
        }

    def score(
        self, *, steps: Steps, start: int, stop: int, turn: Any = 0, timed: bool = True
    ) -> Score:
        """Score a candidate on those batches, with the task itself running freely.

        The seconds of a baseline that decodes are those of its untimed form, which is quicker.
        """
        entries: list[SampleEntry] = []
        seconds = [0.0, 0.0]
        with self._candidate(steps) as (side, monitor):
            for batch in self._batches[start:stop]:
                before = self._baseline_outcome(batch, timed=not self._source.task.decodes)
                if monitor.can_stall and not monitor.interpreted:
                    self._rehearse(side, batch)
                after = side.run(batch, timed)
                if not after.finite:
                    raise EvalkitError(NOT_FINITE)
                entries += self._score_samples(batch, after)
                seconds = [seconds[0] + before.timed.seconds, seconds[1] + after.timed.seconds]
        return {
            "baseline": [piece for entry in entries for piece in pieces_of(entry["baseline"])],
            "variant": [piece for entry in entries for piece in pieces_of(entry["variant"])],
            "runaways": sum(e["variant"]["runaway"] > e["baseline"]["runaway"] for e in entries),
            "seconds": seconds,
        }

    def trace(self, *, steps: Steps) -> Answer:
        """Measure the error in the outputs of the very modules that were swapped, on one sample."""
        prepared, plain = self._baseline.prepared(self._one_sample), self._baseline.runner
        with self._candidate(steps) as (side, _):
            names = [name for coverage in side.coverages for name in coverage.counters]
            drops_blocks = any(step.options.get("part") == "block" for step in steps)
            dropped = names if drops_blocks else []
            with (
                keeping_outputs(plain.runtime.module, names) as old,
                keeping_outputs(plain.runtime.module, dropped, of_inputs=True) as passed_on,
            ):
                calls = teacher_forcing.record(plain, prepared)
            if drops_blocks:
                return {"entry_error": worst_error(old, passed_on)}
            with keeping_outputs(side.runner.runtime.module, names) as new:
                teacher_forcing.follow(side.runner, prepared, calls)
        return {"entry_error": worst_error(old, new)}

    @contextlib.contextmanager
    def _candidate(self, steps: Steps) -> Iterator[tuple[Side, Monitor]]:
        """Yield a built side with its monitor, reusing a recent one, and check it afterwards."""
        variant = Variant("candidate", steps)
        if steps and steps[0].traits.kind == "runtime":
            variant = Variant("candidate", (), runtime=steps[0])
        monitor = Monitor(variant.has_user_code)
        if variant.has_user_code:
            monitor.watch_weights(self._session.model())
        side = next((built for its_steps, built in self._built if its_steps == steps), None)
        self._built = [entry for entry in self._built if entry[1] is not side][-1:]
        if side is None:
            self._session.build(side := self._session.side(variant, False), monitor.watch_classes)
        self._built.append((steps, side))
        monitor.sides = [side]
        try:
            yield side, monitor
        finally:
            monitor.check()

    def _rehearse(self, side: Side, batch: Batch) -> None:
        """Run the batch off the clock, until its shapes cost this side nothing extra."""
        tokens = None
        if side.on_gpu and side.variant.has_user_code and side is not self._baseline:
            tokens = 1 + max(p.tokens for p in self._baseline_outcome(batch).predictions)
        for _ in range(side.rehearsals):
            rehearse(side, batch, tokens)

    def _recording_dependencies(
        self, has_user_code: bool
    ) -> contextlib.AbstractContextManager[None]:
        return self._trace.recording() if has_user_code else contextlib.nullcontext()

    def _score_samples(self, batch: Batch, after: Outcome) -> list[SampleEntry]:
        before, extracts, extract = self._baseline_outcome(batch), self._session.extracts(), None
        if self._scorer.needs_outputs and (extract := extracts.get(batch.samples)) is None:
            self._session.build(self._baseline)
            output = run_baseline(self._baseline, batch, False).timed.output
            extracts.put(batch.samples, extract := self._baseline.task.extract(output))
        return self._scorer.entries(batch.samples, before.predictions, after, extract)[0]

    def _baseline_outcome(self, batch: Batch, timed: bool = True) -> Outcome:
        if batch.index not in self._outcomes:
            if self._baseline.on_gpu:
                self._rehearse(self._baseline, batch)
            outcome = run_baseline(self._baseline, batch, timed)
            if self._scorer.needs_outputs:
                extract = self._baseline.task.extract(outcome.timed.output)
                self._session.extracts().put(batch.samples, extract)
            self._outcomes[batch.index] = replace(
                outcome, timed=replace(outcome.timed, output=None)
            )
        return self._outcomes[batch.index]

    def _baseline_logits(self, batch: Batch) -> list[teacher_forcing.ForwardPass]:
        if batch.index not in self._calls:
            prepared = self._baseline.prepared(batch)
            self._calls[batch.index] = teacher_forcing.record(self._baseline.runner, prepared)
        return self._calls[batch.index]


def _in_windows(task: Task, batches: list[Batch]) -> list[Batch]:
    """Return the batches, with each long recording as its windows: one of each, and then more."""
    numbers, columns = itertools.count(-2, -1), []
    for batch in batches:
        windows = task.windows(batch.samples[-1])
        is_whole = windows == batch.samples[-1:]
        columns.append([batch] if is_whole else [Batch(next(numbers), [w]) for w in windows])
    return [batch for row in itertools.zip_longest(*columns) for batch in row if batch]


def mean_kl(sums: Counter[str]) -> float:
    """Return the KL per token. It is infinite if a logit is not finite, which the sum skips."""
    return sums["kl"] / sums["tokens"] if math.isfinite(sums["kl"] + sums["error"]) else math.inf
