"""A model with a swap refuses to be saved, and an approved one to be cast or moved."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from evalkit.swaps.errors import EvalkitError


def forbid_saving(model: nn.Module) -> None:
    for part in model.modules():
        if hasattr(part, "save_pretrained"):
            vars(part)["save_pretrained"] = refuse_saving


def refuse_saving(*_: Any, **__: Any) -> None:
    raise EvalkitError(
        "a model with a variant in it cannot be saved: save it before evalkit.apply, "
        "and apply the variant after each load"
    )


def forbid_casting(model: nn.Module) -> None:
    """Guard the one method through which `to`, `half` and `cuda` all pass, also from a parent."""
    vars(model)["_apply"] = functools.partial(_convert_if_harmless, model)


def _convert_if_harmless(
    model: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor], /, *args: Any, **options: Any
) -> nn.Module:
    floats = (weight for weight in model.parameters() if weight.is_floating_point())
    if (weight := next(floats, None)) is not None:
        before = torch.empty(1, 1, 1, 1, dtype=weight.dtype, device=weight.device)
        after = convert(before)
        if (after.dtype, after.device.type) != (before.dtype, before.device.type):
            raise EvalkitError(
                f"the variant was checked in {before.dtype} on {before.device.type}, not in "
                f"{after.dtype} on {after.device.type}: approve it there, and load the model so"
            )
    return type(model)._apply(model, convert, *args, **options)
