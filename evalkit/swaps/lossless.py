"""Applies every swap that changes only rounding, where it helps this model on this device."""

import contextlib
from collections.abc import Callable

from torch import nn

from evalkit.swaps.cuda_graphs import cuda_graphs
from evalkit.swaps.decoding import drop_finished, preallocated_cache
from evalkit.swaps.errors import MisfitError
from evalkit.swaps.image_convolutions import folded_convolutions
from evalkit.swaps.loops import find_generating
from evalkit.swaps.packed import fused_projections, packed_linears
from evalkit.swaps.quick_ops import quick_ops
from evalkit.swaps.suppression import quick_suppress
from evalkit.swaps.swap import WHOLE_MODEL, Context, Coverage
from evalkit.swaps.whisper_steps import fused_steps


def lossless(model: nn.Module, context: Context) -> Coverage:
    inner = find_generating(model) or model
    pieces: dict[str, Callable[[], Coverage]] = {
        "fused_projections": lambda: fused_projections(model, context),
        "packed_linears": lambda: packed_linears(model, context),
        "folded_convolutions": lambda: folded_convolutions(model),
        "fused_steps": lambda: fused_steps(inner),
        "quick_ops": lambda: quick_ops(model, context),
        "quick_suppress": lambda: quick_suppress(inner),
        "preallocated_cache": lambda: preallocated_cache(inner, context),
        "drop_finished": lambda: drop_finished(inner),
        "cuda_graphs": lambda: cuda_graphs(inner),
    }
    kept: dict[str, Coverage] = {}
    for name, piece in pieces.items():
        with contextlib.suppress(MisfitError):
            if (covered := piece()).counters:
                kept[name] = covered
    coverage = kept.get("cuda_graphs", Coverage())
    coverage.counters = {}
    coverage.compiles = any(covered.compiles for covered in kept.values())
    model.register_forward_hook(coverage.add(WHOLE_MODEL).count)
    coverage.notes.append(f"kept: {', '.join(kept) or 'nothing, as no piece helps here'}")
    return coverage
