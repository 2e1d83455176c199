"""How far a variant's logits lie from the baseline's."""

from collections import Counter

from torch import Tensor

# Rows at a time, so that no second tensor of the logits' size is needed.
_CHUNK_ROWS = 64


def compare_logits(baseline: Tensor, variant: Tensor) -> Counter[str]:
    """Sums over rows: `tokens`, `kl`, `agreeing` on the best, and squared `error` and `size`."""
    sums: Counter[str] = Counter()
    width = min(baseline.shape[-1], variant.shape[-1])  # checkpoints pad their heads
    chunks = (logits.flatten(0, -2)[:, :width].split(_CHUNK_ROWS) for logits in (baseline, variant))
    for old, new in zip(*chunks, strict=True):
        old, new = old.to(new.device).float(), new.float()
        # A constant added to all logits changes no probability.
        centred = [logits - logits.mean(dim=-1, keepdim=True) for logits in (old, new)]
        old, new = old.log_softmax(dim=-1), new.log_softmax(dim=-1)
        found = {
            "kl": (old.exp() * (old - new)).nansum(dim=-1).double().sum(),
            "agreeing": (old.argmax(dim=-1) == new.argmax(dim=-1)).sum(),
            "error": (centred[0] - centred[1]).square().sum(),
            "size": centred[0].square().sum(),
        }
        sums.update({name: value.item() for name, value in found.items()}, tokens=len(old))
    return sums
