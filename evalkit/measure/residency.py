"""Whether both sides fit on the device at once, judged before any weight is loaded."""

import math
from dataclasses import dataclass

import transformers
from safetensors import SafetensorError, safe_open

from evalkit.errors import EvalkitError
from evalkit.job import Job, Variant
from evalkit.measure.loading import Source, quantizer_of
from evalkit.measure.sizes import published_files

# Room for activations, caches and libraries: a share of the weights, and a fixed part.
_WORKING_SHARE, _WORKING_BYTES = 0.2, 1 << 30


@dataclass(frozen=True)
class Needs:
    """Holds the bytes that the larger model needs alone, and that both sides need together."""

    largest_model: int
    both: int


def estimate_needs(job: Job, baseline: Source, variant: Source) -> Needs:
    sizes = [_weight_bytes(source) for source in (baseline, variant)]
    loaded = sizes[0] if variant is baseline else sum(sizes)
    sides = zip((job.baseline, job.variant), (baseline, variant), sizes, strict=True)
    copies = sum(size * _copied_share(swaps, source) for swaps, source, size in sides)
    return Needs(max(sizes), int(loaded + copies + _WORKING_SHARE * max(sizes) + _WORKING_BYTES))


def choose_residency(asked: str, needs: Needs, free: int) -> str:
    if needs.largest_model > free:
        raise EvalkitError(
            f"the model's weights take {needs.largest_model / 1e9:.1f} GB, and the device has "
            f"{free / 1e9:.1f} GB free: free some, or set a smaller dtype"
        )
    return asked if asked != "auto" else "both" if needs.both <= free else "one"


def _copied_share(variant: Variant, source: Source) -> float:
    """Return the memory that the swaps add, as a fraction of the plain weights' size."""
    size, on_gpu = source.task.setting.dtype.itemsize, source.task.setting.device.type == "cuda"
    # lossless packs weights on a CPU alone. A user's code is taken to copy the model.
    parts = [part for part in variant.parts if not (on_gpu and part.traits.role == "lossless")]
    each = [size if part.user_code else part.traits.bytes_per_weight for part in parts]
    return max(each, default=0) / size


def _weight_bytes(source: Source) -> int:
    """Return the size once loaded, when floats and unpacked weights take the run's dtype."""
    files, size = published_files(source.job.model.folder), source.task.setting.dtype.itemsize
    if not any(path.suffix == ".safetensors" for path in files):
        # A pickle does not say without being loaded, so take it for float32.
        return sum(path.stat().st_size for path in files) * size // 4
    config = source.task.setting.load(transformers.AutoConfig)
    total, unpacks = 0, quantizer_of(config) == "compressed-tensors"
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for name in (names := file.keys()):
                    part = file.get_slice(name)
                    kind, count = part.get_dtype(), math.prod(part.get_shape())
                    if unpacks and name.endswith("weight_packed"):
                        shape = name.replace("_packed", "_shape")  # or else two in each byte
                        count = int(file.get_tensor(shape).prod()) if shape in names else 2 * count
                    stored = {"I64": 8, "I32": 4, "I16": 2}.get(kind, 1)
                    is_float = unpacks or kind in ("F64", "F32", "F16", "BF16")
                    total += count * (size if is_float else stored)
        except SafetensorError:  # loading it will say what is wrong
            continue
    return total
