"""Keeps a search's samples apart from those that confirm its winner."""

from collections import Counter

from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError
from evalkit.files import digest


def split_samples(samples: list[Sample], share: float, seed: int) -> dict[str, list[Sample]]:
    """Split into search and confirm, by whole groups unless too few come near the share."""
    wanted, keys = share * len(samples), [*map(_row_key, samples)]
    for names in (
        [s.group_or_recording or key for s, key in zip(samples, keys, strict=True)],
        keys,
    ):
        sizes, chosen, count = Counter(names), set(), 0
        for name in sorted(sizes, key=lambda name: digest("split", seed, name)):
            if count < wanted and count + sizes[name] <= min(1.5 * wanted + 1, len(samples) - 1):
                chosen.add(name)
                count += sizes[name]
        if count >= max(1, wanted / 2):
            confirm = [s for s, name in zip(samples, names, strict=True) if name not in chosen]
            confirm_keys = {sample.input_key for sample in confirm}
            if search := [sample for sample in samples if sample.input_key not in confirm_keys]:
                return {"search": search, "confirm": confirm}
    raise EvalkitError(f"{len(samples):,} samples are too few to search on and confirm: give more")


def _row_key(sample: Sample) -> str:
    """Return a key that no prompt changes, so that trying prompts uses up no more rows."""
    if sample.same_as or sample.row_hash in ("", sample.sample_hash):
        return sample.input_key
    return sample.row_hash
