"""Saves work in each step of `generate` on the CPU, when it decodes greedily or samples."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils
from transformers.generation import GenerationMode

from evalkit.swaps.backend import require_cpu
from evalkit.swaps.choosing import KernelFactories, choose, made_up
from evalkit.swaps.loops import require_generating
from evalkit.swaps.swap import CallCounter, Context, Coverage

# A cache gets room for this many more tokens at a time.
_ROOM = 64
# The numbers of values at which appending is timed.
_CACHE_SIZES = (1 << 14, 1 << 17, 1 << 20)


def preallocated_cache(model: nn.Module, context: Context) -> Coverage:
    setup, coverage = _install_cache_setup(model), Coverage()
    for size in _CACHE_SIZES:
        if choose(context, f"cache of {size} values", _ways_to_append(size)) == "preallocated":
            setup.preallocates_from = min(size, setup.preallocates_from or size)
    if setup.preallocates_from:
        setup.counters.append(coverage.add("the key-value cache"))
    return coverage


def drop_finished(model: Any) -> Coverage:
    setup, coverage = _install_cache_setup(model), Coverage()
    if not setup.drops:
        wrap_forward(model, _step)
    setup.drops = True
    setup.counters.append(coverage.add("the rows of generate"))
    return coverage


@contextlib.contextmanager
def trimming_steps(model: Any) -> Iterator[None]:
    """Drop finished rows and preallocate the cache for a while, unless a swap has seen to that."""
    with contextlib.ExitStack() as undo:
        if (name := "_prepare_cache_for_generation") not in vars(model):
            undo.enter_context(wrapping_forward(model, _step))
            undo.callback(vars(model).pop, name)
            setup = _install_cache_setup(model)
            setup.drops, setup.preallocates_from = True, _CACHE_SIZES[1]
        yield


@contextlib.contextmanager
def wrapping_forward(layer: Any, call: Callable[..., Any]) -> Iterator[None]:
    """Send the layer's calls to `call(forward, ...)` for a while."""
    earlier = {name: value for name, value in vars(layer).items() if name == "forward"}
    wrap_forward(layer, call)
    try:
        yield
    finally:
        del layer.forward
        vars(layer).update(earlier)


def wrap_forward(layer: Any, call: Callable[..., Any]) -> None:
    layer.forward = functools.wraps(layer.forward)(functools.partial(call, layer.forward))
    # transformers reads it at every step, and working it out takes as long as a small layer does.
    if hasattr(layer, "generate"):
        layer.forward.__signature__ = inspect.signature(layer.forward)


def keeps_all_states(layer: Any) -> bool:
    return type(layer) in (cache_utils.DynamicLayer, _PreallocatedLayer)


def stored_in(layer: Any) -> tuple[str, ...]:
    """Return the names of the tensors that a layer of a cache holds, each by row."""
    return getattr(layer, "stored", ("keys", "values"))


def find_cache(values: dict[str, Any]) -> tuple[str, Any]:
    """Return the name and value of the cache among these. transformers has used several names."""
    caches = ((k, v) for k, v in values.items() if isinstance(v, cache_utils.Cache))
    return next(caches, ("", None))


