"""Turns the two sides' outcomes into journal entries, and checks them before they are written."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from evalkit.data.size import name_units
from evalkit.errors import EvalkitError
from evalkit.files import digest
from evalkit.gate.decision import early_looks, has_enough, is_settled, running_figures
from evalkit.gate.shapes import ShapeReport
from evalkit.job import SIDES, Job
from evalkit.measure.batches import Batch
from evalkit.measure.device import describe_device
from evalkit.measure.inputs import Scratch
from evalkit.measure.monitor import Monitor
from evalkit.measure.references import compare_sizes
from evalkit.measure.runner import Outcome
from evalkit.measure.scorer import Scorer
from evalkit.measure.side import Side
from evalkit.measure.unswapped import baseline_is_unswapped
from evalkit.measure.warming import rehearse
from evalkit.store.baselines import BaselineCache
from evalkit.store.entries import BatchEntry, Entry, Setup
from evalkit.store.journal import Journal
from evalkit.swaps.backend import AMPERE, has_capability
from evalkit.tasks.causal import CausalTask
from evalkit.tasks.task import Prediction
from evalkit.usercode.dependencies import Dependencies
from evalkit.usercode.tracing import current_trace
from evalkit.worker.protocol import Report

# Rounding on a GPU may flip the odd output between runs; more than this is another model.
_MISMATCH_SHARE = 0.02
_MISMATCH_RELATIVE = 1e-3
_SHOW_SECONDS = 0.5
# The running figures take longer to work out as the samples grow, and get this share of the time.
_SHOW_SHARE = 0.02
# A variant's outputs may be a little longer than the baseline's.
_SPARE_TOKENS = 4


class Recorder:
    def __init__(
        self,
        job: Job,
        monitor: Monitor,
        scorer: Scorer,
        cache: BaselineCache,
        extracts: Scratch,
        journal: Journal,
        report: Report,
        share: float,
    ) -> None:
        self._share = share  # the part of the error rate that an approval may spend
        self._criteria = job.criteria.with_error_share(share)
        self.job, self.monitor, self.cache = job, monitor, cache
        self._extracts = extracts
        self.baseline, self.variant = monitor.sides
        self._scorer, self._journal, self.report = scorer, journal, report
        # What is written down, and that with the batches since.
        self.stored, self.seen = journal.read(), journal.read()
        self.needs_outputs = scorer.needs_outputs
        self._compared = self._mismatched = 0
        self._uncached: list[tuple[Batch, list[Prediction]]] = []
        self._baseline_ran = False
        self._show_at = 0.0
        self._earlier_dependencies = self.stored.dependencies
        if job.shapes == "tested":
            self.variant.tested_shapes = dict(self.stored.tested_shapes)

    def begin(self, batches: int, timed_batches: int, resident: str) -> None:
        """Write the run's setup. Both sides must have been built."""
        task, metric = self.baseline.task, self._scorer.metric
        reference_size, is_same_kind = compare_sizes(self.job)
        self._setup: Setup = {
            "machine": describe_device(task.setting.device),
            "dtype": _name(task.setting.dtype),
            "variant_dtype": _name(self.variant.task.setting.dtype),
            "task": task.describe(),
            "classes": task.classes,
            "unit": task.unit,
            "units": asdict(name_units(self.job, self.baseline.source.samples)),
            "reference_size": reference_size if is_same_kind else None,
            "decodes": task.decodes or self.variant.task.decodes,
            "workload": "decode" if task.decodes or task.workload else "forward",
            "causal": isinstance(task, CausalTask),
            "resident": resident,
            "metric": metric.stored,
            "chance": self._scorer.chance,
            "samples": len(self.baseline.source.samples),
            "cut": sum(sample.cut for sample in self.variant.source.samples),
            "signature": self.variant.builder.signature,
            "model_class": getattr(getattr(task, "model_class", None), "__name__", None),
            "searched": self.baseline.source.searched,
            "same_weights": baseline_is_unswapped(self.job),
            "through_cache": [side.causality.through_cache for side in self.monitor.sides],
            "stop_loops": "named" if self.job.variant.stops_loops else self.job.guards_loops,
            "simulated": self.monitor.simulated,
            "unrounded": any(
                side.builder.unpacking.skips_activations for side in self.monitor.sides
            ),
            "probes_shapes": bool(self.job.variant.covered),
            "tf32": _uses_tf32(self.baseline),
            "obstacles": self.variant.builder.obstacles,
            "rounding": self.baseline.rounding,
            "batches": batches,
            "timed_batches": timed_batches,
        }
        self._write({})

    @property
    def _baseline_draws_noise(self) -> bool:
        samples = self._setup["task"].get("decoding", {}).get("do_sample", False)
        return samples and any(step.traits.draws_noise for step in self.job.baseline.parts)

    def is_settled(self) -> bool:
        """Return whether more batches cannot change the verdict, leaving the shape probe aside."""
        if not self.stored.samples:
            return False
        evidence = replace(self.stored.evidence(), awaits_probe=False)
        return is_settled(evidence, self.job.criteria, self._share)

    def needs_probe(self) -> bool:
        """Return whether to probe shapes: only if this budget or another could approve the run."""
        evidence = self.stored.evidence()
        is_scored = len(evidence.baseline) >= evidence.planned
        return evidence.awaits_probe and evidence.finite and (is_scored or self.has_enough())

    def commit_shape_report(self, report: ShapeReport) -> None:
        self.monitor.check()
        self._append({"shapes": report})

    def has_enough(self) -> bool:
        """Return whether all samples and timings are in, or all that an early approval needs."""
        return bool(self.stored.samples) and has_enough(self.stored.evidence(), self._criteria)

    def retiming_rounds(self) -> Iterator[set[int]]:
        """Yield the batches to time again, for as long as that leaves fewer of them disturbed."""
        count = math.inf
        while not self.is_settled() and 0 < len(busy := self.stored.busy) < count:
            count = len(busy)
            yield {pair["index"] for pair in busy}

    def rehearse(self, sides: list[Side], batch: Batch) -> float:
        """Take a new shape's one-off costs off the clock, and return the variant's seconds.

        Give the sides in the timed order, so that each follows the other and finds no warmer cache.
        """
        if not self.monitor.can_stall:
            return 0.0
        cached = self.cache.get(batch.samples) if self.variant.on_gpu else None
        tokens = _SPARE_TOKENS + max(row["tokens"] for row in cached) if cached else None
        turns = sides * max(side.rehearsals for side in sides)
        spent = [(side, rehearse(side, batch, tokens)) for side in turns]
        return sum(seconds for side, seconds in spent if side is self.variant)

    def lacks_baseline(self, batch: Batch, compare: bool) -> bool:
        """Return whether the baseline must run to score the batch, and with `compare` its KL."""
        if (compare or self.needs_outputs) and not self._extracts.has(batch.samples):
            return True
        return self.cache.get(batch.samples) is None

    def run_baseline(self, batch: Batch, timed: bool) -> Outcome:
        if timed and self.baseline.task.workload and not self.lacks_baseline(batch, True):
            known = [Prediction(**row) for row in self.cache.get(batch.samples) or ()]
            return self.baseline.runner.time_workload(self.baseline.prepared(batch), known)
        outcome = run_baseline(self.baseline, batch, timed)
        if not self._baseline_ran:
            _refuse_idle_swaps(self.baseline, self.baseline.take_calls(), "the baseline's ")
            self._baseline_ran = True
        return outcome

    def run_variant(self, batch: Batch, timed: bool) -> Outcome:
        outcome = self.variant.run(batch, timed, is_only_scored=not timed)
        self.monitor.check_process()
        return outcome

    def score(
        self, batch: Batch, before: Outcome | None, after: Outcome, entry: BatchEntry, compare: bool
    ) -> Entry:
        """Score a batch. With no `before`, the baseline's predictions come from the cache."""
        cached = self.cache.get(batch.samples)
        if before is None and cached is None:
            raise EvalkitError("the baseline's cache was deleted during the run: run it again")
        if before and cached is None:
            self._uncached.append((batch, before.predictions))
        elif before and cached and not self._baseline_draws_noise:
            self._compare_with_cache(before.predictions, cached)
        expected = before.predictions if before else [Prediction(**row) for row in cached or []]
        extract = self._extract(batch, before) if compare or self.needs_outputs else None
        samples, divergence = self._scorer.entries(batch.samples, expected, after, extract)
        entry |= divergence
        entry["ran_away"] = any(sample[side]["runaway"] for sample in samples for side in SIDES)
        return self.show({"samples": samples, "batches": [entry]})

    def describe(
        self, batch: Batch, before: Outcome | None, after: Outcome, pairing: BatchEntry
    ) -> BatchEntry:
        """Return a batch's entry. With `before` it is a timed pair, made as `pairing` says."""
        entry: BatchEntry = {
            "index": batch.index,
            "finite": after.finite,
            "baseline_seconds": before.timed.seconds if before else None,
            "variant_seconds": after.timed.seconds,
        }
        if before is None:
            return entry
        entry |= pairing
        entry["queued_seconds"] = before.timed.queued + after.timed.queued
        entry["baseline_work"], entry["variant_work"] = before.work, after.work
        if not (before.steps and after.steps):
            return entry
        entry["baseline_steps"], entry["variant_steps"] = before.steps, after.steps
        if self.baseline.task.decodes:
            # Another checkpoint may need fewer tokens for the same text, and that is speed.
            by_text = len(self.job.models) > 1
            entry["longest_outputs"] = [
                max(len(str(p.text or p.value)) if by_text else p.tokens for p in side.predictions)
                for side in (before, after)
            ]
        return entry

    def record_retiming(self, entry: BatchEntry) -> Entry:
        """Return an entry that replaces a scored batch's timing, and count it as seen."""
        earlier = self.stored.batches[entry["index"]]
        if self.job.has_user_code:  # it has seen these inputs, and may remember them
            first = earlier["variant_seconds"] - earlier.get("queued_seconds", 0.0)
            entry["variant_seconds"] = max(entry["variant_seconds"], first)
        return self.show({"batches": [earlier | entry]})

    def show(self, entry: Entry) -> Entry:
        """Count an entry as seen, report the running figures if they are due, and return it."""
        self.seen.add(entry)
        if (start := time.monotonic()) < self._show_at:
            return entry
        figures = running_figures(self.seen.evidence(), self.job.criteria)
        why = "the machine was busy" if self.stored.busy else f"{self.seen.pair_count} pairs"
        stage = "" if "samples" in entry else f"timing again ({why})"
        self.report(done=len(self.seen.samples), stage=stage, **figures)
        self._show_at = start + max(_SHOW_SECONDS, (time.monotonic() - start) / _SHOW_SHARE)
        return entry

    def commit(self, entries: list[Entry], peaks: Callable[[], list[int | None]]) -> None:
        """Check the entries, and write them to the journal as one."""
        entry: Entry = {
            "samples": [sample for entry in entries for sample in entry.get("samples", [])],
            "batches": [batch for entry in entries for batch in entry["batches"]],
            "calls": self.variant.take_calls(),
        }
        # Memory is measured only with the last samples, on inputs that are already timed.
        if entry["samples"] and self.seen.finite and self._finish_look(entry):
            if not self.monitor.interpreted and (peak_bytes := peaks()):
                entry["peak_bytes"] = peak_bytes
            self.variant.take_calls()
        if (tested := self.variant.tested_shapes) and tested != self.stored.tested_shapes:
            entry["tested_shapes"] = dict(tested)
        self.monitor.check()
        for batch, predictions in self._uncached:
            self.cache.put(batch.samples, [asdict(prediction) for prediction in predictions])
        self._uncached.clear()
        if not self.stored.calls:
            _refuse_idle_swaps(self.variant, entry["calls"], "")
            if self.job.backend != "torch":
                self.monitor.refuse_fallback(self.variant)
        self._write(entry)

    def _extract(self, batch: Batch, before: Outcome | None) -> Any:
        """Return what is kept of the baseline's logits, which serves all variants of a sweep."""
        if self._extracts.has(batch.samples) or before is None:
            return self._extracts.get(batch.samples)
        if extract := self.baseline.task.extract(before.timed.output):
            self._extracts.put(batch.samples, extract)
        return extract

    def _finish_look(self, entry: Entry) -> bool:
        """Add final scores to a look that may approve, and return whether the run ends there."""
        before, planned = len(self.stored.samples), self._setup["samples"]
        after = before + len(entry["samples"])
        looks = early_looks(planned, self._scorer.metric, self.job.criteria)
        if not any(before < size <= after for size in (*looks, planned)):
            return False
        entry |= self._scorer.finish(self.stored.samples + entry["samples"])
        if after == planned:
            return True
        entry["previous_look"] = before
        ready = replace(
            self.seen,
            previous_look=before,
            trivial_score=entry["trivial_score"],
            inconclusive_reason=entry["inconclusive_reason"],
        )
        return has_enough(ready.evidence(), replace(self._criteria, max_memory=None))

    def _write(self, entry: Entry) -> None:
        """Write an entry, with the setup if that changed: packed layers shrink at first call."""
        sides, interpreted = self.monitor.sides, self.monitor.interpreted
        first_calls = [side.first_call_seconds for side in sides]
        setup = self._setup | {
            "weight_bytes": [side.weight_bytes for side in sides],
            "sizes": [side.shipped_bytes for side in sides],
            "parameters": [side.builder.parameter_count for side in sides],
            "coverage": self.variant.builder.describe_coverage(),
            "choices": [dict(side.builder.choices) for side in sides],
            "interpreted": interpreted,
            "only_unpacked": self.monitor.only_unpacked,
            "timed_batches": 0 if interpreted else self._setup["timed_batches"],
            "first_call_seconds": first_calls if all(first_calls) else None,
        }
        if digest(setup) != digest(self.stored.setup):
            entry["setup"] = self.seen.setup = setup
        self._append(entry)

    def _append(self, entry: Entry) -> None:
        if trace := current_trace():
            now, then = trace.dependencies(), self._earlier_dependencies
            merged = Dependencies(now.files | then.files, now.variables | then.variables)
            if merged != self.stored.dependencies:
                entry["dependencies"] = asdict(merged)
        if entry:
            self.stored.add(entry)
            self._journal.append(entry)

    def _compare_with_cache(self, live: list[Prediction], cached: list[dict[str, Any]]) -> None:
        self._compared += len(live)
        self._mismatched += sum(
            not _agree(now.value, then["value"]) for now, then in zip(live, cached, strict=True)
        )
        planned = min(self._setup["samples"], self.job.timing.pairs * self.job.batch_size)
        if self._mismatched > max(1, _MISMATCH_SHARE * max(planned, self._compared)):
            self.monitor.check()
            raise EvalkitError(
                f"the baseline differs from its cached outputs on {self._mismatched} of "
                f"{self._compared} samples: the variant disturbs it, or it is not deterministic "
                f"(the cache is {self.cache.folder})"
            )


