"""`evalkit report` on ever more copies of one real result, start-up included."""

import argparse
import json
import shutil
import sys
from pathlib import Path

from harness import print_machine, print_table, run_command

FORMATS = ("table", "md", "csv", "json", "html")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="one result's folder")
    parser.add_argument("out", type=Path, help="a new folder")
    arguments = parser.parse_args()
    row, runs = json.loads((arguments.result / "result.json").read_text()), arguments.out / "runs"
    print_machine()
    table, made = [], 0
    for count in (1, 1000, 2000):
        for number in range(made, count):
            (folder := runs / str(number)).mkdir(parents=True)
            shutil.copy(arguments.result / "job.json", folder)
            own = {"id": str(number), "variant": f"v{number}", "speedup": 1 + number % 97 / 50}
            (folder / "result.json").write_text(json.dumps(row | own, indent=1))
        made, report = count, [sys.executable, "-P", "-m", "evalkit", "report", runs, "--output"]
        seconds = [run_command(*report, arguments.out / f"all.{kind}").seconds for kind in FORMATS]
        table.append([count, *(f"{own:.1f}" for own in seconds)])
    print_table(["results", *FORMATS], table)


if __name__ == "__main__":
    main()
