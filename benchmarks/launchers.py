"""One sweep under each launcher: are the counts equal, and do two workers beat one?"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import psutil
from harness import print_machine, print_table

from evalkit.store.results import ResultFolder

VARIANTS = "variant=int8,int8_weights,gelu_sigmoid,relu,fused_norm,drop_layers"
# Ray probes outside addresses to learn its own, so it gets a network with nothing on it.
LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
_JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
ONE, TWO = "basic", "joblib, 2 workers"
RUNS = [
    # In the order A, B, B, A, so that the machine's drift favours neither.
    *[(ONE, []), (TWO, _JOBLIB), (TWO, _JOBLIB), (ONE, [])],
    ("joblib, one killed", _JOBLIB),
    ("submitit_local, one killed", ["hydra/launcher=submitit_local"]),
    ("ray, one killed", ["hydra/launcher=ray"]),
]


def kill_a_launchers_worker(command: psutil.Popen, out: Path) -> None:
    """The parent of one of evalkit's own workers, once a job is under way."""
    while command.poll() is None:
        time.sleep(0.5)
        for process in psutil.process_iter(["cmdline"]) if any(out.glob("*/journal*")) else []:
            words, parent = process.info["cmdline"] or [], process.parent()
            ours = parent is not None and command in parent.parents()
            if "evalkit.worker.server" in words and ours and parent.cmdline() != words:
                return parent.kill()
    raise SystemExit("the sweep ended before a worker could be killed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sst2", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--limit", type=int, default=480)
    arguments = parser.parse_args()
    keys = ["task=sst2", f"data={arguments.sst2}", f"limit={arguments.limit}", VARIANTS]
    keys += ["budget=3pp", "threads=1", "timing.enabled=false", "min_speedup=0", "early_stop=false"]
    print_machine()
    table, first = [], None
    for number, (name, launcher) in enumerate(RUNS):
        out, start = arguments.out / str(number), time.perf_counter()
        words = [sys.executable, "-P", "-m", "evalkit", "run", *keys, *launcher, f"out={out}"]
        words = LOOPBACK_ONLY * name.startswith("ray") + [*words, f"cache_dir={out}/cache"]
        command = psutil.Popen(words, stdout=subprocess.DEVNULL)
        if "killed" in name:
            kill_a_launchers_worker(command, out)
        code, seconds = command.wait(), time.perf_counter() - start
        folders = [ResultFolder(path.parent) for path in sorted(out.glob("*/result.json"))]
        counts = [
            [f.journal.read().counts(side).tolist() for side in ("baseline", "variant")]
            for f in folders
        ]
        first = first or counts
        table.append([name, code, len(folders), counts == first, round(seconds)])
        print(table[-1], file=sys.stderr)
    print_table(["launcher", "exit code", "rows", "counts equal", "seconds"], table)
    one, two = (sum(row[-1] for row in table if row[0] == name) for name in (ONE, TWO))
    print(f"two workers against one: {one / two:.2f}x")


if __name__ == "__main__":
    main()
