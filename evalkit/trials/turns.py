"""Times a baseline and a variant against each other: in turns, back to back."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def baseline_goes_first(pair: int) -> bool:
    """Order pairs A/B, B/A, B/A, A/B, so that neither a steady drift nor going second helps."""
    return pair % 4 in (0, 3)


def take_turns(
    baseline_first: bool, baseline: Callable[[], A], variant: Callable[[], B]
) -> tuple[A, B]:
    """Call both in that order, and return the baseline's result before the variant's."""
    if baseline_first:
        return baseline(), variant()
    after = variant()
    return baseline(), after


def time_in_turns(run: Callable[[int, int], A], pairs: Iterable[int]) -> Iterator[tuple[A, A]]:
    """Yield `run(0, pair)` of the baseline and `run(1, pair)` of the variant, for each pair."""
    for pair in pairs:
        sides = (functools.partial(run, side, pair) for side in (0, 1))
        yield take_turns(baseline_goes_first(pair), *sides)
