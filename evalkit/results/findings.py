"""Gathers what stands beside a verdict: changed outputs, runaways, coverage, size and speed."""

import itertools
from typing import Any, Literal

import numpy as np

from evalkit.gate.shapes import describe_shapes
from evalkit.gate.speed import describe_busy, describe_drift, find_drift
from evalkit.gate.spread import summarize_spreads
from evalkit.gate.verdict import Judgement, Verdict
from evalkit.job import SIDES, Job
from evalkit.results.breakdown import break_down
from evalkit.results.details import BySide, Details, SwapCoverage
from evalkit.scoring.edits import divide_transcript
from evalkit.scoring.normalizers import split_words
from evalkit.store.entries import SampleEntry
from evalkit.store.journal import Measurements

_WORST_SAMPLES, _EXAMPLES = 5, 3
_SHOWN_CHARACTERS, _CONTEXT_CHARACTERS = 500, 100
_NOTABLY_SHORTER = 0.98
_SMALLER = 0.8
_INDEXES = {
    "new": "it embedded the documents anew: if you will keep your index, judge index=kept",
    "kept": "its queries searched the baseline's index: it did not embed the documents",
}


def gather_details(job: Job, measured: Measurements) -> Details:
    measured = measured.in_worse_index()
    samples, setup, pairs = measured.samples, measured.setup, measured.pairs
    metric = measured.metric
    differs = np.array([s["baseline"]["value"] != s["variant"]["value"] for s in samples])
    losses = np.nan_to_num(metric.isolated_losses(*map(measured.counts, SIDES))) * differs
    worst = [i for i in np.argsort(-losses, kind="stable")[:_WORST_SAMPLES] if losses[i] > 0]
    # With none worse, some that changed are shown, or else the first: a score hides a wrong setup.
    examples = [] if worst else np.argsort(~differs, kind="stable")[:_EXAMPLES].tolist()
    breakdown = break_down(measured)
    return {
        "changed": float(differs.mean()),
        "better": None if metric.whole_set else int((losses < 0).sum()),
        "worse": None if metric.whole_set else int((losses > 0).sum()),
        "divergence": _divergence(measured),
        "time_shift": _timestamp_shift(measured),
        "worst_samples": [_excerpt(samples[i]) | {"loss": losses[i].item()} for i in worst],
        "examples": [_excerpt(samples[i]) for i in examples],
        "worst_group": next(({"group": g["name"]} | g for g in breakdown["groups"]), None),
        "tokens": _sum_by_side(measured, "tokens") if setup["decodes"] else None,
        "runaways": _sum_by_side(measured, "runaway") if setup["decodes"] else None,
        "weight_bytes": dict(zip(SIDES, setup["weight_bytes"], strict=True)),
        "ships_files": bool(job.variant.checkpoint or job.variant.runtime),
        "uses_torch": job.needs_weights,
        "peak_bytes": _name_sides(measured.peak_bytes),
        "resident": setup.get("resident", "both"),
        "latency": {side: _latency(pairs, side) for side in SIDES} if pairs else None,
        "timed_batches": len(pairs),
        "throughput": _throughput(measured) if pairs else None,
        "first_call_seconds": _name_sides(setup["first_call_seconds"]),
        "warm_up_seconds": sum(pair.get("warm_up_seconds", 0.0) for pair in pairs),
        "coverage": _coverage(job, measured),
        "through_cache": dict(zip(SIDES, setup.get("through_cache", ()), strict=False)),
        "shapes": measured.shapes,
        "stop_loops": measured.stops_loops,
        "tf32": setup.get("tf32"),
        "choices": dict(zip(SIDES, setup.get("choices", ()), strict=False)),
        "task": setup["task"],
        "columns": job.draw.columns_found,
        "breakdown": breakdown,
    }


