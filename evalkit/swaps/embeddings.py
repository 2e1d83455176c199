"""Stores the token embeddings in few bits, and widens the rows that are looked up."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from evalkit.swaps.errors import MisfitError
from evalkit.swaps.swap import CallCounter, Coverage

# Rounds a table into something with `take`, `dequantize` and `nbytes`, as Int8Weight has them.
Round = Callable[[Tensor], Any]


def find_embeddings(model: Any) -> dict[str, nn.Embedding]:
    """Return the layers that look tokens up. An encoder and a decoder may share their table."""
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:  # as in a model of sounds or images
        return {}
    places = [table.weight.data_ptr()] if isinstance(table, nn.Embedding) else []
    return {
        name: layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, nn.Embedding) and layer.weight.data_ptr() in places
    }


def swap_embeddings(
    model: nn.Module, layers: dict[str, nn.Embedding], round_table: Round, coverage: Coverage
) -> None:
    """Replace these layers, which share one table."""
    table = None
    for name, layer in layers.items():
        is_first, table = table is None, table or round_table(layer.weight)
        swapped = SwappedEmbedding(name, layer, table, coverage.add(name))
        swapped.packed_bytes = table.nbytes if is_first else 0
        model.set_submodule(name, swapped)


class SwappedEmbedding(nn.Module):
    packed_bytes = 0

    def __init__(self, name: str, layer: nn.Embedding, table: Any, counter: CallCounter) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = layer.weight.shape
        self.padding_idx, self._table, self._counter = layer.padding_idx, table, counter
        # As in a swapped linear layer, whoever computes with the values gets NaN.
        self.weight = layer.weight.new_full((), torch.nan).expand(layer.weight.shape)
        scale = getattr(layer, "embed_scale", 1.0)  # as Gemma and BART have it
        self._scale = scale.to(self.weight.dtype) if isinstance(scale, Tensor) else scale
        tokens = torch.arange(self.num_embeddings, device=self.weight.device)[None, -2:]
        if not torch.equal(layer(tokens), layer.weight[tokens] * self._scale):
            raise MisfitError(f"{name} does more than look rows up: leave out embeddings=true")

    def forward(self, tokens: Tensor) -> Tensor:
        self._counter.count()
        rows = self._table.take(tokens.flatten()).dequantize(self.weight.dtype)
        return (rows * self._scale).view(*tokens.shape, self.embedding_dim)
