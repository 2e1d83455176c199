"""Points four of lm-evaluation-harness's tasks at local files, and writes a suite of them.

    python examples/local_suite.py DATA OUT

DATA holds llm/ and text/, as benchmarks/README.md lays them out.
"""

import sys
from importlib import util
from pathlib import Path

import yaml

HARNESS = Path(util.find_spec("lm_eval").origin).with_name("tasks")


def local_task(name: str, original: str, files: dict[str, Path], **more: object) -> dict:
    """The harness's own prompts and scoring, on these files for its splits."""
    task = {"include": str(HARNESS / original), "task": name, "tag": [], "dataset_path": "json"}
    data_files = {split: str(path) for split, path in files.items()}
    return task | {"dataset_name": None, "dataset_kwargs": {"data_files": data_files}} | more


def write_tasks(data: Path, folder: Path) -> None:
    def splits(name: str) -> dict[str, Path]:
        return {path.stem: path for path in sorted((data / name).glob("*.jsonl"))}

    subjects = sorted(path.name for path in (data / "mmlu").iterdir() if path.is_dir())
    # This copy of HellaSwag is preprocessed already, and has no training split.
    preprocessed = {"process_docs": None, "doc_to_target": "gold", "training_split": None}
    (hellaswag,) = splits("hellaswag").values()
    tasks = [
        local_task("local_arc_easy", "arc/arc_easy.yaml", splits("arc_easy")),
        local_task("local_gsm8k", "gsm8k/gsm8k.yaml", splits("gsm8k")),
        local_task(
            "local_hellaswag", "hellaswag/hellaswag.yaml", {"validation": hellaswag}, **preprocessed
        ),
        *(
            local_task(f"local_{s}", f"mmlu/default/mmlu_{s}.yaml", splits(f"mmlu/{s}"))
            for s in subjects
        ),
        {"group": "local_mmlu", "task": [f"local_{subject}" for subject in subjects]},
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for task in tasks:
        (folder / f"{task.get('group') or task['task']}.yaml").write_text(yaml.safe_dump(task))


def write_suite(data: Path, folder: Path) -> Path:
    write_tasks(data / "llm", folder / "tasks")
    text = str(data / "text" / "wikitext2-raw-test.txt")
    solutions = {
        "data": str(data / "llm" / "gsm8k" / "test.jsonl"),
        "metric": "flips",
        "limit": 300,
    }
    decoding = {"workload": "decode", "window": 96, "batch_size": 4, "limit": 128}
    checks = {
        "kl": {
            "task": "perplexity",
            "data": text,
            "metric": "kl",
            "window": 256,
            "limit": 300,
            "budget": "0.05nats",
        },
        "decode": {"task": "perplexity", "data": text, **decoding, "budget": "5%"},
        # A model this small solves no GSM8K and guesses at MMLU, so only its drift can tell.
        "gsm8k": {"task": "chat", **solutions, "budget": "10pp"},
        "mmlu": {"task": "lm_eval:local_mmlu", "shots": 5, "metric": "flips", "budget": "5pp"},
        "arc": {"task": "lm_eval:local_arc_easy", "budget": "3pp"},
        "hellaswag": {"task": "lm_eval:local_hellaswag", "metric": "acc_norm", "budget": "3pp"},
    }
    suite = {"include_path": "tasks", "speed": "decode", "checks": checks}
    (path := folder / "local.yaml").write_text(
        yaml.safe_dump(suite, sort_keys=False, default_flow_style=None)
    )
    return path


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(write_suite(Path(sys.argv[1]).absolute(), Path(sys.argv[2])))
