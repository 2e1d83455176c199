"""Stores the key-value cache in 8 or 4 bits for each value.

Attention reads every token back from the cache, the newest too. One pass over a text therefore
gives what decoding it would, and so every call gets a cache, even one that asked for none.
"""

import functools
import inspect
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor
from transformers import cache_utils

from evalkit.swaps.decoding import find_cache, halves_of
from evalkit.swaps.errors import MisfitError
from evalkit.swaps.loops import require_generating
from evalkit.swaps.swap import CallCounter, Coverage
from evalkit_kernels.kv_cache import pack_states, unpack_states


def kv_cache(model: Any, bits: Literal[8, 4], group: Literal[16, 32, 64, 128]) -> Coverage:
    model = require_generating(model)
    if hasattr(model, "evalkit_cache_bits"):
        raise MisfitError("the cache is quantized already: leave one of the two out")
    coverage = Coverage()
    coding = _Coding(bits, group, coverage.add("the key-value cache"), coverage.notes)
    model.evalkit_cache_bits = bits
    model.register_forward_pre_hook(functools.partial(_give_cache, coding), with_kwargs=True)
    return coverage


@dataclass
class _Coding:
    bits: int
    group: int
    counter: CallCounter
    notes: list[str]
    # For each layer, one token's bytes as they come and as they are stored.
    sizes: dict[int, list[int]] = field(default_factory=dict)

    def note_size(self, layer: int, *pairs: list[Tensor]) -> None:
        self.sizes[layer] = [sum(states[0, :, 0].nbytes for states in pair) for pair in pairs]
        before, after = map(sum, zip(*self.sizes.values(), strict=True))
        self.notes[:] = [f"scored through the cache, of {before:,} -> {after:,} bytes per token"]


class _PackedCache(cache_utils.DynamicCache):
    """Holds bytes, which its layers append, crop and reorder as they would floats."""

    coding: _Coding

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        coding, states = self.coding, [keys, values]
        groups = [math.gcd(x.shape[-1], coding.group) for x in states]
        packed = [pack_states(x, coding.bits, n) for x, n in zip(states, groups, strict=True)]
        coding.counter.count()
        if layer not in coding.sizes:
            coding.note_size(layer, states, packed)
        stored = zip(super().update(*packed, layer, *args, **kwargs), groups, strict=True)
        return tuple(unpack_states(x, coding.bits, n, keys.dtype) for x, n in stored)


def _give_cache(coding: _Coding, model: Any, args: Any, inputs: dict[str, Any]) -> Any:
    """Make a call use a packed cache, and add one if it has none."""
    if (cache := find_cache(inputs)[1]) is None:
        make = functools.partial(cache_utils.DynamicCache, config=model.config)
        has_encoder = model.config.is_encoder_decoder
        cache = cache_utils.EncoderDecoderCache(make(), make()) if has_encoder else make()
        is_renamed = "cache" in inspect.signature(type(model).forward).parameters
        inputs = inputs | {"cache" if is_renamed else "past_key_values": cache, "use_cache": True}
    half = halves_of(cache)[0]  # cross-attention reads its half directly, so that stays in floats
    if type(half) is cache_utils.DynamicCache and not half.get_seq_length():
        half.__class__, half.coding = _PackedCache, coding
    if not isinstance(half, _PackedCache):
        raise MisfitError(
            f"kv_cache starts from an empty DynamicCache, and was given a {type(half).__name__}: "
            "leave out cuda_graphs, or any cache of your own"
        )
    return args, inputs
