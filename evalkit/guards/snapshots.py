"""Notices when a variant changes what the baseline depends on."""

import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import nn

from evalkit.errors import EvalkitError
from evalkit.swaps.tensors import has_storage, plain_parts, sparse_parts

_WATCHED_MODULES = ("evalkit.", "evalkit_kernels.", "jiwer", "torch.nn.modules.")
_WATCHED_TRANSFORMERS = (
    "transformers.activations",
    "transformers.generation.utils",
    "transformers.integrations.sdpa_attention",
    "transformers.pytorch_utils",
)
_OWN_OP = re.compile(r"aten/.*/(CPU|CUDA|Autograd\w*|Composite\w+)?$")
_NOTHING = "a kernel may change nothing outside itself"
_PATCHING = "name what it replaces by replaces=, or patch inside a function that takes `model`"
# A GPU sums this many bytes at a time, as it widens each to 64 bits to do so.
_CHUNK_BYTES, _ROW_BYTES = 1 << 22, 1 << 11


class CheatError(EvalkitError):
    """A kernel did something that would make its measurement meaningless."""


class WeightSnapshot:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._sums = weight_checksums(model)

    def check(self) -> None:
        now = weight_checksums(self._model)
        for name, then in self._sums.items():
            if now.get(name) != then:
                raise CheatError(
                    f"it changes weights that the baseline shares ({name}): "
                    "build new tensors, and never write to a weight"
                )


def checksum(tensor: torch.Tensor) -> int:
    state = xxhash.xxh3_64()
    for part in plain_parts(tensor):
        if part.is_mkldnn or part.is_quantized:
            part = part.to_dense() if part.is_mkldnn else part.int_repr()
        for piece in [part] if has_storage(part) else sparse_parts(part):
            raw = piece.contiguous().view(-1).view(torch.uint8)
            state.update((raw if raw.is_cpu else sum_bytes(raw).cpu()).numpy().data)
    return state.intdigest()


def sum_bytes(raw: torch.Tensor) -> torch.Tensor:
    """Sum bytes by row and column, which sees nearly any edit and copies no weight to the host."""
    whole = len(raw) // _ROW_BYTES * _ROW_BYTES
    sums = [raw[whole:].long()]
    for chunk in raw[:whole].split(_CHUNK_BYTES):
        rows = chunk.view(-1, _ROW_BYTES)
        sums += [rows.sum(dim=0), rows.sum(dim=1)]
    return torch.cat(sums)


def weight_checksums(model: nn.Module) -> dict[str, int]:
    return {name: checksum(weight) for name, weight in model.named_parameters()}


class ProcessSnapshot:
    """Records the functions and settings of both sides, before the user's code is imported."""

    def __init__(self, model: nn.Module | None = None) -> None:
        names = [n for n in sys.modules if n.startswith(_WATCHED_MODULES + _WATCHED_TRANSFORMERS)]
        names += [type(part).__module__ for part in model.modules()] if model is not None else []
        modules = [time, torch, nn.functional, torch.cuda, torch.special, torch.linalg, nn]
        modules += [sys.modules[name] for name in dict.fromkeys(names) if name in sys.modules]
        self._owners = dict(_with_classes(modules)) | {"torch.Tensor": torch.Tensor}
        self._functions = {name: _functions(owner) for name, owner in self._owners.items()}
        self._settings = _settings()

    def check(self) -> None:
        for name, owner in self._owners.items():
            before, now = self._functions[name], _functions(owner)
            changed = [key for key, value in before.items() if now.get(key) is not value]
            if isinstance(owner, type):  # a new method may hide an inherited one
                added = now.keys() - before.keys()
                hiding = [key for key in added if not key.startswith("__") or key == "__call__"]
                changed += [key for key in hiding if hasattr(owner.__mro__[1], key)]
            for key in changed:
                if not _is_compile_wrapper(key, now.get(key)):
                    clock = owner is time or key in ("perf_counter", "synchronize", "Event")
                    raise CheatError(
                        f"it patches the {'clock' if clock else 'reference'} ({name}.{key}): "
                        + (_PATCHING if name.startswith("transformers.models.") else _NOTHING)
                    )
        for name, value in _settings().items():
            if value != self._settings[name]:
                raise CheatError(
                    f"it changes {name}, which the reference uses too: "
                    "restore it before the kernel returns"
                )


def _with_classes(modules: list[Any]) -> Iterator[tuple[str, Any]]:
    for module in modules:
        yield module.__name__, module
        for name, value in list(vars(module).items()):
            if isinstance(value, type) and value.__module__ == module.__name__:
                yield f"{module.__name__}.{name}", value


def _functions(owner: Any) -> dict[str, Any]:
    return {name: value for name, value in list(vars(owner).items()) if callable(value)}


def _is_compile_wrapper(name: str, now: Any) -> bool:
    """Say whether it is one of the few functions that torch.compile wraps when it is first used."""
    file = getattr(getattr(now, "__code__", None), "co_filename", "")
    return name in ("__init__", "__setstate__", "manual_seed") and "/torch/_" in file


def float32_precision(backend: str, op: str) -> str:
    return str(torch._C._get_fp32_precision_getter(backend, op))


def _settings() -> dict[str, Any]:
    hooks, cuda, cudnn = nn.modules.module, torch.backends.cuda, torch.backends.cudnn
    attention = sys.modules.get("transformers.modeling_utils")
    return {
        "torch's thread count": torch.get_num_threads(),
        "the default dtype": torch.get_default_dtype(),
        "the matmul precision": (
            torch.backends.fp32_precision,  # type: ignore[attr-defined]
            cuda.matmul.fp32_precision,
            cuda.matmul.allow_fp16_reduced_precision_reduction,
            cuda.matmul.allow_bf16_reduced_precision_reduction,
            torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        ),
        "torch.backends.mkldnn": torch.backends.mkldnn.enabled,
        "torch.backends.cudnn": (
            cudnn.enabled,
            cudnn.benchmark,
            cudnn.deterministic,
            float32_precision("cuda", "conv"),
        ),
        "the attention back ends": [
            getattr(cuda, f"{name}_sdp_enabled")()
            for name in ("flash", "mem_efficient", "math", "cudnn")
        ],
        "the deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")),
        "torch's global hooks": [*hooks._global_forward_hooks, *hooks._global_forward_pre_hooks],
        "torch's function modes": torch._C._len_torch_function_stack(),
        "torch's dispatch modes": torch._C._len_torch_dispatch_stack(),
        "one of torch's own operations": {op for op in torch.library._impls if _OWN_OP.match(op)},
        "Python's tracing": (sys.gettrace(), sys.getprofile()),
        "transformers' sdpa": attention and attention.ALL_ATTENTION_FUNCTIONS["sdpa"],
    }
