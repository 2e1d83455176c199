"""Tasks that a causal model answers by log-likelihood, tokenized as lm-evaluation-harness does."""

import heapq
import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from evalkit.data.sample import BadRowError, Sample
from evalkit.files import digest
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.scoring.fitness import commonest_answers
from evalkit.tasks.causal import CausalTask
from evalkit.tasks.task import Inputs, Prediction, Setting
from evalkit.tasks.text import arrange_each, pad_right, read_prompt

# A sequence's tokens, and how many at its end are the continuation.
Scored = tuple[list[int], int]
_LOCAL_ATTENTION = ("sliding_window", "attention_chunk_size", "window_size")
# Short items share a row up to this many tokens. Past it, attention costs what padding did.
_SHARED_ROW_TOKENS = 256


class Likelihood(CausalTask):
    def encode_pair(self, context: str, continuation: str) -> Scored:
        """Trailing space belongs to the continuation, whose tokens are cut from the whole's."""
        before = self.encode(context.rstrip())
        after = self.encode(context + continuation)[len(before) :]
        before = self.opening + before or [self.tokenizer.eos_token_id]
        if not 0 < len(after) < self.max_tokens:
            raise BadRowError(f"the continuation has {len(after)} tokens, which cannot be scored")
        return before + after, len(after)

    def fit(self, sample: Sample, scored: list[Scored]) -> tuple[Sample, list[Scored]]:
        """A context that is too long loses its start."""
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
        own = {"tokens": tokens, "size": size}
        return replace(sample, input=own, reference=word.strip(), length=len(tokens))

    def prepare(self, samples: list[Sample]) -> Inputs:
        tokens = pad_right([sample.input["tokens"][:-1] for sample in samples])
        ends = [row * tokens.shape[1] + int(s.length) - 1 for row, s in enumerate(samples)]
        places = [torch.arange(e - s.input["size"], e) for e, s in zip(ends, samples, strict=True)]
        return {"input_ids": tokens, "places": torch.cat(places)}

    def reduce(self, logits: torch.Tensor, batch: Inputs) -> Any:
        return logits.argmax(dim=-1).cpu()

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        predictions = []
        for sample, best in zip(
            samples, output.split([s.input["size"] for s in samples]), strict=True
        ):
            if best.tolist() == sample.input["tokens"][-len(best) :]:
                predictions.append(Prediction(sample.reference))
            else:
                word = "|".join(self.tokenizer.decode(token) for token in best).strip()
                # Other tokens can spell the same word, and are still not the right ones.
                predictions.append(Prediction(word + "|" * (word == sample.reference)))
        return predictions


