"""The batches of a run, fixed by the seed before anything is measured."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from evalkit.data.sample import Sample
from evalkit.files import digest
from evalkit.gate.speed import MIN_PAIRS

# Samples between looks: few at first, so that a ruinous variant costs little.
_FIRST_LOOKS = (16, 16, 32)
_LATER_LOOKS = 64
_BLOCK_BYTES = 4 << 30


@dataclass(frozen=True)
class Batch:
    index: int
    samples: list[Sample]

    @property
    def size(self) -> float:
        return sum(max(sample.length, 1) for sample in self.samples)


def usual_batch(batches: list[Batch]) -> Batch:
    """Return the batch of median size."""
    return sorted(batches, key=lambda batch: batch.size)[len(batches) // 2]


def plan_looks(
    samples: list[Sample], batch_size: int, longest_batched: float, blocks: int | None = None
) -> list[list[Batch]]:
    """Split shuffled samples into looks of batches: small ones first, or `blocks` equal ones."""
    looks: list[list[Batch]] = []
    start, numbers = 0, itertools.count()
    # Each family should fill a batch or two of every look.
    later = max(_LATER_LOOKS, 2 * batch_size * (len({sample.family for sample in samples}) - 1))
    sizes: Iterable[int] = itertools.chain(_FIRST_LOOKS, itertools.repeat(later))
    if blocks:
        each, remainder = divmod(math.ceil(len(samples) / batch_size), blocks)
        sizes = [batch_size * (each + (number < remainder)) for number in range(blocks)]
    for wanted in sizes:
        if start >= len(samples):
            break
        size = math.ceil(wanted / batch_size) * batch_size
        if not blocks:  # a long recording fills a look sooner, so that an interruption loses little
            filled = itertools.accumulate(s.pieces for s in samples[start : start + size])
            size = min(size, 1 + sum(pieces < size for pieces in filled))
        look = sorted(samples[start : start + size], key=lambda sample: sample.length)
        short = [s for s in look if s.length <= longest_batched and s.pieces == 1]
        groups = []
        for family in dict.fromkeys(sample.family for sample in short):
            members = [sample for sample in short if sample.family == family]
            groups += [members[i : i + batch_size] for i in range(0, len(members), batch_size)]
        groups += [[sample] for sample in look[len(short) :]]
        # Shuffled, or the timed batches would end on a look's shortest.
        groups.sort(key=lambda group: digest(len(looks), [sample.id for sample in group]))
        looks.append([Batch(next(numbers), group) for group in groups])
        start += size
    return looks


def count_blocks(pairs: int, kept_bytes: int = 0) -> int:
    """Return how many pairs of blocks to run: an even number, of about four timed batches each."""
    # `kept_bytes` is the size of the outputs that must wait for the other side's.
    return max(MIN_PAIRS, pairs // 8 * 2, 2 * math.ceil(kept_bytes / _BLOCK_BYTES / 2))


def fullest(batches: list[Batch]) -> Batch:
    """Return the batch that is largest once padded."""
    return max(batches, key=lambda batch: len(batch.samples) * batch.samples[-1].length)
