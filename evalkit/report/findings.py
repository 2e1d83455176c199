"""What stands beside a verdict: changed outputs, runaways, coverage, size and throughput."""

import re
from typing import Any

import numpy as np

from evalkit.data.columns import describe_unused
from evalkit.gate.decision import Decision
from evalkit.gate.speed import timing_warnings
from evalkit.gate.verdict import Verdict
from evalkit.job import SIDES, Job
from evalkit.report.breakdown import break_down
from evalkit.store.journal import Entry, Measurements

_WORST_SAMPLES = 5
_SHOWN_CHARACTERS = 400
_SMALLER = 0.8


def gather_details(job: Job, measured: Measurements) -> dict[str, Any]:
    samples, setup, pairs, metric = (
        measured.samples,
        measured.setup,
        measured.pairs,
        measured.metric,
    )
    differs = np.array([s["baseline"]["value"] != s["variant"]["value"] for s in samples])
    losses = np.nan_to_num(metric.own_losses(*map(measured.counts, SIDES))) * differs
    worst = [i for i in np.argsort(-losses, kind="stable")[:_WORST_SAMPLES] if losses[i] > 0]
    breakdown = break_down(measured)
    return {
        "changed": float(differs.mean()),
        "better": None if metric.whole_set else int((losses < 0).sum()),
        "worse": None if metric.whole_set else int((losses > 0).sum()),
        "divergence": _divergence(measured),
        "worst_samples": [
            {"id": samples[i]["id"], "loss": losses[i].item()}
            | {"reference": _clip(samples[i]["reference"])}
            | {side: _clip(samples[i][side]["value"]) for side in SIDES}
            for i in worst
        ],
        "worst_group": next(({"group": g["name"]} | g for g in breakdown["groups"]), None),
        "tokens": _total(measured, "tokens") if setup["decodes"] else None,
        "runaways": _total(measured, "runaway") if setup["decodes"] else None,
        "weight_bytes": dict(zip(SIDES, setup["weight_bytes"], strict=True)),
        "peak_bytes": measured.peak_bytes and dict(zip(SIDES, measured.peak_bytes, strict=True)),
        "resident": setup.get("resident", "both"),
        "latency": {side: _latency(pairs, side) for side in SIDES} if pairs else None,
        "timed_batches": len(pairs),
        "throughput": _throughput(measured) if pairs else None,
        "first_call_seconds": setup["first_call_seconds"]
        and dict(zip(SIDES, setup["first_call_seconds"], strict=True)),
        "warm_up_seconds": sum(pair.get("warm_up_seconds", 0.0) for pair in pairs),
        "coverage": _coverage(job, measured),
        "task": setup["task"],
        "columns": job.data.columns_found,
        "breakdown": breakdown,
    }


def gather_notes(job: Job, measured: Measurements, decision: Decision) -> list[str]:
    """What a reader of the verdict must not miss."""
    samples = measured.samples
    notes = [f"an earlier attempt failed: {why}" for why in dict.fromkeys(measured.failures)]
    notes += describe_unused(job.data)
    new = [s["id"] for s in samples if s["variant"]["runaway"] and not s["baseline"]["runaway"]]
    if new:
        count = f"{len(new)} sample{'s' * (len(new) > 1)}"
        notes.append(f"it runs away on {count} where the baseline does not ({', '.join(new[:5])})")
    elif measured.setup["decodes"] and decision.accuracy.verdict is Verdict.APPROVED:
        rate = 1 - (1 - job.criteria.confidence) ** (1 / len(samples))
        shown = f"they are shown to be rarer than 1 in {int(1 / rate):,}"
        notes.append(f"no new runaways: {shown if rate < 0.5 else 'too few samples to say more'}")
    for swap in _coverage(job, measured):
        if idle := swap["never_ran"]:
            notes.append(f"{swap['swap']}: {len(idle)} of its matches never ran ({idle[0]})")
    pairs = np.array([[p[f"{side}_seconds"] for side in SIDES] for p in measured.pairs])
    queued = np.array([pair["queued_seconds"] for pair in measured.pairs])
    if len(pairs):
        notes += timing_warnings(pairs, queued / pairs.sum(axis=1))
    if blocks := {pair["block"] for pair in measured.pairs if "block" in pair}:
        notes.append(
            f"timed one model at a time, in {len(blocks)} pairs of blocks: weaker than taking "
            "each batch in turns, as the machine may change between blocks"
        )
    if (own := measured.setup.get("variant_dtype")) and own != measured.setup["dtype"]:
        notes.append(f"the checkpoint runs in {own}, and the baseline in {measured.setup['dtype']}")
    return notes + _advice_if_slow(job, measured, decision)


