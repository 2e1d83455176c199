"""Rounds each tensor of a GGUF file to every type that suits it, and notes what each would harm."""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import save
from torch import Tensor, nn

from evalkit.files import replacing
from evalkit.quantizing.ggml_types import GgmlType, types_for
from evalkit.quantizing.gguf_file import GgufFile, rounded_path
from evalkit.quantizing.matching import Piece, match_tensors, read_floats
from evalkit.quantizing.sensitivity import Sensitivity, measure_sensitivity
from evalkit.runtimes.runtime import LogLikelihood
from evalkit.swaps.linears import weight_of
from evalkit.worker.answers import Menu, Option
from evalkit.worker.protocol import Report
from evalkit_kernels.feedback import Curvature, round_bands, round_columns

# Each pass over the texts serves the tensors whose moments fit in this, however deep the model is.
_PASS_BYTES = 2 << 30
_TABLE_ROWS = 8192
# Even inputs lose less than twice as much in long blocks. Far more shows a few huge channels.
_OUTLIERS = 4


def round_tensors(
    file: GgufFile,
    model: nn.Module,
    collect: Callable[[], list[LogLikelihood]],
    folder: Path,
    seconds: float,
    report: Report,
) -> Menu:
    """Fill the folder with what it lacks. Reading the texts may take about `seconds` in all."""
    matched = match_tensors(file, model)
    folder.mkdir(exist_ok=True)
    left = {name: p for name, p in matched.items() if not rounded_path(folder, name).exists()}
    passes, done = [*_plan_passes(left)], len(matched) - len(left)
    texts = collect() if passes else []
    for number, names in enumerate(passes, 1):
        sums = {p.layers: Sensitivity(p.layers, p.is_table) for n in names for p in matched[n]}

        def show(tokens: int, number: int = number) -> None:
            report(stage=f"pass {number} of {len(passes)}: {tokens:,} tokens read")

        scored = measure_sensitivity(model, sums.values(), texts, seconds / len(passes), show)
        for name in names:
            report(stage=f"rounding tensor {(done := done + 1)} of {len(matched)}", patient=True)
            blocks, harms = _round_tensor(file.tensors[name], matched[name], sums)
            facts = {"harms": json.dumps({kind: h / 2 / scored for kind, h in harms.items()})}
            with replacing(rounded_path(folder, name)) as stored:
                stored.write(save(blocks, facts))
    kept = [tensor for name, tensor in file.tensors.items() if name not in matched]
    return {
        "fixed_bytes": file.header_bytes + sum(file.padded(tensor.n_bytes) for tensor in kept),
        "tensors": {name: _list_options(file, name, folder) for name in matched},
    }


def _plan_passes(matched: dict[str, list[Piece]]) -> Iterator[list[str]]:
    names, size = list[str](), 0
    for name, pieces in matched.items():
        shapes = {p.layers: weight_of(p.layers[0]).shape[p.is_table :] for p in pieces}
        needed = sum(4 * side**2 for shape in shapes.values() for side in shape)
        if names and size + needed > _PASS_BYTES:
            yield names
            names, size = [], 0
        names, size = [*names, name], size + needed
    if names:
        yield names


def _list_options(file: GgufFile, name: str, folder: Path) -> list[Option]:
    tensor = file.tensors[name]
    with safe_open(rounded_path(folder, name), "np") as stored:
        harms = json.loads(stored.metadata()["harms"]) | {tensor.tensor_type.name: 0.0}
    options: list[Option] = []
    for kind, harm in harms.items():
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        size = file.padded(tensor.n_elements // weights * size)
        options.append({"type": kind, "bytes": size, "harm": harm})
    return options


@torch.inference_mode()
def _round_tensor(
    tensor: Any, pieces: list[Piece], sums: dict[tuple[nn.Module, ...], Sensitivity]
) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Return the tensor's blocks in each type, and twice the KL that each adds over all tokens."""
    width = int(tensor.shape[0])
    types = _choose_types(width, [sums[piece.layers] for piece in pieces])
    shape = int(tensor.n_elements) // width, width
    blocks = {
        t.kind.name: np.zeros(gguf.quant_shape_to_byte_shape(shape, t.kind), np.uint8)
        for t in types
    }
    harms, reached = dict.fromkeys(blocks, 0.0), 0
    for piece in pieces:
        measured = sums[piece.layers]
        reached += measured.was_reached
        inputs = Curvature(moments := measured.inputs())
        step = _TABLE_ROWS if piece.is_table else len(piece.rows_in_file)
        spans = zip(piece.rows_in_file.split(step), piece.rows_in_layer.split(step), strict=True)
        for rows, in_layer in spans:
            weight = read_floats(tensor, rows).to(moments.device)
            outputs = measured.outputs(in_layer.to(moments.device))
            bands = None if piece.is_table else Curvature(outputs)
            for kind in types:
                blocks[kind.kind.name][rows] = packed = _round_rows(weight, kind, inputs, bands)
                error = kind.unpack(packed).to(weight.device) - weight
                weighted = outputs[:, None] * error if piece.is_table else outputs @ error
                harm = float((weighted * (error @ moments)).sum())
                harm += measured.input_rounding[kind.block] * measured.share_of(rows)
                harms[kind.kind.name] += harm if measured.was_reached else 0.0
    # Experts that no token has reached count as the others do. With no others, the tensor stays.
    return blocks, {kind: harm * len(pieces) / reached for kind, harm in harms.items() if reached}


def _choose_types(width: int, measured: list[Sensitivity]) -> list[GgmlType]:
    """Leave out the small types with short blocks, where those with long ones do better."""
    types = types_for(width)
    short, long = (sum(m.input_rounding.get(size, 0) for m in measured) for size in (32, 256))
    if width % 256 or long > _OUTLIERS * short:
        return types
    return [kind for kind in types if kind.block == 256 or kind is types[-1]]


def _round_rows(
    weight: Tensor, kind: GgmlType, inputs: Curvature, outputs: Curvature | None
) -> np.ndarray:
    fit = functools.partial(kind.fit, costs=inputs.costs)
    if outputs is None:
        codes = round_columns(weight, grid := fit(weight), inputs)[0]
        return kind.pack(grid.blocks, codes.cpu().numpy())
    bands = round_bands(weight, fit, inputs, outputs)
    packed = [kind.pack(grid.blocks, codes.cpu().numpy()) for grid, codes in bands]
    return np.concatenate(packed)[outputs.order.argsort().cpu().numpy()]
