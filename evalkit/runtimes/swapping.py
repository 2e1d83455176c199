"""Applies a variant's swaps to a copy of a model."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Annotated, Any, get_args

import pydantic
import torch
import xxhash
from torch import nn

from evalkit.errors import EvalkitError, MisfitError
from evalkit.files import digest
from evalkit.guards.calls import tensors_in
from evalkit.job import Step, Variant
from evalkit.masking import reveal
from evalkit.swaps.swap import ONE_OR_MANY, Context, Coverage, Range
from evalkit.swaps.tensors import plain_parts, storage_of
from evalkit.usercode.targets import load_kernel, load_target

_SAMPLED_VALUES = 64


def copy_sharing_weights(model: nn.Module) -> nn.Module:
    """Return a copy with new modules, buffers and configs around the same weights."""
    # A subclass of Parameter, such as bitsandbytes', holds its scales as attributes.
    shared = {
        id(p): p if nn.Parameter in type(p).__bases__ else nn.Parameter(p.data, requires_grad=False)
        for p in model.parameters()
    }
    twin = copy.deepcopy(model, shared)
    for module in twin.modules():
        # transformers and Module.compile() keep compiled calls, which stay bound to the original.
        for name in ("_compiled_call", "_compiled_call_impl"):
            vars(module).pop(name, None)
    return twin


def apply_variant(
    model: nn.Module, variant: Variant, context: Context
) -> tuple[nn.Module, list[Coverage]]:
    coverages = []
    for number, step in enumerate(variant.steps):
        try:
            swap = load_target(step.swap)
            if "context" in inspect.signature(swap).parameters:
                swap = functools.partial(swap, context=context_of(variant, number, context))
            code = {step.traits.code: load_kernel(step.user_code or "")} if step.traits.code else {}
            coverage = call_with_options(swap, model, step.options | code)
        except EvalkitError as error:
            kind = MisfitError if isinstance(error, MisfitError) else EvalkitError
            raise kind(f"{step.name}: {error}") from error
        if not isinstance(coverage, Coverage):
            raise EvalkitError(f"{step.name}: a swap must return its Coverage")
        if not coverage.counters:
            raise MisfitError(f"{step.name}: it matches nothing in this model")
        if coverage.misfit:
            raise MisfitError(f"{step.name}: {coverage.misfit}")
        coverages.append(coverage)
        model = model if coverage.model is None else coverage.model
    return model, coverages


def context_of(variant: Variant, number: int, context: Context) -> Context:
    """Return the context of one step, whose calibration depends on it and on those before it."""
    if context.kept is None:
        return context
    so_far = Variant("", variant.steps[: number + 1])
    return replace(context, kept=context.kept / so_far.content)


def save_calibration(model: nn.Module, step: Step, context: Context, path: str) -> Step:
    """Calibrate a step on the model, which stays as it is. Return a step that reads the file."""
    declared = step.traits.calibration
    assert declared is not None
    options = check_options(load_target(step.swap), step.options)
    load_target(declared.save)(copy_sharing_weights(model), context, path, options)
    return step.with_files(**{declared.file: path})


def call_with_options(function: Callable[..., Any], first: Any, options: dict[str, Any]) -> Any:
    """Call `function(first, **options)`, with options checked against its annotations."""
    try:
        inspect.signature(function).bind(first, **options)
    except TypeError as error:
        raise EvalkitError(f"its options do not fit: {error}") from None
    return function(first, **check_options(function, options))


def check_options(function: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    signature, checked = inspect.signature(function, eval_str=True), reveal(options)
    for name, value in list(checked.items()):
        parameter = signature.parameters.get(name)
        if parameter and parameter.annotation is not parameter.empty:
            try:
                checked[name] = _validate(value, parameter.annotation)
            except pydantic.ValidationError as error:
                raise EvalkitError(f"{name}={value}: {error.errors()[0]['msg'].lower()}") from None
    return checked


def _validate(value: Any, annotation: Any) -> Any:
    """Validate an option. The swaps do not import pydantic, so their constraints are translated."""
    optional = (hint for part in get_args(annotation) for hint in get_args(part))
    for hint in (*get_args(annotation), *optional):
        if isinstance(hint, Range):
            annotation = Annotated[annotation, pydantic.Field(ge=hint.least, le=hint.most)]
        elif hint is ONE_OR_MANY:
            value = value if isinstance(value, list | tuple) else [] if value is None else [value]
            value = [*map(str, value)] if get_args(annotation)[0] == list[str] else value
    return pydantic.TypeAdapter(annotation).validate_python(value)


def sign_weights(model: nn.Module) -> list[str]:
    """Return hashes of a few values of each matrix, rounded to each kind of half precision.

    Two loads of one checkpoint share at least one, unless they are in different kinds of it.
    """
    values = {
        name: w.detach().flatten()[:: w.numel() // _SAMPLED_VALUES + 1].cpu()
        for name, w in model.named_parameters()
        if w.ndim > 1 and type(w.data) is torch.Tensor
    }
    choices = [[*values.values()]]
    # An embedder never uses its pooler, which is random in each load if the checkpoint lacks it.
    if values.pop("pooler.dense.weight", None) is not None:
        choices.append([*values.values()])
    return [
        digest(
            sorted(xxhash.xxh3_64_hexdigest(v.to(half).float().numpy().tobytes()) for v in chosen)
        )
        for chosen in choices
        for half in (torch.float16, torch.bfloat16)
    ]


def weight_bytes(model: nn.Module) -> int:
    """Return the weights' size. Tied storage counts once, and a packed weight as it is packed."""
    sizes = dict(storage_of(tensor) for tensor in tensors(model))
    return sum(sizes.values()) + sum(getattr(m, "packed_bytes", 0) for m in model.modules())


def tensors(model: nn.Module) -> Iterator[torch.Tensor]:
    """Yield a model's tensors, some twice, with the plain attributes that users' kernels keep."""
    # A scripted module's parameters are not among its attributes.
    for tensor in tensors_in([*model.parameters(), *model.buffers(), *map(vars, model.modules())]):
        yield from plain_parts(tensor)
