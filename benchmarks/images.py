"""Verdicts on ResNet-50, and peak memory against the number of images.

python benchmarks/images.py DATA/imagenet/labels.csv OUT
"""

import sys
from pathlib import Path

from harness import print_machine, print_table, result_cells, run_evalkit


def main(data: str, out: str) -> None:
    print_machine()
    keys = [
        "task=image", "model=microsoft/resnet-50", f"data={data}", "budget=3pp", "early_stop=false",
        "variant=lossless,int8+lossless", f"cache_dir={out}/cache",
    ]  # fmt: skip
    for limit in (100, 1000):
        rows, run = run_evalkit(Path(out, str(limit)), *keys, f"limit={limit}")
        print(f"{limit} images: the peak memory is {run.peak_megabytes:.0f} MB\n")
        table = [[r["variant"], *result_cells(r), r["verdict"]] for r in rows]
        print_table(["variant", "top-1", "loss", "speedup", "verdict"], table)


if __name__ == "__main__":
    main(*sys.argv[1:])
