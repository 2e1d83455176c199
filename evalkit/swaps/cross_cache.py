"""Stores the keys and values of Whisper's cross-attention in 8 bits, as each step reads them all.

`fused_steps` attends to the codes as they are. Any other code gets them widened to floats.
"""

from typing import Any

from torch import Tensor, nn
from transformers import cache_utils

from evalkit.swaps.backend import require_cpu
from evalkit.swaps.decoding import find_cache
from evalkit.swaps.errors import MisfitError
from evalkit.swaps.swap import Coverage, Globs, find_modules
from evalkit_kernels.int8_cpu import quantize_rows, widen_rows


def cross_cache(model: nn.Module, include: Globs, exclude: Globs) -> Coverage:
    require_cpu(model)
    coverage, kind = Coverage(), "block of a Whisper decoder"
    for name, block in find_modules(model, _is_block, kind, include, exclude).items():
        block.encoder_attn.evalkit_cross_cache = coverage.add(f"{name}.encoder_attn")
        block.encoder_attn.register_forward_pre_hook(use_codes, with_kwargs=True)
    return coverage


def _is_block(module: nn.Module) -> bool:
    return type(module).__name__ == "WhisperDecoderLayer"


def use_codes(attention: Any, _args: Any, kwargs: dict[str, Any]) -> None:
    """Put a layer of codes into the cache, before the first call fills it."""
    cache, number = find_cache(kwargs)[1], attention.layer_idx
    if not isinstance(cache, cache_utils.EncoderDecoderCache) or cache.is_updated.get(number):
        return
    if cache.is_compileable:
        raise MisfitError("cross_cache cannot change a static cache")
    attention.evalkit_cross_cache.count()
    layers = cache.cross_attention_cache.layers
    layers += [cache_utils.DynamicLayer() for _ in range(number + 1 - len(layers))]
    layers[number] = CodedLayer()


def _coded(name: str) -> property:
    """Return a property that reads and writes floats, and stores their codes and scaling."""

    def read(layer: Any) -> Tensor | None:
        codes, scaling = (getattr(layer, f"{name}_{part}") for part in ("codes", "scaling"))
        return None if codes is None else widen_rows(codes, scaling).to(layer.dtype)

    def write(layer: Any, floats: Tensor | None) -> None:
        codes, scaling = (None, None) if floats is None else quantize_rows(floats.float())
        vars(layer).update({f"{name}_codes": codes, f"{name}_scaling": scaling})

    return property(read, write)


class CodedLayer(cache_utils.DynamicLayer):
    """Holds a byte for each value, and a step and a zero for each head of each position."""

    stored = "key_codes", "key_scaling", "value_codes", "value_scaling"
    keys, values = _coded("key"), _coded("value")

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True
        self.keys, self.values = keys, values
        return keys, values

    def get_seq_length(self) -> int:
        return vars(self)["key_codes"].shape[2] if self.is_initialized else 0
