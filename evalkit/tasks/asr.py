"""Speech recognition, by Whisper or a CTC model."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
import transformers

from evalkit.data.recordings import ENOUGH_PARTS, cut_recordings, excerpt, listen
from evalkit.data.sample import PIECE_SECONDS, WINDOW_SECONDS, Sample
from evalkit.errors import EvalkitError
from evalkit.files import digest
from evalkit.gate.speed import MIN_PAIRS
from evalkit.job import Holdout
from evalkit.runtimes.runtime import Forward, Runtime, Transcription
from evalkit.scoring.normalizers import find_normalizer
from evalkit.swaps.swap import Range
from evalkit.tasks.languages import Languages
from evalkit.tasks.task import Inputs, Prediction, Setting, Task, perturb

Normalizer = Literal["auto", "general", "whisper_english", "none"]
_WHISPER_PROMPT_TOKENS = 4


@dataclass(frozen=True)
class Mode:
    """Says how the service decodes. Each field means what it does in transformers' pipeline."""

    beams: int
    timestamps: bool | Literal["word"]
    chunk_seconds: float | None


def transcribe(
    setting: Setting,
    language: str,
    normalizer: Normalizer,
    beams: Annotated[int, Range(1, 64)] = 1,
    timestamps: Literal[False, True, "word"] = False,
    chunk_seconds: Annotated[float, Range(1)] | None = None,
) -> Task:
    config, mode = setting.load(transformers.AutoConfig), Mode(beams, timestamps, chunk_seconds)
    if config.model_type != "whisper":
        return Ctc(setting, config, normalizer, mode)
    return Whisper(setting, config, normalizer, mode, language)


class SpeechTask(Task):
    unit = "audio seconds"

    def __init__(self, setting: Setting, normalizer: str, mode: Mode) -> None:
        super().__init__(setting)
        self.extractor = setting.load(transformers.AutoFeatureExtractor)
        self.tokenizer = setting.load(transformers.AutoTokenizer)
        self.rate, self.mode = self.extractor.sampling_rate, mode
        self._use_normalizer("general" if normalizer == "auto" else normalizer)

    def chunks(self, clip: np.ndarray, step: int = 1) -> list[tuple[np.ndarray, int, int]]:
        """Split a clip by `chunk_seconds`, and return each piece with its left and right overlap.

        An overlap is a sixth of a chunk. Both are whole numbers of `step` samples.
        """
        assert self.mode.chunk_seconds is not None
        size, overlap = (
            round(seconds * self.rate / step) * step
            for seconds in (self.mode.chunk_seconds, self.mode.chunk_seconds / 6)
        )
        starts = range(0, max(1, len(clip) - 2 * overlap), size - 2 * overlap)
        return [
            (clip[at : at + size], overlap if at > 0 else 0, overlap if at < starts[-1] else 0)
            for at in starts
        ]

    def _use_normalizer(self, name: str) -> None:
        self._normalizer = name
        self.normalize = find_normalizer(name, Path(self.setting.folder))

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        job, least_batches = self.setting.job, 0
        if job.holdout != Holdout():
            least_batches = ENOUGH_PARTS
        elif job.timing.enabled:
            least_batches = MIN_PAIRS
        parts = cut_recordings(samples, job.batch_size, least_batches)
        # In their order in time, and with those that a holdout will take away.
        self.arranged = {sample.id: sample for sample in parts}
        if len(parts) == len(samples):
            return parts
        # By content, so that of two copies of a recording the same one comes first in each part.
        return sorted(parts, key=lambda part: digest(job.data.seed, part.digest))

    def leave_out(self, samples: list[Sample], sample_hashes: set[str]) -> list[Sample]:
        fresh = super().leave_out(samples, sample_hashes)
        return [s for s in fresh if not (s.whole and s.whole.sample_hash in sample_hashes)]

    def shorten(self, sample: Sample) -> Sample:
        return excerpt(sample, 0, PIECE_SECONDS) if sample.pieces > 1 else sample

    def windows(self, sample: Sample) -> list[Sample]:
        starts = range(0, int(sample.length) - WINDOW_SECONDS, WINDOW_SECONDS)
        return [excerpt(sample, start, start + WINDOW_SECONDS) for start in starts] or [sample]

    def listen(self, sample: Sample) -> np.ndarray:
        return listen(sample, self.rate)

    def work(self, samples: list[Sample], predictions: list[Prediction]) -> float:
        return sum(sample.length for sample in samples)

    def describe(self) -> dict[str, Any]:
        """Record as `decoding` the arguments that make transformers' pipeline decode this way."""
        asked = {
            "return_timestamps": self.mode.timestamps,
            "chunk_length_s": self.mode.chunk_seconds,
        }
        return {"normalizer": self._normalizer, "decoding": {k: v for k, v in asked.items() if v}}


