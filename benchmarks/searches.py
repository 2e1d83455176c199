"""`evalkit search` on five models: each winner, and how long it took."""

import argparse
import json
import sys
from pathlib import Path

from chapters import write_chapters
from harness import print_machine, print_table, result_cells, run_command, write_pairs

from evalkit.gate.verdict import SPEED_FIGURES
from evalkit.report.wording import format_speedup

CASES = {
    "distilbert": [
        "task=sst2", "data={data}/text/sst2-dev.jsonl", "budget=3pp", "search.minutes=7",
    ],
    "gpt2": [
        "task=wikitext", "model=openai-community/gpt2", "data={data}/text/wikitext2-raw-test.txt",
        "window=256", "limit=160", "budget=5%", "search.minutes=8",
    ],
    "vit": [
        "task=image", "model=google/vit-base-patch16-224", "data={data}/imagenet/labels.csv",
        "budget=3pp", "search.minutes=10", "search.share=0.15",
    ],
    "minilm": [
        "task=similarity", "model=sentence-transformers/all-MiniLM-L6-v2", "data={out}/stsb.csv",
        "budget=4pp", "search.minutes=3",
    ],
    "whisper-tiny": [
        "model=openai/whisper-tiny", "data={test_clean}", "language=en", "budget=1pp",
    ],
    "whisper-tiny-long": [
        "model=openai/whisper-tiny", "data={out}/chapters", "language=en", "budget=1pp",
        "search.minutes=30", "search.share=0.1",
    ],
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder laid out as benchmarks/README.md says")
    parser.add_argument("test_clean", type=Path, help="all of LibriSpeech test-clean")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    print_machine()
    write_pairs(arguments.data, arguments.out)
    write_chapters(arguments.test_clean, arguments.out / "chapters")
    for name in arguments.only:
        keys, out = [key.format(**vars(arguments)) for key in CASES[name]], arguments.out / name
        done = run_command(sys.executable, "-P", "-m", "evalkit", "search", *keys, f"out={out}")
        rows = [json.loads(path.read_text()) for path in sorted(out.glob("*/result.json"))]
        gains = json.loads(next(out.glob("search-*.json")).read_text())["over_lossless"]
        print(f"{name}: {done.seconds / 60:.1f} minutes\n")
        print_table(
            ["mix", "held out", "score", "loss", "speedup", "verdict"],
            [[r["variant"], r["samples"], *result_cells(r), r["verdict"]] for r in rows],
        )
        speeds = [[g["variant"], format_speedup(*map(g.get, SPEED_FIGURES))] for g in gains]
        print_table(["mix", "over lossless"], speeds)


if __name__ == "__main__":
    main()
