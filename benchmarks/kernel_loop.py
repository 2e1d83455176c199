"""The time of a try beside that of a run, and memory over many tries."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from harness import print_machine, print_table, run_evalkit

import evalkit

MODEL = "HuggingFaceTB/SmolLM2-135M"
SWIGLU = """
class ModelNew(Model):
    def __init__(self, *args):
        super().__init__(*args)
        both = torch.cat([self.{first}_proj.weight, self.{second}_proj.weight])
        self.both = both.to(torch.{dtype})
        self.down = self.down_proj.weight.to(torch.{dtype})

    def forward(self, x):
        gate, up = (x.to(self.both.dtype) @ self.both.T).chunk(2, dim=-1)
        return ((nn.functional.silu(gate) * up) @ self.down.T).to(x.dtype)
"""
KERNELS = {
    "fused": {"first": "gate", "second": "up", "dtype": "float32"},
    "bfloat16": {"first": "gate", "second": "up", "dtype": "bfloat16"},
    "mixed_up": {"first": "up", "second": "gate", "dtype": "float32"},
}
# The fewest windows that give a speed verdict, and the default number of timed ones.
RUN_SIZES = (6, 24)


def command(*words: str) -> tuple[dict, float]:
    start = time.monotonic()
    line = [sys.executable, "-P", "-m", "evalkit", *words, "--format=json"]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE).stdout), time.monotonic() - start


def time_tries(keys: list[str], window: int) -> list[list[object]]:
    keys, rows = [*keys, f"window={window}"], []
    rows.append(
        [
            window,
            "profile, with the start",
            f"{command('profile', *keys, '--starters=mine')[1]:.1f}",
            "",
            "",
        ]
    )
    for name, settings in KERNELS.items():
        starter = Path("mine/LlamaMLP_kernel.py").read_text()
        Path(f"{name}.py").write_text(starter + SWIGLU.format(**settings))
        found, seconds = zip(*(command("try", f"{name}.py", *keys) for _ in range(3)), strict=True)
        speeds = sorted(own["speedup"] for own in found if own["speedup"])
        speed = f"{speeds[0]:.2f}x to {speeds[-1]:.2f}x" if speeds else ""
        rows.append(
            [window, f"try {name}", f"{statistics.median(seconds):.1f}", speed, found[0]["status"]]
        )
    subprocess.run([sys.executable, "-P", "-m", "evalkit", "try", "--stop"], stdout=sys.stderr)
    for limit in RUN_SIZES:
        own = ["variant=custom", "variant.custom.kernel=fused.py", f"limit={limit}"]
        (row,), finished = run_evalkit(Path(f"run-{window}-{limit}"), *keys, *own)
        speed = f"{row['speedup']:.2f}x [{row['speedup_low']:.2f}, {row['speedup_high']:.2f}]"
        rows.append(
            [
                window,
                f"run fused, limit={limit}",
                f"{finished.seconds:.0f}",
                speed,
                row["verdict"],
            ]
        )
    return rows


def watch_memory(keys: list[str], count: int = 200) -> list[list[object]]:
    rows = []
    with evalkit.Workbench(
        **dict(key.split("=", 1) for key in keys), window=32, **{"try.seconds": 0.1}
    ) as bench:
        for number in range(1, count + 1):
            bench.attempt(f"{[*KERNELS][number % len(KERNELS)]}.py")
            if number in (1, 10, 50, 100, count):
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                megabytes = sum(own.memory_full_info().pss for own in family) / 1e6
                rows.append(
                    [number, f"{megabytes:.0f}", len(family), sum(own.num_fds() for own in family)]
                )
    return rows


def main(text: str, out: str) -> None:
    keys = ["task=perplexity", f"model={MODEL}", f"data={Path(text).resolve()}", "cache_dir=cache"]
    Path(out).mkdir(parents=True)
    os.chdir(out)
    print_machine()
    rows = [row for window in (1024, 256) for row in time_tries(keys, window)]
    print_table(["window", "command", "seconds", "speedup", "answer"], rows)
    print_table(["tries", "MB", "processes", "open files"], watch_memory(keys))


if __name__ == "__main__":
    main(*sys.argv[1:])
