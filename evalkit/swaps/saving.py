"""Stops a swapped model from being saved, and an approved one from being cast or moved."""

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
    """Refuse autocast, and guard the one method through which `to`, `half` and `cuda` all pass."""
    vars(model)["_apply"] = functools.partial(_convert_if_harmless, model)
    if (weight := _first_float(model)) is not None:
        refuse = functools.partial(_refuse_autocast, weight.device.type, weight.dtype)
        model.register_forward_pre_hook(refuse)


def _first_float(model: nn.Module) -> torch.Tensor | None:
    return next((weight for weight in model.parameters() if weight.is_floating_point()), None)


def _refuse_autocast(device: str, dtype: torch.dtype, *_: Any) -> None:
    if torch.is_autocast_enabled(device) and (other := torch.get_autocast_dtype(device)) != dtype:
        raise EvalkitError(
            f"the variant was checked in {dtype}, and torch.autocast would compute in {other}: "
            "call the model outside autocast, or approve it in that dtype and load it so"
        )


def _convert_if_harmless(
    model: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor], /, *args: Any, **options: Any
) -> nn.Module:
    if (weight := _first_float(model)) is not None:
        before = torch.empty(1, 1, 1, 1, dtype=weight.dtype, device=weight.device)
        after = convert(before)
        if (after.dtype, after.device.type) != (before.dtype, before.device.type):
            raise EvalkitError(
                f"the variant was checked in {before.dtype} on {before.device.type}, not in "
                f"{after.dtype} on {after.device.type}: approve it there, and load the model so"
            )
    return type(model)._apply(model, convert, *args, **options)
