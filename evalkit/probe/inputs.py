"""Captures a task's real inputs, and tiles or cuts them to any shape."""

import contextlib
import functools
import inspect
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel

from evalkit.guards.calls import tensors_in
from evalkit.runtimes.runtime import ForcedDecoding, Forward, LogLikelihood, Runtime
from evalkit.swaps.loops import find_generating
from evalkit.swaps.shapes import MAIN_INPUTS
from evalkit.tasks.task import Inputs, Task
from evalkit.text import count_of

Kind = Literal["causal", "encoder-decoder", "encoder"]
# The output head is the largest layer, so it computes about this many logits in a call.
_LOGITS = 1 << 21
_LAST_PLACES = 8
# In pixels or frames.
_SHIFT = 37


@dataclass(frozen=True)
class Shape:
    rows: int
    # In tokens, audio samples or frames. It is 0 where the model fixes it.
    length: int
    # It decodes this many tokens. The first comes with the prompt, and the others from the cache.
    steps: int = 0
    # The tokens in the prompt of an encoder-decoder model's decoder.
    written: int = 0
    # The prompt enters the cache in parts of this many tokens, as in a chat's later turns.
    chunk: int = 0
    # The position of the first token.
    start: int = 0
    is_padded: bool = False
    # Each turn gives the same shape other values.
    turn: int = 0

    @property
    def size(self) -> int:
        return self.rows * (self.start + self.length + self.written + self.steps or 1)

    @property
    def position(self) -> int:
        """Return the number of tokens that the last step of decoding sees."""
        return (self.written or self.length) + self.steps - 1

    def describe(self, unit: str) -> str:
        words = count_of(self.rows, "padded row" if self.is_padded else "row")
        if self.length:
            words += f" of {count_of(self.length, unit)}"
        if self.chunk:
            words += f" in parts of {self.chunk}"
        if self.start:
            words += f" from position {self.start:,}"
        if self.steps:
            words += f", decoded to position {self.position:,}"
        return words


