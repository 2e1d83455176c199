"""Embeds texts as the model's sentence-transformers files say."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from evalkit.errors import EvalkitError
from evalkit.runtimes.runtime import Forward, Runtime
from evalkit.tasks.embedder_files import read_embedder_files
from evalkit.tasks.task import Inputs, Setting
from evalkit.tasks.text import TextTask, unescape
from evalkit.text import count_common

Pooling = Literal["auto", "mean", "cls", "max", "lasttoken"]
_OLDER_MODES = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}


@dataclass(frozen=True)
class Prompt:
    text: str
    # "query" or "document". Each may have a length of its own, and a template may read it.
    role: str | None


class EmbeddingTask(TextTask):
    model_class = transformers.AutoModel
    unit = "texts"
    unused_weights = (*TextTask.unused_weights, "pooler.dense.weight", "pooler.dense.bias")

    def __init__(self, setting: Setting, pooling: Pooling) -> None:
        super().__init__(setting)
        files = read_embedder_files(Path(setting.folder))
        self._settings, self._text_settings = files.model, files.transformer
        self._pooling = _read_pooling_mode(files.pooling) if pooling == "auto" else pooling
        measure = self._settings.get("similarity_fn_name") or "cosine"
        self._has_normalize, self._is_cosine = files.normalizes, measure == "cosine"
        # Between unit vectors, distance ranks as cosine does.
        if measure == "euclidean" and (not files.normalizes or self._settings.get("truncate_dim")):
            raise EvalkitError(f"this embedder compares by {measure}, and evalkit by cosine or dot")
        self._processing = files.transformer.get("processing_kwargs") or {}
        self._chat = (files.transformer.get("modality_config") or {}).get("message")
        self._lowercases = files.transformer.get("do_lower_case", False)
        if self._chat and (self._lowercases or "format" not in self._chat):
            raise EvalkitError(
                "evalkit follows an embedder's chat template only without do_lower_case, and with "
                "modality_config.message.format: save it again with sentence-transformers"
            )
        # sentence-transformers cannot tell a prompt's tokens from a template's, and pools them all.
        self._pools_prompt = files.pooling.get("include_prompt", True) or bool(self._chat)

    def find_prompt(self, given: str, *names: str) -> Prompt:
        """Return the given prompt, or for `auto` the first of `names` that the model has.

        Failing those, `auto` is its default prompt. The first name is the role of the texts.
        """
        prompts = self._settings.get("prompts") or {}
        wanted = *names, self._settings.get("default_prompt_name")
        saved = next((prompts[name] for name in wanted if name in prompts), None) or ""
        return Prompt(saved if given == "auto" else unescape(given), names[0] if names else None)

    def tokenize(self, texts: list[str], prompt: Prompt) -> Inputs:
        cut = {"truncation": True, "max_length": self._max_length(prompt.role)}
        inputs = self._encode(texts, prompt, padding=True, return_tensors="pt", **cut)
        pooled = inputs["attention_mask"].clone()
        if self._chat and (ending := self._template_suffix(prompt)[-cut["max_length"] :]):
            # A text that is cut keeps the template's last tokens, which the model may pool.
            for row in (pooled.sum(dim=1) == cut["max_length"]).nonzero().flatten():
                inputs["input_ids"][row, -len(ending) :] = torch.tensor(ending)
        if prompt.text and not self._pools_prompt:
            (tokens,) = self._encode([""], prompt, **cut).input_ids
            pooled[:, : len(tokens) - (tokens[-1] in self.tokenizer.all_special_ids)] = 0
        return {"inputs": dict(inputs), "pooled": pooled}

    def is_cut(self, text: str, prompt: Prompt) -> bool:
        (tokens,) = self._encode([text], prompt, verbose=False).input_ids
        return len(tokens) > self._max_length(prompt.role)

    def embed(self, runtime: Runtime, texts: Inputs) -> Tensor:
        (states,) = runtime.forward(Forward(texts["inputs"], ("last_hidden_state",)))
        vectors = self._pool(states, texts["pooled"])
        if self._has_normalize:
            vectors = F.normalize(vectors, dim=-1)
        vectors = vectors[:, : self._settings.get("truncate_dim")]
        return (F.normalize(vectors, dim=-1) if self._is_cosine else vectors).cpu()

    def logits_of(self, inputs: dict[str, Any], output: Any) -> dict[str, Tensor]:
        """Return the vectors at unit variance, so that their KL is about one less their cosine."""
        vectors = self._pool(output.last_hidden_state, inputs["attention_mask"])
        return {"logits": F.normalize(vectors, dim=-1) * vectors.shape[-1] ** 0.5}

    def describe(self) -> dict[str, Any]:
        normalized, max_length = self._has_normalize or self._is_cosine, self._max_length(None)
        return {"pooling": self._pooling, "normalized": normalized, "max_length": max_length}

    def _max_length(self, role: str | None) -> int:
        longest = (
            (self._processing.get("text") or {}).get("max_length")
            or self._text_settings.get(f"{role}_length")
            or self._text_settings.get("max_seq_length")
            or self.tokenizer.model_max_length
        )
        return min(longest, self.max_tokens)

    def _encode(self, texts: list[str], prompt: Prompt, **options: Any) -> Any:
        if self._chat:
            rendered = [self._render(text, prompt) for text in texts]
            return self.tokenizer(rendered, add_special_tokens=False, **options)
        texts = [prompt.text + text for text in texts]
        return self.tokenizer([*map(str.lower, texts)] if self._lowercases else texts, **options)

    def _render(self, text: str, prompt: Prompt) -> str:
        """Apply the chat template, with the prompt as a system turn and the text as a user's."""
        turns: dict[str, Any] = {"system": prompt.text} if prompt.text else {}
        turns["user"] = text
        if self._chat and self._chat["format"] == "structured":
            turns = {role: [{"type": "text", "text": part}] for role, part in turns.items()}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        options = {"task": prompt.role} if prompt.role else {}
        options |= self._processing.get("chat_template") or {}
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _template_suffix(self, prompt: Prompt) -> list[int]:
        """Return the tokens that the chat template puts after any text."""
        first, second = self._encode(["0", "1 2 3 4"], prompt).input_ids
        count = count_common(first[::-1], second[::-1])
        return first[len(first) - count :] if count < min(len(first), len(second)) else []

    def _pool(self, states: Tensor, mask: Tensor) -> Tensor:
        states, rows = states.float(), torch.arange(len(mask), device=mask.device)
        if self._pooling == "cls":
            return states[rows, mask.argmax(dim=1)]
        if self._pooling == "lasttoken":
            return states[rows, -1 - mask.flip(1).argmax(dim=1)]
        if self._pooling == "max":
            return states.masked_fill(mask[..., None] == 0, -torch.inf).amax(dim=1)
        return states.masked_fill(mask[..., None] == 0, 0).sum(1) / mask.sum(1, True).clamp_min(1)


def _read_pooling_mode(pooler: dict[str, Any]) -> str:
    start = "pooling_mode_"
    flags = [key.removeprefix(start) for key, on in pooler.items() if key.startswith(start) and on]
    modes = pooler.get("pooling_mode") or [_OLDER_MODES.get(flag, flag) for flag in flags]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in (supported := get_args(Pooling)[1:]):
        unstated = "has no sentence-transformers files to say how it pools"
        problem = f"pools by {mode}" if mode else unstated
        raise EvalkitError(f"this model {problem}: set pooling= to one of {', '.join(supported)}")
    return mode
