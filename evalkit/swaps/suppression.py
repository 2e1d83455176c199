"""Suppresses tokens by index. transformers searches the vocabulary for them at every step."""

from typing import Any

import torch
from torch import nn
from transformers import (
    LogitsProcessorList,
    SuppressTokensAtBeginLogitsProcessor,
    SuppressTokensLogitsProcessor,
)

from evalkit.swaps.errors import MisfitError
from evalkit.swaps.swap import CallCounter, Coverage

_LISTS = {
    SuppressTokensLogitsProcessor: "suppress_tokens",
    SuppressTokensAtBeginLogitsProcessor: "begin_suppress_tokens",
}


def quick_suppress(model: nn.Module) -> Coverage:
    settings = getattr(model, "generation_config", None)
    if not any(getattr(settings, name, None) for name in _LISTS.values()):
        raise MisfitError("it matches nothing: this model suppresses no tokens")
    coverage = Coverage()
    builder = _ProcessorBuilder(model, coverage.add("token suppression"))
    model._get_logits_processor = builder  # type: ignore[assignment]
    return coverage


class _ProcessorBuilder:
    def __init__(self, model: Any, counter: CallCounter) -> None:
        self._model, self._counter = model, counter

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        usual = type(self._model)._get_logits_processor(self._model, *args, **kwargs)
        return LogitsProcessorList(
            _ByIndex(step, self._counter) if type(step) in _LISTS else step for step in usual
        )


class _ByIndex:
    def __init__(self, original: Any, counter: CallCounter) -> None:
        self._original, self._counter = original, counter
        self._tokens = getattr(original, _LISTS[type(original)]).long()
        self._known: torch.Tensor | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._counter.count()
        if getattr(self._original, "begin_index", input_ids.shape[-1]) != input_ids.shape[-1]:
            return scores
        if self._known is None:
            in_vocabulary = self._tokens[(self._tokens >= 0) & (self._tokens < scores.shape[-1])]
            self._known = in_vocabulary.to(scores.device)
        return scores.index_fill(-1, self._known, -torch.inf)
