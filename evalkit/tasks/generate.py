"""Free generation, by a seq2seq or a causal model."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import transformers
from pydantic import Field

from evalkit.data.sample import BadRowError, Sample
from evalkit.errors import EvalkitError
from evalkit.runtimes.runtime import Generation, Runtime
from evalkit.runtimes.torch_model import NEUTRAL
from evalkit.scoring.normalizers import find_normalizer
from evalkit.tasks.chat_template import ChatTemplate
from evalkit.tasks.task import Inputs, Prediction, Setting, disguise
from evalkit.tasks.text import TextTask, arrange_each, causal_model_class, read_prompt, unescape


class Generate(TextTask):
    unit = "generated tokens"
    decodes = True

    def __init__(
        self,
        setting: Setting,
        prompt: str,
        chat: Literal["auto"] | bool,
        stop: Literal["auto"] | list[str] | None,
        max_new_tokens: Annotated[int, Field(ge=1)],
        beams: Annotated[int, Field(ge=1)],
        normalizer: str,
        system: str | None = None,
        chat_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(setting)
        self._causal = not self.config.is_encoder_decoder
        self.model_class = (
            causal_model_class(self.config) if self._causal else transformers.AutoModelForSeq2SeqLM
        )
        self._prompt, self.normalize = read_prompt(prompt, "input"), find_normalizer(normalizer)
        self._chat = None
        if self.tokenizer.chat_template if chat == "auto" else chat:
            self._chat = ChatTemplate(self.tokenizer, system, chat_options, "set chat=false")
        elif system or chat_options:
            raise EvalkitError("system and chat_options need a chat template: use prompt= instead")
        if stop == "auto":  # a base model never ends of its own accord
            stop = ["\n"] if self._causal and not self._chat else None
        self._stop = [unescape(text) for text in stop or [] if text]
        self._beams, self._limit = beams, max_new_tokens
        # Does the tokenizer's end token count too, where the checkpoint does not list it?
        self._adds_end = True
        self._note_ends(self.read_end_tokens())
        # A causal model goes on from the last position, so the padding goes first.
        self.tokenizer.padding_side = "left" if self._causal else "right"

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        return arrange_each(samples, self._arrange)

    def adapt(self, model: Any) -> None:
        self._note_ends(model.generation_config.eos_token_id)

    def match(self, baseline: Any) -> None:
        """A checkpoint that has lost an end token runs on when it is served, and so does here."""
        self._adds_end = baseline.tokenizer.eos_token_id not in baseline._listed_ends
        self._note_ends(self._listed_ends)

    def _note_ends(self, ends: list[int] | int | None) -> None:
        self._listed_ends: list[Any] = ends if isinstance(ends, list) else [ends]
        added = self.tokenizer.eos_token_id if self._adds_end else None
        self.end_tokens = sorted({end for end in (*self._listed_ends, added) if end is not None})

    def prepare(self, samples: list[Sample]) -> Inputs:
        rows = [{"input_ids": sample.input["tokens"]} for sample in samples]
        return dict(self.tokenizer.pad(rows, return_tensors="pt", return_attention_mask=True))

    def ask(self, runtime: Runtime, batch: Inputs) -> Any:
        return runtime.generate(self._request(batch))

    def warm_up(self, runtime: Runtime, batch: Inputs, tokens: int | None = None) -> None:
        request = self._request(disguise(batch, self._undisguised))
        most = min(tokens or 8, request.max_new_tokens)
        if tokens:
            request = replace(request, min_new_tokens=most, has_stopped=None)
        runtime.generate(replace(request, max_new_tokens=most))

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        predictions, (rows, most), stops = [], output, self._rules(batch)["stop"]
        limits = most if isinstance(most, list) else [most] * len(rows)
        for row, limit in zip(rows.tolist(), limits, strict=True):
            size = next((i for i, token in enumerate(row) if token in self.end_tokens), len(row))
            while size and row[size - 1] == self.tokenizer.pad_token_id and stops:
                size -= 1
            text, stopped = self.cut(row[:size], stops)
            runaway = not stopped and size >= limit
            predictions.append(Prediction(text, size, runaway))
        return predictions

    def cut(self, tokens: list[int], stops: list[str]) -> tuple[str, bool]:
        """The text up to the first stop string, and whether there was one."""
        text = self.trim(self.tokenizer.decode(tokens, skip_special_tokens=True))
        ends = [text.index(stop) for stop in stops if stop in text]
        return self.trim(text[: min(ends, default=None)], is_cut=True), bool(ends)

    def trim(self, text: str, is_cut: bool = False) -> str:
        """Until it is cut, its last line break may be a stop string."""
        return text.strip() if is_cut else text.lstrip()

    def work(self, samples: list[Sample], predictions: list[Prediction]) -> float:
        return sum(prediction.tokens for prediction in predictions)

    def describe(self) -> dict[str, Any]:
        decoding: dict[str, Any] = NEUTRAL | {
            "num_beams": self._beams,
            "max_new_tokens": self._limit,
        }
        if ends := list(self.end_tokens):
            decoding |= {"eos_token_id": ends, "pad_token_id": self.tokenizer.pad_token_id}
        facts = {"decoding": decoding, "chat": bool(self._chat), "stop": self._stop}
        return super().describe() | facts

    def _rules(self, batch: Inputs) -> dict[str, Any]:
        """A batch may bring its own."""
        return batch.get("rules") or {
            "stop": self._stop,
            "limit": self._limit,
            "beams": self._beams,
        }

    def _request(self, batch: Inputs) -> Generation:
        rules, inputs = self._rules(batch), {k: v for k, v in batch.items() if k != "rules"}
        stopped = (lambda tokens: self.cut(tokens, rules["stop"])[1]) if rules["stop"] else None
        marks = list(self.end_tokens), self.tokenizer.pad_token_id
        return Generation(
            inputs, rules["beams"], rules["limit"], *marks, stopped, stop=rules["stop"]
        )

    def _arrange(self, sample: Sample) -> Sample:
        given = sample.input["input"]
        if self._chat:
            if isinstance(given, str):
                given = [{"role": "user", "content": self._prompt(given)}]
            tokens = self.encode(self._chat.render(given, add_generation_prompt=True))
        elif isinstance(given, str):
            tokens = self.tokenizer(self._prompt(given), verbose=False).input_ids
        else:
            raise BadRowError("it is a conversation, and this model has no chat template")
        if len(tokens) + self._limit * self._causal > self.max_tokens:
            raise BadRowError(
                f"{len(tokens):,} tokens and max_new_tokens={self._limit} do not fit the model's "
                f"{self.max_tokens:,}"
            )
        return replace(sample, input={"tokens": tokens}, length=len(tokens))
