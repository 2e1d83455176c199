"""Replays each step of `generate` as a CUDA graph. Otherwise a GPU mostly waits for Python.

The prompt runs as usual. Its key-value cache is then padded to a fixed length, and moved into
buffers that all graphs share, so one graph serves every step until the cache must grow.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import cache_utils

from evalkit.swaps.backend import is_on_gpu
from evalkit.swaps.decoding import find_cache, halves_of
from evalkit.swaps.errors import EvalkitError, MisfitError, summarize
from evalkit.swaps.experts import is_unstacked
from evalkit.swaps.loops import can_generate_text
from evalkit.swaps.swap import CallCounter, Coverage
from evalkit_kernels import graphs

# A cache grows by this many tokens. Each length is one more graph, and attention reads all of it.
_GROWTH = 128
_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class RecordingError(EvalkitError):
    """Makes the worker be replaced, as a failed recording may leave CUDA in a bad state."""


def cuda_graphs(model: nn.Module) -> Coverage:
    if not is_on_gpu(model):
        raise MisfitError("it needs a GPU: leave it out")
    return graph_steps(model)


def graph_steps(model: Any) -> Coverage:
    if not can_generate_text(model):
        raise MisfitError("this model does not generate: use variant.compile.cuda_graphs=true")
    if getattr(model.prepare_inputs_for_generation, "func", None) is _prepare:
        raise MisfitError("lossless has recorded the steps already: leave it out")
    if hasattr(model, "evalkit_cache_bits"):
        raise MisfitError(
            "it keeps a cache of its own, and so cannot follow kv_cache: leave it out"
        )
    kinds = map(type, cache_utils.DynamicCache(config=model.config).layers)
    if not model._can_compile_fullgraph or any(kind not in _PLAIN_LAYERS for kind in kinds):
        raise MisfitError(f"{type(model).__name__} cannot decode in fixed shapes: leave it out")
    # The type is one name, or a name for each kind of layer.
    if any("dynamic" in str(getattr(layer, "rope_type", "")) for layer in model.modules()):
        raise MisfitError("dynamic RoPE reads each step's position on the host: leave it out")
    if any(map(is_unstacked, model.modules())):
        raise MisfitError("swapped experts are chosen on the host: leave it out")
    coverage = Coverage(compiles=True, skips_hooks=True)
    steps = _Steps(model.forward, coverage.add("the steps of generate"))
    coverage.kept_bytes = steps.kept_bytes
    prepare = model.prepare_inputs_for_generation
    # transformers reads the signatures of both.
    model.prepare_inputs_for_generation = functools.wraps(prepare)(
        functools.partial(_prepare, prepare)
    )
    model.forward = functools.wraps(model.forward)(functools.partial(steps))
    return coverage


class _FixedLayer(cache_utils.StaticLayer):
    """Marks a cache as one that this swap has padded."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_initialized or keys.shape[2] != 1:
            return super().update(keys, values, *args, **kwargs)
        place = self.cumulative_length.view(1)  # which saves two launches for each layer
        self.keys.index_copy_(2, place, keys)
        self.values.index_copy_(2, place, values)
        place.add_(1)
        return self.keys, self.values


