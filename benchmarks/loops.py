"""What `stop_loops` changes in Whisper's transcripts, what it costs, and a pool under it."""

import argparse
import csv
import time
from pathlib import Path

import helper_path  # noqa: F401
from baseline_only import open_source, plain_runner
from harness import print_machine, print_table, run_evalkit

from evalkit.measure.scorer import Scorer
from evalkit.store.journal import Journal
from evalkit.swaps import loops

WHISPER = "model=openai/whisper-tiny"
CROPPED = ["variant=crop_audio+stop_loops", "variant.crop_audio.margin=15", "early_stop=false"]


def write_pool(samples: list[dict], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["group", "baseline", "variant", "size", "tokens", "longest", "stopped"])
        for sample in sorted(samples, key=lambda sample: sample["id"]):
            old, new = sample["baseline"], sample["variant"]
            counts = [
                old["counts"][0],
                *new["counts"],
                old["tokens"],
                new["longest"],
                new["stopped"],
            ]
            writer.writerow([sample["group"], *map(round, counts)])


def compare_with_plain(data: str, samples: list[dict]) -> None:
    """The guard leaves every other row alone, so only those that it stopped are decoded again."""
    source = open_source(WHISPER, data, "language=en")
    task, by_id = source.task, {sample.id: sample for sample in source.samples}
    side = plain_runner(task, source.load_model())
    scorer, rows = Scorer(source.job, task, source.samples), []
    for entry in (entry for entry in samples if entry["baseline"]["stopped"]):
        sample = by_id[entry["id"]]
        (plain,) = side.run([sample], task.prepare([sample])).predictions
        errors = scorer.entry(sample, plain, plain)["baseline"]["counts"][0]
        rows.append([sample.id, errors, entry["baseline"]["counts"][0]])
    print(f"It stopped {len(rows)} of {len(samples):,} of the baseline's transcripts.\n")
    print_table(["clip", "word errors, plain", "guarded"], rows)


def time_the_guard(data: str) -> None:
    """Its own seconds within real calls: a paired run cannot resolve so small a share."""
    source = open_source(WHISPER, data, "language=en", "limit=64")
    task, model, spent = source.task, source.load_model(), [0.0]

    def timed(function):
        def call(*args, **kwargs):
            start, result = time.perf_counter(), function(*args, **kwargs)
            spent[0] += time.perf_counter() - start
            return result

        return call

    for owner, name in [
        (loops.LoopCriterion, "__call__"),
        (loops.LoopGuard, "__call__"),
        (loops.LoopGuard, "_note_inputs"),
    ]:
        setattr(owner, name, timed(getattr(owner, name)))
    loops.stop_loops(model)
    side, rows = plain_runner(task, model), []
    for size, count in ((1, 16), (8, 64)):
        spent[0] = 0.0
        batches = [source.samples[start : start + size] for start in range(0, count, size)]
        whole = sum(side.call(task.prepare(batch)).seconds for batch in batches)
        rows.append([size, f"{whole:.1f}", f"{spent[0] / whole:.2%}"])
    print_table(["batch_size", "seconds", "in the guard"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="LibriSpeech test-clean")
    parser.add_argument("out", type=Path, help="a folder, which gets pool.csv")
    arguments = parser.parse_args()
    data, out = f"data={arguments.data}", arguments.out
    print_machine()
    if not any(out.glob("*/result.json")):
        run_evalkit(out, WHISPER, data, *CROPPED, "limit=1600", "timing.enabled=false")
    samples = Journal(next(out.glob("*/journal.jsonl"))).read().samples
    write_pool(samples, out / "pool.csv")
    compare_with_plain(data, samples)
    time_the_guard(data)


if __name__ == "__main__":
    main()
