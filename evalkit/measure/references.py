"""Gives a reference to each recording that lacks one: from a model, or from a longer transcript."""

import itertools
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evalkit.data.recordings import cut_into_windows
from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError
from evalkit.files import digest
from evalkit.job import LOSSLESS, UNCHANGED, Job, Model
from evalkit.measure.inputs import PreparedBatches
from evalkit.measure.loading import Source, read_config, read_source
from evalkit.measure.side import Side
from evalkit.scoring.edits import divide_transcript
from evalkit.store.baselines import PredictionCache
from evalkit.versions import current_versions
from evalkit.worker.protocol import Report

# The reference model also hears this much audio that has a transcript, to show how good it is.
_CHECKED_SECONDS = 20 * 60
_WINDOWS_PER_BATCH = 8
_PLAIN_DECODING = {"beams": 1, "timestamps": False, "chunk_seconds": None}


@dataclass(frozen=True)
class References:
    """Holds transcripts by their samples' ids."""

    # The shares of a cut recording's transcript.
    divided: dict[str, str] = field(default_factory=dict)
    # What the reference model heard: in all samples that lack a transcript, and in some others.
    heard: dict[str, str] = field(default_factory=dict)

    def transcript_of(self, sample: Sample) -> Any:
        """Return the reference that the data gives a sample, or None."""
        return self.divided[sample.id] if _awaits_division(sample) else sample.reference


def find_references(job: Job, source: Source, report: Report) -> References:
    """Transcribe what is not cached yet. Call it before any user's kernel has been loaded."""
    aligning, labelling = _list_work(job, source)
    heard = _transcribe(job, _as_on_disk(job.model), source, aligning, report)
    divided: dict[str, str] = {}
    for whole, siblings in itertools.groupby(aligning, lambda sample: sample.whole):
        assert whole is not None
        names = [sample.id for sample in siblings]
        shares = divide_transcript(whole.reference, [heard[name] for name in names])
        divided |= dict(zip(names, shares, strict=True))
    if not job.reference_model:
        return References(divided)
    return References(divided, _transcribe(job, job.reference_model, source, labelling, report))


def seconds_to_transcribe(job: Job, source: Source) -> list[float]:
    """Return the seconds of audio left for the job's own model, and for the reference model."""
    work = zip((_as_on_disk(job.model), job.reference_model), _list_work(job, source), strict=True)
    return [
        sum(s.length for s in _uncached(job, model, todo)) if model else 0 for model, todo in work
    ]


def compare_sizes(job: Job) -> tuple[float, bool]:
    """Return the reference model's size over the baseline's, and whether they are of one kind."""
    if not job.reference_model:
        return 0.0, False
    reference, baseline = map(read_config, (job.reference_model, job.weights_of(job.baseline)))
    return _size(reference) / _size(baseline), reference.model_type == baseline.model_type


def _size(config: Any) -> int:
    """Go by a model's width and depth, since its bytes depend on how it was saved."""
    layers = getattr(config, "num_hidden_layers", 1) + getattr(config, "decoder_layers", 0)
    return int(getattr(config, "hidden_size", 1) ** 2 * layers)


def _list_work(job: Job, source: Source) -> tuple[list[Sample], list[Sample]]:
    """Return the parts by which to divide transcripts, and the samples for the reference model."""
    cut = {sample.whole.id for sample in source.samples if sample.whole}
    arranged = getattr(source.task, "arranged", {}).values()
    aligning = [s for s in arranged if s.whole and s.whole.id in cut and _awaits_division(s)]
    labelling, checked_seconds = [], 0.0
    for sample in source.samples if job.reference_model else []:
        if sample.lacks_reference:
            labelling.append(sample)
        elif checked_seconds < _CHECKED_SECONDS:
            labelling.append(sample)
            checked_seconds += sample.length
    return aligning, labelling


def _as_on_disk(model: Model) -> Model:
    """Return the checkpoint that a caller's model object was loaded from, or else the model."""
    return replace(model, fingerprint=model.fingerprint.rpartition("+")[2])


def _awaits_division(sample: Sample) -> bool:
    return sample.whole is not None and not sample.lacks_reference


def _open_cache(job: Job, model: Model) -> PredictionCache:
    """Open a cache that outlives an upgrade or a move to another machine, as it took hours."""
    language = job.task.options.get("language")
    name = digest(model.fingerprint, language, current_versions(["task transcribe"]))
    return PredictionCache(Path(job.cache_dir, "transcripts", name), writable=True)


def _uncached(job: Job, model: Model, samples: list[Sample]) -> list[Sample]:
    cache = _open_cache(job, model)
    return [sample for sample in samples if cache.get([sample]) is None]


def _transcribe(
    job: Job, model: Model, baseline: Source, samples: list[Sample], report: Report
) -> dict[str, str]:
    """Return each sample's text. It is heard in windows between pauses, which batch well."""
    cache = _open_cache(job, model)
    texts = {s.id: stored[0]["value"] for s in samples if (stored := cache.get([s]))}
    if not (left := [sample for sample in samples if sample.id not in texts]):
        return texts
    began = time.monotonic()
    side = _build_transcriber(job, model, baseline, report)
    task: Any = side.task
    windows = [(s, window) for s in left for window in cut_into_windows(task.arranged[s.id])]
    lasts = {sample.id: window for sample, window in windows}
    heard = defaultdict(list)
    for start in range(0, len(windows), _WINDOWS_PER_BATCH):
        report(stage=f"transcribing, {start / len(windows):.0%} done")
        owners, batch = zip(*windows[start : start + _WINDOWS_PER_BATCH], strict=True)
        outcome = side.runner.run([*batch], task.prepare([*batch]))
        if not outcome.finite:
            raise EvalkitError(f"the outputs of {model.name} are not finite: choose another model")
        for sample, window, prediction in zip(owners, batch, outcome.predictions, strict=True):
            heard[sample.id].append(prediction.value)
            if window is lasts[sample.id]:
                texts[sample.id] = " ".join(filter(None, heard[sample.id]))
                cache.put([sample], [{"value": texts[sample.id]}])
    side.drop()
    report(stage="transcribed", seconds_aside=time.monotonic() - began)
    return texts


def _build_transcriber(job: Job, model: Model, baseline: Source, report: Report) -> Side:
    task = replace(job.task, options=job.task.options | _PLAIN_DECODING)
    job = replace(job, model=model, task=task, baseline=UNCHANGED, variant=LOSSLESS)
    job = replace(job, stop_loops=True, backend="auto")
    report(stage="loading the model", patient=True)
    source = read_source(job, baseline=baseline)
    side = Side(job, LOSSLESS, source, PreparedBatches(source.task, None, ""), report)
    side.build(None)
    return side
