"""Runs a task of lm-evaluation-harness, which builds the prompts and scores each document."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from lm_eval import utils
from lm_eval.models.utils import normalize_gen_kwargs
from pydantic import Field

from evalkit.data.conversations import Turns
from evalkit.data.harness_logs import LoggedMetric, read_counts
from evalkit.data.harness_scores import filters_of
from evalkit.data.harness_tasks import SEED, seeded, subtasks_of
from evalkit.data.sample import BadRowError, Sample
from evalkit.errors import EvalkitError, summarize
from evalkit.files import digest
from evalkit.gate.metrics import HARNESS, find_metric
from evalkit.scoring.evaluated_text import refusing_code
from evalkit.tasks.chat_template import ChatTemplate
from evalkit.tasks.generate import DecodingRules, Generate
from evalkit.tasks.likelihood import Continuations, name_choice
from evalkit.tasks.packing import Scored, shared_length
from evalkit.tasks.sampling_keys import (
    MinP,
    Repeats,
    SamplingKeys,
    Temperature,
    TopK,
    TopP,
    noise_seed,
)
from evalkit.tasks.task import Inputs, Prediction, Setting, Task
from evalkit.tasks.text import TextTask, arrange_each, unescape
from evalkit.tasks.thoughts import ThinkEnd

Count = Annotated[int, Field(ge=1)]
# Longer documents of a rolling perplexity would fill the memory with their logits.
_LONGEST_ROLLING = 1024


def harness_task(
    setting: Setting,
    shots: Annotated[int, Field(ge=0)] | None,
    chat: Literal["auto"] | bool,
    system: str | None,
    chat_options: dict[str, Any] | None,
    filter: str,
    max_length: Count | None,
    max_new_tokens: Count | None,
    share_prefix: bool,
    requests: str,
    score: str,
    think_end_token: ThinkEnd = "auto",
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    min_p: MinP = None,
    repeats: Repeats = None,
) -> Task:
    """Build the task. `requests` and `score` come from `choose_scoring`, not from the user."""
    task: HarnessGeneration | HarnessLikelihood
    keys = SamplingKeys(temperature, top_p, top_k, min_p, repeats)
    if requests == "generate_until":
        task = HarnessGeneration(setting, max_new_tokens, keys)
    elif keys != SamplingKeys() and not setting.job.criteria.suite:  # which sets them for all
        raise EvalkitError("this task generates no text: leave out the keys for sampling")
    else:
        task = HarnessLikelihood(setting, share_prefix, requests == "loglikelihood_rolling")
    chat = bool(task.tokenizer.chat_template) if chat == "auto" else chat
    if chat_options and not chat:
        raise EvalkitError("chat_options need a chat template: set chat=true")
    template = ChatTemplate(task.tokenizer, None, chat_options, "set chat=false") if chat else None
    if isinstance(task, HarnessGeneration):
        task.expect_thoughts(think_end_token, template)
    task.max_tokens = task.limit_length(max_length)
    task.harness = _Harness(task, shots, template, system and unescape(system), filter, score)
    return task


class _Harness:
    """Has the harness build requests and score responses, for both kinds of task."""

    def __init__(
        self,
        task: TextTask,
        shots: int | None,
        template: ChatTemplate | None,
        system: str | None,
        filter: str,
        score: str,
    ) -> None:
        self._task, self._shots, self._template, self._system = task, shots, template, system
        self._filter, self.score = filter, score
        self._used_shots: set[int] = set()

    def with_requests(self, samples: list[Sample]) -> list[Sample]:
        """Add each sample's requests. Its shots depend on earlier documents, so none is skipped."""
        requests: dict[tuple[str, int], list[Any]] = defaultdict(list)
        for subtask in subtasks_of(samples):
            numbers = [s.input["number"] for s in samples if s.input["subtask"] is subtask]
            with seeded():
                self._build_requests(subtask.name, subtask.task, max(numbers) + 1)
            for request in subtask.task.instances:
                requests[subtask.name, request.doc_id].append(request)
            self._task.higher_is_better = bool(subtask.task.higher_is_better().get(self.score))
        filled = []
        for sample in samples:
            subtask = sample.input["subtask"]
            asked = requests[subtask.name, sample.input["number"]]
            filled.append(replace(sample, input={"task": subtask.task, "requests": asked}))
        return filled

    def judge(self, sample: Sample, responses: list[Any]) -> tuple[Any, list[float] | None]:
        """Return the filtered responses, and the counts of a score that only the harness makes."""
        data = self._task.setting.job.data
        name = data.source.removeprefix(HARNESS)
        is_guarded = self._task.decodes and data.allow_code != name
        with refusing_code(name) if is_guarded else contextlib.nullcontext():
            return self._judge(sample, responses)

    def _judge(self, sample: Sample, responses: list[Any]) -> tuple[Any, list[float] | None]:
        task, requests = sample.input["task"], []
        for request, response in zip(sample.input["requests"], responses, strict=True):
            # A task that votes among several texts gets a list of them, if they were sampled.
            texts = response if isinstance(response, list) else [response] * (request.repeats or 1)
            requests.append(replace(request, resps=texts, filtered_resps={}))
        next(chain for chain in filters_of(task) if chain.name == self._filter).apply(requests)
        filtered = [request.filtered_resps[self._filter] for request in requests]
        if not self._task.setting.metric.startswith(HARNESS):
            return filtered, None
        with seeded():  # some checks draw their missing arguments, which both sides must share
            value = task.process_results(requests[0].doc, filtered).get(self.score)
        metric = find_metric(self._task.setting.metric, self._task.higher_is_better)
        with contextlib.suppress(TypeError, ValueError):
            amount, size = read_counts(value, LoggedMetric(self.score, metric))
            most = size if metric.higher_is_better else math.inf
            if metric.logarithmic or 0 <= amount <= most:
                return filtered, [amount, size]
        raise EvalkitError(
            f"{sample.id} scores {str(value)[:40]} in {self.score}, which is no number from 0 to "
            "1: choose another metric"
        )

    def describe(self) -> dict[str, Any]:
        shots = ",".join(map(str, sorted(self._used_shots)))
        return {"harness": {"shots": shots, "chat": bool(self._template), "filter": self._filter}}

    def _build_requests(self, name: str, task: Any, count: int) -> None:
        default = task.get_config("num_fewshot")
        # As in the harness, a task that sets 0 shots keeps them.
        shots = (default or 0) if self._shots is None or default == 0 else self._shots
        task.set_config("num_fewshot", shots)
        task.set_fewshot_seed(SEED)
        self._used_shots.add(shots)
        try:
            task.build_all_requests(
                limit=count,
                system_instruction=self._system,
                apply_chat_template=bool(self._template),
                fewshot_as_multiturn=True,
                chat_template=self._render if self._template else None,
            )
        except Exception as error:
            raise EvalkitError(
                f"the harness cannot build the prompts of {name} with shots={shots} "
                f"({summarize(error)}): check its YAML, and that it has that many examples"
            ) from error

    def _render(self, turns: Turns, add_generation_prompt: bool = True) -> str:
        assert self._template is not None
        is_open = not add_generation_prompt
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": is_open}
        try:
            return self._template.render(turns, None, **ending)
        except BadRowError:
            if self._system:
                raise
            # A task's description is a system prompt, which the harness drops for such a model.
            without_system = [turn for turn in turns if turn["role"] != "system"]
            return self._template.render(without_system, None, **ending)


