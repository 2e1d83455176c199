"""Finds the rows of a GGUF file's tensors among a torch model's weights, by their values.

The converter renames, splits, stacks, transposes and reorders them, differently for each model.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from evalkit.errors import EvalkitError
from evalkit.quantizing.ggml_types import types_for
from evalkit.quantizing.gguf_file import GgufFile
from evalkit.swaps.linears import holds_floats, weight_of

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_EMBEDDINGS, _HEAD = "token_embd.weight", "output.weight"
# A router's harm lies in the choices that it changes, which no gradient shows.
_ROUTER = "ffn_gate_inp"
_LEAST_FOUND = 0.5


@dataclass(frozen=True)
class Piece:
    """Stands for the rows of a tensor that one layer has, or both the embeddings and the head."""

    layers: tuple[nn.Module, ...]
    rows_in_file: Tensor
    rows_in_layer: Tensor
    # Its rows are the vocabulary, which is too large for a matrix of every pair.
    is_table: bool = False


def read_floats(tensor: Any, rows: Tensor | slice) -> Tensor:
    picked = _rows_of(tensor)[rows.numpy() if isinstance(rows, Tensor) else rows]
    return torch.from_numpy(np.array(picked)).view(_FLOATS[tensor.tensor_type.name]).float()


def match_tensors(file: GgufFile, model: Any) -> dict[str, list[Piece]]:
    """Return the pieces of each tensor that can be quantized, and whose rows are all found."""
    matrices = {name: t for name, t in file.tensors.items() if len(t.shape) > 1}
    if packed := [
        t.tensor_type.name for t in matrices.values() if t.tensor_type.name not in _FLOATS
    ]:
        raise EvalkitError(
            f"{file.path.name} is quantized already ({packed[0]}): give a baseline in F16 or BF16"
        )
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = {_EMBEDDINGS: (embeddings,), _HEAD: (head,)}
    tables = tables if _HEAD in matrices else {_EMBEDDINGS: (embeddings, head)}
    linears = [layer for layer in model.modules() if holds_floats(layer) and layer is not head]
    indexes = {
        kind: _index(linears, kind) for kind in {t.tensor_type.name for t in matrices.values()}
    }
    matched = {}
    for name, tensor in matrices.items():
        if name in tables:
            matched[name] = _match_table(tensor, tables[name])
        elif _ROUTER not in name:
            matched[name] = _match_rows(tensor, indexes[tensor.tensor_type.name])
    found = sum(matrices[name].n_elements for name, pieces in matched.items() if pieces)
    if found < _LEAST_FOUND * sum(tensor.n_elements for tensor in matrices.values()):
        raise EvalkitError(
            f"{file.path.name} has other weights than the model: give as model= the checkpoint "
            "that it was converted from, with dtype=float32"
        )
    return {
        n: pieces for n, pieces in matched.items() if pieces and types_for(matrices[n].shape[0])
    }


def _rows_of(tensor: Any) -> np.ndarray:
    """Return the bytes of each row, one expert after another if it has several."""
    return tensor.data.reshape(-1, tensor.data.shape[-1]).view(np.uint8)


def _as_stored(weight: Tensor, kind: str) -> np.ndarray:
    return weight.to("cpu", _FLOATS[kind]).contiguous().view(torch.uint8).numpy()


def _index(layers: list[nn.Module], kind: str) -> dict[int, tuple[nn.Module, int]]:
    return {
        xxhash.xxh3_64_intdigest(row): (layer, number)
        for layer in layers
        for number, row in enumerate(_as_stored(weight_of(layer), kind))
    }


def _match_rows(tensor: Any, index: dict[int, tuple[nn.Module, int]]) -> list[Piece]:
    pairs = defaultdict(list)
    for number, row in enumerate(_rows_of(tensor)):
        if not (found := index.get(xxhash.xxh3_64_intdigest(row))):
            return []
        pairs[found[0]].append((number, found[1]))
    found_rows = {layer: torch.tensor(rows).T for layer, rows in pairs.items()}
    return [Piece((layer,), rows[0], rows[1]) for layer, rows in found_rows.items()]


def _match_table(tensor: Any, layers: tuple[Any, ...]) -> list[Piece]:
    stored, rows = _rows_of(tensor), torch.arange(len(_rows_of(tensor)))
    for layer in layers:
        if not np.array_equal(
            _as_stored(layer.weight[: len(rows)], tensor.tensor_type.name), stored
        ):
            return []
    return [Piece(layers, rows, rows, is_table=True)]
