"""Two of llama.cpp's servers, and one against itself. Each table is one `evalkit run`.

python benchmarks/servers.py DATA OUT F16.gguf Q4.gguf
"""

import contextlib
import subprocess
import sys
from pathlib import Path

from harness import print_machine, print_table, result_cells, run_evalkit


def show(out: Path, *keys: str) -> None:
    table = []
    for row in run_evalkit(out, *keys)[0]:
        own = row["details"]["latency"]["variant"]
        times = (f"{1e3 * own[name]:.1f}" for name in ("first_token", "per_token"))
        cells = *result_cells(row), *times, row["verdict"]
        table.append([row["variant"], row["samples"], *cells])
    header = ["variant", "samples", "score", "loss", "speedup", "first token, ms", "each"]
    print_table([*header, "verdict"], table)


def llama_cpp(data: str, out: Path, f16: str, q4: str) -> None:
    urls = []
    with contextlib.ExitStack() as servers:
        for port, file in enumerate((f16, q4), 8080):
            command = ["llama-server", "-m", file, "--port", str(port), "--threads", "2"]
            servers.callback(subprocess.Popen(command, stderr=subprocess.DEVNULL).terminate)
            urls.append(f"http://127.0.0.1:{port}/v1")
        keys = [
            "task=generate", "model=HuggingFaceTB/SmolLM2-135M-Instruct", "metric=f1",
            f"data={data}/text/squad-v1.1-dev-2000.jsonl", "columns.input=context+question",
            "columns.reference=answers", "normalizer=squad", "max_new_tokens=24", "budget=5pp",
            "batch_size=1", "baseline=server", f"baseline.server.url={urls[0]}", "variant=server",
        ]  # fmt: skip
        show(out / "q4", *keys, "limit=200", f"variant.server.url={urls[1]}")
        show(out / "same", *keys, "limit=32", f"variant.server.url={urls[0]}")


if __name__ == "__main__":
    data, out, *files = sys.argv[1:]
    print_machine()
    llama_cpp(data, Path(out), *files)
