"""Perplexity over one long text, in windows. Each token is scored once."""

import bisect
import itertools
import math
import re
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field

from evalkit.data.sample import Sample
from evalkit.data.spans import Spans
from evalkit.errors import EvalkitError
from evalkit.files import digest
from evalkit.gate.spread import WORST_TOKENS, WorstToken, count_spread
from evalkit.tasks.causal import CausalTask, scored_places
from evalkit.tasks.divergence import CHUNK_ROWS
from evalkit.tasks.drift import Extract, extract_logits, measure_drift
from evalkit.tasks.task import Decoding, Divergence, Inputs, Prediction, Setting
from evalkit.tasks.text import unescape

_ARTICLE = re.compile(r"^ ?= ([^=\n]+) = ?$", re.MULTILINE)  # as WikiText marks them
SHORT_TOKENS = 24
# A run of this many tokens that comes again is a copy, and no turn of phrase.
_COPIED_TOKENS = 16
# A checkpoint may add or lack a few special tokens.
_SHARED_VOCABULARY = 0.99
# Nats per token. A variant that rules a token out is infinitely far away.
_MOST_KL = 100
Workload = Literal["forward", "decode"]


class TeacherForced(CausalTask):
    unit = "tokens"

    def __init__(self, setting: Setting, workload: Workload, decoding: Decoding) -> None:
        super().__init__(setting)
        self.chance, self._decoding = 1 / len(self.tokenizer), decoding
        if workload == "decode":
            self.workload, self.unit = decoding, "generated tokens"

    def prompt_length(self, width: int, first_scored: int) -> int:
        return max(super().prompt_length(width, first_scored), self._decoding.prompt_length(width))

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({"workload": vars(self.workload)} if self.workload else {})

    def note_frequencies(self, tokens: list[int]) -> None:
        # By the other tokens' frequencies alone, with one more count shared among all of them.
        seen = np.bincount(tokens)[tokens] - 1 + self.chance
        self.trivial_loss = float(-np.log(seen / len(tokens)).mean())

    def shorten(self, sample: Sample) -> Sample:
        tokens, targets = sample.input["tokens"], sample.input["targets"]
        read = sample.input["places"][-1] + 1 if "places" in sample.input else len(tokens)
        tokens = tokens[:read][-SHORT_TOKENS:]
        return replace(sample, input={"tokens": tokens, "targets": [*tokens[1:], targets[-1]]})

    def match(self, baseline: Any) -> None:
        vocab, expected = self.tokenizer.get_vocab(), baseline.tokenizer.get_vocab()
        shared = vocab.keys() & expected.keys()
        is_renumbered = any(vocab[token] != expected[token] for token in shared)
        if is_renumbered or len(shared) < _SHARED_VOCABULARY * len(expected):
            raise EvalkitError(
                f"its tokenizer ({len(vocab):,} tokens) is not the baseline's ({len(expected):,}), "
                "and perplexities over different tokens cannot be compared: use task=last_word, "
                "choice or generate"
            )

    def reduce(self, logits: torch.Tensor, batch: Inputs) -> Any:
        chunks = zip(logits.split(CHUNK_ROWS), batch["targets"].split(CHUNK_ROWS), strict=True)
        losses = torch.cat([F.cross_entropy(*chunk, reduction="none") for chunk in chunks])
        log_totals = losses + logits.gather(1, batch["targets"][:, None])[:, 0]
        return losses.cpu(), logits, log_totals.cpu()

    def from_scores(self, scores: torch.Tensor, likeliest: torch.Tensor, batch: Inputs) -> Any:
        return -scores, None, None

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        sizes = [len(sample.input["targets"]) for sample in samples]
        parts = output[0].double().split(sizes)
        return [
            Prediction([total := float(part.sum()), len(part)], finite=math.isfinite(total))
            for part in parts
        ]

    def score(self, reference: Any, value: Any) -> list[float]:
        return value

    def extract(self, output: Any) -> Extract | None:
        return None if output[1] is None else extract_logits(*output[1:])

    def diverge(self, samples: list[Sample], baseline: Extract, output: Any) -> Divergence | None:
        _, logits, totals = output
        if logits is None:
            return None
        drift = measure_drift(baseline, logits, totals)
        sizes = [len(sample.input["targets"]) for sample in samples]
        parts = zip(drift.kl.split(sizes), (drift.best == baseline.best).split(sizes), strict=True)
        sums = [
            {"agreeing": int(agrees.sum()), "tokens": len(kl)}
            | {"kl": min(max(float(kl.sum()), 0.0), _MOST_KL * len(kl))}
            for kl, agrees in parts
        ]
        places = [(sample, place) for sample in samples for place in scored_places(sample)]
        kl, steady_kl = (values.clamp_max(_MOST_KL) for values in (drift.kl, drift.steady_kl))
        worst = list[WorstToken]()
        for row in steady_kl.topk(min(WORST_TOKENS, int((steady_kl > 0).sum()))).indices.tolist():
            sample, place = places[row]
            context = sample.input["tokens"][: place + 1][-SHORT_TOKENS:]
            worst.append(
                {
                    "kl": float(steady_kl[row]),
                    "sample": sample.id,
                    "position": place,
                    "context": self.tokenizer.decode(context),
                    "baseline": self._spell(baseline.best[row], baseline.log_chances[row, 0]),
                    "variant": self._spell(drift.best[row], logits[row].max().cpu() - totals[row]),
                }
            )
        positions = np.array([place for _, place in places])
        return Divergence(sums, count_spread(kl.numpy(), steady_kl.numpy(), positions, worst))

    def _spell(self, token: torch.Tensor, log_chance: torch.Tensor) -> tuple[str, float]:
        return self.tokenizer.decode(int(token)), round(float(log_chance.exp()), 4)

    def output_bytes(self, samples: list[Sample]) -> int:
        return 4 * len(self.tokenizer) * int(self.work(samples, []))

    def work(self, samples: list[Sample], predictions: list[Prediction]) -> float:
        return sum(len(sample.input["targets"]) for sample in samples)


