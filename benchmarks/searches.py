"""`evalkit search` on speech, sentiment and perplexity: each winner, and how long it took."""

import argparse
import json
import sys
from pathlib import Path

from harness import print_machine, print_table, run_command

from evalkit.report.wording import score_cells, speed_cell

_SPEECH, _SST2 = ["data={}/librispeech", "budget=2pp"], ["task=sst2", "data={}/text/sst2-dev.jsonl"]
CASES = {
    "distilbert-3pp": [*_SST2, "budget=3pp", "search.minutes=7"],
    "distilbert-10pp": [*_SST2, "budget=10pp", "search.minutes=7"],
    "gpt2": [
        "task=wikitext", "model=openai-community/gpt2", "data={}/text/wikitext2-raw-test.txt",
        "window=256", "limit=160", "budget=5%", "search.minutes=8",
    ],
    "whisper-tiny": ["model=openai/whisper-tiny", *_SPEECH, "search.minutes=17"],
    "whisper-base": [
        "model=openai/whisper-base", *_SPEECH, "limit=480", "search.share=0.15", "timing.pairs=12",
        "search.minutes=20",
    ],
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder laid out as docs/benchmarks.md says")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    print_machine()
    for name in arguments.only:
        keys, out = [key.format(arguments.data) for key in CASES[name]], arguments.out / name
        done = run_command(sys.executable, "-P", "-m", "evalkit", "search", *keys, f"out={out}")
        rows = [json.loads(path.read_text()) for path in sorted(out.glob("*/result.json"))]
        minutes = f"{done.seconds / 60:.1f}"
        print_table(
            ["case", "minutes", "held out", "score", "loss", "speedup", "verdict", "mix"],
            [
                [
                    name,
                    minutes,
                    r["samples"],
                    *score_cells(r),
                    speed_cell(r),
                    r["verdict"],
                    r["variant"],
                ]
                for r in rows
            ],
        )


if __name__ == "__main__":
    main()
