"""Rounds linear layers with error feedback on the user's samples, for the weight-only kernels."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from evalkit.swaps.errors import EvalkitError
from evalkit.swaps.linears import find_linears, holds_floats, weight_of
from evalkit.swaps.quantized import Group, swap_weights
from evalkit.swaps.replaying import Replay
from evalkit.swaps.swap import Context, Coverage, Globs, Range, parents_of
from evalkit_kernels.feedback import Curvature, Grid, Moments, damped, round_columns
from evalkit_kernels.quantize import (
    Int4Weight,
    Int8Weight,
    fit_int4,
    in_groups,
    pack_int4,
    quantize_int8,
)

# By `LAYER/PART`: each layer's codes and scales, and a few of the weights that they came from.
Rounded = dict[str, Tensor]
# A share of the median input's weight. It grows where there are few tokens for each channel.
_DAMPING = 0.03
# Attention rests on a text's first token, so an error there reaches all others. It counts for at
# least this share of them.
_FIRST_TOKEN = 0.25
# The shares of a group's range that are tried, as clipping its extremes refines all other steps.
_RANGES = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7)
_SAMPLED_WEIGHTS = 64
_FORMAT_VERSION = 3


def gptq(
    model: nn.Module,
    bits: Literal[4, 8],
    group: Group,
    packed: bool,
    embeddings: bool,
    calibration: Annotated[int, Range(1)],
    include: Globs,
    exclude: Globs,
    context: Context,
    weights: str | None = None,
) -> Coverage:
    selected = embeddings, include, exclude
    if weights:
        rounded = read_rounded(weights, bits, group)
    else:
        rounded = _calibrate(model, bits, group, *selected, context)
    look_up = functools.partial(rounded_weight, rounded, weights or "the cache")
    coverage = swap_weights(model, bits, group, packed, *selected, context, look_up)
    source = "as saved" if weights else f"on {calibration} samples that the verdict does not use"
    coverage.notes.append(f"rounded {source}")
    return coverage


def save_rounded(model: nn.Module, context: Context, path: str, options: dict[str, Any]) -> None:
    bits, group = options["bits"], options["group"]
    selected = options["embeddings"], options["include"], options["exclude"]
    facts = {"format_version": str(_FORMAT_VERSION), "grid": _name_grid(bits, group)}
    facts["calibrated_on"] = " ".join(context.sample_hashes)
    save_file(_calibrate(model, bits, group, *selected, context), path, facts)


def read_rounded(path: str, bits: int, group: int) -> Rounded:
    try:
        with safe_open(path, "pt") as file:
            version, grid = int(file.metadata()["format_version"]), file.metadata()["grid"]
        rounded = load_file(path)
    except (SafetensorError, OSError, TypeError, KeyError, ValueError):
        raise EvalkitError(
            f"{path} holds no weights of gptq: restore it, or search again"
        ) from None
    if version > _FORMAT_VERSION:
        raise EvalkitError(f"{path} has a newer format version: upgrade evalkit")
    if grid != _name_grid(bits, group):
        raise EvalkitError(f"{path} was rounded with {grid}: set that")
    return rounded


def rounded_weight(rounded: Rounded, origin: str, name: str, weight: Tensor) -> Any:
    """Return a layer's Int4Weight or Int8Weight, if it was made from this weight."""
    then, now = rounded.get(f"{name}/sample"), _sample(weight)
    if then is None or then.shape != now.shape or not torch.allclose(then, now, 0.01, 1e-6):
        raise EvalkitError(
            f"{origin} was not rounded from this model's {name}: leave out weights, or search again"
        )
    codes, scales = (rounded[f"{name}/{part}"].to(weight.device) for part in ("codes", "scales"))
    if (zeros := rounded.get(f"{name}/zeros")) is None:
        return Int8Weight(codes, scales)
    middles = (8 - zeros.to(scales.device, torch.float32)) * scales
    return Int4Weight(codes, scales.to(weight.dtype), middles.to(weight.dtype), weight.shape[1])


def _name_grid(bits: int, group: int) -> str:
    return f"bits=4 group={group}" if bits == 4 else "bits=8"


def _sample(weight: Tensor) -> Tensor:
    rows = torch.linspace(0, len(weight) - 1, _SAMPLED_WEIGHTS).long()
    return weight[rows, torch.arange(_SAMPLED_WEIGHTS) % weight.shape[1]].float().cpu()


