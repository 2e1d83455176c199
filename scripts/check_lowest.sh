#!/usr/bin/env bash
# Tests the lowest versions that pyproject.toml allows: alone, and then with all the extras.
# Usage: check_lowest.sh VENV. It needs uv, and fetches a CUDA build of torch.
set -euo pipefail
venv="$(realpath "$1")"
cd "$(dirname "$0")/.."
extras=ctranslate2,gguf,image,joblib,lm-eval,mcp,onnx,quantized,ray,server,slurm,torchao

check() {
  uv pip install --quiet --python "$venv" --upgrade --resolution lowest-direct --editable "$1"
  uv pip install --quiet --python "$venv" hypothesis pillow pytest seqeval
  uv pip check --python "$venv"
  shift
  CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 "$venv/bin/python" -m pytest -m 'not slow' --tb short "$@"
}

uv venv --quiet --allow-existing --python 3.11 "$venv"
check . tests/test_stored.py tests/*/test_{config,data,hub,speech,approval}.py tests/gpu/test_triton_kernels.py
check ".[$extras]" tests/*/test_{images,tagging,ctranslate2,gguf,server,quantized_checkpoints,onnx,lm_eval}.py
