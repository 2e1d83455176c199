"""Tasks that a causal model answers by log-likelihood, tokenized as lm-evaluation-harness does."""

from dataclasses import replace
from typing import Any

import torch

from evalkit.data.sample import BadRowError, Sample
from evalkit.errors import EvalkitError
from evalkit.files import digest
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.scoring.fitness import commonest_answers
from evalkit.tasks.causal import CausalTask
from evalkit.tasks.divergence import CHUNK_ROWS
from evalkit.tasks.packing import Scored, pack, shared_length
from evalkit.tasks.task import Inputs, Prediction, Setting
from evalkit.tasks.text import arrange_each, read_prompt

_LOCAL_ATTENTION = ("sliding_window", "attention_chunk_size", "window_size")


class Likelihood(CausalTask):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.first_token = self.tokenizer.eos_token_id
        self.empty_context = self.opening or [self.first_token]

    def encode_pair(self, context: str, continuation: str) -> Scored:
        """Tokenize both as one text, and split it. Trailing space belongs to the continuation."""
        before = self.encode(context.rstrip())
        after = self.encode(context + continuation)[len(before) :]
        before = self.open(before) if before else self.empty_context
        if not 0 < len(after) < self.max_tokens:
            raise BadRowError(f"the continuation has {len(after)} tokens, which cannot be scored")
        return before + after, len(after)

    def fit(self, sample: Sample, scored: list[Scored]) -> tuple[Sample, list[Scored]]:
        """Cut the start off each context that is too long, and flag the sample if any was."""
        kept = [(tokens[-self.max_tokens - 1 :], size) for tokens, size in scored]
        return (sample if kept == scored else replace(sample, cut=True, same_as=digest(kept))), kept


class LastWord(Likelihood):
    def arrange(self, samples: list[Sample]) -> list[Sample]:
        return arrange_each(samples, self._arrange)

    def _arrange(self, sample: Sample) -> Sample:
        context, word = sample.input["text"], sample.input.get("target")
        if word is None:
            context, _, word = context.rstrip().rpartition(" ")
        scored = self.encode_pair(context.rstrip(" "), " " + word.lstrip(" "))
        sample, ((tokens, size),) = self.fit(sample, [scored])
        row = {"tokens": tokens[:-1], "targets": tokens[-size:]}
        return replace(sample, input=row, reference=word.strip(), length=len(tokens))

    def from_scores(self, scores: torch.Tensor, likeliest: torch.Tensor, batch: Inputs) -> Any:
        if self.setting.metric == "flips" or self.setting.job.data.reference == "baseline":
            raise EvalkitError("a server does not say which wrong word it picks: use accuracy")
        return batch["targets"].cpu().where(likeliest, self.first_token)

    def reduce(self, logits: torch.Tensor, batch: Inputs) -> Any:
        return logits.argmax(dim=-1).cpu()

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        predictions, sizes = [], [len(sample.input["targets"]) for sample in samples]
        for sample, best in zip(samples, output.split(sizes), strict=True):
            if best.tolist() == sample.input["targets"]:
                predictions.append(Prediction(sample.reference))
            else:
                word = "|".join(self.tokenizer.decode(token) for token in best).strip()
                # Other tokens can spell the same word, and are still not the right ones.
                predictions.append(Prediction(f"{word}|" if word == sample.reference else word))
        return predictions