def _prepare(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Make room in the cache before `generate` builds the step's mask for it."""
    if (cache := find_cache(kwargs)[1]) is not None:
        half = getattr(cache, "self_attention_cache", cache)
        length = int(half.get_seq_length())
        needed = length + (kwargs.get("next_sequence_length") or 1)
        for number, old in enumerate(half.layers):
            if not length and type(old) in _PLAIN_LAYERS:
                half.layers[number] = cache_utils.DynamicLayer()  # the mask applies any window
            elif type(old) in (cache_utils.DynamicLayer, _FixedLayer) and (
                old.keys is not None and needed > old.keys.shape[2]
            ):
                half.layers[number] = new = _FixedLayer(needed + -needed % _GROWTH)
                new.update(old.keys[:, :, :length], old.values[:, :, :length])
        if length and half is not cache and kwargs.get("decoder_attention_mask") is None:
            # Or some decoders would build their own from the length, which a graph cannot read.
            kwargs["decoder_attention_mask"] = torch.ones_like(args[0])
    return prepare(*args, **kwargs)


class _Steps:
    """Stands in for the model's forward, and replays each call of one token on a padded cache."""

    def __init__(self, forward: Callable[..., Any], counter: CallCounter) -> None:
        self._forward, self._counter = forward, counter
        self._buffers: dict[Any, torch.Tensor] = {}
        self._graphs: dict[Any, Callable[[], Any]] = {}
        self._pool: Any = None
        # The cache that lives in the buffers now, and its tensors.
        self._resident_cache: Callable[[], Any] = lambda: None
        self._cache_views: dict[Any, torch.Tensor] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        """Leave the graphs out, so that a copy of the model records its own."""
        return type(self), (self._forward, self._counter)

    def kept_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name, cache = find_cache(kwargs)
        tokens: Any = kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
        layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
        is_step = layers and type(layers[0]) is _FixedLayer and tokens is not None
        wants_more = kwargs.get("output_attentions") or kwargs.get("output_hidden_states")
        if args or not is_step or tokens.shape[1] != 1 or wants_more:
            return self._forward(*args, **kwargs)
        self._counter.count()
        with self._lock:
            key = [self._adopt_cache(cache)]
            inputs = {k: self._pin_input(k, value, key) for k, value in kwargs.items() if k != name}
            if replay := self._graphs.get(tuple(key)):
                kind, field, logits = replay()
            else:
                kind, field, logits = self._record(tuple(key), inputs | {name: cache})
            return kind(logits=logits.clone(), **{field: cache})

    def _record(self, key: Any, inputs: dict[str, Any]) -> Any:
        def step() -> Any:
            output = self._forward(**inputs)
            return type(output), find_cache(output)[0], output.logits

        self._pool = self._pool or graphs.new_pool()
        try:
            first, self._graphs[key] = graphs.record(step, self._pool)
        except Exception as error:
            self._graphs, self._pool = {}, None
            if isinstance(error, EvalkitError | torch.OutOfMemoryError):
                raise
            cause = summarize(error.__context__ or error)
            raise RecordingError(
                f"cuda_graphs: a step cannot be recorded ({cause}): it must take a cache of fixed "
                "length, and read no value on the host"
            ) from error
        return first

    def _adopt_cache(self, cache: Any) -> Any:
        """Move the cache into the shared buffers, and return its shapes."""
        if (resident := self._resident_cache()) is not cache:
            if resident is not None:
                for _, layer, name in _tensors_of(resident):
                    setattr(layer, name, getattr(layer, name).clone())
            self._resident_cache = weakref.ref(cache)
        # Beam search and growth give a cache new tensors.
        for place, layer, name in _tensors_of(cache):
            if (tensor := getattr(layer, name)) is not self._cache_views.get(place):
                self._cache_views[place] = self._copy(place, tensor)
                setattr(layer, name, self._cache_views[place])
        return tuple(view.shape for place, view in self._cache_views.items() if place[1] == 0)

    def _pin_input(self, place: Any, value: Any, key: list[Any]) -> Any:
        """Copy an input to its fixed address, and add to `key` what a graph assumes about it."""
        if isinstance(value, dict):  # masks by kind of layer, or the encoder's outputs
            return type(value)(**{k: self._pin_input((place, k), v, key) for k, v in value.items()})
        if isinstance(value, torch.Tensor):
            key.append((place, value.shape, value.dtype))
            return self._copy(place, value)
        key.append((place, repr(value)))
        return value

    def _copy(self, place: Any, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a tensor into the shared buffer for `place`, which grows if it must."""
        buffer = self._buffers.get((place, tensor.dtype))
        if buffer is None or len(buffer) < tensor.numel():
            if buffer is not None:  # every graph reads the old one
                self._graphs, self._pool = {}, None
            with torch.inference_mode(False):  # so that calls outside that mode may write it
                buffer = torch.empty(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
            self._buffers[place, tensor.dtype] = buffer
        return buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


def _tensors_of(cache: Any) -> Iterator[tuple[Any, Any, str]]:
    for side, half in enumerate(halves_of(cache)):
        for number, layer in enumerate(half.layers):
            for name in ("keys", "values", "cumulative_length"):
                if isinstance(getattr(layer, name, None), torch.Tensor):
                    yield (side, number, name), layer, name
