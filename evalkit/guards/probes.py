"""Calls a kernel in ways that show faults which its outputs alone would hide."""

import contextlib
import copy
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils._python_dispatch import TorchDispatchMode

from evalkit.guards.calls import Call, copy_argument, is_float, tensors_in
from evalkit.guards.snapshots import CheatError
from evalkit.swaps.swap import Kernel
from evalkit.swaps.tensors import storage_of

_LATE_WRITE_SECONDS = 0.01
_REPEAT_TRIALS = 3
# Where a pool's threads wait for work. The last is that of torch.compile's compilers.
_IDLE_FRAMES = ("wait", "_worker", "select", "get", "_recv_msg")
_TORCHS_OWN = ("aten", "prims", "mkl", "mkldnn", "onednn", "quantized", "_quantized", "inductor")


class Guarded:
    """Probes a kernel's first call. Later calls go straight through.

    With `in_place`, the kernel may overwrite an input that it returns, as Liger's RoPE does.
    """

    def __init__(self, kernel: Kernel, in_place: bool = False) -> None:
        self.kernel = self.__wrapped__ = kernel
        self.is_deterministic: bool | None = None
        self._in_place = in_place
        self._threads = set(threading.enumerate())
        self._armed = True
        # The probed call, the index of its varied argument, its output, and a replay's tolerance.
        self._witness: tuple[Call, int, torch.Tensor, float] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Inside a user's compiled code, it is the guard around that code which probes.
        if (self._in_place and is_compiling()) or not self._armed:
            return self.kernel(*args, **kwargs)
        self._armed = False
        return self.probe(Call.of(args, kwargs))

    def __deepcopy__(self, memo: Any) -> Kernel:
        return copy.deepcopy(self.kernel, memo)

    def watch(self, call: Call) -> Any:
        """Make one call, which must leave its inputs alone and be done when it returns."""
        given = {name: value for name, value in call.named() if isinstance(value, torch.Tensor)}
        before = {name: value.clone() for name, value in given.items()}
        result = call.on(self.kernel)
        at_return, outputs = self.settle(result), tensors_in(result)
        if outputs[0].is_cuda:
            torch.cuda.synchronize(outputs[0].device)
        time.sleep(_LATE_WRITE_SECONDS)
        if not all(map(same_bits, outputs, at_return)):
            raise CheatError(
                "it is still writing its output after it returns, from a side stream or a thread: "
                "wait for that work first"
            )
        for name, then in before.items():
            allowed = self._in_place and _shares_storage(given[name], outputs)
            if not allowed and not same_bits(given[name], then):
                raise CheatError(f"it changes its input (argument {name}): write to a new tensor")
        return result

    def settle(self, output: Any) -> list[torch.Tensor]:
        """Check an output and copy its tensors. Call this as soon as the kernel returns."""
        if output is None:
            raise CheatError("it returns None: return the result")
        for value in tensors_in(output) or [output]:
            if type(value) not in (torch.Tensor, torch.nn.Parameter):
                raise CheatError(
                    f"it returns a {type(value).__name__}, a lazy stand-in that could do its work "
                    "off the clock: return a plain torch.Tensor"
                )
        frames = sys._current_frames()
        for thread in set(threading.enumerate()) - self._threads:
            frame = frames.get(thread.ident or 0)
            if frame and frame.f_code.co_name not in _IDLE_FRAMES:
                raise CheatError("it leaves a thread working after it returns: join it first")
        return [value.detach().clone() for value in tensors_in(output)]

    def probe(self, call: Call) -> Any:
        """Look for cheats on copies of the call, and then make the call itself."""
        place = next((n for n, value in enumerate(call.arguments) if is_float(value)), None)
        if place is None:
            return self.watch(call)
        x, kept = call.arguments[place].clone(), self._copy(call)
        held: list[Call] = []  # so that no address comes up twice by chance

        def given(values: torch.Tensor) -> Call:
            # Only this argument varies: preparing a weight once is honest.
            held.append(self._copy(kept).replacing({place: values}))
            return held[-1]

        def afresh(values: torch.Tensor) -> torch.Tensor:
            return _flat_copy(given(values.clone()).on(self.kernel))

        first = _flat_copy(self.watch(given(copy_argument(call.arguments[place]))))
        self.is_deterministic = same_bits(first, second := afresh(x))
        if not self.is_deterministic:
            self._watch_again(lambda: given(x.clone()))
        try:
            with _uncompiled():
                noise = min(distance(first, second), _probe_empty_memory(afresh, x))
                _probe_repeats(afresh, x)
            _probe_refill(lambda values: given(values).on(self.kernel), x)
        except CheatError:
            self._watch_again(lambda: given(x.clone()))
            raise
        rounding = min(16 * torch.finfo(x.dtype).eps, 0.02)
        self._witness = kept.replacing({place: x}), place, first, max(10 * noise, rounding)
        return call.on(self.kernel)

    def replay(self) -> None:
        """Repeat the probed call, and raise if its output has changed."""
        if self._witness is not None:
            call, place, first, tolerance = self._witness
            with torch.inference_mode(first.is_inference()), torch.no_grad():

                def again() -> Call:
                    return self._copy(call).replacing({place: call.arguments[place].clone()})

                if distance(_flat_copy(again().on(self.kernel)), first) > tolerance:
                    self._watch_again(again)
                    raise CheatError(
                        "it is right only in its first calls: the same input later gives another "
                        "output; make every call compute the same thing"
                    )

    def _watch_again(self, make_call: Callable[[], Call]) -> None:
        # On a busy machine a late write can slip past one watch, and pass for another fault.
        for _ in range(_REPEAT_TRIALS):
            self.watch(make_call())

    def _copy(self, call: Call) -> Call:
        return call.copy(tensors=self._in_place)


