"""What a harness task needs of the model: opening tokens, a tokenizer, and the end of a thought."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
import yaml
from support import plan, predict, write_rows

from evalkit.data.selection import select_samples
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.tasks.harness import HarnessLikelihood
from evalkit.tasks.task import Setting

GENERATING = {"output_type": "generate_until", "test_split": "test", "doc_to_text": "input"}


def write_task(settings):
    Path("tasks").mkdir(exist_ok=True)
    text = yaml.safe_dump({"task": "mine"} | GENERATING | settings)
    Path("tasks/mine.yaml").write_text(text.replace("FUNCTION", "!function"))
    return ["task=lm_eval:mine", "include_path=tasks"]


@pytest.mark.parametrize("opening", [["<x>"], ["<x>", "<y>"], ["<end>"]])
@pytest.mark.parametrize("bos", [None, "<x>"])
def test_a_text_opens_with_the_tokens_that_the_harness_gives_it(chat_model, opening, bos):
    from lm_eval.models.huggingface import HFLM

    tokenizer = transformers.AutoTokenizer.from_pretrained(shutil.copytree(chat_model, "model"))
    tokenizer.add_tokens(["<x>", "<y>"], special_tokens=True)
    words, marks = tokenizer.backend_tokenizer, [(t, tokenizer.vocab[t]) for t in opening]
    form = " ".join([*opening, "$A"])
    words.post_processor = tokenizers.processors.TemplateProcessing(form, special_tokens=marks)
    names = {"eos_token": "<end>", "bos_token": bos}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **names).save_pretrained("model")
    before, after = HFLM("./model", device="cpu")._encode_pair("The cat", " runs")
    task = HarnessLikelihood(Setting("model", "", torch.device("cpu"), torch.float32), True, False)
    assert task.encode_pair("The cat", " runs") == (before + after, len(after))
    assert before[: len(opening)] == [number for _, number in marks]


def test_a_task_sizes_its_documents_by_the_models_tokenizer_and_runs_none_of_its_code(chat_model):
    keys = write_task({"custom_dataset": "FUNCTION made.documents", "doc_to_target": "outputs"})
    Path("tasks/made.py").write_text(
        "import datasets\n"
        "from lm_eval.tasks.ruler.common_utils import get_tokenizer, resolve_tokenizer_name\n"
        "def documents(**metadata):\n"
        "    size = len(get_tokenizer(resolve_tokenizer_name(metadata)))\n"
        "    return {'test': datasets.Dataset.from_list([{'input': 'A', 'outputs': f'n{size}'}])}\n"
    )
    size = len(transformers.AutoTokenizer.from_pretrained(chat_model))
    (found,) = plan(*keys, f"model={chat_model}")
    file = Path(shutil.copytree(chat_model, "model"), "tokenizer_config.json")
    code = {"auto_map": {"AutoTokenizer": [None, "code.Mine"]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | code))
    Path("model/code.py").write_text("raise SystemExit('it ran')\n")
    samples = select_samples(
        replace(found.data, sized_by=found.data.sized_by | {"pretrained": "model"}), "cache"
    ).samples
    assert [sample.shown for sample in samples] == [f"A | n{size}"]


def test_a_thought_is_split_off_as_the_harness_does_it(chat_model, monkeypatch):
    from lm_eval.models.utils import postprocess_generated_text

    rows = write_rows("rows.jsonl", [{"input": "Which?", "target": "blue"}])
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}}
    keys = write_task(
        source | {"doc_to_target": "target", "generation_kwargs": {"until": ["\n\n"]}}
    )
    written = "red?\n\nno\n[done]\n\nblue\n\nor not"
    tokens = transformers.AutoTokenizer.from_pretrained(chat_model).encode(written)

    def generate(self, request):
        size = next(n for n in range(len(tokens) + 1) if request.has_stopped(tokens[:n]))
        return torch.tensor([tokens[:size]]), 99

    monkeypatch.setattr(TorchRuntime, "generate", generate)
    keys += [f"model={chat_model}", "max_new_tokens=40"]
    (scored,) = predict(*keys, "think_end_token='[done]'")[0].values()
    assert scored["value"] == postprocess_generated_text(written, ["\n\n"], "[done]") == "blue"
    assert scored["counts"] == [1, 1]
