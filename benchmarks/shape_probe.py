"""Times the shape probe, and counts the built-in variants that it refuses on real models."""

import sys
import time

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.measure.session import Session
from evalkit.measure.shapes import probe_shapes
from evalkit.planning.plan import plan_jobs
from evalkit.worker.heap import keep_freed_memory

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(data: str) -> None:
    jobs = [
        f"task=perplexity model={SMOL} data={data}/text/wikitext2-raw-test.txt "
        "variant=lossless,int8,int4,int8_weights,kv_cache,hard_silu,fast_exp,drop_layers",
        f"task=librispeech data={data}/librispeech "
        "variant=lossless,int8,int4,kv_cache,crop_audio,fast_exp,merge_silence+int8+lossless",
    ]
    keep_freed_memory()  # as a worker does
    session = Session(lambda **event: None)
    for keys in jobs:
        for job in plan_jobs(ConfigLoader(), parse_overrides([*keys.split(), "limit=64"])).jobs:
            session.open(job)
            session.build(side := session.side(job.variant, checked=False))
            batches = [batch for look in session.plan() for batch in look]
            start = time.monotonic()
            report = probe_shapes(side, batches, session.model)
            seconds = time.monotonic() - start
            print(f"{job.model.name} {job.variant.label}: {seconds:.1f} s, {report}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
