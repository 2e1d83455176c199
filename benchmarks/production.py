"""Checkpoints as variants, a baseline that is a variant, one model at a time, and latency."""

import argparse
import json
import sys
import time
from pathlib import Path

from harness import print_machine, print_table, run_command, run_evalkit
from helper_path import HELPERS

SMOL = "HuggingFaceTB/SmolLM2-135M"
NEW_TOKENS = 32


def describe(row: dict) -> list[object]:
    speed = "-" if row["speedup"] is None else f"{row['speedup']:.2f}x"
    if row["speedup_low"]:
        speed += f" [{row['speedup_low']:.2f}, {row['speedup_high']:.2f}]"
    scores = f"{row['baseline']:.2f} -> {row['value']:.2f}"
    memory = row["memory"] and f"{row['memory']:.2f}"
    return [row["variant"], row["samples"], scores, speed, memory, row["verdict"], row["reason"]]


def show(rows: list[dict]) -> None:
    header = ["variant", "samples", "score", "speedup", "memory", "verdict", "reason"]
    print_table(header, [describe(row) for row in rows])


def checkpoints(data: Path, out: Path) -> None:
    speech = ["model=openai/whisper-base", f"data={data / 'librispeech'}", "limit=96", "budget=8pp"]
    text = [
        "task=wikitext",
        f"data={data / 'text/wikitext2-raw-test.txt'}",
        "window=256",
        "limit=48",
    ]
    for keys, path in ((speech, "openai/whisper-tiny"), (text, "distilbert/distilgpt2")):
        keys = [*keys, "variant=checkpoint", f"variant.checkpoint.path={path}", "timing.pairs=12"]
        show(run_evalkit(out / Path(path).name, *keys)[0])


def control(data: Path, out: Path) -> None:
    keys = ["task=sst2", f"data={data / 'text/sst2-dev.jsonl'}", "variant=int8", "baseline=int8"]
    show(run_evalkit(out, *keys)[0])


def residency(data: Path, out: Path) -> None:
    """A model of random weights. Each peak is the largest process's, as the kernel counts it."""
    run_command(sys.executable, __file__, data, out, "--only", "save_large_model")
    keys = ["task=perplexity", f"model={out / 'model'}", "window=128", "limit=24"]
    keys.append(f"data={data / 'text/wikitext2-raw-test.txt'}")
    script = HELPERS / "baseline_only.py"
    alone = run_command(sys.executable, script, out / "alone.json", " ".join([*keys, "limit=2"]))
    table: list[list[object]] = [["the baseline alone", round(alone.peak_megabytes), "", ""]]
    for resident in ("one", "both"):
        (row,), done = run_evalkit(
            out / resident, *keys, "variant=int8", f"timing.resident={resident}"
        )
        share = f"{done.peak_megabytes / alone.peak_megabytes:.2f}x"
        table.append([resident, round(done.peak_megabytes), share, describe(row)[3]])
    print(f"weights: {row['details']['weight_bytes']}, own peaks: {row['details']['peak_bytes']}")
    print_table(["resident", "peak, MB", "of the baseline alone", "speedup"], table)


def save_large_model(data: Path, out: Path) -> None:
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12}
    config = transformers.LlamaConfig(vocab_size=49152, num_attention_heads=16, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(out / "model")
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(out / "model")


def latency(data: Path, out: Path) -> None:
    """The plain loop runs before and after, as the two cannot take turns."""
    keys = ["task=perplexity", f"model={SMOL}", "workload=decode", "window=128", "limit=12"]
    keys += [f"data={data / 'text/wikitext2-raw-test.txt'}", "variant=int8", "early_stop=false"]
    out.mkdir(parents=True)
    plain = []
    for turn in range(2):
        run_command(sys.executable, __file__, data, out, "--only", "time_plain_loop")
        plain.append(json.loads((out / "plain.json").read_text()))
        if not turn:
            (row,), _ = run_evalkit(out / "run", *keys)
    table = []
    for side in ("baseline", "variant"):
        ours, theirs = row["details"]["latency"][side]["per_token"], [run[side] for run in plain]
        shown = [f"{1e3 * seconds:.1f}" for seconds in (ours, *theirs)]
        table.append([side, *shown, f"{2 * ours / sum(theirs):.2f}"])
    print_table(["ms per token", "evalkit", "plain, before", "plain, after", "ratio"], table)
    show([row])


def time_plain_loop(data: Path, out: Path) -> None:
    import torch
    import transformers

    from evalkit.swaps.quantized import int8
    from evalkit.swaps.swap import Context

    load = transformers.AutoModelForCausalLM.from_pretrained
    models = {side: load(SMOL, dtype=torch.float32) for side in ("baseline", "variant")}
    int8(models["variant"], None, 1, [], [], Context())
    text = (data / "text/wikitext2-raw-test.txt").read_text()[:9000]
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL)(text, return_tensors="pt").input_ids

    def seconds(model: torch.nn.Module, prompt: torch.Tensor, count: int) -> float:
        start = time.perf_counter()
        with torch.inference_mode():
            model.generate(prompt, do_sample=False, min_new_tokens=count, max_new_tokens=count)
        return time.perf_counter() - start

    steps: dict[str, list[float]] = {side: [] for side in models}
    for prompt in tokens.split(64, dim=1)[:7]:
        for side, model in models.items():
            extra = seconds(model, prompt, NEW_TOKENS) - seconds(model, prompt, 1)
            steps[side].append(extra / (NEW_TOKENS - 1))
    means = {side: sum(times[1:]) / len(times[1:]) for side, times in steps.items()}
    (out / "plain.json").write_text(json.dumps(means))


def main() -> None:
    parts = {part.__name__: part for part in (checkpoints, control, residency, latency)}
    helpers = {part.__name__: part for part in (save_large_model, time_plain_loop)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder laid out as benchmarks/README.md says")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--only", nargs="+", choices=[*parts, *helpers], default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.only:
        if name in helpers:
            helpers[name](arguments.data, arguments.out)
        else:
            print_machine()
            parts[name](arguments.data, arguments.out / name)


if __name__ == "__main__":
    main()
