"""Finds the smallest mixes of types that should pass, or the least harmful one that fits."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from evalkit.errors import EvalkitError
from evalkit.gate.metrics import find_metric
from evalkit.gate.sizes import parse_size
from evalkit.job import Job, Variant
from evalkit.search.knapsack import Frontier
from evalkit.search.menus import GgufMenu, GptqMenu, removing_files
from evalkit.search.race import CandidateScore, Race
from evalkit.search.schedule import Schedule
from evalkit.search.trials import Trials
from evalkit.store.searches import Findings, SizePoint
from evalkit.sweep.progress import Progress
from evalkit.text import format_size
from evalkit.worker.answers import Menu, Score, Survey

# So many mixes are scored on the task, whatever the budget, and all others are read off between.
_SCORED_MIXES = 6
# They are scored on at most this share of the search's samples, and in this share of its time.
_SCORED_SHARE, _TIME_SHARE = 0.3, 0.25
# Each finalist's chance of passing, were its loss this many times the estimate. More samples hold
# larger outliers, which widen the bound, and little size is won by taking more risk.
_FINALISTS = ((0.85, 1.05), (0.99, 1.2))
_FAR = 1e9


@dataclass(frozen=True)
class SizeSearch:
    job: Job
    trials: Trials
    survey: Survey
    schedule: Schedule
    progress: Progress

    def find_finalists(self, ingredients: list[Variant]) -> tuple[list[Variant], Findings]:
        survey, trials, seconds = self.survey, self.trials, self.schedule.seconds
        affordable = _TIME_SHARE * seconds / _SCORED_MIXES / survey["batch_seconds"]
        batches = max(1, int(min(_SCORED_SHARE * survey["batches"], affordable)))
        maker = (
            GgufMenu(self.job, trials, survey, batches, seconds)
            if self.job.baseline.is_gguf
            else GptqMenu(ingredients, trials, survey, batches, seconds, self._show)
        )
        frontier = Frontier(maker.menu)
        if len(frontier.sizes) == 1:
            raise EvalkitError("none of this model's tensors gets smaller with fewer bits")

        def build(mix: int) -> Variant:
            return maker.build(frontier.types(mix), f"{frontier.sizes[mix] / 1e6:,.2f} MB mix")

        if limit := self.job.criteria.max_size:
            # No scoring could change which mix is the best that fits.
            fitting = np.flatnonzero(frontier.sizes[:-1] <= parse_size(limit)).tolist()
            mixes, scores = fitting[-1:], dict[int, CandidateScore]()
        else:
            scored = _spread_out(frontier, maker.menu)

            def score(number: int, start: int, stop: int) -> Score:
                self._show(f"scoring a mix of {format_size(frontier.sizes[scored[number]])}")
                with removing_files([variant := build(scored[number])]):
                    return trials.runner.score(
                        steps=variant.parts, start=start, stop=stop, timed=False
                    )

            metric, pieces = find_metric(*survey["metric"]), survey["withheld_pieces"]
            race = Race([], score, batches, pieces, metric, self.job.criteria, survey["visible"])
            scores = {mix: race.score_fully(number) for number, mix in enumerate(scored)}
            mixes = _choose_within_budget(frontier, scores, pieces)
        return [*map(build, mixes)], {
            "sizes": [
                _describe(frontier, mix, scores.get(mix)) for mix in sorted({0, *scores, *mixes})
            ],
            "fixed_bytes": maker.menu["fixed_bytes"] if self.job.baseline.is_gguf else 0,
            "finalists": [
                dict(Counter(frontier.types(mix).values()).most_common()) for mix in mixes
            ],
        }

    def _show(self, stage: str) -> None:
        self.progress.update(stage=stage)


def _spread_out(frontier: Frontier, menu: Menu) -> list[int]:
    """Return mixes at even ratios of harm, from the smallest to one that has all tensors' best."""
    harms = ([o["harm"] for o in options if o["harm"] > 0] for options in menu["tensors"].values())
    gentlest = max(sum(min(some, default=0.0) for some in harms), frontier.harms[-2])
    wanted = np.geomspace(frontier.harms[0], min(gentlest, frontier.harms[0]), _SCORED_MIXES)
    return sorted({frontier.smallest_within(harm) for harm in wanted})


def _choose_within_budget(
    frontier: Frontier, scores: dict[int, CandidateScore], withheld: int
) -> list[int]:
    """Return the smallest mixes that have each of the chances, or else the gentlest one scored."""
    known = sorted(scores, reverse=True)
    placings = [scores[mix] for mix in known]
    # A loss that falls as the harm rises is luck.
    observed = np.maximum.accumulate([min(max(p.observed, 0.0), _FAR) for p in placings])
    deviations = [np.sqrt(p.error**2 + p.spread**2 / withheld) for p in placings]
    harms = frontier.harms[: known[0] + 1]
    loss, bar, deviation = (
        np.interp(harms, frontier.harms[known], values)
        for values in (observed, [p.bar for p in placings], deviations)
    )
    likely = (ndtr((bar - room * loss) / deviation) >= chance for chance, room in _FINALISTS)
    return [*dict.fromkeys(int(np.argmax(mixes)) if mixes.any() else known[0] for mixes in likely)]


def _describe(frontier: Frontier, mix: int, placing: CandidateScore | None) -> SizePoint:
    placing = placing or CandidateScore()
    return {
        "size": int(frontier.sizes[mix]),
        "kl": float(frontier.harms[mix]),
        "loss": placing.finite_loss,
        "samples": placing.samples,
        "dropped": placing.dropped,
    }