class HarnessLikelihood(Continuations):
    harness: _Harness

    def __init__(self, setting: Setting, share_prefix: bool, is_rolling: bool) -> None:
        super().__init__(setting, share_prefix and not is_rolling, whole=True)
        self._is_rolling = is_rolling
        self.longest_batched = _LONGEST_ROLLING if is_rolling else math.inf
        bos = self.tokenizer.bos_token_id
        self.first_token = self.tokenizer.eos_token_id if bos is None else bos
        self.empty_context = [self.first_token]

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        arranged = arrange_each(self.harness.with_requests(samples), self._arrange)
        sizes = [len(sample.input["choices"]) for sample in arranged]
        if all(sizes) and self.harness.score.startswith("acc"):
            self.chance = float(np.mean(1 / np.array(sizes)))
        return arranged

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        predictions, sums = [], self.sums(samples, batch, output)
        for sample, (totals, greedy) in zip(samples, sums, strict=True):
            responses: list[Any] = [*zip(totals.tolist(), greedy, strict=True)]
            responses = [float(totals.sum())] if self._is_rolling else responses
            if not totals.isnan().any():
                counts = self.harness.judge(sample, responses)[1]
                predictions.append(Prediction(self._answer(sample, responses), counts=counts))
            else:
                predictions.append(Prediction(None, finite=False, counts=[math.nan, 1]))
        return predictions

    def score(self, reference: Any, value: Any) -> list[float]:
        """Score by exact match. Only a trivial model, which ignores its input, is scored so."""
        return [float(reference == value), 1]

    def trivial_answers(self, samples: list[Sample], *said: list[Any]) -> list[list[Any]]:
        if self.setting.metric == "flips":
            return super().trivial_answers(samples, *said)
        references = [sample.reference for sample in samples]
        if self.chance and all(references):
            return super().trivial_answers(samples, references)
        return []

    def describe(self) -> dict[str, Any]:
        return super().describe() | self.harness.describe()

    def _answer(self, sample: Sample, responses: list[Any]) -> Any:
        if choices := sample.input["choices"]:
            scores = np.array([total for total, _ in responses[: len(choices)]])
            sizes: dict[str, Callable[[str], int]] = {
                "acc_norm": len,
                "acc_bytes": lambda text: len(text.encode()),
            }
            size = sizes.get(self.harness.score, lambda _: 1)
            return name_choice(int(np.argmax(scores / [size(c) for c in choices])), choices)
        if self._is_rolling:
            return responses
        if self.setting.metric.endswith("perplexity"):
            return [total for total, _ in responses]
        return " | ".join("greedy" if is_greedy else "not greedy" for _, is_greedy in responses)

    def _arrange(self, sample: Sample) -> Sample:
        task, requests = sample.input["task"], sample.input["requests"]
        document, choices = requests[0].doc, []
        if self._is_rolling:
            scored = self._rolling_windows(*requests[0].args)
        else:
            sample, scored = self.fit(sample, [self.encode_pair(*r.args) for r in requests])
        reference = task.doc_to_target(document)
        if task.OUTPUT_TYPE == "multiple_choice":
            choices = [str(choice) for choice in task.doc_to_choice(document)]
            gold = task.doc_to_text(document) if task.multiple_input else reference
            gold = choices.index(gold) if gold in choices else gold
            is_valid = isinstance(gold, int) and 0 <= gold < len(choices)
            reference = name_choice(gold, choices) if is_valid else ""
        return replace(
            sample,
            input=sample.input | {"scored": scored, "choices": choices},
            reference=str(reference)[:200],
            length=shared_length(scored),
            # The examples of one subject are computed once for a batch of its documents.
            family=sample.group if task.get_config("num_fewshot") else None,
        )

    def _rolling_windows(self, text: str) -> list[Scored]:
        tokens = self.opening + self.encode(text)
        windows = utils.get_rolling_token_windows(tokens, self.first_token, self.max_tokens, 1)
        if not (pairs := [*map(utils.make_disjoint_window, windows)]):
            raise BadRowError("it has no text")
        return [(before + after, len(after)) for before, after in pairs]


