"""What `evalkit.apply` needs beside the swaps: which model this is, and that it is never saved."""

from typing import Any

import torch
import xxhash
from torch import nn

from evalkit.errors import EvalkitError
from evalkit.files import digest

_SAMPLED_VALUES = 64


def sign_weights(model: nn.Module) -> list[str]:
    """Hashes of a few values of each matrix, rounded to each kind of half precision.

    Two loads of one checkpoint share at least one, unless they are in different kinds of it.
    """
    plain = (w for w in model.parameters() if w.ndim > 1 and type(w.data) is torch.Tensor)
    values = [w.detach().flatten()[:: w.numel() // _SAMPLED_VALUES + 1].cpu() for w in plain]
    return [
        digest(
            sorted(xxhash.xxh3_64_hexdigest(v.to(half).float().numpy().tobytes()) for v in values)
        )
        for half in (torch.float16, torch.bfloat16)
    ]


def forbid_saving(model: nn.Module) -> None:
    """No checkpoint holds a swap, so what was saved would be another model, or a broken one."""
    for part in model.modules():
        if hasattr(part, "save_pretrained"):
            vars(part)["save_pretrained"] = refuse_saving


def refuse_saving(*_: Any, **__: Any) -> None:
    raise EvalkitError(
        "a model with a variant in it cannot be saved: save it before evalkit.apply, "
        "and apply the variant after each load"
    )
