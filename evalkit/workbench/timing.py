"""Times a candidate's speedup in a second or two: layer by layer, or else as a whole."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from evalkit.guards.calls import Call
from evalkit.store.tries import LayerSpeed
from evalkit.swaps.swap import Kernel, outermost
from evalkit.trials.call_timer import CallTimer
from evalkit.trials.clock import Clock, Timed
from evalkit.trials.layers import PlainLayers
from evalkit.trials.turns import time_in_turns
from evalkit.workbench.profiling import Profile

# It times one side of one pair, as `time_in_turns` asks.
TimeSide = Callable[[int, int], Timed]
_MOST_PAIRS = 100
# Short calls go round this much time's worth of layers, or their weights would stay in the cache.
_ROUND_SECONDS = 0.03


@dataclass(frozen=True)
class Speeds:
    """Holds the whole model's speedup, from the median pair of timings and the two quartiles."""

    low: float
    speedup: float
    high: float
    layers: list[LayerSpeed]


def time_whole(time_side: TimeSide, seconds: float) -> Speeds:
    old, new = _quartiles(time_side, 2, seconds)
    low, speedup, high = map(float, old / new)
    return Speeds(low, speedup, high, [])


def replayable_time_share(names: list[str], profile: Profile) -> float | None:
    """Return these layers' share of the plain time, or None if one has no call to replay."""
    names = outermost(names)
    if any(not n or (profile.shares[n] and not profile.typical_calls(n)) for n in names):
        return None
    return sum(profile.shares[name] for name in names)


def time_layers(
    names: list[str],
    plain: PlainLayers,
    model: nn.Module,
    profile: Profile,
    clock: Clock,
    seconds: float,
) -> Speeds:
    """Time each family of layers in turns, and weigh it by its share of the model's time."""
    families: dict[str, list[str]] = defaultdict(list)
    for name in (name for name in outermost(names) if profile.shares[name]):
        families[profile.families[name]].append(name)
    shares = {family: sum(profile.shares[n] for n in families[family]) for family in families}
    saved, layers = np.zeros(3), []
    for family, share in shares.items():
        calls = profile.typical_calls(families[family][0])
        each = seconds * share / sum(shares.values()) / len(calls)
        pairs = [(plain.original(name), model.get_submodule(name)) for name in families[family]]
        old, new = np.sum([n * _replay_quartiles(pairs, call, clock, each) for n, call in calls], 0)
        saved += share * (1 - new / old)
        speedup = round(float(old[1] / new[1]), 3)
        layers.append(LayerSpeed(family.partition(" ")[0], round(share, 4), speedup))
    low, speedup, high = (1 / max(1 - float(saving), 1e-3) for saving in saved)
    return Speeds(low, speedup, high, sorted(layers, key=lambda layer: -layer.share))


def _replay_quartiles(
    layers: list[tuple[Any, Any]], call: Call, clock: Clock, seconds: float
) -> Any:
    """Time one call on the plain and the swapped layers, and return what `_quartiles` does."""
    plain, _ = next(time_in_turns(CallTimer(layers[0], call, clock).run, [0]))
    layers = layers[: math.ceil(_ROUND_SECONDS / plain.seconds)]
    old, new = (_round_robin(side) for side in zip(*layers, strict=True))
    timer = CallTimer((old, new), call, clock)
    if len(layers) > 1:  # warms each of them up
        list(time_in_turns(timer.run, range(len(layers))))
    return _quartiles(timer.run, 3, seconds)


def _quartiles(time_side: TimeSide, fewest: int, seconds: float) -> np.ndarray:
    """Return 2 x 3 seconds: the baseline's median, and the candidate's slow, median and fast."""
    pairs: list[list[float]] = []
    for pair in time_in_turns(time_side, range(_MOST_PAIRS)):
        pairs.append([side.seconds for side in pair])
        if len(pairs) >= fewest and np.sum(pairs) >= seconds:
            break
    old, new = np.array(pairs).T
    usual = float(np.median(old))
    return np.array([[usual] * 3, usual * np.quantile(new / old, [0.75, 0.5, 0.25])])


def _round_robin(layers: Any) -> Kernel:
    cycle = itertools.cycle(layers)
    return lambda *args, **kwargs: next(cycle)(*args, **kwargs)
