"""Teacher forcing for any task: each of a candidate's logits is swapped for the baseline's.

Decoding then follows the baseline's path, on the model's real step-by-step code, so one call gives
both a steady distance and a time for equal work.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from evalkit.errors import EvalkitError
from evalkit.measure.runner import Runner
from evalkit.tasks.divergence import bounded_divergence, compare_logits, squared_errors
from evalkit.tasks.task import Inputs


@dataclass(frozen=True)
class ForwardPass:
    """Holds the logits of one forward pass."""

    logits: dict[str, torch.Tensor]
    # In decoding, the rows that have not ended.
    live: torch.Tensor | None
    # Only every so-manyth position is kept.
    step: int = 1


def record(runner: Runner, batch: Inputs) -> list[ForwardPass]:
    """Run the batch, and return the logits of each forward pass."""
    calls: list[ForwardPass] = []
    settings = getattr(runner.runtime.module, "generation_config", None)
    ends = torch.tensor(getattr(settings, "eos_token_id", None) or [], dtype=torch.long).flatten()
    ends = torch.cat([ends, ends.new_tensor(runner.task.end_tokens)])

    def keep(_module: Any, _args: Any, inputs: dict[str, Any], output: Any) -> None:
        tokens, live = inputs.get("decoder_input_ids", inputs.get("input_ids")), None
        if runner.task.decodes and calls and tokens is not None:
            live = ~torch.isin(tokens[:, -1], ends.to(tokens.device))
            live = live if calls[-1].live is None else live & calls[-1].live
        logits = runner.task.logits_of(inputs, output)
        calls.append(ForwardPass({name: tensor.clone() for name, tensor in logits.items()}, live))

    with runner.runtime.module.register_forward_hook(keep, with_kwargs=True):
        runner.call(batch)
    if not any(call.logits for call in calls):
        raise EvalkitError("this task's model gives no logits to compare: use `evalkit run`")
    return calls


def thin(calls: list[ForwardPass], positions: int) -> list[ForwardPass]:
    """Subsample a lone pass to `positions` at most. Decoding keeps all, as forcing needs them."""
    if len(calls) > 1 or (logits := calls[0].logits.get("logits")) is None or logits.ndim != 3:
        return calls
    step = math.ceil(logits.shape[1] / positions)
    return [ForwardPass({"logits": logits[:, ::step].clone()}, None, step)]


def follow(runner: Runner, batch: Inputs, calls: list[ForwardPass]) -> tuple[float, Counter[str]]:
    """Run the batch teacher-forced by `calls`, and return its seconds and divergence sums."""
    with following(runner, calls, sums := Counter[str]()):
        seconds = runner.call(batch).seconds
    return seconds, sums


@contextlib.contextmanager
def following(runner: Runner, calls: list[ForwardPass], sums: Counter[str]) -> Iterator[None]:
    """Teacher-force the model with `calls`, if any, and add the divergences to `sums`."""
    produced: list[dict[str, torch.Tensor]] = []

    def lead(_module: Any, _args: Any, inputs: dict[str, Any], output: Any) -> None:
        call = calls[min(len(produced), len(calls) - 1)]
        named = runner.task.logits_of(inputs, output).items()
        produced.append({name: t[:, :: call.step] if call.step > 1 else t for name, t in named})
        for name, logits in call.logits.items():
            if len(produced) > len(calls) or produced[-1][name].shape != logits.shape:
                raise EvalkitError("its logits have another shape than the baseline's")
            if len(calls) > 1:
                output[name] = logits

    add_hook = runner.runtime.module.register_forward_hook
    with add_hook(lead, with_kwargs=True) if calls else contextlib.nullcontext():
        yield
    for call, logits in zip(calls, produced, strict=True):
        live = slice(None) if call.live is None else call.live
        for name, old in call.logits.items():
            pair = old[live], logits[name][live]
            sums.update(compare_logits(*pair))
            sums.update(squared_errors(*pair))
            sums.update(bounded_divergence(*pair))
