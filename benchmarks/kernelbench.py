"""Real KernelBench problems through `evalkit check`, unedited. Give the path of a checkout.

Each gets two solutions: its own code as `ModelNew`, and that with its output negated and shifted.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import print_machine, print_table

# By level and number, with the sizes that are cut down for a CPU.
PROBLEMS = {
    "1/1": "N=256", "1/19": "batch_size=2", "1/23": "batch_size=2", "1/36": "batch_size=1 dim1=32",
    "1/40": "batch_size=1", "1/51": "batch_size=1 dim1=256", "1/67": "batch_size=1 length=4096",
    "1/89": "batch_size=8", "1/95": "batch_size=64", "1/97": "batch_size=1 num_heads=2",
    "2/1": "batch_size=1", "2/6": "batch_size=4", "2/79": "batch_size=4", "2/96": "batch_size=4",
    "3/4": "batch_size=64", "3/9": "", "3/24": "", "3/32": "", "3/34": "", "3/43": "batch_size=1",
}  # fmt: skip
WRONG = """

class Wrong(ModelNew):
    def forward(self, *args):
        return 1 - super().forward(*args)
"""


def check(solution: str, problem: Path, sizes: str) -> tuple[dict, float]:
    words = ["check", solution, f"--reference={problem}", *(f"--set={s}" for s in sizes.split())]
    start = time.monotonic()
    command = [sys.executable, "-P", "-m", "evalkit", *words, "--format=json"]
    return json.loads(
        subprocess.run(command, stdout=subprocess.PIPE).stdout
    ), time.monotonic() - start


def main(checkout: str, *chosen: str) -> None:
    print_machine()
    rows = []
    for name in chosen or PROBLEMS:
        level, number = name.split("/")
        (problem,) = Path(checkout, "KernelBench", f"level{level}").glob(f"{number}_*.py")
        with tempfile.TemporaryDirectory() as folder:
            source = problem.read_text().replace("class Model(", "class ModelNew(")
            (solution := Path(folder, "solution.py")).write_text(
                source.replace("super(Model,", "super(ModelNew,") + WRONG
            )
            right, seconds = check(str(solution), problem, PROBLEMS[name])
            wrong, _ = check(f"{solution}:Wrong", problem, PROBLEMS[name])
        speed = right["speedup"] and f"{right['speedup']:.2f}x"
        rows.append(
            [
                problem.name[:40],
                PROBLEMS[name],
                right["verdict"],
                speed,
                f"{seconds:.0f}",
                wrong["verdict"],
            ]
        )
        print(*rows[-1], right["reason"], wrong["reason"], sep=" | ", file=sys.stderr)
    print_table(["problem", "sizes", "its own code", "speedup", "seconds", "a wrong one"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
