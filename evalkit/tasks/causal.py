"""Holds the base of the tasks that score a causal model's logits on given text."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError
from evalkit.runtimes.runtime import LogLikelihood, Runtime, TokenScores, logits_through_cache
from evalkit.tasks.task import Inputs, Setting
from evalkit.tasks.text import TextTask, causal_model_class, pad_right

# An answer of one token would never read the cache, so this many tokens before it are decoded too.
_LEAD_TOKENS = 8
SHORT_PROMPT = 2


class CausalTask(TextTask):
    """Scores the logits at a batch's `places`, which index its flattened `input_ids`."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        if self.config.is_encoder_decoder:
            raise EvalkitError("this task takes a causal model: for this one, use task=generate")
        self.model_class = causal_model_class(self.config)
        if setting.job and setting.job.has_server:
            # A server must also hold the last token that it scores, and one that it writes.
            self.max_tokens -= 2

    def prepare(self, samples: list[Sample]) -> Inputs:
        """Batch the samples' `tokens`. Their `targets` lie at `places`, or else at the end."""
        tokens = pad_right([sample.input["tokens"] for sample in samples])
        columns = (torch.tensor(scored_places(sample)) for sample in samples)
        places = [row * tokens.shape[1] + at for row, at in enumerate(columns)]
        targets = [torch.tensor(sample.input["targets"]) for sample in samples]
        return {"input_ids": tokens, "places": torch.cat(places), "targets": torch.cat(targets)}

    @abstractmethod
    def reduce(self, logits: torch.Tensor, batch: Inputs) -> Any:
        """Turn the logits at the batch's places into the output that `read` takes."""

    def from_scores(self, scores: torch.Tensor, likeliest: torch.Tensor, batch: Inputs) -> Any:
        """Stand in for `reduce` where a runtime answers `TokenScores` and has no logits."""
        return scores, likeliest

    def ask(self, runtime: Runtime, batch: Inputs) -> Any:
        if not runtime.has_logits:
            batch = self.one_text_per_row(batch)
            places = batch["places"][batch.get("picks", slice(None))]
            request = TokenScores(batch["input_ids"], places, batch["targets"])
            return self.from_scores(*runtime.score_tokens(request), batch)
        return self.reduce(runtime.log_likelihood(self.request(batch)), batch)

    def ask_through_cache(self, runtime: Runtime, batch: Inputs, short: bool) -> Any:
        """Return the same output as `ask`, but by the calls that generating text makes."""
        plain = self.one_text_per_row(batch)
        tokens, places = plain["input_ids"], plain["places"]
        prompt = self.prompt_length(tokens.shape[1], int((places % tokens.shape[1]).min()))
        prompt = min(prompt, SHORT_PROMPT) if short else prompt
        return self.reduce(logits_through_cache(runtime, places, tokens, prompt), plain)

    def request(self, batch: Inputs) -> LogLikelihood:
        sharing = batch.get("visible"), batch.get("position_ids")
        return LogLikelihood(batch["input_ids"], batch["places"], *sharing)

    def one_text_per_row(self, batch: dict[str, Any]) -> Inputs:
        return batch

    def prompt_length(self, width: int, first_scored: int) -> int:
        """Return how many tokens fill the cache in one call."""
        return max(1, first_scored + 1 - _LEAD_TOKENS)


def scored_places(sample: Sample) -> Sequence[int]:
    end = len(sample.input["tokens"])
    return sample.input.get("places", range(end - len(sample.input["targets"]), end))
