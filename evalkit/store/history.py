"""What has already been tried on a model and its data: runs, attempts and a search's samples.

All are kept by the content of the weights and of the samples. They guard an honest loop against
its own luck. docs/method.md gives the reasoning.
"""

import contextlib
import operator
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NotRequired

import numpy as np
from typing_extensions import TypedDict  # pydantic checks no other before Python 3.12

from evalkit.data.selection import select_samples
from evalkit.data.sources import hash_listing
from evalkit.files import digest
from evalkit.gate.budget import parse_budget, unit_of
from evalkit.gate.decision import decide
from evalkit.gate.excess import samples_to_prove
from evalkit.gate.lengths import parse_length_change
from evalkit.gate.metrics import find_metric
from evalkit.gate.sharing import share_of_attempt
from evalkit.gate.sizes import parse_size
from evalkit.gate.verdict import Verdict
from evalkit.job import LOSSLESS, SIDES, UNCHANGED, Job, Variant
from evalkit.store.entries import pieces_of
from evalkit.store.identity import measured_fields, variant_content
from evalkit.store.journal import Measurements
from evalkit.store.ledger import Ledger
from evalkit.store.results import ResultFolder
from evalkit.tags import FOUND, MACHINE, RUN

# Two files count as the same data if one's draw has any of this many samples of the other's.
_SKETCH = 16
# A sample's counts that differ by less, as a share or in all, differ by rounding alone.
_ROUNDING = 1e-4


class _Demand(TypedDict):
    """Hold one job's pass criteria: its metric and unit, and its limits."""

    scale: list[str]
    # A lower one is harder to meet.
    limits: list[float]


class _Attempt(TypedDict):
    number: int
    variant: str
    # A hash of its draw and counts. None if they were too few to prove anything; more may follow.
    # Until it is judged, it is a hash of where it is measured.
    outcome: str | None
    sketch: list[str]
    # A hash of its seconds, if they were what was in question.
    timing: str | None
    seeds: list[int]
    # Tells it from an equal attempt that an approval has struck out.
    serial: NotRequired[str]
    # All that it was asked, and what each later approval met that asked for less.
    demands: NotRequired[list[_Demand]]
    ended_for: NotRequired[list[list[_Demand]]]


@dataclass(frozen=True)
class _ShownRun:
    variant: str
    # A hash of what else decides its outputs, such as its helper files and the batch size.
    setting: str
    sketch: list[str]
    # None if it drew every sample.
    seed: int | None
    # If it was rejected: a hash of what was asked, and the loss that it was shown to have.
    failed: str | None
    scale: list[str]
    least_loss: float | None

    def is_ruled_out(self, job: Job) -> bool:
        """Return whether its rejection holds for this job too, which may ask for less."""
        if self.failed is None:
            return False
        if self.failed == _hash_criteria(job):
            return True
        if self.least_loss is None or self.scale != _metric_and_unit(job):
            return False
        return self.least_loss > parse_budget(job.criteria.budget, find_metric(job.metric)).amount


class Runs:
    """Record the variants that `run` shows, among which a user may pick the luckiest."""

    def __init__(self, jobs: Sequence[Job], out: Path) -> None:
        self._out = out
        # The data is read now, as it may be gone or changed when a row ends.
        draws = {_draw_key(job): job for job in jobs}
        self._sketches = {name: _hash_samples(job)[:_SKETCH] for name, job in draws.items()}

    def note(self, job: Job, measured: Measurements, verdict: Verdict, least: float | None) -> None:
        """Record one row in the history. `least` is the lower bound of its loss."""
        if not measured.samples or not measured.evidence().finite:
            return
        without_variant = replace(job, variant=UNCHANGED)
        setting = digest(
            measured_fields(without_variant, without=FOUND | MACHINE | RUN),
            [asdict(measured.dependencies), variant_content(job.baseline)],
            [job.batch_size, job.backend],
            # One address may serve one model after another.
            job.variant.is_remote and measured.counts("variant").tolist(),
        )
        shown = _ShownRun(
            variant=digest(variant_content(job.variant)),
            setting=setting,
            sketch=self._sketches[_draw_key(job)],
            seed=job.data.seed if job.data.limit else None,
            failed=_hash_criteria(job) if verdict is Verdict.REJECTED else None,
            scale=_metric_and_unit(job),
            least_loss=least if verdict is Verdict.REJECTED else None,
        )
        _ledger_of_runs(job, self._out).add_with_fallback(asdict(shown))


