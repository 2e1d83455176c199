"""CTranslate2, on the user's converted folder or on one that its converter makes from the model."""

from pathlib import Path
from typing import Any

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


class CTranslate2(Runtime):
    name = "ctranslate2"

    def __init__(self, host: Host, path: str | None, compute_type: str) -> None:
        try:
            import ctranslate2
        except ImportError:
            raise EvalkitError(describe_extra(self.name, "ctranslate2")) from None
        self._library, self._host = ctranslate2, host
        self._tokenizer = host.load(transformers.AutoTokenizer)
        config = host.load(transformers.AutoConfig)
        self._is_causal = not config.is_encoder_decoder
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
        computes = self._model.compute_type
        self.notes = [f"version {ctranslate2.__version__}, in {computes}, on {self._folder}"]
        self._is_as_stored = compute_type == "default"

    def generate(self, request: Generation) -> tuple[Tensor, int]:
        spell, written = self._tokenizer.convert_ids_to_tokens, dict[int, list[int]]()

        def step(found: Any) -> bool:
            self.count_steps(int(not written))
            (own := written.setdefault(found.batch_id, [])).append(found.token_id)
            return bool(request.has_stopped and request.has_stopped(own))

        options: dict[str, Any] = {
            "beam_size": request.beams,
            "end_token": request.end_tokens or None,
        }
        options |= {"callback": step} if request.beams == 1 else {}
        prompts, most = [*map(spell, request.prompts())], request.max_new_tokens
        if self._is_causal:
            results = self._model.generate_batch(
                prompts, max_length=most, min_length=request.min_new_tokens or 0,
                include_prompt_in_result=False, **options,
            )  # fmt: skip
            rows = [result.sequences_ids[0] for result in results]
        else:
            results = self._model.translate_batch(
                prompts, max_decoding_length=most, min_decoding_length=request.min_new_tokens or 0,
                max_input_length=0, **options,
            )  # fmt: skip
            rows = [self._tokenizer.convert_tokens_to_ids(own.hypotheses[0]) for own in results]
        self.count_steps(max(map(len, rows)) + (not written))
        return end_rows(rows, [len(row) >= most for row in rows], request.end_token)

    def transcribe(self, request: Transcription) -> tuple[Any, int]:
        if request.timestamps:
            raise EvalkitError(
                "ctranslate2 gives no timestamps here, which clips of over 30 s need too: "
                "set timestamps=false chunk_seconds=30"
            )
        features = request.features.float().cpu().contiguous().numpy()
        encoded = self._model.encode(self._library.StorageView.from_array(features))
        self.count_steps(1)
        spoken = request.options.get("language")
        spoken = spoken if isinstance(spoken, list) else [spoken] * len(features)
        prompts = [
            [
                "<|startoftranscript|>",
                *[f"<|{own}|>", "<|transcribe|>"] * bool(own),
                "<|notimestamps|>",
            ]
            for own in spoken
        ]
        results = self._model.generate(
            encoded, prompts, beam_size=request.beams, max_length=request.max_length
        )
        rows = [result.sequences_ids[0] for result in results]
        self.count_steps(max(map(len, rows)))
        # As OpenAI's own code, it writes at most half of the limit.
        at_limit = [len(row) >= request.max_length // 2 for row in rows]
        tokens = end_rows(rows, at_limit, self._tokenizer.eos_token_id)[0]
        return tokens, request.max_length if any(at_limit) else tokens.shape[1]

    def weight_bytes(self) -> int | None:
        """A `compute_type` converts the weights as they are loaded."""
        return bytes_in(self._folder) if self._is_as_stored else None

    def _convert(self, folder: Path) -> None:
        converter = self._library.converters.TransformersConverter(self._host.folder)
        converter.load_model = lambda *_, **__: self._host.load_model().cpu()
        try:
            converter.convert(str(folder), force=True)
        except Exception as error:
            raise EvalkitError(f"ctranslate2 cannot convert it ({summarize(error)})") from error