def halves_of(cache: Any) -> list[Any]:
    """Return the self-attention cache, and then the cross-attention one if there is one."""
    if isinstance(cache, cache_utils.EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _install_cache_setup(model: Any) -> "_CacheSetup":
    require_cpu(model)
    model = require_generating(model)
    return vars(model).setdefault("_prepare_cache_for_generation", _CacheSetup(model))


class _CacheSetup:
    """Adapts the cache that `generate` makes for itself. One that the caller brings is theirs."""

    def __init__(self, model: Any) -> None:
        self._model, self.preallocates_from, self.drops = model, 0, False
        self.counters: list[CallCounter] = []

    def __call__(self, settings: Any, inputs: Any, mode: Any, *args: Any, **kwargs: Any) -> Any:
        is_given = find_cache(inputs)[1] is not None
        usual = type(self._model)._prepare_cache_for_generation
        result = usual(self._model, settings, inputs, mode, *args, **kwargs)
        cache = find_cache(inputs)[1]
        if is_given or mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            return result
        if any(type(half) is not cache_utils.DynamicCache for half in halves_of(cache)):
            return result
        for counter in self.counters:
            counter.count()
        layers, plain = halves_of(cache)[0].layers, cache_utils.DynamicLayer
        kinds = {type(layer) for layer in layers} - {plain, cache_utils.DynamicSlidingWindowLayer}
        if self.preallocates_from:
            layers[:] = [
                _PreallocatedLayer(self.preallocates_from) if type(layer) is plain else layer
                for layer in layers
            ]
        # With a dict, the caller gets the cache and the scores of every row.
        is_shown = settings.return_dict_in_generate or settings.prefill_chunk_size
        if self.drops and not kinds and not is_shown and settings.eos_token_id is not None:
            ends = torch.as_tensor(settings.eos_token_id).view(-1).tolist()
            cache.evalkit_rows = _LiveRows(set(ends))
        return result


class _PreallocatedLayer(cache_utils.DynamicLayer):
    """Writes new tokens into spare room once it is large, and so does not copy all the old ones."""

    keys: Any
    values: Any

    def __init__(self, least: int) -> None:
        super().__init__()
        self._least = least
        self._rooms: list[Tensor] = []
        # What it last gave. If its tensors are others now, someone has cut or reordered them.
        self._given: tuple[Any, Any] = None, None

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.keys is None or self.keys.numel() < self._least:
            return super().update(keys, values, *args, **kwargs)
        old, start = (self.keys, self.values), self.keys.shape[2]
        is_intact = old[0] is self._given[0] and old[1] is self._given[1]
        if not is_intact or start + keys.shape[2] > self._rooms[0].shape[2]:
            size = start + keys.shape[2] + _ROOM
            self._rooms = [past.new_empty(*past.shape[:2], size, past.shape[3]) for past in old]
            for room, past in zip(self._rooms, old, strict=True):
                _append(room, 0, past)
        self._given = _append(self._rooms[0], start, keys), _append(self._rooms[1], start, values)
        self.keys, self.values = self._given
        return self._given


def _append(room: Tensor, start: int, new: Tensor) -> Tensor:
    room.narrow(2, start, count := new.shape[2]).copy_(new)
    return room.narrow(2, 0, start + count)


def _ways_to_append(size: int) -> KernelFactories:
    new, tokens = made_up(1, 8, 1, 64), size // 512
    old = torch.zeros(1, 8, tokens + 1, 64)
    return {
        "torch": lambda: lambda: torch.cat([old, new], dim=2),
        "preallocated": lambda: lambda: _append(old, tokens, new),
    }


@dataclass
class _LiveRows:
    """Tracks the rows that are still decoding, in one call of `generate`."""

    ends: set[int]
    # The row of the batch that each row of the cache belongs to. None until the prompt has run.
    live: list[int] | None = None
    encoded: Any = None


def _step(forward: Any, /, *args: Any, **inputs: Any) -> Any:
    """Run the model on the live rows. Ended ones get logits of zero, which `generate` ignores."""
    cache = find_cache(inputs)[1]
    rows: _LiveRows | None = getattr(cache, "evalkit_rows", None)
    tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    if rows is None or args or tokens is None:
        return forward(*args, **inputs)
    if rows.live is None:
        rows.live = list(range(len(tokens)))
        return forward(**inputs)
    last = tokens[:, -1].tolist()
    tensors = {k: v for k, v in inputs.items() if isinstance(v, Tensor) and k != "cache_position"}
    ended = [slot for slot, row in enumerate(rows.live) if last[row] in rows.ends]
    is_by_row = all(tensor.ndim == 2 and len(tensor) == len(last) for tensor in tensors.values())
    if is_by_row and 0 < len(ended) < len(rows.live):
        _drop_rows(cache, rows, ended)
    if len(rows.live) == len(last):
        return forward(**inputs)
    live = torch.tensor(rows.live)
    inputs |= {name: tensor.index_select(0, live) for name, tensor in tensors.items()}
    if encoded := inputs.get("encoder_outputs"):
        rows.encoded = rows.encoded or type(encoded)(
            last_hidden_state=encoded[0].index_select(0, live)
        )
        inputs["encoder_outputs"] = rows.encoded
    output = forward(**inputs)
    logits = output.logits.new_zeros(len(last), *output.logits.shape[1:])
    output.logits = logits.index_copy_(0, live, output.logits)
    return output


def _drop_rows(cache: Any, rows: _LiveRows, ended: list[int]) -> None:
    """Drop ended rows. The last row moves into each freed slot, so the others are never copied."""
    assert rows.live is not None
    layers = [layer for half in halves_of(cache) for layer in half.layers if layer.is_initialized]
    for slot in reversed(ended):
        rows.live[slot] = rows.live[-1]
        rows.live.pop()
        for layer in layers:
            for name in stored_in(layer):
                tensor = getattr(layer, name)
                tensor[slot] = tensor[-1]
                setattr(layer, name, tensor[:-1])
    rows.encoded = None