class Perplexity(TeacherForced):
    def __init__(
        self,
        setting: Setting,
        window: Annotated[int, Field(ge=2)],
        stride: Annotated[int, Field(ge=1)] | None,
        separator: str,
        workload: Workload = "forward",
        prompt_tokens: Annotated[int, Field(ge=1)] = 64,
        new_tokens: Annotated[int, Field(ge=2)] = 32,
    ) -> None:
        super().__init__(setting, workload, Decoding(prompt_tokens, new_tokens))
        self._window, self._separator = min(window, self.max_tokens), unescape(separator)
        if (stride or 0) > self._window:
            raise EvalkitError(f"stride={stride} would skip tokens: the window is {self._window}")
        self._span = max(1, self._window - len(self.opening))
        self._stride = min(stride or self._span, self._span)

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        rows = [sample.input["text"] for sample in samples]
        text, self._spans = self._separator.join(rows), Spans(rows, self._separator)
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens, offsets = encoded.input_ids, encoded.get("offset_mapping")
        places, names = self._find_documents(samples, text)
        first = 0 if self.opening else 1  # with nothing before it, a token has no prediction
        if len(tokens) <= first:
            raise EvalkitError("the text has no token to score: give a longer one")
        self.note_frequencies(tokens)
        edges = [first, *range(first + self._span, len(tokens), self._stride), len(tokens)]
        windows: list[Sample] = []
        origins = _first_occurrences(tokens)
        # Where each token ends in the text. Without offsets, any rule will do that no window sways.
        evenly = np.arange(1, len(tokens) + 1) * len(text) // len(tokens)
        ends = np.array([end for _, end in offsets]) if offsets else evenly
        self._last_characters: dict[str, np.ndarray] = {}
        for start, end in itertools.pairwise(edges):
            context = self.opening + tokens[max(0, end - 1 - self._span) : end - 1]
            content = {"tokens": context, "targets": tokens[start:end]}
            place = offsets[(start + end) // 2][0] if offsets and names else None
            group = None if place is None else names[max(0, bisect.bisect(places, place) - 1)]
            shown = self.tokenizer.decode(tokens[start:end][:SHORT_TOKENS])
            name = f"tokens {start}-{end}"
            copied = origins[start:end][origins[start:end] < start]
            same_as = ""
            if windows and len(copied) > (end - start) / 2:
                same_as = windows[max(0, bisect.bisect(edges, np.median(copied)) - 1)].input_key
            window = Sample(name, content, shown, group, end - start, digest(content))
            first_character = int(ends[start - 1]) if start else 0
            sample_hashes = self._spans.hashes_of(first_character, int(ends[end - 1]))
            windows.append(replace(window, same_as=same_as, spans=sample_hashes))
            self._last_characters[name] = ends[start:end] - 1
        return windows

    def leave_out(self, samples: list[Sample], sample_hashes: set[str]) -> list[Sample]:
        """Drop used text from scoring. A window that holds some still reads it as context."""
        is_used, fresh = self._spans.find(sample_hashes), []
        for sample in (sample for sample in samples if sample.sample_hash not in sample_hashes):
            kept = np.flatnonzero(~is_used[self._last_characters[sample.id]]).tolist()
            tokens, targets = sample.input["tokens"], sample.input["targets"]
            if len(kept) == len(targets):
                fresh.append(sample)
            elif kept:
                places = [len(tokens) - len(targets) + place for place in kept]
                part = {"tokens": tokens, "targets": [targets[n] for n in kept], "places": places}
                same_as = sample.input_key  # a copy of this window is still a copy
                fresh.append(replace(sample, input=part, digest=digest(part), same_as=same_as))
        return fresh

    def describe(self) -> dict[str, Any]:
        return {"window": self._window, "stride": self._stride} | super().describe()

    def _find_documents(self, rows: list[Sample], text: str) -> tuple[list[int], list[str]]:
        """Return where each document starts in the text, and its name."""
        articles = list(_ARTICLE.finditer(text))
        if len(articles) > 1 and not any(row.group for row in rows):
            return [match.start() for match in articles], [match[1] for match in articles]
        sizes = (len(row.input["text"]) + len(self._separator) for row in rows[:-1])
        names = [row.group or row.id for row in rows] if len(rows) > 1 else []
        return [0, *itertools.accumulate(sizes)], names


def _first_occurrences(tokens: list[int]) -> np.ndarray:
    """Return, for each position, the first one that ends the same run of tokens."""
    padded = np.array([0] * (_COPIED_TOKENS - 1) + tokens, dtype=np.uint64)
    hashes = np.zeros(len(tokens), dtype=np.uint64)
    for shift in range(_COPIED_TOKENS):
        hashes = hashes * np.uint64(1_000_003) + padded[shift : shift + len(tokens)]
    _, firsts, runs = np.unique(hashes, return_index=True, return_inverse=True)
    return firsts[runs]
