"""Finds linear layers, and replaces their matmuls."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from evalkit.swaps.embeddings import Round, find_embeddings, swap_embeddings
from evalkit.swaps.errors import MisfitError
from evalkit.swaps.experts import find_hidden_experts, stacked_layers, unstack
from evalkit.swaps.image_convolutions import find_convolutions, fold_batch_norms
from evalkit.swaps.saving import refuse_saving
from evalkit.swaps.swap import CallCounter, Coverage, select

Matmul = Callable[[torch.Tensor], torch.Tensor]
# Makes a matmul from a weight and a bias.
Make = Callable[[torch.Tensor, torch.Tensor | None], Matmul]
# A swap that misses this share of the weights in experts says little about the model's format.
_EXPERTS_SHARE = 0.1


def is_linear(module: nn.Module) -> bool:
    """Say whether it is a plain linear layer. A subclass's own forward may compute anything."""
    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def holds_floats(layer: Any) -> bool:
    """Say whether it is a linear layer that torchao has not given a quantized weight."""
    return is_linear(layer) and type(layer.weight.data) is torch.Tensor


def weight_of(layer: Any) -> torch.Tensor:
    """Return the weight as (out, in), which GPT-2's Conv1D stores the other way round."""
    return layer.weight.t() if isinstance(layer, Conv1D) else layer.weight


class SwappedLinear(nn.Module):
    """Runs a matmul in a layer's place.

    It keeps the original weight until its first call: some parents read it and never call.
    """

    def __init__(self, layer: Any, matmul: Matmul, counter: CallCounter) -> None:
        super().__init__()
        self.out_features, self.in_features = weight_of(layer).shape[:2]
        self.weight: torch.Tensor = layer.weight
        self.bias = layer.bias
        self._matmul, self.counter = matmul, counter
        self._holds_original = hasattr(matmul, "nbytes")
        if self._holds_original and getattr(layer, "evalkit_was_called", False):
            self._release()

    @property
    def packed_bytes(self) -> int:
        """Return the matmul's `nbytes`, once they replace the weight, plus its `extra_bytes`."""
        packed = 0 if self._holds_original else getattr(self._matmul, "nbytes", 0)
        return packed + getattr(self._matmul, "extra_bytes", 0)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.counter.count()
        if self._holds_original:
            self._release()
        return self._matmul(x)

    def launch(self, x: torch.Tensor, out: torch.Tensor, room: torch.Tensor) -> bytes | None:
        """Describe a call from `x` into `out`, if one of our CPU kernels would make it."""
        is_ours = hasattr(self._matmul, "launch") and "forward" not in vars(self)
        return self._matmul.launch(x, out, room) if is_ours else None  # type: ignore[attr-defined]

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if "weight" not in self._parameters:
            refuse_saving()
        super()._save_to_state_dict(*args, **kwargs)

    def _release(self) -> None:
        # Shape and dtype stay readable. Whoever computes with the values gets NaN, not a
        # silently unquantized result.
        stand_in = self.weight.new_full((), torch.nan).expand(self.weight.shape)
        del self.weight
        self.weight, self._holds_original = stand_in, False


@contextlib.contextmanager
def marking_called(model: nn.Module) -> Iterator[None]:
    """Mark each layer that runs meanwhile, so that it frees its weight as soon as it is swapped."""
    with contextlib.ExitStack() as hooks:
        for layer in filter(is_linear, model.modules()):
            hooks.enter_context(layer.register_forward_pre_hook(_mark))
        yield


def _mark(layer: Any, _inputs: Any) -> None:
    layer.evalkit_was_called = True


def swap_linears(
    model: nn.Module,
    choose: Callable[[str], Make],
    include: list[str],
    exclude: list[str],
    convolve: Callable[[Any], Matmul] | None = None,
    takes: Callable[[Any], bool] = bool,
    round_table: Round | None = None,
) -> Coverage:
    """Replace the selected linear layers, each with a matmul made by `choose(name)`.

    `convolve` stands in for each convolution of an image model that `takes` accepts. With
    `round_table`, the token embeddings can be selected too.
    """
    convolutions = {*filter(takes, find_convolutions(model) if convolve else ())}
    kind = "linear layer or convolution" if convolutions else "linear layer"
    layers, coverage = find_linears(
        model,
        lambda m: m in convolutions or holds_floats(m),
        kind,
        include,
        exclude,
        bool(round_table),
    )
    sizes = {layer.weight.data_ptr(): layer.weight.numel() for layer in layers.values()}
    coverage.weights = sum(sizes.values())
    fold_batch_norms(model, convolutions.intersection(layers.values()))
    if round_table:
        tables = {name: layers.pop(name) for name in find_embeddings(model) if name in layers}
        swap_embeddings(model, tables, round_table, coverage)
    for name in list(layers):
        layer = layers.pop(name)  # so that its weight can be freed before the next is packed
        if convolve and layer in convolutions:
            matmul = convolve(layer)
        else:
            matmul = choose(name)(weight_of(layer), layer.bias)
        model.set_submodule(name, SwappedLinear(layer, matmul, coverage.add(name)))
    return coverage


def find_linears(
    model: nn.Module,
    wanted: Callable[[nn.Module], bool],
    kind: str,
    include: list[str],
    exclude: list[str],
    embeddings: bool = False,
) -> tuple[dict[str, Any], Coverage]:
    """Return the layers that the globs pick, for which it unstacks experts.

    The coverage says if they also pick experts whose layout is unknown.
    """
    names = [n for n, m in model.named_modules(remove_duplicate=False) if n and wanted(m)]
    names += find_embeddings(model) if embeddings else []
    stacks, coverage = stacked_layers(model), Coverage()
    names += [name for layers in stacks.values() for name in layers]
    experts = find_hidden_experts(model)
    share = sum(experts.values()) / max(1, sum(weight.numel() for weight in model.parameters()))
    picked = select(model, [*names, *experts], kind, include, exclude)
    missed = [name for name in picked if name in experts and share >= _EXPERTS_SHARE]
    if experts:
        coverage.notes.append(f"not reached: the experts, which are {share:.0%} of the weights")
    if missed:
        owners = dict.fromkeys(name.split(".")[-2:][0] for name in missed)
        coverage.misfit = (
            f"it cannot reach the experts, whose stacked matrices (such as {missed[0]}) are "
            f"{share:.0%} of the weights: to swap only the rest, set its option "
            f"exclude=[{','.join([*exclude, *owners])}]"
        )
    if not (picked := [name for name in picked if name not in experts]):
        raise MisfitError(coverage.misfit or f"it matches nothing: no {kind} is left to swap")
    for name, layers in stacks.items():
        if not set(picked).isdisjoint(layers):
            unstack(model.get_submodule(name))
    return {name: model.get_submodule(name) for name in picked}, coverage
