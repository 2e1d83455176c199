"""DistilBERT on SST-2 under ONNX Runtime: beside int8, against itself, and against its speed alone.

python benchmarks/onnx_runtime.py DATA/text/sst2-dev.jsonl OUT
"""

import sys
import time
from pathlib import Path

import helper_path  # noqa: F401
import onnxruntime
from baseline_only import open_source
from harness import print_machine, print_table, run_evalkit

from evalkit.measure.batches import plan_looks

ROUNDS, PAIRS = 5, 24


def samples_per_second(file: str, threads: int, keys: list[str]) -> float:
    """A plain loop over the batches that a run times, with ONNX Runtime's own defaults."""
    source, options = open_source(*keys), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    looks = plan_looks(source.samples, source.job.batch_size, source.task.longest_batched)
    batches = [source.task.prepare(batch.samples) for look in looks for batch in look][:PAIRS]
    feeds = [{name: tensor.numpy() for name, tensor in batch.items()} for batch in batches]
    for feed in feeds[:6]:
        session.run(None, feed)
    start = time.perf_counter()
    count = sum(len(session.run(None, feed)[0]) for feed in feeds)
    return count / (time.perf_counter() - start)


def bounded(row: dict, figure: str, form: str) -> str:
    low, high = row[f"{figure}_low"], row[f"{figure}_high"]
    return f"{row[figure]:{form}} [{low:.2f}, {high:.2f}]"


def main(data: str, out: Path) -> None:
    print_machine()
    keys = ["task=sst2", f"data={data}", "budget=2pp", "early_stop=false"]
    options = "variant.onnxruntime.quantize=null,int8"
    rows = run_evalkit(out / "table", *keys, "variant=int8,onnxruntime", options)[0]
    table = [
        [r["variant"], f"{r['baseline']:.2f} -> {r['value']:.2f}", bounded(r, "loss", "+.2f"),
         bounded(r, "speedup", ".2f"), r["verdict"]]
        for r in rows
    ]  # fmt: skip
    print_table(["variant", "accuracy", "loss, pp", "speedup", "verdict"], table)

    table, keys = [], [*keys, "limit=384", "variant=onnxruntime"]
    for number in range(ROUNDS):
        (same,) = run_evalkit(out / f"same-{number}", *keys, "baseline=onnxruntime")[0]
        (paired,) = run_evalkit(out / f"paired-{number}", *keys)[0]
        file = paired["details"]["coverage"][0]["notes"][0].partition(", on ")[2]
        alone = samples_per_second(file, paired["threads"], keys)
        share = paired["details"]["throughput"]["variant"] / alone
        table.append([bounded(same, "speedup", ".2f"), f"{alone:.1f}", f"{share:.2f}"])
    print_table(["against itself", "samples/s alone", "of that, in turns with torch"], table)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
