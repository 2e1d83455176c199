"""The requests that tasks make, and the interface of a runtime that answers them."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

import filelock
import torch
import transformers
from torch import Tensor

from evalkit.errors import EvalkitError
from evalkit.files import digest_files, files_in
from evalkit.runtimes.sampling import Sampling


@dataclass(frozen=True)
class Forward:
    """Asks for one forward pass. The answer is a tensor for each name in `outputs`."""

    inputs: dict[str, Tensor]
    outputs: tuple[str, ...] = ("logits",)


@dataclass(frozen=True)
class LogLikelihood:
    """Asks for a causal model's float32 logits at `places` of the flattened batch, in one pass."""

    input_ids: Tensor
    places: Tensor
    # Where texts share a row: which tokens each one may see, and their positions.
    visible: Tensor | None = None
    position_ids: Tensor | None = None
    # In place of the tokens' own embeddings. Only a torch module is asked this.
    embeddings: Tensor | None = None


@dataclass(frozen=True)
class TokenScores:
    """Asks a runtime that has no logits to score `targets` at `places`. A row holds one text.

    The answer is each target's log-probability, and whether it is the likeliest.
    """

    input_ids: Tensor
    places: Tensor
    targets: Tensor


@dataclass(frozen=True)
class ForcedDecoding:
    """Decodes `steps` given tokens after a prompt, one at a time, through the key-value cache.

    The answer is (rows, steps, vocabulary): the logits at the prompt's last token, and after it.
    """

    tokens: Tensor
    prompt: int
    steps: int
    # This many tokens at the start of the last row are masked.
    padding: int = 0
    # If it is set, the prompt enters the cache this many tokens at a time.
    chunk: int = 0
    # For an encoder-decoder model, whose decoder then gets the tokens.
    encoder_inputs: dict[str, Tensor] | None = None


@dataclass(frozen=True)
class Generation:
    """Asks for free decoding. The answer is the new tokens, and their limit.

    That is one number, or one for each row. A row that reaches its number is a runaway.
    """

    inputs: dict[str, Tensor]
    beams: int
    max_new_tokens: int
    end_tokens: list[int]
    pad_token: int
    # Given a row's new tokens, says whether it has reached a stop string.
    has_stopped: Callable[[list[int]], bool] | None = None
    min_new_tokens: int | None = None
    # Those strings, for a runtime that writes text.
    stop: Sequence[str] = ()
    # Without it, decoding is greedy. With it, each row has the seed of its noise.
    sampling: Sampling | None = None
    seeds: Sequence[int] = ()

    @property
    def end_token(self) -> int:
        return (self.end_tokens or [self.pad_token])[0]

    def prompts(self) -> list[list[int]]:
        """Return each row's tokens, without padding."""
        pairs = zip(self.inputs["input_ids"], self.inputs["attention_mask"], strict=True)
        return [row[mask.bool()].tolist() for row, mask in pairs]

    def choose(self, logits: Tensor, rows: list[int], position: int) -> Tensor:
        """Return the next token of each of these rows, which have written `position` tokens."""
        if self.sampling is None:
            return best_tokens(logits)
        return self.sampling.draw(logits, [self.seeds[row] for row in rows], position)


@dataclass(frozen=True)
class Transcription:
    """Asks for Whisper's decoding. The answer is the tokens, and the length that it reached.

    With `timestamps="word"`, the tokens are a list of rows, each with the time of every token.
    """

    features: Tensor
    attention_mask: Tensor
    # Whisper's `language` and `task`, if it is multilingual.
    options: dict[str, Any]
    max_length: int
    # A clip of over 30 s needs them.
    timestamps: bool | Literal["word"]
    min_new_tokens: int | None = None
    beams: int = 1


