"""Runs one try, in stages that stop at the first failure. Each try has a process of its own."""

import contextlib
import functools
import math
import os
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from evalkit.data.size import measure_size
from evalkit.errors import EvalkitError
from evalkit.gate.budget import parse_budget
from evalkit.gate.decision import Criteria
from evalkit.guards.calls import Call
from evalkit.job import Job, Variant, refuse_edited
from evalkit.measure import teacher_forcing
from evalkit.measure.causality import refuse_leaks
from evalkit.measure.device import hold_device, set_threads
from evalkit.measure.forecasting import with_baseline_scores
from evalkit.measure.monitor import Monitor
from evalkit.measure.runner import Outcome
from evalkit.measure.shapes import probe_shapes
from evalkit.measure.side import Side
from evalkit.measure.trial_runner import NOT_FINITE, Steps, TrialRunner, mean_kl
from evalkit.store.entries import SampleEntry
from evalkit.store.tries import Divergence, ProfileRow, TryResult
from evalkit.swaps.attention import uses_interface
from evalkit.swaps.swap import parents_of
from evalkit.tasks.causal import CausalTask
from evalkit.trials import comparing
from evalkit.trials.capture import CapturedCalls
from evalkit.trials.clock import Timed
from evalkit.trials.layers import PlainLayers
from evalkit.workbench import judging, timing
from evalkit.workbench.profiling import ATTENTION, Profile, profile_model, summarize_profile
from evalkit.workbench.starters import constructor_arguments, render_starter
from evalkit.workbench.variables import StageRequest, apply_changes
from evalkit.worker.answers import BaselineProfile
from evalkit.worker.forecast import Forecast
from evalkit.worker.protocol import Report, call_method

_PROFILED_BATCHES, _COMPARED_POSITIONS = 4, 256
# As shares of try.seconds: how long layers are timed, and how long a whole model is.
_LAYER_TIME, _WHOLE_TIME = 0.25, 1.0
# Past this share, what is left of the time is too small to be worked out from the layers'.
_NEARLY_ALL = 0.9
# A metric that counts errors learns little from each sample, so it takes this many times more.
_COUNTING = 3


@dataclass(frozen=True)
class _Study:
    """Holds what the baseline does on the practice batches. A clean process finds it, once."""

    outcomes: dict[int, Outcome]
    calls: dict[int, list[teacher_forcing.ForwardPass]]
    short_calls: list[teacher_forcing.ForwardPass]
    profile: Profile
    rows: list[ProfileRow]
    seconds: float


