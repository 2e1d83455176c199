"""Runs CTranslate2, on the user's converted folder or on one that it converts from the model."""

import ctypes
import importlib.util
import json
import os
import weakref
from pathlib import Path
from typing import Any

import torch.nn.functional as F
import transformers
from torch import Tensor

from evalkit.errors import EvalkitError, describe_extra, summarize
from evalkit.runtimes.runtime import (
    Generation,
    Host,
    Runtime,
    Transcription,
    bytes_in,
    end_rows,
)

# The settings of a generation config that steer torch's greedy and beam decoding and that
# CTranslate2 lacks, each with the value at which it does nothing.
_LACKING = {
    "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1, "guidance_scale": 1,
    "exponential_decay_length_penalty": None, "sequence_bias": None, "watermarking_config": None,
}  # fmt: skip
# Its Whisper and its other models each lack some more.
_WHISPER_LACKING = {"bad_words_ids": None, "min_new_tokens": 0, "min_length": 0}
_TEXT_LACKING = {"begin_suppress_tokens": None}
_WHISPER_OPTIONS = ("repetition_penalty", "no_repeat_ngram_size", "length_penalty")
# The frames of features in Whisper's window, and between two of its timestamps.
_WINDOW_FRAMES, _TIME_FRAMES = 3000, 2


