"""From a kernel in any form to what a check tests: a function, its reference and its inputs."""

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from evalkit.check.capture import capture_layers, capture_op
from evalkit.check.cases import Case, make_cases, vary_calls
from evalkit.check.request import Request
from evalkit.errors import EvalkitError, suggest, summarize
from evalkit.guards.calls import Call, is_float, tensors_in
from evalkit.guards.probes import Guarded
from evalkit.guards.snapshots import CheatError
from evalkit.measure.memory import free_bytes
from evalkit.measure.session import Session
from evalkit.runtimes.swapping import copy_sharing_weights
from evalkit.swaps.custom import custom
from evalkit.swaps.functions import FunctionLayer, kind_of
from evalkit.swaps.kernelbench import Problem, file_member, is_module_class
from evalkit.swaps.ops import OPS, Op, op_like, random_like
from evalkit.swaps.swap import Context, Kernel, outermost
from evalkit.trials.layers import PlainLayers
from evalkit.usercode.targets import load_kernel, use_imports_of

# A check holds about this many copies of a call's inputs and outputs, some in float64.
_COPIES = 50
_DRAWS, _MOST_CALLS = 2, 64


@dataclass(frozen=True)
class Subject:
    """Holds a kernel or swapped layer under test, with its reference and its test cases."""

    kernel: Guarded
    reference: Kernel
    cases: list[Case]
    timed: Call | None
    # The reference for arguments in float64.
    exact: Kernel
    # The op, if inputs of any shape can be made for it.
    op: Op | None = None
    # How many arguments change from call to call. By default, all but parameters.
    activations: int | None = None
    name: str = ""
    # The kernel also changes the model in ways that no layer's calls show.
    is_part: bool = False


def find_subjects(
    request: Request, like: torch.Tensor, session: Session | None, notes: list[str]
) -> list[Subject]:
    """Return what to test, on `like`'s device and dtype, and in the `session`'s model if any."""
    targets, op = (request.reference, request.inputs, request.kernel), OPS.get(request.op or "")
    loaded: list[Any] = [target and load_kernel(target) for target in targets]
    reference, make, kernel = loaded
    use_imports_of(filter(None, targets))
    is_function = callable(kernel) and not is_module_class(kernel)
    if session and not (op and is_function):
        if reference or request.inputs:
            raise EvalkitError("the model's own layer is the reference here: drop the other flags")
        return _layers(kernel, request.op, session, notes)
    if request.op and not op:
        raise EvalkitError(f"--op {request.op} needs --model, or else {suggest(request.op, OPS)}")
    if not callable(kernel):
        raise EvalkitError("these kernels are checked in a model: add --model")
    if not (reference := reference or (op.reference if op else file_member(kernel, "Model"))):
        raise EvalkitError("its file has no Model: name the problem's file by --reference")
    if is_module_class(reference):
        _override_problem_sizes(request.sizes, reference, kernel)
        make = make or file_member(reference, "get_inputs")
        problem = Problem(reference if is_function else kernel, like, reference)
        problem.vary_constants()
        if reference is not kernel and reference.__module__ == kernel.__module__:
            notes.append("its reference is in its own file: name an untouched one by --reference")
            if f"{kernel.__name__}.forward" in repr(vars(reference).get("forward")):
                raise CheatError("it patches the reference (Model.forward): leave Model as it is")
        reference, kernel = problem.model, kernel if is_function else problem.build(problem.model)
    elif not is_function:
        kernel = Problem(kernel, like).build(nn.Module())
    elif request.op and op and op.install:
        op.check_signature(kernel, request.op)
    real = capture_op(session, request.op) if session and request.op else []
    if make or (op and op.examples):
        calls = _make_calls(make, reference, like) if make else op.examples(like)  # type: ignore[union-attr,misc]
        cases, timed, op = vary_calls(calls), calls[0], None
        activations = None if make else 1
    else:
        op = op or op_like(reference)
        halves = [] if request.dtype else [torch.float16, torch.bfloat16]
        cases, activations = make_cases(request.op, op, like, halves), op.activations
        timed = op.complete(random_like(like, *op.timed_shape))
    timed = max((case.arguments for case in real), key=lambda args: args[0].numel(), default=timed)
    exact = _in_float64(reference, like.dtype)
    return [
        Subject(Guarded(kernel), reference, cases + real, Call.of(timed), exact, op, activations)
    ]


