"""The variant's weights without its swaps, which the limit on gains is measured from.

Usually that is the baseline. But a lossy baseline makes an honest variant look too good, and a
better checkpoint hides a leak, so beside those the unswapped model is run as a third side.
"""

from dataclasses import asdict, replace

from evalkit.gate.metrics import find_metric
from evalkit.job import Job, Variant
from evalkit.measure.batches import Batch
from evalkit.measure.building import Inspect
from evalkit.measure.session import Session
from evalkit.store.baselines import BaselineCache
from evalkit.tasks.task import Prediction

# Enough to prove a gain of about four points in a rate. A perplexity's limit takes no proof.
_SAMPLES, _WINDOWS = 400, 32


def baseline_is_unswapped(job: Job) -> bool:
    """Return whether the baseline scores what the variant's weights would without its swaps."""
    if not job.has_baselines_weights(job.variant):
        return False
    if job.needs_weights:
        return job.baseline.is_exact
    # Two runtimes hold one model, unless each pins a file of its own.
    first, second = (runtime.file_hashes for runtime in job.steps)
    return not (first and second and first != second)


def predict_unswapped(
    session: Session,
    looks: list[list[Batch]],
    shares_weights: bool,
    may_cache: bool,
    inspect: Inspect,
) -> dict[str, Prediction]:
    """Return the unswapped model's predictions for the first samples by id, or {} if unneeded."""
    job, metric = session.job, find_metric(session.job.metric)
    if baseline_is_unswapped(job) or job.variant.is_exact or not job.needs_weights:
        return {}
    if metric.drift or job.data.reference in ("baseline", "none"):  # there are no answers to leak
        return {}
    guards = tuple(step for step in job.variant.steps if step.traits.stops_loops)
    unswapped = Variant("unswapped", guards, job.variant.checkpoint)
    cache = BaselineCache(replace(job, baseline=unswapped, stop_loops=job.guards_loops), may_cache)
    # Unchecked, and with its task matched to the baseline's, it must not pass for a baseline.
    cache.folder /= f"beside-{job.weights_of(job.baseline).fingerprint}"
    side = session.side(unswapped, checked=False)
    side.use_indexes((None,))
    predictions: dict[str, Prediction] = {}
    pieces = 0
    for look in looks:
        if pieces >= (_WINDOWS if metric.logarithmic else _SAMPLES):
            break
        for batch in look:
            if (cached := cache.get(batch.samples)) is None:
                if shares_weights:
                    session.build(side, inspect)
                elif not side.is_built:
                    side.build(None, inspect)
                cached = [asdict(prediction) for prediction in side.run(batch, False).predictions]
                if not all(prediction["finite"] for prediction in cached):
                    continue
                cache.put(batch.samples, cached)
            for sample, prediction in zip(batch.samples, cached, strict=True):
                predictions[sample.id] = Prediction(**prediction)
                pieces += sample.pieces
    side.drop()
    return predictions
