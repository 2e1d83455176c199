"""Builds a KernelBench `ModelNew` with a real layer's weights.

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
    """Return what the file that defines the kernel has under that name, or None."""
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
    """Fill a tensor from the queue. It may take several of Model's, as a fused weight does."""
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
    """Holds `Model`, `ModelNew` and their arguments. `like` has the device and the dtype."""

    def __init__(self, new: Any, like: Tensor, reference: Any = None) -> None:
        self._new, self._like = new, like
        reference = reference or file_member(new, "Model") or new
        make = file_member(reference, "get_init_inputs") or file_member(new, "get_init_inputs")
        self._arguments: list[Any] = [
            argument.to(like).requires_grad_(False) if isinstance(argument, nn.Module) else argument
            for argument in (make() if make else [])
        ]
        self.model = self._construct(reference, noted := _Initializers())
        self._initial = tensors_of(self.model)
        names = {(tensor.data_ptr(), tensor.shape): name for name, tensor in self._initial.items()}
        # Each call with its values, and the weight that still holds just those, if any does.
        self._calls = [
            (kind, then, names.get((now.data_ptr(), now.shape)) if torch.equal(now, then) else None)
            for kind, now, then in noted.calls
        ]
        self._scripted = {name: then for _, then, name in self._calls if name}

    def build(self, layer: nn.Module) -> nn.Module:
        """Build a ModelNew with the layer's weights, or raise MisfitError if their shapes differ.

        If `get_init_inputs` gives just one module, the layer is given in its place.
        """
        if [isinstance(argument, nn.Module) for argument in self._arguments] == [True]:
            return self._new(self._arguments[0] if layer is self.model else layer).eval()
        real = self._pair_weights(layer)
        new, received = self._build_with(real)
        # Where its names are Model's and its order is not, the names decide.
        meant = {
            equals[0]: real[name]
            for name, equals in received.items()
            if name in real
            and equals
            and name not in equals
            and real[name].shape == real[equals[0]].shape
        }
        if meant:
            new = self._build_with(real | meant)[0]
        for name, tensor in tensors_of(new).items():
            if name in received:
                self._share_weight(name, tensor, received[name], real)
        self._take_settings(new, layer)
        return new

    def vary_constants(self) -> None:
        """Perturb a norm's ones and a bias's zeros, which would hide a kernel that ignores them."""
        for kind, _, name in self._calls:
            if name and kind != "random":
                self._initial[name].add_(torch.rand_like(self._initial[name]) / 2)

    def _build_with(self, real: dict[str, Tensor]) -> tuple[nn.Module, dict[str, list[str]]]:
        """Return a ModelNew, and which of Model's weights each of its plain tensors equals."""
        script: dict[Any, deque[Tensor]] = defaultdict(deque)
        for kind, values, name in self._calls:
            script[kind].append(real.get(name or "", values).detach())
        new = self._construct(self._new, _Initializers(script))
        given = {n: real[n] if n in self._scripted else self._initial[n] for n in real}
        return new, {
            name: [source for source in given if _equal(tensor, given[source])]
            for name, tensor in tensors_of(new).items()
            if type(tensor.data) is Tensor and tensor.layout is torch.strided
        }

    def _take_settings(self, new: nn.Module, layer: nn.Module) -> None:
        """Copy the layer's settings, such as `eps`, where ModelNew's are still Model's."""
        model_parts, layer_parts = dict(self.model.named_modules()), dict(layer.named_modules())
        for name, part in new.named_modules():
            if name not in model_parts or name not in layer_parts:
                continue
            for key, value in vars(layer_parts[name]).items():
                old = [vars(module).get(key, module) for module in (part, model_parts[name])]
                if all(map(_is_setting, (value, *old))) and old[0] == old[1]:
                    vars(part)[key] = value

    def _share_weight(
        self, name: str, tensor: Tensor, equals: list[str], real: dict[str, Tensor]
    ) -> None:
        """Make a tensor share the layer's, if the constructor left it as it was made."""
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

    def _pair_weights(self, layer: nn.Module) -> dict[str, Tensor]:
        """Pair each weight of Model with the layer's of that shape and the most similar name."""
        tensors, weights = tensors_of(layer), dict(layer.named_parameters()).keys()
        if any(isinstance(part, nn.Linear) for part in self.model.modules()):
            for name, part in layer.named_modules():
                if isinstance(part, Conv1D):  # GPT-2's linear layer, which is stored transposed
                    tensors[f"{name}.weight".lstrip(".")] = part.weight.T.contiguous()
        wanted = dict(self.model.named_parameters())
        sizes = sorted(map(_size, wanted.values())), sorted(_size(tensors[key]) for key in weights)
        if sizes[0] != sizes[1]:
            in_model, in_layer = (", ".join(listed) or "none" for listed in sizes)
            raise MisfitError(
                f"Model has the weights {in_model}, and the layer has {in_layer}: make "
                "get_init_inputs give the layer's sizes, as `evalkit profile --starters` does"
            )
        paired: dict[str, str] = {}
        for name, tensor in self._initial.items():
            alike = [key for key in tensors if (key in weights) == (name in wanted)]
            alike = [key for key in alike if tensors[key].shape == tensor.shape]
            ranks = {key: _shared_ending(name, key) + (key == name) for key in alike}
            best = [key for key in alike if ranks[key] == max(ranks.values())]
            if name not in wanted and not any(ranks.values()):
                continue  # a buffer of Model's own
            if len(best) > 1 or best[0] in paired.values() or (name in tensors and best != [name]):
                raise EvalkitError(
                    f"Model's {name} could be the layer's {' or '.join(alike)}: give it that name"
                )
            paired[name] = best[0]
        return {name: tensors[key] for name, key in paired.items()}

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