class Attempts:
    """Number one variant's attempt at these jobs, among those since the last approval."""

    def __init__(self, jobs: Sequence[Job], out: Path) -> None:
        self._jobs, self._ledger = jobs, Ledger("attempts", _Attempt, jobs[0].cache_dir, out)
        sample_hashes = [*map(_hash_samples, jobs)]
        self._sample_hashes = {sample_hash for drawn in sample_hashes for sample_hash in drawn}
        self._sketch = [sample_hash for drawn in sample_hashes for sample_hash in drawn[:_SKETCH]]
        self._variant = digest(variant_content(jobs[0].variant))
        self._seeds = [job.data.seed for job in jobs]
        self._is_harmless = _is_lossless(jobs[0].variant)
        self._counted: list[_Attempt] = []
        self._reserved: list[_Attempt] = []
        self._demands = [*map(_demand_of, jobs)]
        # How many variants share the error rate with this one, because `run` has shown them.
        self.rivals = _count_rivals(jobs, sample_hashes, out)

    def share(self, number: int) -> float:
        """Return the share of the error rate that the attempt of that number may spend."""
        return share_of_attempt(number, self._jobs[0].criteria.attempts, self.rivals)

    def next_number(self) -> int:
        with self._ledger.locked():
            return _next_number(self._standing_attempts())

    @contextlib.contextmanager
    def reserving(self, folders: Sequence[ResultFolder], joins: int | None) -> Iterator[None]:
        """Hold a number while these are measured, since a stopped run has shown its samples too.

        It stays used up unless `count` follows, in this command or in one that resumes it.
        """
        place = digest([folder.path.absolute().with_name(folder.stem) for folder in folders])
        samples_before, added = _count_samples(folders), list[_Attempt]()
        try:
            with self._ledger.locked():
                earlier = self._standing_attempts()
                resumed = [a for a in earlier if a["outcome"] == place and samples_before]
                if not resumed:
                    added.append(self._new_attempt(joins or _next_number(earlier), place))
                    self._ledger.change(add=added)
                self._reserved = added or [max(resumed, key=lambda attempt: attempt["number"])]
            yield
        except BaseException:
            if _count_samples(folders) == samples_before:
                with self._ledger.locked():
                    self._ledger.change(strike=added)
            raise

    def count(
        self, measured: Sequence[Measurements], could_pass: bool, joins: int | None = None
    ) -> int:
        """Return this attempt's number. A repeat keeps its own; one that cannot pass uses none.

        A search's later finalist `joins` the number of its first.
        """
        outcome = digest(
            [[[s[side]["counts"] for side in SIDES] for s in run.samples] for run in measured],
            [run.dependencies.files for run in measured],
            [job.draw.fingerprint for job in self._jobs],
        )
        seconds = [*map(_deciding_timings, self._jobs, measured)] if could_pass else []
        timing = digest(seconds) if any(seconds) else None
        with self._ledger.locked():
            entries = self._standing_attempts()
            earlier = [a for a in entries if a not in self._reserved]
            reserved = [a["number"] for a in entries if a not in earlier]
            next_free = min([_next_number(earlier), *reserved])
            # A small draw may grow. Another small draw is another chance to be lucky.
            same = [a for a in earlier if a["variant"] == self._variant]
            same = [a for a in same if a["seeds"] == self._seeds]
            same = [a for a in same if a["outcome"] in (outcome, None)]
            same = [a for a in same if a["timing"] in (timing, None) or timing is None]
            number = max(a["number"] for a in same) if same else joins or next_free
            if could_pass:
                final_outcome = (
                    outcome if all(map(_has_enough_samples, self._jobs, measured)) else None
                )
                kept = timing or next((a["timing"] for a in same), None)
                asked = [demand for a in same for demand in a.get("demands", [])]
                asked += [demand for demand in self._demands if demand not in asked]
                attempt = self._new_attempt(number, final_outcome)
                self._counted = [attempt | {"timing": kept, "demands": asked}]
                self._is_harmless |= all(map(_has_baseline_counts, measured))
                self._ledger.change(add=self._counted, strike=same)
            self._ledger.change(strike=self._reserved)
        return number

    def reset(self) -> None:
        """Start the count anew after an approval, for all later attempts that ask for no more.

        A variant that could not have failed on accuracy says nothing of the others that did. Its
        approval leaves their attempts standing, and uses none up.
        """
        with self._ledger.locked():
            ended = self._counted if self._is_harmless else self._standing_attempts()
            kept = [
                attempt | {"ended_for": [*attempt.get("ended_for", []), self._demands]}
                for attempt in ended
                if not _covers(self._demands, attempt.get("demands", []))
            ]
            self._ledger.change(add=kept, strike=ended)

    def _new_attempt(self, number: int, outcome: str | None) -> _Attempt:
        return _Attempt(
            number=number, variant=self._variant, outcome=outcome, sketch=self._sketch,
            timing=None, seeds=self._seeds, serial=uuid.uuid4().hex, demands=self._demands,
        )  # fmt: skip

    def _standing_attempts(self) -> list[_Attempt]:
        return [
            attempt
            for attempt in self._ledger.read()
            if self._sample_hashes.intersection(attempt["sketch"])
            and not any(_covers(met, self._demands) for met in attempt.get("ended_for", []))
        ]


