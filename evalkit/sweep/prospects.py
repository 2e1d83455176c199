"""Words what one budget means on one set of data, and whether that data is enough."""

import functools
import math
from dataclasses import dataclass

from evalkit.gate.budget import Budget, parse_budget
from evalkit.gate.decision import Criteria
from evalkit.gate.metrics import NATS
from evalkit.gate.outlook import Outlook
from evalkit.gate.speed import MIN_PAIRS
from evalkit.gate.undecided import groups_wanted, name_groups
from evalkit.job import Job
from evalkit.text import count_of, format_duration
from evalkit.worker.forecast import Forecast


@dataclass(frozen=True)
class Prospect:
    job: Job
    # With the job's share of the error rate.
    criteria: Criteria
    forecast: Forecast
    # Do its variants change nothing but rounding?
    is_exact: bool

    @functools.cached_property
    def outlook(self) -> Outlook | None:
        """Return None if the verdict takes no bound, and so no least amount of data."""
        if self.criteria.rule == "exact" or self.forecast.metric.whole_set:
            return None
        return self.forecast.look_ahead(self.criteria, self.is_exact)

    @property
    def is_short(self) -> bool:
        return self.outlook is not None and (self.outlook.growth or math.inf) > 1

    @property
    def _budget(self) -> Budget:
        return parse_budget(self.criteria.budget, self.forecast.metric)

    def describe(self) -> list[str]:
        """Return a title, and the sentences under it."""
        groups = (
            f", from {count_of(self._groups, self.forecast.size.units.group)}"
            if self._groups
            else ""
        )
        lines = [f"Plan: {self._have}{groups}.", self._describe_budget()]
        if self.outlook and not self.is_short:
            lines.append(
                f"The data is enough: it can prove {self._provable} of a harmless variant. "
                f"{self._budget} takes {self._needed}."
            )
        return lines

    def cells(self) -> list[str]:
        needs = (self._needed, self._provable) if self.outlook else ("any amount", "any budget")
        return [self._have, str(self._budget), *needs]

    def describe_transcribing(self) -> list[str]:
        forecast, takes = self.forecast, format_duration(self.forecast.transcribing_seconds)
        if forecast.unheard_seconds:
            audio = format_duration(forecast.unheard_seconds)
            return [f"First {self.job.data.reference} transcribes {audio}, once: about {takes}."]
        if forecast.transcribing_seconds:
            return [f"First the long transcripts are matched to their audio, once: about {takes}."]
        return []

    def warnings(self) -> list[str]:
        """List all that will keep a harmless variant from a verdict."""
        warnings, job = self.data_warnings(), self.job
        batches = self.forecast.batches or math.ceil(
            sum(self.forecast.size.pieces) / job.batch_size
        )
        pairs = min(job.timing.pairs, batches)
        if job.timing.enabled and self.criteria.min_speedup > 0 and pairs < MIN_PAIRS:
            warnings.append(
                f"a speed verdict needs {MIN_PAIRS} timed batches, and this run has {pairs}: "
                "use more samples or timing.pairs, or a smaller batch_size"
            )
        return warnings

    def data_warnings(self) -> list[str]:
        """List why the data cannot prove the budget."""
        warnings, size = [], self.forecast.size
        if self.is_short:
            idle = size.samples - len(size.lengths)
            aside = f" ({count_of(idle, 'sample')} that are copies or blank aside)" if idle else ""
            warnings.append(
                f"there is too little data: budget={self._budget} takes {self._needed}, even of a "
                f"harmless variant, and {self._have}{aside} can prove {self._provable}"
            )
        if self.outlook and self.outlook.lacks_groups:
            more = groups_wanted(self._groups, self.criteria.confidence, size.units)
            warnings.append(
                f"a verdict for {name_groups(self._groups, size.units)} takes groups=fixed; "
                f"to speak for others takes {more}"
            )
        return warnings

    def _describe_budget(self) -> str:
        budget, metric, rate = self._budget, self.forecast.metric, self.forecast.rate
        if metric.drift:
            return f"budget={budget} is the most {metric.title} from the baseline that is allowed."
        way = "fall" if metric.higher_is_better else "rise"
        start = f"{way} from about"
        if rate is None:
            rate = round(self.forecast.likely_rate, 2)
            start = f"{way}, for example from"
        before, after = (metric.score_of(end) for end in (rate, budget.worst_rate(rate, metric)))
        meaning = f"budget={budget} lets the {metric.title} {start} {before:.2f} to {after:.2f}."
        if budget.unit == "%" and metric.counts_errors:
            meaning += f" Did you mean {budget.amount:g}pp, to {before + budget.amount:.2f}?"
        return meaning

    @property
    def _groups(self) -> int:
        groups = self.forecast.size.groups
        return len({group or object() for group in groups}) if any(groups) else 0

    @property
    def _have(self) -> str:
        return self.forecast.size.units.exactly(len(self.forecast.size.lengths))

    @property
    def _needed(self) -> str:
        assert self.outlook is not None
        if self.outlook.growth is None:
            return "more data than there can be"
        size = self.forecast.size
        return size.units.roughly(self.outlook.growth * len(size.lengths))

    @property
    def _provable(self) -> str:
        assert self.outlook is not None
        provable, unit = self.outlook.provable, self._budget.unit
        is_useless = provable is None or (unit != NATS and provable >= 100)
        return "no useful budget" if is_useless else f"about {float(f'{provable:.2g}'):g}{unit}"
