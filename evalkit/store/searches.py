"""What `search` and `explain` store. docs/formats.md and docs/search.md describe the keys."""

from typing import NotRequired, TypedDict


class FrontierPoint(TypedDict):
    variant: str
    added: str
    kl: float
    estimated_speedup: float
    speedup: float | None
    loss: float | None
    samples: int
    dropped: str | None


class VariantSpeed(TypedDict):
    variant: str
    speedup: float | None
    speedup_low: float | None
    speedup_high: float | None
    # Whether it is shown to be faster than `lossless`.
    pays: NotRequired[bool]


class Summary(TypedDict):
    model: str
    metric: str
    budget: float
    loss_unit: str
    samples: int
    command: str


class SizePoint(TypedDict):
    size: int
    # The sum of what its tensors would add by themselves.
    kl: float
    loss: float | None
    samples: int
    dropped: str | None


class Findings(TypedDict, total=False):
    """Holds what a search found on its own samples. The last three are for the goal of size."""

    unconfirmed: list[FrontierPoint]
    over_lossless: list[VariantSpeed]
    unusable: dict[str, str]
    misfits: list[str]
    sizes: list[SizePoint]
    # Of a GGUF file: its metadata, and the tensors that stay as they are.
    fixed_bytes: int
    # How many tensors of each type every finalist has.
    finalists: list[dict[str, int]]


class SearchSummary(Summary, Findings, total=False):
    withheld: int
    shares_groups: bool
    trials: int
    confirmed: list[str]
    winner: str | None
    record: str
    winning: VariantSpeed
    winning_size: int | None
    winning_types: dict[str, int]


class BlockEffect(TypedDict, total=False):
    """It says what a variant does in one block alone, or has an `error` in place of figures."""

    block: str
    error: str
    entry_error: float | None
    output_error: float
    kl: float
    top1: float
    loss: float | None
    time_saved: float | None
    harmful: bool
    passes_tolerance: bool | None


class Explanation(Summary):
    variant: str
    tolerance: float
    harmful_kl: float
    blocks: list[BlockEffect]
    together: BlockEffect
