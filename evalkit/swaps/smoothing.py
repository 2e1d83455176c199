"""Moves outlier channels from a layer's activations into its weights, as SmoothQuant does.

x @ w.T equals (x / s) @ (w * s).T. With s = peak(x)^a / peak(w)^(1 - a) for each input channel,
the two share the range that quantizing must cover.
"""

import contextlib
import functools
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from evalkit.swaps.errors import EvalkitError
from evalkit.swaps.experts import unstack_all
from evalkit.swaps.linears import Make, is_linear, weight_of
from evalkit.swaps.swap import Context

# A channel that calibration found silent may not be so later.
_QUIETEST_SHARE = 0.1
# The version of the peaks file's format.
_FORMAT_VERSION = 2


def measure_peaks(model: nn.Module, context: Context) -> dict[nn.Module, torch.Tensor]:
    """Return the largest input on each channel, for each linear layer that calibration runs."""
    if context.calibrate is None:
        raise EvalkitError("smoothing has no samples here: give the peaks file that a search saves")
    peaks: dict[nn.Module, torch.Tensor] = {}

    def record(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        peak = inputs[0].abs().flatten(0, -2).amax(dim=0).float()
        peaks[layer] = torch.maximum(peak, peaks.get(layer, peak))

    unstack_all(model)
    with contextlib.ExitStack() as hooks:
        for layer in filter(is_linear, model.modules()):
            hooks.enter_context(layer.register_forward_pre_hook(record))
        context.calibrate(model)
    return peaks


def save_peaks(model: nn.Module, context: Context, path: str, _options: dict[str, Any]) -> None:
    peaks = measure_peaks(model, context)
    named = {name: peaks[layer].cpu() for name, layer in model.named_modules() if layer in peaks}
    facts = {
        "format_version": str(_FORMAT_VERSION),
        "calibrated_on": " ".join(context.sample_hashes),
    }
    save_file(named, path, facts)


def load_peaks(model: nn.Module, path: str) -> dict[nn.Module, torch.Tensor]:
    try:
        with safe_open(path, "pt") as file:
            if int(file.metadata()["format_version"]) > _FORMAT_VERSION:
                raise EvalkitError(f"{path} has a newer format version: upgrade evalkit")
            saved = {name: file.get_tensor(name) for name in list(file.keys())}
    except (SafetensorError, OSError, TypeError, KeyError, ValueError):
        raise EvalkitError(f"{path} is not a peaks file: restore it, or search again") from None
    unstack_all(model)
    layers = {n: m for n, m in model.named_modules() if is_linear(m) and n in saved}
    if not layers or any(saved[n].shape != weight_of(m).shape[1:] for n, m in layers.items()):
        raise EvalkitError(f"{path} was made for another model: search again on this one")
    return {layer: saved[name].to(weight_of(layer).device) for name, layer in layers.items()}


def smoothed(make: Make, peaks: torch.Tensor | None, strength: float) -> Make:
    return make if peaks is None else functools.partial(_smooth, make, peaks, strength)


def _smooth(
    make: Make,
    peaks: torch.Tensor,
    strength: float,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
) -> Any:
    inputs, weights = _floored(peaks), _floored(weight.abs().amax(dim=0).float())
    factors = inputs**strength / weights ** (1 - strength)
    inverse = (factors.median() / factors).to(weight.dtype)
    matmul: Any = make(weight.float() / inverse, bias)
    matmul.nbytes += inverse.nbytes
    if hasattr(matmul, "factors") and inverse.dtype is torch.float32:
        matmul.factors = inverse  # it multiplies as it quantizes
        return matmul
    return _Smoothed(matmul, inverse)


class _Smoothed:
    def __init__(self, matmul: Any, inverse: torch.Tensor) -> None:
        self._matmul, self._inverse, self.nbytes = matmul, inverse, matmul.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._matmul(x * self._inverse)


def _floored(peaks: torch.Tensor) -> torch.Tensor:
    return peaks.clamp_min(max(_QUIETEST_SHARE * float(peaks.median()), 1e-5))
