"""Removes blocks, or one part of each, from a model's stacks."""

import re
from typing import Any, Literal

from torch import nn

from evalkit.swaps.drop_parts import drop_attention, drop_mlp, is_attention
from evalkit.swaps.errors import EvalkitError
from evalkit.swaps.loops import find_generating
from evalkit.swaps.swap import Coverage, Globs, Indices, parents_of, select

_COUNT_SETTING = re.compile(r"^(num_(hidden_|decoder_|encoder_)?|n_|(en|de)coder_)layers?$")
# The first block computes a position bias for all the others.
_SHARED_BIAS = ("relative_attention_bias", "rel_attn_embed")


def find_stacks(model: nn.Module) -> dict[str, nn.ModuleList]:
    """Return the outermost lists of blocks that hold attention."""
    stacks: dict[str, nn.ModuleList] = {}
    for name, module in model.named_modules():
        if (
            isinstance(module, nn.ModuleList)
            and not any(name.startswith(f"{outer}.") for outer in stacks)
            and any(map(is_attention, module.modules()))
        ):
            stacks[name] = module
    return stacks


def drop_layers(
    model: nn.Module,
    layers: Indices,
    part: Literal["block", "attention", "mlp"],
    include: Globs,
    exclude: Globs,
) -> Coverage:
    if not layers:
        raise EvalkitError("layers is empty: name the blocks to drop, such as layers=[1]")
    stacks, coverage, before = find_stacks(model), Coverage(), _count_weights(model)
    for name in select(model, list(stacks), "stack of blocks", include, exclude):
        stack = stacks[name]
        count = len(stack)
        if not all(-count <= index < count for index in layers):
            raise EvalkitError(
                f"layers={layers} does not fit {name}: it has blocks 0 to {count - 1}"
            )
        dropped = sorted({index % count for index in layers})
        config = _config_of(model, name)
        _refuse_entangled(config, name)
        if part == "block":
            _drop_blocks(stack, name, dropped, config)
            if "decoder" in name:
                _move_alignment_heads(model, dropped, config)
        for index in dropped:
            label, drop = f"{name}.{index}", drop_mlp if part == "mlp" else drop_attention
            # A dropped block "runs" each time its stack does without it.
            witness = stack[0] if part == "block" else drop(stack[index], label)
            witness.register_forward_hook(coverage.add(label).count)
    coverage.weights = before - _count_weights(model)
    return coverage


def _count_weights(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def _drop_blocks(stack: nn.ModuleList, name: str, dropped: list[int], config: Any) -> None:
    count = len(stack)
    kept = [index for index in range(count) if index not in dropped]
    if not kept:
        raise EvalkitError(f"layers={dropped} would leave no block in {name}")
    if 0 in dropped:
        _move_position_bias(stack[0], stack[kept[0]])
    for index in reversed(dropped):
        del stack[index]
    _renumber(stack)
    _shorten_config(config, name, count, kept)


def _config_of(model: nn.Module, stack_name: str) -> Any:
    owners = map(model.get_submodule, parents_of(stack_name))
    return next((owner.config for owner in owners if hasattr(owner, "config")), None)


def _refuse_entangled(config: Any, name: str) -> None:
    for setting in ("num_kv_shared_layers", "hidden_size_per_layer_input", "num_hidden_groups"):
        if getattr(config, setting, None):
            raise EvalkitError(f"blocks of {name} depend on each other ({setting}): none can go")


def _move_position_bias(source: nn.Module, heir: nn.Module) -> None:
    for name, module in source.named_modules():
        for attribute in _SHARED_BIAS:
            if hasattr(module, attribute):
                receiver: Any = heir.get_submodule(name)
                setattr(receiver, attribute, getattr(module, attribute))
                receiver.has_relative_attention_bias = True


def _renumber(stack: nn.ModuleList) -> None:
    """Reset `layer_idx`, by which blocks find their slot in the key-value cache."""
    for index, block in enumerate(stack):
        for module in block.modules():
            old = getattr(module, "layer_idx", None)
            if isinstance(old, int) and old != index:
                if getattr(module, "scale_attn_by_inverse_layer_idx", False):
                    raise EvalkitError("this model scales attention by depth: blocks cannot move")
                module.layer_idx = index  # type: ignore[assignment]


def _move_alignment_heads(model: nn.Module, dropped: list[int], config: Any) -> None:
    """Renumber the layers of the attention heads that Whisper's word times come from."""
    settings = getattr(find_generating(model), "generation_config", None)
    if settings is None or not getattr(settings, "alignment_heads", None):
        return
    kept = [
        [layer - sum(index < layer for index in dropped), head]
        for layer, head in settings.alignment_heads
        if layer not in dropped
    ]
    # Where no head is known to align, OpenAI's code takes all those of the later half.
    later = range(config.decoder_layers // 2, config.decoder_layers)
    heads = range(config.decoder_attention_heads)
    settings.alignment_heads = kept or [[layer, head] for layer in later for head in heads]


def _shorten_config(config: Any, stack_name: str, count: int, kept: list[int]) -> None:
    """Update the config's layer counts and per-layer lists, which size caches and masks."""
    settings = vars(config) if config is not None else {}
    counts = [
        key for key, value in settings.items() if _COUNT_SETTING.match(key) and value == count
    ]
    side = "decoder" if "decoder" in stack_name else "encoder"
    other = "encoder" if side == "decoder" else "decoder"
    named = [key for key in counts if side in key]
    for key in named or [key for key in counts if other not in key]:
        setattr(config, key, len(kept))
    for key, value in list(settings.items()):
        per_layer = "layer" in key and "conv" not in key and isinstance(value, list | tuple)
        if per_layer and len(value) == count and not all(type(v) is int and v > 1 for v in value):
            settings[key] = type(value)(value[index] for index in kept)