def _advice_if_slow(job: Job, measured: Measurements, decision: Decision) -> list[str]:
    high, criteria = decision.speed.high, job.criteria
    if (
        high is None
        or high >= criteria.min_speedup
        or decision.accuracy.verdict is Verdict.REJECTED
    ):
        return []
    advice = []
    kinds = [f"{step.swap} {step.options.get('config')}" for step in job.variant.steps]
    weight_only = any(re.search(r":int8_weights|:int4|WeightOnly|:checkpoint", k) for k in kinds)
    if weight_only and measured.setup.get("causal") and measured.workload == "forward":
        keys = "task=perplexity " * (job.metric != "perplexity")
        advice.append(
            f"one forward pass was timed, and small weights pay in decoding: try {keys}"
            "workload=decode"
        )
    before, after = measured.setup["weight_bytes"]
    if after < _SMALLER * before and criteria.max_memory is None:
        advice.append("to judge it on memory alone, set max_memory=SHARE min_speedup=0")
    return advice


def _latency(pairs: list[Entry], side: str) -> dict[str, float | None]:
    """Seconds, of one batch. The tokens' figures are a median and a mean."""
    seconds = [pair[f"{side}_seconds"] for pair in pairs]
    steps = [(p[f"{side}_seconds"], *p[f"{side}_steps"]) for p in pairs if f"{side}_steps" in p]
    later = sum(count - 1 for _, _, count in steps)
    return {
        "p50": float(np.quantile(seconds, 0.5)),
        "p95": float(np.quantile(seconds, 0.95)),
        "first_token": float(np.median([first for _, first, _ in steps])) if steps else None,
        "per_token": sum(whole - first for whole, first, _ in steps) / later if later else None,
    }


def _total(measured: Measurements, field: str) -> dict[str, int]:
    return {side: sum(sample[side][field] for sample in measured.samples) for side in SIDES}


def _divergence(measured: Measurements) -> dict[str, float] | None:
    sums = [batch["divergence"] for batch in measured.batches.values() if "divergence" in batch]
    if not sums:
        return None
    kl, agreeing, tokens = (sum(s[key] for s in sums) for key in ("kl", "agreeing", "tokens"))
    return {"kl": max(0.0, kl / tokens), "top1": 100 * agreeing / tokens, "tokens": tokens}


def _throughput(measured: Measurements) -> dict[str, Any]:
    return {"unit": f"{measured.setup['unit']}/s"} | {
        side: sum(pair[f"{side}_work"] for pair in measured.pairs)
        / sum(pair[f"{side}_seconds"] for pair in measured.pairs)
        for side in SIDES
    }


def _coverage(job: Job, measured: Measurements) -> list[dict[str, Any]]:
    swaps = zip(job.variant.steps, measured.setup["coverage"], measured.calls, strict=True)
    return [
        {
            "swap": step.name,
            "matched": len(calls),
            "calls": int(calls.sum()),
            "example": coverage["modules"][0],
            "never_ran": [
                name for name, n in zip(coverage["modules"], calls, strict=True) if not n
            ],
            "weight_share": coverage["weight_share"],
            "notes": coverage["notes"],
        }
        for step, coverage, calls in swaps
    ]


def _clip(value: Any) -> str:
    several = isinstance(value, list) and all(isinstance(item, str) for item in value)
    text = " | ".join(value) if several else str(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
