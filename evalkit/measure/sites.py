"""The places of a model that a swap can be aimed at, the time spent in each, and their outputs."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from evalkit.errors import MisfitError
from evalkit.guards.probes import distance
from evalkit.measure.runner import Runner
from evalkit.swaps.drop_layers import find_stacks
from evalkit.swaps.linears import is_linear


def mark_sites(model: nn.Module) -> dict[str, list[str]]:
    """Each stack's blocks, and each other linear layer by itself.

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


@contextlib.contextmanager
def timing_sites(runner: Runner, sites: list[str], deadline: float) -> Iterator[dict[str, float]]:
    """Adds up each site's seconds, and gives up on a call that lasts past the deadline."""
    seconds, starts = dict.fromkeys(sites, 0.0), {}

    def enter(site: str, *_: Any) -> None:
        starts[site] = runner.clock.elapsed()

    def leave(site: str, *_: Any) -> None:
        seconds[site] += (now := runner.clock.elapsed()) - starts[site]
        if now > deadline:
            raise MisfitError("it is far slower")

    with contextlib.ExitStack() as hooks:
        for name, module in runner.runtime.module.named_modules():
            if (site := getattr(module, "evalkit_site", name)) in seconds:
                hooks.enter_context(
                    module.register_forward_pre_hook(functools.partial(enter, site))
                )
                hooks.enter_context(module.register_forward_hook(functools.partial(leave, site)))
        yield seconds


@contextlib.contextmanager
def keeping_outputs(
    model: nn.Module, names: list[str], of_inputs: bool = False
) -> Iterator[dict[str, list[torch.Tensor]]]:
    """The first tensor that each of these modules gives, or takes, call by call."""
    kept: dict[str, list[torch.Tensor]] = defaultdict(list)

    def keep(name: str, _module: Any, args: Any, kwargs: Any, output: Any) -> None:
        value = (*args, *kwargs.values()) if of_inputs else output
        while isinstance(value, tuple | list | dict) and value:
            value = next(iter(value.values() if isinstance(value, dict) else value))
        if isinstance(value, torch.Tensor):
            kept[name].append(value.detach().clone())

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name in names:
                hook = functools.partial(keep, name)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield kept


def worst_error(old: dict[str, list[torch.Tensor]], new: dict[str, list[torch.Tensor]]) -> Any:
    """Relative L2, of the module that is furthest off. None where no outputs line up."""
    errors = []
    for name in old.keys() & new.keys():
        if [t.shape for t in old[name]] == [t.shape for t in new[name]]:
            a, b = (torch.cat([t.flatten() for t in side[name]]).double() for side in (old, new))
            errors.append(min(distance(b, a), 1e9))
    return max(errors, default=None)
