"""What the benchmarks share: running the real command, writing data, and printing tables."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalkit.gate.verdict import LOSS_FIGURES, SPEED_FIGURES, Judgement
from evalkit.report.wording import score_cells, speed_cell
from evalkit.store.identity import available_cores, machine


@dataclass(frozen=True)
class Finished:
    seconds: float
    cpu_seconds: float
    # Of the largest process that it started.
    peak_megabytes: float


def run_command(*words: object) -> Finished:
    start = time.perf_counter()
    process = subprocess.Popen([str(word) for word in words], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(map(str, words))}")
    cpu = usage.ru_utime + usage.ru_stime
    return Finished(time.perf_counter() - start, cpu, usage.ru_maxrss / 1024)


def run_evalkit(out: Path, *keys: str) -> tuple[list[dict[str, Any]], Finished]:
    finished = run_command(sys.executable, "-P", "-m", "evalkit", "run", *keys, f"out={out}")
    report = [sys.executable, "-P", "-m", "evalkit", "report", str(out), "--format", "json"]
    return json.loads(subprocess.check_output(report)), finished


def write_pairs(data: Path, out: Path) -> Path:
    """STS-B, with the header that the file lacks."""
    out.mkdir(parents=True, exist_ok=True)
    rows = (data / "stsb" / "stsb-en-test.csv").read_bytes()
    (path := out / "stsb.csv").write_bytes(b"sentence1,sentence2,score\n" + rows)
    return path


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for cells in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(map(str, cells))} |")
    print(flush=True)


def print_machine() -> None:
    print(f"{machine()['cpu']}, {available_cores()} cores, {machine()['versions']}\n", flush=True)


def result_cells(row: dict[str, Any]) -> list[str]:
    """Return the score, the loss and the speedup of a row that was read from JSON."""
    figures = {name: row[name] for name in (*LOSS_FIGURES, *SPEED_FIGURES)}
    judgement = Judgement(row["verdict"], row["reason"], **figures)
    return [*score_cells(judgement, row["loss_unit"]), speed_cell(judgement)]
