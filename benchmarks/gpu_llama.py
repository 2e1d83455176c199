"""Speed and memory of a Llama of the 7B shape, with random weights, as `evalkit run` measures them.

    python benchmarks/gpu_llama.py decode forward memory

Its scores mean nothing. Without a GPU it takes a tiny model, to show that it works, and gives no
speed. `memory` fills the card until 24 GB are left, so run nothing else meanwhile.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

import tokenizers
import torch
import transformers
from harness import print_table

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.planning.plan import plan_jobs
from evalkit.planning.schedule import schedule_jobs
from evalkit.results.row import Row
from evalkit.store.results import ResultFolder
from evalkit.sweep.progress import Progress
from evalkit.sweep.runner import Sweep

ON_GPU = torch.cuda.is_available()
SHAPE = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
SHAPE |= {"num_attention_heads": 32, "vocab_size": 32000}
if not ON_GPU:
    SHAPE = {name: 2 if "num" in name else 64 for name in SHAPE}
CAP = 24 * 10**9
PAIRS = 8 if ON_GPU else 1
DECODE = "workload=decode window=64 prompt_tokens=32 new_tokens=32"
FORWARD = f"window={1024 if ON_GPU else 16} batch_size=4"


def save_model(folder: Path) -> list[str]:
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        config = transformers.LlamaConfig(**SHAPE)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    model.save_pretrained(folder / "model")
    del model
    torch.cuda.empty_cache()
    words = [f"w{number}" for number in range(SHAPE["vocab_size"])]
    whole = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "w0")
    )
    whole.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=whole, eos_token="w2")
    tokenizer.save_pretrained(folder / "model")
    text = random.Random(0).choices(words[3:], k=200_000 if ON_GPU else 2000)
    (folder / "text.txt").write_text(" ".join(text))
    keys = f"task=perplexity early_stop=false min_speedup=0 timing.pairs={PAIRS}".split()
    paths = {"model": "model", "data": "text.txt", "cache_dir": "cache"}
    return keys + [f"{key}={folder / name}" for key, name in paths.items()]


def measure(common: list[str], *sweeps: str) -> list[Row]:
    """In one worker, which loads the model once."""
    jobs = []
    with tempfile.TemporaryDirectory() as out, Progress() as progress:
        for sweep in sweeps:
            keys = parse_overrides([*common, *sweep.split()])
            keys.setdefault("limit", [PAIRS * keys.get("batch_size", [1])[0]])
            jobs += plan_jobs(ConfigLoader(), keys, None, progress.warn).jobs
        sweep = Sweep(schedule_jobs(jobs, Path(out)), "")
        sweep.run_with_launcher(None, progress)
        for job, row in zip(sweep.jobs, rows := sweep.rows(), strict=True):
            if row.verdict == "ERROR":
                print(ResultFolder.of(job, Path(out)).log.read_text()[-3000:], file=sys.stderr)
        return rows


def show(rows: list[Row], figure: str) -> None:
    table = []
    for row in (row for row in rows if row.verdict != "ERROR"):
        details = row.details
        times = [f"{1e3 * side[figure]:.2f}" for side in details["latency"].values()]
        speed = ["not timed", ""]
        if ON_GPU:
            bounds = f"[{row.speedup_low:.2f}, {row.speedup_high:.2f}]"
            speed = [f"{row.speedup:.2f}x {bounds}", ", ".join(times)]
        peaks = ", ".join(f"{size / 1e9:.1f}" for size in details["peak_bytes"].values())
        names = [row.baseline_variant, row.variant, row.batch_size, details["resident"]]
        table.append([*names, *speed, peaks, f"{details['divergence']['kl']:.2g}"])
    what = "a token" if figure == "per_token" else "a batch"
    header = ["baseline", "variant", "batch", "resident", "speedup", f"ms for {what}"]
    print_table([*header, "peak GB", "KL"], table)
    if failures := [f"{row.variant}: {row.reason}" for row in rows if row.verdict == "ERROR"]:
        raise SystemExit("\n".join(failures))


def decode(common: list[str]) -> None:
    sweeps = [
        "variant=int4,lossless,int4+lossless",
        "baseline=lossless variant=lossless,int4+lossless,int8_weights+lossless",
        "baseline=lossless variant=int4+lossless batch_size=16",
    ]
    sweeps = sweeps if ON_GPU else ["variant=int4"]
    show(measure([*common, *DECODE.split()], *sweeps), "per_token")


def forward(common: list[str]) -> None:
    has_fp8 = ON_GPU and torch.cuda.get_device_capability() >= (8, 9)
    show(measure(common, f"{FORWARD} variant=none,int8,int4{',fp8' * has_fp8}"), "p50")


def memory(common: list[str]) -> None:
    """int4 fits beside the baseline, int8 does not, and float32 or a large batch never could."""
    if not ON_GPU:
        return show(measure(common, f"{FORWARD} variant=int8 timing.resident=one"), "p50")
    ballast = torch.empty(max(0, torch.cuda.mem_get_info()[0] - CAP), dtype=torch.uint8, device=0)
    beside, apart, wide, large = measure(
        common,
        "window=512 variant=int4+lossless",
        "window=512 variant=int8",
        "window=512 variant=int8 dtype=float32",
        "window=2048 variant=none batch_size=64",
    )
    del ballast
    show([beside, apart], "p50")
    print(f"float32: {wide.reason}\nA batch of 131,072 tokens: {large.reason}\n")
    kinds = [row.details["resident"] for row in (beside, apart)]
    if kinds != ["both", "one"] or "GB free" not in wide.reason or "of memory" not in large.reason:
        raise SystemExit("That is not what a card of 24 GB should give.")


def main() -> None:
    parts = {part.__name__: part for part in (decode, forward, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    names = parser.parse_args().parts
    card = torch.cuda.get_device_name() if ON_GPU else "No GPU"
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    with tempfile.TemporaryDirectory() as folder:
        common = save_model(Path(folder))
        for name in names:
            start = time.monotonic()
            parts[name](common)
            print(f"{name} took {time.monotonic() - start:.0f} s\n", flush=True)


if __name__ == "__main__":
    main()
