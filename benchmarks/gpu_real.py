"""Judges the real models that a folder holds, or first packs some small ones into it.

    python benchmarks/gpu_real.py FOLDER [--pack minilm whisper smollm2]

Each case is a subfolder that is named after its task, such as `image` or `image-resnet18`. It holds
the checkpoint as `model/`, its data as `data/` or `data.SUFFIX`, and any more keys in `keys.txt`.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from harness import print_table, result_cells, run_evalkit

import evalkit

ON_GPU = torch.cuda.is_available()
DEMO = Path(evalkit.__file__).parent / "data" / "demo"
VARIANTS = "lossless,int8,int4,gptq" if ON_GPU else "lossless,gptq"
KEYS = ["min_speedup=0", "timing.pairs=6", "variant.gptq.calibration=8"]
# Each has its task, its checkpoint and class, and keys that need no labels. The demo is its data.
PACKED = {
    "minilm": (
        "retrieval", "sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel,
        "reference=baseline pooling=mean budget=20pp",
    ),
    "whisper": (
        "asr", "openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq,
        "language=en limit=128 budget=10pp",
    ),
    "smollm2": (
        "generate", "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM,
        "reference=baseline metric=f1 temperature=0.7 max_new_tokens=16 limit=96 budget=50pp",
    ),
}  # fmt: skip


def pack(folder: Path, name: str) -> None:
    task, source, kind, keys = PACKED[name]
    (case := folder / f"{task}-{name}").mkdir(parents=True, exist_ok=True)
    kind.from_pretrained(source, dtype=torch.float16).save_pretrained(case / "model")
    transformers.AutoProcessor.from_pretrained(source).save_pretrained(case / "model")
    (case / "keys.txt").write_text(keys + "\n")
    lines = (DEMO / "manifest.jsonl").read_text().splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    if task == "asr":
        shutil.copytree(DEMO, case / "data", dirs_exist_ok=True)
    elif task == "generate":
        write_rows(case / "data.jsonl", [{"prompt": f"Say this otherwise: {t}"} for t in texts])
    else:
        halves = [" ".join(text.split()[: len(text.split()) // 2]) for text in texts]
        for part, rows in (("corpus", texts), ("queries", halves)):
            named = [{"_id": f"{part}{n}", "text": text} for n, text in enumerate(rows)]
            write_rows(case / "data" / f"{part}.jsonl", named)


def write_rows(path: Path, rows: list[dict[str, str]]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def judge(case: Path) -> list[str]:
    """Print the case's table, and return its faults. A lossy variant may be rejected."""
    if not (data := sorted(case.glob("data*"))):
        return [f"{case} has no data: add data/ or a file such as data.csv"]
    given = [f"task={case.name.partition('-')[0]}", f"model={case / 'model'}", f"data={data[0]}"]
    given += [*KEYS, f"variant={VARIANTS}"]
    given += (case / "keys.txt").read_text().split() if (case / "keys.txt").exists() else []
    keys = {key.partition("=")[0]: key for key in given}
    with tempfile.TemporaryDirectory() as scratch:
        rows, _ = run_evalkit(Path(scratch, "out"), f"cache_dir={scratch}/cache", *keys.values())
    table = []
    for row in rows:
        score, loss, speedup = result_cells(row)
        speedup = speedup if ON_GPU else "not timed"
        table.append(
            [case.name, row["variant"], row["dtype"], score, loss, speedup, row["verdict"]]
        )
    print_table(["case", "variant", "dtype", "score", "loss", "speedup", "verdict"], table)
    return [
        f"{case.name}, {row['variant']}: {row['reason']}"
        for row in rows
        if row["verdict"] == "REJECTED"
        and (row["variant"] == "lossless" or "breaks on" in row["reason"])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pack", nargs="+", choices=PACKED, default=[])
    arguments = parser.parse_args()
    for name in arguments.pack:
        pack(arguments.folder, name)
    if arguments.pack:
        return
    cases = sorted(model.parent.absolute() for model in arguments.folder.glob("*/model"))
    if not cases:
        print(f"No real model was judged, as {arguments.folder} has none: run make gpu-models.")
    if faults := [fault for case in cases for fault in judge(case)]:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
