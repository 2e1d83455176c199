"""Rounds a matrix with error feedback: what one weight loses, those that come later make up for.

With the inputs' second moments alone, this is GPTQ (Frantar et al., 2022). With those of the
outputs' gradients too, later rows make up for earlier ones, as in YAQA (Tseng et al., 2025).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

# Rows wait until there are this many, as a product of a few is bound by memory.
_ROWS_AT_ONCE = 1024
_COLUMNS_AT_ONCE = 64
# Rows that are rounded together cannot make up for each other, but more bands gain little.
_BANDS = 4
# Of each diagonal entry. It covers the rounding of sums that one huge activation dominates.
_ROUNDING = 1e-4


class Moments:
    """Sums the outer product of each row with itself."""

    def __init__(self) -> None:
        self.count = 0
        self._sum: Tensor | None = None
        self._waiting: list[Tensor] = []

    def add(self, values: Tensor) -> None:
        self._waiting.append(
            values.detach().reshape(-1, values.shape[-1]).to(torch.float32, copy=True)
        )
        self.count += len(self._waiting[-1])
        if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE:
            self.total()

    def total(self) -> Tensor:
        if self._waiting:
            rows, self._waiting = torch.cat(self._waiting), []
            self._sum = rows.T @ rows if self._sum is None else self._sum.addmm_(rows.T, rows)
        assert self._sum is not None
        return self._sum


def damped(moments: Tensor, share: float) -> Tensor:
    """Add a share of the median diagonal entry, so that no unseen direction looks free."""
    diagonal = moments.diagonal()
    usual = diagonal[diagonal > 0].median() if diagonal.any() else 1.0
    return moments + torch.diag(_ROUNDING * diagonal + share * usual)


class Curvature:
    """Holds a positive definite matrix as U D U^T, with its weightiest channels first."""

    def __init__(self, matrix: Tensor) -> None:
        self.order = matrix.diagonal().argsort(descending=True, stable=True)
        backwards = self.order.flip(0)
        upper = torch.linalg.cholesky(matrix[backwards[:, None], backwards].double()).flip(0, 1)
        # Row i says how much of each earlier channel's error channel i takes on.
        self.shares = (upper / upper.diagonal()).T.float().contiguous()
        # What an error in each channel costs, once the later ones have made up for it.
        costs = upper.diagonal().square()[self.order.argsort()]
        self.costs = (costs / costs.mean()).float()


@dataclass(frozen=True)
class Grid:
    """A weight with the code c stands for low + span * levels[c], in its row and its group."""

    low: Tensor
    span: Tensor
    group: int
    # They rise from 0 to 1.
    levels: Tensor


AnyGrid = TypeVar("AnyGrid", bound=Grid)


def round_columns(weight: Tensor, grid: Grid, inputs: Curvature) -> tuple[Tensor, Tensor]:
    """Round (out, in) floats column by column, and return the codes and what they stand for."""
    columns, levels = weight.T[inputs.order].float().contiguous(), grid.levels.to(weight.device)
    lows, spans = (part.T.contiguous().to(weight.device) for part in (grid.low, grid.span))
    inverses, edges = (1 / spans).nan_to_num(0.0, 0.0, 0.0), (levels[1:] + levels[:-1]) / 2
    errors, codes = torch.empty_like(columns), torch.empty_like(columns, dtype=torch.uint8)
    groups = (inputs.order // grid.group).tolist()
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        run = slice(start, start + _COLUMNS_AT_ONCE)
        targets = torch.addmm(columns[run], inputs.shares[run, :start], errors[:start])
        for column, target in enumerate(targets, start):
            low, span, inverse = (part[groups[column]] for part in (lows, spans, inverses))
            target.addmv_(errors[start:column].T, inputs.shares[column, start:column])
            codes[column] = code = torch.bucketize(target.sub_(low).mul_(inverse), edges)
            torch.sub(columns[column], torch.addcmul(low, span, levels[code]), out=errors[column])
    back = inputs.order.argsort()
    return codes[back].T, (columns - errors)[back].T


def round_bands(
    weight: Tensor, fit: Callable[[Tensor], AnyGrid], inputs: Curvature, outputs: Curvature
) -> Iterator[tuple[AnyGrid, Tensor]]:
    """Round the rows in `outputs.order`, and yield each band's grid from `fit`, and its codes."""
    errors, start = torch.empty_like(weight), 0
    for rows in outputs.order.chunk(_BANDS):
        band = slice(start, start + len(rows))
        owed = outputs.shares[band, :start] @ errors[:start]
        own = outputs.shares[band, band]
        target = weight[rows] + torch.linalg.solve_triangular(own, owed, upper=False)
        codes, values = round_columns(target, grid := fit(target), inputs)
        errors[band], start = weight[rows] - values, band.stop
        yield grid, codes
