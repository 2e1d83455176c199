"""Lays out the counts of long recordings by piece, as the gate observes them."""

from collections.abc import Sequence

import numpy as np

# For each sample, its pieces: the baseline's errors, the variant's, and the reference's length.
Pieces = Sequence[Sequence[Sequence[float]]]


def join_sides(
    baseline: Sequence[Sequence[float]], variant: Sequence[Sequence[float]]
) -> list[list[float]]:
    """Return one sample's entry in `Pieces`, from each side's errors and length for each piece."""
    return [[old[0], *new] for old, new in zip(baseline, variant, strict=True)]


def split_into_pieces(
    pieces: Pieces, inputs: Sequence[int] | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[int] | None]:
    """Return both sides' counts by piece, with each piece's sample and its number as an input."""
    table = np.concatenate(pieces, dtype=np.float64)
    owners = np.repeat(np.arange(len(pieces)), [*map(len, pieces)])
    numbers = None
    if inputs is not None:
        places = np.arange(len(owners)) - np.searchsorted(owners, owners)
        keys = np.array(inputs)[owners] * len(owners) + places
        numbers = np.unique(keys, return_inverse=True)[1].tolist()
    return table[:, [0, 2]], table[:, [1, 2]], owners, numbers
