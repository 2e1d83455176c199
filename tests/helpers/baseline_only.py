"""Runs just the baseline of each `evalkit run` command line given, and saves its counts as JSON.

It uses the loading, batches and scoring of a run, with no variant's time in the way.
"""

import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.measure.batches import plan_looks
from evalkit.measure.device import set_threads
from evalkit.measure.loading import Source, read_source
from evalkit.measure.runner import Runner
from evalkit.measure.scorer import Scorer
from evalkit.planning.plan import plan_jobs
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.tasks.task import Task
from evalkit.trials.clock import Clock
from evalkit.worker.heap import keep_freed_memory


def open_source(*keys: str) -> Source:
    return read_source(plan_jobs(ConfigLoader(), parse_overrides([*keys])).jobs[0])


def plain_runner(task: Task, model: Any) -> Runner:
    return Runner(task, TorchRuntime(model), Clock(task.setting.device, False), lambda: None)


def run_baseline(source: Source, *other_metrics: str) -> list[dict[str, dict[str, Any]]]:
    """Each sample's prediction and counts, by id: for the job's metric, then for the others."""
    job, task, answers = source.job, source.task, []
    side = plain_runner(task, source.load_model())
    for look in plan_looks(source.samples, job.batch_size, task.longest_batched):
        for batch in look:
            predictions = side.run_quickly(batch.samples, task.prepare(batch.samples)).predictions
            answers += zip(batch.samples, predictions, strict=True)
    scorers = [
        Scorer(replace(job, metric=metric), task, source.samples)
        for metric in (job.metric, *other_metrics)
    ]
    return [
        {sample.id: scorer.entry(sample, answer, answer)["baseline"] for sample, answer in answers}
        for scorer in scorers
    ]


if __name__ == "__main__":
    keep_freed_memory()
    set_threads(None)
    output, *commands = sys.argv[1:]
    results = [run_baseline(open_source(*shlex.split(keys)))[0] for keys in commands]
    Path(output).write_text(json.dumps(results))
