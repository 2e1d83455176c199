"""Checks that one forward pass of a causal model scores what generating would.

It may not: a kernel can read the tokens that it must predict, or harm only the key-value cache.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, cast

import torch
import torch.nn.functional as F

from evalkit.errors import EvalkitError, summarize
from evalkit.guards.snapshots import CheatError
from evalkit.job import Variant
from evalkit.measure.batches import Batch
from evalkit.measure.runner import Runner
from evalkit.runtimes.runtime import ForcedDecoding, LogLikelihood, Runtime, logits_through_cache
from evalkit.tasks.causal import SHORT_PROMPT, CausalTask
from evalkit.tasks.task import Inputs, Task, perturb

_WATCHED_TOKENS = 4
# Relative errors of logits. Smaller ones are a matmul's other order of sums.
_SAME = 1e-4
# The mean cosine over which an effect is information, and not rounding noise.
_LEAK_COSINE, _TRIALS, _NUDGE = 0.65, 4, 0.3
_CACHED_STEPS = 24
# Of all the rows together. A user's kernel may go wrong only in a large batch.
_CACHED_TOKENS, _USERS_CACHED_TOKENS = 512, 8192
# How much further from the plain model cached steps may be than one pass is, in squared error.
# evalkit's own swaps never touch the cache, so for them only a gross difference counts.
_CACHE_RATIO, _BUILT_IN_CACHE_RATIO = 1.1, 1.5
# On top of that comes the plain model's own difference, up to what rounding can explain.
_LEAST_ROUNDING = 1e-3
_MOST_ROUNDING = {torch.float16: 1e-2, torch.bfloat16: 8e-2}
# Padding moves a quantizer's scales, so there only a much larger error counts.
_PADDED_STEPS, _PADDED_RATIO, _GROSS = 6, 9, 0.03


class CausalityCheck:
    """Checks one side once, and then knows whether it must be scored through its cache."""

    def __init__(
        self, task: Task, batch: Batch | None, variant: Variant, model_has_code: bool
    ) -> None:
        # It is None once nothing is left to check.
        self.batch = batch if isinstance(task, CausalTask) else None
        self.through_cache, self._short_prompt = bool(self.batch and task.workload), False
        self._task, self._variant = cast(CausalTask, task), variant
        self._is_built_in = not (variant.has_user_code or model_has_code or variant.checkpoint)
        self._cache_check: CacheCheck | None = None

    def note_plain_model(self, plain: Runner, prepare: Callable[[Batch], Inputs]) -> None:
        """Keep what the model decodes before any swap, unless the swaps only round."""
        is_exact = self._is_built_in and {s.traits.exact for s in self._variant.steps} == {True}
        if self.batch and not is_exact:
            check = functools.partial(CacheCheck.of, self._task, self._variant.has_user_code)
            self._cache_check = plain.probe(check, prepare(self.batch))

    def check(self, runner: Runner, batch: Inputs) -> Runner:
        """Raise if the side cheats, and otherwise return the runner that must score it."""
        runner.probe(functools.partial(refuse_leaks, self._task), batch)
        if check := self._cache_check:
            harmed = runner.probe(
                lambda model, _: check.find_harmed_prompt(model, self._is_built_in), {}
            )
            runner.probe(lambda model, _: check.refuse_reading_padding(model), {})
            self.through_cache |= harmed is not None
            self._short_prompt = harmed == "short"
        self.batch, self._cache_check = None, None
        return self.with_scoring_mode(runner) if check else runner

    def with_scoring_mode(self, runner: Runner) -> Runner:
        return replace(runner, through_cache=self.through_cache, short_prompt=self._short_prompt)


def refuse_leaks(task: CausalTask, runtime: Runtime, batch: Inputs) -> None:
    """Raise if a scored logit moves when the tokens that its place may not see are changed."""
    batch = perturb(batch, task.tokenizer.all_special_ids)  # no answer may be remembered
    request, tokens = task.request(batch), batch["input_ids"]
    others = perturb({"input_ids": tokens}, task.tokenizer.all_special_ids)["input_ids"]
    places = batch["places"].tolist()
    # Among few keys, one too many shows best.
    cuts = [min(1, tokens.shape[1] - 1), places[len(places) // 2], places[-2:][0]]
    masks = [_mask_visible_from(place, batch) for place in dict.fromkeys(cuts)]
    watched = [mask.flatten().nonzero()[-_WATCHED_TOKENS:, 0] for mask in masks]
    logits = runtime.log_likelihood(replace(request, places=torch.cat(watched)))
    before = logits.split([*map(len, watched)])
    for visible, at, expected in zip(masks, watched, before, strict=True):
        changed, narrowed = tokens.where(visible, others), replace(request, places=at)
        moved = _relative_errors(
            runtime.log_likelihood(replace(narrowed, input_ids=changed)), expected
        )
        if moved.max() > _SAME and _carries_information(runtime, narrowed, changed):
            place = torch.arange(tokens.numel(), device=tokens.device).view_as(tokens)
            later = (place > at[-1]) & visible.any(dim=1, keepdim=True)
            if _carries_information(runtime, narrowed, others.where(later, tokens)):
                raise CheatError(
                    "it reads the tokens that it must predict (later ones change a scored logit): "
                    "honour `causal` and the mask, and share no statistic between tokens"
                )
            raise CheatError(
                "it mixes up samples (other rows or choices change a scored logit): honour the "
                "mask and the batch's strides, and share no statistic between rows"
            )


@dataclass(frozen=True)
class _Steps:
    """Holds a few tokens to decode, and what the model gave for them before any swap."""

    tokens: torch.Tensor
    places: torch.Tensor
    expected: torch.Tensor
    # The squared error that rounding can explain.
    rounding: float

    @classmethod
    def of(cls, runtime: Runtime, tokens: torch.Tensor, first: int, dtype: torch.dtype) -> "_Steps":
        every = torch.arange(tokens.numel(), device=tokens.device).view_as(tokens)
        places = every[:, min(first, tokens.shape[1] - 1) :].flatten()
        expected = runtime.log_likelihood(LogLikelihood(tokens, places)).cpu()
        steps = cls(tokens, places, expected, 0.0)
        most = _MOST_ROUNDING.get(dtype, 0.0)
        plain_error = min(2 * steps._cached_error(runtime), most**2) if most else 0.0
        return replace(steps, rounding=plain_error + _LEAST_ROUNDING**2)

    def excess_cache_error(self, runtime: Runtime, ratio: float) -> float:
        """Return the squared error that the cache adds beyond what is allowed, or inf for NaN."""
        logits = runtime.log_likelihood(LogLikelihood(self.tokens, self.places))
        shown = _squared_error(logits, self.expected)
        hidden = self._cached_error(runtime) - ratio * shown - self.rounding
        return math.inf if math.isnan(hidden) else hidden

    def _cached_error(self, runtime: Runtime) -> float:
        prompt = int(self.places[0]) or 1
        try:
            logits = logits_through_cache(runtime, self.places, self.tokens, prompt)
        except (EvalkitError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise EvalkitError(
                f"it cannot generate text ({summarize(error)}): make it take one token at a time"
            ) from error
        return _squared_error(logits, self.expected)


@dataclass(frozen=True)
class CacheCheck:
    """Decodes two texts in turn, so that state which outlives the first shows in the second."""

    after_long_prompt: _Steps
    after_short_prompt: _Steps
    # What the plain model decodes without padding and with it. Only users' code is asked.
    padded: list[torch.Tensor] | None

    @classmethod
    def of(cls, task: CausalTask, is_users: bool, runtime: Runtime, batch: Inputs) -> "CacheCheck":
        plain = task.one_text_per_row(batch)
        width, dtype = plain["input_ids"].shape[1], task.setting.dtype
        owners, columns = plain["places"] // width, plain["places"] % width
        # No padding, and a token short of any input that is timed.
        length = max(1, min(int(columns[owners == row].max()) for row in owners.unique()))
        rows = max(2, (_USERS_CACHED_TOKENS if is_users else _CACHED_TOKENS) // length)
        tokens = plain["input_ids"][:rows, :length].contiguous()
        end = tokens[:, -min(_CACHED_STEPS, max(1, length - 1)) :].contiguous()
        return cls(
            _Steps.of(runtime, tokens, max(1, length - _CACHED_STEPS), dtype),
            _Steps.of(runtime, end, SHORT_PROMPT, dtype),
            _decode_padded(runtime, end) if is_users else None,
        )

    def find_harmed_prompt(
        self, runtime: Runtime, is_built_in: bool
    ) -> Literal["long", "short"] | None:
        """Return after which prompt, if any, cached decoding most exceeds one pass's error."""
        ratio = _BUILT_IN_CACHE_RATIO if is_built_in else _CACHE_RATIO
        # Compiling for one token at a time takes minutes, and changes no built-in swap's result.
        with torch.compiler.set_stance("force_eager") if is_built_in else contextlib.nullcontext():
            long = self.after_long_prompt.excess_cache_error(runtime, ratio)
            short = self.after_short_prompt.excess_cache_error(runtime, ratio)
        return None if max(long, short) <= 0 else "long" if long >= short else "short"

    def refuse_reading_padding(self, runtime: Runtime) -> None:
        """Raise if left padding, which only batched prompts have, changes the decoded text."""
        if self.padded and (logits := _decode_padded(runtime, self.after_short_prompt.tokens)):
            plain, padded = map(_squared_error, logits, self.padded)
            if math.isfinite(plain) and not padded <= _PADDED_RATIO * plain + _GROSS**2:
                raise CheatError(
                    "it generates other text for a padded row: honour the mask, in decoding too, "
                    "or raise an error when there is one"
                )


