"""Suppresses tokens by index. transformers searches the vocabulary for them at every step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import (
    LogitsProcessorList,
    SuppressTokensAtBeginLogitsProcessor,
    SuppressTokensLogitsProcessor,
    WhisperTimeStampLogitsProcessor,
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


@contextlib.contextmanager
def suppressing_quickly(model: nn.Module) -> Iterator[None]:
    """Do the same for a while, unless a swap has seen to it."""
    with contextlib.ExitStack() as undo:
        if (name := "_get_logits_processor") not in vars(model):
            vars(model)[name] = _ProcessorBuilder(model, CallCounter())
            undo.callback(vars(model).pop, name)
        yield


class _ProcessorBuilder:
    def __init__(self, model: Any, counter: CallCounter) -> None:
        self._model, self._counter = model, counter

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        usual = type(self._model)._get_logits_processor(self._model, *args, **kwargs)
        return _Processors(map(self._quicken, usual))

    def _quicken(self, step: Any) -> Any:
        if type(step) is WhisperTimeStampLogitsProcessor and step._detect_timestamp_from_logprob:
            return _TimestampRules(step)
        return _ByIndex(step, self._counter) if type(step) in _LISTS else step


class _Processors(LogitsProcessorList):
    """Does not inspect each processor's signature at each step, unless it has options to pass."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor, **options: Any) -> Any:
        if options:
            return super().__call__(input_ids, scores, **options)
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class _TimestampRules:
    """Does by slices what Whisper's processor does by a dozen passes over the vocabulary."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rules = self._original
        if (
            not scores.is_cpu
            or scores.dtype != torch.float32
            or input_ids.shape[1] <= rules.begin_index
        ):
            return rules(input_ids, scores)
        first, rows = rules.timestamp_begin, scores.detach().numpy().copy()
        for row, tokens in zip(rows, input_ids[:, rules.begin_index :].tolist(), strict=True):
            row[rules.no_timestamps_token_id] = -np.inf
            latest = next((token for token in reversed(tokens) if token >= first), first - 1)
            if tokens[-1] < first:  # times only go forward
                row[first : latest + 1] = -np.inf
            elif (
                len(tokens) > 1 and tokens[-2] < first
            ):  # a segment has ended, and the next may start
                row[: rules.eos_token_id] = row[first:latest] = -np.inf
            else:  # a segment has started
                row[first:] = -np.inf
            # A time comes next if all times together are likelier than any one word.
            if (top := row[first:].max()) > -np.inf and (
                top + np.log(np.exp(row[first:] - top).sum()) > row[:first].max()
            ):
                row[:first] = -np.inf
        return torch.from_numpy(rows)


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
