"""Whether `try` tells lossy kernels from buggy ones, and how near `approve` its estimates are."""

import json
import os
import subprocess
import sys
from pathlib import Path

from harness import print_machine, print_table

import evalkit

KERNELS = Path(__file__).resolve().with_name("twelve_kernels.py")
# For each model, its kernels: the name, what it replaces, and whether it has a bug.
CASES = {
    "model=openai/whisper-tiny data={}/librispeech limit=160 budget=10pp": [
        ("short_head", {"replaces": "linear", "include": "proj_out"}, False),
        ("pools_of_2", {"replaces": "attention"}, False),
        ("pools_of_4", {"replaces": "attention"}, False),
        ("forgotten_scale", {"replaces": "attention"}, True),
        ("exchanged_values", {"replaces": "attention"}, True),
    ],
    "task=sst2 data={}/text/sst2-dev.jsonl budget=5pp": [
        ("pruned_neurons", {"replaces": "FFN"}, False),
        ("skipped_tokens", {"replaces": "FFN"}, False),
        ("forgotten_activation", {"replaces": "FFN"}, True),
        ("wrong_stride", {"replaces": "FFN"}, True),
    ],
    "task=perplexity model=distilbert/distilgpt2 data={}/text/wikitext2-raw-test.txt window=256 "
    "limit=48 budget=30%": [
        ("sparse_activations", {"replaces": "GPT2MLP"}, False),
        ("forgotten_last_block", {"replaces": "GPT2MLP"}, True),
        ("added_twice", {"replaces": "GPT2MLP"}, True),
    ],
}


def approve(words: list[str], name: str, aim: dict[str, str]) -> float | None:
    """Return the share of the budget that `approve` measures, on the samples that no try saw."""
    words = [*words, "variant=custom", f"variant.custom.kernel={KERNELS}:{name}", f"out={name}"]
    words += [f"variant.custom.{key}={value}" for key, value in aim.items()]
    command = [sys.executable, "-P", "-m", "evalkit"]
    quick = ["timing.enabled=false", "shapes=tested"]
    subprocess.run([*command, "approve", *words, *quick], stdout=sys.stderr)
    report = subprocess.run([*command, "report", name, "--format=json"], stdout=subprocess.PIPE)
    (row,) = json.loads(report.stdout)
    return row["loss"] and row["loss"] / row["budget"]


def main(data: str, out: str) -> None:
    folder, rows = Path(data).resolve(), []
    Path(out).mkdir(parents=True)
    os.chdir(out)
    print_machine()
    for keys, kernels in CASES.items():
        words = [*keys.format(folder).split(), "min_speedup=0", "cache_dir=cache"]
        with evalkit.Workbench(**dict(word.split("=", 1) for word in words)) as bench:
            tries = [bench.attempt(f"{KERNELS}:{name}", **aim) for name, aim, _ in kernels]
        for (name, aim, has_bug), tried in zip(kernels, tries, strict=True):
            print(name, tried.status, tried.budget_used, tried.advice, file=sys.stderr)
            shares = tried.budget_used, approve(words, name, aim)
            cells = ["-" if share is None else f"{share:.0%}" for share in shares]
            rows.append([name, "buggy" if has_bug else "lossy", tried.status, *cells])
    print_table(["kernel", "it is", "status", "budget used: try", "approve"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
