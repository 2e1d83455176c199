"""Measures where the plain model's time goes, and keeps a real call of each kind of layer."""

import contextlib
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from torch import nn
from transformers import Cache, PreTrainedModel

from evalkit.errors import EvalkitError
from evalkit.guards.calls import Call
from evalkit.measure.runner import Runner
from evalkit.store.tries import ProfileRow
from evalkit.swaps.attention import uses_interface
from evalkit.swaps.functions import FunctionLayer, kind_of, plain_function
from evalkit.swaps.linears import is_linear
from evalkit.swaps.ops import OPS
from evalkit.tasks.task import Inputs
from evalkit.trials.capture import CapturedCalls
from evalkit.trials.layers import PlainLayers, size_class, weight_sizes
from evalkit.trials.sites import timing_sites

ATTENTION = "attention_op"
_LEAST_SHARE = 0.002
# What a call may hold, if it is to be made again in another process.
_STORABLE = torch.Tensor | Cache | bool | int | float | str | None | torch.dtype


@dataclass
class Profile:
    """Holds each layer's share of the time and its family, by the layer's name."""

    shares: Counter[str] = field(default_factory=Counter)
    families: dict[str, str] = field(default_factory=dict)
    # For each family, its calls by their size.
    calls: dict[str, CapturedCalls] = field(default_factory=lambda: defaultdict(CapturedCalls))

    def measure(
        self, plain: PlainLayers, names: list[str], runner: Runner, batches: list[Inputs]
    ) -> None:
        """Time the named layers on the batches, and capture their calls for replay."""
        self.families |= {name: plain.family(name) for name in names}

        def capture(name: str, call: Call) -> None:
            if all(isinstance(value, _STORABLE) for value in call.arguments):
                self.calls[self.families[name]].add(size_class(call), name, call)

        runner, total, spent = runner.on_model(plain.copy), 0.0, Counter[str]()
        for batch in batches:
            with plain.watching(names, capture):  # which also warms it up
                runner.call(batch)
            with timing_sites(runner.runtime.module, runner.clock, names, math.inf) as seconds:
                total += runner.call(batch).seconds
            spent.update(seconds)
        self.shares.update({name: taken / total for name, taken in spent.items()})

    def typical_calls(self, name: str) -> list[tuple[int, Call]]:
        """Return its family's heaviest and commonest calls, with how many each stands for."""
        captured = self.calls[self.families[name]]
        if not (counts := captured.counts):
            return []
        sizes = (
            max(counts, key=lambda n: counts[n] * 4**n),
            max(counts, key=lambda n: (counts[n], n)),
        )
        stand_for: Counter[int] = Counter()
        for size, count in counts.items():
            stand_for[min(sizes, key=lambda chosen: abs(chosen - size))] += count
        return [(count, captured.kept[size].call) for size, count in stand_for.items()]


def with_attention_as_a_layer(model: nn.Module) -> PlainLayers:
    plain, layer = PlainLayers(model), FunctionLayer("attention", OPS["attention"].reference)
    OPS["attention"].install(plain.copy, layer, [], [])  # type: ignore[misc]
    plain.copy.add_module(ATTENTION, layer)
    plain.layers[ATTENTION] = layer
    return plain


def profile_model(plain: PlainLayers, runner: Runner, batches: list[Inputs]) -> Profile:
    profile = Profile()
    profile.measure(plain, [name for name in plain.layers if name], runner, batches)
    with contextlib.suppress(EvalkitError):  # not every model's attention can be replaced
        profile.measure(with_attention_as_a_layer(plain.model), [ATTENTION], runner, batches[:1])
    return profile


def summarize_profile(profile: Profile, plain: PlainLayers) -> list[ProfileRow]:
    """Return a row for each thing that `replaces` can name, the largest share first."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in filter(profile.typical_calls, profile.shares):
        if name == ATTENTION:
            groups["attention", ""].append(name)
        elif is_linear(layer := plain.layers[name]):
            groups["linear", ""].append(name)
            groups[kind_of(layer), str(weight_sizes(layer))].append(name)
        elif _is_replaceable(name, plain):
            groups[kind_of(layer), str(weight_sizes(layer))].append(name)
    rows: list[ProfileRow] = []
    for (kind, _), names in groups.items():
        slowest = max(names, key=lambda name: profile.shares[name])
        example = next(n for n in names if profile.families[n] == profile.families[slowest])
        if (share := min(sum(profile.shares[name] for name in names), 0.999)) >= _LEAST_SHARE:
            sizes = [] if kind in OPS else weight_sizes(plain.layers[example])
            calls = [call for _, call in profile.typical_calls(example)]
            attention_layers = filter(uses_interface, plain.layers.values())
            row: ProfileRow = {
                "replaces": kind,
                "where": [] if kind in OPS else _name_places(names, plain),
                "share": round(share, 4),
                "most_speedup": round(1 / (1 - share), 3),
                "layers": len([*attention_layers] if example == ATTENTION else names),
                "example": example,
                "weights": sizes if len(sizes) <= 3 else [],
                "inputs": [[[*t.shape] for t in call.tensors] for call in calls],
                "names": names,
            }
            rows.append(row)
    return sorted(rows, key=lambda row: -row["share"])


def _name_places(names: list[str], plain: PlainLayers) -> list[str]:
    """Name these layers by the shortest ends of their paths that no other layer has."""
    others, ends = [f".{name}" for name in plain.layers.keys() - {*names}], []
    for parts in (name.split(".") for name in names):
        suffixes = (".".join(parts[-count:]) for count in range(1, len(parts) + 1))
        named = (end for end in suffixes if not end.isdigit())
        free = (end for end in named if not any(other.endswith(f".{end}") for other in others))
        ends.append(re.sub(r"\b\d+\b", "*", next(free, ".".join(parts))))
    return [*dict.fromkeys(ends)]


def _is_replaceable(name: str, plain: PlainLayers) -> bool:
    if isinstance(layer := plain.layers[name], FunctionLayer):
        caller, function = plain.layers[name.rpartition(".")[0]], plain_function(layer.original)
        return getattr(function, "__module__", None) == type(caller).__module__
    is_wrapper = isinstance(layer, PreTrainedModel | nn.Sequential | nn.Dropout)
    return not is_wrapper and ".parametrizations" not in name
