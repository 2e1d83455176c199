"""Packs a variant's weights in the compressed-tensors format, which vLLM and transformers load."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from evalkit.errors import EvalkitError, UsageError, describe_extra
from evalkit.job import Step, Variant
from evalkit.runtimes.swapping import apply_variant, copy_sharing_weights
from evalkit.swaps.gptq import read_rounded, rounded_weight
from evalkit.swaps.packed import fused_name
from evalkit.swaps.quantized import runs_on_cpu
from evalkit.swaps.swap import Context
from evalkit.traits import built_in_variants
from evalkit_kernels import int8_cpu
from evalkit_kernels.quantize import (
    Int4Weight,
    Int8Weight,
    quantize_fp8,
    quantize_int4,
    quantize_int8,
    quantize_weight,
)

_HELD = ("gptq", "int4", "int8_weights", "int8", "fp8")
_CANNOT = "compressed-tensors cannot hold"
_PER_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
_ACTIVATIONS = {
    "int8": _PER_TOKEN | {"type": "int", "symmetric": False},
    "fp8": _PER_TOKEN | {"type": "float", "symmetric": True},
}
_FORMATS = {"int8": "int-quantized", "fp8": "float-quantized"}


@dataclass(frozen=True)
class _Layer:
    # The scheme's fields, other than its targets.
    scheme: dict[str, Any]
    rounded: Int4Weight | Int8Weight


def is_lossy(step: Step) -> bool:
    return not (Variant("", (step,)).is_exact or step.traits.stops_loops)


def refuse_other_swaps(variant: Variant) -> None:
    """Raise, with its name, if the format cannot hold one of the variant's lossy swaps."""
    if not util.find_spec("compressed_tensors"):
        raise EvalkitError(describe_extra("--format compressed-tensors", "quantized"))
    steps = [*filter(is_lossy, variant.steps)]
    for step in steps:
        if _name_of(step) not in _HELD:
            kinds = f"{', '.join(_HELD[:-1])} and {_HELD[-1]}"
            raise UsageError(f"{_CANNOT} {step.name}, but only {kinds}: leave out --format")
        if step.options.get("smoothing") is not None:
            raise UsageError(f"{_CANNOT} {step.name}'s smoothing: leave out --format, or smoothing")
    if not steps:
        raise UsageError(f"{variant.label} quantizes nothing: leave out --format")


def round_in_place(model: Any, steps: Sequence[Step], context: Context) -> dict[str, _Layer]:
    """Give the model's layers the values that the swaps would store, still as floats."""
    coverages = apply_variant(copy_sharing_weights(model), Variant("", tuple(steps)), context)[1]
    modules, layers = dict(model.named_modules(remove_duplicate=False)), dict[str, _Layer]()
    for step, coverage in zip(steps, coverages, strict=True):
        kind, round_layer = _name_of(step), _find_rounding(step, model, context)
        for name in coverage.counters:
            layer = modules.get(name)
            # transformers fails to load packed embeddings, and the zero points of experts.
            if not isinstance(layer, nn.Linear):
                what = "experts" if layer is None else f"{type(layer).__name__} layers"
                raise UsageError(
                    f"{_CANNOT} {what}, such as {name}: add them to "
                    f"variant.{step.name}.exclude and judge that, or leave out --format"
                )
            rounded = round_layer(name, layer.weight)
            if isinstance(rounded, Int4Weight):  # a kernel may have rounded its middles
                rounded = rounded.with_exact_middles()
            layers[name] = _describe(name, kind, rounded)
            # A loader holds the scales in the model's dtype.
            loaded = replace(rounded, scales=rounded.scales.to(model.dtype).float())
            values = loaded.dequantize(torch.float32).to(model.dtype)
            layer.weight = nn.Parameter(values, requires_grad=False)
    _refuse_split_siblings(modules, layers)
    if any(weight_name.rpartition(".")[0] in layers for weight_name in _tied_names(model)):
        _untie(model)
    return layers


