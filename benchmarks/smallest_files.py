"""The files of `search.goal=size`, beside llama-quantize's of the same calibration and size."""

import argparse
import json
import runpy
import shutil
import sys
from pathlib import Path

from harness import print_machine, print_table, run_command, run_evalkit

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.files import read_json
from evalkit.planning.plan import plan_jobs

MATCHED = ["IQ4_NL", "Q4_K_S", "Q5_K_M"]
SEARCHED_CHATS, SEARCHED_TEXT = 1000, 0.6


def write_data(data: Path, out: Path) -> dict[str, tuple[list[str], list[str]]]:
    """Return, for each kind of text, the keys of a search on it, and of a test on its rest."""
    files = (data / "llm" / "gsm8k" / f"{name}.jsonl" for name in ("train", "test"))
    chats = []
    for row in (json.loads(line) for file in files for line in file.read_text().splitlines()):
        turns = {"user": row["question"], "assistant": row["answer"]}
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        chats.append(json.dumps({"messages": messages}) + "\n")
    text = (data / "text" / "wikitext2-raw-test.txt").read_text("utf-8")
    cut = text.index("\n = ", int(SEARCHED_TEXT * len(text)))
    parts = {
        "chats.jsonl": "".join(chats[:SEARCHED_CHATS]),
        "test.jsonl": "".join(chats[SEARCHED_CHATS:]),
        "wiki.txt": text[:cut],
        "test.txt": text[cut:],
    }
    for name, content in parts.items():
        (out / name).write_text(content, "utf-8")
    windows = ["task=perplexity", "metric=kl", "window=512", "groups=fixed", "workload=forward"]
    return {
        "chats": (
            ["task=chat", f"data={out / 'chats.jsonl'}"],
            ["task=chat", f"data={out / 'test.jsonl'}", "limit=100"],
        ),
        "wikitext": (
            [*windows, f"data={out / 'wiki.txt'}", "limit=100", "search.share=0.7"],
            [*windows, f"data={out / 'test.txt'}", "limit=24"],
        ),
    }


def write_calibration(keys: list[str], path: Path) -> None:
    """Write all the text that a search with these keys may see."""
    from evalkit.data.split import split_samples
    from evalkit.measure.loading import read_source

    plan = plan_jobs(ConfigLoader(), parse_overrides(keys))
    source = read_source(plan.jobs[0])
    samples = split_samples(source.samples, plan.number("search.share"), 0)["search"]
    texts = (source.task.tokenizer.decode(sample.input["tokens"]) for sample in samples)
    path.write_text("\n".join(texts), "utf-8")


def quantize_stock(arguments: argparse.Namespace, keys: list[str]) -> dict[str, Path]:
    out, programs = arguments.out, arguments.programs
    if not (matrix := out / "imatrix.gguf").exists():
        write_calibration(keys, text := out / "calibration.txt")
        words = ["-m", arguments.baseline, "-f", text, "-o", matrix, "-t", arguments.threads]
        run_command(programs / "llama-imatrix", *words, "--parse-special", "--no-ppl")
    files = {name: out / f"{name}.gguf" for name in [*MATCHED, *arguments.more]}
    for name, file in files.items():
        if not file.exists():
            words = ["--imatrix", matrix, arguments.baseline, file, name, arguments.threads]
            run_command(programs / "llama-quantize", *words)
    return files


def search(out: Path, keys: list[str], name: str) -> Path:
    """Run one search, unless its winner is there already, and return that under this name."""
    if not (file := out / f"{name}.gguf").exists():
        words = ["search", *keys, "search.goal=size", f"out={out / 'search'}"]
        finished = run_command(sys.executable, "-P", "-m", "evalkit", *words)
        newest = max((out / "search").glob("search-*.json"), key=lambda p: p.stat().st_mtime)
        summary = read_json(newest)
        took = f"{finished.seconds:.0f} s, {finished.cpu_seconds:.0f} CPU s"
        print(f"{name}: {took}, {summary['winning_types']}\n", flush=True)
        shutil.copyfile(out / "search" / summary["winner"], file)
    return file


