"""Measures how an error in each layer's weights would move the model's predictions.

A small error E adds a KL of about trace(G E H E^T) / 2. H holds the second moments of the layer's
inputs, and G those of the gradients at its outputs, each token weighted by the other's size.

llama.cpp also rounds a quantized layer's inputs to 8 bits, in blocks as long as those of its type.
One huge channel then costs its whole block, which can outweigh all error in the weights.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from evalkit.errors import EvalkitError
from evalkit.runtimes.runtime import LogLikelihood
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.swaps.linears import weight_of
from evalkit_kernels.feedback import Moments, damped

# Shares of the median channel. Less gains nothing on like texts, and loses much on others.
_INPUT_DAMPING, _OUTPUT_DAMPING = 0.2, 0.8
# The share of a table's weight that is spread evenly, for the tokens that calibration lacks.
_UNSEEN_TOKENS = 0.1
_INPUT_BLOCKS = (32, 256)
# The inputs' rounding is measured on the first token, and on one of this many others.
_STRIDE = 4
# However long they take, fewer would teach the rounding their own accidents.
_FEWEST_TOKENS = 8192


class Sensitivity:
    """Sums H and G for one layer. For a table of tokens, G is only a weight for each row."""

    def __init__(self, layers: Sequence[nn.Module], is_table: bool) -> None:
        self.layers, self._is_table = layers, is_table
        self._inputs, self._outputs = Moments(), Moments()
        weight = weight_of(layers[0])
        self._width = weight.shape[1]
        self._rows = weight.new_zeros(len(weight), dtype=torch.float32)
        # By the length of a block: twice the KL that rounding the inputs adds, summed over tokens.
        self.input_rounding = {size: 0.0 for size in _INPUT_BLOCKS if self._width % size == 0}

    def add(self, layer: nn.Module, given: Tensor, gradient: Tensor) -> None:
        gradient = gradient.flatten(0, -2).float()
        sizes = gradient.norm(dim=1, keepdim=True)
        if isinstance(layer, nn.Embedding):  # a row's error is the error of its token's output
            self._inputs.add(gradient)
            self._rows.index_add_(0, given.flatten(), sizes[:, 0].square())
            return
        given = given.flatten(0, -2).float()
        self._inputs.add(given * sizes)
        weighted = gradient * given.norm(dim=1, keepdim=True)
        self._rows += weighted.square().sum(dim=0)
        if not self._is_table:
            self._outputs.add(weighted)
        for rows, count in ((slice(1), 1), (slice(1, None, _STRIDE), _STRIDE)):
            pulls = gradient[rows] @ weight_of(layer).float()
            for size in self.input_rounding:
                errors = _rounding_errors(given[rows], size)
                self.input_rounding[size] += count * float((pulls * errors).square().sum())

    def share_of(self, rows: Tensor) -> float:
        return len(rows) / len(self._rows)

    def inputs(self) -> Tensor:
        """Return H, made safe against directions that calibration did not meet."""
        return _guarded(self._inputs, self._width, _INPUT_DAMPING, self._rows.device)

    def outputs(self, rows: Tensor) -> Tensor:
        """Return G for these rows, or a table's diagonal of it, scaled to suit H."""
        total = self._rows.sum().clamp_min(1e-30)
        if self._is_table:
            shares = (1 - _UNSEEN_TOKENS) * self._rows / total + _UNSEEN_TOKENS / len(self._rows)
            return shares[rows]
        whole = _guarded(self._outputs, len(self._rows), _OUTPUT_DAMPING, self._rows.device)
        return whole[rows[:, None], rows] / (total if self.was_reached else 1)

    @property
    def was_reached(self) -> bool:
        return bool(self._rows.any())


def _rounding_errors(rows: Tensor, size: int) -> Tensor:
    blocks = rows.unflatten(1, (-1, size))
    steps = blocks.abs().amax(dim=2, keepdim=True).clamp_min(1e-30) / 127
    return ((blocks / steps).round() * steps - blocks).flatten(1)


def _guarded(moments: Moments, width: int, share: float, device: torch.device) -> Tensor:
    total = moments.total() if moments.count else torch.zeros(width, width, device=device)
    if not total.isfinite().all():
        raise EvalkitError("the model's gradients are not finite: set dtype=float32")
    return damped(total, share * (1 + 2 * width / max(moments.count, 1)))


def measure_sensitivity(
    model: nn.Module,
    wanted: Iterable[Sensitivity],
    texts: list[LogLikelihood],
    seconds: float,
    report: Callable[[int], None],
) -> int:
    """Fill them from as many texts as the time allows, and return how many tokens were scored."""
    device = next(model.parameters()).device
    # Added to every watched output, so that gradients flow to those and no further.
    tap = torch.zeros((), device=device, requires_grad=True)

    def watch(sums: Sensitivity, layer: nn.Module, args: tuple[Tensor, ...], output: Any) -> Tensor:
        (tapped := output + tap).register_hook(functools.partial(sums.add, layer, args[0].detach()))
        return tapped

    generator, deadline = torch.Generator(device).manual_seed(0), time.monotonic() + seconds
    read = scored = 0
    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for sums in wanted:
            for layer in sums.layers:
                hooks.enter_context(layer.register_forward_hook(functools.partial(watch, sums)))
        for text in texts:
            request = LogLikelihood(text.input_ids.to(device), text.places.to(device))
            logits = TorchRuntime(model).log_likelihood(request)
            if logits.requires_grad:  # unless it has passed by all of these experts
                torch.autograd.grad(logits, tap, _draw_direction(logits.detach(), generator))
            read, scored = read + text.input_ids.numel(), scored + len(logits)
            report(read)
            if read >= _FEWEST_TOKENS and time.monotonic() > deadline:
                break
    return scored


def _draw_direction(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a gradient whose covariance is the KL's Hessian. It varies less than a token's would."""
    chances = logits.softmax(dim=1)
    signs = torch.empty_like(chances).bernoulli_(generator=generator).mul_(2).sub_(1)
    noise = signs.mul_(chances.sqrt())
    return noise - chances * noise.sum(dim=1, keepdim=True)
