"""Runs a step of Whisper's decoding with little Python, which otherwise takes half of its time.

A decoder layer launches its kernels in two batches, one on each side of the cache's update, and the
model skips the wrappers and masks that one new token does not need. Other calls run as usual.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.cache_utils import EncoderDecoderCache
from transformers.modeling_outputs import Seq2SeqLMOutput

from evalkit.swaps.attention import has_usual_attention
from evalkit.swaps.backend import require_cpu
from evalkit.swaps.cross_cache import use_codes
from evalkit.swaps.decoding import find_cache, stored_in, wrap_forward
from evalkit.swaps.errors import MisfitError
from evalkit.swaps.linears import SwappedLinear
from evalkit.swaps.quick_ops import find_gelu
from evalkit.swaps.swap import CallCounter, Coverage, hooks_of, is_untouched
from evalkit.swaps.whisper_padding import split_bias
from evalkit_kernels import floats_cpu
from evalkit_kernels.cpu import library

# A step's arguments. Any other must be unset or false.
_OF_A_STEP = {"decoder_input_ids", "encoder_outputs", "use_cache", "return_dict", "attention_mask"}
_OF_A_STEP |= {"cache_position"}
_NORMS = "self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm"


def fused_steps(model: Any) -> Coverage:
    require_cpu(model)
    if type(model).__name__ != "WhisperForConditionalGeneration" or model.dtype != torch.float32:
        raise MisfitError("it matches nothing: it needs a Whisper model in float32")
    coverage, decoder = Coverage(), model.model.decoder
    if is_untouched(model.model) and is_untouched(decoder) and "forward" not in vars(model):
        wrap_forward(model, functools.partial(_step, model, coverage.add("the steps of generate")))
    for number, layer in enumerate(decoder.layers):
        if _can_fuse(layer):
            counter = coverage.add(f"model.decoder.layers.{number}")
            gelu = find_gelu(layer.activation_fn)
            wrap_forward(layer, functools.partial(_layer_step, layer, gelu, counter))
    return coverage


def _is_decoding(cache: Any, tokens: Tensor, layer: int = 0) -> bool:
    """Say whether this is one new token, after a call that has cached the encoder's keys."""
    is_cached = isinstance(cache, EncoderDecoderCache) and cache.is_updated.get(layer, False)
    is_cached = is_cached and not cache.is_compileable  # a static cache needs its mask
    return is_cached and tokens.shape[1] == 1 and not (torch.is_grad_enabled() or is_compiling())


def _step(model: Any, counter: CallCounter, forward: Any, /, *args: Any, **inputs: Any) -> Any:
    counter.count()
    (name, cache), tokens = find_cache(inputs), inputs.get("decoder_input_ids")
    given = {key for key, value in inputs.items() if value is not None and value is not False}
    is_step = {"decoder_input_ids", "encoder_outputs", "use_cache"} <= given <= {name, *_OF_A_STEP}
    decoder = model.model.decoder
    is_step = is_step and "return_dict" in given and is_untouched(decoder)
    if args or tokens is None or not is_step or not _is_decoding(cache, tokens):
        return forward(*args, **inputs)
    hidden = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[cache.get_seq_length()]
    options, states = {name: cache, "use_cache": True}, inputs["encoder_outputs"][0]
    for layer in decoder.layers:
        hidden = layer(hidden, None, states, **options)
    return Seq2SeqLMOutput(logits=model.proj_out(decoder.layer_norm(hidden)), **{name: cache})


def _can_fuse(layer: Any) -> bool:
    """Say whether the layer and its attention are still Whisper's. The rest may be swapped."""
    if type(layer).__name__ != "WhisperDecoderLayer" or "forward" in vars(layer):
        return False
    return all(
        type(attention).__name__ == "WhisperAttention"
        and "forward" not in vars(attention)
        and has_usual_attention(attention.config)
        and not attention.head_dim % library("vectors").LANES
        for attention in (layer.self_attn, layer.encoder_attn)
    ) and all(hasattr(linear, "out_features") for linear in (layer.fc1, layer.fc2))


def _layer_step(
    layer: Any, gelu: str | None, counter: CallCounter, forward: Any, /, *args: Any, **inputs: Any
) -> Any:
    counter.count()
    cache, number = find_cache(inputs)[1], layer.encoder_attn.layer_idx
    if len(args) == 3 and args[1] is None and _is_decoding(cache, hidden := args[0], number):
        # The buffers belong to one call of `generate`, so that threads cannot share them.
        steps = vars(cache).setdefault("evalkit_steps", _Steps())
        if (key := (id(layer), len(hidden))) not in steps:
            is_plain = hidden.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
            is_plain = is_plain and not (inputs.get("output_attentions") or _has_hooks(layer))
            steps[key] = _LayerStep(layer, gelu, hidden) if is_plain else None
        if (step := steps[key]) and inputs.get("encoder_attention_mask") is None:
            return step(hidden, args[2], cache)
    return forward(*args, **inputs)