@dataclass(frozen=True)
class Template:
    """Holds the model's inputs in the first request that a task makes for a batch."""

    kind: Kind
    inputs: dict[str, Tensor]
    # The names of the outputs. A user's task does not say them.
    outputs: tuple[str, ...] = ()
    # The length of each row without its padding. It is empty where the model fixes the length.
    lengths: tuple[int, ...] = ()
    # The part of the model that a user's task calls, such as one tower of two.
    part: str = ""

    @property
    def main(self) -> Tensor:
        name = next((name for name in MAIN_INPUTS if name in self.inputs), None)
        return self.inputs[name] if name else next(iter(self.inputs.values()))

    @property
    def unit(self) -> str:
        if not self.main.is_floating_point():
            return "token"
        return "audio sample" if self.main.ndim == 2 else "frame"

    @property
    def shape(self) -> Shape:
        return Shape(len(self.main), self.main.shape[1] if self.lengths else 0)

    def resize(self, shape: Shape) -> dict[str, Tensor]:
        """Repeat the rows, and the middle of each, so that opening and closing tokens stay.

        Each repeat of a row is shifted, or a kernel that reads the wrong row could get the same.
        """
        numbers = torch.arange(shape.rows) + shape.turn * (1 + len(self.main))
        rows, shifts = numbers % len(self.main), numbers // len(self.main)
        if self.lengths:
            length = shape.length + (shape.steps if self.kind == "causal" else 0)
            sizes = torch.tensor(self.lengths)[rows, None]
            columns = 1 + (torch.arange(length) - 1 + shifts[:, None]) % (sizes - 2).clamp_min(1)
            if not shape.turn:
                columns[:, -1:] = sizes - 1
                columns[:, 0] = 0
            columns = columns.minimum(sizes - 1)
        resized = {}
        for name, tensor in self.inputs.items():
            if self.lengths and tensor.shape[:2] == self.main.shape[:2]:
                resized[name] = tensor[rows[:, None], columns]
            elif tensor is self.main:
                moves = zip(rows.tolist(), shifts.tolist(), strict=True)
                resized[name] = torch.stack([tensor[r].roll(_SHIFT * n, -1) for r, n in moves])
            else:
                resized[name] = tensor[rows] if len(tensor) == len(self.main) else tensor
        if shape.is_padded:
            resized["attention_mask"] = self.mask(shape)
        return resized

    def mask(self, shape: Shape) -> Tensor:
        """Return a mask that hides half of the last row, at the side where this model is padded."""
        mask = torch.ones(shape.rows, shape.length, dtype=torch.long)
        mask[-1, shape.length - shape.length // 2 :] = 0
        return mask.flip(1) if self.kind == "causal" else mask

    def ask(self, shape: Shape, config: Any, runtime: Runtime, inputs: Inputs) -> list[Tensor]:
        """Run the model on inputs that `resize` has made for that shape."""
        if self.kind == "encoder":
            if self.outputs:
                return [*runtime.forward(Forward(inputs, self.outputs))]
            return tensors_in(runtime.module.get_submodule(self.part)(**inputs))[:1]
        device = next(iter(inputs.values())).device
        if self.kind == "encoder-decoder":
            tokens = _made_up_text(config, shape).to(device)
            request = ForcedDecoding(tokens, shape.written, shape.steps, encoder_inputs=inputs)
            return [*runtime.decode(request).unbind(1)]
        tokens = inputs["input_ids"]
        if shape.steps:
            padding = shape.length // 2 if shape.is_padded else 0
            decoding = ForcedDecoding(tokens, shape.length, shape.steps, padding, shape.chunk)
            return [*runtime.decode(decoding).unbind(1)]
        scoring = LogLikelihood(tokens, _scored_places(shape, config.vocab_size).to(device))
        if shape.start:
            visible = tokens.new_ones(1, 1, shape.length, shape.length).tril().bool()
            positions = shape.start + torch.arange(shape.length, device=device)[None]
            scoring = replace(scoring, visible=visible, position_ids=positions)
        return [runtime.log_likelihood(scoring)]


def _made_up_text(config: Any, shape: Shape) -> Tensor:
    """Return tokens for a decoder. Low numbers are common words in most vocabularies."""
    rows, columns = torch.arange(shape.rows)[:, None], torch.arange(shape.written + shape.steps)
    tokens = 3 + (211 * rows + 37 * columns + 101 * shape.turn) % (min(config.vocab_size, 2000) - 3)
    tokens[:, 0] = getattr(config, "decoder_start_token_id", None) or 0
    return tokens


def _scored_places(shape: Shape, vocabulary: int) -> Tensor:
    """Return places spread over the batch, with its last ones, where a last tile would lie."""
    total = shape.rows * shape.length
    spread = torch.linspace(0, total - 1, max(shape.rows, _LOGITS // vocabulary)).long()
    return torch.cat([spread, torch.arange(max(0, total - _LAST_PLACES), total)]).unique()


class _CapturedError(Exception):
    """Carries a request out of the task that made it."""

    def __init__(self, template: Template) -> None:
        self.template = template


class _CapturingRuntime(Runtime):
    def __init__(self, module: Any, config: Any) -> None:
        self.module, self._config = module, config
        self._generating: Kind = "encoder-decoder" if config.is_encoder_decoder else "causal"

    def forward(self, request: Forward) -> NoReturn:
        raise _CapturedError(_template("encoder", request.inputs, request.outputs))

    def log_likelihood(self, request: LogLikelihood) -> NoReturn:
        tokens = request.input_ids
        before_padding = tokens.ne(0).flip(1).cummax(dim=1).values.flip(1)
        inputs = {"input_ids": tokens, "attention_mask": before_padding.long()}
        raise _CapturedError(_template("causal", inputs))

    def generate(self, request: Any) -> NoReturn:
        raise _CapturedError(_template(self._generating, request.inputs))

    def transcribe(self, request: Any) -> NoReturn:
        window = request.features[..., : 2 * self._config.max_source_positions]
        raise _CapturedError(Template("encoder-decoder", {"input_features": window}))

    def capture_call(self, part: str, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Take the inputs from a user's task, which calls the torch model or a part of it."""
        others = [*inspect.signature(type(module).forward).parameters][2:]
        keys = [getattr(module, "main_input_name", "input_ids"), *others]
        given = dict(zip(keys, args, strict=False))
        names = (*MAIN_INPUTS, "attention_mask", "token_type_ids")
        inputs = {n: t for n, t in (given | kwargs).items() if n in names and torch.is_tensor(t)}
        if inputs.keys().isdisjoint(MAIN_INPUTS):  # a wrapper, whose inner model comes next
            return
        can_prompt = self._config.is_encoder_decoder or "input_ids" in inputs
        kind = self._generating if can_prompt and find_generating(self.module) else "encoder"
        if "input_features" in inputs and self._config.model_type == "whisper":
            template = Template(kind, {"input_features": inputs["input_features"]})
        else:
            template = _template(kind, inputs)
        # The whole model takes what its body takes, and runs its head too.
        is_body = module is getattr(self.module, "base_model", None)
        raise _CapturedError(replace(template, part="" if is_body else part))


def _template(kind: Kind, inputs: dict[str, Tensor], outputs: tuple[str, ...] = ()) -> Template:
    template = Template(kind, {name: tensor.cpu() for name, tensor in inputs.items()}, outputs)
    main, mask = template.main, template.inputs.get("attention_mask")
    if "pixel_values" in inputs or main.ndim not in (2, 3):
        return template
    if mask is None or mask.shape != main.shape[:2]:
        return replace(template, lengths=(main.shape[1],) * len(main))
    # Padding on the left moves to the right.
    order = torch.arange(len(main))[:, None], mask.eq(0).int().argsort(dim=1, stable=True)
    moved = {n: t[order] if t.shape[:2] == mask.shape else t for n, t in template.inputs.items()}
    return replace(template, inputs=moved, lengths=tuple(mask.sum(1).clamp_min(1).tolist()))


def capture_template(task: Task, config: Any, runtime: Runtime, batch: Inputs) -> Template | None:
    """Return the first request that the task makes for a batch. The model does not run."""
    capturing = _CapturingRuntime(module := runtime.module, config)
    with contextlib.ExitStack() as hooks:
        for name, part in module.named_modules() if module is not None else ():
            if not name or isinstance(part, PreTrainedModel):
                hook = functools.partial(capturing.capture_call, name)
                hooks.enter_context(part.register_forward_pre_hook(hook, with_kwargs=True))
        try:
            task.ask(capturing, batch)
        except _CapturedError as captured:
            return captured.template
    return None