class Stages(TrialRunner):
    def __init__(self, report: Report, scratch: Path) -> None:
        super().__init__(report, scratch)
        self._study_file = scratch / "study.pt"

    def load(self, job: Job, threads: int | None) -> None:
        """Do all the setup that needs no run of the model, on that many threads."""
        self._load(replace(job, threads=threads))
        self._threads, self._task = job.threads, self._source.task
        self._plain = PlainLayers(self._session.model())
        # The first looks are small, so their batches have more padding than most of a run's.
        looks = sorted(self._session.plan(), key=lambda look: -sum(len(b.samples) for b in look))
        self._batches = [batch for look in looks for batch in look]
        shortest = min(self._source.samples, key=lambda sample: sample.length)
        self._short_batch = self._task.prepare([self._task.shorten(shortest)])

    def answer(self, *, request: StageRequest) -> Any:
        """Call the requested method, in the caller's working folder and environment."""
        os.chdir(request.folder)
        apply_changes(request.variables)
        return call_method(self, request.method, request.arguments)

    def study(self, *, seconds: float) -> BaselineProfile:
        """Run and profile as many baseline batches as take about that time, or a few times that."""
        enough = seconds / 2 * (1 if self._task.diverge else _COUNTING)
        with self._holding_device(), self._recording_dependencies(self._job.has_user_code):
            self._find_references()
            self._session.build(baseline := self._baseline)
            short_calls = teacher_forcing.record(baseline.runner, self._short_batch)
            for count, batch in enumerate(self._batches, 1):
                if count == 1 or not self._is_free_running:
                    calls = teacher_forcing.record(baseline.runner, baseline.prepared(batch))
                    self._calls[batch.index] = teacher_forcing.thin(calls, _COMPARED_POSITIONS)
                self._baseline_outcome(batch)
                spent = sum(outcome.timed.seconds for outcome in self._outcomes.values())
                # A power of two, so that a resumed loop seldom takes another number.
                if spent > enough and count.bit_count() == 1:
                    break
            profiled = self._batches[: min(count, _PROFILED_BATCHES)]
            inputs = [baseline.prepared(batch) for batch in profiled]
            profile = profile_model(self._plain, baseline.runner, inputs)
            rows = summarize_profile(profile, self._plain)
            study = _Study(self._outcomes, self._calls, short_calls, profile, rows, seconds)
            torch.save(study, self._study_file)
            variables = [*self._trace.dependencies().variables]
            forecast = asdict(self._forecast_submission())
            return {"rows": rows, "variables": variables, "forecast": forecast, **self.survey()}

    def _forecast_submission(self) -> Forecast:
        source, scorer, entries = self._source, self._scorer, list[SampleEntry]()
        for batch in [] if scorer.needs_outputs else self._batches[: len(self._outcomes)]:
            said = self._outcomes[batch.index].predictions
            entries += map(scorer.entry, batch.samples, said, said)
        forecast = Forecast(measure_size(self._job, source.withheld), scorer.metric.stored)
        return with_baseline_scores(forecast, entries, source.samples)

    def starters(self) -> list[str | None]:
        """Return the text of a starter file for each row of the profile."""
        study, texts = self._read_study(), list[str | None]()
        built_with = constructor_arguments(self._session.model())
        for row in study.rows:
            texts.append(None)
            with contextlib.suppress(ValueError, OSError):  # no source, or built from other layers
                call = study.profile.typical_calls(row["example"])[0][1]
                texts[-1] = render_starter(row, call, self._plain, built_with)
        return texts

    def run_try(self, *, steps: Steps, criteria: Criteria, shortage: str, builds: str) -> TryResult:
        """Try these swaps. `criteria` are a submission's, and `shortage` is as in `Goal`."""
        variant = Variant("candidate", steps)
        self._study, metric = self._read_study(), self._scorer.metric
        budget, sealed = (
            parse_budget(criteria.budget, metric),
            measure_size(self._job, self._source.withheld),
        )
        trivial = judging.trivial_rate(metric, self._scorer.chance, self._task.trivial_loss)
        self._goal = judging.Goal(metric, budget, criteria, sealed, trivial, shortage)
        self._try_result = TryResult(unit=budget.unit)
        self._find_references()
        with self._holding_device(), self._trace.recording():
            for lock in Path(builds).glob("*/lock"):  # left by a build that was killed
                lock.unlink()
            self._monitor = monitor = Monitor(has_user_code=True)
            monitor.watch_classes(model := self._session.model())
            monitor.watch_weights(model)
            monitor.sides = [side := self._session.side(variant, checked=False)]
            side.tested_shapes = {} if self._job.shapes == "tested" else None
            try:
                self._report(stage="building")
                side.install(model)
                monitor.check_process()
                self._report(files=[*self._trace.dependencies().files])
                result = self._run_stages(side)
            finally:
                self._report(files=[*self._trace.dependencies().files])
                monitor.check()
        refuse_edited(variant.steps)
        return result

    def _run_stages(self, side: Side) -> TryResult:
        model, steps = side.runner.runtime.module, side.variant.steps
        names = self._plain.changed(model, side.coverages)
        # A built-in swap has no bugs to look for, and may change the inputs of other layers.
        custom = [c for step, c in zip(steps, side.coverages, strict=True) if step.user_code]
        compared = [name for name in self._plain.changed(model, custom) if name and name in names]
        differences = self._compare_layers(side, compared)
        self._update_result(stage="layers", divergence=comparing.first_divergence(differences))
        is_suspect, harm = any(map(comparing.is_suspect, differences)), None
        # Kernels that pass work from layer to layer are wrong one by one, and right together.
        is_wrong = any(difference.kind == "bug" for difference in differences)
        if is_suspect:
            sums = teacher_forcing.follow(side.runner, self._short_batch, self._study.short_calls)[
                1
            ]
            if mean_kl(sums) > judging.RUINOUS_KL:
                if any(difference.error is None for difference in differences):
                    return judging.as_broken(self._try_result)
                if (harm := self._run_task(side, True)).ruin:
                    return judging.as_ruined(self._try_result, harm.ruin)
        self._run_guards(side)
        is_whole = is_wrong or self._job.baseline.steps or any(s.traits.whole_model for s in steps)
        speeds = self._measure_speed(side, [""] if is_whole else names)
        wanted = self._goal.criteria.min_speedup
        is_faster = not speeds or not wanted or (speeds.speedup >= wanted and speeds.low > 1)
        if speeds:
            self._update_result(speedup=speeds.speedup, layers=speeds.layers[:4])
            self._update_result(speedup_low=speeds.low, speedup_high=speeds.high)
        is_slower = speeds and speeds.high < min(wanted, 1)
        if harm is None and (is_suspect or not is_slower):
            harm = self._run_task(side, is_faster or is_suspect)
        if harm and harm.ruin and custom:
            return judging.as_ruined(self._try_result, harm.ruin)
        margin = harm.margin if harm else 0.0
        differences.sort(key=lambda difference: -(difference.error or 0))
        worst = [*dict.fromkeys(difference.layer for difference in differences)]
        worst = worst[: min(3, len(worst) // 2)]
        others = self._describe_unreplaced(names)
        result = judging.grade_try(self._try_result, self._goal, margin, is_faster, worst, others)
        return self._probe_shapes(side, result) if result.status == "promising" else result

    def _probe_shapes(self, side: Side, result: TryResult) -> TryResult:
        """Try other input shapes, and mark the try as broken if the kernel fails on one."""
        self._report(stage="probing shapes")
        is_interpreted = self._monitor.interpreted and not self._monitor.simulated
        model = self._session.model
        report = probe_shapes(side, self._batches, model, is_interpreted=is_interpreted)
        if not (cliff := report.get("cliff")):
            return result
        how = f"it {cliff['problem']}, on {cliff['shape']}"
        return judging.as_broken(replace(result, divergence=Divergence(cliff["layer"], "bug", how)))

    def _compare_layers(self, side: Side, names: list[str]) -> list[Divergence]:
        """Compare each layer on its first call and its second, which differs in decoding."""
        captured = CapturedCalls()

        def capture(name: str, call: Call) -> None:
            is_later = (name, False) in captured.kept
            captured.add((name, is_later), name, call)

        runner, model = side.runner.on_model(self._plain.copy), side.runner.runtime.module
        with self._plain.watching(names, capture):
            (runner.warm_up if self._task.decodes else runner.call)(self._short_batch)
        side.use_imports()
        differences = []
        with torch.inference_mode():
            for name, call, _ in captured.kept.values():
                old, new = self._plain.original(name), model.get_submodule(name)
                differences.append(comparing.compare_layer(name, call, old, new))
                self._report(stage="comparing layers")
        self._monitor.check_process()
        return [*filter(None, differences)]

    def _run_guards(self, side: Side) -> None:
        """Warm the whole model up, and refuse a kernel that leaks, falls back or never runs."""
        if isinstance(self._task, CausalTask):
            side.runner.probe(functools.partial(refuse_leaks, self._task), self._short_batch)
        if not isinstance(self._task, CausalTask) or self._task.workload:
            side.runner.warm_up(self._short_batch)
        self._monitor.refuse_fallback(side)
        for step, calls in zip(side.variant.steps, side.take_calls(), strict=True):
            if not any(calls) and not step.traits.stops_loops:
                raise EvalkitError(f"{step.name}: the model never calls what it replaces")

    def _measure_speed(self, side: Side, names: list[str]) -> timing.Speeds | None:
        if self._monitor.interpreted:
            return None
        self._report(stage="timing")
        profile, seconds, runner = self._study.profile, self._study.seconds, side.runner
        share = timing.replayable_time_share(names, profile)
        is_quick = self._outcomes[self._batches[0].index].timed.seconds < seconds / 4
        is_hooked = not any(coverage.skips_hooks for coverage in side.coverages)
        if is_hooked and share is not None and not (share > _NEARLY_ALL and is_quick):
            with torch.inference_mode():
                model, seconds = runner.runtime.module, seconds * _LAYER_TIME
                return timing.time_layers(names, self._plain, model, profile, runner.clock, seconds)
        self._session.build(self._baseline)
        self._baseline.runner.warm_up(self._short_batch)
        return timing.time_whole(functools.partial(self._time_side, side), seconds * _WHOLE_TIME)

    def _time_side(self, candidate: Side, number: int, pair: int) -> Timed:
        """Time a batch on side `number` (0 is the baseline), teacher-forced if it decodes."""
        side = (self._baseline, candidate)[number]
        batch = self._batches[0 if self._is_free_running else pair % len(self._batches)]
        if self._monitor.can_stall:
            self._rehearse(side, batch)
        prepared = side.prepared(batch)
        calls = self._calls[batch.index] if self._is_free_running else []
        with teacher_forcing.following(side.runner, calls, Counter()):
            return replace(side.runner.call(prepared), output=None)

    def _run_task(self, side: Side, is_faster: bool) -> judging.Harm:
        """Measure the KL on one batch, and then run the task, unless the kernel is too slow."""
        sums: Counter[str] = Counter()
        entries: list[SampleEntry] = []
        first, *_ = batches = self._batches[: len(self._outcomes)]
        self._update_result(stage="model")
        if self._is_free_running:
            inputs = side.prepared(first)
            sums = teacher_forcing.follow(side.runner, inputs, self._calls[first.index])[1]
        for batch in batches:
            if sums and (not is_faster or self._weigh(sums, entries).is_hopeless):
                break
            stage = "task" if sums or (is_faster and len(batches) == 1) else "model"
            self._update_result(stage=stage)
            # One pass gives both the KL and the score, unless the model feeds on its own output.
            calls = [] if self._is_free_running else self._calls[batch.index]
            side.runner.searched_indexes()  # their passes are not among those calls
            with teacher_forcing.following(side.runner, calls, sums):
                after = side.run(batch, False)
            if not after.finite:
                raise EvalkitError(NOT_FINITE)
            entries += self._score_samples(batch, after)
        self._update_result(**(harm := self._weigh(sums, entries)).figures)
        return harm

    def _weigh(self, sums: Counter[str], entries: list[SampleEntry]) -> judging.Harm:
        if not math.isfinite(kl := mean_kl(sums)):
            raise EvalkitError(NOT_FINITE)
        return self._goal.weigh(max(kl, 0.0), sums["bounded"] / sums["tokens"], entries)

    def _describe_unreplaced(self, names: list[str]) -> str:
        """Return a sentence on the largest parts of the model that the candidate leaves alone."""
        if "" in names:  # the whole model
            return ""
        touched = {*names, *(parent for name in names for parent in parents_of(name))}
        shares, left = self._study.profile.shares, Counter[str]()
        rows = [row for row in self._study.rows if row["replaces"] not in ("Linear", "Conv1D")]
        for row in rows:
            untouched = [name for name in row["names"] if name not in touched]
            plain = [name for name in untouched if not {*parents_of(name)} & {*names}]
            if row["example"] == ATTENTION:  # it runs inside the attention layers
                layers = [n for n, layer in self._plain.layers.items() if uses_interface(layer)]
                if not any({n, *parents_of(n)}.isdisjoint(names) for n in layers):
                    plain = []
            left[row["replaces"]] += sum(shares[name] for name in plain)
        parts = [f"{kind} ({share:.0%})" for kind, share in left.most_common(3) if share >= 0.02]
        return f" Left to replace, by the plain model's time: {', '.join(parts)}." if parts else ""

    @property
    def _is_free_running(self) -> bool:
        """Tell whether the model generates, and so feeds on its own output."""
        return bool(self._task.decodes or self._task.workload)

    def _update_result(self, **figures: Any) -> None:
        """Add figures, and send them to the parent in case the next call ends this process."""
        self._try_result = replace(self._try_result, **figures)
        self._report(found=asdict(self._try_result))

    def _read_study(self) -> _Study:
        study = torch.load(self._study_file, weights_only=False, mmap=True)  # in a private folder
        self._outcomes, self._calls = study.outcomes, study.calls
        return study

    def _holding_device(self) -> contextlib.AbstractContextManager[None]:
        set_threads(self._threads)
        work = f"tries on {self._job.model.name}"
        return hold_device(self._task.setting.device, self._report, work)
