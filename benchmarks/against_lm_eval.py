"""GPT-2 on 500 PIQA and 500 LAMBADA items, by lm-evaluation-harness and by evalkit."""

import argparse
import json
import shlex
import sys
from pathlib import Path

import yaml
from harness import print_machine, print_table, run_command
from helper_path import HELPERS

MODEL, ITEMS = "openai-community/gpt2", 500
# The harness's own task settings, pointed at local files.
TASKS = {
    "piqa": {
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "lambada": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{context}}",
        "doc_to_target": "{{' ' + target}}",
    },
}
FILES = {"piqa": "piqa-valid.jsonl", "lambada": "lambada-openai-test.jsonl"}
OUR_TASKS = {"piqa": "choice", "lambada": "last_word"}


def write_tasks(text: Path, out: Path) -> None:
    for name, settings in TASKS.items():
        lines = (text / FILES[name]).read_text(encoding="utf-8").split("\n")[:ITEMS]
        (data := out / f"{name}.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        scoring = {
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}]
        }
        task = {"task": f"local_{name}", "test_split": "test"} | source | settings | scoring
        (out / "tasks" / f"{name}.yaml").write_text(yaml.safe_dump(task))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the folder of the two JSONL files")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--lm-eval", default="lm_eval", help="the harness's command")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32])
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    (out / "tasks").mkdir(parents=True)
    write_tasks(arguments.text, out)
    print_machine()
    table = []
    for size in arguments.batch_sizes:
        theirs = run_command(
            arguments.lm_eval, "--model", "hf", "--model_args", f"pretrained={MODEL},dtype=float32",
            "--tasks", "local_piqa,local_lambada", "--include_path", out / "tasks",
            "--device", "cpu",
            "--batch_size", size, "--log_samples", "--output_path", out / f"theirs-{size}",
        )  # fmt: skip
        commands = [
            shlex.join(
                [f"task={task}", f"model={MODEL}", f"data={out / name}.jsonl", f"batch_size={size}"]
            )
            for name, task in OUR_TASKS.items()
        ]
        answers = out / f"ours-{size}.json"
        ours = run_command(sys.executable, HELPERS / "baseline_only.py", answers, *commands)
        agreeing = 0
        for name, counts in zip(OUR_TASKS, json.loads(answers.read_text()), strict=True):
            with next((out / f"theirs-{size}").rglob(f"samples_local_{name}*")).open() as log:
                agreeing += sum(
                    counts[str(s["doc"]["id"])]["counts"][0] == s["acc"]
                    for s in map(json.loads, log)
                )
        table.append([size, round(theirs.cpu_seconds), round(ours.cpu_seconds), agreeing])
        print(table[-1], file=sys.stderr)
    print_table(["batch size", "harness, CPU s", "our baseline, CPU s", "items that agree"], table)
    print(f"best against best: {min(r[2] for r in table) / min(r[1] for r in table):.2f}")


if __name__ == "__main__":
    main()
