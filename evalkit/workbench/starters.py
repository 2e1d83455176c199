"""Writes KernelBench problem files for a model's layers. `ModelNew` starts as the plain code."""

import ast
import inspect
import pprint
import sys
import textwrap
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from evalkit.guards.calls import Call, is_float
from evalkit.store.tries import ProfileRow
from evalkit.swaps.functions import FunctionLayer, plain_function
from evalkit.swaps.linears import weight_of
from evalkit.swaps.ops import OPS
from evalkit.trials.layers import PlainLayers

_FILE = '''"""{replaces}: {share:.1%} of the model's time.

It stands for layers such as {example}.
Edit ModelNew, and leave the rest as it is. The inputs have the shapes of a real call.
"""

{imports}

REPLACES = "{replaces}"


{classes}


def get_inputs():
    return [
{inputs}
    ]


def get_init_inputs():
    return [{arguments}]
'''
_LAYER = """class Model({kind}):
{parts}


class ModelNew(Model):
    def __init__(self, *args):
        super().__init__(*args)
        # The real weights are in place now: pack, fuse or quantize them here, into new tensors.

{forward}"""
_DELEGATING_FORWARD = """    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)"""
_FUNCTION = "class Model(nn.Module):\n{forward}\n\n\nclass ModelNew(nn.Module):\n{forward}"
_LINEAR = '''class Model(nn.Module):
    """It is given each linear layer of the model, whatever its size."""

    def __init__(self, layer):
        super().__init__()
        # GPT-2's Conv1D stores its weight the other way round.
        self.weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.t()
        self.bias = None if layer.bias is None else layer.bias.data

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias)


class ModelNew(Model):
    def __init__(self, layer):
        super().__init__(layer)
        # Pack or quantize self.weight here, into a new tensor.

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias)'''


def constructor_arguments(model: Any) -> dict[str, list[Any]]:
    """Return each layer's arguments, seen while the model is built again without weights."""
    seen: dict[int, tuple[nn.Module, list[Any]]] = {}

    def note(frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if event == "call" and code.co_name == "__init__" and code.co_argcount:
            layer, *rest = (frame.f_locals[name] for name in code.co_varnames[: code.co_argcount])
            if issubclass(type(layer), nn.Module):
                seen.setdefault(id(layer), (layer, rest))

    sys.setprofile(note)
    try:
        with torch.device("meta"):
            twin = type(model)(model.config)
    finally:
        sys.setprofile(None)
    return {name: seen[id(layer)][1] for name, layer in twin.named_modules() if id(layer) in seen}


def render_starter(
    row: ProfileRow, call: Call, plain: PlainLayers, built_with: dict[str, list[Any]]
) -> str:
    """Return a starter file's text. Raise ValueError if the layer cannot be written out."""
    imports, arguments = {"import torch", "import torch.nn as nn"}, []
    layer: Any = plain.layers.get(row["example"])
    if row["replaces"] == "linear":
        function, classes = nn.Linear(1, 1).forward, _LINEAR
        sizes = [*weight_of(layer).shape[::-1], layer.bias is not None]
        arguments = [f"nn.Linear({', '.join(map(str, sizes))})"]
    elif layer is None or isinstance(layer, FunctionLayer):
        function = plain_function(layer.original) if layer else OPS["attention"].reference  # type: ignore[assignment]
        classes = _FUNCTION.format(forward=_as_forward(function, imports, is_method=False))
    else:
        kind, layer = type(layer), plain.original(row["example"])
        if getattr(sys.modules[kind.__module__], kind.__name__, None) is not kind:
            raise ValueError("its class is made as the model is built")
        imports.add(f"from {kind.__module__} import {kind.__name__}")
        function, forward = layer.forward, _as_forward(kind.forward, imports, is_method=True)
        parts = textwrap.indent(f'"""{layer}"""', "    ")
        classes = _LAYER.format(kind=kind.__name__, parts=parts, forward=forward)
        arguments = [_as_source(value, imports) for value in built_with.get(row["example"], [])]
    args, kwargs = call.nested()
    (bound := inspect.signature(function).bind(*args, **kwargs)).apply_defaults()
    inputs = [f"        {_as_source(value, imports)}," for value in bound.args]
    return _FILE.format(
        **{**row, "inputs": "\n".join(inputs)},
        imports="\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line))),
        classes=classes,
        arguments=", ".join(arguments),
    )


def _as_forward(function: Any, imports: set[str], is_method: bool) -> str:
    """Return the function's source as a `forward` method, without docstring and annotations."""
    function = inspect.unwrap(function)
    tree: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    tree.name, tree.returns = "forward", None
    if ast.get_docstring(tree):
        del tree.body[0]
    if not is_method:
        tree.args.args.insert(0, ast.arg("self"))
        tree.decorator_list = []
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if "super" in names:  # it would mean another class here
        return _DELEGATING_FORWARD
    for name in (names & function.__globals__.keys()) - set(function.__code__.co_varnames):
        if isinstance(value := function.__globals__[name], ModuleType):
            alias = "" if name == value.__name__ else f" as {name}"
            imports.add(f"import {value.__name__}{alias}")
        else:
            imports.add(f"from {function.__module__} import {name}")
    return textwrap.indent(ast.unparse(tree), "    ")


def _as_source(value: Any, imports: set[str]) -> str:
    if isinstance(value, torch.Tensor):
        return _random_like(value)
    if isinstance(value, PreTrainedConfig):
        imports.add(f"from {type(value).__module__} import {type(value).__name__}")
        fields = value.to_diff_dict() | {"attn_implementation": value._attn_implementation}
        text = textwrap.indent(pprint.pformat(fields, width=92, compact=True), " " * 8)
        return f"{type(value).__name__}(**(\n{text}\n    ))"
    if type(value) in (tuple, list):
        items = "".join(f"{_as_source(item, imports)}, " for item in value).rstrip()
        return f"({items})" if type(value) is tuple else f"[{items}]"
    if isinstance(value, bool | int | float | str | torch.dtype):
        return repr(value)
    if isinstance(value, nn.Module) or callable(value):
        raise ValueError(f"it is built from a {type(value).__name__}")
    return "None"  # such as a device, or a key-value cache


def _random_like(tensor: torch.Tensor) -> str:
    shape = tuple(tensor.shape)
    if tensor.dtype is torch.bool:
        return f"torch.rand({shape}) > 0.1"
    if not is_float(tensor):
        return f"torch.randint({int(tensor.min())}, {int(tensor.max()) + 1}, {shape})"
    size = float(tensor.float().square().mean().sqrt())
    if size < 1e4:
        return f"torch.randn({shape}) * {size:.2g}"
    return f"-1e4 * (torch.rand({shape}) < 0.1)"
