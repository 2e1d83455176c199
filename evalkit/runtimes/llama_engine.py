"""Runs a GGUF file in llama.cpp: it feeds tokens to sequences, and returns their logits."""

import ctypes
import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
import torch
from gguf import GGMLQuantizationType
from llama_cpp._ggml import libggml
from torch import Tensor

from evalkit.errors import EvalkitError
from evalkit.text import count_common

# The tokens in one call: llama.cpp's own default, and the most that still get decoding's kernels.
_PROMPT_TOKENS, _DECODED_TOKENS = 512, 8
_LEAST_CELLS = 4096
_FLASH_ATTENTION = {"auto": -1, False: 0, True: 1}
_ERROR_LEVEL = 4
_errors: list[str] = []


@llama_cpp.llama_log_callback
def _keep_errors(level: int, text: bytes, _: Any) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


@dataclass(frozen=True)
class EngineOptions:
    threads: int
    gpu_layers: int
    cache_type_k: str
    cache_type_v: str
    flash_attention: str | bool


class _Entry(NamedTuple):
    sequence: int
    position: int
    token: int
    # The rows of the answer that get its logits.
    slots: Sequence[int]


class Engine:
    def __init__(self, path: Path, options: EngineOptions) -> None:
        llama_cpp.llama_log_set(_keep_errors, None)
        llama_cpp.llama_backend_init()
        if options.gpu_layers and not llama_cpp.llama_supports_gpu_offload():
            raise EvalkitError(
                "this llama-cpp-python was built without a GPU: build it with "
                "CMAKE_ARGS=-DGGML_CUDA=on, or set device=cpu and leave out gpu_layers"
            )
        settings = llama_cpp.llama_model_default_params()
        settings.n_gpu_layers, self._options, self._name = options.gpu_layers, options, path.name
        _errors.clear()
        self.model: Any = llama_cpp.llama_model_load_from_file(bytes(path), settings)
        if not self.model:
            raise _failure(f"load {path.name}", "give a whole GGUF file of a language model")
        self.vocabulary: Any = llama_cpp.llama_model_get_vocab(self.model)
        self.width = llama_cpp.llama_vocab_n_tokens(self.vocabulary)
        # BLAS and GPUs multiply large batches in floats, where decoding rounds its activations.
        self.has_prompt_kernels = libggml.ggml_backend_dev_count() > 1
        self._batch = llama_cpp.llama_batch_init(_PROMPT_TOKENS, 0, 1)
        self._contexts: list[Any] = []
        self._cells = self._sequences = 0
        # Phi's positions change with a cache of over its first context, as a server's would be.
        first = int(self.metadata("{}.rope.scaling.original_context_length") or 0)
        self._least_cells = _LEAST_CELLS * (2 if first == _LEAST_CELLS else 1)
        # How often it has had to make a new context, which is no part of a request's time.
        self.resizes = 0
        weakref.finalize(self, _free, self.model, self._batch, self._contexts).atexit = False

    def metadata(self, key: str) -> str | None:
        """Return a value of the file's. `{}` in the key stands for its architecture."""
        name = key.format(self.metadata("general.architecture")) if "{}" in key else key
        if (size := llama_cpp.llama_model_meta_val_str(self.model, name.encode(), b"", 0)) < 0:
            return None
        text: Any = ctypes.create_string_buffer(size + 1)
        llama_cpp.llama_model_meta_val_str(self.model, name.encode(), text, size + 1)
        return text.value.decode(errors="replace")

    def ends_text(self, token: int) -> bool:
        return llama_cpp.llama_vocab_is_eog(self.vocabulary, token)

    def read(
        self,
        rows: list[list[int]],
        wanted: list[list[int]],
        shares: bool,
        room: int = 0,
        as_decoded: bool = False,
    ) -> Tensor:
        """Start a sequence with each row, and return the logits at its `wanted` positions.

        With `shares`, what rows begin with alike is read once. Each gets `room` for more tokens.
        With `as_decoded`, the tokens after the first wanted one go through decoding's kernels.
        """
        self._reserve(_count_cells(rows, shares) + room * len(rows), len(rows))
        llama_cpp.llama_memory_clear(memory := llama_cpp.llama_get_memory(self._context), False)
        logits, numbers = torch.empty(sum(map(len, wanted)), self.width), itertools.count()
        slots = [[(position, next(numbers)) for position in positions] for positions in wanted]
        groups = [[*range(len(rows))]] if shares else [[row] for row in range(len(rows))]
        # Each holds rows that are alike before a position, and whose first has been read up to it.
        branches = [(group, 0) for group in groups]
        while branches:
            prompts, scored, ends = list[_Entry](), list[_Entry](), []
            for group, start in branches:
                ends.append(end := start + count_common(*(rows[row][start:] for row in group)))
                asked = defaultdict(list)
                for position, slot in (pair for row in group for pair in slots[row]):
                    asked[position].append(slot)
                # The position that gives an answer's first token still belongs to its prompt.
                first = min(asked, default=end) if as_decoded else end
                for position in range(start, end):
                    entry = _Entry(group[0], position, rows[group[0]][position], asked[position])
                    (prompts if position <= first else scored).append(entry)
            self._feed(prompts, logits, _PROMPT_TOKENS)
            self._feed(scored, logits, _DECODED_TOKENS)
            parents, branches = [group for group, _ in branches], []
            for group, end in zip(parents, ends, strict=True):
                for child in _split_at(group, rows, end):
                    if child[0] != group[0]:
                        llama_cpp.llama_memory_seq_cp(memory, group[0], child[0], -1, -1)
                    if len(rows[child[0]]) > end:
                        branches.append((child, end))
        return logits

    def step(self, sequences: list[int], positions: list[int], tokens: list[int]) -> Tensor:
        """Add a token to each of these sequences, and return the logits that follow."""
        slots = ([slot] for slot in range(len(tokens)))
        logits = torch.empty(len(tokens), self.width)
        self._feed([*map(_Entry, sequences, positions, tokens, slots)], logits, _PROMPT_TOKENS)
        return logits

    @property
    def _context(self) -> Any:
        return self._contexts[0]

    def _feed(self, entries: list[_Entry], logits: Tensor, most: int) -> None:
        batch, answer = self._batch, logits.numpy()
        for start in range(0, len(entries), most):
            part = entries[start : start + most]
            batch.n_tokens = len(part)
            for index, entry in enumerate(part):
                batch.token[index], batch.pos[index] = entry.token, entry.position
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, entry.sequence
                batch.logits[index] = bool(entry.slots)
            _errors.clear()
            if llama_cpp.llama_decode(self._context, batch):
                raise _failure(f"run {self._name}", "lower batch_size, or check the file")
            if asked := [entry.slots for entry in part if entry.slots]:
                given: Any = llama_cpp.llama_get_logits(self._context)
                outputs = np.ctypeslib.as_array(given, (len(asked), self.width))
                for slots, output in zip(asked, outputs, strict=True):
                    answer[slots] = output

    def _reserve(self, cells: int, sequences: int) -> None:
        """Make a context that holds this much, unless the last one does."""
        if sequences > (most := llama_cpp.llama_max_parallel_sequences()):
            raise EvalkitError(f"llama.cpp decodes at most {most} rows at once: lower batch_size")
        cells, sequences = max(self._least_cells, _power_above(cells)), _power_above(sequences)
        if cells <= self._cells and sequences <= self._sequences:
            return
        cells, sequences = max(cells, self._cells), max(sequences, self._sequences)
        options, settings = self._options, llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.kv_unified = cells, sequences, True
        settings.n_batch = settings.n_ubatch = _PROMPT_TOKENS
        settings.n_threads = settings.n_threads_batch = options.threads
        settings.type_k = GGMLQuantizationType[options.cache_type_k.upper()]
        settings.type_v = GGMLQuantizationType[options.cache_type_v.upper()]
        settings.flash_attn_type = _FLASH_ATTENTION[options.flash_attention]
        settings.op_offload = settings.offload_kqv = bool(options.gpu_layers)
        if self._contexts:
            llama_cpp.llama_free(self._contexts.pop())
        self._cells = self._sequences = 0
        _errors.clear()
        if not (context := llama_cpp.llama_init_from_model(self.model, settings)):
            raise _failure(
                f"make a cache of {cells:,} tokens for {self._name}",
                "change cache_type_k, cache_type_v or flash_attention, or lower batch_size",
            )
        self._contexts.append(context)
        self._cells, self._sequences, self.resizes = cells, sequences, self.resizes + 1


def _count_cells(rows: list[list[int]], shares: bool) -> int:
    """Return how many tokens the cache holds for these rows."""
    common = map(count_common, ordered := sorted(rows), ordered[1:]) if shares else ()
    return sum(map(len, rows)) - sum(common)


def _split_at(group: list[int], rows: list[list[int]], position: int) -> list[list[int]]:
    """Group rows by their token at the position. One that ends before it is a group alone."""
    children = defaultdict(list)
    for row in group:
        children[rows[row][position] if len(rows[row]) > position else -1 - row].append(row)
    return [*children.values()]


def _power_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _failure(what: str, remedy: str) -> EvalkitError:
    cause = f" ({_errors[0].partition(': ')[2][:200]})" if _errors else ""
    return EvalkitError(f"llama.cpp cannot {what}{cause}: {remedy}")


def _free(model: Any, batch: Any, contexts: list[Any]) -> None:
    for context in contexts:
        llama_cpp.llama_free(context)
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_model_free(model)
