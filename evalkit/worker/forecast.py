"""What is known of a run before it starts: its data's size, and a short trial of the baseline."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evalkit.data.size import DataSize
from evalkit.gate.budget import parse_budget
from evalkit.gate.decision import Criteria
from evalkit.gate.metrics import NATS, Metric, find_metric
from evalkit.gate.outlook import Expected, Outlook, look_ahead
from evalkit.gate.units import SECOND

# These stand in where the baseline has not run: its errors, a log loss, and the pace of speech.
_USUAL_ERRORS, _USUAL_LOG_LOSS, _WORDS_PER_SECOND = 0.08, 3.0, 2.7
# So many errors are added to a trial's, with the usual rate, as a short one may meet none.
_PRIOR_ERRORS = 2
# A score is shown once it rests on this many errors, or this many samples.
_TELLING_ERRORS, _TELLING_SAMPLES = 15, 64
# However many errors they hold, fewer long recordings than this say little of the others.
_TELLING_RECORDINGS = 5


@dataclass(frozen=True)
class Forecast:
    size: DataSize
    stored_metric: tuple[Any, ...]
    # The baseline's counts on some samples, and those samples' summed length.
    counts: list[list[float]] = field(default_factory=list)
    length: float = 0.0
    # The share of a recording's pieces that it has enough words for.
    density: float = 1.0
    runaway: float = 1.0
    # The baseline's time for all samples, and the share of them that its cache holds.
    seconds: float | None = None
    cached: float = 0.0
    batches: int = 0
    # The audio that the reference model has yet to hear, and the time for all transcribing.
    unheard_seconds: float = 0.0
    transcribing_seconds: float = 0.0

    @property
    def metric(self) -> Metric:
        return find_metric(*self.stored_metric)

    @property
    def rate(self) -> float | None:
        """Return the baseline's rate, if the trial was long enough to tell."""
        if not self.counts or self.metric.drift:
            return None
        is_long = max(self.size.pieces) > 1 and self.length > 60 * len(self.counts)
        if is_long and len(self.counts) < min(_TELLING_RECORDINGS, self.size.samples):
            return None
        is_telling = len(self.counts) >= min(_TELLING_SAMPLES, self.size.samples)
        errors = self._errors_and_size()[0]
        rate = self.metric.rate(np.array(self.counts))
        return rate if np.isfinite(rate) and (is_telling or errors >= _TELLING_ERRORS) else None

    def look_ahead(self, criteria: Criteria, is_exact: bool) -> Outlook:
        size, metric = self.size, self.metric
        pieces = np.maximum(1, np.round(np.array(size.pieces) * self.density)).astype(int)
        owners = np.repeat(np.arange(len(pieces)), pieces)
        sizes = np.ones(len(owners))
        if metric.counts_errors or metric.logarithmic or metric.unit == NATS:
            pace = _WORDS_PER_SECOND if size.units.noun == SECOND else 1.0
            if self.counts:
                pace = self._errors_and_size()[1] / self.length or pace
            sizes = pace * (np.maximum(size.lengths, 1) / pieces)[owners]
        has_groups = criteria.groups == "sampled" and any(size.groups)
        expected = Expected(
            metric,
            self.likely_rate,
            is_counted=all(row[0] == round(row[0]) and len(row) == 2 for row in self.counts),
            sizes=sizes,
            groups=[size.groups[owner] for owner in owners] if has_groups else None,
            visible=size.visible[owners],
            runaway=self.runaway,
        )
        budget = parse_budget(criteria.budget, metric)
        return look_ahead(expected, budget, criteria.confidence, is_exact)

    @property
    def likely_rate(self) -> float:
        if self.metric.drift:
            return 0.0
        if self.metric.logarithmic:
            return self.rate or _USUAL_LOG_LOSS
        errors, size = self._errors_and_size()
        rate = (errors + _PRIOR_ERRORS) / (size + _PRIOR_ERRORS / _USUAL_ERRORS)
        return 1 - rate if self.metric.higher_is_better else rate

    def _errors_and_size(self) -> tuple[float, float]:
        if not self.counts:
            return 0.0, 0.0
        amount, size = np.nan_to_num(self.metric.linear(np.array(self.counts))).sum(axis=0)
        return size - amount if self.metric.higher_is_better else amount, size
