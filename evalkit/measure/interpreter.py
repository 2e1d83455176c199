"""Runs Triton kernels without a GPU, and notices when that happens."""

import functools
import math
from importlib import import_module, util
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from scipy import special

from evalkit.errors import EvalkitError
from evalkit.usercode.dependencies import is_library

NEVER_LAUNCHED = "its Triton kernel never ran to its end here, so only a fallback was judged"

# libdevice's functions, which the interpreter lacks.
_LIBDEVICE: dict[str, Any] = {
    **{name: getattr(np, name) for name in "tanh sinh cosh sin cos tan sqrt cbrt".split()},  # noqa: SIM905
    **{name: getattr(np, name) for name in "exp exp2 expm1 log log2 log10 log1p".split()},  # noqa: SIM905
    **{name: getattr(np, name) for name in ("floor", "ceil", "rint", "trunc", "abs")},
    **{f"fast_{name}f": getattr(np, name) for name in ("exp", "log", "sin", "cos", "tanh")},
    "erf": special.erf,
    "erfc": special.erfc,
    "normcdf": special.ndtr,
    "pow": np.power,
    "fast_dividef": np.divide,
    "nearbyint": np.rint,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda x, y, z: x * y + z,
}


class Launches:
    """Counts the kernels that this process has interpreted, and those that ran to their end."""

    count = finished = 0


@functools.cache
def watch_interpreter() -> None:
    """Patch Triton's interpreter, if it is on, to count launches and to fill its gaps."""
    if util.find_spec("triton") is None or not import_module("triton").knobs.runtime.interpret:
        return
    from triton.language import constexpr
    from triton.language.extra import libdevice
    from triton.language.extra.cuda import libdevice as cuda_libdevice
    from triton.runtime import interpreter
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    launch, is_old = InterpretedFunction.run, import_module("triton").__version__.startswith("3.6.")
    is_outdated = is_old and np.lib.NumpyVersion(np.__version__) >= "2.4.0"

    def counted(self: Any, *args: Any, **kwargs: Any) -> Any:
        Launches.count += 1
        if any(str(getattr(a, "dtype", "")) == "torch.bfloat16" for a in (*args, *kwargs.values())):
            raise EvalkitError("Triton's interpreter gets bfloat16 wrong: use float32, or a GPU")
        if is_outdated:
            raise EvalkitError(
                "Triton 3.6 cannot interpret with NumPy 2.4 or later: upgrade Triton"
            )
        result = launch(self, *args, **kwargs)
        Launches.finished += 1
        return result

    InterpretedFunction.run = counted
    InterpreterBuilder.create_dot = functools.partialmethod(_dot, InterpreterBuilder.create_dot)
    interpreter._implicit_cvt = functools.partial(_convert_float, interpreter._implicit_cvt)
    Autotuner._bench = _prefer_large_blocks
    for name in ("__add__", "__sub__", "__mul__", "__truediv__"):
        original = getattr(constexpr, name)
        setattr(constexpr, name, functools.partialmethod(_defer_to_tensor, original))
    for name, function in _LIBDEVICE.items():
        for module in (libdevice, cuda_libdevice):
            setattr(module, name, functools.partial(_apply_numpy_function, function))


def reaches_interpreter(function: Any) -> bool:
    """Return whether this code names an interpreted Triton kernel, however indirectly."""
    pending, seen = [function], {id(function)}
    for current in pending:
        if type(current).__name__ == "InterpretedFunction":
            return True
        named = [value for value in _referenced_by(current) if id(value) not in seen]
        seen.update(map(id, named))
        pending += named
    return False


def _referenced_by(value: Any) -> list[Any]:
    if isinstance(value, functools.partial | staticmethod):
        return [getattr(value, "func", None) or value.__func__]  # type: ignore[union-attr]
    if type(value).__module__.startswith("triton."):  # an autotuner around a kernel
        return [getattr(value, "fn", None)]
    if isinstance(value, dict | list):  # several kernels
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, type):
        return [v for v in vars(value).values() if isinstance(v, FunctionType | staticmethod)]
    if not isinstance(value, FunctionType):
        return []
    named = [vars(value).get("__wrapped__")]
    if not is_library(value.__code__.co_filename):
        codes = [value.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        names = {name for code in codes for name in code.co_names}
        named += [value.__globals__.get(name) for name in names]
        modules = [module for module in named if isinstance(module, ModuleType)]
        named += [vars(module).get(name) for module in modules for name in names]
    return named


def _prefer_large_blocks(_tuner: Any, *_: Any, config: Any, **__: Any) -> list[float]:
    """Rank a config by its size: nothing can be timed here, and the cost is per program."""
    size = math.prod(value for value in config.kwargs.values() if type(value) is int and value > 0)
    return [1 / size] * 3


def _defer_to_tensor(constant: Any, original: Any, other: Any) -> Any:
    """Leave `CONSTANT * x` to the tensor, or it would become a constant that holds a tensor."""
    return NotImplemented if hasattr(other, "handle") else original(constant, other)


def _convert_float(original: Any, value: Any) -> Any:
    """Pass a float as a compiled kernel gets it: a float32 scalar, with methods such as `to`."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    if not isinstance(value, float):
        return original(value)
    return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)


def _dot(builder: Any, original: Any, a: Any, b: Any, total: Any, *options: Any) -> Any:
    """Multiply int8 in float64, which is as exact and far quicker: NumPy has no integer BLAS."""
    if a.data.dtype != np.int8:
        return original(builder, a, b, total, *options)
    product = a.data.astype(np.float64) @ b.data.astype(np.float64)
    return type(total)(product.astype(total.data.dtype) + total.data, total.dtype)


def _apply_numpy_function(function: Any, *operands: Any) -> Any:
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    like = next(operand for operand in operands if isinstance(operand, tl.tensor))
    values = [
        o.handle.data if isinstance(o, tl.tensor) else getattr(o, "value", o) for o in operands
    ]
    result = np.asarray(function(*values)).astype(like.handle.data.dtype)
    return tl.tensor(TensorHandle(result, like.handle.dtype), like.type)
