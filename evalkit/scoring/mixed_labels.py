"""Finds labels that the data and the model number differently.

The baseline gets all their samples wrong, so a variant that loses those classes loses nothing.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

# Renaming must make the baseline right this many times as often, and by this many standard errors.
_BETTER, _SIGMAS = 4, 3
# Where no label takes the first one's place, a weak model is likelier, so it must fit this share.
_OPEN_FIT = 0.9
# Fewer samples of a label do not show what the baseline takes it for.
_FEWEST = 3
_SHOWN = 6


def describe_mixed_labels(
    references: Sequence[Any], answers: Sequence[Any], classes: Sequence[str] | None
) -> str | None:
    """Describe the labels that the baseline's `answers` would fit far better under other names."""
    confusion: dict[Any, Counter[Any]] = defaultdict(Counter)
    for label, answer in _pair_labels(references, answers, bool(classes)):
        confusion[label][answer] += 1
    usual = {label: counts.most_common(1)[0] for label, counts in confusion.items()}
    moves = {
        label: answer
        for label, (answer, count) in usual.items()
        if answer != label and count >= _FEWEST and 2 * count > confusion[label].total()
    }
    mixed: dict[Any, Any] = {}
    for start in moves:
        chain, label = dict[Any, Any](), start
        while label in moves and label not in chain:
            chain[label] = moves[label]
            label = moves[label]
        is_open = label not in confusion and label in (classes or ())
        hits = sum(confusion[old][old] for old in chain)
        new_hits = sum(confusion[old][new] for old, new in chain.items())
        size = sum(confusion[old].total() for old in chain)
        if label != start and not (is_open and new_hits >= _OPEN_FIT * size):
            continue
        if new_hits >= _BETTER * hits and new_hits - hits >= _SIGMAS * math.sqrt(new_hits + hits):
            mixed |= chain
    if not mixed:
        return None
    shown = [f"{_name(old, classes)} as {_name(new, classes)}" for old, new in mixed.items()]
    remedy = "label the data as the model does"
    if classes:
        remedy += ", or if the model's own names are out of order, set labels=[...]"
    return (
        f"the baseline answers the label {', '.join(sorted(shown)[:_SHOWN])}, so the labels seem "
        f"mixed up, and no loss of those classes can show: {remedy}"
    )


def _pair_labels(
    references: Sequence[Any], answers: Sequence[Any], has_classes: bool
) -> Iterator[tuple[Any, Any]]:
    for reference, answer in zip(references, answers, strict=True):
        if isinstance(reference, list) and isinstance(answer, list):
            if has_classes:  # entities, each as `KIND at PLACE`
                kinds = {e.partition(" at ")[2]: e.partition(" at ")[0] for e in map(str, answer)}
                wanted = (str(entity).partition(" at ") for entity in reference)
                yield from ((kind, kinds[place]) for kind, _, place in wanted if place in kinds)
            continue
        # The best of several classes, or the first of several references.
        pair = [
            item[0] if isinstance(item, list) and item else item for item in (reference, answer)
        ]
        if all(isinstance(item, str | int) for item in pair):
            yield pair[0], pair[1]


def _name(label: Any, classes: Sequence[str] | None) -> str:
    return f"{classes.index(label)} ({label})" if classes and label in classes else repr(label)[:40]