def _has_hooks(layer: nn.Module) -> bool:
    """Say whether someone watches a part of the layer, whose calls must then really be made."""
    parts = list(layer.modules())[1:]
    return any(hook not in (split_bias, use_codes) for part in parts for hook in hooks_of(part))


class _Steps(dict[tuple[int, int], Any]):
    """Holds a cache's steps. A copy is empty, as their launches point into these very buffers."""

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return _Steps, ()


class _LayerStep:
    """Holds one layer's buffers for a number of rows, and the launches that read and write them."""

    def __init__(self, layer: Any, gelu: str | None, hidden: Tensor) -> None:
        own, cross = layer.self_attn, layer.encoder_attn
        self._layer, self._counters = layer, list[CallCounter]()
        x, normed, q, k, v, mixed, update = hidden.new_empty(7, *hidden.shape)
        wide = hidden.new_empty(len(x), 1, layer.fc1.out_features)
        self._room = hidden.new_empty(len(x), 2 + x.shape[-1] + wide.shape[-1])
        self._x, self._update, self._mixed, self._wide = x, update, mixed, wide
        self._q, self._k, self._v = (t.view(len(x), -1, 1, own.head_dim) for t in (q, k, v))
        first, second, third = (getattr(layer, name) for name in _NORMS)
        self._before = floats_cpu.join_launches(
            self._norm(first, None, normed),
            self._linear(own.q_proj, normed, q),
            self._linear(own.k_proj, normed, k),
            self._linear(own.v_proj, normed, v),
        )
        self._between = floats_cpu.join_launches(
            self._linear(own.out_proj, mixed, update),
            self._norm(second, update, normed),
            self._linear(cross.q_proj, normed, q),
        )
        self._after = floats_cpu.join_launches(
            self._linear(cross.out_proj, mixed, update),
            self._norm(third, update, normed),
            self._linear(layer.fc1, normed, wide),
            floats_cpu.launch_gelu(gelu, wide) if gelu else _call(layer.activation_fn, wide, wide),
            self._linear(layer.fc2, wide, update),
        )
        # What the cross-attention was last given, its call, and the launches that follow the cache.
        self._heard: list[Any] = [None]
        self._cross: Any = None
        self._rest: list[floats_cpu.Launch] = []

    def __call__(self, hidden: Tensor, states: Tensor, cache: Any) -> Tensor:
        attention = self._layer.self_attn
        heard = cache.cross_attention_cache.layers[attention.layer_idx]
        stored = [vars(heard)[name] for name in stored_in(heard)]
        given = [states, torch.get_num_threads(), *stored]
        if not all(map(operator.is_, given, self._heard)):
            self._heard = given
            self._prepare_cross_attention(states, stored, attention.scaling)
        for counter in self._counters:
            counter.calls += 1
        self._x.copy_(hidden)
        floats_cpu.run_launches(*self._before)
        # The cache may keep the very tensors that it is given only while it is empty.
        keys, values = cache.self_attention_cache.update(self._k, self._v, attention.layer_idx)
        own = floats_cpu.Attention(self._q, keys, values, None, False, attention.scaling)
        floats_cpu.run_launches(own.launch(self._mixed), *self._rest)
        return self._x + self._update

    def _prepare_cross_attention(self, states: Tensor, stored: list[Tensor], scale: float) -> None:
        has_bias = states.shape[-1] > self._x.shape[-1]
        bias = states[:, None, None, :, -1].contiguous() if has_bias else None
        if len(stored) > 2:
            self._cross = floats_cpu.AttentionToCodes(self._q, stored, bias, scale)
        else:
            self._cross = floats_cpu.Attention(self._q, stored[0], stored[1], bias, False, scale)
        launch = self._cross.launch(self._mixed)
        self._rest = floats_cpu.join_launches(*self._between, launch, *self._after)

    def _linear(self, linear: Any, x: Tensor, out: Tensor) -> floats_cpu.Launch:
        if type(linear) is SwappedLinear and (launch := linear.launch(x, out, self._room)):
            self._counters.append(linear.counter)
            return launch
        return _call(linear, x, out)

    def _norm(self, norm: Any, update: Tensor | None, out: Tensor) -> floats_cpu.Launch:
        """Add any update to the hidden states, and normalize them."""
        x = self._x
        if type(norm) is nn.LayerNorm and is_untouched(norm):
            return floats_cpu.launch_layernorm(x, update, norm.weight, norm.bias, norm.eps, out)
        return lambda: out.copy_(norm(x if update is None else x.add_(update)))


def _call(layer: Any, x: Tensor, out: Tensor) -> floats_cpu.Launch:
    return lambda: out.copy_(layer(x))
