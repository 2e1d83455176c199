"""A causal model's logits at chosen places: from one forward pass, or through its cache."""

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
    """What `workload=decode` times: a prompt, and then the text's own next tokens."""

    prompt_tokens: int
    new_tokens: int

    def prompt_length(self, width: int) -> int:
        return max(1, min(self.prompt_tokens, width // 2))

    def run(self, model: Any, tokens: torch.Tensor) -> torch.Tensor:
        start = self.prompt_length(tokens.shape[1])
        return decode_along(
            model, tokens, start, max(1, min(self.new_tokens, tokens.shape[1] - start))
        )


def logits_at(model: Any, places: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """`places` index the flattened batch. The output head sees those positions alone."""
    picked = []

    def pick(_head: Any, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        picked.append(True)
        return (args[0].flatten(0, 1)[places][None], *args[1:])

    with (model.get_output_embeddings() or torch.nn.Identity()).register_forward_pre_hook(pick):
        logits = model(**inputs, use_cache=False).logits
    return (logits[0] if picked else logits.flatten(0, 1)[places]).float()


def logits_through_cache(
    model: Any, places: torch.Tensor, tokens: torch.Tensor, prompt: int
) -> torch.Tensor:
    """As `logits_at`, but all tokens after the first `prompt` are fed one at a time."""
    rows, columns = places // tokens.shape[1], places % tokens.shape[1]
    steps = decode_along(model, tokens, prompt, max(1, int(columns.max()) - prompt + 2))
    logits = steps[rows, (columns - prompt + 1).clamp_min(0)]
    if (early := columns < prompt - 1).any():
        own = (rows * prompt + columns)[early]
        logits[early] = logits_at(model, own, input_ids=tokens[:, :prompt].contiguous())
    return logits


def decode_along(
    model: Any, tokens: torch.Tensor, prompt: int, steps: int, padding: int = 0
) -> torch.Tensor:
    """Runs `generate`, but feeds it the given tokens, so that both sides do the same work.

    Returns (rows, steps, vocabulary): the logits at the prompt's last token, and at those after it.
    `padding` masks that many tokens at the start of the last row.
    """
    following, mask = F.pad(tokens, (0, 1)), torch.ones_like(tokens[:, :prompt])
    mask[-1, :padding] = 0

    def choose_given(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(scores).scatter_(1, following[:, so_far.shape[1], None], 1.0)

    output = model.generate(
        input_ids=tokens[:, :prompt],
        attention_mask=mask,
        **NEUTRAL | {"return_dict_in_generate": True},
        output_logits=True,
        num_beams=1,
        use_cache=True,
        max_new_tokens=steps,
        eos_token_id=_NO_SUCH_TOKEN,
        pad_token_id=0,
        logits_processor=transformers.LogitsProcessorList([choose_given]),
    )
    return torch.stack(output.logits, dim=1).float()
