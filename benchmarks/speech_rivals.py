"""Times a search's winner, the plain model, `lossless` and CTranslate2's int8 in one run.

    python benchmarks/speech_rivals.py MODEL DATA WINNER.yaml [KEY=VALUE...]

All four take each batch in turns, in an order that rotates, and by the calls that a verdict times.
"""

import sys

import numpy as np
from harness import print_machine, print_table

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.gate.speed import estimate_speed
from evalkit.measure.scorer import Scorer
from evalkit.measure.session import Session
from evalkit.measure.warming import warm_up
from evalkit.planning.plan import plan_jobs
from evalkit.report.wording import format_speedup
from evalkit.worker.heap import keep_freed_memory

NAMES = "plain", "lossless", "CTranslate2", "the winner"


def main(model: str, data: str, winner: str, *more: str) -> None:
    print_machine()
    keep_freed_memory()
    keys = [f"model={model}", f"data={data}", f"variant=none,lossless,ctranslate2,{winner}"]
    keys += ["variant.ctranslate2.compute_type=int8", "language=en", "stop_loops=false", *more]
    jobs = plan_jobs(ConfigLoader(), parse_overrides(keys)).jobs
    session, sides = Session(lambda **_: None), []
    for job in jobs:
        source = session.open(job)
        session.build(side := session.side(job.variant, checked=False))
        sides.append(side)
    batches = [batch for look in session.plan() for batch in look]
    scorer = Scorer(jobs[0], source.task, source.samples)
    for side in sides:
        warm_up(side, batches[:1], lambda **_: None)
    seconds, counts = np.zeros((len(batches), len(sides))), np.zeros((len(sides), 2))
    for number, batch in enumerate(batches):
        for turn in np.roll(range(len(sides)), number):
            outcome = sides[turn].run(batch, True)
            seconds[number, turn] = outcome.timed.seconds
            for sample, said in zip(batch.samples, outcome.predictions, strict=True):
                counts[turn] += scorer.entry(sample, said, said)["variant"]["counts"]

    def speedup(side: int, over: int) -> str:
        speed = estimate_speed(seconds[:, [over, side]], 0.95)
        return "" if side == over else format_speedup(speed.speedup, speed.low, speed.high)

    audio = sum(sample.length for sample in source.samples)
    print(f"{model}: {len(source.samples)} samples, {audio / 60:.0f} minutes\n")
    print_table(
        ["", "WER", "times real time", *(f"over {name}" for name in NAMES[:3])],
        [
            [name, f"{100 * errors / words:.2f}", f"{audio / seconds[:, side].sum():.0f}"]
            + [speedup(side, over) for over in range(3)]
            for side, (name, (errors, words)) in enumerate(zip(NAMES, counts, strict=True))
        ],
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
