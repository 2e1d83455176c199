"""The default runtime: a transformers model in this process, with any swaps in it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from evalkit.runtimes.runtime import (
    ForcedDecoding,
    Forward,
    Generation,
    LogLikelihood,
    Runtime,
    Transcription,
)
from evalkit.runtimes.shortcuts import taking_shortcuts
from evalkit.runtimes.swapping import weight_bytes
from evalkit.swaps.loops import find_generating

# A checkpoint may ship other values for these, and they would outlive a fresh GenerationConfig.
NEUTRAL = {
    "do_sample": False,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "length_penalty": 1.0,
    "min_length": 0,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
}
_NO_SUCH_TOKEN = 1 << 30


class TorchRuntime(Runtime):
    def __init__(self, module: Any) -> None:
        self.module = module

    def forward(self, request: Forward) -> tuple[Tensor, ...]:
        output = self.module(**request.inputs)
        return tuple(getattr(output, name) for name in request.outputs)

    def log_likelihood(self, request: LogLikelihood) -> Tensor:
        """Run one pass, in which the output head sees only the positions that are asked for."""
        inputs, picked = {"input_ids": request.input_ids}, []
        if request.embeddings is not None:
            inputs = {"inputs_embeds": request.embeddings}
        if request.visible is not None and request.position_ids is not None:
            zero = request.visible.new_zeros((), dtype=next(self.module.parameters()).dtype)
            mask = zero.where(request.visible, torch.finfo(zero.dtype).min)
            inputs |= {"attention_mask": mask, "position_ids": request.position_ids}

        def pick(_head: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            picked.append(True)
            return (args[0].flatten(0, 1)[request.places][None], *args[1:])

        head = self.module.get_output_embeddings() or torch.nn.Identity()
        with head.register_forward_pre_hook(pick):
            logits = self.module(**inputs, use_cache=False).logits
        return (logits[0] if picked else logits.flatten(0, 1)[request.places]).float()

    def decode(self, request: ForcedDecoding) -> Tensor:
        """Force the tokens through `generate`, so that it runs the code that a service would."""
        following, prompt = F.pad(request.tokens, (0, 1)), request.tokens[:, : request.prompt]
        mask = torch.ones_like(prompt)
        mask[-1, : request.padding] = 0
        generate, inputs = self.module.generate, {"input_ids": prompt, "attention_mask": mask}
        if request.encoder_inputs:
            # Whisper's own `generate` would put a prompt of its own first.
            generate = functools.partial(GenerationMixin.generate, self.module)
            inputs = request.encoder_inputs | {"decoder_input_ids": prompt}

        def choose_given(so_far: Tensor, scores: Tensor) -> Tensor:
            return torch.zeros_like(scores).scatter_(1, following[:, so_far.shape[1], None], 1.0)

        output = generate(
            **inputs,
            **NEUTRAL | {"return_dict_in_generate": True},
            output_logits=True,
            num_beams=1,
            use_cache=True,
            prefill_chunk_size=request.chunk or None,
            max_length=None,
            max_new_tokens=request.steps,
            eos_token_id=_NO_SUCH_TOKEN,
            pad_token_id=0,
            logits_processor=LogitsProcessorList([choose_given]),
        )
        return torch.stack(output.logits, dim=1).float()

    def generate(self, request: Generation) -> tuple[Tensor, int]:
        if not self._may_cut_short(request.beams):
            return self._generate(request)
        with taking_shortcuts(self.module):
            # So padded, a row that a stop string has ended leaves the batch too.
            return self._generate(replace(request, pad_token=request.end_token))

    def _may_cut_short(self, beams: int) -> bool:
        module = self.module
        is_plain = self.takes_shortcuts and beams == 1 and find_generating(module) is module
        return is_plain and module.device.type == "cpu" and module.dtype is torch.float32

    def _generate(self, request: Generation) -> tuple[Tensor, int]:
        is_causal = not self.module.config.is_encoder_decoder
        start = request.inputs["input_ids"].shape[1] if is_causal else 1

        def stop_at_text(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
            assert request.has_stopped is not None
            stopped = [request.has_stopped(row) for row in tokens[:, start:].tolist()]
            return torch.tensor(stopped, device=tokens.device)

        live = [*range(len(request.inputs["input_ids"]))]

        def draw(tokens: Tensor, scores: Tensor) -> Tensor:
            if position := tokens.shape[1] - start:
                last = tokens[:, -1].tolist()
                live[:] = [row for row in live if last[row] not in request.end_tokens]
            # Greedy decoding then takes what was drawn.
            forced = torch.zeros_like(scores)
            if live:
                forced[live, request.choose(scores[live], live, position)] = 1.0
            return forced

        tokens = self.module.generate(
            **request.inputs,
            **NEUTRAL | _min_tokens_option(request.min_new_tokens),
            logits_processor=LogitsProcessorList([draw] if request.sampling else []),
            num_beams=request.beams,
            max_new_tokens=request.max_new_tokens,
            eos_token_id=request.end_tokens or None,
            pad_token_id=request.pad_token,
            stopping_criteria=StoppingCriteriaList([stop_at_text] if request.has_stopped else []),
        )
        # BART and Marian are made to end in the last slot, whether they had finished or not.
        is_forced = self.module.generation_config.forced_eos_token_id is not None
        return tokens[:, start:].cpu(), request.max_new_tokens - is_forced

    def transcribe(self, request: Transcription) -> tuple[Any, int]:
        is_quick = self._may_cut_short(request.beams)
        with taking_shortcuts(self.module) if is_quick else contextlib.nullcontext():
            return self._transcribe(request)

    def _transcribe(self, request: Transcription) -> tuple[Any, int]:
        lengths = [0]

        def note_length(tokens: Tensor, scores: Tensor) -> Tensor:
            lengths.append(tokens.shape[1] + 1)
            return scores

        by_word = request.timestamps == "word"
        output = self.module.generate(
            input_features=request.features,
            attention_mask=request.attention_mask,
            **request.options | _min_tokens_option(request.min_new_tokens),
            do_sample=False,
            num_beams=request.beams,
            max_length=request.max_length,
            max_new_tokens=None,
            logits_processor=LogitsProcessorList([note_length]),
            return_timestamps=bool(request.timestamps),
            return_token_timestamps=by_word or None,
            return_segments=by_word,
            # Otherwise a stray timestamp token restarts the decoding of a short clip.
            force_unique_generate_call=not request.timestamps,
        )
        if not by_word:
            return output.cpu(), max(lengths)
        times = [
            torch.tensor([float(t) for part in parts for t in part["token_timestamps"]])
            for parts in output["segments"]
        ]
        return list(zip(output["sequences"].cpu(), times, strict=True)), max(lengths)

    def weight_bytes(self) -> int:
        return weight_bytes(self.module)

    @contextlib.contextmanager
    def watching(self, see: Callable[[Tensor], None]) -> Iterator[None]:
        def pass_on(_module: Any, _inputs: Any, output: Any) -> None:
            if isinstance(logits := getattr(output, "logits", None), Tensor):
                see(logits)

        with self.module.register_forward_hook(pass_on):
            yield


def _min_tokens_option(tokens: int | None) -> dict[str, int]:
    return {"min_new_tokens": tokens} if tokens else {}
