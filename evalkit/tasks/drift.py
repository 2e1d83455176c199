"""Measures a variant's KL divergence token by token, from a small extract of the baseline's logits.

The extract holds each token's likeliest successors, and a sample of the others that is drawn in
proportion to their probabilities. The KL that it gives is unbiased, which one from the likeliest
alone would not be. docs/method.md has the details.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from evalkit.runtimes.runtime import best_tokens
from evalkit.tasks.divergence import CHUNK_ROWS

_LIKELIEST, _DRAWN = 128, 128
# A vocabulary up to this size is kept whole.
_SMALL_VOCABULARY = 2048


@dataclass(frozen=True)
class Extract:
    """Each tensor has a row for each scored token, and lies on the host."""

    best: Tensor
    # The likeliest successors, and after them the `drawn` ones.
    tokens: Tensor
    log_chances: Tensor
    drawn: int


@dataclass(frozen=True)
class TokenDrift:
    """Each tensor has a value for each scored token."""

    # Sums of these are unbiased, but the draw can push a single small one under zero.
    kl: Tensor
    # These are never negative, and far steadier, so quantiles take them.
    steady_kl: Tensor
    best: Tensor


def extract_logits(logits: Tensor, log_totals: Tensor) -> Extract:
    """Make the extract. `log_totals` is each row's logsumexp, which its loss has given already."""
    width, parts = logits.shape[1], []
    likeliest, drawn = (width, 0) if width <= _SMALL_VOCABULARY else (_LIKELIEST, _DRAWN)
    offsets = torch.rand(len(logits), 1, generator=torch.Generator().manual_seed(len(logits)))
    points = ((offsets + torch.arange(drawn)) / max(drawn, 1)).to(logits.device)
    for rows, shares in zip(logits.split(CHUNK_ROWS), points.split(CHUNK_ROWS), strict=True):
        tokens = rows.topk(likeliest).indices
        if drawn:  # at even steps along the others' cumulative probability
            sums = rows.scatter(1, tokens, -torch.inf).softmax(dim=1).cumsum_(dim=1)
            found = torch.searchsorted(sums, shares * sums[:, -1:], right=True)
            tokens = torch.cat([tokens, found.clamp_max_(width - 1)], dim=1)
        parts.append(tokens)
    log_chances = logits.gather(1, tokens := torch.cat(parts)).cpu() - log_totals[:, None]
    return Extract(best_tokens(logits).cpu(), tokens.int().cpu(), log_chances, drawn)


def measure_drift(baseline: Extract, logits: Tensor, log_totals: Tensor) -> TokenDrift:
    # Another checkpoint may lack a few of the last tokens, which then count as unchanged.
    tokens, width = baseline.tokens.long(), logits.shape[1]
    picked = logits.gather(1, tokens.clamp_max(width - 1).to(logits.device))
    new = picked.cpu() - log_totals[:, None]
    old = baseline.log_chances.double()
    new = new.double().where((tokens < width) & old.isfinite(), old)
    falls, chances = (old - new).nan_to_num(0.0, torch.inf), old.exp()
    head = slice(tokens.shape[1] - baseline.drawn)
    kl = steady_kl = (chances[:, head] * falls[:, head]).nansum(dim=1)
    if baseline.drawn:
        tail, new_tail = ((1 - side[:, head].exp().sum(dim=1)).clamp_min(0) for side in (old, new))
        falls = falls[:, head.stop :]
        kl = kl + (tail * falls.mean(dim=1)).nan_to_num(0.0, torch.inf)
        # The tails' totals are known, so only the differences within them need the draw.
        within = falls.mean(dim=1) + falls.neg().exp().mean(dim=1).log()
        between = (tail / new_tail.clamp_min(1e-7)).clamp_min(1e-30).log()
        steady_kl = steady_kl + (tail * (between + within)).nan_to_num(0.0, torch.inf)
    return TokenDrift(kl, steady_kl.clamp_min(0), best_tokens(logits).cpu())
