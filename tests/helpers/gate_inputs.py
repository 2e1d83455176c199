"""Made-up counts, timings and criteria for the gate."""

import functools

import numpy as np

import evalkit
from evalkit.gate.decision import Criteria, Evidence
from evalkit.gate.metrics import find_metric

CRITERIA = Criteria("1pp", 1.02, "confident", 0.95, True)
judge_guarded = functools.partial(evalkit.judge, stop_loops=True)


def counts(errors, words=20):
    return np.array([[e, words] for e in errors], dtype=float)


def evidence(samples=400, extra=0, speedup=2.0, pairs=12, **changes):
    times = np.array([[speedup * (1 + 0.01 * (i % 3 - 1)), 1.0] for i in range(pairs)])
    fields = {
        "planned": 400,
        "finite": True,
        "pairs": times.reshape(-1, 2),
        "timing_complete": True,
    }
    sides = counts([1] * samples), counts([1 + extra] * samples)
    return Evidence(find_metric("wer"), *sides, None, **fields | changes)
