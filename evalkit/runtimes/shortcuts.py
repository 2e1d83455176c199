"""Generates with less work where no clock runs. Nothing changes but rounding.

Each prompt is read without padding, and what all begin with only once. A row that has ended leaves
the batch, the cache is not copied at each step, and matmuls go to the fastest kernel that needs
no copy of the weight.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import cache_utils

from evalkit.swaps.choosing import KernelFactories, choose, made_up
from evalkit.swaps.decoding import find_cache, keeps_all_states, trimming_steps, wrapping_forward
from evalkit.swaps.suppression import suppressing_quickly
from evalkit.swaps.swap import Context
from evalkit.text import count_common
from evalkit_kernels.floats_cpu import NativeLinear, has_onednn, onednn_linear

# After a shared stem, attention needs a mask and is slower, so a short stem is not worth it.
_LEAST_STEM_SHARE = 1 / 8
# The kernels are timed on the rows of a step and of a prompt.
_STEP_ROWS, _MOST_STEP_ROWS, _PROMPT_ROWS, _TIMED_SHAPE = 8, 64, 256, (2048, 1024)
_BY_TOKEN = {"input_ids", "attention_mask", "position_ids"}
_KERNELS: dict[str, Any] = {
    "torch": F.linear,
    "onednn": onednn_linear,
    "native": lambda x, weight, bias: NativeLinear(weight, bias)(x),
}


@contextlib.contextmanager
def taking_shortcuts(model: Any) -> Iterator[None]:
    """Change a float32 model on the CPU for one call of `generate`."""
    with contextlib.ExitStack() as changes:
        for layer in filter(_is_plain_linear, model.modules()):
            changes.enter_context(wrapping_forward(layer, _multiply))
        changes.enter_context(wrapping_forward(model, _read_prompts))
        changes.enter_context(trimming_steps(model))
        changes.enter_context(suppressing_quickly(model))
        yield


def _is_plain_linear(layer: Any) -> bool:
    is_plain = type(layer) is nn.Linear and "forward" not in vars(layer)
    is_plain = is_plain and type(layer.weight.data) is Tensor and layer.weight.is_contiguous()
    return is_plain and layer.weight.dtype is torch.float32


def _multiply(forward: Any, x: Tensor) -> Tensor:
    rows = _STEP_ROWS if x.numel() <= _MOST_STEP_ROWS * x.shape[-1] else _PROMPT_ROWS
    layer, is_plain = forward.__self__, x.dtype is torch.float32 and x.numel()
    kernel = _fastest_kernel(rows) if is_plain else "torch"
    return forward(x) if kernel == "torch" else _KERNELS[kernel](x, layer.weight, layer.bias)


@functools.cache
def _fastest_kernel(rows: int) -> str:
    x, weight = made_up(rows, _TIMED_SHAPE[1]), made_up(*_TIMED_SHAPE)
    names = ["torch", "onednn"] if has_onednn(torch.float32) else ["torch"]
    names += ["native"] if rows == _STEP_ROWS else []
    calls = {name: functools.partial(_KERNELS[name], x, weight, None) for name in names}
    ways: KernelFactories = {name: functools.partial(calls.get, name) for name in names}  # type: ignore[misc]
    return choose(Context(), f"an unpacked linear layer, {rows} rows", ways)


def _read_prompts(forward: Any, /, *args: Any, **inputs: Any) -> Any:
    """Read a batch's prompts one by one into its empty cache. Any other call passes through."""
    if args or not _is_plain_prefill(inputs):
        return forward(*args, **inputs)
    (cache_name, cache), mask = find_cache(inputs), inputs["attention_mask"].bool()
    prompts = [tuple(row[on].tolist()) for row, on in zip(inputs["input_ids"], mask, strict=True)]
    options = {name: value for name, value in inputs.items() if name not in _BY_TOKEN}

    def read(tokens: tuple[int, ...], start: int, past: Any) -> Any:
        positions = inputs["position_ids"][0][mask[0]][0] + torch.arange(start, len(tokens))
        given = {"input_ids": torch.tensor([tokens[start:]]), "position_ids": positions[None]}
        return forward(**options | given | {cache_name: past}), past

    stem, shared = count_common(*(p[:-1] for p in prompts)), cache_utils.DynamicCache()
    if stem := stem if stem >= _LEAST_STEM_SHARE * mask.shape[1] and len({*prompts}) > 1 else 0:
        read(prompts[0][:stem], 0, shared)
    outputs = {p: read(p, stem, copy.deepcopy(shared)) for p in dict.fromkeys(prompts)}
    rows, pasts = zip(*(outputs[prompt] for prompt in prompts), strict=True)
    for number, layers in enumerate(zip(*(past.layers for past in pasts), strict=True)):
        keys, values = (
            torch.cat([F.pad(x, (0, 0, mask.shape[1] - x.shape[2], 0)) for x in states])
            for states in zip(*((layer.keys, layer.values) for layer in layers), strict=True)
        )
        cache.update(keys, values, number)
    logits = torch.cat([row.logits[:, -1:] for row in rows])
    return type(rows[0])(**{"logits": logits, find_cache(rows[0])[0]: cache})


def _is_plain_prefill(inputs: dict[str, Any]) -> bool:
    """Tell whether it reads left-padded tokens into a cache that keeps every key and value."""
    cache = find_cache(inputs)[1]
    if type(cache) is not cache_utils.DynamicCache or cache.get_seq_length():
        return False
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    if tensors.keys() != _BY_TOKEN or any(tensor.ndim != 2 for tensor in tensors.values()):
        return False
    is_left_padded = bool((tensors["attention_mask"].diff() >= 0).all())
    return is_left_padded and all(map(keeps_all_states, cache.layers))
