"""What shared noise saves, and whether faults that only a service would meet are caught."""

import argparse
import json
from pathlib import Path

import helper_path  # noqa: F401
import numpy as np
from harness import print_machine, print_table, result_cells, run_evalkit
from support import write_rows

from evalkit.gate.excess import Excess
from evalkit.gate.metrics import find_metric
from evalkit.store.results import ResultFolder

COMMON = [
    "task=generate", "model=HuggingFaceTB/SmolLM2-135M-Instruct", "temperature=0.7",
    "timing.enabled=false", "min_speedup=0", "early_stop=false", "batch_size=16",
]  # fmt: skip
FAULTS = Path(__file__).with_name("serving_faults.py")
_EXAMPLES = (
    'Review: a warm and funny film\nJSON: {"sentiment": "positive", "words": "warm and funny"}\n'
    'Review: the plot is a dull mess\nJSON: {"sentiment": "negative", "words": "a dull mess"}\n'
)


def read_rows(path: Path, count: int) -> list[dict]:
    return [*map(json.loads, path.read_bytes().splitlines()[:count])]


def read_counts(out: Path, variant: str, side: str) -> np.ndarray:
    (path,) = out.glob(f"{variant}-*/job.json")
    samples = sorted(ResultFolder(path.parent).journal.read().samples, key=lambda s: s["id"])
    return np.array([sample[side]["counts"] for sample in samples])


def compare_noise(data: Path, out: Path, count: int) -> None:
    """Independent draws pair the baseline of one seed with the variant of another."""
    rows = [
        {"prompt": f"{row['context']}\n\n{row['question']} Answer in a few words."}
        | {"reference": row["answers"]}
        for row in read_rows(data / "text" / "squad-v1.1-dev-2000.jsonl", count)
    ]
    keys = [*COMMON, f"data={write_rows(out / 'squad.jsonl', rows)}", "metric=f1", "budget=1pp"]
    keys += ["normalizer=answer", "max_new_tokens=24"]
    first = run_evalkit(out / "first", *keys, "variant=none,int8_weights")[0]
    run_evalkit(out / "second", *keys, "variant=int8_weights", "seed=1")
    changed = [
        [r["variant"], *result_cells(r)[:2], f"{r['details']['changed']:.1%}"] for r in first
    ]
    print_table(["variant", "F1", "loss", "outputs changed"], changed)
    baseline, table = read_counts(out / "first", "int8_weights", "baseline"), []
    for name, folder in (("shared", "first"), ("independent", "second")):
        variant = read_counts(out / folder, "int8_weights", "variant")
        excess = Excess(baseline, variant, find_metric("f1"), "pp")
        needed = (
            excess.samples_to_settle(rate, 0.95, is_harmless=True) for rate in (0.005, 0.01, 0.02)
        )
        table.append([name, f"{100 * excess.spread(0):.1f}", *needed])
    print_table(["noise", "a sample's spread, pp", "samples for 0.5pp", "1pp", "2pp"], table)


def plant_faults(data: Path, out: Path, count: int) -> None:
    reviews = read_rows(data / "text" / "sst2-dev.jsonl", count)
    rows = [{"prompt": f"{_EXAMPLES}Review: {row['text'].strip()}\nJSON:"} for row in reviews]
    (schema := out / "answer.json").write_text('{"type": "object", "required": ["sentiment"]}')
    kernels = ",".join(f"{FAULTS}:{name}" for name in ("unchanged", "break_json", "write_more"))
    keys = [*COMMON, f"data={write_rows(out / 'reviews.jsonl', rows)}", "metric=valid_json"]
    keys += [f"schema={schema}", "chat=false", "max_new_tokens=40", "budget=2pp"]
    found = run_evalkit(
        out / "planted", *keys, "variant=custom", f"variant.custom.kernel={kernels}"
    )
    table = [[r["variant"], *result_cells(r)[:2], r["verdict"], r["reason"]] for r in found[0]]
    print_table(["variant", "valid JSON", "loss", "verdict", "reason"], table)


PARTS = {"noise": compare_noise, "planted": plant_faults}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--samples", type=int, default=400)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    print_machine()
    for name in arguments.only:
        PARTS[name](arguments.data, arguments.out.absolute(), arguments.samples)


if __name__ == "__main__":
    main()
