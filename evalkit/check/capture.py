"""Inputs as a real model passes them, strides and outliers included."""

from typing import Any

import torch

from evalkit.check.cases import Case
from evalkit.errors import EvalkitError
from evalkit.guards.calls import Call
from evalkit.measure.batches import Batch
from evalkit.measure.session import Session
from evalkit.runtimes.runtime import ForcedDecoding
from evalkit.swaps.ops import OPS, Arguments
from evalkit.tasks.causal import CausalTask
from evalkit.trials.capture import CapturedCalls
from evalkit.trials.layers import PlainLayers, size_class

_SAMPLES, _MOST_CASES = 3, 8
_SCORE_ROWS = 256


def capture_op(session: Session, op: str) -> list[Case]:
    """Run the model on a few samples, and return its real calls of this op as cases."""
    kind, captured = "attention" if op == "softmax" else op, CapturedCalls()

    def record(*arguments: Any) -> torch.Tensor:
        x, *rest = inputs = _attention_scores(*arguments) if op == "softmax" else arguments
        weights = [a.shape for a in rest if isinstance(a, torch.Tensor) and a.ndim <= 2]
        width = 0 if op == "softmax" else x.shape[-1]
        key = width, x.shape[-2] == 1, x.is_contiguous(), *weights, *map(type, rest)
        captured.add(key, "", call := Call.of(inputs), _peak(call))
        return OPS[kind].reference(*arguments)

    plain = PlainLayers(session.model())
    try:
        OPS[kind].install(plain.copy, record, [], [])  # type: ignore[misc]
    except EvalkitError as error:
        name = session.job.model.name
        raise EvalkitError(f"--model {name} gives no inputs for {op}: {error}") from None
    _run(session, plain)
    return [case for _, case in _as_cases(captured, f"its {op} layers")[:_MOST_CASES]]


def capture_layers(
    session: Session, plain: PlainLayers, names: list[str]
) -> list[tuple[str, Case]]:
    """Return some real calls of these layers, each with its layer's name."""
    captured, families = CapturedCalls(), {name: plain.family(name) for name in names}
    firsts = {family: name for name, family in reversed(families.items())}.values()

    def see(name: str, call: Call) -> None:
        kinds = [type(value) for value in call.arguments]  # with a mask or a cache, or without
        kind = families[name], name in firsts, size_class(call), *kinds
        captured.add(kind, name, call, _peak(call))

    with plain.watching(names, see):
        _run(session, plain)
    return _as_cases(captured, names[0])


def _run(session: Session, plain: PlainLayers) -> None:
    """Run a few samples through the model, singly and then decoding or as a padded batch."""
    session.build(side := session.baseline(checked=False))
    runner, samples = side.runner.on_model(plain.copy), session.source.samples[:_SAMPLES]
    for sample in samples:
        runner.call(batch := side.prepared(Batch(-1, [sample])))
    if isinstance(side.task, CausalTask):  # its scoring has no mask and no cache, as decoding has
        tokens = batch["input_ids"][:1, :16].repeat(2, 1).to(side.task.setting.device)
        prompt = max(1, tokens.shape[1] - 2)
        request = ForcedDecoding(tokens, prompt, 2, prompt // 2)
        runner.probe(lambda runtime, _: runtime.decode(request), {})
    elif len(samples) > 1 and side.task.longest_batched >= max(s.length for s in samples):
        runner.call(side.prepared(Batch(-1, samples)))  # with padding


def _attention_scores(q: torch.Tensor, k: torch.Tensor, *others: Any) -> Arguments:
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    return (q[:, :, :_SCORE_ROWS] @ k.mT * others[-1],)


def _peak(call: Call) -> float:
    """Rank a call by its largest value, since a kernel is likeliest to fail on outliers."""
    return float(call.tensors[0].abs().max()) if call.tensors else 0.0


def _as_cases(captured: CapturedCalls, what: str) -> list[tuple[str, Case]]:
    if not captured.kept:
        raise EvalkitError(f"the model never called {what}: check the name, or --task")
    cases = []
    for name, call, peak in sorted(captured.kept.values(), key=lambda kept: -kept.rank):
        shape = "x".join(map(str, call.tensors[0].shape)) if call.tensors else ""
        label = f"{name[-20:]} {shape}" if name else f"model {shape}, peak {peak:.3g}"
        cases.append((name, Case(label, "model", *call.copy().nested())))
    return cases
