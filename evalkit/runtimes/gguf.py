"""Runs a GGUF file by llama.cpp itself, on the tokens of the model's own tokenizer."""

from collections.abc import Iterator
from importlib import util
from pathlib import Path
from typing import Annotated, Literal

import torch
import transformers
from torch import Tensor

from evalkit.errors import EvalkitError, describe_extra
from evalkit.files import lfs_hash
from evalkit.runtimes.runtime import (
    ForcedDecoding,
    Generation,
    Host,
    LogLikelihood,
    Runtime,
    bytes_in,
    end_rows,
    read_end_tokens,
)
from evalkit.swaps.swap import Range
from evalkit.text import count_common

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
# Rows are scored together up to these limits. Each token's attention passes over all their cells.
_MOST_ROWS, _MORE_CELLS = 32, 1024
_ALL_LAYERS = -1


class Gguf(Runtime):
    name = "gguf"
    always_decodes = True

    def __init__(
        self,
        host: Host,
        path: str | None,
        cache_type_k: CacheType = "f16",
        cache_type_v: CacheType = "f16",
        flash_attention: Literal["auto"] | bool = "auto",
        gpu_layers: Annotated[int, Range(0)] | None = None,
    ) -> None:
        if not (util.find_spec("llama_cpp") and util.find_spec("gguf")):
            raise EvalkitError(describe_extra("a GGUF file", "gguf"))
        import llama_cpp

        from evalkit.runtimes import gguf_checks
        from evalkit.runtimes.llama_engine import Engine, EngineOptions

        if not path:
            raise EvalkitError("gguf needs a file: give its path as the variant, as in q4.gguf")
        if lfs_hash(file := Path(path)):
            raise EvalkitError(f"{path} is only a Git LFS pointer: run `git lfs pull`")
        if gpu_layers is None:
            gpu_layers = _ALL_LAYERS if host.device.type == "cuda" else 0
        caches = cache_type_k, cache_type_v
        options = EngineOptions(host.threads, gpu_layers, *caches, flash_attention)
        self._engine = engine = Engine(file, options)
        self._file, self._shares = file, host.shares_prefixes
        tokenizer = host.load(transformers.AutoTokenizer)
        gguf_checks.refuse_other_vocabulary(engine, tokenizer, file.name)
        ends = read_end_tokens(host.folder, host.load)
        self.obstacles = gguf_checks.find_serving_faults(engine, tokenizer, ends)
        # llama.cpp knows more end tokens by their names, and its server stops at those too.
        self._ends = {token for token in tokenizer.added_tokens_decoder if engine.ends_text(token)}
        self.parameter_count = llama_cpp.llama_model_n_params(engine.model)
        self.notes = [f"llama-cpp-python {llama_cpp.__version__}, cache in {' and '.join(caches)}"]
        self.scores_apart = engine.has_prompt_kernels
        if self.scores_apart:
            self.notes.append("scored a few tokens at a time, by the kernels that decode")

    def log_likelihood(self, request: LogLikelihood) -> Tensor:
        if request.visible is not None:
            self.refuse("score texts that share a row")
        tokens, places = request.input_ids.tolist(), request.places.tolist()
        columns: list[list[int]] = [[] for _ in tokens]
        for place in places:
            columns[place // len(tokens[0])].append(place % len(tokens[0]))
        # No scored token sees what follows the last one, such as the padding.
        texts = {row: tokens[row][: max(at) + 1] for row, at in enumerate(columns) if at}
        parts, order, as_decoded = [], [], self.scores_apart and not self.only_timed
        for rows in self._group(texts):
            given, wanted = [texts[row] for row in rows], [columns[row] for row in rows]
            parts.append(self._engine.read(given, wanted, self._shares, 0, as_decoded))
            order += [row * len(tokens[0]) + column for row in rows for column in columns[row]]
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)
        if order != places:
            index = {place: number for number, place in enumerate(order)}
            logits = logits[[index[place] for place in places]]
        return self._shown(logits).to(request.input_ids.device)

    def decode(self, request: ForcedDecoding) -> Tensor:
        if request.padding:
            self.refuse("mask a prompt's start")
        tokens, prompt = request.tokens.cpu(), request.prompt
        rows = [*range(len(tokens))]
        steps = [self._start(tokens[:, :prompt].tolist(), request.steps)]
        for position in range(prompt, prompt + request.steps - 1):
            logits = self._engine.step(rows, [position] * len(rows), tokens[:, position].tolist())
            steps.append(self._shown(logits))
        return torch.stack(steps, dim=1).to(request.tokens.device)

    def generate(self, request: Generation) -> tuple[Tensor, list[int]]:
        if request.beams > 1:
            self.refuse("search with beams")
        prompts, ends = request.prompts(), {*request.end_tokens, *self._ends}
        written: list[list[int]] = [[] for _ in prompts]
        live, logits = [*range(len(prompts))], self._start(prompts, request.max_new_tokens)
        for position in range(request.max_new_tokens):
            if position:
                places = [len(prompts[row]) + position - 1 for row in live]
                last = [written[row][-1] for row in live]
                logits = self._shown(self._engine.step(live, places, last))
            if position < (request.min_new_tokens or 0):
                logits[:, [*ends]] = -torch.inf
            chosen = zip(live, request.choose(logits, live, position).tolist(), strict=True)
            going = [(row, token) for row, token in chosen if token not in ends]
            for row, token in going:
                written[row].append(token)
            has_stopped = request.has_stopped or (lambda _: False)
            if not (live := [row for row, _ in going if not has_stopped(written[row])]):
                break
        return end_rows(written, [row in live for row in range(len(prompts))], request.end_token)

    def weight_bytes(self) -> int:
        return bytes_in(self._file)

    def take_retries(self) -> int:
        resizes, self._engine.resizes = self._engine.resizes, 0
        return resizes

    def _start(self, prompts: list[list[int]], room: int) -> Tensor:
        last = [[len(prompt) - 1] for prompt in prompts]
        return self._shown(self._engine.read(prompts, last, self._shares, room))

    def _shown(self, logits: Tensor) -> Tensor:
        if self._on_logits:
            self._on_logits(logits)
        return logits

    def _group(self, texts: dict[int, list[int]]) -> Iterator[list[int]]:
        """Yield the rows that are read together. Those that begin alike lie next to each other."""
        group, cells = list[int](), 0
        for row in sorted(texts, key=texts.__getitem__) if self._shares else texts:
            if group:
                common = count_common(texts[row], texts[group[-1]]) if self._shares else 0
                cells += len(texts[row]) - common
            if cells > _MORE_CELLS or len(group) == _MOST_ROWS:
                yield sorted(group)
                group, cells = [], 0
            group.append(row)
        yield sorted(group)
