"""A user's formula over summed counts. It is stored with results, so it is data and never code."""

import ast
from collections.abc import Callable
from typing import Any

import numpy as np

from evalkit.errors import UsageError

_OPERATIONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: lambda top, bottom: np.where(bottom != 0, np.divide(top, bottom), 0.0),
    ast.Pow: np.power,
}
_LONGEST = 500


class Formula:
    """It evaluates rows of counts, in the order of `names`. A division by zero gives 0."""

    def __init__(self, text: str) -> None:
        try:
            self._tree = ast.parse(text.strip() if len(text) <= _LONGEST else "", mode="eval").body
            self.names = sorted({n.id for n in ast.walk(self._tree) if isinstance(n, ast.Name)})
            self(np.ones(len(self.names)))
        except (SyntaxError, ValueError, RecursionError):
            raise UsageError(
                f"the formula {text[:60]!r} is no arithmetic: write up to {_LONGEST} characters of "
                "names, numbers, brackets and + - * / **"
            ) from None

    def __call__(self, sums: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self._evaluate(self._tree, sums)

    def _evaluate(self, node: ast.expr, sums: np.ndarray) -> Any:
        if isinstance(node, ast.Name):
            return sums[..., self.names.index(node.id)]
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            return np.float64(node.value)
        if isinstance(node, ast.BinOp) and (operation := _OPERATIONS.get(type(node.op))):
            return operation(self._evaluate(node.left, sums), self._evaluate(node.right, sums))
        raise ValueError(node)
