"""Teacher forcing for any task: each of a candidate's logits is swapped for the baseline's.

Decoding then follows the baseline's path, on the model's real step-by-step code, so one call gives
both a steady distance and a time for equal work.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from evalkit.errors import EvalkitError
from evalkit.measure.runner import Runner
from evalkit.tasks.divergence import compare_logits, squared_errors
from evalkit.tasks.task import Inputs

_FIELDS = ("logits", "start_logits", "end_logits")


@dataclass(frozen=True)
class Call:
    """One forward pass."""

    logits: dict[str, torch.Tensor]
    # In decoding, the rows that have not ended.
    live: torch.Tensor | None


def record(runner: Runner, batch: Inputs) -> list[Call]:
    calls: list[Call] = []
    settings = getattr(runner.runtime.module, "generation_config", None)
    ends = torch.tensor(getattr(settings, "eos_token_id", None) or [], dtype=torch.long).flatten()

    def keep(_module: Any, _args: Any, inputs: dict[str, Any], output: Any) -> None:
        tokens, live = inputs.get("decoder_input_ids", inputs.get("input_ids")), None
        if runner.task.decodes and calls and tokens is not None:
            live = ~torch.isin(tokens[:, -1], ends.to(tokens.device))
            live = live if calls[-1].live is None else live & calls[-1].live
        calls.append(Call({k: t.clone() for k, t in _logits(output).items()}, live))

    with runner.runtime.module.register_forward_hook(keep, with_kwargs=True):
        runner.call(batch)
    if not any(call.logits for call in calls):
        raise EvalkitError("this task's model gives no logits to compare: use `evalkit run`")
    return calls


def follow(runner: Runner, batch: Inputs, calls: list[Call]) -> tuple[float, Counter[str]]:
    """The call's seconds, and sums over its rows of logits."""
    own: list[dict[str, torch.Tensor]] = []

    def lead(_module: Any, _args: Any, output: Any) -> None:
        own.append(_logits(output))
        for name, logits in calls[min(len(own), len(calls)) - 1].logits.items():
            if len(own) > len(calls) or own[-1][name].shape != logits.shape:
                raise EvalkitError("its logits have another shape than the baseline's")
            if len(calls) > 1:
                output[name] = logits

    with runner.runtime.module.register_forward_hook(lead):
        seconds = runner.call(batch).seconds
    sums: Counter[str] = Counter()
    for call, logits in zip(calls, own, strict=True):
        live = slice(None) if call.live is None else call.live
        for name, old in call.logits.items():
            pair = old[live], logits[name][live]
            sums.update(compare_logits(*pair))
            sums.update(squared_errors(*pair))
    return seconds, sums


def _logits(output: Any) -> dict[str, torch.Tensor]:
    found = {name: getattr(output, name, None) for name in _FIELDS}
    return {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}