def gather_notes(
    job: Job, measured: Measurements, judgement: Judgement, public: bool = False
) -> list[str]:
    """List what a reader must not miss, the gravest first. `public` notes quote no data."""
    setup = measured.setup
    notes = [*_describe_labels(job, measured), *judgement.notes, *_scoring_notes(measured)]
    if measured.shapes and "cliff" in measured.shapes and job.shapes == "all":
        notes.insert(0, "if it will never meet that shape, shapes=tested claims only the data's")
    if not public:
        notes += [f"an earlier run failed: {why}" for why in dict.fromkeys(measured.failures)]
    new = [s["id"] for s in measured.samples if s["variant"]["runaway"] > s["baseline"]["runaway"]]
    if new:
        count = f"{len(new)} sample{'s' if len(new) > 1 else ''}"
        names = "" if public else f" ({', '.join(new[:5])})"
        notes.append(f"it runs away on {count} where the baseline does not{names}")
    for swap in _coverage(job, measured):
        if idle := swap["never_ran"]:
            notes.append(f"{swap['swap']}: {len(idle)} of its matches never ran ({idle[0]})")
    if (busy := len(measured.busy)) and job.criteria.min_speedup == 0:
        notes.append(describe_busy(busy))
    if halves := find_drift(measured.seconds()):
        notes.append(describe_drift(halves))
    if blocks := {pair["block"] for pair in measured.pairs if "block" in pair}:
        notes.append(
            f"timed one model at a time, in {len(blocks)} pairs of blocks: weaker than taking "
            "each batch in turns, as the machine may change between blocks"
        )
    if (dtype := setup.get("variant_dtype")) and dtype != setup["dtype"]:
        notes.append(f"the checkpoint runs in {dtype}, and the baseline in {setup['dtype']}")
    if setup.get("tf32") is False and measured.pairs:
        notes.append(
            "the baseline's float32 matmuls do not use TF32, which flatters any variant: "
            "unless that is what you ship, set baseline=tf32 or dtype=float16"
        )
    notes += _advice_if_slow(job, measured, judgement)
    return notes + (describe_shapes(measured.shapes) if measured.shapes else [])


def _describe_labels(job: Job, measured: Measurements) -> list[str]:
    if not (stand_in := measured.evidence().stand_in):
        return []
    note = f"{measured.model_labelled:.0%} of the audio is model-labelled, by {job.data.reference}"
    return [note if stand_in.is_checked else f"{note}, unchecked against transcripts"]


def _scoring_notes(measured: Measurements) -> list[str]:
    notes, setup = [], measured.setup
    if searched := setup.get("searched"):
        notes.append(f"{searched:,} samples are left out, as tries or a search have used them")
        if "stride" in setup["task"]:
            notes[-1] += "; a window that was used in part is scored on the rest"
    if setup["task"].get("asks_sampling"):  # only format 2 stores this
        notes.append("the task asks for sampling, but both sides decoded greedily, once")
    if index := setup["task"].get("index"):
        notes.append(_describe_search_index(measured, index))
    if cut := setup.get("cut"):
        where = f"to {limit}" if (limit := setup["task"].get("cut_at")) else "to fit the model"
        notes.append(f"{cut:,} of {setup['samples']:,} texts were cut {where}")
    for side, switched in zip(SIDES, setup.get("through_cache", ()), strict=False):
        if switched and measured.workload != "decode":
            notes.append(
                f"the {side} loses more through its key-value cache than one pass shows, so it "
                "was scored through the cache, a token at a time"
            )
    plain = (measured.weights() * measured.seconds()).sum(axis=0)
    fair = measured.fair_seconds().sum(axis=0)
    if fair[0] < _NOTABLY_SHORTER * plain[0]:
        notes.append(
            "its outputs are shorter, which is no speed: the speedup is for equal lengths, "
            f"and the clock alone gave {plain[0] / plain[1]:.2f}x"
        )
    return notes


def _describe_search_index(measured: Measurements, timed: str) -> str:
    if not any("second_counts" in sample["variant"] for sample in measured.samples):
        return _INDEXES[timed]
    is_kept = (timed == "kept") == (measured.in_worse_index() is measured)
    worst = "the baseline's index" if is_kept else "a new index"
    return f"a swap must pass with both indexes, and its worse score is with {worst}"


def _advice_if_slow(job: Job, measured: Measurements, judgement: Judgement) -> list[str]:
    high, criteria = judgement.speedup_high, job.criteria
    is_too_lossy = judgement.accuracy_verdict is Verdict.REJECTED
    if high is None or high >= criteria.min_speedup or is_too_lossy:
        return []
    advice = []
    before, after = measured.setup["weight_bytes"]
    is_smaller = before and after and after < _SMALLER * before and not job.variant.runtime
    if is_smaller and measured.setup.get("causal") and measured.workload == "forward":
        keys = "" if job.metric == "perplexity" else "task=perplexity "
        advice.append(
            f"one forward pass was timed, and small weights pay in decoding: try {keys}"
            "workload=decode"
        )
    if is_smaller and all(measured.peak_bytes or []) and criteria.max_memory is None:
        advice.append("to judge it on memory alone, set max_memory=SHARE min_speedup=0")
    return advice


def _name_sides(values: list[Any] | None) -> BySide | None:
    return dict(zip(SIDES, values, strict=True)) if values else None


def _latency(pairs: list[Any], side: str) -> dict[str, float | None]:
    """Return a batch's seconds: p50, p95, the median to its first token and the mean per token."""
    seconds = [pair[f"{side}_seconds"] for pair in pairs]
    steps = [(p[f"{side}_seconds"], *p[f"{side}_steps"]) for p in pairs if f"{side}_steps" in p]
    later = sum(count - 1 for _, _, count in steps)
    return {
        "p50": float(np.quantile(seconds, 0.5)),
        "p95": float(np.quantile(seconds, 0.95)),
        "first_token": float(np.median([first for _, first, _ in steps])) if steps else None,
        "per_token": sum(whole - first for whole, first, _ in steps) / later if later else None,
    }


