"""Long recordings whose true loss is known: made-up ones with bursts, and real runs."""

import csv
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evalkit.gate.decision import Criteria, Evidence, decide
from evalkit.gate.metrics import METRICS
from evalkit.gate.stand_ins import StandIn

POOLS = Path(__file__).with_name("pools")
AUDIO, REFERENCES = ("clean", "noisy"), ("small", "base", "wav2vec2")
VARIANTS = ("int8", "int4", "gelu_sigmoid", "kv_cache", "short_head")
# As in LibriSpeech. A made-up recording has ten windows of 30 s.
WINDOW_WORDS, WINDOWS, WORDS_PER_HOUR = 81, 10, 9720
_CHECKED_RECORDINGS = 5


@dataclass(frozen=True)
class Recordings:
    # Draws one recording: for each piece, the baseline's errors, the variant's and the words.
    draw: Callable[[np.random.Generator], np.ndarray]
    # The true loss.
    budget: str
    # If a model wrote the references: for each recording, the three counts of a `StandIn`.
    checks: np.ndarray | None = None


def bursts(windows: int = 1, spread: float = 0.0, pieces: int = 12) -> Recordings:
    """The variant loses 1pp by skipping that many windows at once, more so in some recordings."""
    words, burst, wer = WINDOW_WORDS * WINDOWS, WINDOW_WORDS * windows, 0.07
    starts = np.linspace(0, words, pieces, endpoint=False).astype(int)

    def draw(rng):
        old = rng.random(words) < wer
        new, chance = old.copy(), 0.01 / (1 - wer) * words / burst
        chance *= rng.gamma(1 / spread**2, spread**2) if spread else 1
        for start in rng.integers(words, size=rng.poisson(chance)):
            new[(start + np.arange(burst)) % words] = True
        return np.add.reduceat(np.stack([old, new, np.ones(words)], axis=1), starts)

    # Bursts that overlap cost a little less.
    overlap = 0.01 / (1 - wer) * (1 + spread**2) / 2
    return Recordings(draw, f"{1 - overlap:.4f}pp")


def read_pool(audio: str) -> dict[str, np.ndarray]:
    with (POOLS / f"whisper-long-{audio}.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {name: np.array([float(row[name]) for row in rows]) for name in rows[0]}


def real(audio: str, variant: str, reference: str = "truth", unit: str = "pp") -> Recordings:
    """The counts are against that reference, and the budget is the loss against the truth."""
    pool = read_pool(audio)
    starts = np.flatnonzero(np.diff(pool["recording"], prepend=-1))
    table = np.stack([pool[f"{reference}:{name}"] for name in ("baseline", variant, "words")], 1)
    recordings = np.split(table, starts[1:])
    old, new, words = (pool[f"truth:{name}"].sum() for name in ("baseline", variant, "words"))
    loss, checks = 100 * (new - old) / (words if unit == "pp" else old), None
    if reference != "truth":
        columns = f"truth:{reference}", "truth:baseline", f"{reference}:baseline"
        checks = np.add.reduceat(np.stack([pool[name] for name in columns], 1), starts)
    return Recordings(
        lambda rng: recordings[rng.integers(len(recordings))], f"{loss:.4f}{unit}", checks
    )


def simulate_hours(
    population: Recordings, hours: float, draws: int, groups: str = "fixed", has_margin: bool = True
) -> Counter[str]:
    """Count the verdicts on so much audio, at a budget that equals the true loss."""
    rng, verdicts = np.random.default_rng(round(60 * hours)), Counter()
    criteria = Criteria(population.budget, 0, "confident", 0.95, False, groups=groups)
    for _ in range(draws):
        pieces, words = [], 0
        while words < hours * WORDS_PER_HOUR:
            pieces.append(population.draw(rng))
            words += pieces[-1][:, 2].sum()
        sums, numbers = np.array([table.sum(axis=0) for table in pieces]), [*range(len(pieces))]
        stand_in = None
        if population.checks is not None and has_margin:
            checked = rng.choice(population.checks, _CHECKED_RECORDINGS).sum(axis=0)
            stand_in = StandIn(numbers, *checked, size_ratio=None)
        evidence = Evidence(
            METRICS["wer"], sums[:, [0, 2]], sums[:, [1, 2]], numbers, len(pieces), True,
            np.empty((0, 2)), True, pieces=pieces, stand_in=stand_in,
        )  # fmt: skip
        verdicts[decide(evidence, criteria).verdict] += 1
    return verdicts


BURSTS = {
    "a skipped window": bursts,
    "the same, mostly in a few recordings": lambda: bursts(spread=2.0),
}
BEYOND_REACH = {
    "three windows in a row": lambda: bursts(3),
    "a whole recording": lambda: bursts(WINDOWS),
    "a skipped window, were pieces 10 s long": lambda: bursts(pieces=30),
}