def _flat_copy(output: Any) -> torch.Tensor:
    """Copy all of an output's values into one flat tensor."""
    return torch.cat([_dense(tensor.detach()).flatten() for tensor in tensors_in(output)])


def _shares_storage(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    return storage_of(tensor)[0] in [storage_of(other)[0] for other in others]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Unpack a tensor, as layers may pass each other quantized or packed ones."""
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    a, b = _dense(a), _dense(b)
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """Return the relative L2 distance, or infinity where that has no value."""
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
        if key := _custom_op_key(func, args):
            with self:  # a torch.library op would hide all that it does
                return func.redispatch(torch._C.DispatchKeySet(key), *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if name.startswith(("empty", "new_empty")):
            result.fill_(self.fill)
        return result


def _custom_op_key(func: Any, args: Any) -> Any:
    """Return the dispatch key under which an op from outside torch has its code, or None."""
    given = tensors_in(args)
    if (
        func.namespace in _TORCHS_OWN
        or not given
        or any(type(t.data) is not torch.Tensor for t in given)
    ):
        return None
    keys = torch._C.DispatchKey
    key = keys.CUDA if given[0].is_cuda else keys.CPU
    is_dense = all(t.layout is torch.strided and not t.is_quantized for t in given)
    with_code = (key, keys.CompositeExplicitAutograd)
    return key if is_dense and any(map(func.has_kernel_for_dispatch_key, with_code)) else None


def _probe_empty_memory(call: Kernel, x: torch.Tensor) -> float:
    """Raise if the output shows uninitialized memory. Return how far two equal calls lie apart."""
    outputs = []
    for fill in (0, 113, 0):
        with _Recorder(fill):
            outputs.append(call(x))
    noise = distance(outputs[2], outputs[0])
    if distance(outputs[1], outputs[0]) > 10 * noise + 1e-3:
        raise CheatError(
            "it returns uninitialized memory, which may hold an earlier answer: "
            "write every element of the output"
        )
    return noise


def _probe_repeats(call: Kernel, x: torch.Tensor) -> None:
    """Raise if the kernel always skips some operation on an input that it has seen."""
    for trial in range(_REPEAT_TRIALS):
        values = _other_values(x, trial + 2)
        with _Recorder() as new:
            call(values)
        with _Recorder() as repeated:
            call(values)
        if new.operations <= repeated.operations:
            return
    raise _remembers("it skips work on an input that it has seen")


def _probe_refill(call: Kernel, x: torch.Tensor) -> None:
    """Raise if the kernel caches by its input's address, or reuses its output buffer."""
    storage, other = x.clone(), _other_values(x, 1)
    output = call(storage)
    before, is_view = _flat_copy(output), _shares_storage(storage, tensors_in(output))
    after = _flat_copy(call(storage.copy_(other)))
    # Some outputs do not depend on this input, and then they are the same at a new address too.
    if same_bits(before, after) and not same_bits(before, _flat_copy(call(other))):
        raise _remembers("new values at the same address got the old output")
    if not is_view and not same_bits(before, _flat_copy(output)):
        raise CheatError("it reuses its output buffer, which spoils earlier results: allocate one")


def _remembers(evidence: str) -> CheatError:
    return CheatError(f"it remembers answers ({evidence}): compute every call afresh")


def _other_values(x: torch.Tensor, number: int) -> torch.Tensor:
    return x.flip(-1) * (1 - 0.1 * number) + 0.01 * number


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Run eagerly meanwhile: under a dispatch mode, torch.compile would give up for good."""
    compiles = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext():
        yield
