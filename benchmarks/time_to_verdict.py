"""A six-variant sweep against a plain script, evalkit's own overhead, and a repeated sweep."""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import print_machine, print_table, run_command, run_evalkit

from evalkit.data.selection import select_samples
from evalkit.store.results import ResultFolder

VARIANTS = "int8,gelu_sigmoid,relu,drop_layers,crop_audio,merge_silence"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a LibriSpeech folder")
    parser.add_argument("out", type=Path, help="a new folder")
    arguments = parser.parse_args()
    out = arguments.out
    keys = ["model=openai/whisper-tiny", f"data={arguments.data}", "budget=3pp"]
    sweep = [*keys, f"variant={VARIANTS}", "limit=200", "timing.pairs=10", f"cache_dir={out}/cache"]
    print_machine()
    rows, first = run_evalkit(out / "sweep", *sweep)
    _, again = run_evalkit(out / "sweep", *sweep)
    shown = ["variant", "samples", "value", "speedup", "verdict"]
    print_table(shown, [[row[key] for key in shown] for row in rows])
    overhead = measure_overhead(out / "overhead", [*keys, f"cache_dir={out}/other-cache"])
    print(f"first {first.seconds:.0f} s, again {again.seconds:.1f} s, overhead {overhead:.1%}\n")
    script = Path(__file__).with_name("plain_speech.py")
    plain = run_command(sys.executable, script, same_clips(out / "sweep"))
    print(f"plain script {plain.seconds:.0f} s: evalkit takes {first.seconds / plain.seconds:.2f}")


def same_clips(out: Path) -> str:
    job = ResultFolder(min(out.rglob("job.json")).parent).read_job()[2]
    samples = select_samples(job.data, job.cache_dir).samples
    return json.dumps(
        [{"audio": s.input["audio"], "text": s.reference, "seconds": s.length} for s in samples]
    )


def measure_overhead(out: Path, keys: list[str]) -> float:
    """From the journal's first line to the command's end, over the seconds in model calls."""
    with ThreadPoolExecutor() as pool:
        run = pool.submit(run_evalkit, out, *keys, "variant=none", "limit=96", "timing.pairs=99")
        while not run.done() and not any(out.glob("*/journal.jsonl")):
            time.sleep(0.05)
        start = time.time()
        run.result()
    folder = ResultFolder(min(out.rglob("job.json")).parent)
    pairs = folder.journal.read().pairs
    calls = sum(pair["baseline_seconds"] + pair["variant_seconds"] for pair in pairs)
    return (folder.result.stat().st_mtime - start) / calls - 1


if __name__ == "__main__":
    main()
