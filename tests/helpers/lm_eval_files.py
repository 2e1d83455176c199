"""Small local tasks and groups, written as lm-evaluation-harness reads them."""

import yaml
from support import SENTENCES, write_rows

WORDS = [sentence.split() for sentence in SENTENCES[:40]]
CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "start",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
}
LETTERS = CHOICE | {
    "doc_to_choice": ["a", "e", "o"],
    "description": "Each text goes on with a letter.\n\n",
    "fewshot_config": {"sampler": "first_n"},
}
FIRST_WORD = [{"function": "regex", "regex_pattern": r"(\w+)"}, {"function": "take_first"}]
TASKS = {
    "choose": CHOICE,
    "early": LETTERS,
    "late": LETTERS | {"description": "Another subject.\n\n"},
    "word": {"output_type": "loglikelihood", "doc_to_text": "start", "doc_to_target": " {{next}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "start",
        "doc_to_target": "next",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 6},
        "filter_list": [
            {"name": "whole", "filter": [{"function": "take_first"}]},
            {"name": "first-word", "filter": FIRST_WORD},
        ],
    },
    "pairs": CHOICE | {"metric_list": [{"metric": "mcc"}]},
    "unsaid": CHOICE
    | {"metric_list": [{"metric": "own", "aggregation": "mean"}], "process_results": "x"},
    "runs_code": CHOICE | {"unsafe_code": True},
}
GROUPS = {"subjects": ["early", "late"], "mixed": ["choose", "write"], "hides": ["runs_code"]}


def write_tasks(folder, wrong=()):
    """The rows that `wrong` numbers get other answers than their sentences have."""
    rows = []
    for number, words in enumerate(WORDS):
        choices = [" ".join(SENTENCES[number + shift].split()[3:7]) for shift in (50, 100)]
        choices.insert(number % 3, " ".join(words[3:7]))
        texts = {"start": " ".join(words[:3]), "next": words[3], "text": " ".join(words)}
        rows.append(texts | {"choices": choices, "gold": number % 3})
        if number in wrong:
            rows[-1] |= {"next": "never", "gold": (number + 1) % 3}
    folder.mkdir(exist_ok=True)
    files = {"test": str(write_rows(folder / "test.jsonl", rows[8:]))}
    files["train"] = str(write_rows(folder / "train.jsonl", rows[:8]))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": files}}
    source |= {"test_split": "test", "fewshot_split": "train"}
    for name, settings in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | source | settings))
    for name, members in GROUPS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"group": name, "task": members}))
    return folder
