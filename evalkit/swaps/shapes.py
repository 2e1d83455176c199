"""Notes the shapes that a model is called with, and holds a shipped model to them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from evalkit.swaps.decoding import find_cache
from evalkit.swaps.errors import EvalkitError

# The least and the greatest of each size that was seen: `rows`, the input's `length`, and the
# `position` that decoding has reached. A size that is missing was never seen.
Limits = dict[str, list[int]]
MAIN_INPUTS = ("input_ids", "inputs_embeds", "input_values", "input_features", "pixel_values")


def watch_shapes(model: Any, see: Callable[[dict[str, int]], None]) -> RemovableHandle:
    """Give `see` the sizes of each call. An encoder-decoder model is watched at its encoder."""
    config = getattr(model, "config", None)
    is_whisper = getattr(config, "model_type", None) == "whisper"
    if getattr(config, "is_encoder_decoder", False):
        model = model.get_encoder()

    def before(_model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        given = (*map(kwargs.get, MAIN_INPUTS), *args)
        main = next((value for value in given if isinstance(value, torch.Tensor)), None)
        if main is None or main.ndim < 2:
            return
        rows, length = main.shape[:2]
        cache = find_cache(kwargs)[1]
        if past := int(cache.get_seq_length()) if cache is not None else 0:
            see({"rows": rows, "position": past + length})
        elif main.ndim > 3 or is_whisper:  # the size of an image or a window is fixed
            see({"rows": rows})
        else:
            see({"rows": rows, "length": length})

    return model.register_forward_pre_hook(before, with_kwargs=True)


def widen(limits: Limits, sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        least, most = limits.get(name, (size, size))
        limits[name] = [min(least, size), max(most, size)]


def is_within(limits: Limits, sizes: dict[str, int]) -> bool:
    return all(
        name in limits and limits[name][0] <= size <= limits[name][1]
        for name, size in sizes.items()
    )


def describe_limits(limits: Limits) -> list[str]:
    return [
        f"{name} {least:,}" if least == most else f"{name} {least:,} to {most:,}"
        for name, (least, most) in limits.items()
    ]


def refuse_other_shapes(model: nn.Module, tested: list[Limits]) -> None:
    """Make the model raise on a call that lies within none of these limits, if there are any."""
    if tested:
        watch_shapes(model, functools.partial(_refuse, tested))


def _refuse(tested: list[Limits], sizes: dict[str, int]) -> None:
    if any(is_within(limits, sizes) for limits in tested):
        return
    given = " and ".join(f"{name} {size:,}" for name, size in sizes.items())
    allowed = ", or ".join(" and ".join(describe_limits(limits)) for limits in tested)
    raise EvalkitError(
        f"this call has {given}, but the model was approved with shapes=tested, for {allowed}: "
        "keep to those shapes, or approve it with shapes=all"
    )
