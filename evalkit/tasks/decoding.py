"""How `generate` is called, and a decoding workload for a task that scores one forward pass."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers

# A checkpoint may ship other values for these, and they would outlive a fresh GenerationConfig.
NEUTRAL = {
    "do_sample": False,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "length_penalty": 1.0,
    "min_length": 0,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
}
_NO_SUCH_TOKEN = 1 << 30


@dataclass(frozen=True)
class Decoding:
    """`generate` after a prompt, led along the text's own tokens.

    Both sides then do the same work, and each step's logits can be set beside the scored pass's.
    """

    prompt_tokens: int
    new_tokens: int

    def split(self, length: int) -> tuple[int, int]:
        """Where, in a row that long, the decoded tokens start and end."""
        start = max(1, min(self.prompt_tokens, length // 2))
        return start, min(start + self.new_tokens, length)

    def run(self, model: Any, tokens: torch.Tensor) -> list[torch.Tensor]:
        start, end = self.split(tokens.shape[1])
        guide = _Guide(tokens)
        model.generate(
            input_ids=tokens[:, :start],
            attention_mask=torch.ones_like(tokens[:, :start]),
            **NEUTRAL,
            num_beams=1,
            use_cache=True,
            max_new_tokens=end - start,
            eos_token_id=_NO_SUCH_TOKEN,
            pad_token_id=0,
            logits_processor=transformers.LogitsProcessorList([guide]),
        ).cpu()
        return guide.scores

    def losses(self, tokens: torch.Tensor, scores: list[torch.Tensor]) -> torch.Tensor:
        """Of each decoded token, row by row."""
        start, end = self.split(tokens.shape[1])
        wanted = tokens[:, start:end].to(scores[0].device).unbind(dim=1)
        steps = [F.cross_entropy(*s, reduction="none") for s in zip(scores, wanted, strict=True)]
        return torch.stack(steps, dim=1).flatten().cpu()


class _Guide:
    def __init__(self, tokens: torch.Tensor) -> None:
        self._tokens = tokens
        self.scores: list[torch.Tensor] = []

    def __call__(self, so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.scores.append(scores)
        wanted = self._tokens[:, so_far.shape[1], None]
        return torch.zeros_like(scores).scatter_(1, wanted, 1.0)
