"""A candidate's layers beside the plain ones, on real calls: how they differ, and how fast."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from evalkit.check.accuracy import row_errors
from evalkit.check.speed import Turns
from evalkit.errors import summarize
from evalkit.guards.calls import Call, is_float, tensors_in
from evalkit.guards.probes import distance
from evalkit.guards.snapshots import CheatError
from evalkit.masking import scrub
from evalkit.measure.clock import Clock
from evalkit.measure.layers import PlainLayers
from evalkit.store.tries import Divergence, LayerSpeed
from evalkit.swaps.swap import Kernel, outermost, parents_of
from evalkit.workbench.profiling import Profile

# A relative error that may be a wrong formula, or heavy pruning. The model's output tells which.
_FAR = 0.25
_ANOTHER_FUNCTION = "it computes something else: check the formula, and which weight is which"
_ROUNDING, _HALF_ROUNDING = 1e-4, 2e-2
_TIMING_SECONDS, _FEWEST_PAIRS, _MOST_PAIRS = 0.8, 3, 40
# Short calls go round this much time's worth of layers, or their weights would stay in the cache.
_ROUND_SECONDS = 0.03


@dataclass(frozen=True)
class Speeds:
    """Of the whole model: from the median pair of timings, and from the two quartiles."""

    low: float
    speedup: float
    high: float
    layers: list[LayerSpeed]


def compare_layer(name: str, call: Call, old: Kernel, new: Kernel) -> Divergence | None:
    """None if they differ by rounding alone."""
    try:
        outputs = [own.clone() for own in tensors_in(call.copy().on(new))]
    except (CheatError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return Divergence(name, "bug", f"it raises {scrub(summarize(error))}")
    wanted = tensors_in(call.copy().on(old))
    # An attention layer may return its weights too, which nothing needs.
    found = [_diverge(name, *pair) for pair in zip(outputs, wanted, strict=False)]
    return max(
        filter(None, found), key=lambda own: (own.kind == "bug", own.error or 0), default=None
    )


def _diverge(name: str, output: torch.Tensor, wanted: torch.Tensor) -> Divergence | None:
    for quality in ("shape", "dtype"):
        if (got := getattr(output, quality)) != (right := getattr(wanted, quality)):
            return Divergence(name, "bug", f"its output has the {quality} {got}, not {right}")
    if (~output.isfinite() & wanted.isfinite()).any():
        return Divergence(name, "bug", "it gives NaN or infinity: look for an overflow")
    rounding = _HALF_ROUNDING if is_float(wanted) and wanted.element_size() < 4 else _ROUNDING
    if (error := min(distance(output, wanted), 1e9)) <= rounding:
        return None
    rows = row_errors(output, wanted)
    factor = float((output.double() * wanted).sum() / wanted.double().square().sum())
    if not output.any():
        how = "it returns zeros"
    elif abs(factor - 1) > 0.1 and distance(output / factor, wanted) < 0.02:
        how = f"its output is {factor:.3g} times the right one: look for a missing scale"
    elif rows.min() <= rounding and (wrong := int((rows > 2 * _FAR).sum())):
        how = f"{wrong} of {len(rows)} rows are wrong: look at masks, strides and the last block"
    else:
        how = "it is far from the plain layer" if error > _FAR else "it is near the plain layer"
        return Divergence(name, "loss", how, error)
    return Divergence(name, "bug", how, error)


def is_suspect(found: Divergence) -> bool:
    return found.kind == "bug" or (found.error or 0) > _FAR


def first_divergence(found: list[Divergence], is_ruined: bool = False) -> Divergence | None:
    """`found` is in the order of the calls. A layer's own parts are blamed before it is."""
    bugs = [own for own in found if own.kind == "bug"]
    if is_ruined and not bugs:
        bugs = [
            replace(own, kind="bug", how=_ANOTHER_FUNCTION) for own in filter(is_suspect, found)
        ]
    found = bugs or found
    outer = {parent for own in found for parent in parents_of(own.layer)}
    return next((own for own in found if own.layer not in outer), None)


def time_layers(
    names: list[str], plain: PlainLayers, model: nn.Module, profile: Profile, clock: Clock
) -> Speeds | None:
    """Each family of layers is timed in turns, and counts by its share of the plain model's time.

    None if some layer has no call that can be made again.
    """
    families: dict[str, list[str]] = defaultdict(list)
    for name in outermost(names):
        if not name or (profile.shares[name] and not profile.typical(name)):
            return None
        families[profile.families[name]] += [name] * bool(profile.shares[name])
    shares = {
        family: sum(profile.shares[n] for n in own) for family, own in families.items() if own
    }
    saved, layers = np.zeros(3), []
    for family, share in shares.items():
        calls, own = profile.typical(families[family][0]), families[family]
        seconds = _TIMING_SECONDS * share / sum(shares.values()) / len(calls)
        pairs = [(plain.original(name), model.get_submodule(name)) for name in own]
        old, new = np.sum([n * _time_call(pairs, call, clock, seconds) for n, call in calls], 0)
        saved += share * (1 - new / old)
        speedup = round(float(old[1] / new[1]), 3)
        layers.append(LayerSpeed(family.partition(" ")[0], round(share, 4), speedup))
    low, speedup, high = (1 / max(1 - float(own), 1e-3) for own in saved)
    return Speeds(low, speedup, high, sorted(layers, key=lambda own: -own.share))


def quartiles(pairs: list[list[float]]) -> np.ndarray:
    """The reference's seconds, and the kernel's at three quartiles of the pairs' ratios."""
    old, new = np.array(pairs).T
    usual = float(np.median(old))
    return np.array([[usual] * 3, usual * np.quantile(new / old, [0.75, 0.5, 0.25])])


def _time_call(layers: list[tuple[Any, Any]], call: Call, clock: Clock, seconds: float) -> Any:
    first = Turns(layers[0], call, clock).time_pair(0)[0][0]
    layers = layers[: math.ceil(_ROUND_SECONDS / first)]
    old, new = (_in_rotation(side) for side in zip(*layers, strict=True))
    turns, pairs = Turns((old, new), call, clock), list[list[float]]()
    for pair in range(len(layers) * (len(layers) > 1)):
        turns.time_pair(pair)
    while len(pairs) < _FEWEST_PAIRS or (len(pairs) < _MOST_PAIRS and np.sum(pairs) < seconds):
        pairs.append(turns.time_pair(len(pairs))[0])
    return quartiles(pairs)


def _in_rotation(layers: Any) -> Kernel:
    cycle = itertools.cycle(layers)
    return lambda *args, **kwargs: next(cycle)(*args, **kwargs)
