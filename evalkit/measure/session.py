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
from evalkit.measure.inputs import PreparedBatches, Scratch
from evalkit.measure.loading import Source, load_and_report, read_checkpoint_source, read_source
from evalkit.measure.memory import return_freed_memory
from evalkit.measure.side import Side
from evalkit.store.identity import baseline_id
from evalkit.tags import CRITERION, select_fields
from evalkit.worker.protocol import Report


class Session:
    """Holds one baseline, and builds sides against it. Every command measures through one."""

    def __init__(self, report: Report, scratch: Path | None = None, given: Any = None) -> None:
        self._report, self._scratch = report, scratch
        self.given = given  # the caller's own model, if there is one
        self._source: Source | None = None
        self._baseline: Side | None = None
        self._known: dict[str, Source] = {}
        self._weights = self._open_key = ""
        self.loaded: Any = None

    def open(self, job: Job) -> Source:
        """Switch to a job, reusing the weights, samples and baseline it shares with the last."""
        set_threads(job.threads)
        self.job, baseline_job = job, replace(job, model=job.weights_of(job.baseline))
        weights = digest(asdict(baseline_job.model), job.task.user_code_hash)
        if weights != self._weights:
            self._weights, self._known, self.loaded = weights, {}, self.given
        settings = select_fields(
            replace(baseline_job, variant=UNCHANGED), lambda tag: CRITERION not in tag
        )
        # A task samples as the variant's engine does.
        key = digest(_inputs_key(baseline_job), settings, job.needs_weights, job.variant.is_gguf)
        if key == self._open_key:
            return self.source
        last_class = self._source and self._source.task.model_class
        self._open_key, self._baseline = "", None
        if key not in self._known:
            self._report(stage="loading the model", patient=True)
            self._known = self._known if job.criteria.suite else {}  # a suite meets each twice
            self._known[key] = read_source(baseline_job, self.given)
        self._source = source = self._known[key]
        self._batches = PreparedBatches(source.task, self._scratch, _inputs_key(baseline_job))
        if self.given is None and source.task.model_class is not last_class:
            self.loaded = None
        if self.loaded is not None:
            self.loaded = source.adopt(self.loaded)
        self._open_key = key
        return self.source

    @property
    def source(self) -> Source:
        assert self._source is not None
        return self._source

    def model(self) -> Any:
        """Return the baseline's plain weights, which sides share and never change."""
        if self.loaded is None:
            self.loaded = load_and_report(self.source, self._report)
        return self.loaded

    def unload(self) -> None:
        self.loaded = self._baseline = None
        return_freed_memory()

    def baseline(self, checked: bool = True) -> Side:
        """Return the baseline's side, which stays warm while jobs differ only in their variants."""
        if self._baseline is None:
            self._baseline = self._new_side(self.job.baseline, self.source, self._batches, checked)
        return self._baseline

    def side(self, variant: Variant, checked: bool = True) -> Side:
        """Return a new, unbuilt side. With `checked`, a causal model is probed for leaks."""
        source, batches = self.source, self._batches
        if variant.checkpoint or self.job.baseline.checkpoint:
            variant_job = replace(self.job, model=self.job.weights_of(variant))
            source = read_checkpoint_source(variant_job, self.source)
            batches = PreparedBatches(source.task, self._scratch, _inputs_key(variant_job))
        side = self._new_side(variant, source, batches, checked)
        if source.task.index_kind:
            indexes: tuple[Any, ...] = (None, lambda: self.baseline().index())
            if source.task.index_kind == "kept":
                indexes = indexes[::-1]
            # Whoever swaps a kernel expects old vectors and new ones to go on matching.
            side.use_indexes(indexes if self.job.has_baselines_weights(variant) else indexes[:1])
        return side

    def build(self, side: Side, inspect: Inspect | None = None) -> None:
        """Build a side beside the baseline, and on its weights where they are the same."""
        if not side.is_built:
            shares = side.source is self.source and self.job.needs_weights
            side.build(self.model() if shares else None, inspect)

    def extracts(self) -> Scratch:
        """Return the store of the baseline's logits. A user's code could read its answers there."""
        folder = None if self.job.has_user_code else self._scratch
        return Scratch(folder, f"logits {baseline_id(self.job)}")

    def plan(self, resident: str = "both", longest: float | None = None) -> list[list[Batch]]:
        """Return the job's batches, look by look. A sample past `longest` is batched alone."""
        task, samples = self.source.task, self.source.samples
        output_bytes = task.output_bytes(samples)
        kept = output_bytes if find_metric(self.job.metric).drift else 0
        blocks = count_blocks(self.job.timing.pairs, kept) if resident == "one" else None
        return plan_looks(samples, self.job.batch_size, longest or task.longest_batched, blocks)

    def _new_side(
        self, variant: Variant, source: Source, batches: PreparedBatches, checked: bool
    ) -> Side:
        # The fullest batch of all: a leak may need many rows or tokens to show.
        probe = fullest([batch for look in self.plan() for batch in look]) if checked else None
        return Side(self.job, variant, source, batches, self._report, probe)


def _inputs_key(job: Job) -> str:
    return digest(baseline_id(replace(job, baseline=UNCHANGED)), job.has_server)
