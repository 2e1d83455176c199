"""An exported Whisper in a plain pipeline: are its transcripts and its speed those approved?

python benchmarks/exported.py RESULT EXPORT PYTHON

RESULT is the result folder that approved it, and PYTHON has only the requirements.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import print_machine, print_table

from evalkit.measure.batches import plan_looks
from evalkit.measure.loading import read_source
from evalkit.store.results import ResultFolder

TIMED_BATCHES, BATCHES = 12, 36
_SERVICE = """
import importlib.util, json, pickle, sys, time, transformers
assert importlib.util.find_spec("evalkit") is None
folder, name, clips, timed = sys.argv[1:]
sys.path.insert(0, folder)
from load import load

task = "automatic-speech-recognition"
greedy = {"num_beams": 1, "language": "en", "force_unique_generate_call": True}
own = transformers.AutoProcessor.from_pretrained(folder)
parts = {"tokenizer": own.tokenizer, "feature_extractor": own.feature_extractor}
pipes = [
    transformers.pipeline(task, model=name, generate_kwargs=greedy),
    transformers.pipeline(task, model=load(), **parts),
]
inside, whole, texts = [[], []], [[], []], []

def clocked(generate, seconds):
    def call(*args, **kwargs):
        start, output = time.perf_counter(), generate(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return output
    return call

batches = pickle.load(open(clips, "rb"))
for pipe, seconds in zip(pipes, inside):
    pipe(list(batches[-1]), batch_size=len(batches[-1]))
    pipe.model.generate = clocked(pipe.model.generate, seconds)
for number, batch in enumerate(batches):
    for side in (number % 2, 1 - number % 2) if number < int(timed) else (1,):
        start, said = time.perf_counter(), pipes[side](list(batch), batch_size=len(batch))
        whole[side].append(time.perf_counter() - start)
        texts += [own["text"].strip() for own in said] * side
print(json.dumps([texts, *([sum(own[: int(timed)]) for own in s] for s in (inside, whole))]))
"""


def main(result: str, export: str, python: str) -> None:
    folder = ResultFolder(Path(result))
    job, measured = folder.read_job()[2], folder.journal.read()
    source = read_source(job)
    looks = plan_looks(source.samples, job.batch_size, source.task.longest_batched)
    batches = [own for look in looks for own in look if own.samples[-1].length <= 30][:BATCHES]
    with tempfile.NamedTemporaryFile() as file:
        clips = np.empty(len(batches), dtype=object)
        clips[:] = [[source.task.listen(sample) for sample in own.samples] for own in batches]
        clips.dump(file.name)
        words = [export, job.model.name, file.name, str(TIMED_BATCHES)]
        texts, inside, whole = json.loads(
            subprocess.check_output([python, "-I", "-c", _SERVICE, *words])
        )
    approved = {sample["id"]: sample["variant"]["value"] for sample in measured.samples}
    wanted = [approved[sample.id] for own in batches for sample in own.samples]
    pairs = [measured.batches[own.index] for own in batches[:TIMED_BATCHES]]
    then = [sum(pair[f"{side}_seconds"] for pair in pairs) for side in ("baseline", "variant")]
    print_machine()
    same = sum(new == old for new, old in zip(texts, wanted, strict=True))
    print_table(
        ["same transcripts", "approved, on these batches", "its generate", "the whole pipeline"],
        [[f"{same} of {len(wanted)}", *(f"{a / b:.2f}x" for a, b in (then, inside, whole))]],
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
