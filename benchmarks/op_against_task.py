"""Two kernels, each judged by `allclose` on random inputs, by `evalkit check` and by the task."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
from harness import print_machine, print_table, run_evalkit

from evalkit.swaps.ops import OPS
from evalkit.usercode.targets import load_target

KERNELS = Path(__file__).parents[1] / "examples" / "torch_activations.py"
CASES = [
    ("sigmoid_gelu", "gelu", "openai-community/gpt2"),
    ("clamped_silu", "silu", "HuggingFaceTB/SmolLM2-135M"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="WikiText-2's test split")
    parser.add_argument("out", type=Path, help="a new folder")
    arguments = parser.parse_args()
    print_machine()
    torch.manual_seed(0)
    x, table = torch.randn(1024, 3072), []
    for name, op, model in CASES:
        kernel = f"{KERNELS}:{name}"
        close = torch.allclose(load_target(kernel)(x), OPS[op].reference(x), 1e-2, 1e-2)
        command = [sys.executable, "-P", "-m", "evalkit", "check", kernel, f"--op={op}"]
        checked = subprocess.run([*command, "--format=json"], capture_output=True, check=False)
        (row,), _ = run_evalkit(
            arguments.out / name, "task=perplexity", f"model={model}", f"data={arguments.text}",
            "window=256", "limit=64", "variant=custom", f"variant.custom.kernel={kernel}",
            f"variant.custom.replaces={op}", "timing.enabled=false", "min_speedup=0",
        )  # fmt: skip
        scores = f"{row['baseline']:.2f} -> {row['value']:.2f}"
        why = json.loads(checked.stdout)["reason"]
        table.append([name, close, why, scores, row["verdict"], row["reason"]])
    print_table(["kernel", "allclose 1e-2", "check", "perplexity", "task", "why"], table)


if __name__ == "__main__":
    main()
