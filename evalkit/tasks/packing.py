"""Lays out the texts to be scored so that what they begin with alike is computed once.

A row holds the stem that the whole batch shares, and then several items. An item is the trunk that
its own texts share, and then each one's branch. A mask keeps them from seeing each other.
"""

import heapq
import itertools
from dataclasses import dataclass, field

import torch

from evalkit.tasks.text import pad_right
from evalkit.text import count_common

# A sequence's tokens, and how many at its end are the continuation.
Scored = tuple[list[int], int]
# Items share a row up to this many tokens, or this many stems. Past it, attention costs more.
_ROW_TOKENS, _ROW_STEMS = 256, 4


@dataclass
class _Piece:
    """Holds a part of a row: a shared trunk (branch 0), then what is left of each choice."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    branches: list[int] = field(default_factory=list)
    # (place in the piece, the token to score there, the choice)
    picks: list[tuple[int, int, int]] = field(default_factory=list)


def shared_length(scored: list[Scored]) -> int:
    return len(_pieces(scored, True, True, 0)[0].tokens)


def pack(items: list[list[Scored]], reach: int, whole: bool) -> dict[str, torch.Tensor]:
    """Lay out the items in rows of at most `reach` tokens, where they fit. At 0, a text is a row.

    Without `whole`, tokens that all of an item's choices have in common are not scored.
    """
    shared, texts = reach > 0, [text for scored in items for text in scored]
    stem = min(len(tokens) - size - 1 for tokens, size in texts) if shared else 0
    stem = count_common(*(tokens[:stem] for tokens, _ in texts))
    pieces, firsts, count = [], [], 0
    for scored in items:
        item_pieces = _pieces(scored, shared, whole, stem)
        pieces += item_pieces
        firsts += [count] * len(item_pieces)
        count += len(scored)
    sizes = [len(piece.tokens) for piece in pieces]
    width = min(max(_ROW_TOKENS, _ROW_STEMS * stem), reach)
    rows = fill_rows(sizes, width - stem, stem)

    def lay_out(start: list[int], parts: list[list[int]], padding: int = 0) -> torch.Tensor:
        return pad_right([start + [v for n in row for v in parts[n]] for row in rows], padding)

    tokens = lay_out(texts[0][0][:stem], [piece.tokens for piece in pieces])
    starts: dict[int, int] = {}
    for number, row in enumerate(rows):
        first = number * tokens.shape[1] + stem
        ends = itertools.accumulate((sizes[n] for n in row), initial=first)
        starts.update(zip(row, ends, strict=False))
    places, targets, owners = torch.tensor(
        [
            (starts[number] + place, target, firsts[number] + choice)
            for number, piece in enumerate(pieces)
            for place, target, choice in piece.picks
        ]
    ).unbind(dim=1)
    places, picks = places.unique(return_inverse=True)
    batch = {"input_ids": tokens, "places": places, "picks": picks}
    if shared:
        branch = lay_out([0] * stem, [piece.branches for piece in pieces])[:, None, None, :]
        numbers = [[n + 1] * size for n, size in enumerate(sizes)]
        item = lay_out([0] * stem, numbers, -1)[:, None, None, :]
        on_same_path = (item == item.mT) & ((branch == 0) | (branch == branch.mT))
        batch["visible"] = (on_same_path | (item == 0)).tril()
        batch["position_ids"] = lay_out([*range(stem)], [piece.positions for piece in pieces])
    return batch | {"targets": targets, "owners": owners}


def fill_rows(sizes: list[int], width: int, stem: int = 0) -> list[list[int]]:
    """Group pieces into rows for the fewest padded tokens. Only a lone piece may pass `width`."""
    best, least = [[number] for number in range(len(sizes))], len(sizes) * (stem + max(sizes))
    longest_first = sorted(range(len(sizes)), key=lambda number: -sizes[number])
    for count in reversed(range(1, len(sizes) if width > 0 else 0)):
        rows: list[tuple[int, list[int]]] = [(0, [])] * count
        for number in longest_first:  # each joins the emptiest row
            heapq.heapreplace(rows, (rows[0][0] + sizes[number], [*rows[0][1], number]))
        if any(size > width and len(row) > 1 for size, row in rows):
            break
        if (padded := count * (stem + max(rows)[0])) < least:
            best, least = [row for _, row in rows], padded
    return best


def _pieces(scored: list[Scored], shared: bool, whole: bool, stem: int) -> list[_Piece]:
    common = count_common(*(tokens for tokens, _ in scored))
    shared |= all(len(tokens) - 1 <= common for tokens, _ in scored)  # one trunk needs no mask
    trunk = min(common, *(len(tokens) - 1 for tokens, _ in scored)) if shared else 0
    alike = len({len(tokens) - size for tokens, size in scored}) == 1
    settled = min(common, len(scored[0][0]) - 1) if alike and not whole else 0
    pieces = [_Piece(scored[0][0][stem:trunk], [*range(stem, trunk)], [0] * (trunk - stem))]
    for choice, (tokens, size) in enumerate(scored):
        if choice and not shared:
            pieces.append(_Piece())
        piece, shift = pieces[-1], len(pieces[-1].tokens) - trunk
        for index in range(max(len(tokens) - size, settled), len(tokens)):
            place = index - 1 - stem if index - 1 < trunk else index - 1 + shift
            piece.picks.append((place, tokens[index], choice))
        piece.tokens += tokens[trunk:-1]
        piece.positions += range(trunk, len(tokens) - 1)
        piece.branches += [choice + 1] * (len(tokens) - 1 - trunk)
    return pieces