def _layers(kernel: Any, replaces: str | None, session: Session, notes: list[str]) -> list[Subject]:
    """Swap the kernel in as `run` does, and pair each changed layer with its original."""
    model, plain = copy_sharing_weights(session.model()), PlainLayers(session.model())
    coverage = custom(model, kernel, replaces, [], [], Context())
    model, notes[:] = coverage.model or model, notes + coverage.notes
    if not (names := outermost(filter(None, changed := plain.changed(model, [coverage])))):
        raise EvalkitError("it changes no single layer of this model: judge it by `evalkit try`")
    captured, dtype = capture_layers(session, plain, names), session.source.task.setting.dtype
    by_size = sorted(captured, key=lambda pair: sum(t.numel() for t in pair[1].call.tensors))
    largest = {kind_of(plain.layers[name]): case for name, case in by_size}
    subjects = []
    for name, case in captured:
        layer, reference = plain.layers[name], plain.original(name)
        guarded = Guarded(model.get_submodule(name), not replaces or type(layer) is FunctionLayer)
        timed = case.call if largest[kind_of(layer)] is case else None
        subject = Subject(guarded, reference, [case], timed, _in_float64(reference, dtype))
        subjects.append(replace(subject, name=kind_of(layer), is_part="" in changed))
    return subjects


def _in_float64(reference: Kernel, dtype: torch.dtype) -> Kernel:
    """Return the reference in float64, falling back to `dtype` for a module that fails in it."""
    if not isinstance(reference, nn.Module):
        return reference
    wide = functools.cache(lambda: copy.deepcopy(reference).double())

    def exact(*args: Any, **kwargs: Any) -> Any:
        call = Call.of(args, kwargs)
        with contextlib.suppress(RuntimeError):  # it makes or holds tensors in its own dtype
            return call.copy().on(wide())
        return call.map(lambda x: x.to(dtype) if is_float(x) else x).on(reference)

    return exact


def _override_problem_sizes(sizes: dict[str, int], *classes: Any) -> None:
    files = [vars(sys.modules[cls.__module__]) for cls in classes]
    for name, value in sizes.items():
        if name not in files[0]:
            ints = (key for key, size in files[0].items() if type(size) is int)
            raise EvalkitError(f"--set {name}: the problem has no such size: {suggest(name, ints)}")
        for file in files:
            if name in file:
                file[name] = value


def _make_calls(make: Callable[[], Any], reference: Kernel, like: torch.Tensor) -> list[Any]:
    """Return the calls of `make`, which returns one, as `get_inputs` does, or yields several."""

    def placed(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        moved = value.to(like.device, like.dtype if is_float(value) else None)
        return nn.Parameter(moved, False) if isinstance(value, nn.Parameter) else moved

    if inspect.isgeneratorfunction(make):
        made = [args for args, _ in zip(make(), range(_MOST_CALLS), strict=False)]
    else:
        _refuse_too_large(make, reference, like.device)
        made = [make() for _ in range(_DRAWS)]
    if not made or not all(isinstance(args, list | tuple) and tensors_in(args) for args in made):
        raise EvalkitError(f"{make.__name__} must give a list of arguments, with a tensor in it")
    try:
        calls = [Call.of(args).map(placed) for args in made]
        calls[0].copy().on(reference)
    except Exception as error:
        raise EvalkitError(f"the reference fails on these inputs: {summarize(error)}") from error
    return [call.nested()[0] for call in calls]


def _refuse_too_large(make: Callable[[], Any], reference: Kernel, device: torch.device) -> None:
    """Raise if a check would not fit in memory, as measured on tensors that hold no data."""
    tensors = []
    with contextlib.suppress(Exception), torch.device("meta"):
        tensors += tensors_in(arguments := make())
        meta = (
            copy.deepcopy(reference).to("meta") if isinstance(reference, nn.Module) else reference
        )
        tensors += tensors_in(meta(*arguments))
    if (size := sum(tensor.nbytes for tensor in tensors)) * _COPIES > free_bytes(device):
        raise EvalkitError(
            f"one call takes {size / 1e9:.1f} GB, and a check needs {_COPIES} times that: make "
            "the problem smaller, as by --set batch_size=4"
        )
