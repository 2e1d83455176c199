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
from evalkit.swaps.errors import EvalkitError, MisfitError
from evalkit.swaps.swap import CallCounter, Coverage, Globs, Range, find_modules, hooks_of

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
    shorten_encoders(model)
    for name, encoder in encoders.items():
        if encoder.forward.padding:
            raise EvalkitError(f"{name} is already shortened: use merge_silence or crop_audio once")
        positions = round(margin * POSITIONS_PER_SECOND)
        encoder.forward.padding = _Padding(encoder, stride, positions, coverage.add(name))
    return coverage


def shorten_encoders(model: nn.Module) -> list["ShortEncoder"]:
    """Let each Whisper encoder give fewer positions, and their bias, unless it does already."""
    encoders: list[Any] = [*filter(_is_encoder, model.modules())]
    for encoder in encoders:
        require_whole_masks(encoder.config)
        if not isinstance(encoder.forward, ShortEncoder):
            encoder.forward = ShortEncoder(encoder)
    for name, module in model.named_modules() if encoders else ():
        if name.endswith(".encoder_attn") and split_bias not in hooks_of(module):
            module.register_forward_pre_hook(split_bias, with_kwargs=True)
    return [encoder.forward for encoder in encoders]


def _is_encoder(module: nn.Module) -> bool:
    return type(module).__name__ == "WhisperEncoder"


class ShortEncoder:
    """Stands in for the encoder's forward."""

    def __init__(self, encoder: Any) -> None:
        self._encoder = encoder
        self.padding: _Padding | None = None
        # Whether a position of speech is still at the place that says its time.
        self.keeps_times = True

    def __call__(self, input_features: torch.Tensor, *_: Any, **options: Any) -> BaseModelOutput:
        if options.get("output_attentions") and not self.keeps_times:
            raise MisfitError("merge_tokens loses the words' times: leave it out, or ask for none")
        if not self.padding:
            hidden = _run_stem(self._encoder, input_features) + self._encoder.embed_positions.weight
            return BaseModelOutput(last_hidden_state=self._encode(hidden, None))
        self.padding.counter.count()
        clips = [self._encode(*self.padding.embed(features))[0] for features in input_features]
        states = clips[0].new_zeros(len(clips), max(map(len, clips)), clips[0].shape[-1])
        states[..., -1] = -torch.inf
        for row, clip in zip(states, clips, strict=True):
            row[: len(clip)] = clip
        return BaseModelOutput(last_hidden_state=states)

    def _encode(self, hidden: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        hidden = hidden.contiguous()
        for layer in self._encoder.layers:
            hidden = layer(hidden, bias)
        bias = getattr(hidden, "evalkit_bias", bias)  # as merge_tokens leaves it
        channel = torch.zeros_like(hidden[..., :1]) if bias is None else bias[:, 0, 0, :, None]
        return torch.cat([self._encoder.layer_norm(hidden), channel], dim=2)


def _run_stem(encoder: Any, features: torch.Tensor) -> torch.Tensor:
    return F.gelu(encoder.conv2(F.gelu(encoder.conv1(features)))).transpose(1, 2)


class _Padding:
    """Embeds one clip with less padding. With no stride, it drops what lies past the margin."""

    def __init__(self, encoder: Any, stride: int | None, margin: int, counter: CallCounter) -> None:
        self._encoder, self._stride, self._margin, self.counter = encoder, stride, margin, counter
        # Row i is the sum of the first i position embeddings.
        self._sums = F.pad(encoder.embed_positions.weight.double().cumsum(dim=0), (0, 0, 1, 0))
        encoder.packed_bytes = self._sums.nbytes

    def embed(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the hidden states as a batch of one, and their bias as an attention mask."""
        embeddings = self._encoder.embed_positions.weight
        total = len(embeddings)
        kept = min(total, max(1, spoken_positions(features) + self._margin))
        # The stem's output is constant over padding: three positions more give that constant.
        stem = _run_stem(self._encoder, features[None, :, : (kept + 3) * FRAMES_PER_POSITION])[0]
        hidden = stem[:kept] + embeddings[:kept]
        if self._stride is None or kept == total:
            return hidden[None], None
        # The last position stands alone: the stem's own padding makes it unlike the others.
        last = total - 1
        starts = torch.arange(kept, last, self._stride, device=hidden.device)
        counts = (last - starts).clamp_max(self._stride)
        # The mean embedding: picking one position aliases the fast sinusoids, and can loop.
        means = (self._sums[starts + counts] - self._sums[starts]) / counts[:, None]
        silence = stem[min(kept + 1, last - 1)] + means.to(hidden.dtype)
        hidden = torch.cat([hidden, silence, stem[-1:] + embeddings[-1:]])
        return hidden[None], F.pad(counts.log().to(hidden.dtype), (kept, 1)).view(1, 1, 1, -1)


def spoken_positions(features: torch.Tensor) -> int:
    """Count the positions before the padding, which is the run of identical frames at the end."""
    differing = (features != features[:, -1:]).any(dim=0).nonzero()
    return int(differing[-1]) // FRAMES_PER_POSITION + 1 if len(differing) else 0


def split_bias(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    states = kwargs["key_value_states"]
    bias = states[:, None, None, :, -1].contiguous()
    return args, kwargs | {"key_value_states": states[..., :-1], "attention_mask": bias}
