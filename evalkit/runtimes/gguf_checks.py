"""Compares what a GGUF file says of its text with the model's tokenizer, which evalkit uses."""

from typing import Any

import llama_cpp

from evalkit.errors import EvalkitError
from evalkit.gate.reasons import obstacle
from evalkit.runtimes.llama_engine import Engine

# Pre-tokenizers differ in how they split digits, contractions, punctuation and line breaks.
_PROBE = 'It\'s 1234567 o\'clock, and THEY\'RE late!\n\nSee {"price": 3.50, "ids": [10, 200]}.'
_OTHER_MODEL = "give model= the checkpoint that the file was made from"
_USE_FILES = "to judge the file's own, give model= a copy of the checkpoint that has it"


def refuse_other_vocabulary(engine: Engine, tokenizer: Any, name: str) -> None:
    """Raise unless each of the model's token numbers means the same in the file."""
    if llama_cpp.llama_model_has_encoder(engine.model) or (
        engine.metadata("{}.attention.causal") == "false"
    ):
        raise EvalkitError(f"{name} holds no causal language model: use another variant")
    vocabulary = tokenizer.get_vocab()
    # A tokenizer may list a few special tokens that its model has no weights for.
    if tokenizer.vocab_size > engine.width:
        raise EvalkitError(
            f"{name} has {engine.width:,} tokens, and the model {len(vocabulary):,}: {_OTHER_MODEL}"
        )
    for token, number in sorted(vocabulary.items(), key=lambda pair: pair[1]):
        if number < engine.width and (found := _spell(engine, number)) != token:
            # Converters store an added token as the text that it decodes to.
            forms = token, tokenizer.decode([number])
            if found.replace("▁", " ") not in (form.replace("▁", " ") for form in forms):
                raise EvalkitError(
                    f"token {number:,} is {found[:30]!r} in {name}, and {token[:30]!r} in the "
                    f"model: {_OTHER_MODEL}"
                )


def find_serving_faults(engine: Engine, tokenizer: Any, end_tokens: list[int]) -> list[str]:
    """Return how a server, which goes by the file, would read or end a text otherwise."""
    faults = []
    template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    if (stored := engine.metadata("tokenizer.chat_template") or "").strip() != template.strip():
        problem = "has another chat template than the model" if stored else "has no chat template"
        remedy = "write the model's into it with gguf-new-metadata"
        faults.append((problem, f"{remedy}, or {_USE_FILES}" if stored else remedy))
    ends = [token for token in (*end_tokens, tokenizer.eos_token_id) if token is not None]
    end = llama_cpp.llama_vocab_eos(engine.vocabulary)
    missed = [token for token in end_tokens if not engine.ends_text(token)]
    if missed or (ends and end not in ends):
        wanted = (missed or ends)[0]
        problem = f"ends a text at {_spell(engine, end)}, and the model at {_spell(engine, wanted)}"
        key = "eot" if end in ends else "eos"
        faults.append((problem, f"set its tokenizer.ggml.{key}_token_id to {wanted}"))
    if _tokenize(engine, _PROBE) != tokenizer(_PROBE).input_ids:
        problem = "splits or opens a text otherwise than the model's tokenizer"
        faults.append((problem, "convert the model again with a current llama.cpp"))
    return [
        obstacle(f"the file {problem}, and a server would follow the file", remedy)
        for problem, remedy in faults
    ]


def _spell(engine: Engine, token: int) -> str:
    if not 0 <= token < engine.width:
        return "no token"
    return llama_cpp.llama_vocab_get_text(engine.vocabulary, token).decode(errors="replace")


def _tokenize(engine: Engine, text: str) -> list[int]:
    data = text.encode()
    tokens: Any = (llama_cpp.llama_token * (room := 2 * len(data)))()
    count = llama_cpp.llama_tokenize(engine.vocabulary, data, len(data), tokens, room, True, False)
    return tokens[:count]
