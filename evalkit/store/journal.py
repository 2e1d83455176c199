"""A result's measurements, written a few batches at a time, so that a cut-off run loses little."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from evalkit.errors import Blame, EvalkitError
from evalkit.files import FORMAT_VERSION, parse_json
from evalkit.gate.accuracy import ONE_ANSWER, number_inputs
from evalkit.gate.decision import Evidence
from evalkit.gate.metrics import Metric, find_metric
from evalkit.gate.reasons import join_reasons, obstacle
from evalkit.gate.shapes import ShapeReport
from evalkit.gate.speed import MIN_PAIRS, at_equal_lengths, find_busy
from evalkit.gate.stand_ins import StandIn
from evalkit.gate.units import Units
from evalkit.gate.whole_set import Scores
from evalkit.job import SIDES, SideName
from evalkit.migrations import describe_unscored_decoding, upgrade_measurements
from evalkit.scoring.fitness import describe_misfit, is_one_answer
from evalkit.scoring.mixed_labels import describe_mixed_labels
from evalkit.store.entries import BatchEntry, Entry, SampleEntry, Scored, Setup, pair_pieces
from evalkit.text import count_of
from evalkit.usercode.dependencies import Dependencies

_UNROUNDED = obstacle(
    "transformers unpacked the checkpoint to floats here, and never rounded its activations",
    "judge it on a device that runs its format, or behind variant=server",
)
_IGNORES_INPUT = obstacle(
    "the variant gives every sample the same answer, as a model that ignores its input would",
    "mend it, or use data on which that costs more",
)
_FLAKY = obstacle(
    "it failed midway in an earlier run", "mend it, or if that was chance, set another out="
)
_LOOPS = obstacle(
    "it repeats itself on {} where the baseline does not, until evalkit's guard cuts it off",
    "if you will ship that guard with it, say so by adding +stop_loops to the variant",
)


@dataclass
class Measurements:
    """Accumulate a journal's entries, which docs/formats.md describes."""

    setup: Setup = field(default_factory=lambda: Setup())
    samples: list[SampleEntry] = field(default_factory=list)
    batches: dict[int, BatchEntry] = field(default_factory=dict)
    # For each swap, how often each module that it matched ran.
    calls: list[np.ndarray] = field(default_factory=list)
    scores: Scores | None = None
    # The best rate of a model that ignores its input.
    trivial_score: float | None = None
    # Why the worker found that the counts cannot carry an approval, if it did.
    inconclusive_reason: str | None = None
    # The number of samples before the last look, if that look was made ready to approve.
    previous_look: int | None = None
    # The peak memory of the baseline and of the variant, each as if alone.
    peak_bytes: list[int | None] | None = None
    shapes: ShapeReport | None = None
    # With `shapes=tested`: the least and the greatest of each size that the variant has met.
    tested_shapes: dict[str, list[int]] = field(default_factory=dict)
    # Why earlier runs ended in an error.
    failures: list[str] = field(default_factory=list)
    # Did the variant itself fail in one of them, after it had run well for a while?
    is_flaky: bool = False
    # What users' code read.
    dependencies: Dependencies = field(default_factory=Dependencies)
    # These are kept up as entries come, since they are asked for at every batch.
    finite: bool = True
    _pairs: dict[int, BatchEntry] = field(default_factory=dict)
    _ids: set[str] = field(default_factory=set)

    def add(self, entry: Entry) -> None:
        if "failure" in entry:
            self.failures.append(entry["failure"])
            self.is_flaky |= entry.get("restart", False) and entry.get("blame") == Blame.VARIANT
        if entry.get("restart"):
            self.samples, self.batches, self.calls, self.scores = [], {}, [], None
            self.peak_bytes, self.dependencies, self._ids = None, Dependencies(), set()
            self.shapes, self.tested_shapes = None, {}
            self.finite, self._pairs = True, {}
        self.peak_bytes = entry.get("peak_bytes", self.peak_bytes)
        self.shapes = entry.get("shapes", self.shapes)
        if "tested_shapes" in entry:  # the probe has not seen the new ones
            self.shapes, self.tested_shapes = None, entry["tested_shapes"]
        self.trivial_score = entry.get("trivial_score", self.trivial_score)
        self.inconclusive_reason = entry.get("inconclusive_reason", self.inconclusive_reason)
        if "setup" in entry:
            self.setup = entry["setup"]
        if "scores" in entry:
            self.scores = Scores(**entry["scores"])
        if "dependencies" in entry:
            self.dependencies = Dependencies(**entry["dependencies"])
        samples = entry.get("samples", [])
        if any(sample["id"] in self._ids for sample in samples):
            return  # a line that was copied, or that two workers both wrote, proves nothing new
        if samples:
            self.previous_look = entry.get("previous_look")
        self._ids.update(sample["id"] for sample in samples)
        self.samples += samples
        for batch in entry.get("batches", []):
            self.batches[batch["index"]] = batch
            self.finite &= batch["finite"]
            if batch["baseline_seconds"] is not None:
                self._pairs[batch["index"]] = batch
        if calls := [np.array(counts) for counts in entry.get("calls", [])]:
            self.calls = [a + b for a, b in zip(self.calls, calls, strict=False)] or calls

    @property
    def metric(self) -> Metric:
        return find_metric(*self.setup["metric"])

    @property
    def pairs(self) -> list[BatchEntry]:
        if self.setup["interpreted"]:  # it may have shown only after some were timed
            return []
        # Those with a runaway are spread evenly among the rest, or they would look like drift.
        kinds = self._by_runaway(self._pairs).values()
        places = {index: (n + 0.5) / len(kind) for kind in kinds for n, index in enumerate(kind)}
        return [self._pairs[index] for index in sorted(places, key=places.__getitem__)]

    @property
    def pair_count(self) -> int:
        return 0 if self.setup["interpreted"] else len(self._pairs)

    @property
    def workload(self) -> str:
        """Return what is timed, which is `decode` or `forward`."""
        return self.setup.get("workload") or ("decode" if self.setup["decodes"] else "forward")

    def untimed_runaways(self) -> list[int]:
        """Return the batches to time because of a runaway: those with one, and a few without.

        The first batches alone would miss a rare loop, which can cost more than they all save.
        """
        most, kinds = self.setup["timed_batches"], self._by_runaway(self.batches)
        wanted = kinds[True][:most] + kinds[False][: min(most, MIN_PAIRS)] if kinds[True] else []
        return [] if self.setup["interpreted"] else sorted(set(wanted) - self._pairs.keys())

    def untimed_first_batches(self) -> list[int]:
        return [index for index in range(self.setup["timed_batches"]) if index not in self._pairs]

    def _by_runaway(self, batches: dict[int, BatchEntry]) -> dict[bool, list[int]]:
        kinds: dict[bool, list[int]] = {False: [], True: []}
        for index in sorted(batches):
            kinds[batches[index]["ran_away"]].append(index)
        return kinds

    def weights(self) -> np.ndarray:
        """Return each pair's weight, so that those with a runaway have their share of the run."""
        scored, timed = self._by_runaway(self.batches), self._by_runaway(self._pairs)
        kinds = [pair["ran_away"] for pair in self.pairs]
        weights = np.array([len(scored[kind]) / len(timed[kind]) for kind in kinds])
        return (weights / weights.max(initial=1)).reshape(-1, 1)

    @property
    def busy(self) -> list[BatchEntry]:
        """Return the pairs that must be timed again, since the machine was busy."""
        pairs = self.pairs
        queued = np.array([pair["queued_seconds"] for pair in pairs])
        return [pairs[number] for number in find_busy(self.seconds(), queued)]

    @property
    def stops_loops(self) -> bool:
        """Tell whether the variant decoded under the loop guard."""
        generated = any(sample["variant"].get("longest") for sample in self.samples)
        return generated and bool(self.setup.get("stop_loops"))

    @property
    def newly_stopped(self) -> int:
        """Return on how many samples `stop_loops` stopped the variant alone."""
        stops = ([s[side].get("stopped", False) for side in SIDES] for s in self.samples)
        return sum(after > before for before, after in stops)

    @property
    def model_labelled(self) -> float:
        """Return the share of the audio whose references a model wrote."""
        labelled = sum(sample["length"] for sample in self.samples if "model_labelled" in sample)
        return labelled and labelled / sum(sample["length"] for sample in self.samples)

    @property
    def parameter_count(self) -> int | None:
        """Return how many weights the variant has, or the baseline where that is not known."""
        before, after = self.setup["parameters"]
        return after or before

    def counts(self, side: SideName) -> np.ndarray:
        """Return one side's metric counts, such as errors and words, with a row per sample."""
        return np.array([sample[side]["counts"] for sample in self.samples], dtype=np.float64)

    def seconds(self) -> np.ndarray:
        """Return the baseline's and the variant's seconds for each timed batch."""
        seconds = [[pair["baseline_seconds"], pair["variant_seconds"]] for pair in self.pairs]
        return np.array(seconds, dtype=np.float64).reshape(-1, 2)

    def fair_seconds(self) -> np.ndarray:
        """Return `seconds` by their weights, with no credit for outputs that got shorter."""
        weights = self.weights()
        if not (pairs := self.pairs) or not all("longest_outputs" in pair for pair in pairs):
            return weights * self.seconds()
        first_token = weights[:, 0] * [pair["baseline_steps"][0] for pair in pairs]
        lengths = np.array([pair["longest_outputs"] for pair in pairs])
        return at_equal_lengths(weights * self.seconds(), first_token, lengths)

    def in_worse_index(self) -> "Measurements":
        """Return these measurements with the worse of the variant's two retrieval indexes first."""
        second, metric = np.array(self._other_index_counts(), dtype=np.float64), self.metric
        if not second.size:
            return self
        lead = metric.rate(second) - metric.rate(self.counts("variant"))
        if not (lead < 0 if metric.higher_is_better else lead > 0):
            return self
        samples = [
            sample | {"variant": _exchange_index_results(sample["variant"])}
            for sample in self.samples
        ]
        return replace(self, samples=samples)

    def evidence(self) -> Evidence:
        """Return what the gate judges. In retrieval, that is the variant's worse index."""
        return self.in_worse_index()._evidence()

    def _evidence(self) -> Evidence:
        groups = [sample["group"] for sample in self.samples]
        # Batches that shared a block share its luck, so they count as one pair.
        pairs: dict[Any, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for batch, seconds in zip(self.pairs, self.fair_seconds(), strict=True):
            pairs[batch.get("block", batch["index"])] += seconds
        untimed = obstacle("timing.enabled=false left it untimed", "time it, or set min_speedup=0")
        runaways_timed = not self.untimed_runaways()
        in_blocks = (
            self.setup.get("resident") == "one" and self.pair_count >= self.setup["timed_batches"]
        )
        is_complete = in_blocks or not self.untimed_first_batches()
        is_ready = len(self.samples) >= self.setup["samples"] or self.previous_look is not None
        return Evidence(
            metric=self.metric,
            baseline=self.counts("baseline"),
            variant=self.counts("variant"),
            groups=groups if any(groups) else None,
            planned=self.setup["samples"],
            finite=self.finite,
            pairs=np.array([*pairs.values()], dtype=np.float64).reshape(-1, 2),
            timing_complete=runaways_timed and is_complete,
            runaways_timed=runaways_timed,
            slowdown=self._slowdown(),
            untimed_because=None if self.setup["timed_batches"] else untimed,
            interpreted=self.setup["interpreted"],
            chance=self.setup["chance"],
            scores=self.scores,
            peak_bytes=self.peak_bytes,
            inputs=number_inputs([sample.get("input_hash") for sample in self.samples]),
            same_weights=self.setup.get("same_weights", False),
            inconclusive_reason=self._inconclusive_reason() if is_ready else None,
            trivial_score=self.trivial_score,
            runaway=self._worst_length_ratio(),
            busy=len(self.busy),
            previous_look=self.previous_look,
            simulated=self.setup.get("simulated", False),
            only_unpacked=self.setup.get("only_unpacked", False),
            second_index=self._other_index_counts() or None,
            shapes=self.shapes,
            awaits_probe=self.setup.get("probes_shapes", False) and self.shapes is None,
            pieces=pair_pieces(self.samples),
            stand_in=self._stand_in(),
            units=Units(**self.setup.get("units", {})),
            size=self.setup.get("sizes", [None])[-1],
            lengths=self._lengths(),
            repeats=self.setup["task"].get("repeats", 1),
        )

    def _slowdown(self) -> float:
        if not self.pair_count:
            return 1.0
        timed = np.average(self.seconds()[:, 1], weights=self.weights()[:, 0])
        return float(np.mean([batch["variant_seconds"] for batch in self.batches.values()]) / timed)

    def _lengths(self) -> list[list[int]] | None:
        samples = [sample for sample in self.samples if "written" in sample["variant"]]
        return [[sample[side]["written"] for side in SIDES] for sample in samples] or None

    def _stand_in(self) -> StandIn | None:
        labelled = [n for n, sample in enumerate(self.samples) if "model_labelled" in sample]
        if not labelled:
            return None
        checked = [sample for sample in self.samples if "reference_check" in sample]
        return StandIn(
            labelled,
            errors=sum(sample["reference_check"][0] for sample in checked),
            baseline_errors=sum(sample["baseline"]["counts"][0] or 0 for sample in checked),
            disagreements=sum(sample["reference_check"][1] for sample in checked),
            size_ratio=self.setup["reference_size"],
        )

    def _other_index_counts(self) -> list[list[float | None]]:
        scored = (sample["variant"] for sample in self.samples)
        return [entry["second_counts"] for entry in scored if "second_counts" in entry]

    def _worst_length_ratio(self) -> float:
        """Return the variant's longest possible outputs as a multiple of the baseline's tokens."""
        decoding = self.setup["task"].get("decoding", {})  # format 1 always decoded to its limit
        limit = decoding.get("max_new_tokens") or decoding.get("max_length") or 0
        longest = sum(sample["variant"].get("longest", limit) for sample in self.samples)
        return max(1.0, longest / max(1, sum(s["baseline"]["tokens"] for s in self.samples)))

    def _inconclusive_reason(self) -> str | None:
        loops = 0 if self.setup.get("stop_loops") == "named" else self.newly_stopped
        reason = join_reasons(
            *self.setup.get("obstacles", ()),
            _FLAKY if self.is_flaky else None,
            _LOOPS.format(count_of(loops, "sample")) if loops else None,
            _UNROUNDED if self.setup.get("unrounded") else None,
            self.inconclusive_reason,
            self._describe_uninformative_answers(),
            describe_unscored_decoding(self.pairs),
        )
        return reason or None

    def _describe_uninformative_answers(self) -> str | None:
        references = [sample["reference"] for sample in self.samples]
        before, after = ([sample[side]["value"] for sample in self.samples] for side in SIDES)
        if misfit := describe_misfit(self.metric, references):
            return misfit
        if is_one_answer(before):
            return ONE_ANSWER
        classes = self.setup.get("classes") or self.setup["task"].get("classes")
        if mix_up := describe_mixed_labels(references, before, classes):
            return mix_up
        return _IGNORES_INPUT if is_one_answer(after) else None


def _exchange_index_results(scored: Scored) -> Scored:
    return scored | {
        "value": scored["second_value"],
        "counts": scored["second_counts"],
        "second_value": scored["value"],
        "second_counts": scored["counts"],
    }


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Measurements:
        measurements = Measurements()
        try:
            for entry in self.entries():
                upgrade_measurements(entry)
                measurements.add(entry)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise EvalkitError(
                f"{self.path} is damaged: restore it, or remove its folder"
            ) from None
        return measurements

    def entries(self) -> list[Any]:
        return [parse_json(line, self.path) for line in self.whole_lines().splitlines()]

    def append(self, entry: Entry | Mapping[str, object]) -> None:
        line = json.dumps({"format_version": FORMAT_VERSION, **entry}, allow_nan=False) + "\n"
        with self.path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in (b"", b"\n"):
                file.truncate(len(self.whole_lines()))
            file.write(line.encode())
            file.flush()
            os.fsync(file.fileno())

    def whole_lines(self) -> bytes:
        """Return the file without the half line that a kill or a full disk can leave at its end."""
        raw = self.path.read_bytes() if self.path.exists() else b""
        return raw[: raw.rfind(b"\n") + 1]
