"""The places of a model that a swap can be restricted to, and the time spent in each."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from evalkit.errors import MisfitError
from evalkit.swaps.drop_layers import find_stacks
from evalkit.swaps.embeddings import find_embeddings
from evalkit.swaps.experts import stacked_layers
from evalkit.swaps.linears import holds_floats, is_linear
from evalkit.swaps.packed import fused_name
from evalkit.trials.capture import watching
from evalkit.trials.clock import Clock


def mark_sites(model: nn.Module) -> dict[str, list[str]]:
    """Label the blocks, and return the sites: each stack's blocks, and each other linear layer.

    A block carries its name into copies of the model, where dropping others renumbers it.
    """
    scopes = {}
    for name, stack in find_stacks(model).items():
        scopes[name] = [f"{name}.{index}" for index in range(len(stack))]
        for site, block in zip(scopes[name], stack, strict=True):
            vars(block)["evalkit_site"] = site
    inside = tuple(f"{name}." for name in scopes)
    others = [n for n, m in model.named_modules() if is_linear(m) and not n.startswith(inside)]
    return scopes | {name: [name] for name in others}


def group_layers(model: nn.Module) -> tuple[list[list[str]], list[str]]:
    """Return the groups of layers that engines give one format, and that of the embeddings."""
    tables = find_embeddings(model)
    places = {table.weight.data_ptr() for table in tables.values()}
    groups, shared = defaultdict(list), [*tables]
    for name, layer in model.named_modules():
        if holds_floats(layer) and layer.weight.data_ptr() in places:
            shared.append(name)
        elif holds_floats(layer):
            groups[fused_name(name)].append(name)
    experts = [[name] for name in stacked_layers(model)]
    return [*groups.values(), *experts, *filter(None, [shared])], shared


@contextlib.contextmanager
def timing_sites(
    model: nn.Module, clock: Clock, sites: list[str], deadline: float
) -> Iterator[dict[str, float]]:
    """Add up each site's seconds, and give up on a call that lasts past the deadline."""
    seconds, starts = dict.fromkeys(sites, 0.0), {}
    modules = dict(model.named_modules())
    site_of = {name: getattr(module, "evalkit_site", name) for name, module in modules.items()}

    def enter(name: str, *_: Any) -> None:
        starts[name] = clock.elapsed()

    def leave(name: str, *_: Any) -> None:
        seconds[site_of[name]] += (now := clock.elapsed()) - starts[name]
        if now > deadline:
            raise MisfitError("it is far slower")

    with watching({n: m for n, m in modules.items() if site_of[n] in seconds}, enter, leave):
        yield seconds
