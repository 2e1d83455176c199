"""Keeps a search's samples apart from those that confirm its winner."""

from collections import Counter

from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError
from evalkit.files import digest


def split_samples(samples: list[Sample], share: float, seed: int) -> dict[str, list[Sample]]:
    """Whole groups go to one part, unless there are too few to come near the share."""
    wanted, keys = share * len(samples), [*map(_name_source, samples)]
    for names in ([s.group or key for s, key in zip(samples, keys, strict=True)], keys):
        sizes, chosen, count = Counter(names), set(), 0
        for name in sorted(sizes, key=lambda name: digest("split", seed, name)):
            if count < wanted and count + sizes[name] <= min(1.5 * wanted + 1, len(samples) - 1):
                chosen.add(name)
                count += sizes[name]
        if count >= max(1, wanted / 2):
            confirm = [s for s, name in zip(samples, names, strict=True) if name not in chosen]
            held = {sample.input_key for sample in confirm}
            if search := [sample for sample in samples if sample.input_key not in held]:
                return {"search": search, "confirm": confirm}
    raise EvalkitError(f"{len(samples):,} samples are too few to search on and confirm: give more")


def _name_source(sample: Sample) -> str:
    """A row stays in its part under any prompt, so that trying prompts uses up no more rows."""
    if sample.same_as or sample.row_hash in ("", sample.sample_hash):
        return sample.input_key
    return sample.row_hash
