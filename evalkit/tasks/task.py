"""A task turns samples into requests to a runtime, and its answers into predictions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError
from evalkit.gate.spread import Spread
from evalkit.runtimes.runtime import ForcedDecoding, Runtime
from evalkit.scoring.fitness import commonest_answers

# One batch, as `prepare` made it.
Inputs = dict[str, Any]
_LOGITS = ("logits", "start_logits", "end_logits")


@dataclass(frozen=True)
class Setting:
    """Says what a task is built for. Its options arrive beside this, as keyword arguments."""

    folder: str
    metric: str
    device: torch.device
    dtype: torch.dtype
    trust_remote_code: bool = False
    # The checkpoint's plain model, for a task that must ask it something before the run.
    load_model: Callable[["Task"], Any] | None = field(default=None, compare=False)
    job: Any = field(default=None, compare=False)

    def load(self, auto_class: Any) -> Any:
        """Load the checkpoint's config, tokenizer or processor."""
        return auto_class.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)


@dataclass(frozen=True)
class Prediction:
    value: Any  # JSON data: a transcript, a label, a log loss
    tokens: int = 0  # generated
    runaway: bool = False  # decoding ran into its limit
    finite: bool = True
    stopped: bool = False  # by stop_loops
    longest: float = 0  # the tokens that a runaway would have left
    times: list[Any] | None = None  # in speech: each piece of text, with its start and its end
    text: str | None = None  # all that the model wrote, where the value was picked out of it
    counts: list[float] | None = None  # if the task has scored it already
    second_value: Any = None  # in retrieval: what it found in the other index
    written: int | None = None  # the characters that it generated, with any thought


