"""A baseline with its task and samples, loaded once for any number of variants."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from evalkit.files import digest
from evalkit.gate.metrics import find_metric
from evalkit.job import UNCHANGED, Job, Variant
from evalkit.measure.batches import Batch, count_blocks, fullest, plan_looks
from evalkit.measure.building import Inspect
from evalkit.measure.device import set_threads
from evalkit.measure.inputs import PreparedBatches
from evalkit.measure.loading import Source, load_and_report, read_other_source, read_source
from evalkit.measure.memory import return_freed_memory
from evalkit.measure.side import Side
from evalkit.store.identity import baseline_id
from evalkit.tags import CRITERION, select_fields
from evalkit.worker.protocol import Report


class Session:
    """Every command that runs a task measures through one of these."""

    def __init__(self, report: Report, scratch: Path | None = None, given: Any = None) -> None:
        """`given` is the caller's own model, if there is one."""
        self._report, self._scratch, self.given = report, scratch, given
        self._source: Source | None = None
        self._baseline: Side | None = None
        self._known: dict[str, Source] = {}
        self._weights = self._opened = ""
        self.loaded: Any = None

    def open(self, job: Job) -> Source:
        """Turns to a job, and keeps whatever it has in common with the last one."""
        set_threads(job.threads)
        self.job, own = job, replace(job, model=job.weights_of(job.baseline))
        weights = digest(asdict(own.model), job.task.user_code_hash)
        if weights != self._weights:
            self._weights, self._known, self.loaded = weights, {}, self.given
        settings = select_fields(replace(own, variant=UNCHANGED), lambda tag: CRITERION not in tag)
        key = digest(_model_id(own), settings)
        if key == self._opened:
            return self.source
        before = self._source and self._source.task.model_class
        self._opened, self._baseline = "", None
        if key not in self._known:
            self._report(stage="loading the model", patient=True)
            self._known = self._known if job.criteria.suite else {}  # a suite meets each twice
            self._known[key] = read_source(own, self.given)
        self._source = source = self._known[key]
        self._batches = PreparedBatches(source.task, self._scratch, _model_id(own))
        if self.given is None and source.task.model_class is not before:
            self.loaded = None
        if self.loaded is not None:
            self.loaded = source.adopt(self.loaded)
        self._opened = key
        return self.source

    @property
    def source(self) -> Source:
        assert self._source is not None
        return self._source

    def model(self) -> Any:
        """The baseline's weights, without its swaps. Sides share them, and never change them."""
        if self.loaded is None:
            self.loaded = load_and_report(self.source, self._report)
        return self.loaded

    def unload(self) -> None:
        self.loaded = self._baseline = None
        return_freed_memory()

    def baseline(self, checked: bool = True) -> Side:
        """Return the baseline's side, which stays warm while jobs differ only in their variants."""
        if self._baseline is None:
            self._baseline = self._side(self.job.baseline, self.source, self._batches, checked)
        return self._baseline

    def side(self, variant: Variant, checked: bool = True) -> Side:
        """A rival of the baseline. With `checked`, a causal model is probed for leaks."""
        source, batches = self.source, self._batches
        if variant.checkpoint or self.job.baseline.checkpoint:
            own = replace(self.job, model=self.job.weights_of(variant))
            source = read_other_source(own, self.source)
            batches = PreparedBatches(source.task, self._scratch, _model_id(own))
        side = self._side(variant, source, batches, checked)
        if source.task.index_kind:
            indexes: tuple[Any, ...] = (None, lambda: self.baseline().index())
            if source.task.index_kind == "kept":
                indexes = indexes[::-1]
            # Whoever swaps a kernel expects old vectors and new ones to go on matching.
            side.search_in(indexes if self.job.has_baselines_weights(variant) else indexes[:1])
        return side

    def build(self, side: Side, inspect: Inspect | None = None) -> None:
        """Beside the baseline, and on its weights where they are the same."""
        if not side.is_built:
            shares = side.source is self.source and self.job.needs_weights
            side.build(self.model() if shares else None, inspect)

    def plan(self, resident: str = "both", longest: float | None = None) -> list[list[Batch]]:
        """The job's batches, look by look. Samples past `longest` get a batch to themselves."""
        kept = (
            self.source.task.output_bytes(self.source.samples) * find_metric(self.job.metric).drift
        )
        blocks = count_blocks(self.job.timing.pairs, kept) if resident == "one" else None
        longest = longest or self.source.task.longest_batched
        return plan_looks(self.source.samples, self.job.batch_size, longest, blocks)

    def _side(
        self, variant: Variant, source: Source, batches: PreparedBatches, checked: bool
    ) -> Side:
        # The fullest batch of all: a leak may need many rows or tokens to show.
        probe = fullest([batch for look in self.plan() for batch in look]) if checked else None
        return Side(self.job, variant, source, batches, self._report, probe)


def _model_id(job: Job) -> str:
    return digest(baseline_id(replace(job, baseline=UNCHANGED)), job.has_server)
