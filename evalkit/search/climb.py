"""Adds moves, the most time for the least harm first, to get a ladder of ever faster mixes."""

import functools
import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from scipy.special import stdtrit

from evalkit.gate.budget import Budget
from evalkit.gate.decision import Criteria
from evalkit.gate.metrics import NATS, Metric
from evalkit.gate.sizes import parse_size
from evalkit.job import LOSSLESS, UNCHANGED, Variant
from evalkit.search.moves import (
    WHOLE,
    Mix,
    Move,
    Scopes,
    as_variant,
    initial_moves,
    timed_sites,
    with_move,
)
from evalkit.search.trials import Trials
from evalkit.worker.answers import Probe

# Shares of the time. Smaller savings cannot be told from noise.
_LEAST_SAVING, _LEAST_BLOCK_SAVING = 0.02, 0.004
# In allowances: what a whole stack's move may cost unsplit, and where the ladder ends.
_CHEAP, _CEILING = 0.2, 6
# Candidates closer than this in speed, or in harm, count as one.
_LEAST_STEP, _SAME_HARM = 1.025, 1.15
# A move is timed in turns with the mix below it, until its saving is this certain.
_FEWEST_TURNS, _USUAL_TURNS, _CERTAINTY = 3, 6, 0.975
# On a noisy machine, quick turns go on while the saving may still be worth having.
_MOST_TURNS, _MOST_SECONDS = 24, 20
# The confirmation's largest batch may need a little more memory than the search's.
_MEMORY_ROOM = 1.02
# The likeliest gains first, as time may run out.
_RANKS = {"padding": 0, "precision": 1, "linear": 2, "activation": 4, "attention": 4, "norm": 4}
# That of any other role, such as a user's.
_OTHER_RANK = 3
# These are too harmful to try on a whole stack.
_BY_BLOCK = ("merge", "drop")


@dataclass(frozen=True)
class Candidate:
    mix: Mix
    variant: Variant
    kl: float
    speedup: float
    # Whether it is within `max_size` and `max_memory`.
    fits: bool = True


@dataclass(frozen=True)
class _Gain:
    """Holds the share of time that a move saved, and the KL that it added."""

    move: Move
    saving: float
    # In allowances.
    harm: float
    probe: Probe
    # The height of the ladder when it was measured.
    height: int


def allowance(budget: Budget, metric: Metric) -> float:
    """Return the KL divergence that may use up the budget. It is rough, except for perplexity."""
    if metric.logarithmic:
        return max(math.log1p(budget.amount / 100), 1e-6)
    if metric.unit == NATS:
        return max(budget.rate, 1e-6)
    errors = 0.1 if budget.unit == "%" and not metric.higher_is_better else 1
    return max(2 * errors * budget.amount / 100, 1e-6)


def saving(before: Probe, after: Probe, sites: tuple[str, ...]) -> float:
    """Return the share of time saved at `sites`, corrected for drift by the rest of the call."""
    if not all(site in before["sites"] and site in after["sites"] for site in sites):
        return 1 - after["seconds"] / before["seconds"]
    old, new = (sum(probe["sites"][site] for site in sites) for probe in (before, after))
    rests = before["seconds"] - old, after["seconds"] - new
    drift = rests[0] / rests[1] if rests[0] > before["seconds"] / 4 else 1
    return (old - new * drift) / before["seconds"]


def drop_near_duplicates(ladder: list[Candidate]) -> list[Candidate]:
    """Keep the fastest of about equally harmful candidates, and the gentlest of equally fast."""
    kept, anchor = ladder[:1], ladder[0].kl if ladder else 0.0
    for candidate in ladder[1:]:
        if candidate.kl <= anchor * _SAME_HARM:
            kept[-1] = candidate
        elif candidate.speedup >= kept[-1].speedup * _LEAST_STEP:
            kept.append(candidate)
            anchor = candidate.kl
    return kept


