"""Whether a quantized checkpoint runs in its format, or transformers has made floats of it."""

import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers
from torch import nn

from evalkit.measure.loading import quantizer_of
from evalkit.runtimes.swapping import tensors, weight_bytes
from evalkit.swaps.linears import is_linear
from evalkit.swaps.swap import is_untouched
from evalkit.swaps.tensors import storage_of

# Zero points and indexes stay behind when weights are unpacked, and are less than this.
_PACKED_SHARE = 0.02
# What a quantizer's settings call the rounding of activations.
_ACTIVATIONS = re.compile(r"activation|^act_bits|^input_(tensors|quant)", re.IGNORECASE)


@dataclass(frozen=True)
class Unpacking:
    quantizer: str | None = None
    is_unpacked: bool = False
    # Its format rounds activations, and nothing in the loaded model does.
    skips_activations: bool = False

    @property
    def notes(self) -> list[str]:
        if self.is_unpacked:
            return [f"quantized by {self.quantizer}, and unpacked to floats by transformers"]
        return [f"quantized by {self.quantizer}"] if self.quantizer else []


def find_unpacking(model: nn.Module, folder: str) -> Unpacking:
    config: Any = getattr(model, "config", None)
    if not quantizer_of(config) and folder and Path(folder, "config.json").is_file():
        # transformers removes these settings from a model that it has dequantized.
        stored = transformers.PreTrainedConfig.get_config_dict(folder)[0]
        holder = stored if "quantization_config" in stored else stored.get("text_config") or {}
        config = SimpleNamespace(quantization_config=holder.get("quantization_config"))
    if not (quantizer := quantizer_of(config)):
        return Unpacking()
    narrow = (t for t in tensors(model) if t.itemsize == 1 or not t.is_floating_point())
    if sum(dict(map(storage_of, narrow)).values()) >= _PACKED_SHARE * weight_bytes(model):
        return Unpacking(quantizer)
    linears = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    is_plain = all(is_linear(layer) and is_untouched(layer) for layer in linears)
    should_round = "fp8" in quantizer or _quantizes_activations(config.quantization_config)
    return Unpacking(quantizer, True, is_plain and should_round)


def _quantizes_activations(settings: Any) -> bool:
    settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
    return isinstance(settings, dict) and any(
        (value and _ACTIVATIONS.search(str(name))) or _quantizes_activations(value)
        for name, value in settings.items()
    )
