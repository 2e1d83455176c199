"""A/A timing: does an unchanged model ever seem faster, on a quiet or a busy machine?"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from harness import print_machine, print_table, run_evalkit

from evalkit.gate.speed import estimate_speed
from evalkit.worker.heap import keep_freed_memory

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RUNS, PAIRS, BATCH_SIZE, PLANTED_RUNS = 20, 24, 8, 5
DISTURBANCES = Path(__file__).with_name("disturbances.py")

Bounds = tuple[float, float, float]  # low, estimate, high


@contextlib.contextmanager
def machine_load(busy: bool) -> Iterator[None]:
    process = subprocess.Popen([sys.executable, DISTURBANCES]) if busy else None
    try:
        yield
    finally:
        if process:
            process.kill()


def ours(data: str, out: Path, runs: int, *variant: str) -> list[dict[str, Any]]:
    keys = ["task=classify", f"model={MODEL}", f"data={data}", "budget=5pp", f"seed=range({runs})"]
    keys += [f"batch_size={BATCH_SIZE}", f"limit={PAIRS * BATCH_SIZE}", f"cache_dir={out}/cache"]
    return run_evalkit(out, *keys, *variant)[0]


def sequential(data: str) -> list[Bounds]:
    """All of A's batches, then all of B's, with the same bounds from the same pairs."""
    texts = [json.loads(line)["text"] for line in Path(data).read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL).eval()

    def time_batch(batch: Any) -> float:
        start = time.perf_counter()
        with torch.inference_mode():
            model(**batch)
        return time.perf_counter() - start

    results = []
    for seed in range(RUNS):
        groups = np.random.default_rng(seed).choice(texts, (PAIRS, BATCH_SIZE), replace=False)
        batches = [tokenizer(list(g), padding=True, return_tensors="pt") for g in groups.tolist()]
        time_batch(batches[0]), time_batch(batches[1])
        speed = estimate_speed(np.array([[*map(time_batch, batches)] for _ in "AB"]).T, 0.95)
        results.append((speed.low, speed.speedup, speed.high))
    return results


def bounds(rows: list[dict[str, Any]]) -> list[Bounds]:
    return [(row["speedup_low"], row["speedup"], row["speedup_high"]) for row in rows]


def summarize(results: list[Bounds]) -> list[object]:
    low, estimate, high = np.array(results).T
    widths = high / estimate - 1
    return [
        len(results),
        int(((low <= 1) & (high >= 1)).sum()),
        int((low >= 1.02).sum()),
        f"{estimate.min():.2f} to {estimate.max():.2f}",
        f"{np.median(widths):.1%}, {widths.max():.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="SST-2 as JSONL")
    parser.add_argument("out", type=Path, help="a new folder")
    arguments = parser.parse_args()
    data, out = arguments.data, arguments.out
    keep_freed_memory()
    print_machine()
    table = []
    for state in ("quiet", "busy"):
        with machine_load(state == "busy"):
            rows = ours(data, out / state, RUNS, "variant=none")
            warned = sum(any("busy" in note for note in row["notes"]) for row in rows)
            table.append(["interleaved", state, *summarize(bounds(rows)), warned])
            table.append(["A, then B", state, *summarize(sequential(data)), "-"])
    slower = ["variant=custom", f"variant.custom.kernel={DISTURBANCES}:slow_down"]
    planted = ours(data, out / "planted", PLANTED_RUNS, *slower)
    table.append(["interleaved, B 10% slower", "quiet", *summarize(bounds(planted)), "-"])
    header = ["timing", "machine", "runs", "bounds hold 1.0", "approved", "estimates"]
    print_table([*header, "half-width: median, worst", "warned as busy"], table)
    print(f"slowdown found in {sum(row['speedup_high'] < 1 for row in planted)} of {PLANTED_RUNS}")


if __name__ == "__main__":
    main()
