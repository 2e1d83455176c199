"""The inputs of a check: awkward shapes, views, dtypes and extreme values."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from evalkit.guards.calls import Call, is_float
from evalkit.swaps.ops import Arguments, Op, random_like

_SHAPES = [(1, 1), (3, 7), (1, 384), (2, 5, 33), (17, 1000), (5, 1025), (3, 4099), (257, 96)]
_EPSILONS = (1e-12, 1e-6, 1e-5, 1e-3)
_HEAD_SHAPES = [(1, 1, 1, 64), (1, 3, 7, 32), (2, 2, 129, 64), (1, 1, 300, 128)]
# Of real models: heads, key-value heads, a head's width, queries, keys, and whether it is causal.
_ATTENTION_LAYOUTS = [
    (32, 8, 128, 33, 33, True),
    (32, 8, 128, 1, 70, False),
    (9, 3, 64, 33, 33, True),
    (14, 2, 64, 33, 33, False),
    (8, 1, 256, 33, 33, True),
    (4, 4, 80, 70, 70, False),
    (4, 4, 96, 70, 70, True),
    (4, 4, 96, 1, 70, False),
    (2, 2, 64, 4, 1500, False),
    (2, 2, 64, 130, 37, False),
]


@dataclass(frozen=True)
class Case:
    """A case is one named set of arguments to try a kernel on."""

    name: str
    # ordinary, shape, view, values, form, dtype or model: what a failure here points to.
    kind: str
    arguments: Arguments
    keywords: dict[str, Any] = field(default_factory=dict)
    # A kernel may refuse it, by raising. It may not get it wrong.
    optional: bool = False

    @property
    def call(self) -> Call:
        return Call.of(self.arguments, self.keywords)


def float_arguments(call: Call) -> list[tuple[int, torch.Tensor]]:
    return [(place, value) for place, value in enumerate(call.arguments) if is_float(value)]


def vary_calls(calls: list[Arguments]) -> list[Case]:
    """Make cases of the calls, and vary the first: KernelBench's inputs in [0, 1) hide faults."""
    cases = [Case(f"call {n + 1}", "shape" if n else "ordinary", c) for n, c in enumerate(calls)]
    call = cases[0].call
    if floats := float_arguments(call):
        place, x = floats[0]
        others = [("signed", "values", torch.randn_like(x)), ("wide", "values", x * 8)]
        if x.ndim > 1:
            others.append(("transposed in memory", "view", x.mT.contiguous().mT))
        for name, kind, values in others:
            cases.append(Case(name, kind, *call.replacing({place: values}).nested(), optional=True))
    return cases


def make_cases(
    name: str | None, op: Op, like: torch.Tensor, other_dtypes: list[torch.dtype]
) -> list[Case]:
    """Make an op's cases, the plainest first, on the device and in the dtype of `like`."""
    heads = name == "attention"
    plain = (2, 4, 64, 64) if heads else (64, 256)
    x = random_like(like, *plain)
    inputs = [("normal", "ordinary", x)]
    inputs += [
        ("x".join(map(str, shape)), "shape", random_like(like, *shape))
        for shape in (_HEAD_SHAPES if heads else _SHAPES)
    ]
    inputs += [(label, "view", view) for label, view in _strided_views(like, plain, heads)]
    inputs += [(label, "values", values) for label, values in _values(x, op.offset, name)]
    cases = [Case(label, kind, op.complete(tensor)) for label, kind, tensor in inputs]
    for position in range(1, op.activations):
        for label, view in _strided_views(like, plain, heads):
            arguments = list(op.complete(random_like(like, *view.shape)))
            arguments[position] = view
            cases.append(Case(f"{label}, argument {position + 1}", "view", tuple(arguments)))
    if heads:  # long enough to span several of a kernel's blocks
        cases += _attention_forms(op.complete(random_like(like, 2, 4, 300, 64)))
        cases += [_attention_shape_case(like, *layout) for layout in _ATTENTION_LAYOUTS]
    if name in ("linear", "layernorm"):
        first, weight, _, *rest = op.complete(x.clone())
        cases.append(Case("no bias", "form", (first, weight, None, *rest), optional=True))
    if name in ("layernorm", "rmsnorm"):
        cases += _norm_cases(op, x)
    # A kernel may have a limit, but must say so: 14,336 is an MLP's width, and more a vocabulary's.
    wide = random_like(like, 2, 14_337 if name == "linear" else 70_001)
    if not heads:
        cases.append(Case(f"2x{wide.shape[1]}", "shape", op.complete(wide), optional=True))
    for dtype in other_dtypes:
        label = str(dtype).removeprefix("torch.")
        cases.append(Case(label, "dtype", op.complete((x * 2).to(dtype)), optional=True))
    if name in ("layernorm", "rmsnorm") and torch.float16 in (like.dtype, *other_dtypes):
        peaked = x.where(x < 3, 600).half()  # real activations are this large
        cases.append(Case("float16 squares overflow", "dtype", op.complete(peaked), optional=True))
    return cases


