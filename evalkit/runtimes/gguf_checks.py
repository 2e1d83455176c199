"""Compares what a GGUF file says of its text with the model's tokenizer, which evalkit uses."""

from collections.abc import Iterator
from typing import Any

import jinja2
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
    faults = [*_compare_templates(engine, tokenizer), *_compare_ends(engine, tokenizer, end_tokens)]
    if _tokenize(engine, _PROBE) != tokenizer(_PROBE).input_ids:
        problem = "splits or opens a text otherwise than the model's tokenizer"
        faults.append((problem, "convert the model again with a current llama.cpp"))
    return [
        obstacle(f"the file {problem}, and a server would follow the file", remedy)
        for problem, remedy in faults
    ]


def _compare_templates(engine: Engine, tokenizer: Any) -> Iterator[tuple[str, str]]:
    """Yield a problem and its remedy for each template that differs. Tools may have their own."""
    templates = tokenizer.chat_template or ""
    templates = templates if isinstance(templates, dict) else {"default": templates}
    for name, ending, what in (("default", "", ""), ("tool_use", ".tool_use", " for tools")):
        stored = engine.metadata(f"tokenizer.chat_template{ending}") or ""
        remedy = "write the model's into it with gguf-new-metadata"
        if not stored and templates.get(name):
            yield f"has no chat template{what}", remedy
        elif stored.strip() != templates.get(name, "").strip():
            yield f"has another chat template{what} than the model", f"{remedy}, or {_USE_FILES}"


def _compare_ends(engine: Engine, tokenizer: Any, listed: list[int]) -> Iterator[tuple[str, str]]:
    ends = [token for token in (*listed, tokenizer.eos_token_id) if token is not None]
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    for kind in ("eos", "eot", "eom"):
        key, allowed = (
            f"tokenizer.ggml.{kind}_token_id",
            {*ends, *(special if kind != "eos" else ())},
        )
        if ends and (stored := int(engine.metadata(key) or ends[0])) not in allowed:
            problem = f"ends a text at {_spell(engine, stored)}"
            yield (
                f"{problem}, and the model at {_spell(engine, ends[0])}",
                f"set its {key} to {ends[0]}",
            )
            return
    # A checkpoint may list end tokens that it never writes, such as the start of a turn.
    ending = _find_answer_ending(tokenizer)
    for token in listed:
        is_written = token == tokenizer.eos_token_id or ending.startswith(_spell(engine, token))
        if is_written and not engine.ends_text(token):
            remedy = f"set its tokenizer.ggml.eot_token_id to {token}"
            yield f"does not end a text at {_spell(engine, token)}, as the model does", remedy


def _find_answer_ending(tokenizer: Any) -> str:
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False).rpartition("So.")[2].lstrip()
    except (jinja2.TemplateError, TypeError, ValueError):
        return ""


def _spell(engine: Engine, token: int) -> str:
    if not 0 <= token < engine.width:
        return "no token"
    return llama_cpp.llama_vocab_get_text(engine.vocabulary, token).decode(errors="replace")


def _tokenize(engine: Engine, text: str) -> list[int]:
    data = text.encode()
    tokens: Any = (llama_cpp.llama_token * (room := 2 * len(data)))()
    count = llama_cpp.llama_tokenize(engine.vocabulary, data, len(data), tokens, room, True, False)
    return tokens[:count]