def _sum_by_side(measured: Measurements, field: Literal["tokens", "runaway"]) -> dict[str, int]:
    return {side: sum(sample[side][field] for sample in measured.samples) for side in SIDES}


def _divergence(measured: Measurements) -> dict[str, Any] | None:
    """Return the KL divergence per token with its spread, and the top-1 agreement in percent."""
    sums = [batch["divergence"] for batch in measured.batches.values() if "divergence" in batch]
    if not sums:
        return None
    kl, agreeing, tokens = (sum(s[key] for s in sums) for key in ("kl", "agreeing", "tokens"))
    means = {"kl": max(0.0, kl / tokens), "top1": 100 * agreeing / tokens, "tokens": tokens}
    spreads = [batch["spread"] for batch in measured.batches.values() if "spread" in batch]
    if not spreads:
        return means
    return {**means, **summarize_spreads(spreads), "rounding": measured.setup.get("rounding")}


def _timestamp_shift(measured: Measurements) -> dict[str, Any] | None:
    shifts = [shift for sample in measured.samples for shift in sample.get("time_shifts", [])]
    matched = [shift for shift in shifts if shift is not None]
    counts = {"times": len(shifts), "matched": len(matched)}
    if not matched:
        return counts if shifts else None
    mean, p95 = float(np.mean(matched)), float(np.quantile(matched, 0.95))
    return counts | {"mean": mean, "p95": p95, "max": float(max(matched))}


def _throughput(measured: Measurements) -> dict[str, Any]:
    work = [(pair["baseline_work"], pair["variant_work"]) for pair in measured.pairs]
    weights = measured.weights()[:, 0]
    rates = (weights @ np.array(work) / (weights @ measured.seconds())).tolist()
    return {"unit": f"{measured.setup['unit']}/s", **dict(zip(SIDES, rates, strict=True))}


def _coverage(job: Job, measured: Measurements) -> list[SwapCoverage]:
    swaps = zip(job.variant.covered, measured.setup["coverage"], measured.calls, strict=True)
    return [
        {
            "swap": name,
            "matched": len(calls),
            "calls": int(calls.sum()),
            "example": swap["modules"][0],
            "never_ran": [path for path, n in zip(swap["modules"], calls, strict=True) if not n],
            "weight_share": swap["weight_share"],
            "notes": swap["notes"],
        }
        for name, swap, calls in swaps
    ]


def _excerpt(sample: SampleEntry) -> dict[str, Any]:
    """Return a sample's texts, with long ones cut to where the two sides first differ."""
    values = {"reference": sample["reference"]} | {side: sample[side]["value"] for side in SIDES}
    texts = {name: _as_text(value) for name, value in values.items()}
    if sample["reference"] is None:
        del texts["reference"]
    number, count = _find_worst_piece(sample)
    if count > 1:
        pieces = [
            " ".join(words) for words in np.array_split(split_words(texts["reference"]), count)
        ]
        texts = {name: divide_transcript(text, pieces)[number] for name, text in texts.items()}
    letters = itertools.zip_longest(texts["baseline"], texts["variant"])
    place = next((at for at, (old, new) in enumerate(letters) if old != new), 0)
    shown: dict[str, Any] = {"id": sample["id"]}
    if sample.get("input"):
        shown["input"] = sample["input"]
    if "audio" in sample:
        # No times are known within a recording, so a piece gets a piece's room on each side.
        (file, start), step = sample["audio"], sample["length"] / count
        ends = (start + step * place for place in (max(number - 1, 0), min(number + 2, count)))
        shown["clip"] = [file, *(round(end, 2) for end in ends)]
        if count > 1:
            shown["input"] = f"{file}, worst near {start + step * (number + 0.5):.0f} s"
    for name, text in texts.items():
        # The reference has other spellings, so the same share of it is the best guess.
        at = place * len(text) // max(1, len(texts["baseline"])) if name == "reference" else place
        shown[name] = _clip(text, max(0, at - _CONTEXT_CHARACTERS))
    return shown


def _find_worst_piece(sample: SampleEntry) -> tuple[int, int]:
    """Return the number of the piece that got worse by most, and how many pieces there are."""
    if "pieces" not in sample["baseline"]:
        return 0, 1
    before, after = (np.array(sample[side]["pieces"])[:, 0] for side in SIDES)
    return int(np.argmax(after - before)), len(before)


def _as_text(value: Any) -> str:
    several = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return " | ".join(value) if several else str(value)


def _clip(text: str, start: int) -> str:
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    end = start + _SHOWN_CHARACTERS
    return f"{'...' if start > 0 else ''}{text[start:end]}{'...' if end < len(text) else ''}"
