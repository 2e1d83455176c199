"""What `lossless` gains and changes and how fast torch's own matmul is beside a packed one.

python benchmarks/lossless.py DATA OUT [CASE...]
"""

import sys
import time
from pathlib import Path

import torch
from harness import print_machine, print_table, result_cells, run_evalkit

from evalkit.worker.heap import keep_freed_memory
from evalkit_kernels.floats_cpu import OneDnnLinear, TorchLinear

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


def gigaflops(kind: type, rows: int, width: int, outputs: int) -> str:
    x, matmul, seconds = torch.randn(rows, width), kind(torch.randn(outputs, width), None), []
    for _ in range(20):
        start = time.perf_counter()
        matmul(x)
        seconds.append(time.perf_counter() - start)
    return f"{2 * rows * width * outputs / min(seconds) / 1e9:.0f}"


def main(data: str, out: Path, names: list[str]) -> None:
    print_machine()
    keep_freed_memory()
    out.mkdir(parents=True, exist_ok=True)
    shapes = {"whisper-tiny's encoder": (12000, 384, 1536), "DistilBERT": (400, 768, 3072)}
    kinds = TorchLinear, OneDnnLinear
    table = [[name, *(gigaflops(kind, *shape) for kind in kinds)] for name, shape in shapes.items()]
    print_table(["matmul", "torch's GFLOP/s", "packed"], table)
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
