"""Teacher forcing for any task: each of a candidate's logits is swapped for the baseline's.

Decoding then follows the baseline's path, on the model's real step-by-step code, so one call gives
both a steady distance and a time for equal work.
"""

from dataclasses import dataclass
from typing import Any

import torch

from evalkit.errors import EvalkitError
from evalkit.measure.side import Side

_FIELDS = ("logits", "start_logits", "end_logits")
_CHUNK_ROWS = 64


@dataclass(frozen=True)
class Call:
    """One forward pass."""

    logits: dict[str, torch.Tensor]
    # In decoding, the rows that have not ended.
    live: torch.Tensor | None


def record(side: Side, batch: dict[str, Any]) -> list[Call]:
    calls: list[Call] = []
    settings = getattr(side.model, "generation_config", None)
    ends = torch.tensor(getattr(settings, "eos_token_id", None) or [], dtype=torch.long).flatten()

    def keep(_module: Any, _args: Any, inputs: dict[str, Any], output: Any) -> None:
        tokens, live = inputs.get("decoder_input_ids", inputs.get("input_ids")), None
        if side.task.decodes and calls and tokens is not None:
            live = ~torch.isin(tokens[:, -1], ends.to(tokens.device))
            live = live if calls[-1].live is None else live & calls[-1].live
        calls.append(Call({k: t.clone() for k, t in _logits(output).items()}, live))

    with side.model.register_forward_hook(keep, with_kwargs=True):
        side.call(batch)
    if not any(call.logits for call in calls):
        raise EvalkitError("this task's model gives no logits to compare: use `evalkit run`")
    return calls


def follow(side: Side, batch: dict[str, Any], calls: list[Call]) -> tuple[float, dict[str, float]]:
    """The call's seconds, and sums over its rows of logits."""
    own: list[dict[str, torch.Tensor]] = []

    def lead(_module: Any, _args: Any, output: Any) -> None:
        own.append(_logits(output))
        for name, logits in calls[min(len(own), len(calls)) - 1].logits.items():
            if len(own) > len(calls) or own[-1][name].shape != logits.shape:
                raise EvalkitError("its logits have another shape than the baseline's")
            if len(calls) > 1:
                output[name] = logits

    with side.model.register_forward_hook(lead):
        seconds = side.call(batch).seconds
    sums = torch.zeros(5, dtype=torch.float64)
    for call, logits in zip(calls, own, strict=True):
        for name, old in call.logits.items():
            pair = (
                (old, logits[name])
                if call.live is None
                else (old[call.live], logits[name][call.live])
            )
            for chunk in zip(*(t.flatten(0, -2).split(_CHUNK_ROWS) for t in pair), strict=True):
                sums += _compare(*chunk)
    return seconds, dict(zip(("rows", "kl", "flips", "error", "size"), sums.tolist(), strict=True))


def _compare(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    flips = (old.argmax(dim=-1) != new.argmax(dim=-1)).sum()
    old, new = (t.float() - t.float().mean(dim=-1, keepdim=True) for t in (old, new))
    error, size = (old - new).square().sum(), old.square().sum()
    old, new = old.log_softmax(dim=-1), new.log_softmax(dim=-1)
    kl = (old.exp() * (old - new)).sum()
    return torch.tensor([len(old), *map(float, (kl, flips, error, size))], dtype=torch.float64)


def _logits(output: Any) -> dict[str, torch.Tensor]:
    found = {name: getattr(output, name, None) for name in _FIELDS}
    return {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}
