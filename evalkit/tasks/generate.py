"""Free generation, by a seq2seq or a causal model."""

import functools
from dataclasses import replace
from typing import Annotated, Any, Literal, TypedDict

import transformers
from pydantic import Field

from evalkit.data.conversations import split_answer
from evalkit.data.sample import BadRowError, Sample
from evalkit.errors import EvalkitError
from evalkit.runtimes.runtime import Generation, Runtime
from evalkit.runtimes.sampling import Sampling
from evalkit.runtimes.torch_model import NEUTRAL
from evalkit.scoring.json_answers import json_counter
from evalkit.scoring.normalizers import find_normalizer
from evalkit.scoring.tool_calls import find_calls, spell_calls
from evalkit.tasks.call_reader import CallReader
from evalkit.tasks.chat_answers import write_answers
from evalkit.tasks.chat_template import ChatTemplate
from evalkit.tasks.sampling_keys import MinP, Repeats, SamplingKeys, Temperature, TopK, TopP
from evalkit.tasks.task import Inputs, Prediction, Setting, perturb
from evalkit.tasks.text import TextTask, arrange_each, causal_model_class, read_prompt, unescape
from evalkit.tasks.thoughts import ThinkEnd, Thoughts


class DecodingRules(TypedDict):
    stop: list[str]
    limit: int  # new tokens
    beams: int
    sampling: Sampling | None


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
        think_end_token: ThinkEnd = "auto",
        temperature: Temperature = None,
        top_p: TopP = None,
        top_k: TopK = None,
        min_p: MinP = None,
        repeats: Repeats = None,
        schema: str | None = None,
    ) -> None:
        super().__init__(setting)
        self._is_causal = not self.config.is_encoder_decoder
        self.model_class = (
            causal_model_class(self.config)
            if self._is_causal
            else transformers.AutoModelForSeq2SeqLM
        )
        self._prompt, self.normalize = read_prompt(prompt, "input"), find_normalizer(normalizer)
        self._chat = None
        if self.tokenizer.chat_template if chat == "auto" else chat:
            self._chat = ChatTemplate(self.tokenizer, system, chat_options, "set chat=false")
        elif system or chat_options:
            raise EvalkitError("system and chat_options need a chat template: use prompt= instead")
        if stop == "auto":  # a base model never ends of its own accord
            stop = ["\n"] if self._is_causal and not self._chat else None
        self._stop = [unescape(text) for text in stop or [] if text]
        self._beams, self._limit = beams, max_new_tokens
        self._keys = SamplingKeys(temperature, top_p, top_k, min_p, repeats)
        self._sampling = self._keys.settle(setting.job, beams, {})
        if schema:
            self.score = json_counter(schema)
        self._calls = None
        if setting.metric == "tool_calls":
            self._calls = CallReader(
                self.tokenizer, self.config, self._chat, setting.job.has_server
            )
        # Does the tokenizer's end token count too, where the checkpoint does not list it?
        self._adds_tokenizer_end = True
        self._set_end_tokens(self.read_end_tokens())
        # A causal model goes on from the last position, so the padding goes first.
        self.tokenizer.padding_side = "left" if self._is_causal else "right"
        self.expect_thoughts(think_end_token, self._chat)

    def expect_thoughts(self, end: ThinkEnd, template: ChatTemplate | None) -> None:
        source, prompt = (template.source, template.example_prompt()) if template else ("", "")
        self._thoughts = Thoughts(self.tokenizer, end, source, self.encode(prompt))

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        seed, copies = self.setting.job.data.seed, []
        for sample in arrange_each(samples, self._arrange):
            copies += self._keys.repeat(sample, self._rules(sample.input)["sampling"], seed)
        return copies

    def adapt(self, model: Any) -> None:
        self._set_end_tokens(model.generation_config.eos_token_id)

    def match(self, baseline: Any) -> None:
        """Let a checkpoint that has lost an end token run on, as it would when it is served."""
        self._adds_tokenizer_end = baseline.tokenizer.eos_token_id not in baseline._listed_ends
        self._set_end_tokens(self._listed_ends)

    def _set_end_tokens(self, ends: list[int] | int | None) -> None:
        self._listed_ends: list[Any] = ends if isinstance(ends, list) else [ends]
        added = self.tokenizer.eos_token_id if self._adds_tokenizer_end else None
        self.end_tokens = sorted({end for end in (*self._listed_ends, added) if end is not None})

    def prepare(self, samples: list[Sample]) -> Inputs:
        rows = [{"input_ids": sample.input["tokens"]} for sample in samples]
        batch = dict(self.tokenizer.pad(rows, return_tensors="pt", return_attention_mask=True))
        return batch | {"seeds": [sample.input.get("seed", 0) for sample in samples]}

    def ask(self, runtime: Runtime, batch: Inputs) -> Any:
        return runtime.generate(self._request(batch))

    def warm_up(self, runtime: Runtime, batch: Inputs, tokens: int | None = None) -> None:
        request = self._request(perturb(batch, self._unperturbed))
        limit = min(tokens or 8, request.max_new_tokens)
        if tokens:
            request = replace(request, min_new_tokens=limit, has_stopped=None)
        runtime.generate(replace(request, max_new_tokens=limit))

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        predictions, (rows, most_tokens), stops = [], output, self._rules(batch)["stop"]
        limits = most_tokens if isinstance(most_tokens, list) else [most_tokens] * len(rows)
        for sample, row, limit in zip(samples, rows.tolist(), limits, strict=True):
            size = next((i for i, token in enumerate(row) if token in self.end_tokens), len(row))
            while size and row[size - 1] == self.tokenizer.pad_token_id and stops:
                size -= 1
            reply = self._thoughts.split(row[:size], sample.input["tokens"], size >= limit)
            text, stopped = self.cut(reply.text, [] if reply.is_in_thought else stops)
            runaway = not stopped and size >= limit
            written = len(self.tokenizer.decode(row[:size]))
            prediction = Prediction(text, size, runaway, written=written)
            # With no labels, two blank answers would agree, so the thoughts are compared.
            if reply.is_in_thought and not self._compares_sides:
                prediction = replace(prediction, value="", text=text)
            elif self._calls:
                calls = self._calls.read(row[:size], sample.input, self._thoughts.remove)
                prediction = replace(prediction, value=calls, text=text)
            predictions.append(prediction)
        return predictions

    @property
    def _compares_sides(self) -> bool:
        return self.setting.metric == "flips" or self.setting.job.data.reference == "baseline"

    def cut(self, text: str, stops: list[str]) -> tuple[str, bool]:
        """Return the text up to the first stop string, and whether there was one."""
        text = self.trim(text)
        ends = [text.index(stop) for stop in stops if stop in text]
        return self.trim(text[: min(ends, default=None)], is_cut=True), bool(ends)

    def trim(self, text: str, is_cut: bool = False) -> str:
        """Strip white space, but at the end only once cut: a line break may be a stop string."""
        return text.strip() if is_cut else text.lstrip()

    def work(self, samples: list[Sample], predictions: list[Prediction]) -> float:
        return sum(prediction.tokens for prediction in predictions)

    def describe(self) -> dict[str, Any]:
        decoding: dict[str, Any] = dict(NEUTRAL, num_beams=self._beams, max_new_tokens=self._limit)
        if ends := list(self.end_tokens):
            decoding |= {"eos_token_id": ends, "pad_token_id": self.tokenizer.pad_token_id}
        facts = {"decoding": decoding, "chat": bool(self._chat), "stop": self._stop}
        if self._sampling:
            decoding |= self._sampling.generate_options()
            facts["repeats"] = self._keys.repeats or 1
        if self._thoughts.is_expected:
            facts["think_end_token"] = self._thoughts.end
        return super().describe() | facts

    def _rules(self, batch: Inputs) -> DecodingRules:
        return batch.get("rules") or DecodingRules(
            stop=self._stop, limit=self._limit, beams=self._beams, sampling=self._sampling
        )

    def _request(self, batch: Inputs) -> Generation:
        rules = self._rules(batch)
        inputs = {name: value for name, value in batch.items() if name not in ("rules", "seeds")}
        stopped = functools.partial(self._has_stopped, rules["stop"]) if rules["stop"] else None
        ends, pad = list(self.end_tokens), self.tokenizer.pad_token_id
        greedy = Generation(inputs, rules["beams"], rules["limit"], ends, pad, stopped)
        return replace(greedy, stop=rules["stop"], sampling=rules["sampling"], seeds=batch["seeds"])

    def _has_stopped(self, stops: list[str], tokens: list[int]) -> bool:
        reply = self._thoughts.split(tokens)
        return not reply.may_be_thought and self.cut(reply.text, stops)[1]

    def _arrange(self, sample: Sample) -> Sample:
        given, references = sample.input["input"], sample.reference
        if isinstance(given, str):
            given = self._prompt(given)
        elif not self.setting.job.data.has_conversations:  # a user's YAML lists other columns
            given = split_answer(given)[0]
        if self._chat:
            turns, tools = self._chat.read(sample.input | {"input": given})
            tokens = self.encode(self._chat.render(turns, tools, add_generation_prompt=True))
            if (calls := sample.input.get("target")) and not self._calls:
                pairs = write_answers(self._chat, [*turns, self._chat.fit(calls[0])], tools)
                references = [self.cut(self._thoughts.split(self.encode(pairs[-2][1])).text, [])[0]]
        elif not isinstance(given, str):
            raise BadRowError("it is a conversation, and this model has no chat template")
        elif unread := [part for part in ("system", "tools") if part in sample.input]:
            raise BadRowError(f"without a chat template, set ignore_columns={unread[0]}")
        else:
            tokens = self.tokenizer(given, verbose=False).input_ids
        if isinstance(references, list):
            references = [*map(self._thoughts.remove, references)]
            if self._calls:
                references = [spell_calls(find_calls(text)) for text in references]
        if len(tokens) + (self._limit if self._is_causal else 0) > self.max_tokens:
            raise BadRowError(
                f"{len(tokens):,} tokens and max_new_tokens={self._limit} do not fit the model's "
                f"{self.max_tokens:,}"
            )
        # An unfinished thought is read in two ways, which must not share cached predictions.
        reading = "no labels" if self._compares_sides else None
        sample = replace(sample, variation=f"calls, {reading}" if self._calls else reading)
        given = {"tokens": tokens, "tools": sample.input.get("tools")}
        return replace(sample, input=given, reference=references, length=len(tokens))
