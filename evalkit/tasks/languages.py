"""Chooses the language that Whisper is told for each clip: by a key, a column or detection."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError

# The data's languages are those that Whisper is this sure of in any of this many clips.
_SURE, _POLLED_CLIPS = 0.8, 16


class Languages:
    def __init__(self, folder: str, language: str) -> None:
        try:
            settings = transformers.GenerationConfig.from_pretrained(folder)
        except OSError:
            settings = None
        ids = getattr(settings, "is_multilingual", False) and getattr(settings, "lang_to_id", {})
        self._tokens = {name.strip("<|>"): token for name, token in (ids or {}).items()}
        self._given = None if language == "auto" else self._code(language, f"language={language}")
        # What was detected, by each clip's digest. Another checkpoint takes the baseline's.
        self.detected: dict[str, str] = {}

    def assign(
        self, samples: list[Sample], first_logits: Callable[[Sample], torch.Tensor]
    ) -> list[Sample]:
        """Return the samples, each with a `language` code in its input."""
        codes = [self._stated(sample) or self.detected.get(sample.digest) for sample in samples]
        if unknown := [sample for sample, code in zip(samples, codes, strict=True) if not code]:
            self._detect(unknown, first_logits)
        return [
            replace(sample, input=sample.input | {"language": code or self.detected[sample.digest]})
            for sample, code in zip(samples, codes, strict=True)
        ]

    def options(self, codes: list[str]) -> dict[str, Any]:
        """Return the arguments that tell Whisper's `generate` these languages."""
        if not self._tokens:
            return {}
        return {"language": codes if len(set(codes)) > 1 else codes[0], "task": "transcribe"}

    def defaults(self) -> dict[str, Any]:
        """Return the settings to ship. A service may hear other languages than the data has."""
        if not self._tokens:
            return {}
        return self.options([self._given]) if self._given else {"task": "transcribe"}

    def _stated(self, sample: Sample) -> str | None:
        if not (cell := sample.input.get("language")):
            return self._given or (None if self._tokens else "en")
        remedy = "columns.language=null ignores its column"
        where = f"the language {cell[:30]} of {sample.id} ({remedy})"
        if (code := self._code(cell, where)) != (self._given or code):
            raise EvalkitError(f"language={self._given} contradicts {where}: leave one out")
        return code

    def _code(self, name: str, where: str) -> str:
        plain = re.split(r"[-_]", name.lower())[0]  # zh-CN, en_US
        code = TO_LANGUAGE_CODE.get(plain, plain)
        if not self._tokens and code != "en":
            raise EvalkitError(f"{where} needs a multilingual Whisper checkpoint")
        if self._tokens and code not in self._tokens:
            raise EvalkitError(f"this Whisper does not know {where}: give a code such as en or de")
        return code

    def _detect(self, clips: list[Sample], first_logits: Callable[[Sample], torch.Tensor]) -> None:
        """Poll a few clips first: one language is usual, and a single clip is easily misheard."""
        names, tokens = list(self._tokens), list(self._tokens.values())

        def probabilities(clip: Sample) -> torch.Tensor:
            return first_logits(clip)[tokens].softmax(dim=0)

        poll = torch.stack([probabilities(clip) for clip in clips[:_POLLED_CLIPS]])
        spoken = sorted({int(poll.sum(dim=0).argmax()), *(poll > _SURE).nonzero()[:, 1].tolist()})
        for number, clip in enumerate(clips):
            best = spoken[0]
            if len(spoken) > 1:
                odds = poll[number] if number < len(poll) else probabilities(clip)
                best = int(odds.argmax()) if odds.max() > _SURE else spoken[odds[spoken].argmax()]
            self.detected[clip.digest] = names[best]
