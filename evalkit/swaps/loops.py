"""Ends a row of `generate` that runs away, so that a loop costs about one sample and no more.

A row that ends by itself within its cap is never touched, so real repetition survives. One that
reaches its cap keeps one copy of what it was repeating. docs/method.md gives the rules.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from evalkit.swaps.errors import MisfitError
from evalkit.swaps.swap import CallCounter, Coverage
from evalkit.swaps.whisper_padding import POSITIONS_PER_SECOND, spoken_positions

# What Whisper writes for a second of ordinary speech. A script that its tokenizer spells out in
# bytes can fill the model's whole limit.
_ENGLISH_RATE, _OTHER_RATES = 3.3, 15.0
_TOKENS_PER_SECOND = {"<|en|>": _ENGLISH_RATE} | {
    f"<|{code}|>": 4.5 for code in ("de", "es", "fr", "it", "ja", "nl", "pt", "ru", "zh")
}
# A transcript is capped at this many times its usual length, and a few tokens more.
_SPEECH_ROOM, _SPARE_TOKENS = 3, 12
# A text's usual length is at most twice its input's, and it has outrun the input at twice that.
_TEXT_ROOM = 2
# How many tokens must repeat in a row that is at its cap, and in one that is not.
_LOOP_AT_CAP, _LOOP_ANYWHERE = 16, 256
_CHECK_EVERY = 32


def stop_loops(model: nn.Module) -> Coverage:
    coverage = Coverage()
    guard = find_guard(model) or LoopGuard(require_generating(model))
    guard.stops, guard.counter = True, coverage.add("generate")
    return coverage


def can_generate_text(model: Any) -> bool:
    return hasattr(model, "_get_stopping_criteria") and model.can_generate()


def find_generating(model: nn.Module) -> Any:
    """Return the model that generates, which a user's function may have wrapped, or None."""
    return next(filter(can_generate_text, model.modules()), None)


def require_generating(model: nn.Module) -> Any:
    if (inner := find_generating(model)) is None:
        raise MisfitError("it matches nothing: this model does not generate")
    return inner


def find_guard(model: nn.Module) -> "LoopGuard | None":
    candidates = (vars(module).get("_get_stopping_criteria") for module in model.modules())
    return next((guard for guard in candidates if isinstance(guard, LoopGuard)), None)