def _count_samples(folders: Sequence[ResultFolder]) -> int:
    return sum(len(folder.journal.read().samples) for folder in folders)


def _demand_of(job: Job) -> _Demand:
    criteria = job.criteria
    budget = parse_budget(criteria.budget, find_metric(job.metric)).amount
    limits = [budget, float(criteria.rule == "exact"), -criteria.confidence, -criteria.min_speedup]
    limits += [float(criteria.groups == "fixed"), float(job.shapes == "tested")]
    limits.append(-1 / criteria.max_memory if criteria.max_memory else 0.0)
    limits.append(-1 / parse_size(criteria.max_size) if criteria.max_size else 0.0)
    change = criteria.max_length_change
    limits.append(-1 / (1 + parse_length_change(change)) if change else 0.0)
    return _Demand(scale=_metric_and_unit(job), limits=limits)


def _covers(met: list[_Demand], asked: list[_Demand]) -> bool:
    """Tell whether each demand in `asked` follows from one at least as strict in `met`."""

    def implies(one: _Demand, other: _Demand) -> bool:
        is_as_hard = all(map(operator.le, one["limits"], other["limits"]))
        return one["scale"] == other["scale"] and is_as_hard

    return all(any(implies(one, other) for one in met) for other in asked)


def _count_rivals(jobs: Sequence[Job], sample_hashes: Sequence[list[str]], out: Path) -> int:
    """Count the other variants that `run` has shown on any job's weights and samples."""
    variant, counts = digest(variant_content(jobs[0].variant)), []
    variants: set[str] = set()
    for job, drawn in zip(jobs, map(set, sample_hashes), strict=True):
        with (ledger := _ledger_of_runs(job, out)).locked():
            rows = [_ShownRun(**entry) for entry in ledger.read()]
        tries = set()
        for row in rows:
            if drawn.isdisjoint(row.sketch) or row.is_ruled_out(job):
                continue
            # A seed can be picked for its luck only if the approval too draws a part of the data.
            seed = row.seed if job.data.limit and row.seed is not None else job.data.seed
            tries.add((row.variant, row.setting, seed))
        names = {name for name, _, _ in tries}
        counts.append(len(tries) - (variant in names))
        variants |= names
    # A suite shows each variant once for each check, and that is one try.
    return max(*counts, len(variants - {variant}))


