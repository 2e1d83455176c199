"""A text's vector, as the model's sentence-transformers files say."""

import json
from pathlib import Path
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from evalkit.errors import EvalkitError
from evalkit.runtimes.runtime import Forward, Runtime
from evalkit.tasks.task import Inputs, Setting
from evalkit.tasks.text import TextTask, unescape

Pooling = Literal["auto", "mean", "cls", "max", "lasttoken"]
_OLDER_MODES = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}


class EmbeddingTask(TextTask):
    model_class = transformers.AutoModel
    unit = "texts"
    unused_weights = (*TextTask.unused_weights, "pooler.dense.weight", "pooler.dense.bias")

    def __init__(self, setting: Setting, pooling: Pooling) -> None:
        super().__init__(setting)
        modules = {
            own["type"].rpartition(".")[2]: own["path"] for own in self._read("modules.json")
        }
        for name in modules.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise EvalkitError(f"this embedder has a {name} module, which evalkit cannot run")
        pooler = self._read(f"{modules.get('Pooling', '1_Pooling')}/config.json")
        self._pooling = _read_mode(pooler) if pooling == "auto" else pooling
        self._pools_prompt = pooler.get("include_prompt", True)
        self._settings = self._read("config_sentence_transformers.json")
        measure = self._settings.get("similarity_fn_name") or "cosine"
        self._normalizes = "Normalize" in modules or measure == "cosine"
        if measure != "dot" and not self._normalizes:
            raise EvalkitError(f"this embedder compares by {measure}, and evalkit by cosine or dot")
        texts = self._read("sentence_bert_config.json")
        self._lowers = texts.get("do_lower_case", False)
        longest = texts.get("max_seq_length") or self.tokenizer.model_max_length
        self._max_length = min(longest, self.max_tokens)

    def find_prompt(self, given: str, *names: str) -> str:
        """For `auto`, the first of these prompts that the model has, or its default one."""
        if given != "auto":
            return unescape(given)
        prompts = self._settings.get("prompts") or {}
        wanted = *names, self._settings.get("default_prompt_name")
        return next((prompts[name] for name in wanted if prompts.get(name)), "")

    def tokenize(self, texts: list[str], prompt: str) -> Inputs:
        def encode(own: list[str], **options: Any) -> Any:
            own = [text.lower() for text in own] if self._lowers else own
            return self.tokenizer(own, truncation=True, max_length=self._max_length, **options)

        inputs = encode([prompt + text for text in texts], padding=True, return_tensors="pt")
        pooled = inputs["attention_mask"].clone()
        if prompt and not self._pools_prompt:
            (tokens,) = encode([prompt]).input_ids
            pooled[:, : len(tokens) - (tokens[-1] in self.tokenizer.all_special_ids)] = 0
        return {"inputs": dict(inputs), "pooled": pooled}

    def is_cut(self, text: str) -> bool:
        return len(self.tokenizer(text, verbose=False).input_ids) > self._max_length

    def embed(self, runtime: Runtime, texts: Inputs) -> Tensor:
        (states,) = runtime.forward(Forward(texts["inputs"], ("last_hidden_state",)))
        vectors = self._pool(states, texts["pooled"])[:, : self._settings.get("truncate_dim")]
        return (F.normalize(vectors, dim=-1) if self._normalizes else vectors).cpu()

    def logits_of(self, inputs: dict[str, Any], output: Any) -> dict[str, Tensor]:
        """Vectors at unit variance, whose KL is about one less their cosine."""
        vectors = self._pool(output.last_hidden_state, inputs["attention_mask"])
        return {"logits": F.normalize(vectors, dim=-1) * vectors.shape[-1] ** 0.5}

    def describe(self) -> dict[str, Any]:
        facts = self._pooling, self._normalizes, self._max_length
        return dict(zip(("pooling", "normalized", "max_length"), facts, strict=True))

    def _pool(self, states: Tensor, mask: Tensor) -> Tensor:
        states, rows = states.float(), torch.arange(len(mask), device=mask.device)
        if self._pooling == "cls":
            return states[rows, mask.argmax(dim=1)]
        if self._pooling == "lasttoken":
            return states[rows, -1 - mask.flip(1).argmax(dim=1)]
        if self._pooling == "max":
            return states.masked_fill(mask[..., None] == 0, -torch.inf).amax(dim=1)
        return states.masked_fill(mask[..., None] == 0, 0).sum(1) / mask.sum(1, True).clamp_min(1)

    def _read(self, name: str) -> Any:
        path = Path(self.setting.folder, name)
        return json.loads(path.read_bytes()) if path.is_file() else {}


def _read_mode(pooler: dict[str, Any]) -> str:
    start = "pooling_mode_"
    flags = [key.removeprefix(start) for key, on in pooler.items() if key.startswith(start) and on]
    modes = pooler.get("pooling_mode") or [_OLDER_MODES.get(flag, flag) for flag in flags]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in (known := get_args(Pooling)[1:]):
        said = (
            f"pools by {mode}" if mode else "has no sentence-transformers files to say how it pools"
        )
        raise EvalkitError(f"this model {said}: set pooling= to one of {', '.join(known)}")
    return mode
