"""`gptq` beside `int4`: the loss, the speed, and the loss of the packed export."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from harness import print_machine, print_table, run_command, run_evalkit
from smallest_files import write_data

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EVALKIT = [sys.executable, "-P", "-m", "evalkit"]


def compare(out: Path, keys: list[str]) -> None:
    keys = [*keys, "variant=int4,gptq", "early_stop=false", "min_speedup=0", "shapes=tested"]
    table = []
    for row in run_evalkit(out, *keys)[0]:
        speed = f"{row['speedup']:.2f}x [{row['speedup_low']:.2f}, {row['speedup_high']:.2f}]"
        kl = (row["details"].get("divergence") or {}).get("kl", float("nan"))
        table.append([row["variant"], row["samples"], f"{kl:.4f}", f"{row['loss']:.3f}", speed])
    print_table(["variant", "samples", "KL", "loss", "speedup"], table)


def compare_export(out: Path, keys: list[str]) -> None:
    """Judge the exported checkpoint, as transformers loads it, on the record's own samples."""
    keys = [*keys, "min_speedup=0", "timing.enabled=false", "early_stop=false", "shapes=tested"]
    run_command(*EVALKIT, "approve", *keys, "variant=gptq", f"out={out / 'gate'}")
    packed = ["--format", "compressed-tensors", "--output", out / "packed"]
    run_command(*EVALKIT, "export", out / "gate", *packed)
    (approved,) = json.loads(
        subprocess.check_output([*EVALKIT, "report", out / "gate", "--format=json"])
    )
    checkpoint = ["variant=checkpoint", f"variant.checkpoint.path={out / 'packed'}"]
    (row,), _ = run_evalkit(out / "loaded", *keys, *checkpoint)
    figures = f"{approved['value']:.4f}", f"{row['value']:.4f}", f"{row['size'] / 1e6:.0f}"
    print_table(["approved KL", "the export's", "its MB"], [[*figures]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parts = ["chats", "export", "wikitext", "speech"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    (out := arguments.out).mkdir(parents=True, exist_ok=True)
    print_machine()
    texts, common = write_data(arguments.data, out), [f"model={MODEL}", "budget=0.5nats"]
    speech = ["model=openai/whisper-tiny", f"data={arguments.data / 'librispeech'}", "limit=200"]
    keys = {"speech": [*speech, "budget=50pp"], "wikitext": [*texts["wikitext"][1], *common]}
    for part in arguments.only:
        chats = [*texts["chats"][1], *common]
        (compare_export if part == "export" else compare)(out / part, keys.get(part, chats))


if __name__ == "__main__":
    main()
