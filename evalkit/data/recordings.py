"""Cuts long recordings at pauses: into parts to time and resume by, or into a model's windows."""

import itertools
import math
from dataclasses import replace

import numpy as np

from evalkit.data.audio import read_audio
from evalkit.data.sample import WINDOW_SECONDS, Sample
from evalkit.files import digest

# A longer recording is always cut, as a run could neither be timed nor resumed within it.
_LONGEST_WHOLE_SECONDS = 15 * 60
_SHORTEST_PART_SECONDS, _LONGEST_PART_SECONDS = 60, 5 * 60
# This many parts leave enough to time, even after a search has taken its share.
ENOUGH_PARTS = 12
# A cut goes to the quietest moment among the last seconds that the limit allows.
_PART_SLACK_SECONDS, _WINDOW_SLACK_SECONDS = 20, 8
_PAUSE_SECONDS, _RATE = 0.4, 8000


def cut_recordings(rows: list[Sample], batch_size: int, least_batches: int) -> list[Sample]:
    """Return the rows, with those cut that are too long, or too few to fill `least_batches`."""
    long_rows = [row for row in rows if row.pieces > 1]
    batches = len(long_rows) + math.ceil((len(rows) - len(long_rows)) / batch_size)
    part_seconds = sum(row.length for row in long_rows) / ENOUGH_PARTS
    part_seconds = min(max(part_seconds, _SHORTEST_PART_SECONDS), _LONGEST_PART_SECONDS)
    longest_whole = _LONGEST_WHOLE_SECONDS if batches >= least_batches else 1.5 * part_seconds
    samples = []
    for row in rows:
        if row.length > longest_whole:
            even = row.length / round(row.length / part_seconds)
            samples += _cut(row, even + _PART_SLACK_SECONDS / 2, _PART_SLACK_SECONDS)
        elif row.pieces > 1:
            samples.append(replace(row, spans=_hash_stretches(row, 0, row.length)))
        else:
            samples.append(row)
    return samples


def cut_into_windows(sample: Sample) -> list[Sample]:
    """Return the sample in windows that Whisper hears at once, and which can share a batch."""
    if sample.length <= WINDOW_SECONDS:
        return [sample]
    return _cut(sample, WINDOW_SECONDS, _WINDOW_SLACK_SECONDS)


def excerpt(row: Sample, start: float, end: float) -> Sample:
    """Return those seconds of a recording as a sample, which has no reference yet."""
    offset = row.input.get("start", 0)
    return replace(
        row,
        id=f"{row.id} from {start:.0f} s",
        input=row.input | {"start": offset + start, "end": offset + end},
        reference=None,
        length=end - start,
        digest=digest(row.digest, start, end),
        shown=f"{row.input['audio']}, {offset + start:.1f} to {offset + end:.1f} s",
        row_hash="",
        spans=_hash_stretches(row, start, end),
        whole=row,
    )


def _cut(row: Sample, longest: float, slack: float) -> list[Sample]:
    cuts = [0.0]
    while row.length - cuts[-1] > longest:
        latest = min(cuts[-1] + longest, row.length - slack)  # so that no sliver is left
        cuts.append(_find_pause(excerpt(row, latest - slack, latest)) + latest - slack)
    return [excerpt(row, *ends) for ends in itertools.pairwise([*cuts, row.length])]


def _find_pause(sample: Sample) -> float:
    """Return the seconds from its start to the middle of its quietest moment."""
    energy = np.cumsum(listen(sample, _RATE).astype(np.float64) ** 2)
    width = round(_PAUSE_SECONDS * _RATE)
    if len(energy) <= width:  # a manifest may claim a little more than the file holds
        return sample.length / 2
    return round((int(np.argmin(energy[width:] - energy[:-width])) + width / 2) / _RATE, 2)


def listen(sample: Sample, rate: int) -> np.ndarray:
    clip = sample.input
    span = {key: clip[key] for key in ("start", "end", "channel") if key in clip}
    return read_audio(clip["audio"], rate, **span)


def _hash_stretches(row: Sample, start: float, end: float) -> tuple[str, ...]:
    """Mark a span by the moments of a fixed grid, so that it is known under any other cuts."""
    moments = range(math.ceil(start / WINDOW_SECONDS), math.ceil(end / WINDOW_SECONDS))
    return tuple(digest(row.digest, moment)[:10] for moment in moments)
