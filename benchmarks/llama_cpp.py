"""SmolLM2 under llama.cpp's server, on SQuAD's questions: F16 against itself, and against Q4.

python benchmarks/llama_cpp.py DATA F16.gguf Q4.gguf OUT
"""

import contextlib
import subprocess
import sys
from pathlib import Path

from harness import print_machine, print_table, run_evalkit

from evalkit.report.wording import score_cells, speed_cell

URLS = [f"http://127.0.0.1:{port}/v1" for port in (8080, 8081)]


def main(data: str, f16: str, q4: str, out: str) -> None:
    print_machine()
    with contextlib.ExitStack() as servers:
        for port, file in enumerate((f16, q4), 8080):
            command = ["llama-server", "-m", file, "--port", str(port), "--threads", "2"]
            server = subprocess.Popen(command, stderr=subprocess.DEVNULL)
            servers.callback(server.terminate)
        keys = [
            "task=generate", "model=HuggingFaceTB/SmolLM2-135M-Instruct", "metric=f1",
            f"data={data}/text/squad-v1.1-dev-2000.jsonl", "columns.input=context+question",
            "columns.reference=answers", "normalizer=squad", "max_new_tokens=24", "budget=5pp",
            "limit=200", "batch_size=1", "baseline=server", f"baseline.server.url={URLS[0]}",
            "variant=server", f"variant.server.url={','.join(URLS)}",
        ]  # fmt: skip
        rows = run_evalkit(Path(out), *keys)[0]
    table = []
    for row in rows:
        own = row["details"]["latency"]["variant"]
        times = (f"{1e3 * own[name]:.1f}" for name in ("first_token", "per_token"))
        table.append([row["variant"], *score_cells(row), speed_cell(row), *times, row["verdict"]])
    print_table(["variant", "F1", "loss", "speedup", "first token, ms", "each", "verdict"], table)


if __name__ == "__main__":
    main(*sys.argv[1:])