def find_loop(tokens: list[int]) -> tuple[int, int]:
    """Return the period of the longest repetition at the end, and its tokens after one copy."""
    best, last = (0, 0), len(tokens) - 1
    for period in range(1, len(tokens) // 2 + 1):
        run = 0
        while run + period <= last and tokens[last - run] == tokens[last - run - period]:
            run += 1
        if run >= period and run > best[1]:
            best = period, run
    return best


class LoopGuard:
    """Adds a stopping criterion to each of a model's calls of `generate`.

    Until `stops` is set, it only watches how long outputs could get.
    """

    def __init__(self, model: Any) -> None:
        self.stops, self.counter = False, CallCounter()
        self._model = model
        self._inputs: tuple[torch.Tensor, torch.Tensor | None] | None = None
        self._calls: list[LoopCriterion] | None = None
        model._get_stopping_criteria = self
        if model.config.is_encoder_decoder:
            model.get_encoder().register_forward_pre_hook(self._note_inputs, with_kwargs=True)

    def __call__(self, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        self.counter.count()
        model, inputs, self._inputs = self._model, self._inputs, None
        usual = type(model)._get_stopping_criteria(model, generation_config, *args, **kwargs)
        criterion = LoopCriterion(generation_config, usual.max_length, inputs, self.stops)
        if self._calls is not None:
            self._calls.append(criterion)
        return type(usual)([*usual, criterion])

    @contextlib.contextmanager
    def recording(self) -> Iterator[list["LoopCriterion"]]:
        self._calls = []
        try:
            yield self._calls
        finally:
            self._calls = None

    def _note_inputs(self, _encoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        given = next(iter(args), kwargs.get("input_features", kwargs.get("input_ids")))
        self._inputs = None if given is None else (given, kwargs.get("attention_mask"))


@dataclass
class RowLimits:
    """Holds the limits of one row of one call, in generated tokens."""

    cap: float
    # What is left of it if it reaches its cap and repeats nothing.
    kept: float
    stopped: bool = False


@dataclass
class LoopCriterion:
    """Stops a row by writing its end into the tokens that `generate` will return."""

    settings: Any
    max_length: float
    inputs: tuple[torch.Tensor, torch.Tensor | None] | None
    stops: bool
    rows: list[RowLimits] = field(default_factory=list)

    def __call__(self, tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        if not self.rows:
            self._begin(tokens)
        self._tokens, length = tokens, tokens.shape[1] - self._start
        is_due = length > _LOOP_ANYWHERE and length % _CHECK_EVERY == 0
        if not self.stops or (length < self._first_cap and not is_due):
            return self._no_rows
        ended = self._no_rows.clone()
        for number, (row, generated) in enumerate(
            zip(self.rows, tokens[:, self._start :].tolist(), strict=True)
        ):
            is_live = generated[-1] not in self._end_ids and (is_due or length >= row.cap)
            if is_live and (keep := _tokens_to_keep(generated, row)) < length:
                tokens[number, self._start + keep :] = self._end_ids[-1]
                tokens[number, self._start + keep] = self._end_ids[0]
                ended[number] = row.stopped = True
        return ended

    def lengths(self) -> list[int]:
        generated = self._tokens[:, self._start :]
        return (~torch.isin(generated, generated.new_tensor(self._end_ids))).sum(dim=1).tolist()

    def _begin(self, tokens: torch.Tensor) -> None:
        settings, self._start = self.settings, tokens.shape[1] - 1
        ends = settings.eos_token_id
        if not isinstance(ends, list):
            ends = [] if ends is None else [ends]
        # The end tokens, and last the padding.
        self._end_ids = ends + (
            ends[:1] if settings.pad_token_id is None else [settings.pad_token_id]
        )
        self.stops &= bool(ends)
        limit = self.max_length - self._start - (settings.forced_eos_token_id is not None)
        self.rows = self._plan(tokens, limit) if self.stops else []
        self.rows = self.rows or [RowLimits(limit, limit) for _ in tokens]
        self._first_cap, self.inputs = min(row.cap for row in self.rows), None
        self._no_rows = tokens.new_zeros(len(tokens), dtype=torch.bool)

    def _plan(self, tokens: torch.Tensor, limit: float) -> list[RowLimits]:
        """Return each row's limits, or none where the input, like a prompt, implies no length."""
        if self.inputs is None or len(tokens) % len(self.inputs[0]):
            return []
        given, mask = self.inputs
        beams, rows = len(tokens) // len(given), []
        for number, prompt in enumerate(tokens.tolist()):
            if not given.is_floating_point():
                size = given.shape[1] if mask is None else int(mask[number // beams].sum())
                usual: float = _TEXT_ROOM * size + _SPARE_TOKENS
                rows.append(RowLimits(limit, usual if _TEXT_ROOM * usual <= limit else limit))
            elif hasattr(self.settings, "no_timestamps_token_id"):  # Whisper
                seconds = spoken_positions(given[number // beams]) / POSITIONS_PER_SECOND
                usual = seconds * self._speech_rate(prompt)
                rows.append(
                    RowLimits(min(limit, _SPEECH_ROOM * usual + _SPARE_TOKENS), min(limit, usual))
                )
        return rows

    def _speech_rate(self, prompt: list[int]) -> float:
        languages = getattr(self.settings, "lang_to_id", None) or {}
        named = next((name for name, token in languages.items() if token in prompt), None)
        return _ENGLISH_RATE if named is None else _TOKENS_PER_SECOND.get(named, _OTHER_RATES)


def _tokens_to_keep(generated: list[int], row: RowLimits) -> int:
    """Return how many of a row's tokens to keep."""
    at_cap, repeated = len(generated) >= row.cap, find_loop(generated)[1]
    if repeated >= (_LOOP_AT_CAP if at_cap else _LOOP_ANYWHERE):
        return len(generated) - repeated
    return min(len(generated), math.ceil(row.kept)) if at_cap else len(generated)
