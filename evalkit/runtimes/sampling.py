"""Draws tokens by the Gumbel trick, so that two sides part only where their distributions do."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

# A step's noise is a stretch of one table, which costs far less than drawing it anew.
_TABLE_STARTS, _MOST_TOKENS = 1 << 22, 1 << 20
# A checkpoint may ship values for these, which transformers would apply as soon as it samples.
_OTHER_FILTERS = {"typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0, "top_h": None}


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    # llama.cpp applies the temperature after the filters, and transformers and vLLM before them.
    filters_first: bool = False

    def draw(self, logits: Tensor, seeds: Sequence[int], position: int) -> Tensor:
        """Return a token for each row. Its noise depends only on its seed and the position."""
        scores, table = logits.float() / self.temperature, _noise_table(logits.device)
        hashes = (xxhash.xxh3_64_intdigest(position.to_bytes(8), seed) for seed in seeds)
        starts = [number % _TABLE_STARTS for number in hashes]
        if not (self.top_k or self.top_p < 1 or self.min_p):
            noise = torch.stack([table[start : start + scores.shape[1]] for start in starts])
            return (scores + noise).argmax(dim=1)
        tokens, is_kept = self._filter(logits.float() if self.filters_first else scores)
        noisy = scores.gather(1, tokens) + table[tokens.new_tensor(starts)[:, None] + tokens]
        return tokens.gather(1, noisy.where(is_kept, -torch.inf).argmax(1, keepdim=True))[:, 0]

    def generate_options(self) -> dict[str, Any]:
        """Return the arguments with which transformers' `generate` samples alike."""
        options = {name: getattr(self, name) for name in ("temperature", "top_k", "top_p")}
        return {"do_sample": True, **options, "min_p": self.min_p or None, **_OTHER_FILTERS}

    def _filter(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's likeliest tokens, and which of them the filters keep."""
        chances, width = scores.softmax(dim=1), scores.shape[1]
        if not (count := min(self.top_k, width)):
            # No rarer token can be kept, and sorting them all would take longer than the model.
            least = (self.min_p * chances.amax(1, keepdim=True)).clamp_min((1 - self.top_p) / width)
            count = max(1, int((chances >= least).sum(dim=1).max()))
        chances, tokens = chances.topk(count)
        if self.top_k:
            chances = chances / chances.sum(dim=1, keepdim=True)
        is_in_nucleus = chances.cumsum(dim=1) - chances < self.top_p
        return tokens, is_in_nucleus & (chances >= self.min_p * chances[:, :1])


@functools.cache
def _noise_table(device: torch.device) -> Tensor:
    noise = np.random.default_rng(0).gumbel(size=_TABLE_STARTS + _MOST_TOKENS)
    return torch.from_numpy(noise).float().to(device)