class Runtime:
    """Runs one side's model. It overrides the methods of the requests that it can answer."""

    name = "torch"
    # The torch module, for swaps, hooks and users' own tasks. No other runtime has one.
    module: Any = None
    # What the row should say about it.
    notes: Sequence[str] = ()
    # Why it cannot be approved as it is, each with its remedy.
    obstacles: Sequence[str] = ()
    # The number of its weights, if they may be others than the model's.
    parameter_count: int | None = None
    # It scores a text through its cache, by the code that writes one, so no check need show that.
    always_decodes = False
    # It scores more slowly than it reads, so the clock needs a call of its own, with `only_timed`.
    scores_apart = only_timed = False
    # It is set during a call that no clock judges, which may take shortcuts that change rounding.
    takes_shortcuts = False
    # Without logits, it answers `TokenScores` in place of `LogLikelihood`.
    has_logits = True
    # For a runtime in another process: where it answers, and with which model.
    served: tuple[str, ...] | None = None
    _on_logits: Callable[[Tensor], None] | None = None

    def forward(self, request: Forward) -> tuple[Tensor, ...]:
        self.refuse("run a forward pass")

    def log_likelihood(self, request: LogLikelihood) -> Tensor:
        self.refuse("score given text")

    def score_tokens(self, request: TokenScores) -> tuple[Tensor, Tensor]:
        self.refuse("score given text")

    def decode(self, request: ForcedDecoding) -> Tensor:
        self.refuse("decode through a cache")

    def generate(self, request: Generation) -> tuple[Tensor, int | list[int]]:
        self.refuse("generate text")

    def transcribe(self, request: Transcription) -> tuple[Any, int]:
        self.refuse("run Whisper's decoding")

    def weight_bytes(self) -> int | None:
        """Return the size of the weights, or None if it cannot be known."""
        return None

    @contextlib.contextmanager
    def watching(self, see: Callable[[Tensor], None]) -> Iterator[None]:
        """Pass `see` the logits of each forward pass, before an argmax could hide a NaN."""
        self._on_logits = see
        try:
            yield
        finally:
            self._on_logits = None

    def count_steps(self, steps: int) -> None:
        """Report steps of a decoder that hides its logits. The first call is its first token."""
        if self._on_logits:
            for _ in range(steps):
                self._on_logits(torch.zeros(()))

    def take_retries(self) -> int:
        """Return how many requests it had to repeat or set up for, since it was last asked."""
        return 0

    def refuse(self, what: str) -> NoReturn:
        raise EvalkitError(f"{self.name} cannot {what}, which this task needs: use another variant")


@dataclass(frozen=True)
class Host:
    """Holds what a runtime is built from. Its options arrive beside this, as keyword arguments."""

    device: torch.device
    threads: int
    # Gives a plain torch model of its own, to convert.
    load_model: Callable[[], Any]
    # A path without a suffix in the cache, which stands for this model, dtype and task.
    cache_stem: str
    # The checkpoint's folder, and a loader of its config or tokenizer from their Auto class.
    folder: str
    load: Callable[[Any], Any]
    # May it read only once what a request's rows begin with alike? Torch, on the clock, does not.
    shares_prefixes: bool = False

    def converted(self, name: str, write: Callable[[Path], None]) -> Path:
        """Return a folder in the cache, which `write` fills unless it is there and unchanged."""
        folder = Path(f"{self.cache_stem}-{name}")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            # The hash is written last, so a conversion that was interrupted has none.
            seal = folder / ".hash"
            if not seal.is_file() or seal.read_bytes() != digest_files(files_in(folder)).encode():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                write(folder)
                seal.write_text(digest_files(files_in(folder)))
        return folder


def read_end_tokens(folder: str, load: Callable[[Any], Any]) -> list[int]:
    """Read a checkpoint's end tokens from its files, since its model may never be loaded."""
    has_file = Path(folder, "generation_config.json").is_file()
    config = load(transformers.GenerationConfig if has_file else transformers.AutoConfig)
    ends = getattr(getattr(config, "text_config", None) or config, "eos_token_id", None)
    return [ends] if isinstance(ends, int) else [*(ends or ())]


def best_tokens(logits: Tensor) -> Tensor:
    """Return each row's argmax. On a CPU, NumPy's is several times as fast as torch's."""
    if logits.is_cpu and logits.dtype is torch.float32:
        return torch.from_numpy(logits.numpy().argmax(axis=-1))
    return logits.argmax(dim=-1)


def bytes_in(path: Path) -> int:
    return sum(file.stat().st_size for file in files_in(path))


def end_rows(rows: list[list[int]], at_limit: list[bool], end: int) -> tuple[Tensor, list[int]]:
    """Build the answer to a `Generation`, adding `end` to the rows that stopped in time."""
    width = max(len(row) + (not cut) for row, cut in zip(rows, at_limit, strict=True))
    limits = [len(row) if cut else width + 1 for row, cut in zip(rows, at_limit, strict=True)]
    padded = [row + [end] * (width - len(row)) for row in rows]
    return torch.tensor(padded, dtype=torch.long), limits


def logits_through_cache(runtime: Runtime, places: Tensor, tokens: Tensor, prompt: int) -> Tensor:
    """Return the logits at `places`, with the tokens after the first `prompt` fed one by one."""
    rows, columns = places // tokens.shape[1], places % tokens.shape[1]
    steps = runtime.decode(ForcedDecoding(tokens, prompt, max(1, int(columns.max()) - prompt + 2)))
    logits = steps[rows, (columns - prompt + 1).clamp_min(0)]
    if (early := columns < prompt - 1).any():
        request = LogLikelihood(tokens[:, :prompt].contiguous(), (rows * prompt + columns)[early])
        logits[early] = runtime.log_likelihood(request)
    return logits
