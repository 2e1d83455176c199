"""Holds what the text tasks share: the tokenizer and prompts."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from evalkit.data.sample import BadRowError, Sample
from evalkit.data.selection import describe_problems
from evalkit.errors import EvalkitError
from evalkit.runtimes.runtime import read_end_tokens
from evalkit.tasks.task import Setting, Task

_UNLIMITED = 1 << 30


class TextTask(Task):
    # The key that cuts texts short of the model's context, with its value.
    cut_at: str | None = None

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.config = setting.load(transformers.AutoConfig)
        self.tokenizer = setting.load(transformers.AutoTokenizer)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.tokenizer.padding_side = "right"
        # A model that can also see or hear keeps its language model's limits apart.
        self.text_config = getattr(self.config, "text_config", None) or self.config
        limit = getattr(self.text_config, "max_position_embeddings", None)
        if self.config.model_type == "xlnet":
            raise EvalkitError("XLNet needs its padding on the left, which evalkit does not do")
        self.max_tokens: int = limit or _UNLIMITED
        self._unperturbed = self.tokenizer.all_special_ids
        tokens, plain = self.tokenizer("a").input_ids, self.encode("a")
        starts = (n for n in range(len(tokens)) if tokens[n : n + len(plain)] == plain)
        # What this model expects before any text.
        self.opening: list[int] = tokens[: next(starts, 0)]

    def limit_length(self, max_length: int | None) -> int:
        """Return the most tokens to read, and note if the key and not the model sets that."""
        if not max_length or max_length >= self.max_tokens:
            return self.max_tokens
        self.cut_at = f"max_length={max_length}"
        return max_length

    def describe(self) -> dict[str, Any]:
        return {"cut_at": self.cut_at} if self.cut_at else {}

    def read_end_tokens(self) -> list[int]:
        return read_end_tokens(self.setting.folder, self.setting.load)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def open(self, tokens: list[int]) -> list[int]:
        """Put the opening tokens first, unless a chat template has written them."""
        is_open = tokens[: len(self.opening)] == self.opening
        if is_open or tokens[:1] == [self.tokenizer.bos_token_id]:
            return tokens
        return self.opening + tokens


def causal_model_class(config: Any) -> Any:
    """Return the Auto class to load. Some vision models have none for text alone."""
    with_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if with_images and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def arrange_each(samples: list[Sample], arrange: Callable[[Sample], Sample]) -> list[Sample]:
    arranged, problems = [], []
    for sample in samples:
        try:
            arranged.append(arrange(sample))
        except BadRowError as error:
            problems.append(f"{sample.id}: {error}")
    if problems:
        raise EvalkitError(describe_problems(problems, ""))
    return arranged


def unescape(text: str) -> str:
    """Turn \\n and \\t, which a shell passes as two characters, into a line break and a tab."""
    return text.replace("\\n", "\n").replace("\\t", "\t")


def read_prompt(prompt: str, slot: str) -> Callable[[str], str]:
    if f"{{{slot}}}" not in prompt:
        raise EvalkitError(
            f"prompt must hold {{{slot}}}, where each sample's text goes; "
            f"to fill it from several columns, write columns.{slot}=FIRST+SECOND"
        )
    return lambda text: unescape(prompt).replace(f"{{{slot}}}", text)


def pad_right(rows: list[list[int]], value: int = 0) -> torch.Tensor:
    """Pad rows on the right. A causal model needs no mask, as no real token sees the padding."""
    width = max(map(len, rows))
    return torch.tensor([row + [value] * (width - len(row)) for row in rows])