class HarnessGeneration(Generate):
    harness: _Harness

    def __init__(self, setting: Setting, max_new_tokens: int | None, keys: SamplingKeys) -> None:
        super().__init__(setting, "{input}", False, None, 1, 1, "none")
        self._asked_limit, self._keys = max_new_tokens, keys
        if setting.metric.startswith(HARNESS):
            self.grade = self._grade

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        return super().arrange(self.harness.with_requests(samples))

    def prepare(self, samples: list[Sample]) -> Inputs:
        rows = [row for sample in samples for row in _rows_of(sample)]
        return super().prepare(rows) | {"rules": samples[0].input["rules"]}

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        rows = [*map(_rows_of, samples)]
        outputs = iter(super().read([row for group in rows for row in group], batch, output))
        predictions = []
        for sample, group in zip(samples, rows, strict=True):
            first, *others = votes = [next(outputs) for _ in group]
            texts = [vote.value for vote in votes] if others else first.value
            (answer,), counts = self.harness.judge(sample, [texts])
            text = first.value if str(answer) != first.value else None
            predictions.append(
                Prediction(
                    str(answer),
                    tokens=sum(vote.tokens for vote in votes),
                    runaway=any(vote.runaway for vote in votes),
                    text=text,
                    counts=counts,
                    written=sum(vote.written or 0 for vote in votes),
                )
            )
        return predictions

    def trim(self, text: str, is_cut: bool = False) -> str:
        return text

    def _grade(self, sample: Sample, text: str) -> Any:
        return self.harness.judge(sample, [text])[1]

    def describe(self) -> dict[str, Any]:
        return super().describe() | self.harness.describe()

    def _arrange(self, sample: Sample) -> Sample:
        request, *others = sample.input["requests"]
        if others:
            raise BadRowError("it asks for several texts, and evalkit generates one")
        prompt, settings = request.args[0], normalize_gen_kwargs(request.args[1])
        limit = self._asked_limit or settings["max_gen_toks"]
        if limit >= self.max_tokens:
            raise EvalkitError(
                f"the task may write {limit:,} tokens, and the model holds {self.max_tokens:,}: "
                "lower max_new_tokens"
            )
        self._limit = max(self._limit, limit)
        stop = [text for text in settings["until"] if text]
        asked = {"temperature": 1.0} | dict(settings) if settings["do_sample"] else {}
        sampling = self._keys.settle(self.setting.job, beams := settings.get("num_beams", 1), asked)
        self._sampling = self._sampling or sampling
        if sampling and (request.repeats or 1) > 1:  # its votes fill a batch
            self.longest_batched = 0
        rules = DecodingRules(stop=stop, limit=limit, beams=beams, sampling=sampling)
        tokens = self.open(self.encode(prompt))
        target = sample.input["task"].doc_to_target(request.doc)
        return replace(
            sample,
            input=sample.input | {"tokens": tokens[limit - self.max_tokens :], "rules": rules},
            reference=[*map(str, target)] if isinstance(target, list) else str(target),
            length=len(tokens),
            cut=len(tokens) + limit > self.max_tokens,
            family=digest(rules),
        )


def _rows_of(sample: Sample) -> list[Sample]:
    """Return a row for each text that the task samples for one document, as to vote among them."""
    count = sample.input["requests"][0].repeats or 1
    if count == 1 or "seed" not in sample.input:
        return [sample]
    seeds = (noise_seed(sample.input["seed"], number) for number in range(count))
    return [replace(sample, input=sample.input | {"seed": seed}) for seed in seeds]
