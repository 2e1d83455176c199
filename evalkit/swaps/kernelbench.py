"""A KernelBench `ModelNew`, built with a real layer's weights.

KernelBench gives `Model` and `ModelNew` equal weights by seeding both constructors alike. Here each
initializer call of `ModelNew` is answered with the real weight that the same call of `Model` stands
for, so a constructor that fuses, packs or quantizes its weights works on the real ones.
"""

import copy
import inspect
import itertools
import sys
from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from evalkit.swaps.errors import EvalkitError, MisfitError

_CONSTANT_INITIALIZERS = {"ones", "zeros", "full", "fill_", "zero_"}
_SETTINGS = int | float | str | None | PreTrainedConfig


def file_member(kernel: Any, name: str) -> Any:
    """What the file that defines the kernel has under that name, or None."""
    return getattr(sys.modules.get(getattr(kernel, "__module__", "")), name, None)


def is_module_class(kernel: Any) -> bool:
    return isinstance(kernel, type) and issubclass(kernel, nn.Module)


def is_kernelbench(kernel: Any) -> bool:
    if not is_module_class(kernel):
        return False
    takes_nothing = (
        kernel.__init__ is nn.Module.__init__ or not inspect.signature(kernel).parameters
    )
    return bool(file_member(kernel, "get_init_inputs")) or (
        kernel.__name__ == "ModelNew" and takes_nothing
    )


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


