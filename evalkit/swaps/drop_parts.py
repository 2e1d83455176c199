"""Takes the attention or the MLP out of a block. Its branch then adds zeros to the residual."""

from typing import Any

import torch
from torch import nn
from transformers import Cache

from evalkit.swaps.attention import uses_interface
from evalkit.swaps.errors import EvalkitError
from evalkit.swaps.linears import is_linear, weight_of
from evalkit.swaps.swap import replace_layer


def is_attention(module: nn.Module) -> bool:
    return "attention" in type(module).__name__.lower()


def drop_mlp(block: nn.Module, name: str) -> nn.Module:
    """Replace a block's MLP with zeros, and return a stand-in that runs whenever the block does."""
    if any(weight.ndim == 3 for weight in block.parameters()):
        raise EvalkitError(f"{name} has experts or convolutions, and no plain MLP to drop")
    layers = _linears(block, outside=is_attention)
    if len(layers) not in (2, 3):
        raise EvalkitError(f"{name} has no MLP of two or three plain linear layers")
    *first, last = layers
    for path in first:  # the activation then has nothing to work on
        block.set_submodule(path, _Zeros(layers[path], 0))
    block.set_submodule(last, stand_in := _Zeros(layers[last], len(weight_of(layers[last]))))
    return stand_in


def drop_attention(block: nn.Module, name: str) -> nn.Module:
    """Replace self-attention with zeros, and return the stand-in. Cross-attention stays."""
    path, layer = next(((n, m) for n, m in block.named_modules() if uses_interface(m)), ("", block))
    if not path or hasattr(layer, "has_relative_attention_bias"):
        raise EvalkitError(
            f"the attention of {name} is not on transformers' attention interface, or hands on a "
            "position bias: drop the whole block"
        )
    replace_layer(block, path, stand_in := _NoAttention(getattr(layer, "layer_idx", None)))
    # BERT keeps the output projection beside the attention, and its bias must go too.
    outer = block.get_submodule(path.rpartition(".")[0])
    if outer is not block and is_attention(outer):
        for inner, linear in _linears(outer, outside=lambda _: False).items():
            outer.set_submodule(inner, _Zeros(linear, len(weight_of(linear))))
    return stand_in


def _linears(owner: nn.Module, outside: Any) -> dict[str, Any]:
    hidden = tuple(f"{name}." for name, part in owner.named_modules() if name and outside(part))
    return {n: m for n, m in owner.named_modules() if is_linear(m) and not n.startswith(hidden)}


class _Zeros(nn.Module):
    def __init__(self, layer: Any, width: int) -> None:
        super().__init__()
        self.weight, self._width = layer.weight.new_empty(0), width  # T5 reads its dtype

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(*x.shape[:-1], self._width)


class _NoAttention(nn.Module):
    def __init__(self, layer_idx: int | None) -> None:
        super().__init__()
        self.layer_idx = layer_idx

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # Positions and masks are worked out from the length of a layer's cache, so it must grow.
        for cache in (value for value in (*args, *kwargs.values()) if isinstance(value, Cache)):
            token = hidden_states.new_zeros(len(hidden_states), 1, hidden_states.shape[1], 1)
            getattr(cache, "self_attention_cache", cache).update(token, token, self.layer_idx)
        return torch.zeros_like(hidden_states), None
