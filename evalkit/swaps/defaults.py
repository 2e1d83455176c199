"""Makes the decoding that was judged the model's default. A call's own arguments still win."""

import functools
from typing import Any

from torch import nn

from evalkit.swaps.loops import find_generating
from evalkit.swaps.whisper_padding import FRAMES_PER_POSITION

# An argument of the pipeline that no model can hold.
CHUNKS = "chunk_length_s"


def set_decoding(model: nn.Module, decoding: dict[str, Any]) -> None:
    inner = find_generating(model)
    if inner is None or not decoding:
        return
    settings = inner.generation_config
    if "max_length" in decoding:
        settings.max_new_tokens = None  # it would win
    for name in decoding.keys() - {CHUNKS}:
        setattr(settings, name, decoding[name])
    if inner.config.model_type == "whisper":
        vars(settings).setdefault("language", None)  # which stands for detecting it
        generate = functools.partial(_transcribe, inner, inner.generate)
        inner.generate = functools.wraps(inner.generate)(generate)


def _transcribe(model: Any, generate: Any, /, *args: Any, **options: Any) -> Any:
    """Decode a short clip in one pass. As a setting, that would also cut long clips off."""
    features = next(iter(args), options.get("input_features"))
    window = FRAMES_PER_POSITION * model.config.max_source_positions
    settings = options.get("generation_config") or model.generation_config
    if features is not None and features.shape[-1] > window:
        options.setdefault("return_timestamps", True)
    elif not options.get("return_timestamps", getattr(settings, "return_timestamps", False)):
        options.setdefault("force_unique_generate_call", True)
    return generate(*args, **options)
