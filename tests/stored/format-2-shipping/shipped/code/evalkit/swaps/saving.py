"""No checkpoint can hold a swap, so a model that has one refuses to be saved."""

from typing import Any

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