def _checkpoint_fingerprint(job: Job) -> str:
    """Return the checkpoint's fingerprint, which ends that of a model object loaded from it."""
    return job.model.fingerprint.rpartition("+")[2]


def _draw_key(job: Job) -> str:
    return digest(_checkpoint_fingerprint(job), job.data.source, job.draw.fingerprint)


def _metric_and_unit(job: Job) -> list[str]:
    return [job.metric, unit_of(job.criteria.budget)]


def _hash_criteria(job: Job) -> str:
    criteria = job.criteria
    limits = criteria.max_memory, criteria.max_size, criteria.max_length_change
    return digest(job.metric, criteria.budget, criteria.rule, criteria.min_speedup, *limits)


def _is_lossless(variant: Variant) -> bool:
    lossless = {step.swap for step in LOSSLESS.steps}
    return not variant.checkpoint and all(
        step.swap in lossless or step.traits.exact or step.traits.stops_loops
        for step in variant.parts
    )


def _has_baseline_counts(measured: Measurements) -> bool:
    if not measured.samples or measured.metric.whole_set:  # no counts can tell
        return False
    before, after = map(measured.counts, SIDES)
    return np.allclose(before, after, rtol=_ROUNDING, atol=_ROUNDING)


def _hash_samples(job: Job) -> list[str]:
    """Return the hashes of the source, which all draws share, and then of this draw's samples."""
    source = hash_listing(job.data) or job.data.source
    drawn = sorted(sample.digest for sample in select_samples(job.data, job.cache_dir).samples)
    return [digest(_checkpoint_fingerprint(job), part)[:16] for part in (source, *drawn)]


def _deciding_timings(job: Job, measured: Measurements) -> Any:
    """Return its seconds if accuracy passed and speed counts, as timing anew is a new attempt."""
    if measured.busy or not measured.pairs:
        return None
    judgement = decide(
        measured.evidence(), job.criteria.with_error_share(share_of_attempt(1, None))
    )
    is_open = judgement.accuracy_verdict is Verdict.APPROVED and job.criteria.min_speedup > 0
    return measured.seconds().tolist() if is_open else None


def _next_number(earlier: list[_Attempt]) -> int:
    return 1 + max((attempt["number"] for attempt in earlier), default=0)


def _has_enough_samples(job: Job, measured: Measurements) -> bool:
    if not measured.samples or job.criteria.rule == "exact" or measured.metric.logarithmic:
        return True
    budget = parse_budget(job.criteria.budget, measured.metric)
    pieces = sum(len(pieces_of(sample["baseline"])) for sample in measured.samples)
    return pieces >= samples_to_prove(budget.rate, job.criteria.confidence)


def find_searched(job: Job, out: Path, only_cached: bool = False) -> set[str]:
    """Return the hashes of the samples on which tries or a search have tuned this model."""
    with (ledger := _ledger_of_searched(job, out)).locked():
        return set(ledger.read_cache() if only_cached else ledger.read())


def note_searched(job: Job, out: Path, sample_hashes: Iterable[str]) -> None:
    with (ledger := _ledger_of_searched(job, out)).locked():
        ledger.change(add=sample_hashes)


def _ledger_of_searched(job: Job, out: Path) -> Ledger:
    return Ledger(f"searched-{_checkpoint_fingerprint(job)}", str, job.cache_dir, out)


def _ledger_of_runs(job: Job, out: Path) -> Ledger:
    return Ledger(f"runs-{_checkpoint_fingerprint(job)}", _ShownRun, job.cache_dir, out)
