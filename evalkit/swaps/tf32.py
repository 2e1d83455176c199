"""Runs float32 matmuls on tensor cores, which round their inputs to 10 bits of mantissa."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from evalkit.swaps.backend import AMPERE, require_gpu
from evalkit.swaps.errors import MisfitError
from evalkit.swaps.swap import Coverage


def tf32(model: Any) -> Coverage:
    require_gpu(model, AMPERE, "TF32")
    if model.dtype != torch.float32:
        raise MisfitError("the model is not in float32: set dtype=float32, or leave it out")
    return switch_during_calls(model)


def switch_during_calls(model: nn.Module) -> Coverage:
    """Turn TF32 on only while this model runs, as torch's switch is global."""
    coverage, matmul = Coverage(tf32=True), torch.backends.cuda.matmul
    counter = coverage.add("the whole model")
    before: list[str] = []

    # Compiled code reads the switch, and could not trace a change of it.
    @torch.compiler.disable
    def enter(*_: Any) -> None:
        counter.count()
        before.append(matmul.fp32_precision)
        matmul.allow_tf32 = True  # sets the newer switch too: torch raises where the two differ

    @torch.compiler.disable
    def leave(*_: Any) -> None:
        matmul.allow_tf32 = before[-1] == "tf32"
        matmul.fp32_precision = before.pop()

    for part in model.modules():
        if isinstance(part, PreTrainedModel):  # generate calls an encoder by itself
            part.register_forward_pre_hook(enter, prepend=True)
            part.register_forward_hook(leave, always_call=True)
    return coverage
