"""What `lossless` gains and changes, and how near torch's own matmul is to this CPU's peak.

python benchmarks/lossless.py DATA OUT [CASE...]
"""

import subprocess
import sys
import time
from pathlib import Path

import torch
from harness import print_machine, print_table, result_cells, run_evalkit

from evalkit.worker.heap import keep_freed_memory
from evalkit_kernels.native import SOURCES

_SMOL = "model=HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = {
    "whisper-tiny": ["model=openai/whisper-tiny", "data={}/librispeech", "limit=200"],
    "distilbert": ["task=sst2", "data={}/text/sst2-dev.jsonl"],
    "distilbert-1": ["task=sst2", "data={}/text/sst2-dev.jsonl", "batch_size=1", "limit=200"],
    "smollm2-1": [
        "task=perplexity", _SMOL, "data={}/text/wikitext2-raw-test.txt", "workload=decode",
        "window=128", "limit=8",
    ],
    "smollm2-8": [
        "task=generate", _SMOL, "data={}/text/piqa-valid.jsonl", "reference=baseline", "limit=200",
        "metric=exact_match", "max_new_tokens=24", "ignore_columns=*",
    ],
    "drop-finished": [
        "model=openai/whisper-tiny", "data={}/librispeech", "limit=64", "variant=drop_finished",
    ],
}  # fmt: skip
# Multiplies and adds on registers alone: no matmul can be faster.
_PEAK = """
#include <omp.h>
#include <stdio.h>
#include "vectors.h"
int main(int count, char **words) {
  double best = 0, kept = 0;
  for (int round = 0; round < 10; round++) {
    double start = omp_get_wtime();
#pragma omp parallel reduction(+ : kept)
    {
      vec sums[12], factor = (vec){0} + 0.5f * count;
      for (int i = 0; i < 12; i++) sums[i] = factor * (float)i;
      for (long turn = 0; turn < 20000000; turn++)
        UNROLL for (int i = 0; i < 12; i++) sums[i] = sums[i] * factor + factor;
      for (int i = 0; i < 12; i++) kept += total(sums[i]);
    }
    best = fmax(best, omp_get_max_threads() * 24.0 * LANES * 2e7 / (omp_get_wtime() - start));
  }
  return printf("%f", best / 1e9) < 0 || kept < 0;
}
"""


def peak_gigaflops(out: Path) -> float:
    flags = ["-O3", "-march=native", "-fopenmp", f"-I{SOURCES}", "-o", str(out / "peak"), "-lm"]
    subprocess.run(["cc", "-x", "c", "-", *flags], input=_PEAK, text=True, check=True)
    return float(subprocess.check_output([out / "peak"]))


def torch_gigaflops(rows: int, width: int, outputs: int) -> float:
    x, weight, seconds = torch.randn(rows, width), torch.randn(outputs, width), []
    for _ in range(20):
        start = time.perf_counter()
        torch.nn.functional.linear(x, weight)
        seconds.append(time.perf_counter() - start)
    return 2 * rows * width * outputs / min(seconds) / 1e9


def main(data: str, out: Path, names: list[str]) -> None:
    print_machine()
    keep_freed_memory()
    out.mkdir(parents=True, exist_ok=True)
    shapes = {"whisper-tiny's encoder": (12000, 384, 1536), "DistilBERT": (400, 768, 3072)}
    table = [[name, f"{torch_gigaflops(*shape):.0f}"] for name, shape in shapes.items()]
    print_table(["matmul", "GFLOP/s"], [*table, ["the peak", f"{peak_gigaflops(out):.0f}"]])
    table = []
    for name in names or CASES:
        keys = [key.format(data) for key in CASES[name]]
        keys += [] if keys[-1].startswith("variant=") else ["variant=lossless"]
        (row,), _ = run_evalkit(out / name, *keys, "early_stop=false")
        details = row["details"]
        changed = f"{round(details['changed'] * row['samples'])} of {row['samples']}"
        if apart := details["divergence"]:
            changed = f"{round((100 - apart['top1']) / 100 * apart['tokens'])} of {apart['tokens']}"
        table.append([name, result_cells(row)[2], changed, *details["coverage"][0]["notes"][:1]])
    print_table(["case", "speedup", "outputs changed", "pieces"], table)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
