"""Saves work on the silence that pads every Whisper clip to 30 s.

Each clip is encoded alone and at its own length, so no result depends on its batch. A position that
stands for several adds log(their number) to its attention scores. That bias travels from encoder
to decoder as one extra channel of the hidden states, which a hook on cross-attention takes off.
"""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from evalkit.swaps.attention import require_whole_masks
from evalkit.swaps.errors import EvalkitError
from evalkit.swaps.swap import CallCounter, Coverage, Globs, Range, find_modules

FRAMES_PER_POSITION = 2
POSITIONS_PER_SECOND = 50

Seconds = Annotated[float, Range(0, 30)]


def merge_silence(
    model: nn.Module,
    stride: Annotated[int, Range(1, 1500)],
    margin: Seconds,
    include: Globs,
    exclude: Globs,
) -> Coverage:
    return _shorten(model, stride, margin, include, exclude)


def crop_audio(model: nn.Module, margin: Seconds, include: Globs, exclude: Globs) -> Coverage:
    return _shorten(model, None, margin, include, exclude)


def _shorten(
    model: nn.Module, stride: int | None, margin: float, include: list[str], exclude: list[str]
) -> Coverage:
    coverage = Coverage()
    encoders = find_modules(model, _is_encoder, "Whisper encoder", include, exclude)
    for name, encoder in encoders.items():
        if isinstance(encoder.forward, ShortEncoder):
            raise EvalkitError(f"{name} is already shortened: use merge_silence or crop_audio once")
        require_whole_masks(encoder.config)
        positions = round(margin * POSITIONS_PER_SECOND)
        encoder.forward = ShortEncoder(encoder, stride, positions, coverage.add(name))
    for name, module in model.named_modules():
        if name.endswith(".encoder_attn"):
            module.register_forward_pre_hook(_split_bias, with_kwargs=True)
    return coverage


def _is_encoder(module: nn.Module) -> bool:
    return type(module).__name__ == "WhisperEncoder"


class ShortEncoder:
    """Stands in for the encoder's forward. With no stride, it drops the padding past the margin."""

    def __init__(self, encoder: Any, stride: int | None, margin: int, counter: CallCounter) -> None:
        self._encoder, self._stride, self._margin, self._counter = encoder, stride, margin, counter
        # Row i is the sum of the first i position embeddings.
        self._sums = F.pad(encoder.embed_positions.weight.double().cumsum(dim=0), (0, 0, 1, 0))
        encoder.packed_bytes = self._sums.nbytes

    def __call__(self, input_features: torch.Tensor, *_: Any, **__: Any) -> BaseModelOutput:
        self._counter.count()
        clips = [self._encode(features) for features in input_features]
        states = clips[0].new_zeros(len(clips), max(map(len, clips)), clips[0].shape[-1])
        states[..., -1] = -torch.inf
        for row, clip in zip(states, clips, strict=True):
            row[: len(clip)] = clip
        return BaseModelOutput(last_hidden_state=states)

    def _encode(self, features: torch.Tensor) -> torch.Tensor:
        encoder = self._encoder
        embeddings = encoder.embed_positions.weight
        total = len(embeddings)
        kept = min(total, max(1, spoken_positions(features) + self._margin))
        # The stem's output is constant over padding: three positions more give that constant.
        heard = features[None, :, : (kept + 3) * FRAMES_PER_POSITION]
        stem = F.gelu(encoder.conv2(F.gelu(encoder.conv1(heard))))[0].t()
        hidden = stem[:kept] + embeddings[:kept]
        bias = hidden.new_zeros(kept)
        mask = None
        if self._stride is not None and kept < total:
            # The last position stands alone: the stem's own padding makes it unlike the others.
            last = total - 1
            starts = torch.arange(kept, last, self._stride, device=hidden.device)
            counts = (last - starts).clamp_max(self._stride)
            # The mean embedding: picking one position aliases the fast sinusoids, and can loop.
            means = (self._sums[starts + counts] - self._sums[starts]) / counts[:, None]
            silence = stem[min(kept + 1, last - 1)] + means.to(hidden.dtype)
            hidden = torch.cat([hidden, silence, stem[-1:] + embeddings[-1:]])
            bias = torch.cat([bias, counts.log().to(bias.dtype), bias.new_zeros(1)])
            mask = bias.view(1, 1, 1, -1)
        hidden = hidden[None].contiguous()
        for layer in encoder.layers:
            hidden = layer(hidden, mask)
        return torch.cat([encoder.layer_norm(hidden)[0], bias[:, None]], dim=1)


def spoken_positions(features: torch.Tensor) -> int:
    """Count the positions before the padding, which is the run of identical frames at the end."""
    differing = (features != features[:, -1:]).any(dim=0).nonzero()
    return int(differing[-1]) // FRAMES_PER_POSITION + 1 if len(differing) else 0


def _split_bias(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    states = kwargs["key_value_states"]
    bias = states[:, None, None, :, -1].contiguous()
    return args, kwargs | {"key_value_states": states[..., :-1], "attention_mask": bias}
