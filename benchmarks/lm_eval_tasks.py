"""The harness's own run of four of its tasks, beside evalkit's baseline: scores and CPU time."""

import argparse
import json
import runpy
import shlex
import sys
from pathlib import Path

from harness import print_machine, print_table, run_command
from helper_path import HELPERS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each one's shots, and its metric.
TASKS = {
    "arc_easy": (0, "acc"),
    "hellaswag": (0, "acc_norm"),
    "mmlu": (5, "acc"),
    "gsm8k": (5, "exact_match"),
}
_FILTER = "flexible-extract"


def copy_first(data: Path, out: Path, counts: dict[str, int]) -> None:
    """The harness's limit takes the first documents, and evalkit's a draw. So the files are cut."""
    for path in data.rglob("*.jsonl"):
        name, lines = path.relative_to(data), path.read_bytes().splitlines(keepends=True)
        is_judged = path.stem == "test" or name.parts[0] == "hellaswag"
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(b"".join(lines[: counts[name.parts[0]] if is_judged else None]))


def compare(name: str, chat: bool, out: Path, batch_size: int) -> list[object]:
    (shots, metric), folder = TASKS[name], out / f"{name}{'-chat' * chat}"
    theirs = [
        Path(sys.executable).with_name("lm_eval"), "--model", "hf", "--device", "cpu",
        "--model_args", f"pretrained={MODEL},dtype=float32", "--include_path", out / "tasks",
        "--tasks", f"local_{name}", "--num_fewshot", shots, "--batch_size", batch_size,
        "--log_samples", "--output_path", folder, *["--apply_chat_template"] * chat,
    ]  # fmt: skip
    keys = [f"task=lm_eval:local_{name}", f"model={MODEL}", f"include_path={out / 'tasks'}"]
    keys += [f"shots={shots}", f"chat={chat}", f"metric={metric}", f"batch_size={batch_size}"]
    keys += [f"filter={_FILTER}"] * (name == "gsm8k")
    script, answers = HELPERS / "baseline_only.py", folder.with_suffix(".json")
    ours = [sys.executable, script, answers, shlex.join(keys)]
    order = -1 if chat else 1
    seconds = [run_command(*words).cpu_seconds for words in (theirs, ours)[::order]][::order]
    (found,), scores, outputs = json.loads(answers.read_text()), 0, 0
    for path in folder.rglob("samples_*"):
        task = path.name.removeprefix("samples_").rpartition("_")[0]
        for logged in map(json.loads, path.read_bytes().splitlines()):
            if logged["filter"] in ("none", _FILTER):
                entry = found[f"{task}/{logged['doc_id']}"]
                scores += entry["counts"][0] == logged[metric]
                outputs += entry.get("text", entry["value"]) == logged["resps"][0][0]
    texts = f", and {outputs} whole texts" * (name == "gsm8k")
    cells = f"{scores} of {len(found)}{texts}", *map(round, seconds)
    return [name, "yes" if chat else "no", *cells, f"{seconds[1] / seconds[0]:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder llm")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=[*TASKS])
    help = "the documents of ARC-Easy, HellaSwag, each subject of MMLU, and GSM8K"
    parser.add_argument("--counts", type=int, nargs=4, default=[2376, 1000, 200, 40], help=help)
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    copy_first(arguments.data, out / "data", dict(zip(TASKS, arguments.counts, strict=True)))
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "local_suite.py"))
    example["write_tasks"](out / "data", out / "tasks")
    print_machine()
    table = []
    for name in arguments.only:
        for chat in (False, True):
            table.append(compare(name, chat, out, arguments.batch_size))
            print(table[-1], file=sys.stderr, flush=True)
    print_table(
        ["task", "chat", "equal scores", "harness, CPU s", "evalkit, CPU s", "ratio"], table
    )


if __name__ == "__main__":
    main()