@dataclass(frozen=True)
class Decoding:
    """Says what `workload=decode` times: a prompt, and then the text's own next tokens."""

    prompt_tokens: int
    new_tokens: int

    def prompt_length(self, width: int) -> int:
        return max(1, min(self.prompt_tokens, width // 2))

    def request(self, tokens: torch.Tensor) -> ForcedDecoding:
        start = self.prompt_length(tokens.shape[1])
        return ForcedDecoding(tokens, start, max(1, min(self.new_tokens, tokens.shape[1] - start)))


@dataclass(frozen=True)
class Divergence:
    # For each sample: its `tokens`, those `agreeing` on the likeliest, and their summed `kl`.
    sums: list[dict[str, Any]]
    spread: Spread


class Task(ABC):
    # The transformers class that loads the model.
    model_class: Any
    # Throughput is in this unit, and `work` counts it.
    unit = "samples"
    # Longer samples get a batch to themselves.
    longest_batched = math.inf
    # Does it feed the model its own outputs, so that it can loop?
    decodes = False
    # The tokens that end a row, beside those of the model's own settings.
    end_tokens: Sequence[int] = ()
    # A checkpoint may lack these, as the task never uses them. This one is for training only.
    unused_weights: tuple[str, ...] = ("masked_spec_embed",)
    # What guessing scores.
    chance = 0.0
    # For perplexity: the log loss of a model that ignores its input.
    trivial_loss: float | None = None
    # (reference, value) -> counts, where the metric's usual way will not do.
    score: Callable[..., list[float]] | None = None
    # (sample, the model's text) -> counts, where the reference alone does not decide them.
    grade: Callable[[Sample, Any], list[float]] | None = None
    # Which way is better, for the counts that its predictions bring.
    higher_is_better = True
    # (samples, the baseline's `extract`, the variant's output) -> how far the two lie apart.
    diverge: Callable[..., Divergence | None] | None = None
    # A model may find its way by special tokens, so a warm-up leaves them in place.
    _unperturbed: Sequence[int] = ()
    # What is timed in place of `ask`, if anything. The score then comes through the cache.
    workload: Decoding | None = None
    # In retrieval: is the corpus embedded anew, or is the baseline's index kept?
    index_kind: Literal["new", "kept"] | None = None

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.classes: list[str] = []
        self.normalize: Callable[[str], str] = str

    @abstractmethod
    def prepare(self, samples: list[Sample]) -> Inputs:
        """Return the model's inputs, on the host. It is untimed, and done once for both sides."""

    def ask(self, runtime: Runtime, batch: Inputs) -> Any:
        """Run the model, on the clock. The batch is on the device, and outputs end on the host."""
        if runtime.module is None:
            runtime.refuse("be called as a torch model")
        return self.predict(runtime.module, batch)

    def predict(self, model: Any, batch: Inputs) -> Any:
        """Call the torch model itself, as a user's task may in place of requests in `ask`."""
        raise EvalkitError(f"the task {type(self).__name__} must define predict(model, batch)")

    @abstractmethod
    def read(self, samples: list[Sample], batch: Inputs, output: Any) -> list[Prediction]:
        """Return one prediction per sample. It is untimed."""

    def arrange(self, samples: list[Sample]) -> list[Sample]:
        """Return the samples as this model takes them, and raise for those that it cannot take."""
        return samples

    def leave_out(self, samples: list[Sample], sample_hashes: set[str]) -> list[Sample]:
        """Return the arranged samples without what tries or a search have used."""
        return [sample for sample in samples if sample_hashes.isdisjoint(sample.sample_hashes)]

    def shorten(self, sample: Sample) -> Sample:
        """Return a quick version of a sample, on which to look for faults. It is never scored."""
        return sample

    def windows(self, sample: Sample) -> list[Sample]:
        """Return parts of a long sample that are quick to run, and like the whole in their work."""
        return [sample]

    def adapt(self, model: Any) -> None:  # noqa: B027
        """Inspect or adjust each plain torch model, once, when it has been loaded."""

    def warm_up(self, runtime: Runtime, batch: Inputs, tokens: int | None = None) -> None:
        """Run the model on a batch's shapes but other values, so no answer can be remembered.

        A task that decodes makes that many `tokens`, or else a few.
        """
        self.ask(runtime, perturb(batch, self._unperturbed))

    def build_index(self, probe: Callable[[Callable[[Runtime, Inputs], Any], Inputs], Any]) -> Any:
        """Work out what a side needs once, untimed. `probe(call, batch)` calls its runtime."""
        return None

    def search(self, index: Any, output: Any) -> Any:
        """Turn the output of `ask` into what `read` is given. It is untimed."""
        return output

    def match(self, baseline: Any) -> None:  # noqa: B027
        """Align another checkpoint's task with the baseline's, or raise if that cannot be done."""

    def trivial_answers(self, samples: list[Sample], *said: list[Any]) -> list[list[Any]]:
        """Return what a few models that ignore their input would say to each of these samples."""
        labels = [sample.reference for sample in samples if sample.reference in self.classes]
        return [[value] * len(samples) for value in commonest_answers(*said, labels)]

    def logits_of(self, inputs: dict[str, Any], output: Any) -> dict[str, torch.Tensor]:
        """Pick from one forward pass the tensors that a search compares between two models."""
        fields = {name: getattr(output, name, None) for name in _LOGITS}
        return {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}

    def plain(self, value: Any) -> Any:
        """Return a reference or a prediction as the `evaluate` library takes it."""
        if isinstance(value, list):
            return [*map(self.plain, value)] if len(value) != 1 else self.plain(value[0])
        return self.classes.index(value) if self.classes else self.normalize(value)

    def work(self, samples: list[Sample], predictions: list[Prediction]) -> float:
        return len(samples)

    def extract(self, output: Any) -> Any:
        """Return what `diverge` needs of the baseline's output, or None if it has no logits."""
        return None

    def output_bytes(self, samples: list[Sample]) -> int:
        """Return the size of the output that `diverge` takes from one side."""
        return 0

    def describe(self) -> dict[str, Any]:
        """Return the settings worth recording, such as how it decodes."""
        return {}


def perturb(value: Any, special_tokens: Sequence[int] = (), name: str = "") -> Any:
    """Return the inputs with other floats and token ids, in the same shapes."""
    if isinstance(value, dict):
        return {key: perturb(item, special_tokens, key) for key, item in value.items()}
    if isinstance(value, list):
        return [perturb(item, special_tokens, name) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_floating_point():
        return value * 0.9 + 0.01
    if name != "input_ids":
        return value
    special, other = value.new_tensor(special_tokens), (value - 1).abs()
    return torch.where(torch.isin(value, special) | torch.isin(other, special), value, other)
