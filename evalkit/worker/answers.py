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
    batches: int
    batch_seconds: float
    samples: int
    sample_hashes: list[str]
    withheld: int
    # Those in pieces, of which a long recording has many, and in batches.
    withheld_pieces: int
    withheld_batches: float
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