class CTranslate2(Runtime):
    name = "ctranslate2"

    def __init__(self, host: Host, path: str | None, compute_type: str) -> None:
        ctranslate2 = import_apart()
        self._library, self._host = ctranslate2, host
        self._tokenizer = host.load(transformers.AutoTokenizer)
        config = host.load(transformers.AutoConfig)
        self._is_causal = not config.is_encoder_decoder
        self._settings = _read_generation_config(host.folder, config.model_type == "whisper")
        # Its converter takes the padding out of Marian's vocabulary, and starts from zeros instead.
        self._removed_token = config.pad_token_id if config.model_type == "marian" else None
        kind = ctranslate2.Generator if self._is_causal else ctranslate2.Translator
        kind = ctranslate2.models.Whisper if config.model_type == "whisper" else kind
        self._folder = Path(path) if path else host.converted("ctranslate2", self._convert)
        place = {"device": host.device.type, "device_index": host.device.index or 0}
        try:
            self._model = kind(
                str(self._folder), compute_type=compute_type, intra_threads=host.threads, **place
            )
        except (RuntimeError, ValueError) as error:
            raise EvalkitError(
                f"ctranslate2 cannot load {self._folder} as {compute_type} ({summarize(error)})"
            ) from error
        precision = self._model.compute_type
        self.notes = [f"version {ctranslate2.__version__}, in {precision}, on {self._folder}"]
        self._is_as_stored = compute_type == "default"
        self._prefix = self._find_prefix() if kind is ctranslate2.Translator else []

    def generate(self, request: Generation) -> tuple[Tensor, list[int]]:
        spell, written = self._tokenizer.convert_ids_to_tokens, dict[int, list[int]]()
        # Were the engine's thread to drop the last reference to the engine, it would join itself.
        runtime = weakref.proxy(self)

        def on_token(step: Any) -> bool:
            runtime.count_steps(int(not written))
            written.setdefault(step.batch_id, []).append(step.token_id)
            return bool(request.has_stopped and request.has_stopped(written[step.batch_id]))

        options: dict[str, Any] = {
            "beam_size": request.beams,
            "end_token": request.end_tokens or None,
            "suppress_sequences": [*map(spell, self._suppressed(request.end_tokens))],
        }
        if request.beams == 1:
            options["callback"] = on_token
        if sampling := request.sampling:
            if sampling.min_p:
                self.refuse("sample with min_p")
            options["sampling_temperature"] = sampling.temperature
            options |= {"sampling_topk": sampling.top_k, "sampling_topp": sampling.top_p}
        prompts, most = [*map(spell, request.prompts())], request.max_new_tokens
        if self._settings.forced_eos_token_id is not None:  # it would take the last slot
            most = max(1, most - 1)
        least = min(most, request.min_new_tokens or self._settings.min_new_tokens or 0)
        if self._is_causal:
            results = self._model.generate_batch(
                prompts, max_length=most, min_length=least,
                include_prompt_in_result=False, **options,
            )  # fmt: skip
            rows = [result.sequences_ids[0] for result in results]
        else:
            results = self._model.translate_batch(
                prompts, [self._prefix] * len(prompts), max_decoding_length=most,
                min_decoding_length=least, max_input_length=0, **options,
            )  # fmt: skip
            rows = [self._tokenizer.convert_tokens_to_ids(r.hypotheses[0]) for r in results]
        self.count_steps(max(map(len, rows)) + (not written))
        return end_rows(rows, [len(row) >= most for row in rows], request.end_token)

    def transcribe(self, request: Transcription) -> tuple[Any, int]:
        if request.timestamps == "word":
            raise EvalkitError("ctranslate2 gives no word times here: set timestamps=true or false")
        features = request.features.float().cpu()
        spoken = request.options.get("language")
        spoken = spoken if isinstance(spoken, list) else [spoken] * len(features)
        tasks = [[f"<|{language}|>", "<|transcribe|>"] if language else [] for language in spoken]
        prompts = [["<|startoftranscript|>", *task] for task in tasks]
        if request.timestamps:
            # Only clips of one window share a batch, and their padding is heard too.
            heard = [self._follow(*clip, request) for clip in zip(features, prompts, strict=True)]
            rows, lengths = [tokens for tokens, _ in heard], [longest for _, longest in heard]
        else:
            rows = self._hear(features, [[*p, "<|notimestamps|>"] for p in prompts], request)
            lengths = [*map(len, rows)]
        # As OpenAI's own code, it writes at most half of the limit.
        at_limit = [length >= request.max_length // 2 for length in lengths]
        tokens = end_rows(rows, at_limit, self._tokenizer.eos_token_id)[0]
        return tokens, request.max_length if any(at_limit) else max(lengths) + 1

    def _hear(
        self, features: Tensor, prompts: list[list[str]], request: Transcription
    ) -> list[list[int]]:
        window = self._library.StorageView.from_array(array := features.contiguous().numpy())
        encoded = self._model.encode(window)
        del array  # the view does not hold it
        self.count_steps(1)
        options = {k: v for k, v in self._settings.to_diff_dict().items() if k in _WHISPER_OPTIONS}
        results = self._model.generate(
            encoded, prompts, beam_size=request.beams, max_length=request.max_length, **options
        )
        rows = [result.sequences_ids[0] for result in results]
        self.count_steps(max(map(len, rows)))
        return rows

    def _follow(
        self, clip: Tensor, prompt: list[str], request: Transcription
    ) -> tuple[list[int], int]:
        """Return a recording's tokens, and the most of one window.

        As in transformers, each window starts where the last whole segment has ended.
        """
        first_time, tokens, start, longest = self._settings.no_timestamps_token_id + 1, [], 0, 0
        while start < clip.shape[1]:
            window = clip[None, :, start : start + _WINDOW_FRAMES]
            window = F.pad(window, (0, _WINDOW_FRAMES - window.shape[2]))
            (row,) = self._hear(window, [prompt], request)
            longest, is_time = max(longest, len(row)), [token >= first_time for token in row]
            ends = [n for n in range(1, len(row)) if is_time[n - 1] and is_time[n]]
            frames = 0
            if ends and is_time[-2:] != [False, True]:
                row, frames = row[: ends[-1] + 1], (row[ends[-1] - 1] - first_time) * _TIME_FRAMES
            tokens += row
            start += frames or _WINDOW_FRAMES
        return tokens, longest

    def weight_bytes(self) -> int | None:
        """Return the size on disk, or None if a `compute_type` converts the weights on loading."""
        return bytes_in(self._folder) if self._is_as_stored else None

    def _find_prefix(self) -> list[str]:
        """Return the tokens that every output must start with, such as a language's."""
        start, forced = self._settings.decoder_start_token_id, self._settings.forced_bos_token_id
        spell = self._tokenizer.convert_ids_to_tokens
        prefix = [] if forced is None else [spell(forced)]
        if start in (None, self._removed_token):
            return prefix
        stored = json.loads((self._folder / "config.json").read_bytes())["decoder_start_token"]
        if stored is None:  # as for mBART, whose caller gives it
            return [spell(start), *prefix]
        if stored != spell(start):
            raise EvalkitError(
                f"the model's decoder starts from {spell(start)}, and ctranslate2's from {stored}: "
                f"set decoder_start_token in a copy of {self._folder}, and give that as its path"
            )
        return prefix

    def _suppressed(self, ends: list[int]) -> list[list[int]]:
        # transformers never takes an end token for a bad word.
        end_words = [[token] for token in ends]
        bad = [word for word in self._settings.bad_words_ids or () if word not in end_words]
        words = [*bad, *([token] for token in self._settings.suppress_tokens or ())]
        return [word for word in words if self._removed_token not in word]

    def _convert(self, folder: Path) -> None:
        converter = self._library.converters.TransformersConverter(self._host.folder)
        model = self._host.load_model().cpu()
        for layer in model.modules():
            # Such positions start after the padding token, which the converter takes to be 1.
            if hasattr(layer, "offset") and hasattr(layer, "create_position_ids_from_input_ids"):
                layer.offset = layer.padding_idx + 1
        if not self._is_causal:  # it reads BART's kin by settings that transformers has dropped
            model.config.normalize_before = hasattr(model.get_encoder(), "layer_norm")
            model.config.normalize_embedding = hasattr(model.get_encoder(), "layernorm_embedding")
        converter.load_model = lambda *_, **__: model
        try:
            converter.convert(str(folder), force=True)
        except Exception as error:
            raise EvalkitError(f"ctranslate2 cannot convert it ({summarize(error)})") from error


def import_apart() -> Any:
    """Import CTranslate2 so that it uses its own OpenMP runtime, and not torch's.

    A shared runtime counts more threads than cores, and stops spinning. That slows torch by 15%
    and a model of many small kernels by half, which would flatter CTranslate2.
    """
    if not (package := importlib.util.find_spec("ctranslate2")):
        raise EvalkitError(describe_extra("ctranslate2", "ctranslate2"))
    # Not its Python module, which would then free a preloaded allocator's memory with libc's.
    for library in Path(str(package.origin)).parents[1].glob("ctranslate2.libs/libctranslate2*"):
        ctypes.CDLL(str(library), os.RTLD_DEEPBIND)
    return importlib.import_module("ctranslate2")


def _read_generation_config(folder: str, is_whisper: bool) -> Any:
    """Return the settings that torch decodes by, and refuse those that CTranslate2 would drop."""
    name = "generation_config.json"
    name = name if Path(folder, name).is_file() else "config.json"
    settings = transformers.GenerationConfig.from_pretrained(folder, name)
    for key, neutral in (_LACKING | (_WHISPER_LACKING if is_whisper else _TEXT_LACKING)).items():
        if (value := getattr(settings, key, None)) and value != neutral:
            raise EvalkitError(
                f"the model's {name} sets {key}, which ctranslate2 lacks: to judge both sides "
                "without it, remove it from a copy of the model"
            )
    return settings
