"""The baselines' scores beside published ones."""

import argparse
import json
import tempfile
from pathlib import Path

import helper_path  # noqa: F401
import numpy as np
from baseline_only import open_source, run_baseline
from harness import print_machine

from evalkit.gate.metrics import find_metric
from evalkit.worker.heap import keep_freed_memory

WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SQUAD, GPT2 = "distilbert/distilbert-base-cased-distilled-squad", "openai-community/gpt2"


def wikitext_rows(raw: Path, folder: Path) -> Path:
    """As the Hub has it: a row for each line, newline included, and blank lines empty."""
    lines = raw.read_text(encoding="utf-8").splitlines(keepends=True)
    path = folder / "wikitext-rows.jsonl"
    path.write_text("".join(json.dumps({"text": s if s.strip() else ""}) + "\n" for s in lines))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder laid out as benchmarks/README.md says")
    parser.add_argument("--test-clean", type=Path, help="all of LibriSpeech test-clean")
    parser.add_argument("--only", nargs="*", help="words that a row's task or data must hold")
    arguments = parser.parse_args()
    text, speech, whole = (
        arguments.data / "text",
        arguments.data / "librispeech",
        arguments.test_clean,
    )
    keep_freed_memory()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        wikitext = wikitext_rows(text / "wikitext2-raw-test.txt", Path(scratch))
        squad = {"f1": (87.0, 2), "exact_match": (79.6, 2)}
        rows = [  # each metric with its reference value and tolerance
            ("classify", SST2, text / "sst2-dev.jsonl", {"accuracy": (100 * 794 / 872, 1e-9)}),
            ("choice", GPT2, text / "piqa-valid.jsonl", {"accuracy": (62.89, 0.2)}),
            ("qa", SQUAD, text / "squad-v1.1-dev-2000.jsonl", squad),
            ("perplexity", GPT2, wikitext, {"perplexity": (29.94, 0.1)}),
            ("last_word", GPT2, text / "lambada-openai-test.jsonl", {"accuracy": (32.56, 0.2)}),
            ("asr", WHISPER, speech, {"wer": (7.96, 0.15)}),
            ("asr", WAV2VEC2, speech, {"wer": (3.4, 0.5)}),
            ("asr", WHISPER, whole, {"wer": (7.55, 0.15)}),
            ("asr", WAV2VEC2, whole, {"wer": (3.4, 0.1)}),
        ]
        print("| model | data | metric | samples | ours | reference | within tolerance |")
        print("|---|---|---|---|---|---|---|")
        for task, model, data, wanted in rows:
            keys = [f"task={task}", f"model={model}", f"data={data}"]
            if data is None or not any(word in " ".join(keys) for word in arguments.only or [""]):
                continue
            results = run_baseline(open_source(*keys), *list(wanted)[1:])
            for (metric, (reference, tolerance)), counts in zip(
                wanted.items(), results, strict=True
            ):
                score = find_metric(metric).score(np.array([c["counts"] for c in counts.values()]))
                cells = [model, data.name, metric, len(counts), f"{score:.2f}", f"{reference:.2f}"]
                cells.append(abs(score - reference) <= tolerance)
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
