"""What has already been tried on a model and its data: a search's samples, and attempts to pass.

Both are kept in the cache, by the content of the weights and of the samples. They guard an honest
loop against its own luck. docs/method.md gives the reasoning.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock

from evalkit.data.selection import select_samples
from evalkit.data.sources import hash_listing
from evalkit.errors import EvalkitError
from evalkit.files import digest, read_json, write_json
from evalkit.gate.budget import parse_budget
from evalkit.gate.decision import decide
from evalkit.gate.excess import samples_to_prove
from evalkit.gate.sharing import share_of_attempt
from evalkit.gate.verdict import Verdict
from evalkit.job import SIDES, Job
from evalkit.store.identity import variant_content
from evalkit.store.journal import Measurements

# Two files count as the same data if one's draw has any of this many samples of the other's.
_SKETCH = 16


@dataclass(frozen=True)
class _Attempt:
    number: int
    variant: str
    # Of its draw and its counts. None if they were too few to prove anything, and more may follow.
    outcome: str | None
    sketch: list[str]
    # Of its seconds, if they were what was in question.
    timing: str | None = None
    seeds: list[int] | None = None


class Attempts:
    """Numbers one variant's try at these jobs, among those since the last approval."""

    def __init__(self, jobs: Sequence[Job], out: Path) -> None:
        # How many variants share the error rate with this one, because `run` has shown them.
        self.rivals = 0
        self._jobs, self._path = jobs, Path(jobs[0].cache_dir, "history", "attempts.json")
        marks = [*map(_mark_data, jobs)]
        self._marks = {mark for own in marks for mark in own}
        self._sketch = [mark for own in marks for mark in own[:_SKETCH]]

    def share(self, number: int) -> float:
        """Return the share of the error rate that the attempt of that number may spend."""
        return share_of_attempt(number, self._jobs[0].criteria.attempts) / (1 + self.rivals)

    def next_number(self) -> int:
        with _opened(self._path) as attempts:
            return _next_number(self._earlier(attempts))

    def count(self, measured: Sequence[Measurements], could_pass: bool) -> int:
        """This try's number. A repeat keeps its own, and one that could not pass uses none up."""
        variant = digest(variant_content(self._jobs[0].variant))
        outcome = digest(
            [[[s[side]["counts"] for side in SIDES] for s in own.samples] for own in measured],
            [own.dependencies.files for own in measured],
            [job.data.fingerprint for job in self._jobs],
        )
        seconds = [*map(_unsettled_timing, self._jobs, measured)] if could_pass else []
        timing = digest(seconds) if any(seconds) else None
        seeds = [job.data.seed for job in self._jobs]
        with _opened(self._path) as attempts:
            earlier = self._earlier(attempts)
            # A small draw may grow. Another small draw is another chance to be lucky.
            same = [a for a in earlier if a.variant == variant and a.seeds == seeds]
            same = [a for a in same if a.outcome in (outcome, None)]
            same = [a for a in same if a.timing in (timing, None) or timing is None]
            number = max(a.number for a in same) if same else _next_number(earlier)
            if could_pass:
                known = outcome if all(map(_can_prove, self._jobs, measured)) else None
                kept = timing or next((a.timing for a in same), None)
                attempts[:] = [own for own in attempts if _Attempt(**own) not in same]
                attempts.append(asdict(_Attempt(number, variant, known, self._sketch, kept, seeds)))
        return number

    def reset(self) -> None:
        with _opened(self._path) as attempts:
            attempts[:] = [own for own in attempts if self._marks.isdisjoint(own["sketch"])]

    def _earlier(self, attempts: list[Any]) -> list[_Attempt]:
        return [_Attempt(**own) for own in attempts if not self._marks.isdisjoint(own["sketch"])]


def _mark_data(job: Job) -> list[str]:
    """First its source, which every draw has in common, and then the samples of this draw."""
    source = hash_listing(job.data) or job.data.source
    drawn = sorted(sample.digest for sample in select_samples(job.data, job.cache_dir).samples)
    return [digest(job.model.fingerprint, own)[:16] for own in (source, *drawn)]


def _unsettled_timing(job: Job, measured: Measurements) -> Any:
    """Its seconds, if only they kept it from passing: to time it afresh is to try again."""
    if measured.busy or not measured.pairs:
        return None
    decision = decide(measured.evidence(), job.criteria.sharing(share_of_attempt(1, None)))
    is_open = decision.accuracy.verdict is Verdict.APPROVED and job.criteria.min_speedup > 0
    return measured.seconds().tolist() if is_open else None


def _next_number(earlier: list[_Attempt]) -> int:
    return 1 + max((attempt.number for attempt in earlier), default=0)


def _can_prove(job: Job, measured: Measurements) -> bool:
    if not measured.samples or job.criteria.rule == "exact" or measured.metric.logarithmic:
        return True
    budget = parse_budget(job.criteria.budget, measured.metric)
    return len(measured.samples) >= samples_to_prove(budget.rate, job.criteria.confidence)


def find_searched(job: Job, out: Path) -> set[str]:
    """The marks of the samples on which a search has tuned a variant of this model."""
    with _opened(_searched_path(job)) as marks:
        return set(marks)


def note_searched(job: Job, out: Path, marks: Iterable[str]) -> None:
    with _opened(_searched_path(job)) as known:
        known[:] = sorted({*known, *marks})


def _searched_path(job: Job) -> Path:
    return Path(job.cache_dir, "history", f"searched-{job.model.fingerprint}.json")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[list[Any]]:
    """A stored list, locked, and written back if it changed."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            before = read_json(path)["entries"] if path.exists() else []
            yield (entries := list(before))
            if entries != before:
                write_json(path, {"entries": entries})
    except OSError as error:
        raise EvalkitError(
            f"earlier tries cannot be counted in {path.parent} ({error.strerror}): set cache_dir"
        ) from None