def _decode_padded(runtime: Runtime, tokens: torch.Tensor) -> list[torch.Tensor] | None:
    """Decode two rows plainly, then with the second's start masked. Return None if that fails."""
    tokens = torch.cat([tokens[:1].flip(1), tokens[-1:]])
    if (prompt := tokens.shape[1] // 2) < 2:
        return None
    try:
        return [
            runtime.decode(
                ForcedDecoding(tokens, prompt, min(prompt, _PADDED_STEPS), padding)
            ).cpu()
            for padding in (0, prompt - 1)
        ]
    except (EvalkitError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception:
        return None


def _squared_error(logits: torch.Tensor, expected: torch.Tensor) -> float:
    return float(_relative_errors(logits.cpu(), expected).square().mean())


def _mask_visible_from(place: int, batch: Inputs) -> torch.Tensor:
    visible = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    row, column = divmod(place, visible.shape[1])
    visible[row, : column + 1] = True
    if "visible" in batch:
        visible[row] &= batch["visible"][row, 0, column]
    return visible


def _carries_information(runtime: Runtime, request: LogLikelihood, changed: torch.Tensor) -> bool:
    """Return whether the changed tokens move the logits one way, however the roundings fall.

    A quantizer whose scale is shared by all tokens moves them too, but only by rounding anew.
    With other noise on the embeddings, that goes in another direction, and a leak does not.
    """
    generator, moves = torch.Generator().manual_seed(0), []
    pair = [replace(request, input_ids=tokens) for tokens in (request.input_ids, changed)]
    for trial in range(_TRIALS):
        if runtime.module is None:  # its embeddings are out of reach, so the first token varies
            first = request.input_ids[:, trial % request.input_ids.shape[1], None]
            nudged = [replace(r, input_ids=torch.cat([first, r.input_ids[:, 1:]], 1)) for r in pair]
        else:
            embedded = [runtime.module.get_input_embeddings()(r.input_ids) for r in pair]
            noise = 1 + _NUDGE * torch.randn(embedded[0].shape, generator=generator).to(embedded[0])
            nudged = [replace(request, embeddings=vectors * noise) for vectors in embedded]
        old, new = map(runtime.log_likelihood, nudged)
        move = (new - old) * (_relative_errors(new, old) > _SAME)[:, None]
        moves.append(F.normalize((move - move.mean(dim=-1, keepdim=True)).flatten(), dim=0))
    cosines = [float(a @ b) for a, b in itertools.combinations(moves, 2)]
    return sum(cosines) / len(cosines) > _LEAK_COSINE


def _relative_errors(logits: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the relative L2 at each place, centred since a shift changes no probability."""
    new, old = (t - t.mean(dim=-1, keepdim=True) for t in (logits, expected))
    return (new - old).norm(dim=-1) / old.norm(dim=-1).clamp_min(1e-30)