def compare_answers(arguments: argparse.Namespace, model: str, stock: Path, ours: Path) -> None:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "local_suite.py"))
    example["write_tasks"](arguments.data / "llm", tasks := arguments.out / "tasks")
    table = []
    for task in ("arc_easy", "hellaswag"):
        keys = [f"task=lm_eval:local_{task}", f"include_path={tasks}", "metric=acc_norm", model]
        keys += [f"baseline={stock}", f"variant={ours}", "early_stop=false", *UNTIMED]
        keys.append("limit=1000")
        (row,), _ = run_evalkit(arguments.out / task, *keys)
        figures = (f"{row[key]:.1f}" for key in ("baseline", "value", "loss_low", "loss_high"))
        table.append([task, row["samples"], *figures])
    print_table(["task", "questions", stock.name, ours.name, "loss from", "to"], table)


def draw(rows: list[dict], path: Path) -> None:
    """Plot KL against size. It needs matplotlib."""
    from matplotlib import pyplot, ticker

    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    kinds = {"evalkit": ("o-", "#0b62d6"), "llama-quantize": ("s", "#555555")}
    kinds["auto-round"] = "^", "#c25a00"
    for kind, (style, colour) in kinds.items():
        named = (
            r
            for r in rows
            if next((k for k in kinds if k in r["variant"]), "llama-quantize") == kind
        )
        points = sorted((row["size"] / 1e6, row["value"], row["variant"]) for row in named)
        if points:
            axes.plot(*[*zip(*points, strict=True)][:2], style, color=colour, label=kind)
        for size, kl, name in points if kind == "llama-quantize" else ():
            offset = (-36, -3) if name.startswith(MATCHED[0]) else (6, -3)
            axes.annotate(Path(name).stem, (size, kl), offset, textcoords="offset points", size=8)
    axes.set(xlabel="file size, MB", ylabel="KL from F16, nats per token", yscale="log")
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.08)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


UNTIMED = ["timing.enabled=false", "min_speedup=0", "shapes=tested"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a folder, whose finished files are reused")
    parser.add_argument("programs", type=Path, help="llama.cpp's, built as llama-cpp-python is")
    parser.add_argument("model")
    parser.add_argument("baseline", type=Path, help="its F16 file")
    parser.add_argument("--calibration", choices=["chats", "wikitext"], default="chats")
    parser.add_argument("--test", choices=["chats", "wikitext"], default="chats")
    parser.add_argument("--budget", help="also search for the smallest file within this")
    parser.add_argument("--more", nargs="*", default=[], help="other stock types to list")
    parser.add_argument("--rivals", type=Path, nargs="*", default=[], help="others' files")
    parser.add_argument("--keys", nargs="*", default=[], help="more keys for the searches")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--answers", action="store_true", help="also run ARC-Easy and HellaSwag")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    (out := arguments.out).mkdir(parents=True, exist_ok=True)
    print_machine()
    texts, model = write_data(arguments.data, out), f"model={arguments.model}"
    sides = [model, f"baseline={arguments.baseline}"]
    keys = [*texts[arguments.calibration][0], *sides, *arguments.keys]
    ours = {}
    if arguments.budget:
        ours[""] = search(out, [*keys, f"budget={arguments.budget}"], f"evalkit-{arguments.budget}")
    stock = quantize_stock(arguments, keys)
    for name in MATCHED:
        limits = [f"max_size={stock[name].stat().st_size}B", "budget=0.5nats", "early_stop=both"]
        ours[name] = search(out, [*keys, *limits], f"evalkit-{name}")
    files = ",".join(map(str, [*stock.values(), *arguments.rivals, *ours.values()]))
    keys = [*texts[arguments.test][1], *sides, f"variant={files}", "early_stop=false", *UNTIMED]
    shutil.rmtree(out / "table", ignore_errors=True)
    rows, _ = run_evalkit(out / "table", *keys, "budget=1nats")
    kls, table = {row["variant"]: row["value"] for row in rows}, []
    for row in sorted(rows, key=lambda row: row["size"]):
        rival = kls.get(row["variant"].partition("evalkit-")[2])
        figures = f"{row['size'] / 1e6:.1f}", f"{row['value']:.4f}"
        table.append([row["variant"], *figures, f"{row['value'] / rival:.2f}" if rival else ""])
    print_table(["file", "MB", "KL", "of the stock file's"], table)
    if arguments.plot:
        draw(rows, arguments.plot)
    if arguments.answers:
        compare_answers(arguments, model, stock[MATCHED[0]], ours[MATCHED[0]])


if __name__ == "__main__":
    main()
