#!/usr/bin/env bash
# Checks and measures this checkout on the machine's GPU, offline. docs/devices.md describes the parts.
# Usage: gpu.sh PYTHON OUT [PART...]. WHEELS names a folder of wheels that PYTHON lacks,
# and REAL one of models and their data.
set -uo pipefail
cd "$(dirname "$0")/.."
python=$1 out=$2
shift 2
[ $# -gt 0 ] || set -- verdicts real kernels decode forward memory

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
mkdir -p "$out" || exit
if [ -n "${WHEELS:-}" ]; then
  "$python" -m pip install --quiet --no-index --no-deps --target "$site" "$WHEELS"/*.whl || exit
fi
ln -s "$PWD/conf" "$site/evalkit_conf"
export PYTHONPATH="$PWD:$PWD/kernels:$site" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

# No test relies on a timing, so they share the card. Each process needs about 2 GB of it.
megabytes=$(nvidia-smi --query-gpu=memory.free --format=csv,noheader,nounits 2> /dev/null | head -1)
processes=$((${megabytes:-16000} / 4000 + 1))

tests() {
  OMP_NUM_THREADS=1 "$python" -m pytest -p no:cacheprovider --dist worksteal --tb short \
    --numprocesses logical --maxprocesses "$processes" "$@"
}

part() {
  case $1 in
    verdicts) tests tests/gpu --ignore tests/gpu/test_triton_kernels.py ;;
    real) "$python" benchmarks/gpu_real.py "${REAL:-real}" ;;
    kernels) tests tests/gpu/test_triton_kernels.py && "$python" benchmarks/gpu_kernels.py ;;
    decode | forward | memory) "$python" benchmarks/gpu_llama.py "$1" ;;
    *) echo "$1 is no part: choose verdicts, real, kernels, decode, forward or memory" && false ;;
  esac
}

failed=0 summary=
for name in "$@"; do
  start=$SECONDS outcome=passed
  part "$name" 2>&1 | tee "$out/$name.txt" || { outcome=FAILED failed=1; }
  summary+="$name $outcome in $((SECONDS - start)) s: $out/$name.txt"$'\n'
  printf %s "$summary" > "$out/summary.txt"
done
printf '\n%s' "$summary"
exit $failed