class Continuations(Likelihood):
    """Scores several texts for each sample, under `scored`, which mostly begin alike."""

    def __init__(self, setting: Setting, share_prefix: bool, whole: bool) -> None:
        super().__init__(setting)
        self._shares_prefix, self._scores_whole = share_prefix, whole
        # How many tokens back attention can see.
        self._reach = min(
            getattr(self.text_config, name, None) or self.max_tokens for name in _LOCAL_ATTENTION
        )

    def adapt(self, model: Any) -> None:
        """Turn prefix sharing off unless the model follows a given mask and positions."""
        toy = [
            [([9, 5, 6, 7, 8, 9], 3), ([9, 5, 6, 11, 12, 13, 14], 4)],
            [([9, 3, 4], 1), ([9, 3, 2, 7], 2)],
        ]
        results = []
        for reach in (0, self._reach):
            batch = {name: t.to(model.device) for name, t in pack(toy, reach, True).items()}
            try:
                with torch.inference_mode():
                    results.append(self.ask(TorchRuntime(model), batch)[0])
            except (RuntimeError, TypeError, ValueError, IndexError):
                results.append(torch.tensor(torch.nan))
        rounding = max(1e-4, torch.finfo(model.dtype).eps)
        plain, shared = results
        self._shares_prefix &= bool(((plain - shared).abs() <= rounding * plain.abs()).all())

    def prepare(self, samples: list[Sample]) -> Inputs:
        items = [sample.input["scored"] for sample in samples]
        plain: Inputs = pack(items, 0, self._scores_whole)
        # A given mask would take the place of a sliding window's.
        if not self._shares_prefix or max(sample.length for sample in samples) > self._reach:
            return plain
        return pack(items, self._reach, self._scores_whole) | {"plain": plain}

    def one_text_per_row(self, batch: dict[str, Any]) -> Inputs:
        return batch.get("plain", batch)

    def reduce(self, logits: torch.Tensor, batch: Inputs) -> Any:
        """Return each scored token's log-probability, and whether it is the likeliest."""
        picks, targets = batch["picks"], batch["targets"]
        totals = torch.cat([rows.logsumexp(dim=-1) for rows in logits.split(CHUNK_ROWS)])
        picked = logits[picks, targets]
        return (picked - totals[picks]).cpu(), (picked >= logits.amax(dim=-1)[picks]).cpu()

    def sums(
        self, samples: list[Sample], batch: Inputs, output: Any
    ) -> list[tuple[torch.Tensor, list[bool]]]:
        """Return each sample's texts' log-likelihoods, and whether greedy decoding gives each."""
        sizes = [len(sample.input["scored"]) for sample in samples]
        totals, misses = (
            torch.zeros(sum(sizes)).double().index_add_(0, batch["owners"], values.double())
            for values in (output[0], ~output[1])
        )
        greedy = [(counts == 0).tolist() for counts in misses.split(sizes)]
        return list(zip(totals.split(sizes), greedy, strict=True))

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"shares_prefix": self._shares_prefix}


class Choice(Continuations):
    def __init__(
        self, setting: Setting, prompt: str, per_character: bool, share_prefix: bool = True
    ) -> None:
        # What all choices have in common adds the same to each, unless lengths divide it.
        super().__init__(setting, share_prefix, whole=per_character)
        self._prompt, self._per_character = read_prompt(prompt, "question"), per_character

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        self.chance = sum(1 / len(sample.input["choices"]) for sample in samples) / len(samples)
        return arrange_each(samples, self._arrange)

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        predictions = []
        for sample, (scores, _) in zip(samples, self.sums(samples, batch, output), strict=True):
            choices = sample.input["choices"]
            if self._per_character:
                scores = scores / torch.tensor([len(choice) for choice in choices])
            best = name_choice(int(scores.argmax()), choices)
            predictions.append(Prediction(best, finite=not scores.isnan().any()))
        return predictions

    def trivial_answers(self, samples: list[Sample], *said: list[Any]) -> list[list[Any]]:
        """Always pick one text, or else the shortest. A model never sees a choice's position."""

        def pick(text: str | None, sample: Sample) -> str:
            choices, sizes = sample.input["choices"], [size for _, size in sample.input["scored"]]
            index = choices.index(text) if text in choices else sizes.index(min(sizes))
            return name_choice(index, choices)

        texts = commonest_answers(*([str(v).partition(": ")[2] for v in side] for side in said))
        return [[pick(text, sample) for sample in samples] for text in (None, *texts)]

    def plain(self, value: Any) -> Any:
        return int(value.partition(":")[0])

    def _arrange(self, sample: Sample) -> Sample:
        context, choices = self._prompt(sample.input["question"]), sample.input["choices"]
        sample, scored = self.fit(sample, [self.encode_pair(context, f" {c}") for c in choices])
        return replace(
            sample,
            input={"choices": choices, "scored": scored},
            reference=None if sample.reference is None else name_choice(sample.reference, choices),
            length=shared_length(scored),
        )


def name_choice(index: int, choices: list[str]) -> str:
    return f"{index}: {choices[index]}"
