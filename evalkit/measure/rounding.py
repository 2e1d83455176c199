"""Measures the KL that half precision alone gives a baseline, as a scale for a variant's."""

import contextlib

import torch

from evalkit.measure.side import Side
from evalkit.runtimes.runtime import LogLikelihood, Runtime, logits_through_cache
from evalkit.store.entries import Rounding
from evalkit.tasks.divergence import compare_logits
from evalkit.tasks.task import Inputs

_CONTEXT_TOKENS, _SCORED_TOKENS = 64, 64


def measure_rounding(baseline: Side) -> Rounding | None:
    """Compare a float32 model with itself in bfloat16, and any other with its own decoding.

    Decoding sums in another order than one pass, and so rounds anew.
    """
    runtime, setting = baseline.runner.runtime, baseline.task.setting
    if baseline.variant.steps or not (runtime.module or runtime.always_decodes):
        return None
    is_float32 = runtime.module is not None and setting.dtype is torch.float32
    longest = max(baseline.source.samples, key=lambda sample: len(sample.input["targets"]))
    tokens = torch.tensor([longest.input["tokens"][-_CONTEXT_TOKENS - _SCORED_TOKENS :]])

    def compare(runtime: Runtime, batch: Inputs) -> float:
        tokens = batch["input_ids"]
        places = torch.arange(tokens.shape[1], device=tokens.device)[-_SCORED_TOKENS:]
        plain = runtime.log_likelihood(request := LogLikelihood(tokens, places))
        if is_float32:
            with torch.autocast(setting.device.type, torch.bfloat16):
                other = runtime.log_likelihood(request)
        else:
            other = logits_through_cache(runtime, places, tokens, int(places[0]) + 1)
        return max(0.0, compare_logits(plain, other)["kl"] / len(places))

    with contextlib.suppress(RuntimeError):  # some layers and older cards take no bfloat16
        kl = baseline.runner.probe(compare, {"input_ids": tokens})
        return {"by": "bfloat16" if is_float32 else "its own rounding", "kl": kl}
    return None
