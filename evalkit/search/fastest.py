"""Finds the fastest mixes of swaps that should pass, within any limits on size and memory."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evalkit.errors import EvalkitError
from evalkit.gate.budget import parse_budget
from evalkit.gate.metrics import find_metric
from evalkit.gate.speed import MIN_PAIRS, estimate_speed
from evalkit.job import LOSSLESS, UNCHANGED, Job, Step, Variant
from evalkit.search.climb import Candidate, Climb, allowance, drop_near_duplicates
from evalkit.search.moves import WHOLE, Move, Scopes, as_variant, role_of, with_move
from evalkit.search.race import FINALISTS, CandidateScore, Race
from evalkit.search.schedule import Schedule
from evalkit.search.trials import Trials
from evalkit.store.searches import Findings, FrontierPoint, VariantSpeed
from evalkit.sweep.progress import Progress
from evalkit.text import format_duration
from evalkit.traits import built_in_variants
from evalkit.worker.answers import Score, Survey

# Of the tuning, for building the ladder. The race and the finalists' timing get the rest.
_CLIMBING_SHARE = 0.6
# The race takes about as long as scoring this many mixes on all of its batches.
_RACED_MIXES = 3
# In passes of the baseline: about 100 probes, most of a mix that is twice as fast.
_EXPECTED_PROBES = 60
_COMPILING_SECONDS = 240
# Of the tuning, for timing the finalists against lossless.
_TIMING_SHARE = 0.1
# Of the climbing, for a calibration that needs only a few samples, such as smoothing's.
_CALIBRATING_SHARE = 0.1
_GPTQ = "evalkit.swaps.gptq:gptq"
# What gptq takes on a CPU, roughly: for each weight, and in passes over its samples.
_ROUNDING_SECONDS, _CALIBRATING_PASSES = 2e-7, 3


@dataclass(frozen=True)
class SpeedSearch:
    job: Job
    trials: Trials
    survey: Survey
    schedule: Schedule
    progress: Progress

    def find_finalists(self, ingredients: list[Variant]) -> tuple[list[Variant], Findings]:
        trials, survey = self.trials, self.survey
        metric = find_metric(*survey["metric"])
        scopes, batch_time = survey["scopes"], survey["batch_seconds"]
        limit = self.schedule.tuning()
        climbing = limit * _CLIMBING_SHARE
        probed = round(climbing / _EXPECTED_PROBES / survey["probed_seconds"])
        probed = max(1, min(survey["probed_batches"], 16, probed))

        def show(stage: str) -> None:
            self.progress.update(round(trials.seconds), stage, total=round(limit))

        budget = parse_budget(self.job.criteria.budget, metric)
        climb = Climb(trials, scopes, probed, allowance(budget, metric), self.job.criteria)
        climb.on_trial = lambda label: show(f"{climb.ladder[-1].speedup:.2f}x so far; {label}")
        ingredients = self._prepare(ingredients, climb, climbing)
        # The faster the finalists will be, the sooner they are confirmed.
        limit = self.schedule.tuning(climb.ladder[0].speedup)
        ladder = drop_near_duplicates(climb.run(ingredients, limit * _CLIMBING_SHARE))
        if climb.untried:
            untried = ", ".join(dict.fromkeys(label.partition("(")[0] for label in climb.untried))
            self.progress.warn(f"there was no time to try {untried} in full: raise search.minutes")
        speedup = climb.ladder[len(climb.ladder) // 2].speedup
        limit = self.schedule.tuning(speedup)
        pair = batch_time / climb.ladder[0].speedup + batch_time / speedup
        pairs = int(_TIMING_SHARE * limit / FINALISTS / pair)
        pairs = max(MIN_PAIRS, min(self.job.timing.pairs, pairs))
        race_ends = limit - FINALISTS * (pairs + 1) * pair
        each = survey["untimed_seconds"] + _RACED_MIXES * batch_time / speedup
        raced = max(1, min(survey["batches"], int((race_ends - trials.seconds) / each)))

        def score(number: int, start: int, stop: int) -> Score:
            show(f"scoring a mix of {ladder[number].speedup:.2f}x")
            answer = trials.runner.score(steps=ladder[number].variant.steps, start=start, stop=stop)
            before, after = answer.get("seconds", (0, 0))
            return answer | {"seconds": [before * batch_time / survey["untimed_seconds"], after]}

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
        race.has_time = lambda: trials.seconds < race_ends or len(race.scores) < 3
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
        # If it cannot run here, the ladder starts from the plain model.
        lossless = [LOSSLESS] if climb.ladder[0].mix and climb.ladder[0].fits else []
        gains = [self._speed_over_lossless(v, raced, pairs) for v in finalists if lossless]
        used = {v.label for candidate in climb.ladder for v in candidate.mix.values()}
        candidates = [climb.ladder[0], *ladder]
        findings: Findings = {
            "unconfirmed": [
                _frontier_point(candidates, n, race.scores.get(n - 1), scopes)
                for n in range(len(candidates))
            ],
            "over_lossless": gains,
            "unusable": {k: why for k, why in climb.failures.items() if k not in used},
            "misfits": sorted(climb.misfits),
        }
        idle = {gain["variant"] for gain in gains if not gain["pays"]}
        return [variant for variant in finalists if variant.label not in idle] + lossless, findings

    def _speed_over_lossless(self, variant: Variant, batches: int, pairs: int) -> VariantSpeed:
        """Measure the variant's speed over lossless, both running the task freely, in turns."""
        trials = self.trials

        def score(pair: int, **asked: Any) -> Score:
            return trials.runner.score(start=pair % batches, stop=pair % batches + 1, **asked)

        # The first pair is a warm-up.
        timed = itertools.islice(trials.in_turns([LOSSLESS, variant], score), 1, pairs + 1)
        seconds = [(a["seconds"][1], b["seconds"][1]) for a, b in timed if "error" not in a | b]
        speed = estimate_speed(np.array(seconds), self.job.criteria.confidence)
        pays = speed.low is not None and speed.low > max(1, self.job.criteria.min_speedup)
        return describe_speed(variant.label, speed.speedup, speed.low, speed.high) | {"pays": pays}

    def _prepare(self, ingredients: list[Variant], climb: Climb, seconds: float) -> list[Variant]:
        """Calibrate those that are worth it, and under a limit let some take the embeddings."""
        survey, ready = self.survey, []
        for variant in ingredients:
            first, *more = variant.steps
            most = math.inf if first.swap == _GPTQ else _CALIBRATING_SHARE * seconds
            try:
                if first.swap == _GPTQ and first.calibration:
                    if not (climb.has_limits or climb.saves_time(_rounded_to_nearest(first))):
                        continue
                    self._refuse_long_calibration(first, seconds / 2)
                steps = tuple(self.trials.calibrated(step, survey, most) for step in variant.steps)
            except EvalkitError as error:
                climb.failures[variant.label] = str(error)
                continue
            ready.append(replace(variant, steps=steps))
            is_free = not more and "embeddings" in first.options and not first.options["include"]
            if climb.has_limits and is_free and survey["embeddings"]:
                options = steps[0].options | {"embeddings": True, "include": survey["embeddings"]}
                label = f"{variant.label}[embeddings]"
                ready.append(Variant(label, (replace(steps[0], options=options),)))
        return ready

    def _refuse_long_calibration(self, gptq: Step, seconds: float) -> None:
        survey = self.survey
        batches = survey["batches"] * min(gptq.calibration / survey["pieces"], 0.5)
        needed = _CALIBRATING_PASSES * batches * survey["batch_seconds"]
        if (needed := needed + _ROUNDING_SECONDS * survey["parameters"]) > seconds:
            took = format_duration(needed)
            raise EvalkitError(f"calibrating it would take about {took}: raise search.minutes")


def _rounded_to_nearest(gptq: Step) -> Variant:
    """Return the variant that has gptq's kernels, and so its speed, and needs no calibration."""
    name = "int4" if gptq.options["bits"] == 4 else "int8_weights"
    swap, twin = next((swap, v) for swap, v in built_in_variants().items() if v.name == name)
    return Variant(name, (Step(name, swap, {key: gptq.options[key] for key in twin.defaults}),))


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
        "loss": placing.finite_loss,
        "samples": placing.samples,
        "dropped": placing.dropped,
    }


def describe_speed(label: str, *figures: float | None) -> VariantSpeed:
    speedup, low, high = figures
    return {"variant": label, "speedup": speedup, "speedup_low": low, "speedup_high": high}