class Climb:
    """Builds the ladder greedily: each rung is the mix below it with one more move."""

    def __init__(
        self, trials: Trials, scopes: Scopes, batches: int, allowed: float, criteria: Criteria
    ) -> None:
        self._trials, self._scopes, self._batches, self._allowed = trials, scopes, batches, allowed
        self._max_size = parse_size(criteria.max_size) if criteria.max_size else None
        self._max_memory = criteria.max_memory
        self.has_limits = bool(self._max_size or self._max_memory)
        # Why a variant was of no use, by its label.
        self.failures: dict[str, str] = {}
        self.misfits: set[str] = set()
        # The labels of those that time ran out for.
        self.untried: list[str] = []
        mix, speedup = with_move({}, Move(LOSSLESS, (WHOLE,))), 1.0
        self._top_probe: Probe = self._probe(mix)
        if "error" in self._top_probe:
            self.failures[LOSSLESS.label], mix = self._top_probe["error"], {}
            self._top_probe = self._probe(mix)
        else:
            plain, lossless = next(self._probe_in_turns([UNCHANGED, LOSSLESS], batches))
            speedup = plain["seconds"] / lossless["seconds"]
        self.ladder: list[Candidate] = []
        self._add_rung(mix, self._top_probe, speedup)
        self.on_trial = lambda label: None

    def run(self, variants: list[Variant], until: float) -> list[Candidate]:
        """Climb until `trials.seconds` reaches `until`, and return the later rungs that fit."""
        moves = [move for variant in variants for move in initial_moves(variant, self._scopes)]
        by_block = [one for move in moves if move.role in _BY_BLOCK for one in move.split()]
        start = self._trials.seconds
        self._shrink([move for move in moves if move.role in ("linear", "precision")], until)
        coarse = [move for move in moves if move.role not in (*_BY_BLOCK, "compile")]
        fine = self._take_harmless(coarse, start + 0.7 * (until - start)) + by_block
        gains = []
        for move in sorted(fine, key=self._share_of_time, reverse=True):
            if self._trials.seconds < start + 0.85 * (until - start):
                gains.append(self._measure_gain(move, _LEAST_BLOCK_SAVING))
            elif move in coarse:
                self.untried.append(move.variant.label)
        self._take_best_first([gain for gain in gains if gain], until)
        if not self.ladder[-1].fits:
            over = self._share_of_limits(self._top_probe)
            self.failures["the limits"] = f"the leanest mix that was found takes {over:.0%} of them"
        return [rung for rung in self.ladder[1:] if rung.fits]

    def saves_time(self, variant: Variant) -> bool:
        moves = initial_moves(variant, self._scopes)
        return any(self._measure_gain(move, _LEAST_SAVING) for move in moves)

    def helps(self, candidate: Candidate, move: Move) -> bool:
        """Tell whether one more move, on the whole model, makes the candidate clearly faster."""
        before = self._probe(candidate.mix, turn=2)
        after = self._probe(with_move(candidate.mix, move))
        return "error" not in before | after and saving(before, after, (WHOLE,)) > 0.05

    def without_useless_variants(self, mix: Mix) -> Mix:
        """Drop the variants whose gain a later move undid, as int8 does that of bf16."""
        for variant in {v.label: v for v in mix.values() if v != LOSSLESS}.values():
            rest = {place: placed for place, placed in mix.items() if placed != variant}
            sites = tuple(site for (_, site), placed in mix.items() if placed == variant)
            if (
                self._fits(rest)
                and self._time_saving(rest, mix, timed_sites(variant, sites, self._scopes))[0] <= 0
            ):
                mix = rest
        return mix

    def _shrink(self, moves: list[Move], until: float) -> None:
        """Until the mix fits its limits, add the move that gets it nearest for its harm."""
        while not (top := self.ladder[-1]).fits and self._trials.seconds < until:
            over, gains = self._share_of_limits(self._top_probe), []
            for move in moves:
                self.on_trial(move.variant.label)
                probe = self._probe(with_move(top.mix, move))
                if "error" in probe or probe["interpreted"]:
                    continue
                if (share := self._share_of_limits(probe)) < over * (1 - _LEAST_BLOCK_SAVING):
                    harm = max((probe["kl"] - top.kl) / self._allowed, 0.01)
                    gains.append(((over - max(share, 1)) / harm, move, probe))
            if not gains:
                return
            _, move, probe = max(gains, key=lambda gain: gain[0])
            speedup = top.speedup * self._top_probe["seconds"] / probe["seconds"]
            self._add_rung(with_move(top.mix, move), probe, speedup)

    def _share_of_limits(self, probe: Probe) -> float:
        """Return how much it takes of the limit on its size or memory that is tighter."""
        size = probe["size"] / (self._max_size or math.inf)
        return max(size, _MEMORY_ROOM * (probe["memory"] or 0) / (self._max_memory or math.inf))

    def _fits(self, mix: Mix) -> bool:
        if not self.has_limits:
            return True
        return "error" not in (probe := self._probe(mix)) and self._share_of_limits(probe) <= 1

    def _add_rung(self, mix: Mix, probe: Probe, speedup: float) -> None:
        variant, fits = as_variant(mix, self._scopes), self._share_of_limits(probe) <= 1
        self.ladder.append(Candidate(mix, variant, probe["kl"], speedup, fits))
        self._top_probe = probe

    def _take_harmless(self, moves: list[Move], until: float) -> list[Move]:
        """Take the nearly harmless moves whole, and return other useful ones, block by block."""

        def place(move: Move) -> tuple[int, str, tuple[str, ...]]:
            return _RANKS.get(move.role, _OTHER_RANK), move.role, move.sites

        rest = []
        for _, rivals in itertools.groupby(sorted(moves, key=place), place):
            gains = list[_Gain]()
            for move in (move for move in rivals if self._share_of_time(move) > _LEAST_SAVING):
                if self._trials.seconds < until:
                    gains += filter(None, [self._measure_gain(move, _LEAST_SAVING)])
                elif place(move)[0] <= _OTHER_RANK:  # likelier to pay than a move in one block
                    rest.append(move)
                else:
                    self.untried.append(move.variant.label)
            cheap = [gain for gain in gains if gain.harm <= _CHEAP]
            best = max(cheap, key=lambda gain: gain.saving - 0.2 * gain.harm, default=None)
            taken = self._take_if_faster(best) if best else 0.0
            better = [gain.move for gain in gains if gain is not best and gain.saving > taken]
            rest += [one for move in better for one in move.split()]
        return rest

    def _take_best_first(self, gains: list[_Gain], until: float) -> None:
        """Take moves in order of saving per harm, measuring again those that are out of date."""
        while gains and self._trials.seconds < until:
            gains.sort(key=lambda gain: gain.saving / gain.harm)
            best = gains.pop()
            if best.probe["kl"] > _CEILING * self._allowed:
                continue
            if best.height == len(self.ladder):
                self._take_if_faster(best)
            elif fresh := self._measure_gain(best.move, _LEAST_BLOCK_SAVING):
                # Nearly as good will do: measuring every rival again would take all the time.
                rival = gains[-1].saving / gains[-1].harm if gains else 0
                fits = fresh.probe["kl"] <= _CEILING * self._allowed
                if fits and fresh.saving / fresh.harm >= rival / 2:
                    self._take_if_faster(fresh)
                else:
                    gains.append(fresh)

    def _measure_gain(self, move: Move, least: float) -> _Gain | None:
        """Probe the move on top of the ladder. Return None if it fails or saves too little."""
        top, label = self.ladder[-1], move.variant.label
        mix = with_move(top.mix, move)
        if as_variant(mix, self._scopes) == top.variant:
            return None
        self.on_trial(label)
        probe = self._probe(mix, 0, 1.5 * self._top_probe["longest"] + 0.1)
        if "error" in probe or probe["interpreted"]:
            if probe.get("is_misfit") and label not in self.failures:
                self.misfits.add(label)
            reason = probe.get("error", "it is interpreted: it has no speed")
            self.failures.setdefault(label, reason)
            return None
        if self._share_of_limits(probe) > max(1, self._share_of_limits(self._top_probe)):
            return None
        saved = saving(self._top_probe, probe, self._timed_sites(move))
        harm = max((probe["kl"] - top.kl) / self._allowed, 0.01)
        needed = 2 * least if move.sites == (WHOLE,) else least
        return _Gain(move, saved, harm, probe, len(self.ladder)) if saved >= needed else None

    def _take_if_faster(self, gain: _Gain) -> float:
        """Add the move to the ladder if it is surely faster, and return its saving, or 0."""
        top = self.ladder[-1]
        mix = with_move(top.mix, gain.move)
        # It is timed anew, as the figure that picked it is too good.
        saved, is_certain = self._time_saving(top.mix, mix, self._timed_sites(gain.move))
        if not is_certain:
            return 0.0
        self._add_rung(mix, gain.probe, top.speedup / (1 - min(saved, 0.99)))
        return saved

    def _time_saving(self, before: Mix, after: Mix, sites: tuple[str, ...]) -> tuple[float, bool]:
        """Return the mean saving in turns (NaN if either mix fails), and whether it is certain."""
        sides, savings = [as_variant(mix, self._scopes) for mix in (before, after)], list[float]()
        # Batches are sorted by length, and only the first two together are typical.
        batches = max(min(2, self._batches), self._batches // _FEWEST_TURNS)
        start = self._trials.seconds
        pairs = itertools.islice(self._probe_in_turns(sides, batches), _MOST_TURNS)
        for count, pair in enumerate(pairs, 1):
            if any("error" in probe for probe in pair):
                return math.nan, False
            savings.append(saving(pair[0], pair[1], sites))
            if count < _FEWEST_TURNS:
                continue
            mean, error = statistics.mean(savings), statistics.stdev(savings) / math.sqrt(count)
            is_certain = mean > stdtrit(count - 1, _CERTAINTY) * error
            has_time = count < _USUAL_TURNS or self._trials.seconds - start < _MOST_SECONDS
            if is_certain or not has_time or (mean <= error and mean + error < _LEAST_SAVING):
                break
        return mean, bool(is_certain)

    def _timed_sites(self, move: Move) -> tuple[str, ...]:
        return timed_sites(move.variant, move.sites, self._scopes)

    def _share_of_time(self, move: Move) -> float:
        whole = self._top_probe["seconds"]
        return (
            sum(self._top_probe["sites"].get(site, whole) for site in self._timed_sites(move))
            / whole
        )

    def _probe(self, mix: Mix, turn: int = 0, deadline: float | None = None) -> Probe:
        steps = as_variant(mix, self._scopes).steps
        probe = functools.partial(self._trials.runner.probe, with_memory=bool(self._max_memory))
        return probe(steps=steps, batches=self._batches, turn=turn, deadline=deadline)

    def _probe_in_turns(self, sides: list[Variant], batches: int) -> Iterator[tuple[Probe, Probe]]:
        probe = self._trials.runner.probe
        return self._trials.in_turns(sides, lambda _, **asked: probe(batches=batches, **asked))