def run_baseline(baseline: Side, batch: Batch, timed: bool) -> Outcome:
    outcome = baseline.run(batch, timed, is_only_scored=not timed)
    if not outcome.finite:
        raise EvalkitError("the baseline's own outputs are not finite: try dtype=float32")
    return outcome


def _uses_tf32(side: Side) -> bool | None:
    """Return whether a side's matmuls use TF32, or None where that does not apply."""
    setting = side.task.setting
    if setting.dtype != torch.float32 or not has_capability(setting.device, AMPERE):
        return None
    everywhere = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return everywhere or any(coverage.tf32 for coverage in side.coverages)


def _refuse_idle_swaps(side: Side, calls: list[list[int]], whose: str) -> None:
    for name, coverage, counts in zip(side.variant.covered, side.coverages, calls, strict=True):
        if not any(counts):
            others = " or its other matches" if len(counts) > 1 else ""
            raise EvalkitError(
                f"{whose}{name}: it never ran: the model does not call "
                f"{next(iter(coverage.counters))}{others}; aim it at other modules"
            )


def _agree(now: Any, then: Any) -> bool:
    try:
        return now == then or bool(np.allclose(now, then, rtol=_MISMATCH_RELATIVE, atol=0))
    except (TypeError, ValueError):
        return False


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
