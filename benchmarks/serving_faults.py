"""Variants that edit what SmolLM2 has written, as faults for `sampling.py` to catch."""

import zlib

import torch
import transformers


def rewrite(model, edit):
    """Make `generate` return `edit(prompt, answer)` in place of each row's first line."""
    tokenizer, generate = (
        transformers.AutoTokenizer.from_pretrained(model.name_or_path),
        model.generate,
    )

    def edited(input_ids, **options):
        rows, width = [], input_ids.shape[1]
        for tokens in generate(input_ids=input_ids, **options):
            prompt, answer = tokenizer.batch_decode([tokens[:width], tokens[width:]], True)
            line = edit(prompt, answer.partition("\n")[0])
            ending = "\n" if "\n" in answer else ""
            rows.append(torch.tensor(tokenizer(line + ending).input_ids, dtype=torch.long))
        padded = torch.nn.utils.rnn.pad_sequence(rows, True, tokenizer.eos_token_id)
        return torch.cat([input_ids, padded], dim=1)

    model.generate = edited


def unchanged(model):
    rewrite(model, lambda prompt, answer: answer)


def break_json(model):
    """One prompt in twenty loses its closing brace."""
    rewrite(model, lambda p, answer: answer if zlib.crc32(p.encode()) % 20 else answer.rstrip("} "))


def write_more(model):
    """Each answer is as valid as it was, and a quarter longer."""
    rewrite(model, lambda _, answer: answer.replace(":", ":" + " " * (len(answer) // 4), 1))
