"""Speech recognition, by Whisper or a CTC model."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers

from evalkit.data.audio import read_audio
from evalkit.data.sample import Sample
from evalkit.runtimes.runtime import Forward, Runtime, Transcription
from evalkit.scoring.normalizers import find_normalizer
from evalkit.tasks.languages import Languages
from evalkit.tasks.task import Inputs, Prediction, Setting, Task, disguise

Normalizer = Literal["auto", "general", "whisper_english", "none"]
_WHISPER_PROMPT_TOKENS = 4


def transcribe(setting: Setting, language: str, normalizer: Normalizer) -> Task:
    config = setting.load(transformers.AutoConfig)
    if config.model_type != "whisper":
        return Ctc(setting, config, normalizer)
    return Whisper(setting, config, normalizer, language)


class SpeechTask(Task):
    unit = "audio seconds"

    def __init__(self, setting: Setting, normalizer: str) -> None:
        super().__init__(setting)
        self.extractor = setting.load(transformers.AutoFeatureExtractor)
        self.tokenizer = setting.load(transformers.AutoTokenizer)
        self.rate = self.extractor.sampling_rate
        self._use_normalizer("general" if normalizer == "auto" else normalizer)

    def _use_normalizer(self, name: str) -> None:
        self._normalizer = name
        self.normalize = find_normalizer(name, Path(self.setting.folder))

    def listen(self, sample: Sample) -> np.ndarray:
        clip = sample.input
        span = {key: clip[key] for key in ("start", "end", "channel") if key in clip}
        return read_audio(clip["audio"], self.rate, **span)

    def work(self, samples: list[Sample], predictions: list[Prediction]) -> float:
        return sum(sample.length for sample in samples)

    def describe(self) -> dict[str, Any]:
        return {"normalizer": self._normalizer}


class Whisper(SpeechTask):
    model_class = transformers.AutoModelForSpeechSeq2Seq
    decodes = True

    def __init__(self, setting: Setting, config: Any, normalizer: str, language: str) -> None:
        super().__init__(setting, normalizer)
        self.longest_batched = self.extractor.chunk_length
        # The model's own limit: a tighter cap would hide the cost of a loop.
        self._limit = config.max_target_positions
        self._languages = Languages(setting.folder, language)
        self._chooses_normalizer = normalizer == "auto"

    def match(self, baseline: Any) -> None:
        if isinstance(baseline, Whisper):
            self._languages.heard = baseline._languages.heard

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        assert self.setting.load_model is not None
        load = functools.cache(functools.partial(self.setting.load_model, self))
        samples = self._languages.assign(samples, lambda sample: self._first_logits(load(), sample))
        self._spoken = sorted({sample.input["language"] for sample in samples})
        if self._chooses_normalizer:
            self._use_normalizer("whisper_english" if self._spoken == ["en"] else "general")
        return samples

    def prepare(self, samples: list[Sample]) -> Inputs:
        codes = [sample.input["language"] for sample in samples]
        return self._features(samples) | {"options": self._languages.options(codes)}

    @torch.inference_mode()
    def _first_logits(self, model: Any, sample: Sample) -> torch.Tensor:
        features = self._features([sample])["input_features"][..., : self.extractor.nb_max_frames]
        start = torch.tensor([[model.config.decoder_start_token_id]], device=model.device)
        output = model(features.to(model.device, model.dtype), decoder_input_ids=start)
        return output.logits[0, -1].float().cpu()

    def _features(self, samples: list[Sample]) -> Inputs:
        clips = [self.listen(sample) for sample in samples]
        options = {"sampling_rate": self.rate, "return_tensors": "pt"}
        if samples[0].length > self.longest_batched:
            options |= {"truncation": False, "padding": "longest"}
        return dict(self.extractor(clips, return_attention_mask=True, **options))

    def ask(self, runtime: Runtime, batch: Inputs) -> Any:
        return runtime.transcribe(self._request(batch))

    def warm_up(self, runtime: Runtime, batch: Inputs, tokens: int | None = None) -> None:
        frames = self.extractor.nb_max_frames
        window = {name: batch[name][..., :frames] for name in ("input_features", "attention_mask")}
        most = min((tokens or 8) + _WHISPER_PROMPT_TOKENS, self._limit)
        request = self._request(batch | disguise(window))
        runtime.transcribe(replace(request, max_length=most, min_new_tokens=tokens))

    def _request(self, batch: Inputs) -> Transcription:
        features, mask = batch["input_features"], batch["attention_mask"]
        long_form = features.shape[-1] > self.extractor.nb_max_frames
        return Transcription(features, mask, batch["options"], self._limit, long_form)

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        (tokens, longest), long_form = output, self._request(batch).long_form
        end = self.tokenizer.eos_token_id  # text tokens come before it, special ones after
        at_limit = longest >= self._limit
        return [
            Prediction(
                self.tokenizer.decode(row[row < end]).strip(),
                int((row < end).sum()),
                at_limit and (long_form or bool(row[-1] != end)),
            )
            for row in tokens
        ]

    def describe(self) -> dict[str, Any]:
        decoding = {"do_sample": False, "num_beams": 1, "max_length": self._limit}
        return super().describe() | {"decoding": decoding, "language": ",".join(self._spoken)}


class Ctc(SpeechTask):
    """Clips never share a padded batch: padding changes what most CTC models hear."""

    model_class = transformers.AutoModelForCTC
    # Longer clips are heard in windows, with this much context on each side.
    WINDOW_SECONDS, CONTEXT_SECONDS = 60, 4
    SHORTEST_SECONDS = 0.1

    def __init__(self, setting: Setting, config: Any, normalizer: str) -> None:
        super().__init__(setting, normalizer)
        # The exception: these models normalize each frame alone, and honour a mask.
        self._can_pad = (
            getattr(config, "feat_extract_norm", None) == "layer"
            and getattr(self.extractor, "return_attention_mask", False)
            and config.model_type in ("wav2vec2", "hubert", "wavlm")
            and not getattr(config, "add_adapter", False)
        )
        self._config, self.longest_batched = config, self.WINDOW_SECONDS

    def prepare(self, samples: list[Sample]) -> Inputs:
        windows = [
            (owner, *window)
            for owner, sample in enumerate(samples)
            for window in self._windows(self.listen(sample))
        ]
        clips = [window[1] for window in windows]
        padded = self._can_pad and len(samples) > 1
        options = {"sampling_rate": self.rate, "return_tensors": "pt", "padding": True}
        calls = [
            self.extractor(g, **options) for g in ([clips] if padded else [[c] for c in clips])
        ]
        return {name: [call[name] for call in calls] for name in calls[0]} | {
            "spans": tuple((owner, start, end) for owner, _, start, end in windows)
        }

    def ask(self, runtime: Runtime, batch: Inputs) -> Any:
        names = [name for name in batch if name != "spans"]
        rows = []
        for values in zip(*(batch[name] for name in names), strict=True):
            inputs = dict(zip(names, values, strict=True))
            best: Any = runtime.forward(Forward(inputs))[0].argmax(dim=-1).cpu()
            if len(best) > 1:
                frames = inputs["attention_mask"].sum(-1)
                for size, stride in zip(
                    self._config.conv_kernel, self._config.conv_stride, strict=True
                ):
                    frames = (frames - size) // stride + 1
                best = [row[:count] for row, count in zip(best, frames.tolist(), strict=True)]
            rows += list(best)
        return rows

    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        frames: list[list[int]] = [[] for _ in samples]
        for (owner, start, end), row in zip(batch["spans"], output, strict=True):
            frames[owner] += row[round(start * len(row)) : round(end * len(row))].tolist()
        return [Prediction(self.tokenizer.decode(tokens).strip()) for tokens in frames]

    def _windows(self, clip: np.ndarray) -> list[tuple[np.ndarray, float, float]]:
        """Pieces of the clip, each with the shares of it between which its frames count."""
        clip = np.pad(clip, (0, max(0, int(self.SHORTEST_SECONDS * self.rate) - len(clip))))
        size, context = self.WINDOW_SECONDS * self.rate, self.CONTEXT_SECONDS * self.rate
        windows = []
        for start in range(0, len(clip), size):
            first = max(0, start - context)
            piece = clip[first : start + size + context]
            end = min(len(clip), start + size)
            windows.append((piece, (start - first) / len(piece), (end - first) / len(piece)))
        return windows