def _calibrate(
    model: nn.Module,
    bits: int,
    group: int,
    embeddings: bool,
    include: list[str],
    exclude: list[str],
    context: Context,
) -> Rounded:
    """Round block after block, on the plain blocks' outputs, and keep each as it is done."""
    if context.calibrate is None or context.kept is None:
        raise EvalkitError("it has no samples here: export its record, or give it weights=FILE")
    layers, _ = find_linears(model, holds_floats, "linear layer", include, exclude, embeddings)
    replay, parts = Replay(model), dict[str, dict[str, Any]]()
    for name, layer in layers.items():
        block = next((outer for outer in parents_of(name) if outer in replay.blocks), "")
        if holds_floats(layer):  # embeddings have no inputs to learn from
            parts.setdefault(block, {})[name] = layer
    files = {block: context.kept / f"block {block}.safetensors" for block in parts}
    left = {block for block, file in files.items() if not _is_whole(file)}
    context.kept.mkdir(parents=True, exist_ok=True)
    for number, block in enumerate(["", *replay.blocks]):
        if not left:
            break
        context.report(f"calibrating block {number} of {len(replay.blocks)}")
        with _watching(parts[block] if block in left else {}) as moments:
            if block:
                replay.run(block)
            else:  # the whole model runs once, which serves the layers outside its blocks
                with replay.recording():
                    context.calibrate(model)
        if block in left:
            rounded = Rounded()
            for name, layer in parts[block].items():
                rounded |= _round_layer(name, weight_of(layer), moments.pop(name), bits, group)
            save_file(rounded, unfinished := files[block].with_suffix(f".{os.getpid()}"))
            unfinished.replace(files[block])
            left.remove(block)
    rounded = {key: part for file in files.values() for key, part in load_file(file).items()}
    _refuse_other_rounding(rounded, context)
    return rounded


def _is_whole(file: Path) -> bool:
    with contextlib.suppress(SafetensorError, OSError), safe_open(file, "pt"):
        return True
    return False


@contextlib.contextmanager
def _watching(layers: dict[str, Any]) -> Iterator[dict[str, Moments]]:
    moments = {name: Moments() for name in layers}
    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            add = functools.partial(_add_inputs, moments[name])
            hooks.enter_context(layer.register_forward_pre_hook(add))
        yield moments


def _add_inputs(moments: Moments, _layer: nn.Module, args: tuple[Tensor, ...]) -> None:
    rows = args[0]
    if rows.ndim == 3 and rows.shape[1] > 1:
        rows = rows.to(torch.float32, copy=True)
        sizes = rows.square().sum(dim=2, keepdim=True)
        wanted = _FIRST_TOKEN * sizes[:, 1:].sum(dim=1) / sizes[:, 0].clamp_min(1e-12)
        rows[:, 0] *= wanted.clamp(1, rows.shape[1]).sqrt()
    moments.add(rows)


def _refuse_other_rounding(rounded: Rounded, context: Context) -> None:
    """Note the weights' hash among the choices that a record keeps, or compare it with that."""
    names, content = sorted(rounded), hashlib.sha256()
    for name in names:
        content.update(rounded[name].view(torch.uint8).numpy().data)
    key = f"gptq {hashlib.sha256(' '.join(names).encode()).hexdigest()[:8]}"
    if context.choices.setdefault(key, found := content.hexdigest()[:16]) != found:
        raise EvalkitError(
            "it rounds to other weights here than those that were judged: set EVALKIT_CACHE to "
            "the cache that judged them, on that machine, or judge it again with another out"
        )


@torch.inference_mode()
def _round_layer(name: str, weight: Tensor, moments: Moments, bits: int, group: int) -> Rounded:
    width, floats = weight.shape[1], weight.float()
    # An expert that no token has reached is rounded to the nearest codes.
    seen = moments.total() if moments.count else floats.new_zeros(width, width)
    if not seen.isfinite().all():
        raise EvalkitError(f"{name} gets an input that is not finite: set another dtype")
    inputs = Curvature(damped(seen, _DAMPING * (1 + 2 * width / max(moments.count, 1)) ** 2))
    if bits == 8:
        scales = quantize_int8(floats).scales
        steps = scales[:, None]
        grid = Grid(-127 * steps, 254 * steps, width, torch.linspace(0, 1, 255))
        codes = round_columns(floats, grid, inputs)[0].short() - 127
        parts = {"codes": codes.to(torch.int8), "scales": scales}
    else:
        scales, zeros = _fit_ranges(in_groups(floats, group), in_groups(inputs.costs[None], group))
        grid = Grid(-zeros * scales, 15 * scales, group, torch.linspace(0, 1, 16))
        codes = in_groups(round_columns(floats, grid, inputs)[0], group)
        parts = {"codes": pack_int4(codes, scales, zeros, width).packed}
        parts |= {"scales": scales.bfloat16(), "zeros": zeros.to(torch.uint8)}
    parts["sample"] = _sample(weight)
    return {f"{name}/{part}": values.cpu().contiguous() for part, values in parts.items()}


def _fit_ranges(groups: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
    """Return each group's scale and zero point, for the range that costs it least."""
    low, high = groups.amin(dim=2), groups.amax(dim=2)
    grids, losses = [fit_int4(share * low, share * high) for share in _RANGES], []
    for scales, zeros in grids:
        steps = groups / scales[..., None] + zeros[..., None]
        errors = steps.round().clamp_(0, 15).sub_(steps).square_()
        losses.append(errors.mul_(costs).sum(dim=2) * scales.square())
    best = torch.stack(losses).argmin(dim=0, keepdim=True)
    scales, zeros = (torch.stack(part).gather(0, best)[0] for part in zip(*grids, strict=True))
    return scales, zeros