class Whisper(SpeechTask):
    model_class = transformers.AutoModelForSpeechSeq2Seq
    decodes = True

    def __init__(
        self, setting: Setting, config: Any, normalizer: str, mode: Mode, language: str
    ) -> None:
        super().__init__(setting, normalizer, mode)
        if (mode.chunk_seconds or 0) > (window := self.extractor.chunk_length):
            raise EvalkitError(
                f"chunk_seconds={mode.chunk_seconds:g} is too long: Whisper hears {window} s"
            )
        self.longest_batched = mode.chunk_seconds or window
        self._timestamp_seconds = window / config.max_source_positions
        # The model's own limit: a tighter cap would hide the cost of a loop.
        self._limit = config.max_target_positions
        self._languages = Languages(setting.folder, language)
        self._chooses_normalizer = normalizer == "auto"

    def match(self, baseline: Any) -> None:
        if isinstance(baseline, Whisper):
            self._languages.detected = baseline._languages.detected

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        assert self.setting.load_model is not None
        load = functools.cache(functools.partial(self.setting.load_model, self))
        samples = self._languages.assign(samples, lambda sample: self._first_logits(load(), sample))
        self._language_codes = sorted({sample.input["language"] for sample in samples})
        if self._chooses_normalizer:
            self._use_normalizer("whisper_english" if self._language_codes == ["en"] else "general")
        return super().arrange(samples)

    def prepare(self, samples: list[Sample]) -> Inputs:
        options = self._languages.options([sample.input["language"] for sample in samples])
        clips = [self.listen(sample) for sample in samples]
        if not self.mode.chunk_seconds or samples[0].length <= self.mode.chunk_seconds:
            return {"calls": [self._features(clips)], "options": options}
        # A clip this long is alone in its batch. The pipeline too takes its chunks one by one.
        chunks = self.chunks(clips[0])
        strides = tuple([n / self.rate for n in (len(piece), *ends)] for piece, *ends in chunks)
        calls = [self._features([piece]) for piece, *_ in chunks]
        return {"calls": calls, "options": options, "strides": strides}

    @torch.inference_mode()
    def _first_logits(self, model: Any, sample: Sample) -> torch.Tensor:
        features = self._features([self.listen(self.shorten(sample))])["input_features"]
        features = features[..., : self.extractor.nb_max_frames]
        start = torch.tensor([[model.config.decoder_start_token_id]], device=model.device)
        output = model(features.to(model.device, model.dtype), decoder_input_ids=start)
        return output.logits[0, -1].float().cpu()

    def _features(self, clips: list[np.ndarray]) -> Inputs:
        options = {"sampling_rate": self.rate, "return_tensors": "pt"}
        if len(clips[0]) > self.extractor.n_samples:
            options |= {"truncation": False, "padding": "longest"}
        return dict(self.extractor(clips, return_attention_mask=True, **options))

    def ask(self, runtime: Runtime, batch: Inputs) -> Any:
        return [runtime.transcribe(self._request(call, batch)) for call in batch["calls"]]

    def warm_up(self, runtime: Runtime, batch: Inputs, tokens: int | None = None) -> None:
        frames = self.extractor.nb_max_frames
        window = {name: tensor[..., :frames] for name, tensor in batch["calls"][0].items()}
        max_length = min((tokens or 8) + _WHISPER_PROMPT_TOKENS, self._limit)
        request = self._request(perturb(window), batch)
        # With timestamps, an output that is cut short would start decoding again and again.
        runtime.transcribe(
            replace(request, max_length=max_length, min_new_tokens=tokens, timestamps=False)
        )

    def _request(self, call: Inputs, batch: Inputs) -> Transcription:
        features, mask = call["input_features"], call["attention_mask"]
        timestamps = self.mode.timestamps or features.shape[-1] > self.extractor.nb_max_frames
        return Transcription(
            features, mask, batch["options"], self._limit, timestamps, beams=self.mode.beams
        )

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        end = self.tokenizer.eos_token_id  # text tokens come before it, special ones after
        at_limit = any(longest >= self._limit for _, longest in output)
        is_whole = len(output) == 1 and not self._request(batch["calls"][0], batch).timestamps
        predictions = []
        for parts in zip(*(rows for rows, _ in output), strict=True):
            tokens = torch.cat([part[0] if isinstance(part, tuple) else part for part in parts])
            text, times = self.tokenizer.decode(tokens[tokens < end]), None
            if self.mode.timestamps or "strides" in batch:
                text, times = self._join_chunks(parts, batch.get("strides"))
            runaway = at_limit and not (is_whole and tokens[-1] == end)
            size = int((tokens < end).sum())
            predictions.append(Prediction(text.strip(), size, runaway, times=times))
        return predictions

    def _join_chunks(self, parts: Any, strides: Any) -> tuple[str, list[Any] | None]:
        """Return one clip's text and times, joined by the pipeline's own code."""
        chunks: list[dict[str, Any]] = []
        for number, part in enumerate(parts):
            tensors = part if isinstance(part, tuple) else (part,)
            names = ("tokens", "token_timestamps")
            chunk = {name: tensor[None] for name, tensor in zip(names, tensors, strict=False)}
            chunks.append(chunk | {"stride": strides[number]} if strides else chunk)
        text, extras = self.tokenizer._decode_asr(
            chunks,
            return_timestamps=self.mode.timestamps,
            return_language=None,
            time_precision=self._timestamp_seconds,
        )
        times = [[piece["text"], *piece["timestamp"]] for piece in extras.get("chunks", [])]
        return text, times if self.mode.timestamps else None

    def describe(self) -> dict[str, Any]:
        facts = super().describe()
        decoding = {"do_sample": False, "num_beams": self.mode.beams, "max_length": self._limit}
        decoding |= self._languages.defaults() | facts["decoding"]
        return facts | {"decoding": decoding, "language": ",".join(self._language_codes)}


