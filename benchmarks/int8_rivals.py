"""Our CPU int8 beside float32, `quantize_dynamic` and torchao, taking the same batches in turns."""

import argparse
import copy
import warnings
from pathlib import Path
from typing import Any

import helper_path  # noqa: F401
import numpy as np
import torch
from baseline_only import plain_runner
from harness import print_machine

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.measure.device import set_threads
from evalkit.measure.loading import read_source
from evalkit.measure.scorer import Scorer
from evalkit.planning.plan import plan_jobs
from evalkit.runtimes.swapping import apply_variant, copy_sharing_weights
from evalkit.swaps.linears import is_linear
from evalkit.swaps.swap import Context
from evalkit.swaps.torchao_config import copy_as_linear
from evalkit.worker.heap import keep_freed_memory

# The keys, the data, the samples at each batch size, and the batch sizes.
MODELS = {
    "whisper-base": (["model=openai/whisper-base"], "librispeech", 16, (1, 8)),
    "wav2vec2-base": (["model=facebook/wav2vec2-base-960h"], "librispeech", 24, (1,)),
    "DistilBERT": (["task=sst2"], "text/sst2-dev.jsonl", 448, (1, 32)),
    "GPT-2": (["task=wikitext", "window=128"], "text/wikitext2-raw-test.txt", 32, (1, 8)),
}
SIDES = ["float32", "ours", "quantize_dynamic", "torchao, eager"]
# A rival this many times slower than float32 on one sample sits the race out.
HOPELESS = 3


def quantize_dynamic(model: Any) -> Any:
    """With its defaults. GPT-2's Conv1D layers become Linear first, or it would pass them by."""
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if is_linear(layer):
            model.set_submodule(name, copy_as_linear(layer))
    return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)


def race(name: str, data: Path, scale: float) -> None:
    keys, file, count, batch_sizes = MODELS[name]
    keys = [*keys, f"data={data / file}", f"limit={round(count * scale)}", "variant=int8,torchao"]
    jobs = plan_jobs(ConfigLoader(), parse_overrides([*keys, "device=cpu"])).jobs
    source = read_source(jobs[0])
    model = source.load_model()
    task, samples = source.task, sorted(source.samples, key=lambda sample: sample.length)
    samples = [sample for sample in samples if sample.length <= task.longest_batched]
    scorer, dynamic = Scorer(jobs[0], task, samples), quantize_dynamic(model)
    lagging = None
    for size in batch_sizes:
        ours, torchao = (  # anew, as ours settles on a back end by the shapes that it meets
            apply_variant(copy_sharing_weights(model), job.variant, Context())[0] for job in jobs
        )
        models = [model, ours, dynamic, torchao]
        sides = [plain_runner(task, model) for model in models]
        batches = [samples[start : start + size] for start in range(0, len(samples), size)]
        if lagging is None:
            probe = task.prepare(samples[len(samples) // 2 :][:1])
            plain, eager = (min(side.warm_up(probe) for _ in range(2)) for side in sides[::3])
            lagging = [f"{plain / eager:.2f}x on one sample"] * (eager > HOPELESS * plain)
        sides = sides[: len(sides) - len(lagging)]
        seconds, entries = np.zeros(len(sides)), [[] for _ in sides]
        for side in sides * (1 if task.decodes else 4):
            side.warm_up(task.prepare(batches[len(batches) // 2]))
        for turn, batch in enumerate(batches):
            prepared = task.prepare(batch)
            for number in np.roll(range(len(sides)), turn):
                outcome = sides[number].run(batch, prepared)
                seconds[number] += outcome.timed.seconds
                scored = map(scorer.entry, batch, outcome.predictions, outcome.predictions)
                entries[number] += [entry["variant"] for entry in scored]
        scores = [scorer.metric.score(np.array([e["counts"] for e in side])) for side in entries]
        cells = [name, size, len(samples), f"{scorer.metric.title} {scores[0]:.2f}"]
        for number in range(1, len(sides)):
            pairs = zip(entries[0], entries[number], strict=True)
            changed = f", {sum(old['value'] != new['value'] for old, new in pairs)} changed"
            figures = f"{seconds[0] / seconds[number]:.2f}x, {scores[number]:.2f}"
            cells.append(figures + changed * (not scorer.metric.logarithmic))
        print(f"| {' | '.join(map(str, cells + lagging))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder laid out as benchmarks/README.md says")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--scale", type=float, default=1, help="times as many samples")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    keep_freed_memory()
    set_threads(None)
    print_machine()
    print(f"| model | batch | samples | {' | '.join(SIDES)} |\n{'|---' * (3 + len(SIDES))}|")
    for name in arguments.only:
        race(name, arguments.data, arguments.scale)


if __name__ == "__main__":
    main()