def compress(model: Any, layers: dict[str, _Layer]) -> Callable[[Path], None]:
    """Pack those layers in place. Return what adds their description to a saved config."""
    from compressed_tensors import ModelCompressor, quantization

    targets = defaultdict(list)
    for name, layer in layers.items():
        targets[repr(layer.scheme)].append(name)
    groups = {
        f"group_{number}": layers[names[0]].scheme | {"targets": names}
        for number, names in enumerate(targets.values())
    }
    formats = {layer.scheme["format"] for layer in layers.values()}
    config = quantization.QuantizationConfig(
        config_groups=groups,
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        # vLLM refuses a linear layer that is on neither list.
        ignore=[
            n for n, m in model.named_modules() if isinstance(m, nn.Linear) and n not in layers
        ],
    )
    quantization.apply_quantization_config(model, config)
    for name, layer in layers.items():
        module, rounded = model.get_submodule(name), layer.rounded
        # The library finds the codes again, which half precision could move by a step.
        module.weight.data = rounded.dequantize(torch.float32)
        module.weight_scale.data = rounded.scales.reshape(len(rounded.scales), -1)
        if isinstance(rounded, Int4Weight):
            module.weight_zero_point.data = (rounded.zeros() - 8).to(torch.int8)
    (compressor := ModelCompressor(config)).compress_model(model)
    for weight in (w for w in model.parameters() if w.dtype is torch.float32):
        # A checkpoint in half precision is only widened to be judged.
        for half in (weight.bfloat16(), weight.half()):
            weight.data = half if torch.equal(half.float(), weight.float()) else weight.data
    return lambda folder: compressor.update_config(str(folder))


def load_without_activation_rounding(folder: Path, like: Any) -> Any:
    """Load the checkpoint as transformers does, so that only its weights differ from floats."""
    from compressed_tensors.quantization import disable_quantization

    model = type(like).from_pretrained(folder, attn_implementation=like.config._attn_implementation)
    model.hf_quantizer.compressor.decompress_model(model)
    return model.apply(disable_quantization).to(like.device)


def _name_of(step: Step) -> str:
    return built_in.name if (built_in := built_in_variants().get(step.swap)) else step.name


def _find_rounding(step: Step, model: Any, context: Context) -> Callable[[str, Tensor], Any]:
    kind, options = _name_of(step), step.options
    bits, group = options.get("bits", 4 if kind == "int4" else 8), options.get("group", 0)
    saved = read_rounded(options["weights"], bits, group) if kind == "gptq" else {}
    int8_bits = int8_cpu.weight_bits() if kind == "int8" and runs_on_cpu(model, context) else 8
    ways: dict[str, Callable[[str, Tensor], Any]] = {
        "gptq": functools.partial(rounded_weight, saved, step.name),
        "int4": lambda _, weight: quantize_int4(weight, group, torch.float32),
        "int8_weights": lambda _, weight: quantize_int8(weight),
        "int8": lambda _, weight: Int8Weight(*quantize_weight(weight, int8_bits)),
        "fp8": lambda _, weight: Int8Weight(*quantize_fp8(weight)),
    }
    return ways[kind]


def _describe(name: str, kind: str, rounded: Any) -> _Layer:
    scheme = {"format": _FORMATS.get(kind, "pack-quantized")}
    if isinstance(rounded, Int8Weight):
        weights = {
            "num_bits": 8,
            "type": "float" if kind == "fp8" else "int",
            "strategy": "channel",
        }
        more = {"weights": weights, "input_activations": _ACTIVATIONS.get(kind)}
        return _Layer(scheme | more, rounded)
    if rounded.in_features % (group := 2 * rounded.packed.shape[2]):
        raise UsageError(
            f"{_CANNOT} groups of {group} in {name}, which has {rounded.in_features} inputs: "
            "choose a group that divides them, or exclude it"
        )
    weights = {"num_bits": 4, "strategy": "group", "group_size": group, "symmetric": False}
    return _Layer(scheme | {"weights": weights}, rounded)


def _refuse_split_siblings(modules: dict[str, nn.Module], layers: dict[str, _Layer]) -> None:
    first: dict[str, tuple[str, Any]] = {}
    for name in (name for name, module in modules.items() if isinstance(module, nn.Linear)):
        scheme = layers[name].scheme if name in layers else None
        sibling, its_scheme = first.setdefault(fused_name(name), (name, scheme))
        if scheme != its_scheme:
            raise UsageError(
                f"vLLM runs {sibling} and {name} as one layer: quantize them alike, or leave out "
                "--format"
            )


def _tied_names(model: Any) -> list[str]:
    return [name for pair in model.all_tied_weights_keys.items() for name in pair]


def _untie(model: Any) -> None:
    """Give every layer that shared a weight its own, since they no longer hold the same."""
    for name in _tied_names(model):
        owner, _, part = name.rpartition(".")
        weight = model.get_parameter(name).clone()
        setattr(model.get_submodule(owner), part, nn.Parameter(weight, requires_grad=False))
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}
