"""Measures how much evidence some samples hold, before any model has run on them."""

from dataclasses import dataclass

import numpy as np

from evalkit.data.sample import Sample
from evalkit.gate.stand_ins import VISIBLE_SHARE
from evalkit.gate.units import SECOND, Units
from evalkit.job import Job


@dataclass(frozen=True)
class DataSize:
    """Each list has an entry for each sample that repeats no other, and is not blank."""

    samples: int
    lengths: list[float]
    pieces: list[int]
    groups: list[str | None]
    # Whether a model writes its reference.
    labelled: list[bool]
    units: Units

    @property
    def visible(self) -> np.ndarray:
        """Return the share of each sample's loss that will show."""
        return np.where(self.labelled, VISIBLE_SHARE, 1.0)

    @property
    def mean_visible(self) -> float:
        return float(np.average(self.visible, weights=self.pieces))


def measure_size(job: Job, samples: list[Sample]) -> DataSize:
    distinct = {s.input_key: s for s in samples if str(s.reference).strip()}.values() or samples
    return DataSize(
        samples=len(samples),
        lengths=[sample.length for sample in distinct],
        pieces=[sample.pieces for sample in distinct],
        groups=[sample.group_or_recording for sample in distinct],
        labelled=[job.data.has_reference_model and s.lacks_reference for s in distinct],
        units=name_units(job, samples),
    )


def name_units(job: Job, samples: list[Sample]) -> Units:
    data, mean_length = job.data, sum(sample.length for sample in samples) / len(samples)
    if "audio" in samples[0].input:
        has_speakers = any(sample.group for sample in samples)
        return Units(SECOND, mean_length, "speaker" if has_speakers else "recording")
    if data.is_stream:
        return Units("token", mean_length)
    if data.is_harness:
        return Units("document")
    return Units("image" if "image" in data.file_parts else "sample")
