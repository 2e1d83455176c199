"""Gives each expert of a mixture linear layers of its own, in place of stacks of matrices."""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

# Among a side's choices, it shows that swaps could reach the experts when that was judged.
EXPERTS = "experts"
# DBRX lays its experts' matrices end to end, in parameters such as `experts.mlp.w1`.
_FLAT_EXPERTS = re.compile(r"\.experts\.(\w+\.)?[a-z]\d$")


def find_hidden_experts(model: nn.Module) -> dict[str, int]:
    """Return the size of each stack of matrices that has a layout which `unstack` does not know."""
    others = {
        weight
        for layer in model.modules()
        # A convolution's weights may have three axes too.
        if hasattr(layer, "kernel_size") or _is_stacked(layer)
        for weight in layer.parameters()
    }
    return {
        name: weight.numel()
        for name, weight in model.named_parameters()
        if (weight.ndim == 3 and min(weight.shape) > 1 and weight not in others)
        or (weight.ndim == 2 and _FLAT_EXPERTS.search(name))
    }


def stacked_layers(model: nn.Module) -> dict[str, list[str]]:
    """Return the modules that `unstack` takes, with the names of the layers that it would make."""
    return {
        name: [
            f"{name}.{n}.{part}" for n in range(len(module.down_proj)) for part in _parts(module)
        ]
        for name, module in model.named_modules()
        if _is_stacked(module)
    }


def unstack(module: Any) -> None:
    """Turn the module's stacks into children such as `0.down_proj`, which share their weights."""
    for number in range(len(module.down_proj)):
        layers = {part: _as_linear(module, part, number) for part in _parts(module)}
        module.add_module(str(number), nn.ModuleDict(layers))
    for part in _parts(module):
        for name in (part, f"{part}_bias") if module.has_bias else (part,):
            delattr(module, name)
    vars(module)["forward"] = functools.partial(_run_experts, module)


def unstack_all(model: nn.Module) -> None:
    for name in stacked_layers(model):
        unstack(model.get_submodule(name))


def is_unstacked(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "func", None) is _run_experts


def _is_stacked(module: Any) -> bool:
    """Tell whether it has the layout that transformers declares for its own kernels of experts."""
    if not hasattr(module, "is_transposed") or "forward" in vars(module):
        return False
    if getattr(module, "has_post_expert_norm", False):
        return False
    stacks = map(dict(module.named_parameters(recurse=False)).get, _parts(module))
    return all(s is not None and type(s.data) is Tensor and s.itemsize > 1 for s in stacks)


def _parts(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def _as_linear(module: Any, part: str, number: int) -> nn.Linear:
    weight = getattr(module, part)[number]
    layer: Any = nn.Linear(1, 1, bias=False, device="meta")
    layer.weight = nn.Parameter(weight.T if module.is_transposed else weight, requires_grad=False)
    layer.out_features, layer.in_features = layer.weight.shape
    if module.has_bias:
        layer.bias = nn.Parameter(getattr(module, f"{part}_bias")[number], requires_grad=False)
    # Nothing else reads its weight, and one that no token has reached would keep its whole stack.
    layer.evalkit_was_called = True
    return layer


def _run_experts(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    tokens, chosen, shares = (*args, *kwargs.values())  # models differ in their names
    activate = module._apply_gate if module.has_gate else module.act_fn
    total = torch.zeros_like(tokens, dtype=torch.float32)
    for number in chosen.unique().tolist():
        rows, places = torch.where(chosen == number)
        up, down = getattr(module, str(number)).values()
        output = down(activate(up(tokens[rows])))
        total.index_add_(0, rows, (output * shares[rows, places, None]).float())
    return total.to(tokens.dtype)
