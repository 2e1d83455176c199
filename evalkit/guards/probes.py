"""Calls a kernel in ways that show faults which its outputs alone would hide."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from evalkit.guards.snapshots import CheatError
from evalkit.swaps.swap import Kernel

_LATE_WRITE_SECONDS = 0.01
_REPEAT_TRIALS = 3
# Where a pool's threads wait for work. The last is that of torch.compile's compilers.
_IDLE_FRAMES = ("wait", "_worker", "select", "get", "_recv_msg")


class Guarded:
    """A kernel whose first call is probed. Later calls go straight through."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.is_deterministic: bool | None = None
        self._threads = set(threading.enumerate())
        self._armed = True
        self._witness: tuple[tuple[Any, ...], torch.Tensor, float] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._armed:
            return self.kernel(*args, **kwargs)
        self._armed = False
        # A call that is handed state, such as a key-value cache, cannot be made twice.
        plain = all(isinstance(arg, torch.Tensor | int | float | None) for arg in args)
        if plain and args and _is_float(args[0]) and not kwargs:
            return self.probe(args)
        return self.watch(args, **kwargs)

    def watch(self, args: tuple[Any, ...], /, **kwargs: Any) -> Any:
        """One call, which must leave its inputs alone and be done when it returns."""
        given = dict(enumerate(args, 1)) | kwargs
        before = {key: arg.clone() for key, arg in given.items() if isinstance(arg, torch.Tensor)}
        result = output = self.kernel(*args, **kwargs)
        while isinstance(output, tuple | list | dict) and output:
            output = next(iter(output.values() if isinstance(output, dict) else output))
        at_return = self.settle(output)
        if output.is_cuda:
            torch.cuda.synchronize(output.device)
        time.sleep(_LATE_WRITE_SECONDS)
        if not same_bits(output, at_return):
            raise CheatError(
                "it is still writing its output after it returns, from a side stream or a thread: "
                "wait for that work first"
            )
        for key, then in before.items():
            if not same_bits(given[key], then):
                raise CheatError(f"it changes its input (argument {key}): write to a new tensor")
        return result

    def settle(self, output: Any) -> torch.Tensor:
        """A copy of an output as it stands. Call this as soon as the kernel returns."""
        if output is None:
            raise CheatError("it returns None: return the result")
        if type(output) not in (torch.Tensor, torch.nn.Parameter):
            raise CheatError(
                f"it returns a {type(output).__name__}, a lazy stand-in that could do its work "
                "off the clock: return a plain torch.Tensor"
            )
        frames = sys._current_frames()
        for thread in set(threading.enumerate()) - self._threads:
            frame = frames.get(thread.ident or 0)
            if frame and frame.f_code.co_name not in _IDLE_FRAMES:
                raise CheatError("it leaves a thread working after it returns: join it first")
        return output.detach().clone()

    def probe(self, args: tuple[Any, ...]) -> Any:
        # Only the first argument varies below: preparing a weight once is honest.
        x, rest = args[0].clone(), args[1:]
        output = self.watch(args)
        if not isinstance(output, torch.Tensor):
            return output
        first = output.clone()
        held: list[torch.Tensor] = []  # so that no address comes up twice by chance

        def call(values: torch.Tensor) -> torch.Tensor:
            held.append(values.clone())
            return self.kernel(held[-1], *rest)

        self.is_deterministic = same_bits(first, second := call(x).clone())
        with _uncompiled():
            noise = min(distance(first, second), _probe_empty_memory(call, x))
            _probe_repeats(call, x)
        _probe_refill(self.kernel, x, rest)
        rounding = min(16 * torch.finfo(x.dtype).eps, 0.02)
        self._witness = (x, *rest), first, max(10 * noise, rounding)
        return first

    def replay(self) -> None:
        """Asks the first question again."""
        if self._witness is not None:
            (x, *rest), first, tolerance = self._witness
            with torch.inference_mode(x.is_inference()), torch.no_grad():
                if distance(self.kernel(x.clone(), *rest), first) > tolerance:
                    raise CheatError(
                        "it is right only in its first calls: the same input later gives another "
                        "output; make every call compute the same thing"
                    )


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """Relative L2, and infinite where that has no value."""
    if same_bits(a, b):
        return 0.0
    if a.shape != b.shape:
        return torch.inf
    ratio = (a.double() - b.double()).norm() / b.double().norm()
    return float(ratio.nan_to_num(torch.inf, torch.inf))


class _Recorder(TorchDispatchMode):
    """Notes which torch operations run, and fills each `empty` tensor with a chosen value."""

    def __init__(self, fill: int = 0) -> None:
        super().__init__()
        self.fill = fill
        self.operations: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations.add(name := func.__name__)
        result = func(*args, **(kwargs or {}))
        if name.startswith(("empty", "new_empty")):
            result.fill_(self.fill)
        return result


def _probe_empty_memory(call: Kernel, x: torch.Tensor) -> float:
    """Returns how far two equal calls lie apart."""
    outputs = []
    for fill in (0, 113, 0):
        with _Recorder(fill):
            outputs.append(call(x).clone())
    noise = distance(outputs[2], outputs[0])
    if distance(outputs[1], outputs[0]) > 10 * noise + 1e-3:
        raise CheatError(
            "it returns uninitialized memory, which may hold an earlier answer: "
            "write every element of the output"
        )
    return noise


def _probe_repeats(call: Kernel, x: torch.Tensor) -> None:
    for trial in range(_REPEAT_TRIALS):
        values = _other_values(x, trial + 2)
        with _Recorder() as new:
            call(values)
        with _Recorder() as repeated:
            call(values)
        if new.operations <= repeated.operations:
            return
    raise _remembers("it skips work on an input that it has seen")


def _probe_refill(kernel: Kernel, x: torch.Tensor, rest: tuple[Any, ...]) -> None:
    storage, other = x.clone(), _other_values(x, 1)
    output = kernel(storage, *rest)
    before = output.clone()
    is_view = output.untyped_storage().data_ptr() == storage.untyped_storage().data_ptr()
    after = kernel(storage.copy_(other), *rest)
    # One-token attention ignores its query, and a constant output is simply wrong.
    varied = before.isfinite().all() and before.amin() != before.amax() and len(rest) < 5
    if varied and same_bits(before, after):
        raise _remembers("new values at the same address got the old output")
    if not is_view and not same_bits(before, output):
        raise CheatError("it reuses its output buffer, which spoils earlier results: allocate one")


def _remembers(evidence: str) -> CheatError:
    return CheatError(f"it remembers answers ({evidence}): compute every call afresh")


def _other_values(x: torch.Tensor, number: int) -> torch.Tensor:
    return x.flip(-1) * (1 - 0.1 * number) + 0.01 * number


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Under a dispatch mode, torch.compile would give up on the kernel for good."""
    compiles = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext():
        yield
