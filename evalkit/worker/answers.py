"""What a worker answers in `search`, `explain`, `try` and a suite. Nothing here needs torch."""

from typing import Any, TypedDict

from evalkit.store.tries import ProfileRow


class Answer(TypedDict, total=False):
    # In place of all other keys, if the candidate failed.
    error: str
    is_misfit: bool
    # What users' code read meanwhile.
    dependencies: dict[str, Any]
    modules: list[list[str]]
    entry_error: float | None


class Survey(Answer):
    """Describes the baseline and its data."""

    # The blocks of each stack, and each other linear layer by itself.
    scopes: dict[str, list[str]]
    # The layers that are given their bits together, and those that share the token embeddings.
    tensors: list[list[str]]
    embeddings: list[str]
    parameters: int
    batches: int
    # For a mean batch of the baseline: on the clock, and where it may take shortcuts.
    batch_seconds: float
    untimed_seconds: float
    # The same for what probes take, which is windows in place of long recordings.
    probed_batches: int
    probed_seconds: float
    samples: int
    pieces: int
    sample_hashes: list[str]
    withheld: int
    # Those in pieces, of which a long recording has many, and in batches.
    withheld_pieces: int
    withheld_batches: float
    # Whether those are only some of the samples that the search does not see.
    is_cut: bool
    # The share of a loss that shows, which is less where a model wrote the references.
    visible: float
    shares_groups: bool
    metric: tuple[Any, ...]
    stops_loops: bool


class Probe(Answer):
    """Holds the figures of a teacher-forced run."""

    kl: float
    top1: float
    output_error: float
    seconds: float
    longest: float
    # The seconds spent in each block.
    sites: dict[str, float]
    interpreted: bool
    # The bytes that it would ship. If it was asked for, its share of the baseline's peak memory.
    size: int
    memory: float | None


class Option(TypedDict):
    """Says what a tensor takes in one type, and the KL that it would add by itself."""

    type: str
    bytes: int
    harm: float


class Menu(Answer):
    """Lists each tensor's options, and gives the size of everything else."""

    fixed_bytes: int
    tensors: dict[str, list[Option]]


class Score(Answer):
    """Holds each side's counts for each piece, and its seconds, from a free run of the task."""

    baseline: list[Any]
    variant: list[Any]
    runaways: int
    seconds: list[float]


class BaselineProfile(Survey):
    """Holds what a workbench learns from its first run of the baseline."""

    rows: list[ProfileRow]
    # The fields of a `Forecast`, for the samples that a submission is judged on.
    forecast: dict[str, Any]
    # The environment variables that the user's task or metric has read.
    variables: list[str]
