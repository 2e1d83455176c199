"""Runs one search, from its trials to a confirmed winner."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from evalkit.approval.checklist import Checklist
from evalkit.files import digest, write_json
from evalkit.gate.budget import parse_budget
from evalkit.gate.metrics import find_metric
from evalkit.gate.speed import MIN_PAIRS, estimate_speed
from evalkit.gate.verdict import SPEED_FIGURES
from evalkit.job import LOSSLESS, STOP_LOOPS, UNCHANGED, Job, Step, Variant
from evalkit.results.row import Row
from evalkit.search.climb import Candidate, Climb, allowance, drop_near_duplicates
from evalkit.search.confirming import Confirmation, Winner
from evalkit.search.moves import WHOLE, Move, Scopes, as_variant, role_of, with_move
from evalkit.search.race import CandidateScore, Race
from evalkit.search.trials import Trials, open_trials
from evalkit.store.history import note_searched
from evalkit.store.identity import result_id
from evalkit.store.searches import FrontierPoint, SearchSummary, VariantSpeed
from evalkit.sweep.progress import Progress
from evalkit.worker.answers import Score, Survey

# A confirmation's cost in passes of the baseline over its data, and its start-up.
_CONFIRMING_PASSES, _CONFIRMING_SECONDS = 1.8, 30
_RACING_PASSES = 3
# In passes of the baseline: about 100 probes, most of a mix that is twice as fast.
_EXPECTED_PROBES = 60
_COMPILING_SECONDS = 240
# Of the search's time, for timing a finalist against lossless.
_TIMING_SHARE = 0.05


@dataclass(frozen=True)
class Search:
    # With no variant of its own.
    job: Job
    ingredients: list[Variant]
    minutes: float
    out: Path
    command: str
    progress: Progress
    # All that a finalist must pass, of which `job` is one, and their jobs without a variant.
    checklist: Checklist
    checks: Sequence[Job]

    def run(self) -> tuple[SearchSummary, list[Row], Winner | None]:
        """Return what `search-ID.json` holds, the confirmed rows and the winner."""
        searched = replace(self.job, holdout=replace(self.job.holdout, part="search"))
        with open_trials(searched, self.out, self.progress) as trials:
            self.progress.begin("search", None)
            survey = trials.runner.survey()
            note_searched(self.job, self.out, survey["sample_hashes"])
            finalists, summary = self._find_finalists(trials, survey)
        labels = [variant.label for variant in finalists]
        if survey["stops_loops"]:  # the winner ships with the guard that it was judged under
            finalists = [
                Variant(f"{v.label}+stop_loops", (*v.steps, STOP_LOOPS)) for v in finalists
            ]
        confirmation = Confirmation(self.checklist, self.job, survey, self.out)
        rows, winner = confirmation.run(finalists, self.command, self.progress)
        summary |= {"confirmed": [row.id for row in rows], "winner": None}
        if winner:
            summary |= {"winner": winner.file.name, "record": winner.record.name}
            figures = (getattr(winner.timed, name) for name in SPEED_FIGURES)
            summary["winning"] = _describe_speed(labels[winner.place], *figures)
        asked = [trials.folder.name, asdict(self.job.criteria), self.minutes]
        asked += [result_id(job) for job in self.checks] if self.checklist.policy else []
        name = digest(asked, [asdict(variant) for variant in self.ingredients])[:10]
        write_json(self.out / f"search-{name}.json", summary, indent=1)
        return summary, rows, winner

    def _find_finalists(
        self, trials: Trials, survey: Survey
    ) -> tuple[list[Variant], SearchSummary]:
        total = 60 * self.minutes
        metric = find_metric(*survey["metric"])
        scopes, batch_time = survey["scopes"], survey["batch_seconds"]
        confirming = (
            _CONFIRMING_PASSES * batch_time * survey["withheld_batches"] + _CONFIRMING_SECONDS
        )
        if confirming > 2 * total / 3:
            self.progress.warn(
                f"confirming alone may take {confirming / 60:.1f} minutes, so the search will pass "
                f"search.minutes={self.minutes:g}: raise it, or lower limit"
            )
        limit = max(total - confirming, total / 3)
        raced = max(1, min(survey["batches"], int(limit / 2 / _RACING_PASSES / batch_time)))
        climbing = limit - min(limit / 2, raced * batch_time * _RACING_PASSES)
        probed = max(1, min(survey["batches"], 16, round(climbing / _EXPECTED_PROBES / batch_time)))

        def show(stage: str) -> None:
            self.progress.update(round(trials.seconds), stage, total=round(limit))

        budget = parse_budget(self.job.criteria.budget, metric)
        ingredients = self._calibrated(trials)
        climb = Climb(trials, scopes, probed, allowance(budget, metric))
        climb.on_trial = lambda label: show(f"{climb.ladder[-1].speedup:.2f}x so far; {label}")
        ladder = drop_near_duplicates(climb.run(ingredients, trials.seconds + climbing))

        def score(number: int, start: int, stop: int) -> Score:
            show(f"scoring a mix of {ladder[number].speedup:.2f}x")
            return trials.runner.score(steps=ladder[number].variant.steps, start=start, stop=stop)

        kls = [candidate.kl for candidate in ladder]
        race = Race(
            kls,
            score,
            raced,
            survey["withheld_pieces"],
            metric,
            self.job.criteria,
            survey["visible"],
        )
        race.has_time = lambda: trials.seconds < limit or len(race.scores) < 3
        numbers = race.run()
        show("timing each step of the best mixes")
        mixes = [climb.without_useless_variants(ladder[number].mix) for number in numbers]
        for move in (Move(v, (WHOLE,)) for v in ingredients if role_of(v) == "compile"):
            if numbers and limit - trials.seconds > _COMPILING_SECONDS:
                show("compiling the best mix")
                if climb.helps(ladder[numbers[0]], move):
                    mixes = [with_move(mix, move) for mix in mixes]
        show("timing the best mixes against lossless")
        finalists = list({(v := as_variant(mix, scopes)).label: v for mix in mixes}.values())
        finalists = [variant for variant in finalists if variant not in (LOSSLESS, UNCHANGED)]
        pairs = max(MIN_PAIRS, min(self.job.timing.pairs, int(_TIMING_SHARE * total / batch_time)))
        # If it cannot run here, the ladder starts from the plain model.
        lossless = [LOSSLESS] if climb.ladder[0].mix else []
        gains = [self._speed_over_lossless(trials, v, raced, pairs) for v in finalists if lossless]
        used = {v.label for candidate in climb.ladder for v in candidate.mix.values()}
        candidates = [climb.ladder[0], *ladder]
        summary: SearchSummary = {
            "samples": survey["samples"],
            "withheld": survey["withheld"],
            "shares_groups": survey["shares_groups"],
            "model": self.job.model.name,
            "metric": metric.title,
            "budget": budget.amount,
            "loss_unit": budget.unit,
            "trials": trials.count,
            "command": self.command,
            "unconfirmed": [
                _frontier_point(candidates, n, race.scores.get(n - 1), scopes)
                for n in range(len(candidates))
            ],
            "over_lossless": gains,
            "unusable": {k: why for k, why in climb.failures.items() if k not in used},
            "misfits": sorted(climb.misfits),
        }
        idle = {gain["variant"] for gain in gains if not gain["pays"]}
        return [variant for variant in finalists if variant.label not in idle] + lossless, summary

    def _speed_over_lossless(
        self, trials: Trials, variant: Variant, batches: int, pairs: int
    ) -> VariantSpeed:
        """Measure the variant's speed over lossless, both running the task freely, in turns."""

        def score(pair: int, **asked: Any) -> Score:
            return trials.runner.score(start=pair % batches, stop=pair % batches + 1, **asked)

        # The first pair is a warm-up.
        timed = itertools.islice(trials.in_turns([LOSSLESS, variant], score), 1, pairs + 1)
        seconds = [(a["seconds"][1], b["seconds"][1]) for a, b in timed if "error" not in a | b]
        speed = estimate_speed(np.array(seconds), self.job.criteria.confidence)
        pays = speed.low is not None and speed.low > max(1, self.job.criteria.min_speedup)
        return _describe_speed(variant.label, speed.speedup, speed.low, speed.high) | {"pays": pays}

    def _calibrated(self, trials: Trials) -> list[Variant]:
        """Return the ingredients, each with a saved calibration on the search's samples."""
        count = max((variant.calibration for variant in self.ingredients), default=0)

        def calibrated(step: Step) -> Step:
            if not (step.calibration and (declared := step.traits.calibration)):
                return step
            name = f"calibration-{digest(declared.save, count)[:8]}.safetensors"
            path = str(trials.folder.resolve() / name)
            trials.runner.calibrate(save=declared.save, path=path, count=count)
            return step.with_files(**{declared.file: path})

        return [replace(v, steps=tuple(map(calibrated, v.steps))) for v in self.ingredients]


def _frontier_point(
    ladder: list[Candidate], number: int, placing: CandidateScore | None, scopes: Scopes
) -> FrontierPoint:
    candidate, placing = ladder[number], placing or CandidateScore()
    below = ladder[number - 1].mix if number else {}
    added = {place: new for place, new in candidate.mix.items() if below.get(place) != new}
    return {
        "variant": candidate.variant.label,
        "added": as_variant(added, scopes).label,
        "kl": candidate.kl,
        "estimated_speedup": candidate.speedup,
        "speedup": placing.speedup,
        "loss": placing.loss if math.isfinite(placing.loss or 0) else None,
        "samples": placing.samples,
        "dropped": placing.dropped,
    }


def _describe_speed(label: str, *figures: float | None) -> VariantSpeed:
    speedup, low, high = figures
    return {"variant": label, "speedup": speedup, "speedup_low": low, "speedup_high": high}
