"""Runs the baseline for a few seconds, to tell how it scores and how long a run will take."""

import itertools
import time
from dataclasses import replace

import numpy as np

from evalkit.data.sample import Sample
from evalkit.data.size import measure_size
from evalkit.gate.metrics import find_metric
from evalkit.measure.batches import Batch, usual_batch
from evalkit.measure.references import compare_sizes, seconds_to_transcribe
from evalkit.measure.scorer import Scorer
from evalkit.measure.session import Session
from evalkit.measure.side import Side
from evalkit.measure.warming import estimate_seconds
from evalkit.store.baselines import BaselineCache
from evalkit.store.entries import SampleEntry, pieces_of
from evalkit.tasks.task import Prediction
from evalkit.worker.forecast import Forecast

# The trial takes this share of the baseline's time, or these seconds where its score matters.
_TRIAL_SHARE, _LONGEST_TRIAL_SECONDS = 0.03, 15
_TRIAL_SAMPLES = 256
# Transcribing in batches takes this share of the time that a baseline of the same size would.
_TRANSCRIBING_SHARE = 0.2


def forecast_run(session: Session, is_thorough: bool) -> Forecast:
    """Forecast the session's job. With `is_thorough`, take time to learn the baseline's score."""
    job, source = session.job, session.source
    batches = [batch for look in session.plan() for batch in look]
    session.build(baseline := session.side(job.baseline, checked=False))
    usual, total = usual_batch(batches), sum(batch.size for batch in batches)
    if usual.samples[0].pieces > 1:
        usual = Batch(-1, [source.task.shorten(usual.samples[0])])
    pace = estimate_seconds(baseline, usual) / usual.size
    allowed = _LONGEST_TRIAL_SECONDS if is_thorough else _TRIAL_SHARE * pace * total
    trial = _Trial(session, baseline, pace, usual.size, min(allowed, _LONGEST_TRIAL_SECONDS))
    entries = trial.score(batches)
    aligning, labelling = seconds_to_transcribe(job, source)
    transcribing = _TRANSCRIBING_SHARE * trial.pace * (aligning + labelling * compare_sizes(job)[0])
    cache = BaselineCache(job, writable=False)
    forecast = Forecast(
        measure_size(job, source.samples),
        find_metric(job.metric, source.task.higher_is_better).stored,
        seconds=trial.pace * total,
        cached=sum(batch.size for batch in batches if cache.get(batch.samples)) / total,
        batches=len(batches),
        unheard_seconds=labelling,
        transcribing_seconds=transcribing,
    )
    return with_baseline_scores(forecast, entries, source.samples)


def with_baseline_scores(
    forecast: Forecast, entries: list[SampleEntry], samples: list[Sample]
) -> Forecast:
    """Add what the baseline scored on some of these samples."""
    if not (entries := [entry for entry in entries if None not in entry["baseline"]["counts"]]):
        return forecast
    scored = [entry["baseline"] for entry in entries]
    pieces = {sample.id: sample.pieces for sample in samples}
    longest, tokens = (sum(side[key] for side in scored) for key in ("longest", "tokens"))
    return replace(
        forecast,
        counts=np.array([side["counts"] for side in scored], dtype=float).tolist(),
        length=sum(max(entry["length"], 1) for entry in entries),
        density=sum(len(pieces_of(side)) for side in scored)
        / sum(pieces[e["id"]] for e in entries),
        runaway=max(1.0, longest / max(tokens, 1)),
    )


class _Trial:
    """Scores the baseline on the batches that are cached, and on others until its time is up."""

    def __init__(
        self, session: Session, baseline: Side, pace: float, size: float, seconds: float
    ) -> None:
        self._job, self._baseline, self._seconds = session.job, baseline, seconds
        self._cache = BaselineCache(session.job, writable=False)
        # The seconds for each unit of a sample's length, and how many units that is the mean of.
        self.pace, self._size = pace, size
        self._spent = 0.0

    def score(self, batches: list[Batch]) -> list[SampleEntry]:
        job, source = self._job, self._baseline.source
        metric = find_metric(job.metric)
        # A user's code is loaded only where it is watched.
        if job.scoring_code or metric.drift or metric.whole_set or job.data.reference == "baseline":
            return []
        scorer, entries = Scorer(job, source.task, source.samples), list[SampleEntry]()
        for batch in batches:
            if len(entries) >= _TRIAL_SAMPLES:
                break
            has_reference = [s.reference is not None or job.data.is_stream for s in batch.samples]
            if any(has_reference) and (predictions := self._predict(batch)):
                pairs = itertools.compress(
                    zip(batch.samples, predictions, strict=True), has_reference
                )
                entries += [scorer.entry(sample, said, said) for sample, said in pairs]
        return entries

    def _predict(self, batch: Batch) -> list[Prediction]:
        if cached := self._cache.get(batch.samples):
            return [Prediction(**prediction) for prediction in cached]
        if self._spent + self.pace * batch.size > self._seconds or self._job.baseline.is_remote:
            return []
        start = time.monotonic()
        predictions = self._baseline.run(batch, False).predictions
        seconds = time.monotonic() - start
        self.pace = (self.pace * self._size + seconds) / (self._size + batch.size)
        self._spent, self._size = self._spent + seconds, self._size + batch.size
        return predictions