class _Initializers(TorchDispatchMode):
    """Notes each random or constant fill, or replaces it with the next values of its kind."""

    def __init__(self, script: dict[Any, deque[Tensor]] | None = None) -> None:
        super().__init__()
        self._script = script
        self.calls: list[tuple[Any, Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.partition(".")[0]
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        # Drawing numbers that are about to be replaced would take most of the time.
        skips = self._script and self._script.get("random") and name in ("uniform_", "normal_")
        result = args[0] if skips else func(*args, **(kwargs or {}))
        if name == "empty" and result.is_floating_point() and result.numel():
            result[(0,) * result.ndim] = torch.nan  # so that one which is never filled shows
        if not (is_random or name in _CONSTANT_INITIALIZERS) or not isinstance(result, Tensor):
            return result
        if result.is_floating_point() and result.numel():
            kind = "random" if is_random else (result.shape, float(result.flatten()[0]))
            if self._script is None:
                self.calls.append((kind, result, result.clone()))
            elif queue := self._script.get(kind):
                _fill(result, queue)
        return result


def _fill(tensor: Tensor, queue: deque[Tensor]) -> None:
    """One draw may span several of Model's, as a fused weight does."""
    parts, missing = [], tensor.numel()
    while queue and missing > 0:
        parts.append(queue.popleft().flatten())
        missing -= len(parts[-1])
    if missing:
        raise EvalkitError(
            f"ModelNew makes a random {_size(tensor)} weight, which is none of Model's: make the "
            "weights in Model's order and sizes, and derive others from them"
        )
    tensor.copy_((parts[0] if len(parts) == 1 else torch.cat(parts)).view(tensor.shape))


class Problem:
    """`Model`, `ModelNew` and their arguments. `like` has the device and the dtype."""

    def __init__(self, new: Any, like: Tensor, reference: Any = None) -> None:
        self._new, self._like = new, like
        reference = reference or file_member(new, "Model") or new
        make = file_member(reference, "get_init_inputs") or file_member(new, "get_init_inputs")
        self._arguments: list[Any] = [
            own.to(like).requires_grad_(False) if isinstance(own, nn.Module) else own
            for own in (make() if make else [])
        ]
        self.model = self._construct(reference, noted := _Initializers())
        self._initial = tensors_of(self.model)
        names = {(own.data_ptr(), own.shape): name for name, own in self._initial.items()}
        # Each call with its values, and the weight that still holds just those, if any does.
        self._calls = [
            (kind, then, names.get((now.data_ptr(), now.shape)) if torch.equal(now, then) else None)
            for kind, now, then in noted.calls
        ]
        self._scripted = {name: then for _, then, name in self._calls if name}

    def build(self, layer: nn.Module) -> nn.Module:
        """Raises MisfitError if the layer's weights have other shapes.

        If `get_init_inputs` gives just one module, the layer is given in its place.
        """
        if [isinstance(own, nn.Module) for own in self._arguments] == [True]:
            return self._new(self._arguments[0] if layer is self.model else layer).eval()
        real = self._match(layer)
        new, received = self._build_with(real)
        # Where its names are Model's and its order is not, the names decide.
        meant = {
            own[0]: real[name]
            for name, own in received.items()
            if name in real and own and name not in own and real[name].shape == real[own[0]].shape
        }
        if meant:
            new = self._build_with(real | meant)[0]
        for name, tensor in tensors_of(new).items():
            if name in received:
                self._settle(name, tensor, received[name], real)
        self._take_settings(new, layer)
        return new

    def vary_constants(self) -> None:
        """A norm's ones and a bias's zeros would hide a kernel that ignores them."""
        for kind, _, name in self._calls:
            if name and kind != "random":
                self._initial[name].add_(torch.rand_like(self._initial[name]) / 2)

    def _build_with(self, real: dict[str, Tensor]) -> tuple[nn.Module, dict[str, list[str]]]:
        """A ModelNew, and for each of its plain tensors the weights of Model that it equals."""
        script: dict[Any, deque[Tensor]] = defaultdict(deque)
        for kind, values, name in self._calls:
            script[kind].append(real.get(name or "", values).detach())
        new = self._construct(self._new, _Initializers(script))
        given = {n: real[n] if n in self._scripted else self._initial[n] for n in real}
        return new, {
            name: [own for own in given if _equal(tensor, given[own])]
            for name, tensor in tensors_of(new).items()
            if type(tensor.data) is Tensor and tensor.layout is torch.strided
        }

    def _take_settings(self, new: nn.Module, layer: nn.Module) -> None:
        """Such as `layer_idx` or `eps`, where ModelNew has left them as Model has them."""
        ours, theirs = (dict(own.named_modules()) for own in (self.model, layer))
        for name, part in new.named_modules():
            for key, value in vars(theirs[name]).items() if name in ours and name in theirs else ():
                old = [vars(own).get(key, own) for own in (part, ours[name])]
                if all(map(_is_setting, (value, *old))) and old[0] == old[1]:
                    vars(part)[key] = value

    def _settle(
        self, name: str, tensor: Tensor, equals: list[str], real: dict[str, Tensor]
    ) -> None:
        """A tensor that the constructor left as it was made shares the layer's."""
        if name in real and real[name].shape == tensor.shape:
            if equals or tensor.flatten()[:1].isnan().any():
                equals = [name]
            elif name in self._scripted and _equal(tensor, self._scripted[name]):
                raise EvalkitError(
                    f"another of ModelNew's tensors got {name}: make the weights first"
                )
        if len(equals) > 1 and not self._scripted.keys() >= {*equals}:
            raise EvalkitError(
                f"ModelNew's {name} could be {' or '.join(equals[:2])}: give it Model's name"
            )
        if equals:
            tensor.data = real[equals[0]].data

    def _match(self, layer: nn.Module) -> dict[str, Tensor]:
        """For each of Model's weights the layer's of that shape, whose name ends most like it."""
        theirs, weights = tensors_of(layer), dict(layer.named_parameters()).keys()
        if any(isinstance(part, nn.Linear) for part in self.model.modules()):
            for name, part in layer.named_modules():
                if isinstance(part, Conv1D):  # GPT-2's linear layer, which is stored transposed
                    theirs[f"{name}.weight".lstrip(".")] = part.weight.T.contiguous()
        wanted = dict(self.model.named_parameters())
        sizes = sorted(map(_size, wanted.values())), sorted(_size(theirs[own]) for own in weights)
        if sizes[0] != sizes[1]:
            ours, others = (", ".join(own) or "none" for own in sizes)
            raise MisfitError(
                f"Model has the weights {ours}, and the layer has {others}: make "
                "get_init_inputs give the layer's sizes, as `evalkit profile --starters` does"
            )
        found: dict[str, str] = {}
        for name, tensor in self._initial.items():
            alike = [own for own in theirs if (own in weights) == (name in wanted)]
            alike = [own for own in alike if theirs[own].shape == tensor.shape]
            ranks = {own: _shared_ending(name, own) + (own == name) for own in alike}
            best = [own for own in alike if ranks[own] == max(ranks.values())]
            if name not in wanted and not any(ranks.values()):
                continue  # a buffer of Model's own
            if len(best) > 1 or best[0] in found.values() or (name in theirs and best != [name]):
                raise EvalkitError(
                    f"Model's {name} could be the layer's {' or '.join(alike)}: give it that name"
                )
            found[name] = best[0]
        return {name: theirs[own] for name, own in found.items()}

    def _construct(self, kind: Any, initializers: _Initializers) -> nn.Module:
        before, arguments = torch.get_default_dtype(), copy.deepcopy(self._arguments)
        try:
            inspect.signature(kind.__init__).bind(None, *arguments)
        except TypeError:
            raise EvalkitError(
                f"{kind.__name__} cannot be built from get_init_inputs(): its file needs that "
                "function and Model, so add `from YOUR_PROBLEM import *`"
            ) from None
        torch.set_default_dtype(self._like.dtype)
        try:
            with torch.inference_mode(False), self._like.device, initializers:
                return kind(*arguments).eval().requires_grad_(False)
        finally:
            torch.set_default_dtype(before)


def _is_setting(value: Any) -> bool:
    return all(map(_is_setting, value)) if type(value) is tuple else isinstance(value, _SETTINGS)


def _equal(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and torch.equal(a, b)


def _size(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape)) or "1"


def _shared_ending(a: str, b: str) -> int:
    pairs = zip(*(reversed(name.split(".")) for name in (a, b)), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
