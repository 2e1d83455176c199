"""Measures how far a variant's logits lie from the baseline's."""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor

# Rows at a time, so that no second tensor of the logits' size is needed.
CHUNK_ROWS = 64


def compare_logits(baseline: Tensor, variant: Tensor) -> Counter[str]:
    """Count the rows (`tokens`) and those `agreeing` on the best token, and sum their `kl`."""
    sums: Counter[str] = Counter()
    for chunks in _chunks(baseline, variant):
        old, new = (logits.log_softmax(dim=-1) for logits in chunks)
        kl = (old.exp() * (old - new)).nansum(dim=-1).double().sum()
        agreeing = (old.argmax(dim=-1) == new.argmax(dim=-1)).sum()
        sums.update({"kl": kl.item(), "agreeing": agreeing.item()}, tokens=len(old))
    return sums


def bounded_divergence(baseline: Tensor, variant: Tensor) -> Counter[str]:
    """Sum over rows a `bounded` divergence, which is four times the squared Hellinger distance.

    For small changes it equals the KL. But a token that is ruled out adds at most 4, as it costs a
    task one error however low its logit is.
    """
    sums: Counter[str] = Counter()
    for chunks in _chunks(baseline, variant):
        old, new = (logits.softmax(dim=-1).sqrt_() for logits in chunks)
        sums.update({"bounded": 2 * old.sub_(new).square_().sum().item()})
    return sums


def squared_errors(baseline: Tensor, variant: Tensor) -> Counter[str]:
    """Sum over rows the squared `error`, and the squared `size` of the baseline's logits."""
    sums: Counter[str] = Counter()
    for chunks in _chunks(baseline, variant):
        # A constant added to all logits changes no probability.
        old, new = (logits - logits.mean(dim=-1, keepdim=True) for logits in chunks)
        sums.update({"error": (old - new).square().sum().item(), "size": old.square().sum().item()})
    return sums


def _chunks(baseline: Tensor, variant: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    width = min(baseline.shape[-1], variant.shape[-1])  # checkpoints pad their heads
    rows = (logits.flatten(0, -2)[:, :width].split(CHUNK_ROWS) for logits in (baseline, variant))
    for old, new in zip(*rows, strict=True):
        yield old.to(new.device).float(), new.float()
