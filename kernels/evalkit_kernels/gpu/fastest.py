"""Chooses by timing, for each shape, between our Triton matmul and torch's on the same weights."""

import functools
from typing import Any

import torch

from evalkit_kernels.gpu.tiling import bucket, time_call


class Fastest:
    """Runs the way that the shared `choices` names, and times a shape when it is first met."""

    def __init__(self, matmul: Any, name: str, choices: dict[str, str]) -> None:
        self._ways = {"triton": matmul, "torch": matmul.by_torch}
        self._name, self._choices, self.nbytes = name, choices, matmul.nbytes
        self._by_rows: dict[int, Any] = {}

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if (rows := x.numel() // x.shape[-1]) not in self._by_rows:
            self._by_rows[rows] = self._choose(x, f"{self._name}, {bucket(rows)} rows")
        return self._by_rows[rows](x)

    def _choose(self, x: torch.Tensor, shape: str) -> Any:
        if shape not in self._choices:
            times = {n: time_call(functools.partial(way, x)) for n, way in self._ways.items()}
            self._choices[shape] = min(times, key=times.__getitem__)
        return self._ways[self._choices[shape]]
