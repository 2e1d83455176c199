"""GGUF files by evalkit, beside llama-perplexity and llama-bench, and beside the torch model."""

import argparse
import json
import re
import runpy
import subprocess
from pathlib import Path

from harness import print_machine, print_table, run_command, run_evalkit

MODEL, WINDOW, THREADS = "model=HuggingFaceTB/SmolLM2-135M-Instruct", 512, 2


def run_perplexity(arguments: argparse.Namespace, text: Path) -> tuple[dict[str, float], float]:
    """Return llama-perplexity's KL for each file, and the CPU seconds of all its runs."""
    logits, log = arguments.out / "baseline.kld", arguments.out / "perplexity.log"
    common = [arguments.programs / "llama-perplexity", "-c", WINDOW, "-t", THREADS]
    common += ["--kl-divergence-base", logits, "--log-file", log]
    seconds, found = run_command(*common, "-m", arguments.baseline, "-f", text).cpu_seconds, {}
    for file in arguments.files:
        seconds += run_command(*common, "-m", file, "--kl-divergence").cpu_seconds
        found[file.name] = float(re.findall(r"Mean +KLD: +([\d.]+)", log.read_text())[0])
    print(f"llama-perplexity kept {logits.stat().st_size / 1e6:,.0f} MB of logits.\n")
    logits.unlink()
    return found, seconds


def write_text(arguments: argparse.Namespace) -> Path:
    """Cut WikiText-2 to whole windows, so that both tools read the same tokens."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL.partition("=")[2])
    text = (arguments.data / "text" / "wikitext2-raw-test.txt").read_text("utf-8").strip()
    # One line, as the tools differ in how they read the ends of lines.
    tokens = tokenizer(" ".join(text.split()), verbose=False).input_ids
    path = arguments.out / "text.txt"
    path.write_text(tokenizer.decode(tokens[: arguments.windows * WINDOW + 1]), "utf-8")
    return path


def compare_drift(arguments: argparse.Namespace) -> None:
    text = write_text(arguments)
    theirs, their_seconds = run_perplexity(arguments, text)
    keys = [
        *side_keys(arguments),
        "task=perplexity",
        "metric=kl",
        f"data={text}",
        f"window={WINDOW}",
    ]
    ways = {
        "every window, untimed": ["early_stop=false", "timing.enabled=false", "min_speedup=0"],
        "the defaults": [],
    }
    times = [["llama-perplexity", round(their_seconds), "1.00"]]
    for number, (name, more) in enumerate(ways.items()):
        cache = f"cache_dir={arguments.out / f'cache-{number}'}"
        rows, finished = run_evalkit(arguments.out / f"drift-{number}", *keys, *more, cache)
        times.append(
            [name, round(finished.cpu_seconds), f"{finished.cpu_seconds / their_seconds:.2f}"]
        )
        table = []
        for row in rows:
            # llama-perplexity scores only the second half of each window.
            drift, peer = row["details"]["divergence"], theirs[row["variant"]]
            ours = drift["by_position"][-1]["kl"]
            figures = (f"{drift[key]:.2g}" for key in ("kl", "median", "p99", "max", "top1"))
            table.append([row["variant"], row["samples"], *figures, f"{ours:.5f}", peer])
            table[-1] += [f"{ours / peer:.3f}", row["verdict"]]
        header = ["file", "windows", "KL", "median", "p99", "max", "top-1", "second half"]
        print_table([*header, "llama-perplexity", "ratio", "verdict"], table)
    print_table(["run", "CPU s", "ratio"], times)


def compare_speed(arguments: argparse.Namespace) -> None:
    """Time decoding after a prompt of 64 tokens. llama-bench times each pair in one run."""
    keys = [*side_keys(arguments, with_itself=True), "task=perplexity", "metric=kl", "window=128"]
    keys += [f"data={write_text(arguments)}", "limit=24", "early_stop=false", "budget=1nats"]
    table, files = [], {file.name: file for file in (arguments.baseline, *arguments.files)}
    for row in run_evalkit(arguments.out / "speed", *keys)[0]:
        words = [arguments.programs / "llama-bench", "-t", THREADS, "-p", 64, "-n", 0, "-o", "json"]
        words += ["-pg", "64,31", "-r", 12, "-m", arguments.baseline, "-m", files[row["variant"]]]
        results = json.loads(subprocess.check_output([*map(str, words)], stderr=subprocess.DEVNULL))
        _, baseline, prompt, whole = (result["avg_ns"] / 1e6 for result in results)
        latency = row["details"]["latency"]["variant"]
        speedup = f"{row['speedup']:.2f} [{row['speedup_low']:.2f}, {row['speedup_high']:.2f}]"
        table.append([row["variant"], speedup, f"{baseline / whole:.2f}"])
        table[-1] += [f"{1e3 * latency['first_token']:.0f}, {prompt:.0f}"]
        table[-1] += [f"{1e3 * latency['per_token']:.2f}, {(whole - prompt) / 31:.2f}"]
    header = ["file", "speedup", "llama-bench's", "first token, ms: ours, its", "later tokens, ms"]
    print_table(header, table)


def compare_answers(arguments: argparse.Namespace) -> None:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "local_suite.py"))
    example["write_tasks"](arguments.data / "llm", tasks := arguments.out / "tasks")
    keys = ["task=lm_eval:local_arc_easy", f"include_path={tasks}", MODEL, "metric=flips"]
    keys += [f"variant={arguments.baseline}", "timing.enabled=false", "min_speedup=0"]
    keys.append(f"limit={arguments.documents}")
    (row,), _ = run_evalkit(arguments.out / "answers", *keys)
    print(f"ARC-Easy: {100 - row['value']:.2f}% of {row['samples']:,} answers are torch's.\n")


def side_keys(arguments: argparse.Namespace, with_itself: bool = False) -> list[str]:
    files = [arguments.baseline, *arguments.files] if with_itself else arguments.files
    variants = ",".join(map(str, files))
    return [MODEL, f"baseline={arguments.baseline}", f"variant={variants}", f"threads={THREADS}"]


PARTS = {"drift": compare_drift, "speed": compare_speed, "answers": compare_answers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("programs", type=Path, help="llama.cpp's, built as llama-cpp-python is")
    parser.add_argument("baseline", type=Path, help="the F16 file")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--windows", type=int, default=100)
    parser.add_argument("--documents", type=int, default=800)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    print_machine()
    for name in arguments.only:
        PARTS[name](arguments)


if __name__ == "__main__":
    main()