def _strided_views(
    like: torch.Tensor, shape: tuple[int, ...], heads: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    *outer, rows, width = shape
    yield "half of a chunk", random_like(like, *outer, rows, 2 * width).chunk(2, dim=-1)[1]
    yield "every other column", random_like(like, *outer, rows, 2 * width)[..., ::2]
    yield "transposed", random_like(like, *outer, width, rows).mT
    yield "batch and rows swapped", random_like(like, *outer[:1], 5, 3, width).transpose(-2, -3)
    if not (heads and like.is_cuda):  # torch's own attention crashes on it
        yield "unaligned start", random_like(like, torch.Size(shape).numel() + 1)[1:].view(shape)


def _values(x: torch.Tensor, offset: float, op: str | None) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield labelled versions of `x` with extreme values, such as tiny, huge or masked ones."""
    is_half = x.dtype == torch.float16
    yield "small", x * (1e-2 if is_half else 1e-5)
    yield "wide", x * 8
    yield "large", x * (40 if is_half or op == "attention" else 1e4)
    yield "outliers", torch.where(x.abs() > 2.7, x * 40, x)
    yield "shifted", x + offset
    yield "rows of zeros", x * (torch.arange(x.shape[-2], device=x.device)[:, None] % 2)
    if op != "attention":
        spread = 1 if is_half else 3
        yield "rows of all sizes", x * torch.logspace(-spread, spread, len(x)).to(x)[:, None]
    if op == "softmax":
        hidden = torch.ones_like(x).triu(1).bool()
        yield "masked with -inf", x.masked_fill(hidden, -torch.inf)
        yield "-inf on the left", x.masked_fill(hidden.flip(-1), -torch.inf)


def _norm_cases(op: Op, x: torch.Tensor) -> list[Case]:
    # eps matters beside a small variance, and a one-pass variance fails beside a large mean.
    cases = [
        Case(f"size 0.02, eps={eps:g}", "values", (*op.complete(x * 0.02)[:-1], eps))
        for eps in _EPSILONS
    ]
    if x.dtype == torch.float32:  # half precision cannot hold these
        cases.append(Case("mean 100, deviation 0.1", "values", op.complete(100 + x / 10)))
        cases.append(Case("size 1e-06, eps=1e-12", "values", (*op.complete(x / 1e6)[:-1], 1e-12)))
    return cases


def _attention_shape_case(
    like: torch.Tensor, heads: int, kv_heads: int, width: int, queries: int, keys: int, causal: bool
) -> Case:
    q = random_like(like, 1, heads, queries, width)
    k, v = (random_like(like, 1, kv_heads, keys, width) for _ in "kv")
    name = f"{heads} heads on {kv_heads}, width {width}, {queries} on {keys:,} tokens"
    return Case(name, "form", (q, k, v, None, causal, width**-0.5), optional=True)


def _attention_forms(arguments: Arguments) -> list[Case]:
    """Return attention cases with masks, a bias, a single query or grouped heads."""
    q, k, v, _, _, scale = arguments
    padding = q.new_zeros(len(q), 1, 1, k.shape[2])
    padding[0, ..., -150:] = torch.finfo(q.dtype).min
    bias = random_like(q, 1, *q.shape[1:3], k.shape[2])
    grouped = k[:, :2].contiguous(), v[:, :2].contiguous()
    one, many = q[:, :, :1].contiguous(), [random_like(q, 1, 2, 4099, q.shape[3]) for _ in "kv"]
    forms = {
        "causal": (q, k, v, None, True, scale),
        "padded": (q, k, v, padding, False, scale),
        "padded on the left": (q, k, v, padding.flip(-1), False, scale),
        "position bias": (q, k, v, bias, False, 1.0),
        "one query": (one, k, v, None, False, scale),
        "one query, padded": (one, k, v, padding.flip(0, -1), False, scale),
        "one query, grouped": (one, *grouped, None, False, scale),
        "one query, 5 keys": (one, *(t[:, :, :5].contiguous() for t in (k, v)), None, False, scale),
        "one query, 4,099 keys": (one[:1, :2].contiguous(), *many, None, False, scale),
        "grouped-query": (q, *grouped, None, False, scale),
        "grouped-query and causal": (q, *grouped, None, True, scale),
    }
    return [Case(name, "form", form, optional=True) for name, form in forms.items()]