class Ctc(SpeechTask):
    """Runs a CTC model. Padding changes what most of them hear, so clips seldom share a call."""

    model_class = transformers.AutoModelForCTC
    # Longer clips are heard in windows, with this much context on each side.
    WINDOW_SECONDS, CONTEXT_SECONDS = 60, 4
    SHORTEST_SECONDS = 0.1
    # What unpadded convolutions may take off a piece.
    EDGE_FRAMES = 2

    def __init__(self, setting: Setting, config: Any, normalizer: str, mode: Mode) -> None:
        if mode.beams > 1:
            raise EvalkitError(f"beams={mode.beams} needs Whisper: a CTC model takes beams=1")
        super().__init__(setting, normalizer, replace(mode, timestamps=mode.timestamps and "word"))
        # These models normalize each frame alone and honour a mask, so padding is harmless.
        self._can_pad = (
            getattr(config, "feat_extract_norm", None) == "layer"
            and getattr(self.extractor, "return_attention_mask", False)
            and config.model_type in ("wav2vec2", "hubert", "wavlm")
            and not getattr(config, "add_adapter", False)
        )
        self._config, self.longest_batched = config, mode.chunk_seconds or self.WINDOW_SECONDS
        self._frame_size = getattr(config, "inputs_to_logits_ratio", 1)  # in audio samples
        has_offsets = isinstance(self.tokenizer, transformers.Wav2Vec2CTCTokenizer)
        if mode.timestamps and not (has_offsets and self._frame_size > 1):
            raise EvalkitError(
                f"transformers gives no word times for {config.model_type}: set timestamps=false"
            )

    def prepare(self, samples: list[Sample]) -> Inputs:
        windows = [
            (owner, *window)
            for owner, sample in enumerate(samples)
            for window in self._windows(self.listen(sample))
        ]
        clips = [window[1] for window in windows]
        padded = self._can_pad and len(samples) > 1
        options = {"sampling_rate": self.rate, "return_tensors": "pt", "padding": True}
        groups = [clips] if padded else [[clip] for clip in clips]
        calls = [self.extractor(group, **options) for group in groups]
        return {name: [call[name] for call in calls] for name in calls[0]} | {
            "spans": tuple((owner, *span) for owner, _, *span in windows)
        }

    def ask(self, runtime: Runtime, batch: Inputs) -> Any:
        names = [name for name in batch if name != "spans"]
        rows = []
        for values in zip(*(batch[name] for name in names), strict=True):
            inputs = dict(zip(names, values, strict=True))
            best: Any = runtime.forward(Forward(inputs))[0].argmax(dim=-1).cpu()
            if len(best) > 1:
                frames = inputs["attention_mask"].sum(-1)
                layers = zip(self._config.conv_kernel, self._config.conv_stride, strict=True)
                for size, stride in layers:
                    frames = (frames - size) // stride + 1
                best = [row[:count] for row, count in zip(best, frames.tolist(), strict=True)]
            rows += list(best)
        return rows

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        frames: list[list[int]] = [[] for _ in samples]
        for (owner, start, end, count), row in zip(batch["spans"], output, strict=True):
            # The pipeline's count is far off where a config does not give samples to a frame.
            is_near = count and abs(count - len(row)) <= self.EDGE_FRAMES
            count = count if is_near else len(row)
            frames[owner] += row[round(start * count) : round(end * count)].tolist()
        return [Prediction(self.tokenizer.decode(t).strip(), times=self._times(t)) for t in frames]

    def _times(self, tokens: list[int]) -> list[Any] | None:
        if not self.mode.timestamps:
            return None
        words = self.tokenizer.decode(tokens, output_word_offsets=True)["word_offsets"]
        ends = ("start_offset", "end_offset")
        return [
            [w["word"], *(int(w[end]) * self._frame_size / self.rate for end in ends)]
            for w in words
        ]

    def _windows(self, clip: np.ndarray) -> list[tuple[np.ndarray, float, float, int]]:
        """Split a clip, and return each part with the fractions between which its frames count.

        The last number is how many frames the pipeline takes the part to have, or else 0.
        """
        clip = np.pad(clip, (0, max(0, int(self.SHORTEST_SECONDS * self.rate) - len(clip))))
        if self.mode.chunk_seconds:
            return [
                (part, left / len(part), 1 - right / len(part), round(len(part) / self._frame_size))
                for part, left, right in self.chunks(clip, self._frame_size)
            ]
        size, context = self.WINDOW_SECONDS * self.rate, self.CONTEXT_SECONDS * self.rate
        windows = []
        for start in range(0, len(clip), size):
            first = max(0, start - context)
            part = clip[first : start + size + context]
            end = min(len(clip), start + size)
            windows.append((part, (start - first) / len(part), (end - first) / len(part), 0))
        return windows
