"""The records in a journal. docs/formats.md describes them. Format 1 lacks some of the keys."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from evalkit.gate.pieces import Pieces, join_sides
from evalkit.gate.shapes import ShapeReport
from evalkit.gate.spread import Spread
from evalkit.store.identity import Machine


class Scored(TypedDict):
    """It holds one side's prediction for one sample."""

    value: Any
    counts: list[float | None]
    # For a long recording: the counts of its pieces, which sum to `counts`.
    pieces: NotRequired[list[list[float]]]
    tokens: int
    runaway: bool
    stopped: NotRequired[bool]
    longest: NotRequired[float]
    times: NotRequired[list[Any]]
    text: NotRequired[str]
    written: NotRequired[int]
    second_value: NotRequired[Any]
    second_counts: NotRequired[list[float | None]]


class SampleEntry(TypedDict):
    id: str
    group: str | None
    length: float
    input: str
    input_hash: str
    reference: Any
    baseline: Scored
    variant: Scored
    time_shifts: NotRequired[list[float | None]]
    # A recording's file, and the second at which the sample starts in it.
    audio: NotRequired[tuple[str, float]]
    model_labelled: NotRequired[bool]
    # On a sample with a transcript: the reference model's errors, and the baseline's against it.
    reference_check: NotRequired[tuple[float, float]]


class BatchEntry(TypedDict, total=False):
    """A batch that was no timed pair has only the first five keys, and perhaps its divergence."""

    index: int
    finite: bool
    variant_seconds: float
    baseline_seconds: float | None
    # Whether an output of either side ran to its limit, or was stopped.
    ran_away: bool
    baseline_first: bool
    block: int
    warm_up_seconds: float
    queued_seconds: float
    baseline_work: float
    variant_work: float
    # The seconds to the first token, and the number of steps.
    baseline_steps: tuple[float, int]
    variant_steps: tuple[float, int]
    longest_outputs: list[int]
    divergence: dict[str, float]
    spread: Spread
    decoding: dict[str, float]


class CoverageEntry(TypedDict):
    modules: list[str]
    weight_share: float | None
    notes: list[str]


class Rounding(TypedDict):
    """It holds the KL that half precision alone gives the baseline, and how that was found."""

    by: str
    kl: float


class Setup(TypedDict, total=False):
    """Each list has the baseline's value, and then the variant's, but for `coverage`."""

    machine: Machine
    dtype: str
    variant_dtype: str
    task: dict[str, Any]
    classes: list[str]
    unit: str
    # The fields of `Units`, in which messages count the data.
    units: dict[str, Any]
    # The reference model's size over the baseline's, if the two are of one kind.
    reference_size: float | None
    decodes: bool
    workload: str
    causal: bool
    resident: str
    metric: tuple[Any, ...]
    chance: float
    samples: int
    cut: int
    searched: int
    signature: list[str]
    model_class: str | None
    same_weights: bool
    through_cache: list[bool]
    stop_loops: str | bool
    tf32: bool | None
    batches: int
    timed_batches: int
    interpreted: bool
    simulated: bool
    only_unpacked: bool
    probes_shapes: bool
    unrounded: bool
    weight_bytes: list[int | None]
    # The bytes that each side would ship, and the number of its weights.
    sizes: list[int | None]
    parameters: list[int | None]
    rounding: Rounding | None
    # Why the variant cannot be approved, whatever it scores.
    obstacles: list[str]
    first_call_seconds: list[float | None] | None
    choices: list[dict[str, str]]
    coverage: list[CoverageEntry]


class Entry(TypedDict, total=False):
    setup: Setup
    samples: list[SampleEntry]
    batches: list[BatchEntry]
    calls: list[list[int]]
    peak_bytes: list[int | None]
    trivial_score: float | None
    inconclusive_reason: str | None
    previous_look: int
    scores: dict[str, Any]
    dependencies: dict[str, Any]
    shapes: ShapeReport
    tested_shapes: dict[str, list[int]]
    failure: str
    blame: str
    restart: bool


def pieces_of(scored: Scored) -> Sequence[Sequence[Any]]:
    return scored.get("pieces") or [scored["counts"]]


def pair_pieces(samples: Sequence[SampleEntry]) -> Pieces | None:
    """Return both sides' counts piece by piece, or None if no sample is in several pieces."""
    if not any("pieces" in sample["baseline"] for sample in samples):
        return None
    return [join_sides(pieces_of(s["baseline"]), pieces_of(s["variant"])) for s in samples]