@dataclass
class _Piece:
    """A part of a row: a shared trunk (branch 0), then what is left of each choice."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    branches: list[int] = field(default_factory=list)
    # (place in the piece, the token to score there, the choice)
    picks: list[tuple[int, int, int]] = field(default_factory=list)


class Choice(Likelihood):
    def __init__(
        self, setting: Setting, prompt: str, per_character: bool, share_prefix: bool = True
    ) -> None:
        super().__init__(setting)
        self._prompt, self._per_character = read_prompt(prompt, "question"), per_character
        self._shares_prefix, self._longest = share_prefix, 0
        self._reach = min(
            getattr(self.text_config, name, None) or self.max_tokens for name in _LOCAL_ATTENTION
        )

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        arranged = arrange_each(samples, self._arrange)
        self.chance = sum(1 / len(sample.input["choices"]) for sample in samples) / len(samples)
        self._longest = max(int(sample.length) for sample in arranged)
        return arranged

    def adapt(self, model: Any) -> None:
        """Sharing needs a model that follows a given mask and positions. Not all do."""
        toy = [[([5, 6, 7, 8, 9], 3), ([5, 6, 11, 12, 13, 14], 4)], [([3, 4], 1), ([3, 2, 7], 2)]]
        results = []
        for shared in (False, True):
            batch = {name: t.to(model.device) for name, t in self._pack(toy, shared).items()}
            try:
                with torch.inference_mode():
                    results.append(self.ask(TorchRuntime(model), batch))
            except (RuntimeError, TypeError, ValueError, IndexError):
                results.append(torch.tensor(torch.nan))
        rounding = max(1e-4, torch.finfo(model.dtype).eps)
        self._shares_prefix &= self._longest <= self._reach and bool(
            ((results[0] - results[1]).abs() <= rounding * results[0].abs()).all()
        )

    def prepare(self, samples: list[Sample]) -> Inputs:
        items = [sample.input["scored"] for sample in samples]
        plain: Inputs = self._pack(items, shared=False)
        return self._pack(items, True) | {"plain": plain} if self._shares_prefix else plain

    def one_text_per_row(self, batch: dict[str, Any]) -> Inputs:
        return batch.get("plain", batch)

    def reduce(self, logits: torch.Tensor, batch: Inputs) -> Any:
        return logits.log_softmax(dim=-1)[batch["picks"], batch["targets"]].cpu()

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        sizes = [len(sample.input["choices"]) for sample in samples]
        totals = torch.zeros(sum(sizes)).double().index_add_(0, batch["owners"], output.double())
        predictions = []
        for sample, scores in zip(samples, totals.split(sizes), strict=True):
            choices = sample.input["choices"]
            if self._per_character:
                scores = scores / torch.tensor([len(choice) for choice in choices])
            best = _name(int(scores.argmax()), choices)
            predictions.append(Prediction(best, finite=not scores.isnan().any()))
        return predictions

    def blind_answers(self, samples: list[Sample], *said: list[Any]) -> list[list[Any]]:
        """A model never sees a choice's place. It may favour one text, or else the shortest."""

        def pick(text: str | None, sample: Sample) -> str:
            choices, sizes = sample.input["choices"], [size for _, size in sample.input["scored"]]
            return _name(
                choices.index(text) if text in choices else sizes.index(min(sizes)), choices
            )

        texts = commonest_answers(*([str(v).partition(": ")[2] for v in own] for own in said))
        return [[pick(text, sample) for sample in samples] for text in (None, *texts)]

    def plain(self, value: Any) -> Any:
        return int(value.partition(":")[0])

    def describe(self) -> dict[str, Any]:
        return {"shares_prefix": self._shares_prefix}

    def _arrange(self, sample: Sample) -> Sample:
        context, choices = self._prompt(sample.input["question"]), sample.input["choices"]
        sample, scored = self.fit(sample, [self.encode_pair(context, f" {c}") for c in choices])
        return replace(
            sample,
            input={"choices": choices, "scored": scored},
            reference=None if sample.reference is None else _name(sample.reference, choices),
            length=len(self._pieces(scored, True)[0].tokens),
        )

    def _pieces(self, scored: list[Scored], shared: bool) -> list[_Piece]:
        columns = zip(*(tokens for tokens, _ in scored), strict=False)
        common = sum(1 for _ in itertools.takewhile(lambda c: len(set(c)) == 1, columns))
        trunk = min(common, *(len(tokens) - 1 for tokens, _ in scored)) * shared
        # What all choices have in common adds the same to each, unless lengths divide it.
        alike = len({len(tokens) - size for tokens, size in scored}) == 1
        settled = min(common, len(scored[0][0]) - 1) if alike and not self._per_character else 0
        pieces = [_Piece(scored[0][0][:trunk], list(range(trunk)), [0] * trunk)]
        for choice, (tokens, size) in enumerate(scored):
            if choice and not shared:
                pieces.append(_Piece())
            piece, shift = pieces[-1], len(pieces[-1].tokens) - trunk
            for index in range(max(len(tokens) - size, settled), len(tokens)):
                place = index - 1 if index - 1 < trunk else index - 1 + shift
                piece.picks.append((place, tokens[index], choice))
            piece.tokens += tokens[trunk:-1]
            piece.positions += range(trunk, len(tokens) - 1)
            piece.branches += [choice + 1] * (len(tokens) - 1 - trunk)
        return pieces

    def _pack(self, items: list[list[Scored]], shared: bool) -> dict[str, torch.Tensor]:
        pieces, firsts, count = [], [], 0
        for scored in items:
            pieces += (own := self._pieces(scored, shared))
            firsts += [count] * len(own)
            count += len(scored)
        sizes = [len(piece.tokens) for piece in pieces]
        rows = fill_rows(sizes, min(_SHARED_ROW_TOKENS, self._reach) * shared)

        def lay_out(parts: list[list[int]], padding: int = 0) -> torch.Tensor:
            return pad_right([[value for n in row for value in parts[n]] for row in rows], padding)

        tokens = lay_out([piece.tokens for piece in pieces])
        starts: dict[int, int] = {}
        for number, row in enumerate(rows):
            ends = itertools.accumulate((sizes[n] for n in row), initial=number * tokens.shape[1])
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
            branch = lay_out([piece.branches for piece in pieces])[:, None, None, :]
            item = lay_out([[n] * size for n, size in enumerate(sizes)], -1)[:, None, None, :]
            batch["visible"] = ((item == item.mT) & ((branch == 0) | (branch == branch.mT))).tril()
            batch["position_ids"] = lay_out([piece.positions for piece in pieces])
        return batch | {"targets": targets, "owners": owners}


def fill_rows(sizes: list[int], width: int) -> list[list[int]]:
    """Which pieces share a row, for the least padding. Only one piece alone may pass `width`."""
    best, least = [[number] for number in range(len(sizes))], len(sizes) * max(sizes)
    longest_first = sorted(range(len(sizes)), key=lambda number: -sizes[number])
    for count in reversed(range(1, len(sizes) if width else 0)):
        rows: list[tuple[int, list[int]]] = [(0, [])] * count
        for number in longest_first:  # each joins the emptiest row
            heapq.heapreplace(rows, (rows[0][0] + sizes[number], [*rows[0][1], number]))
        if any(size > width and len(row) > 1 for size, row in rows):
            break
        if (padded := count * max(rows)[0]) < least:
            best, least = [row for _, row in rows], padded
    return best


def _name(index: int, choices: list[str]) -> str:
    return f"{index}: {choices[index]}"
